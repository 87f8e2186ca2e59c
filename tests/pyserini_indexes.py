"""Fixtures for Pyserini's indexer and searcher, which are the reference."""

import json

import pytest

from colbert_pyserini.lucene.jvm import load_anserini_class, lock_jvm, start_jvm


@pytest.fixture(scope="session")
def open_lucene_searcher():
    """A function that opens a `LuceneSearcher` on a path."""
    start_jvm()
    from pyserini.search.lucene import LuceneSearcher

    return lambda path: LuceneSearcher(str(path))


@pytest.fixture(scope="session")
def build_pyserini_index(tmp_path_factory):
    """Index JSON records with the class behind `python -m pyserini.index.lucene`."""

    def build(records, *flags, collection="JsonCollection"):
        path = tmp_path_factory.mktemp("pyserini")
        (path / "input").mkdir()
        (path / "input" / "corpus.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        path_options = ["-input", str(path / "input"), "-index", str(path / "index")]
        with lock_jvm(path):
            load_anserini_class("index.IndexCollection").main(
                [*path_options, "-collection", collection, "-threads", "1", "-quiet", *flags]
            )
        return path / "index"

    return build
