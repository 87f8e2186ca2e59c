import errno
import os
import shutil
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from checkpoints import make_tiny_checkpoint
from filelock import FileLock

from colbert_pyserini import ColBERTReranker, add_passages, build_index, compact_index, delete_passages, index_info
from colbert_pyserini.errors import InputError
from colbert_pyserini.serve import Access, commits


@pytest.fixture(autouse=True)
def generations(monkeypatch):
    """The generations that are still in memory."""
    live, warm_up = weakref.WeakSet(), commits._warm_up
    monkeypatch.setattr(commits, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(commits, "RETRY_SECONDS", 0.05)
    monkeypatch.setattr(commits, "_warm_up", lambda generation: live.add(generation) or warm_up(generation))
    return live


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def wait_for_commit(client, index):
    expected = index_info(index).identity
    wait_until(lambda: client.get("/health").json()["commit"] == expected)


def test_watcher_switches_commits_during_requests_and_releases_old_generations(
    serve, small_index, tiny_encoder, generations
):
    client, done = serve(small_index), threading.Event()

    def send_requests():
        statuses = set()
        while not done.wait(0.005):
            statuses.add(client.get("/search", query="sky", text=True).status_code)
        return statuses

    with ThreadPoolExecutor(1) as pool:
        statuses = pool.submit(send_requests)
        try:
            add_passages(small_index, [("new", "a black sky")], encoder=tiny_encoder)
            wait_for_commit(client, small_index)
            assert sorted(client.search_docids("sky", mode="rerank")) == ["new", "sky"]
            delete_passages(small_index, ["sky"])
            compact_index(small_index)
            wait_for_commit(client, small_index)
            assert client.search_docids("sky", mode="rerank") == ["new"]
        finally:
            done.set()
    assert statuses.result() == {200}
    wait_until(lambda: len(generations) == 1)


@pytest.mark.parametrize("pattern", ["store/*/vectors.bin", "lucene/*.doc", "manifest.json"])
def test_watcher_keeps_serving_the_old_commit_until_a_corrupt_one_is_repaired(
    serve, small_index, tiny_encoder, tmp_path, log, pattern
):
    client, copy = serve(small_index), shutil.copytree(small_index, tmp_path / "copy")
    old = {path.relative_to(copy) for path in copy.rglob("*") if path.name != "manifest.json"}
    add_passages(copy, [("new", "a black sky")], encoder=tiny_encoder)
    corrupt_file = next(path.relative_to(copy) for path in copy.glob(pattern) if path.relative_to(copy) not in old)
    content = (copy / corrupt_file).read_bytes()
    middle = len(content) // 2
    (copy / corrupt_file).write_bytes(content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :])
    for path in sorted(copy.rglob("*"), key=lambda path: path.name == "manifest.json"):
        if path.is_file() and (name := path.relative_to(copy)) not in old:
            (small_index / name).parent.mkdir(exist_ok=True)
            path.replace(small_index / name)

    wait_until(lambda: client.get("/health").json()["status"] == "stale")
    assert client.search_docids("sky", mode="rerank") == ["sky"]
    (small_index / corrupt_file).write_bytes(content)
    wait_until(lambda: client.get("/health").json()["status"] == "ok")
    assert sorted(client.search_docids("sky", mode="rerank")) == ["new", "sky"]
    assert log.text.count(corrupt_file.name) == 1


def test_watcher_reuses_the_encoder_unless_the_checkpoint_changes(serve, small_index, tmp_path, generations):
    client = serve(small_index, encoder=None)

    def wait_for_encoder():
        wait_for_commit(client, small_index)
        wait_until(lambda: len(generations) == 1)
        return next(iter(generations)).index.encoder

    first = wait_for_encoder()
    delete_passages(small_index, ["cat"])
    assert wait_for_encoder() is first
    other = make_tiny_checkpoint(tmp_path / "other", seed=1)
    build_index([("b", "blue sky")], small_index, encoder=other, precision="fp32", overwrite=True)
    assert wait_for_encoder().fingerprint != first.fingerprint
    (hit,) = ColBERTReranker(small_index, device="cpu", precision="fp32").search("sky")
    assert client.get("/search", query="sky").json() == {"hits": [{"docid": "b", "score": hit.score}]}


def test_write_is_served_even_if_another_writer_commits_during_warm_up(serve, small_index, monkeypatch):
    def commit_and_fail(generation):
        monkeypatch.setattr(commits, "_warm_up", warm_up)
        delete_passages(small_index, ["cat"])
        raise FileNotFoundError

    monkeypatch.setattr(commits, "POLL_SECONDS", 600)
    client, warm_up = serve(small_index, token="sesame", writable=True), commits._warm_up
    client.headers = {"Authorization": "Bearer sesame"}
    monkeypatch.setattr(commits, "_warm_up", commit_and_fail)
    assert client.post("/delete", docids=["sky"]).json() == {"commit": index_info(small_index).identity, "passages": 1}


def test_watcher_follows_a_symlink_to_another_index(serve, small_index, metadata_index, tmp_path):
    (tmp_path / "current").symlink_to(small_index)
    client = serve(tmp_path / "current")
    assert client.post("/rerank", query="sky", docids=["absent"]).status_code == 404
    (tmp_path / "next").symlink_to(metadata_index)
    (tmp_path / "next").replace(tmp_path / "current")
    wait_for_commit(client, metadata_index)
    assert client.search_docids("sea", mode="bm25") == ["memo"]


def test_writes_need_the_flag_and_token_and_are_visible_to_the_next_search(serve, small_index):
    with pytest.raises(InputError, match="needs a token"):
        Access(writable=True)
    new = {"passages": [{"id": 7, "text": "a black sky", "year": 2024}, {"id": "cat", "text": "a dog"}]}
    assert serve(small_index).post("/add", **new).status_code == 404
    client = serve(small_index, token="sesame", writable=True)
    assert client.post("/add", **new).status_code == client.post("/delete", docids=["sky"]).status_code == 401
    client.headers = {"Authorization": "Bearer sesame"}
    assert client.post("/add", **new).json() == {"commit": index_info(small_index).identity, "passages": 4}
    assert client.search_docids("sky", where='{"year": 2024}') == ["7"] and client.search_docids(
        "dog", mode="bm25"
    ) == ["cat"]
    response = client.post("/add", passages=[{"id": 8, "text": "sky", "year": "soon"}])
    assert response.status_code == 422 and "passage 1: the metadata field 'year' is 'soon'" in response.json()["error"]
    response = client.post("/search", query="sky", where={"year": {"$gte": "1/2/2024"}})
    assert response.status_code == 422 and "of 'year' is an ambiguous date" in response.json()["error"]
    assert client.post("/delete", docids=[7, "absent"]).status_code == 404
    assert client.post("/delete", docids=[7, "absent"], ignore_missing=True).json()["passages"] == 3
    assert client.search_docids("sky", mode="bm25") == ["sky"]
    for invalid in (str(small_index), [str(small_index)], [], [{"id": "a"}], [{"id": "a b", "text": "c"}]):
        assert client.post("/add", passages=invalid).status_code == 422
    with FileLock(small_index / "writer.lock"):
        response = client.post("/delete", docids=["sky"])
    assert (response.status_code, response.headers["Retry-After"]) == (409, "5")
    assert index_info(small_index).passages == 3


def test_writes_need_the_write_token_when_one_is_set(serve, small_index):
    with pytest.raises(InputError, match="must differ"):
        Access(token="same", write_token="same")
    client = serve(small_index, token="reader", write_token="writer", writable=True)
    for token, expected in (("other", [401] * 3), ("reader", [200, 403, 403]), ("writer", [200] * 3)):
        client.headers = {"Authorization": f"Bearer {token}"}
        assert index_info(small_index).passages == 3
        responses = [
            client.get("/search", query="sky"),
            client.post("/add", passages=[{"id": "new", "text": "a dog"}]),
            client.post("/delete", docids=["sky"]),
        ]
        assert [response.status_code for response in responses] == expected


def test_write_token_without_a_token_leaves_reading_open_on_loopback(serve, small_index):
    client = serve(small_index, write_token="writer", writable=True)
    assert (
        client.search_docids("sky", mode="bm25") == ["sky"]
        and client.post("/delete", docids=["sky"]).status_code == 403
    )


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
def test_add_on_a_full_disk_returns_507_and_changes_nothing(serve, small_index, monkeypatch, code):
    def raise_disk_full(_):
        raise OSError(code, os.strerror(code))

    client = serve(small_index, token="sesame", writable=True)
    client.headers = {"Authorization": "Bearer sesame"}
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        response = client.post("/add", passages=[{"id": "new", "text": "a dog"}])
    assert response.status_code == 507 and str(small_index) not in response.text
    assert index_info(small_index).passages == 3
