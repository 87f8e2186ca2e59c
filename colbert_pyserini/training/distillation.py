"""ColBERTv2's loss for a teacher's scores."""

from typing import Any, override

import torch
from sentence_transformers import MultiVectorEncoder
from sentence_transformers.multi_vector_encoder.losses import MultiVectorDistillKLDivLoss
from sentence_transformers.multi_vector_encoder.scoring import colbert_scores


class DistillationLoss(MultiVectorDistillKLDivLoss):
    """The KL divergence from the teacher over each query's passages, plus `compute_in_batch_loss`.

    Without the second term, the student would never see a passage that is clearly irrelevant.
    """

    def __init__(self, model: MultiVectorEncoder) -> None:
        super().__init__(model, similarity_fct=self._score_batch)

    def _score_batch(self, queries: torch.Tensor, passages: torch.Tensor, **masks: torch.Tensor) -> torch.Tensor:
        """Save the scores of all pairs, and return each query's scores for its passages."""
        self._scores = colbert_scores(queries, passages, **masks).view(len(queries), len(queries), -1)
        return self._scores.diagonal().T

    @override
    def forward(self, sentence_features: Any, labels: torch.Tensor) -> torch.Tensor:
        divergence = super().forward(sentence_features, labels)
        return divergence + compute_in_batch_loss(self._scores, labels)


def compute_in_batch_loss(scores: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Return the cross-entropy of each query's best passage against the other queries' passages.

    Args:
        scores: [query, query, passage], each query's score for each query's passages.
        labels: [query, passage], the teacher's scores, which determine the best passage.
    """
    positive_scores = scores.diagonal().T.gather(1, labels.argmax(dim=1, keepdim=True))
    is_same_query = torch.eye(len(scores), dtype=torch.bool, device=scores.device)[:, :, None]
    logits = torch.cat([positive_scores, scores.masked_fill(is_same_query, -torch.inf).flatten(1)], dim=1)
    return -logits.log_softmax(dim=1)[:, 0].mean()
