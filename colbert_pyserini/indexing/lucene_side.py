"""The Lucene side of a change: the index's internal Lucene index, which is written, or an external one."""

import itertools
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, override

import numpy as np

from colbert_pyserini import lucene
from colbert_pyserini.errors import InvalidIndexError
from colbert_pyserini.indexing.cleanup import LUCENE_OWNERSHIP_MARKER
from colbert_pyserini.indexing.spool import Spool
from colbert_pyserini.lucene.commits import list_generations
from colbert_pyserini.lucene.prebuilt import locate_external_index
from colbert_pyserini.metadata.value_types import MetadataType
from colbert_pyserini.records import Passage
from colbert_pyserini.store.arrays import compute_checksum
from colbert_pyserini.store.manifest import LUCENE_DIRECTORY, STORE_DIRECTORY, LuceneCommit
from colbert_pyserini.utils.files import PathLike, is_directory
from colbert_pyserini.utils.parallel import CORE_COUNT
from colbert_pyserini.utils.progress import show_progress

# One thread is slower than a GPU's encoding, but each thread adds a segment, which slows searches of a small index.
_PASSAGES_PER_THREAD, _CORES_PER_THREAD = 150_000, 4


class OpenCommit(NamedTuple):
    """A Lucene commit: its reader, and its entry in the manifest."""

    reader: lucene.LuceneIndex
    commit: LuceneCommit


def describe_commit(
    reader: lucene.LuceneIndex, external: str | None, language: str, checksums: dict[str, str]
) -> OpenCommit:
    """Return `reader` with its manifest entry. `external` is the name of an external index."""
    commit = LuceneCommit(external, language, reader.generation, reader.commit_id, reader.contents_id, checksums)
    return OpenCommit(reader, commit)


class LuceneSide(ABC):
    """The Lucene index of the ColBERT index in the directory `index`.

    `base` is its commit before the change, or None in a build. `cleanup` closes everything that is opened.
    """

    def __init__(self, index: Path, base: LuceneCommit | None, language: str, cleanup: ExitStack) -> None:
        self._index, self._base, self._language, self._cleanup = index, base, language, cleanup

    @cached_property
    def reader(self) -> lucene.LuceneIndex:
        """The Lucene index as it was before the change."""
        return self._open_reader()

    def check_available(self) -> None:
        """Raise now, rather than after hours of encoding, if Java or the language's analyzer is unavailable."""
        lucene.make_analyzer(self._language)

    @abstractmethod
    def commit(self) -> OpenCommit:
        """Return the Lucene commit for the new manifest."""

    @abstractmethod
    def _open_reader(self) -> lucene.LuceneIndex: ...


class ExternalLucene(LuceneSide):
    """The user's Lucene index, which is only read. `location` is its directory or prebuilt name, if not the base's."""

    def __init__(
        self, index: Path, base: LuceneCommit | None, language: str, cleanup: ExitStack, location: PathLike | None
    ) -> None:
        super().__init__(index, base, language, cleanup)
        self._location = location

    @override
    def check_available(self) -> None:
        super().check_available()
        _ = self.reader

    @override
    def commit(self) -> OpenCommit:
        if self._location:
            is_local = is_directory(Path(self._location).expanduser())
            return describe_commit(
                self.reader, str(self.reader.path if is_local else self._location), self._language, {}
            )
        assert self._base is not None
        return describe_commit(self.reader, self._base.external, self._language, {})

    @override
    def _open_reader(self) -> lucene.LuceneIndex:
        if self._location:
            path = lucene.locate_index(self._location)
        else:
            assert self._base and self._base.external
            path = locate_external_index(self._base.external)
        reader = self._cleanup.enter_context(lucene.LuceneIndex(path))
        if self._base:
            self._base.verify_identity(reader.commit_id, reader.contents_id, reader.path, self._index)
        return reader


class InternalLucene(LuceneSide):
    """The Lucene index in `lucene/`, which a background thread writes during the encoding.

    Pyserini reads a directory's latest commit, so the thread waits for `commit` before it creates one.
    """

    def __init__(self, index: Path, base: LuceneCommit | None, language: str, cleanup: ExitStack) -> None:
        super().__init__(index, base, language, cleanup)
        self._directory = index / LUCENE_DIRECTORY
        self._executor, self._commit_signal = ThreadPoolExecutor(1, "colbert-lucene"), Future[None]()
        self._generation: Future[int] | None = None
        self._added_passages: Iterable[Passage] = ()
        self._deleted_docids: list[Iterable[str]] = []
        self._field_types: dict[str, MetadataType] = {}
        self._should_compact = False
        self._written_count = self._added_count = 0
        if base:
            base.verify_commit_file(self._directory)

    def add_documents(self, spool: Spool, rows: np.ndarray, field_types: dict[str, MetadataType]) -> None:
        """Queue the passages in `rows` of `spool`, replacing any with the same ids. Call this at most once."""
        self._added_passages, self._added_count, self._field_types = spool.iter_passages(rows), len(rows), field_types
        if self._base:
            self.delete_documents(spool.iter_docids(rows))
        self._cleanup.callback(self.close)  # The thread must stop before the spool closes.

    def delete_documents(self, docids: Iterable[str]) -> None:
        """Queue the deletion of `docids`."""
        self._deleted_docids.append(docids)

    def compact(self) -> None:
        """Queue the removal of deleted documents."""
        self._should_compact = True

    def start(self) -> Future[int]:
        """Start writing the queued changes, unless already started. Return the future of the new generation."""
        if self._generation is None:
            (self._index / STORE_DIRECTORY).mkdir(exist_ok=True)
            (self._index / LUCENE_OWNERSHIP_MARKER).touch()
            if self._base is None:
                _remove_if_corrupt(self._directory)
            self._generation = self._executor.submit(
                lucene.update_index,
                self._directory,
                self._base.generation if self._base else None,
                add=self._iter_passages_then_wait(),
                delete=itertools.chain(*self._deleted_docids),
                compact=self._should_compact,
                language=self._language,
                threads=max(1, min(self._added_count // _PASSAGES_PER_THREAD, CORE_COUNT // _CORES_PER_THREAD)),
                field_types=self._field_types,
            )
        return self._generation

    @override
    def commit(self) -> OpenCommit:
        with closing(self):
            future, reported_count = self.start(), self._written_count
            with show_progress("Writing Lucene", self._added_count, "passages", initial=reported_count) as advance:
                while reported_count < self._added_count and wait([future], 0.02).not_done:
                    previous_count, reported_count = reported_count, self._written_count
                    advance(reported_count - previous_count)
            self._commit_signal.set_result(None)  # Not earlier, or Ctrl-C would wait for the remaining passages.
        generation, base_checksums = future.result(), self._base.checksums if self._base else {}
        file_names = lucene.list_commit_files(self._directory, generation)
        checksums = {name: base_checksums.get(name) or compute_checksum(self._directory / name) for name in file_names}
        reader = self._cleanup.enter_context(lucene.LuceneIndex(self._directory, generation))
        return describe_commit(reader, None, self._language, checksums)

    def close(self) -> None:
        """Stop the thread, which rolls back unless `commit` has signalled it."""
        self._commit_signal.cancel()
        self._executor.shutdown()

    @override
    def _open_reader(self) -> lucene.LuceneIndex:
        assert self._base is not None
        return self._cleanup.enter_context(lucene.LuceneIndex(self._directory, self._base.generation))

    def _iter_passages_then_wait(self) -> Iterator[Passage]:
        for passage in self._added_passages:
            if self._commit_signal.cancelled():
                break
            self._written_count += 1
            yield passage
        self._commit_signal.result()  # If it was cancelled this raises, and Lucene rolls back.


def _remove_if_corrupt(directory: Path) -> None:
    """Delete `directory` if a commit is unreadable: Lucene reads commits even to overwrite them, and would fail."""
    try:
        for generation in list_generations(directory):
            lucene.list_commit_files(directory, generation)
    except InvalidIndexError:
        shutil.rmtree(directory)
