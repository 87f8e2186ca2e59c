"""MaxSim between queries and texts that are in no index."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from colbert_pyserini.encoder.sequences import Vectors
from colbert_pyserini.errors import InputError
from colbert_pyserini.kernels.maxsim_reference import maxsim

type WindowEncoder = Callable[[list[str]], Iterable[Iterable[Vectors]]]
"""Yields, for each text, the vectors of each of its windows."""


@dataclass
class TokenCounts:
    """By text: the number of vectors of each query, and the number of tokens that the model read for each passage."""

    queries: dict[str, int] = field(default_factory=dict)
    passages: dict[str, int] = field(default_factory=dict)


def score_pairs(
    queries: Sequence[Vectors], text_lists: Sequence[Sequence[str]], encode: WindowEncoder
) -> list[list[float]]:
    """Return each query's score for each of its texts, which is the MaxSim of the text's best window.

    A text is encoded once, however many queries share it, and its vectors are discarded once they are scored.
    """
    occurrences: dict[str, list[tuple[int, int]]] = {}
    for query_index, texts in enumerate(text_lists):
        for position, text in enumerate(texts):
            if not isinstance(text, str):
                raise InputError(f"A passage must be a string, not {type(text).__name__}.")
            occurrences.setdefault(text, []).append((query_index, position))
    scores = [[-math.inf] * len(texts) for texts in text_lists]
    for pairs, windows in zip(occurrences.values(), encode(list(occurrences)), strict=True):
        for window in windows:
            for query_index, position in pairs:
                scores[query_index][position] = max(scores[query_index][position], maxsim(queries[query_index], window))
    return scores
