"""A minimal HTTP client for load tests. A library's client would use much of the CPU that is being measured."""

import json
import multiprocessing
import os
import re
import selectors
import socket
import time
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from urllib.parse import urlencode

TIMEOUT_SECONDS = 60


def format_request(method: str, path: str, fields: Mapping[str, Any]) -> bytes:
    """Return an HTTP request with `fields` as its query string (GET) or as its JSON body (POST)."""
    if method == "GET":
        return f"GET {path}?{urlencode(fields)} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n".encode()
    body = json.dumps(fields)
    headers = f"Host: 127.0.0.1\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    return f"POST {path} HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode()


class Connection(socket.socket):
    """A keep-alive connection to a server on loopback, with at most one request in flight."""

    def __init__(self, url: str) -> None:
        super().__init__()
        self.settimeout(TIMEOUT_SECONDS)
        self.connect(("127.0.0.1", int(url.rpartition(":")[2])))

    def send_request(self, request: bytes) -> None:
        """Send `request`, and record the time."""
        self.request, self.start_time, self._received = request, time.perf_counter(), b""
        self.sendall(request)

    def receive_body(self) -> bytes | None:
        """Read once. Return the response's body if it is complete, and raise unless its status is 200."""
        if not (data := self.recv(1 << 20)):
            raise ConnectionError("The server closed a connection.")
        self._received += data
        head, separator, body = self._received.partition(b"\r\n\r\n")
        if not separator or len(body) < int(re.findall(rb"(?i)content-length: (\d+)", head)[0]):
            return None
        if not head.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(f"The server responded with: {self._received.decode()}")
        return body

    def fetch(self, request: bytes) -> bytes:
        """Send `request`, and return the response's body."""
        self.send_request(request)
        while (body := self.receive_body()) is None:
            pass
        return body


def send_requests(
    url: str,
    requests: Sequence[bytes],
    client_count: int,
    seconds: float,
    expected: Mapping[bytes, bytes] | None = None,
) -> list[float]:
    """Send `requests` in a cycle for `seconds`, and return each latency. Bodies must equal `expected`, if given."""
    # No element is in flight twice, since the service would encode a repeated query only once.
    pending, latencies, deadline = deque(requests), [], time.perf_counter() + seconds
    with selectors.DefaultSelector() as selector:
        for _ in range(client_count):
            connection = Connection(url)
            selector.register(connection, selectors.EVENT_READ, connection)
            connection.send_request(pending.popleft())
        while selector.get_map():
            if not (events := selector.select(TIMEOUT_SECONDS)):
                raise TimeoutError(f"The server sent no response within {TIMEOUT_SECONDS} s.")
            for connection in (key.data for key, _ in events):
                if (body := connection.receive_body()) is None:
                    continue
                if expected and body != expected[connection.request]:
                    raise RuntimeError(f"The response to {connection.request!r} differs under load: {body!r}")
                latencies.append(time.perf_counter() - connection.start_time)
                pending.append(connection.request)
                if time.perf_counter() < deadline:
                    connection.send_request(pending.popleft())
                else:
                    selector.unregister(connection)
                    connection.close()
    return latencies


def start_client_processes(count: int) -> ProcessPoolExecutor:
    """Return a pool for `send_requests`, whose processes do not preempt the server on a shared core."""
    context = multiprocessing.get_context("spawn")
    if not hasattr(os, "SCHED_BATCH"):
        return ProcessPoolExecutor(count, context)
    return ProcessPoolExecutor(count, context, _set_batch_scheduling)


def _set_batch_scheduling() -> None:
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
