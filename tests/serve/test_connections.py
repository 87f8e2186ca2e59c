import socket
from contextlib import ExitStack

import pytest

from colbert_pyserini.serve import limits

HEALTH_REQUEST = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.mark.parametrize("data", [b"", HEALTH_REQUEST[:-5], HEALTH_REQUEST], ids=["silent", "partial", "keep-alive"])
def test_server_closes_an_idle_connection(client, monkeypatch, data):
    monkeypatch.setattr(limits, "IDLE_CONNECTION_SECONDS", 0.1)
    with client.connect() as connection, connection.makefile("rb") as stream:
        connection.sendall(data)
        assert stream.read().startswith(b"HTTP/1.1 200") == (data == HEALTH_REQUEST)


def test_server_at_its_connection_limit_closes_the_longest_idle_but_no_busy_connection(serve, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CONNECTIONS", 4)
    client, body = serve(None), b'{"query": "sky", "documents": ["sky"]}'
    with ExitStack() as stack:
        busy = stack.enter_context(client.connect())
        busy.sendall(
            b"POST /rerank HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
            b"Expect: 100-continue\r\nContent-Length: %d\r\n\r\n" % len(body)
        )
        assert busy.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        idle = [stack.enter_context(client.connect()) for _ in range(10)]
        assert client.get("/health").status_code == 200
        assert [connection.recv(1) for connection in idle[:8]] == [b""] * 8
        for connection, data in ((busy, body), (idle[-1], HEALTH_REQUEST)):
            connection.sendall(data)
            assert connection.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 200"


@pytest.mark.parametrize(
    "data",
    [
        b"confidential\r\n\r\n",
        b"GET /search?query=confidential HTTP/1.1\r\nHost: localhost\r\nCookie: " + b"a" * 20_000 + b"\r\n\r\n",
        b"POST /search HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\nconfidential\r\n",
    ],
    ids=["method", "header", "chunk"],
)
def test_invalid_http_gets_json_and_is_not_logged(client, log, data):
    with client.connect() as connection, connection.makefile("rb") as stream:
        connection.sendall(data)
        response = stream.read()
    assert b" 400 " in response and b'{"error":' in response and "confidential" not in log.text
