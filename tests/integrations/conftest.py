import datetime
import socket

import pytest

from colbert_pyserini import build_index
from colbert_pyserini.search.presets import ColBERTAutoSearcher


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """The frameworks may send no traces and download nothing."""
    for prefix in ("LANGSMITH", "LANGCHAIN"):
        for name in ("TRACING", "TRACING_V2"):
            monkeypatch.delenv(f"{prefix}_{name}", raising=False)
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: pytest.fail(f"{host} was looked up"))


@pytest.fixture(scope="session")
def index_directory(tmp_path_factory, tiny_encoder):
    records = [
        {"id": "manual", "text": "the old road " * 150 + "a green leaf", "tenant": "acme", "year": 2020},
        {"id": "memo", "text": "rain on the sea", "tenant": "acme", "year": 2024, "due": datetime.date(2024, 4, 1)},
        {"id": "secret", "text": "a green leaf", "tenant": "other", "year": 2024},
    ]
    build_index(records, path := tmp_path_factory.mktemp("integrations"), encoder=tiny_encoder)
    return path


@pytest.fixture(scope="session")
def searcher(index_directory, tiny_encoder):
    return ColBERTAutoSearcher(index_directory, encoder=tiny_encoder, device="cpu")
