"""Sample texts, and the measure of how far a back end's vectors deviate from torch's."""

from collections.abc import Sequence
from importlib.resources import files
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from colbert_pyserini.encoder.sequences import TokenSequence, Vectors
from colbert_pyserini.encoder.tokenizer import ColBERTTokenizer
from colbert_pyserini.kernels.maxsim_reference import maxsim

if TYPE_CHECKING:
    from colbert_pyserini.encoder.checkpoint.reader import Checkpoint

_MAX_SAMPLE_TOKENS = 300


class Deviation(NamedTuple):
    """Errors as fractions of a spread, because some checkpoints keep all their vectors, and errors, close together."""

    scores: float
    """The standard deviation of a query's score errors, divided by that of its scores."""
    worst_token: float
    """The largest error of a vector, divided by the vectors' spread."""

    def is_within(self, tolerance: "Deviation") -> bool:
        """Return whether both errors are at most those of `tolerance`. NaN exceeds every tolerance."""
        return self.scores <= tolerance.scores and self.worst_token <= tolerance.worst_token

    def __str__(self) -> str:
        return (
            f"scores off by {100 * self.scores:.3g}% of their spread, the worst token by {100 * self.worst_token:.3g}%"
        )


def measure_spread(vectors: np.ndarray) -> float:
    """Return the root mean square distance of `vectors` from their mean."""
    return float(np.sqrt(vectors.var(axis=0).sum()))


def measure_deviation(actual: Sequence[Vectors], expected: Sequence[Vectors], query_count: int) -> Deviation:
    """Compare two encodings of the same texts: `query_count` queries, followed by passages."""

    def score_and_concatenate(texts: Sequence[Vectors]) -> tuple[np.ndarray, np.ndarray]:
        arrays = [vectors.astype(np.float64) for vectors in texts]
        scores = [[maxsim(query, passage) for passage in arrays[query_count:]] for query in arrays[:query_count]]
        return np.array(scores), np.concatenate(arrays)

    (scores, vectors), (expected_scores, expected_vectors) = map(score_and_concatenate, (actual, expected))
    with np.errstate(all="ignore"):
        score_error = np.sqrt((scores - expected_scores).var(axis=1).mean() / expected_scores.var(axis=1).mean())
        token_error = np.linalg.norm(vectors - expected_vectors, axis=1).max() / measure_spread(expected_vectors)
    return Deviation(float(score_error), float(token_error))


def load_samples(
    checkpoint: "Checkpoint", split: Literal["calibration", "validation"]
) -> tuple[list[TokenSequence], list[TokenSequence]]:
    """Tokenize alternate queries and passages of samples.txt. One long passage, made of the others, comes last."""
    sections = files(__name__).joinpath("samples.txt").read_text(encoding="utf-8").split("\n\n")
    queries, passages = (section.splitlines()[split == "validation" :: 2] for section in sections)
    settings = checkpoint.settings
    passage_length = min(_MAX_SAMPLE_TOKENS, settings.position_limit)
    tokenizer = ColBERTTokenizer(checkpoint.tokenizer, settings, settings.query_length, passage_length)
    passage_windows = tokenizer.tokenize_passages([*passages, " ".join(passages[::-1])], "cut").windows
    return tokenizer.tokenize_queries(queries).windows.to_sequences(), passage_windows.to_sequences()
