"""The store of the next commit: its segments, the policy for merging them, and the snapshot of their rows."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from colbert_pyserini.indexing.lucene_side import OpenCommit
from colbert_pyserini.indexing.spool import Spool
from colbert_pyserini.store import ids
from colbert_pyserini.store.arrays import ArrayDirectory, ArrayDirectoryWriter, create_corruption_error, verify_checksum
from colbert_pyserini.store.merge import MergeInput, is_half_full, merge_segments
from colbert_pyserini.store.migrations import is_outdated_segment
from colbert_pyserini.store.snapshot import SegmentSet, Store, open_segment

_MAX_SMALL_SEGMENTS = 6
_DOCIDS_PER_BATCH = 100_000


class _SegmentEntry(NamedTuple):
    directory: ArrayDirectory
    deleted: np.ndarray


class PendingSegments:
    """The segments of `base`, as a change deletes rows, adds segments and merges them.

    Attributes:
        new_paths: Yields an unused path in `data_directory` for each new segment.
        base_compressed: The compressed segments of `base`, even if they have since been deleted or merged.
    """

    def __init__(self, data_directory: Path, generation: int, base: Store | None) -> None:
        self._data_directory, self._base = data_directory, base
        self.new_paths = (data_directory / f"{generation:06}-{number}" for number in itertools.count())
        self.base_compressed = [segment for segment in base.segments if segment.compressed] if base else []
        self._base_deleted = np.array(base.deleted if base else [], bool)
        # Each entry's mask is a view of `_base_deleted`.
        self._entries = (
            list(map(_SegmentEntry, base.manifest.segments, base.split_by_segment(self._base_deleted))) if base else []
        )

    @property
    def directories(self) -> tuple[ArrayDirectory, ...]:
        """The segments that have a live row."""
        return tuple(directory for directory, deleted in self._entries if not deleted.all())

    def open_rows(self) -> SegmentSet:
        """Open the segments that have a live row."""
        masks = [deleted for _, deleted in self._entries if not deleted.all()]
        segments = [open_segment(directory, self._data_directory) for directory in self.directories]
        return SegmentSet(segments, np.concatenate([np.zeros(0, bool), *masks]))

    def mark_deleted(self, docids: Iterable[str]) -> None:
        """Mark the base's rows of `docids` as deleted. Unknown ids are ignored."""
        assert self._base is not None
        for rows in map(self._base.find_rows, itertools.batched(docids, _DOCIDS_PER_BATCH)):
            self._base_deleted[rows[rows != ids.ABSENT]] = True

    def clear(self) -> None:
        """Remove all segments."""
        self._entries = []

    def extend(self, directories: Iterable[ArrayDirectory]) -> None:
        """Append newly written segments."""
        for directory in directories:
            row_count = directory.arrays["id_starts"].shape[0] - 1
            self._entries.append(_SegmentEntry(directory, np.zeros(row_count, bool)))

    def pop_uncompressed(self) -> list[MergeInput]:
        """Remove and return the uncompressed segments."""
        return self._pop([entry for entry in self._entries if "codes" not in entry.directory.arrays])

    def merge_all(self) -> None:
        """Merge each group of compatible segments, dropping deleted rows."""
        for entries in self._group_compatible():
            if len(entries) > 1 or entries[0].deleted.any() or is_outdated_segment(entries[0].directory):
                self._merge(entries)

    def merge_smallest(self) -> None:
        """Limit the number of small segments.

        A segment is merged only with others whose total size is at least its size, so a passage is rarely copied.
        """
        for group in self._group_compatible():
            entries = [entry for entry in group if not is_half_full(entry.directory)]
            if len(entries) > _MAX_SMALL_SEGMENTS:
                entries.sort(key=lambda entry: entry.directory.size)
                sizes = np.array([entry.directory.size for entry in entries])
                too_large = np.flatnonzero(sizes[2:] > np.cumsum(sizes)[1:-1])
                self._merge(entries[: 2 + too_large[0]] if len(too_large) else entries)

    def _group_compatible(self) -> list[list[_SegmentEntry]]:
        """Return the groups that can be merged: all uncompressed, or all compressed with the same scale."""
        groups = defaultdict[object, list[_SegmentEntry]](list)
        for entry in self._entries:
            groups["codes" in entry.directory.arrays, entry.directory.arrays.get("scale")].append(entry)
        return list(groups.values())

    def _pop(self, entries: Sequence[_SegmentEntry]) -> list[MergeInput]:
        """Verify, remove and open segments that are about to be copied."""
        for entry in entries:
            for path, file in entry.directory.get_files(self._data_directory).items():
                verify_checksum(path, file.checksum)
        names = {entry.directory.name for entry in entries}
        self._entries = [entry for entry in self._entries if entry.directory.name not in names]
        return [MergeInput(open_segment(directory, self._data_directory), deleted) for directory, deleted in entries]

    def _merge(self, entries: Sequence[_SegmentEntry]) -> None:
        inputs = self._pop(entries)
        first = inputs[0].segment
        self.extend(merge_segments(inputs, self.new_paths, first.arrays.get("codewords"), scale=first.scale))


def write_snapshot(
    path: Path, segments: PendingSegments, lucene: OpenCommit | None, base: Store | None, spool: Spool | None
) -> ArrayDirectory:
    """Write each row's deletion flag, Lucene document number, and digests (from `spool`, or otherwise `base`)."""
    rows = segments.open_rows()
    doc_numbers, digests = np.full(len(rows.deleted), ids.ABSENT, np.int32), np.zeros((len(rows.deleted), 2), np.int64)
    internal_generations = []
    if lucene:
        _assign_by_docid(
            doc_numbers, rows, ((docids, numbers) for numbers, docids in lucene.reader.iter_docid_batches())
        )
        if lucene.commit.external is None:
            internal_generations = [lucene.commit.generation]
            if missing_count := rows.num_docs - np.count_nonzero(doc_numbers != ids.ABSENT):
                raise create_corruption_error(
                    lucene.reader.path, f"it is missing {missing_count:,} of the store's passages"
                )
    if base:
        _copy_digests(base, rows, digests, [directory.name for directory in segments.directories])
    if spool:
        _assign_by_docid(digests, rows, spool.iter_digests())
    writer = ArrayDirectoryWriter(path)
    writer.append(deleted=rows.deleted.view(np.uint8), digests=digests)
    writer.append(lucene_numbers=doc_numbers, lucene_generation=np.array(internal_generations, np.int64))
    return writer.finish()


def _copy_digests(base: Store, rows: SegmentSet, digests: np.ndarray, segment_names: list[str]) -> None:
    """Copy the digests of `base`. Only merged segments need lookups by id, so a small change stays fast."""
    digests_by_segment = dict(zip(segment_names, rows.split_by_segment(digests), strict=True))
    columns = (
        base.manifest.segments,
        base.segments,
        base.split_by_segment(base.deleted),
        base.split_by_segment(base.digests),
    )
    for directory, segment, deleted, base_digests in zip(*columns, strict=True):
        if directory.name in digests_by_segment:
            digests_by_segment[directory.name][:] = base_digests
        else:
            batches = SegmentSet([segment], deleted).iter_docid_batches()
            _assign_by_docid(digests, rows, ((docids, base_digests[local_rows]) for local_rows, docids in batches))
    digests[rows.deleted] = 0


def _assign_by_docid(output: np.ndarray, rows: SegmentSet, batches: Iterable[tuple[list[str], np.ndarray]]) -> None:
    """Write the value of each docid in `batches` to its row of `output`, if it has a row."""
    for docids, values in batches:
        target_rows = rows.find_rows(docids)
        has_row = target_rows != ids.ABSENT
        output[target_rows[has_row]] = values[has_row]
