"""Merging segments in bounded memory. Codes are copied without decoding, so merging is lossless."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from colbert_pyserini.store import ids
from colbert_pyserini.store.arrays import ArrayDirectory, ArrayDirectoryWriter, release_pages
from colbert_pyserini.store.codec import CENTROID_SHIFT, MAX_CENTROIDS, CentroidTable
from colbert_pyserini.store.kmeans import AssignCells, find_nearest_cells
from colbert_pyserini.store.posting_lists import append_search_arrays
from colbert_pyserini.store.segment import Segment, compute_starts, expand_ranges

MAX_SEGMENT_VECTORS = 1 << 30
"""The limit for one segment. The time to build its posting lists is superlinear in its size."""
_VECTORS_PER_BLOCK = 1 << 16
_LEVELS_MASK = (1 << CENTROID_SHIFT) - 1
_UNASSIGNED = np.uint32(MAX_CENTROIDS)


@dataclass(frozen=True)
class MergeInput:
    """A segment to merge, with a mask of its `deleted` rows."""

    segment: Segment
    deleted: np.ndarray | None = None

    def iter_blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield blocks of live rows, each with the indexes of their windows and of their vectors."""
        segment = self.segment
        step = max(1, _VECTORS_PER_BLOCK * len(segment) // segment.vector_count)
        for first in range(0, len(segment), step):
            rows = np.arange(first, min(first + step, len(segment)))
            rows = rows if self.deleted is None else rows[~self.deleted[rows]]
            windows = segment.get_windows(rows)[0]
            yield rows, windows, expand_ranges(segment["window_starts"], windows)[0]
            for array in segment.arrays.values():
                release_pages(array)


class SharedCentroids(NamedTuple):
    """The centroids of the inputs' codec. In an input's heads these are numbered first, before its local centroids."""

    centroids: np.ndarray
    tokens: np.ndarray
    stores_all: bool
    """Whether the segment stores all of them, in order, or only those that it uses."""


class SegmentWriter:
    """Writes one segment from inputs that are all uncompressed, or all compressed with `codewords` and `scale`.

    A centroid that several inputs have is stored once.
    """

    def __init__(self, path: Path, codewords: np.ndarray | None, shared: SharedCentroids | None, scale: float) -> None:
        self._writer, self._table, self._shared = ArrayDirectoryWriter(path), CentroidTable(), shared
        self._shared_numbers = np.full(len(shared.tokens) if shared else 0, _UNASSIGNED)
        self._ends = dict.fromkeys(("id_starts", "passage_starts", "window_starts"), 0)
        self._writer.append(**{name: np.zeros(1, np.int64) for name in self._ends})
        if codewords is not None:
            self._writer.append(codewords=codewords)
        if scale != 1:
            self._writer.append(scale=np.array([scale], np.float32))
        if shared and shared.stores_all:
            self._shared_numbers[:] = self._write_centroids(shared.centroids, shared.tokens)

    def has_capacity_for(self, merge_input: MergeInput) -> bool:
        """Return whether the segment would stay within its limits on centroids and vectors."""
        local_count = len(merge_input.segment["centroids"]) if merge_input.segment.compressed else 0
        return (
            len(self._table) + int(np.count_nonzero(self._shared_numbers == _UNASSIGNED)) + local_count <= MAX_CENTROIDS
            and self._ends["window_starts"] + merge_input.segment.vector_count <= MAX_SEGMENT_VECTORS
        )

    def add(self, merge_input: MergeInput) -> None:
        """Append the live passages of `merge_input`."""
        segment, writer = merge_input.segment, self._writer
        new_numbers = self._add_centroids(merge_input) if segment.compressed else None
        for rows, windows, vectors in merge_input.iter_blocks():
            for name, items in (("id_starts", rows), ("passage_starts", rows), ("window_starts", windows)):
                starts = compute_starts(segment[name][items + 1] - segment[name][items]) + self._ends[name]
                self._ends[name] = int(starts[-1])
                writer.append(**{name: starts[1:]})
            writer.append(id_bytes=segment["id_bytes"][expand_ranges(segment["id_starts"], rows)[0]])
            if new_numbers is None:
                writer.append(vectors=segment["vectors"].take(vectors, 0), token_ids=segment["token_ids"][vectors])
            else:
                heads = segment["heads"][vectors]
                heads = new_numbers[heads >> CENTROID_SHIFT] << CENTROID_SHIFT | heads & _LEVELS_MASK
                writer.append(heads=heads, codes=segment["codes"].take(vectors, 0))

    def _add_centroids(self, merge_input: MergeInput) -> np.ndarray:
        """Write the centroids that the input's live vectors use, and return the new number of each old one."""
        segment, shared = merge_input.segment, self._shared_numbers
        local = np.zeros(len(segment["centroids"]), np.uint32)
        is_used = np.zeros(len(shared) + len(local), bool)
        for _, _, vectors in merge_input.iter_blocks():
            is_used[segment["heads"][vectors] >> CENTROID_SHIFT] = True
        if self._shared:
            is_needed = is_used[: len(shared)] & (shared == _UNASSIGNED)
            shared[is_needed] = self._write_centroids(self._shared.centroids[is_needed], self._shared.tokens[is_needed])
        is_needed = is_used[len(shared) :]
        local[is_needed] = self._write_centroids(segment["centroids"][is_needed], segment["centroid_tokens"][is_needed])
        return np.concatenate([shared, local])

    def _write_centroids(self, centroids: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        numbers, new = self._table.add(centroids)
        self._writer.append(centroids=centroids[new], centroid_tokens=tokens[new])
        return numbers

    def finish(self, assign_cells: AssignCells) -> ArrayDirectory:
        """Write the docid hash table and the dense search arrays, and return the segment's manifest entry."""
        segment = Segment(self._writer.open_arrays())
        self._writer.append(id_table=ids.build_hash_table(segment["id_bytes"], segment["id_starts"]))
        if segment.compressed:
            append_search_arrays(self._writer, segment, assign_cells)
        return self._writer.finish()


def is_half_full(directory: ArrayDirectory) -> bool:
    """Return whether the segment exceeds half of a size limit, so that merging two of them would only copy them."""
    limits = {"centroids": MAX_CENTROIDS, "heads": MAX_SEGMENT_VECTORS, "vectors": MAX_SEGMENT_VECTORS}
    return any(2 * file.shape[0] > limits[name] for name, file in directory.arrays.items() if name in limits)


def merge_segments(
    inputs: Iterable[MergeInput],
    paths: Iterator[Path],
    codewords: np.ndarray | None = None,
    shared: SharedCentroids | None = None,
    scale: float = 1,
    assign_cells: AssignCells = find_nearest_cells,
) -> list[ArrayDirectory]:
    """Write the live passages of `inputs` as one segment, or several if they exceed its limits, at the next `paths`."""
    directories, writer = [], None
    for merge_input in inputs:
        if merge_input.deleted is not None and merge_input.deleted.all():
            continue
        if writer and not writer.has_capacity_for(merge_input):
            directories.append(writer.finish(assign_cells))
            writer = None
        writer = writer or SegmentWriter(next(paths), codewords, shared, scale)
        writer.add(merge_input)
    return [*directories, writer.finish(assign_cells)] if writer else directories
