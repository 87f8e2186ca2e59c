import logging
import socket
from contextlib import ExitStack, contextmanager
from datetime import date

import pytest
import requests

from colbert_pyserini import build_index
from colbert_pyserini.serve import Access, SearchSettings, Server


class Client:
    def __init__(self, url):
        self.url, self.headers = url, {}

    def send(self, method, path, **options):
        with requests.Session() as session:
            session.trust_env = False
            session.headers.update(self.headers)
            return session.request(method, self.url + path, timeout=60, **options)

    def connect(self):
        return socket.create_connection(("127.0.0.1", int(self.url.rpartition(":")[2])), 30)

    def get(self, path, **parameters):
        return self.send("GET", path, params=parameters)

    def post(self, path, **body):
        return self.send("POST", path, json=body)

    def search_docids(self, query, **parameters):
        return [hit["docid"] for hit in self.get("/search", query=query, **parameters).json()["hits"]]


@pytest.fixture(scope="session")
def run_server(tiny_encoder):
    @contextmanager
    def start(index, encoder=tiny_encoder, modes=None, search_timeout=60, **access):
        settings = SearchSettings({"encoder": encoder, "device": "cpu", "precision": "fp32"}, modes or {})
        with Server(index, Access(port=0, **access), settings, search_timeout=search_timeout).in_background() as url:
            yield Client(url)

    return start


@pytest.fixture
def serve(run_server):
    """Start a server that runs until the test ends."""
    with ExitStack() as stack:
        yield lambda index, **access: stack.enter_context(run_server(index, **access))


@pytest.fixture(scope="module")
def client(run_server, index):
    with run_server(index) as client:
        yield client


@pytest.fixture
def small_index(tmp_path, tiny_encoder):
    """An index that a test may change."""
    texts = {"sky": "the sky is blue", "cat": "🐈🐈 the cats <b>eat</b> fish", "<i>7</i>": "<img src=x> a red apple"}
    build_index(texts.items(), tmp_path / "small", encoder=tiny_encoder)
    return tmp_path / "small"


@pytest.fixture(scope="session")
def metadata_index(tmp_path_factory, tiny_encoder):
    """An index with metadata, in which `manual` has several windows."""
    manual = "🐈 the old road, " * 150 + "cold rain on a green leaf. " + "the new city " * 150
    records = [
        {"id": "manual", "text": manual, "tenant": "acme", "year": 2020, "tags": ["<b>vpn</b>", "hr"]},
        {"id": "memo", "text": "rain on the sea", "tenant": "acme", "year": 2024, "day": date(2024, 5, 1)},
        {"id": "secret", "text": "cold rain on a green leaf", "tenant": "other", "year": 2025},
    ]
    build_index(records, directory := tmp_path_factory.mktemp("documents"), encoder=tiny_encoder)
    return directory


@pytest.fixture(autouse=True)
def log(caplog, monkeypatch):
    """`caplog`, even if the command line has replaced the package's log handlers."""
    monkeypatch.setattr(logging.getLogger("colbert_pyserini"), "propagate", True)
    monkeypatch.setattr(logging.getLogger("colbert_pyserini"), "handlers", [])
    return caplog
