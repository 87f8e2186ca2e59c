"""A passage's windows, and the one that determines its score."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from colbert_pyserini.kernels.scorer import NumbaScorer
from colbert_pyserini.store.codec import CENTROID_SHIFT
from colbert_pyserini.store.snapshot import Store


@dataclass(frozen=True, eq=False)
class WindowVectors:
    """The stored vectors of one window of a passage."""

    vectors: np.ndarray
    """float32 [vectors, dim], decompressed."""
    token_ids: np.ndarray
    """int32 [vectors]. A pooled vector has the highest id among its tokens, and -1 means unknown."""


class Windows:
    """Reads and scores the windows of single passages of `store`."""

    def __init__(self, store: Store) -> None:
        self.store = store

    @cached_property
    def _scorer(self) -> NumbaScorer:
        """One passage's windows are scored on the CPU, whatever scores the candidates."""
        return NumbaScorer(self.store)

    def locate(self, row: int) -> tuple[int, np.ndarray]:
        """Return the index of the segment that contains `row`, and the numbers of the row's windows in it."""
        ((segment_index, _, local_rows),) = self.store.group_by_segment(np.array([row]))
        return segment_index, self.store.segments[segment_index].get_windows(local_rows)[0]

    def read_token_ids(self, row: int) -> list[np.ndarray]:
        """Return the stored token ids of each window of `row`. A compressed vector has the id of its centroid."""
        segment_index, windows = self.locate(row)
        segment = self.store.segments[segment_index]
        spans = [slice(*segment["window_starts"][window : window + 2]) for window in windows]
        if segment.compressed:
            return [segment["centroid_tokens"][segment["heads"][span] >> CENTROID_SHIFT] for span in spans]
        return [np.array(segment["token_ids"][span]) for span in spans]

    def find_best(self, query: np.ndarray, segment_index: int, windows: np.ndarray) -> int:
        """Return the position in `windows` of the one with the highest MaxSim for `query`."""
        return int(self._scorer.score_windows(query, segment_index, windows).argmax()) if len(windows) > 1 else 0
