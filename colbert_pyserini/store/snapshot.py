"""A read-only view of the store at one commit. Rows number the passages of all segments consecutively."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from colbert_pyserini.errors import InvalidIndexError, MissingPassageError
from colbert_pyserini.store import ids, migrations
from colbert_pyserini.store.arrays import ArrayDirectory, ArrayFile, create_corruption_error, verify_checksum
from colbert_pyserini.store.codec import INVALID_CENTROID
from colbert_pyserini.store.leases import Lease
from colbert_pyserini.store.manifest import STORE_DIRECTORY, Manifest, read_manifest, resolve_index_path
from colbert_pyserini.store.segment import Segment, compute_starts
from colbert_pyserini.utils.files import PathLike

_MAX_BYTES_VERIFIED_ON_OPEN = 1 << 28
_DOCIDS_PER_BATCH = 200_000


def open_segment(directory: ArrayDirectory, parent: Path) -> Segment:
    """Memory-map the segment `directory` under `parent`, and migrate it to the current format."""
    return Segment(migrations.migrate_segment(directory.open(parent)))


class SegmentSet:
    """Segments under one row numbering, with a mask of the `deleted` rows."""

    def __init__(self, segments: Sequence[Segment], deleted: np.ndarray) -> None:
        self.segments, self.deleted = segments, deleted
        self.starts = compute_starts([len(segment) for segment in segments])
        self.num_docs = len(deleted) - int(np.count_nonzero(deleted))

    def get_live_rows(self) -> np.ndarray:
        """Return the rows that are not deleted."""
        return np.flatnonzero(~self.deleted)

    def iter_docid_batches(self) -> Iterator[tuple[np.ndarray, list[str]]]:
        """Yield batches of live rows, each with their docids."""
        for first in range(0, len(self.deleted), _DOCIDS_PER_BATCH):
            rows = first + np.flatnonzero(~self.deleted[first : first + _DOCIDS_PER_BATCH])
            yield rows, self.docids(rows)

    def split_by_segment(self, row_values: np.ndarray) -> list[np.ndarray]:
        """Return one view of `row_values`, an array with an entry for each row, for each segment."""
        return np.split(row_values, self.starts[1:])[:-1]

    def find_rows(self, docids: Sequence[str]) -> np.ndarray:
        """Return the live row of each docid, or `ids.ABSENT`."""
        packed_docids = ids.pack_docids(docids)
        if len(packed_docids[1]) != len(docids) + 1:
            # A docid contains a line feed. No stored docid contains white space, so with a space it is still absent.
            packed_docids = ids.pack_docids([docid.replace("\n", " ") for docid in docids])
        rows = np.full(len(docids), ids.ABSENT)
        for start, segment in zip(self.starts, self.segments, strict=False):
            segment_rows = segment.find_rows(*packed_docids)
            is_live = (segment_rows != ids.ABSENT) & ~self.deleted[segment_rows + start]
            np.copyto(rows, segment_rows + start, where=is_live)
        return rows

    def get_rows(self, docids: Sequence[str]) -> np.ndarray:
        """Return the live row of each docid.

        Raises:
            MissingPassageError: A docid is not in the index. Dropping it would silently change a ranking.
        """
        rows = self.find_rows(docids)
        if len(missing := np.flatnonzero(rows == ids.ABSENT)):
            names = ", ".join(repr(docids[position]) for position in missing[:3])
            count = f"{len(missing):,} of {len(docids):,}"
            subject = f"{count} requested passages, such as" if len(docids) > 1 else "the passage"
            raise MissingPassageError(
                f"The index is missing {subject} {names}. "
                "Check that the docids belong to this collection, or index those passages too."
            )
        return rows

    def group_by_segment(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray | slice, np.ndarray]]:
        """Yield, for each segment with any of `rows`: its index, their positions in `rows`, and their local rows."""
        if len(self.segments) == 1:
            yield 0, slice(None), rows
            return
        for segment_index, (start, end) in enumerate(itertools.pairwise(self.starts)):
            if len(positions := np.flatnonzero((rows >= start) & (rows < end))):
                yield segment_index, positions, rows[positions] - start

    def docids(self, rows: np.ndarray) -> list[str]:
        """Return the docid of each row.

        Args:
            rows: An integer array of row numbers.

        Returns:
            The docids, in the order of `rows`.

        Raises:
            InvalidIndexError: A segment's docid table is corrupt.
        """
        if len(self.segments) == 1:
            return self._get_local_docids(0, rows)
        docids = np.empty(len(rows), object)
        for segment_index, positions, local_rows in self.group_by_segment(rows):
            docids[positions] = self._get_local_docids(segment_index, local_rows)
        return docids.tolist()

    def _get_local_docids(self, segment_index: int, local_rows: np.ndarray) -> list[str]:
        docids = self.segments[segment_index].get_docids(local_rows)
        if len(docids) != len(local_rows):  # Otherwise docids would be paired with other passages' scores.
            raise InvalidIndexError("An id_bytes.bin of the index is corrupt. Run `verify` to identify it.")
        return docids


class Store(SegmentSet):
    """The latest commit of the index at `path`. Later commits do not affect it.

    Checksums of files shared with `earlier`, an open store of the same index, are not verified again.
    """

    def __init__(self, path: PathLike, previous: "Store | None" = None) -> None:
        self.path, verified_files = resolve_index_path(path), previous.files if previous else {}
        while True:
            self.manifest = read_manifest(self.path)
            try:
                self._open_commit(self.manifest, self.path / STORE_DIRECTORY, verified_files)
                open_error = None
            except FileNotFoundError as error:
                open_error = create_corruption_error(Path(error.filename), "it is missing")
            except InvalidIndexError as error:
                open_error = error
            # If the manifest is unchanged, the lease preceded any clean-up, so an error is not due to a writer.
            if read_manifest(self.path) == self.manifest:
                if open_error:
                    raise open_error
                return

    def _open_commit(self, manifest: Manifest, store_directory: Path, verified_files: Mapping[Path, ArrayFile]) -> None:
        self.lease = Lease(store_directory / manifest.snapshot.name)
        snapshot = migrations.migrate_snapshot(manifest.snapshot.open(store_directory))
        segments = [open_segment(directory, store_directory) for directory in manifest.segments]
        self.files = manifest.get_files(store_directory)
        total_bytes = 0
        for path, file in sorted(self.files.items(), key=lambda item: item[1].size):
            if (total_bytes := total_bytes + file.size) <= _MAX_BYTES_VERIFIED_ON_OPEN and verified_files.get(
                path
            ) != file:
                verify_checksum(path, file.checksum)
        for directory, segment in zip(manifest.segments, segments, strict=True):
            if name := segment.find_invalid_offsets():
                raise create_corruption_error(
                    store_directory / directory.name / f"{name}.bin", "its offsets are out of order or out of bounds"
                )
        super().__init__(segments, snapshot["deleted"].view(bool))
        self.lucene_numbers = snapshot["lucene_numbers"]
        self.digests = snapshot["digests"]
        """For each row, the digest of its text (0 if unknown) and of its metadata (0 for none)."""

    def get_segment_path(self, segment_index: int) -> Path:
        """Return the directory of a segment."""
        return self.path / STORE_DIRECTORY / self.manifest.segments[segment_index].name

    def decode_passage(self, row: int) -> list[np.ndarray]:
        """Return the decoded vectors of the passage in `row`, as one array for each window."""
        ((segment_index, _, local_rows),) = self.group_by_segment(np.array([row]))
        segment = self.segments[segment_index]
        try:
            return [
                segment.decode_window(window)[:, : self.manifest.encoding.dim]
                for window in segment.get_windows(local_rows)[0]
            ]
        except IndexError as error:
            raise create_corruption_error(
                self.get_segment_path(segment_index) / "heads.bin", INVALID_CENTROID
            ) from error
