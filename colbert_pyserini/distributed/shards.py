"""Partitioning a commit's rows into one shard per worker, and opening a shard as a store."""

import itertools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from msgspec.structs import replace

from colbert_pyserini.store import ids
from colbert_pyserini.store.arrays import ArrayDirectory, create_corruption_error, release_pages, verify_checksum
from colbert_pyserini.store.manifest import STORE_DIRECTORY, Manifest
from colbert_pyserini.store.segment import Segment, compute_starts
from colbert_pyserini.store.snapshot import SegmentSet, Store, open_segment
from colbert_pyserini.utils.jit import kernel

_MIN_SPLIT_POINTS_PER_SHARD = 8
_MAX_VERIFIED_BYTES_PER_SEGMENT = 1 << 27
_PER_VECTOR_ARRAYS = ("heads", "codes", "vectors", "token_ids")
_PER_WINDOW_ARRAYS = ("mean_codes", "mean_weights")
_POSTING_ARRAYS = ("list_starts", "list_windows")


class SegmentRange(NamedTuple):
    """The rows from `start` up to `stop` of a segment."""

    directory: ArrayDirectory
    start: int
    stop: int


@dataclass(frozen=True)
class Shard:
    """A commit's rows from `start` up to `stop`. It lists its files and deletions, so later commits leave it as is."""

    path: Path
    manifest: Manifest
    start: int
    stop: int
    ranges: tuple[SegmentRange, ...]
    deleted_bits: np.ndarray


def partition_store(store: Store, worker_count: int) -> list[Shard]:
    """Return shards of about equal size in bytes. A tiny index has fewer than `worker_count`."""
    segment_bounds = list(zip(store.manifest.segments, itertools.pairwise(store.starts.tolist()), strict=True))
    shards = []
    for start, stop in itertools.pairwise(_choose_boundaries(store, worker_count) if store.segments else ()):
        ranges = tuple(
            SegmentRange(directory, max(start, low) - low, min(stop, high) - low)
            for directory, (low, high) in segment_bounds
            if max(start, low) < min(stop, high)
        )
        shards.append(Shard(store.path, store.manifest, start, stop, ranges, np.packbits(store.deleted[start:stop])))
    return shards


def _choose_boundaries(store: Store, worker_count: int) -> list[int]:
    """Return the first row of each shard, followed by the row count.

    A segment is split only at multiples of 1/2^n of its vectors. So no worker opens a segment for a few rows, and a
    small commit does not move the boundaries, which lets workers reuse their open segments and GPU copies.
    """
    byte_starts = compute_starts([directory.size for directory in store.manifest.segments])
    shard_bytes, boundaries = byte_starts[-1] / worker_count, {0, int(store.starts[-1])}
    for offset in shard_bytes * np.arange(1, worker_count):
        index = int(np.searchsorted(byte_starts, offset, "right")) - 1
        segment, segment_bytes = store.segments[index], byte_starts[index + 1] - byte_starts[index]
        parts = 2 ** max(0, math.ceil(math.log2(_MIN_SPLIT_POINTS_PER_SHARD * segment_bytes / shard_bytes) - 1e-9))
        vector = round((offset - byte_starts[index]) / segment_bytes * parts) * segment.vector_count // parts
        row = np.searchsorted(segment["passage_starts"], np.searchsorted(segment["window_starts"], vector))
        boundaries.add(int(store.starts[index] + row))
    return sorted(boundaries)


class ShardStore(Store):
    """A shard as a store, with rows numbered from 0. It has vectors and ids, but no Lucene side."""

    def __init__(self, shard: Shard) -> None:
        self.path = shard.path
        self.manifest = replace(shard.manifest, segments=tuple(map(_with_range_checksums, shard.ranges)), lucene=None)
        segments = [_open_range(shard.path / STORE_DIRECTORY, segment_range) for segment_range in shard.ranges]
        SegmentSet.__init__(
            self, segments, np.unpackbits(shard.deleted_bits, count=shard.stop - shard.start).view(bool)
        )


def _with_range_checksums(segment_range: SegmentRange) -> ArrayDirectory:
    """Return the directory with checksums that are unique to the range, because they key the GPU's segment cache."""
    directory, start, stop = segment_range
    files = {name: replace(file, checksum=f"{file.checksum}:{start}:{stop}") for name, file in directory.arrays.items()}
    return replace(directory, arrays=files)


_open_segments: WeakValueDictionary[tuple[object, ...], Segment] = WeakValueDictionary()


def _open_range(data_directory: Path, segment_range: SegmentRange) -> Segment:
    directory, start, stop = segment_range
    key = (start, stop, *(file.checksum for file in directory.arrays.values()))
    if (segment := _open_segments.get(key)) is not None:
        return segment
    segment, byte_count = open_segment(directory, data_directory), 0
    for path, file in sorted(directory.get_files(data_directory).items(), key=lambda item: item[1].size):
        if (byte_count := byte_count + file.size) <= _MAX_VERIFIED_BYTES_PER_SEGMENT:
            verify_checksum(path, file.checksum)  # This node may have another index at the same path.
    if name := segment.find_invalid_offsets():
        raise create_corruption_error(
            data_directory / directory.name / f"{name}.bin", "its offsets are unsorted or out of bounds"
        )
    if stop - start < len(segment):
        segment = Segment(_SlicedArrays(segment, start, stop))
    return _open_segments.setdefault(key, segment)


class _SlicedArrays(dict[str, np.ndarray]):
    """The arrays for a range of a segment's rows. Vectors stay memory-mapped; posting lists are copied on first use."""

    def __init__(self, segment: Segment, start: int, stop: int) -> None:
        super().__init__({name: array for name, array in segment.arrays.items() if name not in _POSTING_ARRAYS})
        id_starts, windows = segment["id_starts"][start : stop + 1], segment["passage_starts"][start : stop + 1]
        vectors = segment["window_starts"][windows[0] : windows[-1] + 1]
        for name, offsets in (("id_starts", id_starts), ("passage_starts", windows), ("window_starts", vectors)):
            self[name] = _make_read_only(offsets - offsets[0])
        for names, offsets in ((_PER_VECTOR_ARRAYS, vectors), (_PER_WINDOW_ARRAYS, windows)):
            self.update({name: segment[name][offsets[0] : offsets[-1]] for name in self.keys() & names})
        self["id_bytes"] = segment["id_bytes"][id_starts[0] : id_starts[-1]]
        self["id_table"] = _make_read_only(ids.build_hash_table(self["id_bytes"], self["id_starts"]))
        self._segment, self._window_range = segment, (int(windows[0]), int(windows[-1]))

    def __missing__(self, name: str) -> np.ndarray:
        if name not in _POSTING_ARRAYS:
            raise KeyError(name)
        list_starts, postings = self._segment["list_starts"], self._segment["list_windows"]
        sliced = _slice_posting_lists(list_starts, postings, *self._window_range)
        self.update(zip(_POSTING_ARRAYS, map(_make_read_only, sliced), strict=True))
        release_pages(postings)
        return self[name]


def _make_read_only(array: np.ndarray) -> np.ndarray:
    """Return `array`, read-only like a memory-mapped one, or Numba would compile every kernel a second time."""
    array.flags.writeable = False
    return array


@kernel
def _slice_posting_lists(
    list_starts: np.ndarray, postings: np.ndarray, start: int, stop: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each centroid's windows from `start` up to `stop`, renumbered from 0. Each list is ascending."""
    new_starts, skipped = np.zeros(len(list_starts), np.int64), np.empty(len(list_starts), np.int64)
    for centroid in range(len(list_starts) - 1):
        windows = postings[list_starts[centroid] : list_starts[centroid + 1]]
        skipped[centroid] = np.searchsorted(windows, start)
        new_starts[centroid + 1] = new_starts[centroid] + np.searchsorted(windows[skipped[centroid] :], stop)
    new_postings = np.empty(new_starts[-1], postings.dtype)
    for centroid in range(len(list_starts) - 1):
        windows = postings[list_starts[centroid] : list_starts[centroid + 1]][skipped[centroid] :]
        for index in range(new_starts[centroid + 1] - new_starts[centroid]):
            new_postings[new_starts[centroid] + index] = windows[index] - start
    return new_starts, new_postings
