"""The on-demand cache: an index to which passages are added when a search first needs them.

Its vectors stay uncompressed. A codec would be trained on whichever passages came first, so a score would depend on
earlier queries.
"""

import itertools
import logging
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Protocol

import numpy as np
from msgspec.structs import asdict, replace

from colbert_pyserini.config import EncoderSettings
from colbert_pyserini.encoder import ColBERTEncoder
from colbert_pyserini.errors import InputError, InvalidIndexError
from colbert_pyserini.indexing.destination import LOCK_POLL_SECONDS, check_destination, lock_index
from colbert_pyserini.indexing.source import PassageSource
from colbert_pyserini.indexing.spool import compute_digest
from colbert_pyserini.indexing.update import encode_and_add
from colbert_pyserini.indexing.writer import IndexWriter
from colbert_pyserini.records import Passage
from colbert_pyserini.store import ids
from colbert_pyserini.store.manifest import MANIFEST_FILE, Encoding, InputOrigin, Manifest, read_manifest
from colbert_pyserini.store.snapshot import Store
from colbert_pyserini.utils.files import path_exists
from colbert_pyserini.utils.progress import show_combined_progress, track_progress

log = logging.getLogger(__name__)

PASSAGES_PER_COMMIT = {"cpu": 1 << 10, "cuda": 1 << 16}
"""The most work that a crash can lose. Another process can acquire the lock between commits."""
_MAX_ATTEMPTS = 3


class TextSource(Protocol):
    """The source of a cache's passages."""

    name: str
    version: str | None
    """Equal only if every text is equal. With None, texts may change at any time, and are compared on each use."""

    def select_existing(self, docids: Iterable[str]) -> list[str]:
        """Return those of `docids` that exist."""

    def iter_passages(self, docids: Sequence[str]) -> Iterable[Passage]:
        """Return the passages of `docids`, in any order. A missing id is an error."""


def read_cache_manifest(path: Path) -> Manifest | None:
    """Return the manifest of the cache in `path`, or None if the directory is free for a new cache.

    Any other index raises `InputError`, because a cache replaces and deletes passages.
    """
    check_destination(path, writes_lucene=False)
    manifest = read_manifest(path) if path_exists(path / MANIFEST_FILE) else None
    if manifest and not manifest.origin.cache_of:
        raise InputError(f"{path} is a built index, not a cache. Search it directly, or use a new cache directory.")
    return manifest


class OnDemandCache:
    """The vectors of passages from `texts`, stored in `path`. Threads and processes may share a cache.

    Attributes:
        store: The latest commit that is known to contain only vectors of the current `texts`.
        encoded: The number of passages that this object has encoded.
    """

    def __init__(self, path: Path, texts: TextSource, encoder: ColBERTEncoder, encoding: Encoding) -> None:
        self._path, self._texts, self._encoder, self._encoding = path, texts, encoder, encoding
        # Every commit of this cache has this id. Any other change replaces it, which triggers a comparison of texts.
        self._change_id = f"on demand {texts.version or texts.name}"
        self._lock = threading.Lock()
        self.encoded_count = 0
        store = self._open_store(None) if read_cache_manifest(path) else None
        if store is None or not self._is_current(store):
            with lock_index(path, wait=True):
                store = self._refresh_store(store)
        self.store = store

    def ensure_passages(self, docids: Sequence[str]) -> Store:
        """Return a commit that contains all of the distinct `docids`, encoding those that are missing."""
        store, batch_size = self.store, PASSAGES_PER_COMMIT[self._encoder.device.partition(":")[0]]
        for _ in range(_MAX_ATTEMPTS):  # A process with other texts may delete some of them again.
            if not (missing_docids := self._find_missing(store, docids)):
                return store
            if len(missing_docids) > batch_size:
                self._texts.iter_passages(missing_docids)  # Raise for an unknown id now, not after an hour of encoding.
            with show_combined_progress("Encoding", len(missing_docids), "passages") as advance:
                for batch_index, batch in enumerate(itertools.batched(missing_docids, batch_size)):
                    if batch_index:
                        time.sleep(2 * LOCK_POLL_SECONDS)  # Let a waiting process acquire the lock.
                    store, encoded_count = self._add_batch(batch)
                    advance(len(batch) - encoded_count)
        raise InvalidIndexError(
            f"The texts of {self._texts.name} keep changing, or another process writes other texts to {self._path}. "
            "Use a separate cache for each collection."
        )

    def _find_missing(self, store: Store, docids: Sequence[str]) -> list[str]:
        if self._texts.version is None:
            return _find_changed(store, self._texts.iter_passages(docids))
        return [docids[index] for index in np.flatnonzero(store.find_rows(docids) == ids.ABSENT).tolist()]

    def _add_batch(self, docids: Sequence[str]) -> tuple[Store, int]:
        """Return a commit with `docids`, and how many were encoded: another thread or process may have added some."""
        with self._lock, lock_index(self._path, wait=True):
            store = self._refresh_store(self.store)
            if missing_docids := self._find_missing(store, docids):
                with self._open_writer(store) as writer:
                    passages = self._texts.iter_passages(missing_docids)
                    spool = writer.spool_passages(replace(passage, raw=None, metadata=None) for passage in passages)
                    source = PassageSource(spool, spool.rows)
                    if not store.num_docs:
                        source.check_vocabulary(self._encoder)
                    encode_and_add(writer, source, self._encoder, EncoderSettings(device=self._encoder.device))
                store = self._open_store(store)
            self.store, self.encoded_count = store, self.encoded_count + len(missing_docids)
            return store, len(missing_docids)

    def _refresh_store(self, previous: Store | None) -> Store:
        """Return the latest commit, after creating the cache or deleting stale passages. Requires the write lock."""
        if not (manifest := read_cache_manifest(self._path)):
            with self._open_writer(None) as writer:
                writer.spool_passages([])  # It creates the workspace, which identifies an unfinished index.
            log.info("Encoded passages will be cached in %s.", self._path)
            return self._open_store(None)
        store = previous if previous and previous.manifest == manifest else self._open_store(previous)
        if self._is_current(store):
            return store
        stale_docids = self._find_stale(store)
        with self._open_writer(store) as writer:
            writer.delete_passages(stale_docids)
        return self._open_store(store)

    def _is_current(self, store: Store) -> bool:
        """Return whether `store` is known to match the texts and the encoding. Another encoding raises unless empty."""
        cached, requested = asdict(store.manifest.encoding), asdict(self._encoding)
        differences = [name for name in cached if name != "checkpoint" and cached[name] != requested[name]]
        if not differences or not store.num_docs:
            return not differences and store.manifest.last_input == self._change_id
        if "fingerprint" in differences:
            raise InvalidIndexError(
                f"The cache {self._path} was encoded with the checkpoint {cached['checkpoint']}, as it was then, and "
                f"{requested['checkpoint']} has other weights. Use a separate cache for each checkpoint."
            )
        name = differences[0]
        raise InvalidIndexError(
            f"The cache {self._path} was encoded with the {name} {cached[name]}, and this search has "
            f"{requested[name]}. Use the same value, or a new cache directory."
        )

    def _find_stale(self, store: Store) -> list[str]:
        """Return the ids of cached passages whose texts have changed or been removed."""
        stale_docids, previous_name = list[str](), store.manifest.origin.cache_of
        with show_combined_progress("Comparing texts", store.num_docs, "passages") as advance:
            for _, docids in store.iter_docid_batches():
                existing_docids = self._texts.select_existing(docids)
                removed_docids = set(docids).difference(existing_docids)
                advance(len(removed_docids))
                passages = track_progress(
                    self._texts.iter_passages(existing_docids), "Comparing texts", None, "passages"
                )
                stale_docids += [*removed_docids, *_find_changed(store, passages)]
        if previous_name != self._texts.name and 2 * len(stale_docids) > store.num_docs:
            raise InvalidIndexError(
                f"{self._path} is the cache of {previous_name}, and {self._texts.name} has other texts for most of its "
                f"ids, or none, as for {stale_docids[0]!r}. Use a separate cache for this collection."
            )
        if stale_docids:
            log.info("Dropping %s cached passages whose texts have changed or been removed.", f"{len(stale_docids):,}")
        return stale_docids

    @contextmanager
    def _open_writer(self, base: Store | None) -> Iterator[IndexWriter]:
        """Yield a writer, and commit it if the block succeeds. Requires the write lock."""
        with ExitStack() as cleanup:
            writer = IndexWriter(self._path, base, None, cleanup)
            yield writer
            writer.commit(self._change_id, origin=InputOrigin(cache_of=self._texts.name), encoding=self._encoding)

    def _open_store(self, previous: Store | None) -> Store:
        store = Store(self._path, previous)
        store.lease.release()  # A lease protects a Lucene commit, and a cache has none.
        return store


def _find_changed(store: Store, passages: Iterable[Passage]) -> list[str]:
    """Return the ids of `passages` that are missing from `store`, or were encoded from another text."""
    digests = {passage.docid: compute_digest(passage.text) for passage in passages}
    rows = store.find_rows(list(digests))
    is_same = rows != ids.ABSENT
    is_same[is_same] = store.digests[rows[is_same], 0] == np.frombuffer(b"".join(digests.values()), "<i8")[is_same]
    return list(itertools.compress(digests, ~is_same))
