import errno
import tracemalloc

import numpy as np
import pytest

from colbert_pyserini import build_index, compact_index, delete_passages, index_info
from colbert_pyserini.errors import InvalidIndexError, MissingPassageError
from colbert_pyserini.store import snapshot
from colbert_pyserini.store.snapshot import Store


def build_small_index(directory, count):
    passages = ((f"d{row}", "") for row in range(count))
    build_index(passages, directory, vectors=[np.eye(1, 8)] * count, encoder=None, bm25=False, code_bytes=0)
    return directory


def test_store_opens_without_allocating_per_passage(tmp_path):
    Store(build_small_index(tmp_path, 50_000))
    tracemalloc.start()
    store = Store(tmp_path)
    allocated_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert store.num_docs == 50_000 and allocated_bytes < 50_000


@pytest.mark.parametrize("step", ["Lease", "verify_checksum"])
def test_store_opens_the_new_snapshot_after_a_concurrent_commit(tmp_path, monkeypatch, step):
    build_small_index(tmp_path, 5)
    original = getattr(snapshot, step)

    def commit_and_continue(*arguments):
        monkeypatch.undo()
        delete_passages(tmp_path, ["d1"])
        compact_index(tmp_path)
        return original(*arguments)

    monkeypatch.setattr(snapshot, step, commit_and_continue)
    store = Store(tmp_path)
    assert store.docids(store.get_live_rows()) == ["d0", "d2", "d3", "d4"]


def test_delete_works_on_a_file_system_without_directory_locks(tmp_path, monkeypatch):
    class FcntlWithoutLocks:
        LOCK_SH = LOCK_EX = LOCK_NB = 0

        def flock(self, *_):
            raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("colbert_pyserini.store.leases.fcntl", FcntlWithoutLocks())
    assert delete_passages(build_small_index(tmp_path, 5), ["d1"]).passages == 4
    assert len(list(tmp_path.glob("store/*-snapshot"))) == 1


@pytest.mark.parametrize("docid", ["d1", "d", "d0\nd2", ""])
def test_get_rows_rejects_a_deleted_or_unknown_docid(tmp_path, docid):
    delete_passages(build_small_index(tmp_path, 5), ["d1"])
    with pytest.raises(MissingPassageError, match="1 of 2"):
        Store(tmp_path).get_rows(["d0", docid])


def test_index_info_rejects_a_directory_without_a_manifest(tmp_path):
    with pytest.raises(InvalidIndexError, match="not a ColBERT index"):
        index_info(tmp_path)
