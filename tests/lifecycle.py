"""A small index and a sequence of every type of change, for the tests of changes and faults."""

import os
import shutil
import sys
import threading
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
from corpora import make_passages

from colbert_pyserini import (
    BM25Searcher,
    ColBERTIndex,
    ColBERTReranker,
    ColBERTSearcher,
    add_passages,
    build_index,
    compact_index,
    delete_passages,
    recompress_index,
    sync_index,
    verify_index,
)
from colbert_pyserini.indexing import plan, segment_builder
from colbert_pyserini.lucene import list_commit_files
from colbert_pyserini.store.manifest import read_manifest

QUERIES = ["why is the sky blue", "cat dog bird fish", "search the index for a word"]
INITIAL = make_passages(70, lengths=(3, 20, 30))
LARGE_BATCH = make_passages(5, 1, lengths=(20,)) + make_passages(45, 2, prefix="new", lengths=(3, 20, 30))
"""It replaces five passages of `INITIAL`."""
SMALL_BATCH = make_passages(3, 3, prefix="few", lengths=(10,))
SYNCED = [*INITIAL[:40], *SMALL_BATCH, {"id": "d50", "text": INITIAL[50][1], "year": 2024}]

CHANGES = {
    "build": lambda index, encoder: build_index(INITIAL, index, encoder=encoder),
    "add": lambda index, encoder: add_passages(index, LARGE_BATCH, encoder=encoder),
    "delete": lambda index, encoder: delete_passages(index, ["d2", "d30", "new7"]),
    "compact": lambda index, encoder: compact_index(index),
    "sync": lambda index, encoder: sync_index(index, SYNCED, encoder=encoder, max_deletions=100),
    "recompress": lambda index, encoder: recompress_index(index, code_bytes=8, pool_factor=2, encoder=encoder),
    "overwrite": lambda index, encoder: build_index(LARGE_BATCH, index, encoder=encoder, overwrite=True),
}


@contextmanager
def use_small_chunks():
    """Reduce the thresholds, so that 70 passages produce a sample, a codec and several compressed chunks."""
    with (
        patch.dict(plan.CHUNK_CHARACTERS, cpu=1_200),
        patch.multiple(plan, SAMPLE_CHARACTERS=2_000, MIN_SAMPLE_CHARACTERS=2_000),
        patch.object(segment_builder, "MIN_TRAINING_VECTORS", 300),
    ):
        yield


@pytest.fixture
def small_chunks():
    with use_small_chunks():
        yield


@pytest.fixture
def small_index(tmp_path, tiny_encoder, small_chunks):
    """The directory of a compressed index of `INITIAL`, which the test may modify."""
    build_index(INITIAL, tmp_path / "small", encoder=tiny_encoder)
    return tmp_path / "small"


def search_all(index):
    """Return every searcher's hits for `QUERIES`, and the text of every passage."""
    hits = [
        [(hit.docid, hit.score) for hit in searcher_class(index).search(query, 1000)]
        for searcher_class in (BM25Searcher, ColBERTReranker, ColBERTSearcher)
        for query in QUERIES
    ]
    reader = BM25Searcher(index)
    return hits, {docid: reader.text(docid) for docid in index.store.docids(index.store.get_live_rows())}


def read_state(directory, encoder):
    """Verify the index in `directory` and return `search_all` of it, or None if there is no commit."""
    if not (Path(directory) / "manifest.json").exists():
        return None
    verify_index(directory)
    index = ColBERTIndex(directory, encoder=encoder, device="cpu")
    try:
        return search_all(index)
    finally:
        index.close()


def list_orphan_files(directory):
    """Return the files in `directory` that are not part of its latest commit."""
    manifest, lucene = read_manifest(directory), directory / "lucene"
    expected = {
        *manifest.get_files(directory / "store"),
        directory / "manifest.json",
        directory / "store" / "owns_lucene",
    }
    if manifest.lucene and not manifest.lucene.external:
        expected |= {lucene / name for name in list_commit_files(lucene, manifest.lucene.generation)}
    return sorted({path for path in directory.rglob("*") if path.is_file() and path.suffix != ".lock"} - expected)


def read_segment_checksums(directory):
    return [segment.arrays for segment in read_manifest(directory).segments]


def copy_index(source, target):
    """Replace `target` with a copy of `source`, or with nothing if `source` does not exist."""
    shutil.rmtree(target, ignore_errors=True)
    if source.exists():
        shutil.copytree(source, target)
    return target


class ReferenceRun:
    """A run of all `CHANGES` with no faults. `root / name` is the index as it was before the change `name`."""

    def __init__(self, root, encoder):
        self.root, self.encoder, self.states = root, encoder, {}
        directory = root / "reference"
        for name, change in CHANGES.items():
            copy_index(directory, root / name)
            before = read_state(directory, encoder)
            change(directory, encoder)
            self.states[name] = before, read_state(directory, encoder)
            assert before != self.states[name][1]

    def copy_index_before(self, name, target):
        return copy_index(self.root / name, target)

    def is_committed(self, name, directory):
        """Return whether an interrupted change was committed. Assert that it was atomic."""
        state = read_state(directory, self.encoder)
        assert state in self.states[name]
        return state == self.states[name][1]

    def assert_recovers(self, name, directory):
        CHANGES[name](directory, self.encoder)
        assert read_state(directory, self.encoder) == self.states[name][1]
        assert list_orphan_files(directory) == []


_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR
_interceptors, _running_callbacks, _callback_lock = [], [], threading.RLock()


def _handle_audit_event(event, arguments):
    if not _interceptors or event not in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"):
        return
    directory, callback = _interceptors[0]
    path = str(arguments[0])
    is_relative_removal = event in ("os.remove", "os.rmdir") and "/" not in path  # As in rmtree.
    if (path.startswith(str(directory)) or is_relative_removal) and (event != "open" or arguments[2] & _WRITE_FLAGS):
        with _callback_lock:  # Lucene's thread writes too.
            if not _running_callbacks:
                _running_callbacks.append(callback)
                try:
                    callback(event, path)
                finally:
                    _running_callbacks.clear()


sys.addaudithook(_handle_audit_event)


@contextmanager
def watch_writes(directory, callback):
    """Call `callback(event, path)` whenever Python is about to modify something in `directory`."""
    _interceptors.append((directory, callback))
    try:
        yield
    finally:
        _interceptors.clear()
