"""The model's inputs: one token sequence, or many in flat arrays."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from colbert_pyserini.store.segment import compute_starts, expand_ranges
from colbert_pyserini.utils.jit import kernel

type Vectors = NDArray[np.float32]
"""Token vectors, [tokens, dim]."""


@dataclass(frozen=True, slots=True)
class TokenSequence:
    """One input of the model."""

    ids: NDArray[np.int32]
    key_count: int
    """The number of leading tokens that are attention keys. The rest are a query's expansion."""
    token_mask: NDArray[np.bool_]
    """For each token, whether its vector is part of the output."""


class TokenBatch(NamedTuple):
    """The fields of many `TokenSequence`s, concatenated. Sequence i spans `starts[i]` to `starts[i + 1]`."""

    ids: NDArray[np.int32]
    token_mask: NDArray[np.bool_]
    starts: NDArray[np.int64]
    key_counts: NDArray[np.int32]

    @staticmethod
    def from_sequences(sequences: Sequence[TokenSequence]) -> "TokenBatch":
        """Concatenate `sequences`."""
        return TokenBatch(
            np.concatenate([sequence.ids for sequence in sequences]),
            np.concatenate([sequence.token_mask for sequence in sequences]),
            compute_starts([len(sequence.ids) for sequence in sequences]),
            np.array([sequence.key_count for sequence in sequences], np.int32),
        )

    def to_sequences(self) -> list[TokenSequence]:
        """Return each sequence as views of this batch's arrays."""
        bounds = itertools.pairwise(self.starts.tolist())
        return [
            TokenSequence(self.ids[start:end], key_count, self.token_mask[start:end])
            for (start, end), key_count in zip(bounds, self.key_counts.tolist(), strict=True)
        ]

    def get_vector_starts(self) -> NDArray[np.int64]:
        """Return the offset of each sequence's first vector in the output, followed by the number of vectors."""
        return _compute_vector_starts(self.token_mask, self.starts)

    def select(self, indexes: np.ndarray) -> "TokenBatch":
        """Return a copy of the sequences at `indexes`."""
        tokens, starts = expand_ranges(self.starts, indexes)
        return TokenBatch(self.ids[tokens], self.token_mask[tokens], starts, self.key_counts[indexes])

    def slice(self, first: int, end: int) -> "TokenBatch":
        """Return a view of the sequences from `first` up to `end`."""
        starts = self.starts[first : end + 1]
        tokens = slice(starts[0], starts[-1])
        return TokenBatch(self.ids[tokens], self.token_mask[tokens], starts - starts[0], self.key_counts[first:end])

    def find_end(self, first: int, max_tokens: int) -> int:
        """Return the end of the longest run of sequences from `first` that fits in `max_tokens`, or `first + 1`."""
        return max(first + 1, int(self.starts.searchsorted(self.starts[first] + max_tokens, "right")) - 1)

    def split(self, max_tokens: int) -> Iterator["TokenBatch"]:
        """Yield consecutive batches of at most `max_tokens`. A longer sequence is a batch by itself."""
        first = 0
        while first < len(self.key_counts):
            yield self.slice(first, first := self.find_end(first, max_tokens))


@kernel
def _compute_vector_starts(token_mask: np.ndarray, starts: np.ndarray) -> np.ndarray:
    vector_starts = np.zeros(len(starts), np.int64)
    for sequence in range(len(starts) - 1):
        count = 0
        for is_selected in token_mask[starts[sequence] : starts[sequence + 1]]:
            count += is_selected
        vector_starts[sequence + 1] = vector_starts[sequence] + count
    return vector_starts


class SequenceLayout(NamedTuple):
    """A checkpoint's `Template` with the lengths in effect, as the arguments of `build_sequences`."""

    opening: NDArray[np.int32]
    closing: NDArray[np.int32]
    vocabulary_mask: NDArray[np.bool_]
    """For each token id, whether its vector is part of the output."""
    capacity: int
    """The maximum number of text tokens between `opening` and `closing`."""
    padded_length: int = 0
    """The length to which a text of one window is expanded."""
    padding_id: int = 0
    attend_to_padding: bool = False


@kernel
def build_sequences(
    text_ids: np.ndarray,
    text_lengths: np.ndarray,
    window_counts: np.ndarray,
    opening: np.ndarray,
    closing: np.ndarray,
    vocabulary_mask: np.ndarray,
    capacity: int,
    padded_length: int,
    padding_id: int,
    attend_to_padding: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the fields of a `TokenBatch`, from the windows' concatenated tokens and a `SequenceLayout`'s fields."""
    starts, key_counts = np.zeros(len(text_lengths) + 1, np.int64), np.empty(len(text_lengths), np.int32)
    window = 0
    for count in window_counts:
        for _ in range(count):
            # MaxSim needs a vector, even from an empty text under a checkpoint that has no markers or skips them.
            length = len(opening) + min(text_lengths[window], capacity) + len(closing)
            padded = max(length, padded_length if count == 1 else 0, 1)
            starts[window + 1] = starts[window] + padded
            key_counts[window] = padded if attend_to_padding else length or 1
            window += 1
    ids, token_mask, text_start = np.empty(starts[-1], np.int32), np.empty(starts[-1], np.bool_), 0
    for window, text_length in enumerate(text_lengths):
        position = starts[window]
        for part in (opening, text_ids[text_start : text_start + min(text_length, capacity)], closing):
            for token in part:
                ids[position] = token
                position += 1
        ids[position : starts[window + 1]] = padding_id
        text_start, has_vector = text_start + text_length, False
        for position in range(starts[window], starts[window + 1]):
            token_mask[position] = vocabulary_mask[ids[position]]
            has_vector |= token_mask[position]
        token_mask[starts[window]] |= not has_vector
    return ids, token_mask, starts, key_counts
