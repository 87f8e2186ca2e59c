import json
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import psutil
import pytest
import requests

from colbert_pyserini import BM25Searcher, index_info

# The command under `ulimit -n 256`, with an /add that waits for a line of input before it writes.
LIMITED_COMMAND = """
import resource, sys
from colbert_pyserini.cli import main
from colbert_pyserini.indexing import update

def add_after_input(*args, add_passages=update.add_passages, **kwargs):
    print("adding", flush=True)
    input()
    return add_passages(*args, **kwargs)

update.add_passages = add_after_input
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
main(sys.argv[1:])
"""


@contextmanager
def start_limited_server(index, monkeypatch, *options):
    """Yield the process and its address."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("COLBERT_PYSERINI_WRITE_TOKEN", "sesame")
    arguments = ["serve", "--index", index, "--port", "0", "--precision", "fp32", "--writable", *options]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", LIMITED_COMMAND, *arguments], text=True, **pipes) as server:
        try:
            port = next(match[1] for line in server.stderr if (match := re.search(r"http://127.0.0.1:(\d+)", line)))
            yield server, ("127.0.0.1", int(port))
        finally:
            server.kill()


def test_serve_survives_more_idle_connections_than_file_descriptors_and_logs_nothing(small_index, monkeypatch):
    with start_limited_server(small_index, monkeypatch) as (server, address), ExitStack() as connections:
        for _ in range(300):
            connections.enter_context(socket.create_connection(address, 30))
        for path in ("/health", "/search?query=sky", "/"):
            assert requests.get(f"http://127.0.0.1:{address[1]}{path}", timeout=30).status_code == 200
        server.terminate()
        assert (server.wait(60), server.stderr.read()) == (0, "")


@pytest.mark.usefixtures("ray_token")
def test_health_fails_when_the_raylet_dies(small_index, monkeypatch):
    with start_limited_server(small_index, monkeypatch, "--ray", "local") as (server, address):
        url, deadline = f"http://127.0.0.1:{address[1]}", time.monotonic() + 120
        assert requests.get(f"{url}/health").json()["status"] == "ok"
        (raylet,) = [child for child in psutil.Process(server.pid).children() if child.name() == "raylet"]
        raylet.kill()
        while (response := requests.get(f"{url}/health")).status_code == 200:
            assert time.monotonic() < deadline
            time.sleep(0.2)
        assert (response.status_code, response.json()["status"]) == (503, "unavailable")


def test_sigterm_finishes_an_add_whose_client_has_disconnected(small_index, monkeypatch):
    body = json.dumps({"passages": [{"id": "new", "text": "a dog"}]})
    headers = f"Authorization: Bearer sesame\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    with start_limited_server(small_index, monkeypatch) as (server, address):
        with socket.create_connection(address, 30) as connection:
            connection.sendall(f"POST /add HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n\r\n{body}".encode())
            assert server.stdout.readline() == "adding\n"
        with socket.create_connection(address, 30) as idle:
            idle.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert idle.recv(1)
            server.terminate()
            while idle.recv(1000):  # The shutdown has begun when this connection closes.
                pass
        with pytest.raises(subprocess.TimeoutExpired):
            server.wait(1)
        server.communicate("\n", timeout=60)
    assert (server.returncode, index_info(small_index).passages) == (0, 4)


def test_serve_applies_its_flags_logs_no_secret_and_stops_on_sigint(index, tmp_path, monkeypatch):
    (tmp_path / "token").write_text("\ufeffsesame\r\n", "utf-8")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    arguments = ["--index", index, "--port", "0", "--token-file", tmp_path / "token", "--precision", "fp32"]
    command = [sys.executable, "-m", "colbert_pyserini", "serve", *arguments, "--depth", "3", "--b", "0.9"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(match[0] for line in server.stderr if (match := re.search(r"http://127.0.0.1:\d+", line)))
            assert requests.get(f"{url}/search?query=sky").status_code == 401
            hits = requests.get(f"{url}/search?query=sky", headers={"Authorization": "Bearer sesame"}).json()["hits"]
            server.send_signal(signal.SIGINT)
            assert (server.wait(60), server.stderr.read()) == (0, "")
        finally:
            server.kill()
    expected = BM25Searcher(index, bm25={"b": 0.9}).search("sky", 3)
    assert {hit["docid"] for hit in hits} == {hit.docid for hit in expected}


def test_serve_reports_an_invalid_configuration_in_one_message(cli, tmp_path, monkeypatch):
    monkeypatch.delenv("COLBERT_PYSERINI_TOKEN", raising=False)
    with pytest.raises(SystemExit, match="needs a token"):
        cli("serve", "--index", tmp_path, "--port", 0, "--host", "0.0.0.0")
    with pytest.raises(SystemExit, match="not a ColBERT index"):
        cli("serve", "--index", tmp_path, "--port", 0)
    with pytest.raises(SystemExit, match="needs a token"):
        cli("serve", "--index", tmp_path, "--port", 0, "--writable")
    with pytest.raises(SystemExit, match="depth is for searching an index"):
        cli("serve", "--port", 0, "--depth", 5)
    monkeypatch.setenv("COLBERT_PYSERINI_TOKEN", "two words")
    with pytest.raises(SystemExit, match="one word"):
        cli("serve", "--index", tmp_path, "--port", 0)
