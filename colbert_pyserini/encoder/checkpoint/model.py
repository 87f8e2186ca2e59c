"""A checkpoint's model in torch, which is the reference for every back end."""

import numpy as np
import torch
from numpy.typing import NDArray


class ColBERTModel(torch.nn.Module):
    """A transformer `backbone`, followed by the `projections`, truncation to `dim`, and normalization."""

    def __init__(self, backbone: torch.nn.Module, projections: list[torch.nn.Module], dim: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.projections = torch.nn.ModuleList(projections)
        self.dim = dim

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """Map token ids and an attention mask, both [batch, tokens], to float32 unit vectors [batch, tokens, dim]."""
        hidden = self.backbone(input_ids=ids, attention_mask=mask).last_hidden_state
        return torch.nn.functional.normalize(self.project(hidden.float()), dim=-1)

    def project(self, hidden: torch.Tensor) -> torch.Tensor:
        """Map the backbone's hidden states to vectors of `dim` dimensions, without normalizing them."""
        for layer in self.projections:
            hidden = layer({layer.module_input_name: hidden})[layer.module_output_name]
        return hidden[..., : self.dim]

    @torch.inference_mode()
    def encode_sequence(self, ids: NDArray[np.int32], key_count: int) -> NDArray[np.float32]:
        """Return the vectors of one sequence, whose first `key_count` tokens are the attention keys."""
        mask = torch.arange(len(ids)) < key_count
        return self(torch.from_numpy(ids).long()[None], mask.long()[None])[0].numpy()


def get_first_position(backbone: torch.nn.Module) -> int:
    """Return the position id of the first token. The RoBERTa family counts from after the padding id."""
    table = getattr(getattr(backbone, "embeddings", None), "position_embeddings", None)
    padding_index = getattr(table, "padding_idx", None)
    return 0 if padding_index is None else padding_index + 1
