"""Term statistics for feedback. A stored vector's term is its centroid or, if it is uncompressed, its token."""

from collections.abc import Sequence

import numpy as np
import xxhash

from colbert_pyserini.errors import InputError
from colbert_pyserini.store.codec import CENTROID_SHIFT
from colbert_pyserini.store.segment import Segment, compute_starts

_WINDOWS_PER_BLOCK = 1 << 14


class TermStatistics:
    """Numbers the terms of all segments, and counts the windows that contain each. As in Lucene, deleted ones count."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self._segments = segments
        frequencies = list(map(_count_windows_by_term, segments))
        self._offsets = compute_starts(list(map(len, frequencies)))
        keys = [_compute_keys(segment, len(counts)) for segment, counts in zip(segments, frequencies, strict=True)]
        distinct_keys, self._term_ids = np.unique(np.concatenate(keys), return_inverse=True)
        # A token can occur only in uncompressed windows, and a centroid only in compressed ones.
        compressed_count = sum(segment.window_count for segment in segments if segment.compressed)
        uncompressed_count = sum(segment.window_count for segment in segments) - compressed_count
        window_counts = np.where(distinct_keys < 0, compressed_count, uncompressed_count)
        self._idf = 1 + np.log((window_counts + 1) / (np.bincount(self._term_ids, np.concatenate(frequencies)) + 1))

    def get_window_terms(self, segment_index: int, window: int) -> np.ndarray:
        """Return the term of each vector of a window."""
        segment = self._segments[segment_index]
        span = slice(*segment["window_starts"][window : window + 2])
        local_terms = segment["heads"][span] >> CENTROID_SHIFT if segment.compressed else segment["token_ids"][span]
        return self._term_ids[self._offsets[segment_index] + local_terms]

    def compute_tf_idf(self, terms: np.ndarray) -> np.ndarray:
        """Return, for each of `terms`, its frequency among them times its inverse document frequency."""
        _, inverse, counts = np.unique(terms, return_inverse=True, return_counts=True)
        return counts[inverse] * self._idf[terms]


def _compute_keys(segment: Segment, term_count: int) -> np.ndarray:
    """Return each token's id, or a negative hash of each centroid: segments share centroids, but not their ids."""
    if not segment.compressed:
        return np.arange(term_count)
    return np.fromiter((~(xxhash.xxh3_64_intdigest(row) >> 1) for row in segment["centroids"]), np.int64, term_count)


def _count_windows_by_term(segment: Segment) -> np.ndarray:
    if segment.compressed:
        return np.diff(segment["list_starts"])
    if segment["token_ids"].min() < 0:
        raise InputError(
            "prf weights a vector by the frequency of its centroid or token, and this index has uncompressed vectors "
            "with no tokens. Build it from texts, compress it, or leave out prf."
        )
    vocabulary_size = int(segment["token_ids"].max()) + 1
    counts = np.zeros(vocabulary_size, np.int64)
    for first_window in range(0, segment.window_count, _WINDOWS_PER_BLOCK):
        starts = segment["window_starts"][first_window : first_window + _WINDOWS_PER_BLOCK + 1]
        pairs = np.repeat(np.arange(len(starts) - 1) * vocabulary_size, np.diff(starts))
        pairs += segment["token_ids"][starts[0] : starts[-1]]
        counts += np.bincount(np.unique(pairs) % vocabulary_size, minlength=vocabulary_size)
    return counts
