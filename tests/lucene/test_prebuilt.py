import ast
import functools
import hashlib
import http.server
import importlib.util
import tarfile
import threading
from pathlib import Path
from unittest.mock import Mock

import pytest

from colbert_pyserini.config import BM25Settings
from colbert_pyserini.errors import InputError, InvalidIndexError, SetupError
from colbert_pyserini.lucene import LuceneIndex, locate_index, make_analyzer
from colbert_pyserini.lucene.jvm import load_anserini_class
from colbert_pyserini.lucene.prebuilt import _TUNED_BM25, get_default_bm25


def test_get_default_bm25_equals_pyserinis_command_line():
    # Importing the whole module would load its classifiers.
    source = Path(importlib.util.find_spec("pyserini").origin).parent / "search/lucene/__main__.py"
    [function] = [
        node for node in ast.parse(source.read_text()).body if getattr(node, "name", "") == "set_bm25_parameters"
    ]
    exec(ast.unparse(function), scope := {})
    literals = [node.value for node in ast.walk(function) if isinstance(node, ast.Constant)]
    tuned_names = [value for value in literals if str(value).startswith("msmarco-")]
    assert len(tuned_names) > 10
    for name in [*tuned_names, *_TUNED_BM25, "msmarco-v2-passage", "indexes/custom"]:
        scope["set_bm25_parameters"](searcher := Mock(), name)
        assert get_default_bm25(name) == (searcher.set_bm25.call_args.args if searcher.set_bm25.called else (0.9, 0.4))


def test_make_analyzer_returns_pyserinis_analyzer_per_language(index_directory):
    for language in [
        *load_anserini_class("analysis.AnalyzerMap").analyzerMap.keySet().toArray(),
        "en",
        "ha",
        "so",
        "sw",
        "yo",
    ]:
        searcher = load_anserini_class("search.SimpleSearcher")(str(index_directory))
        searcher.set_language(language)
        assert make_analyzer(language).getClass().getName() == searcher.get_analyzer().getClass().getName()
    with pytest.raises(InputError, match=r"'german'.* de, "):
        make_analyzer("german")


@pytest.mark.parametrize(
    "options", [{"k1": -1}, {"k1": float("nan")}, {"b": 1.5}, {"rm3": True, "rocchio": True}, {"fields": (("a", -1),)}]
)
def test_bm25_settings_reject_invalid_values(options):
    with pytest.raises(InputError):
        BM25Settings(**options)


def test_locate_index_downloads_a_prebuilt_index_once(index_directory, index, tmp_path, monkeypatch, capsys):
    with tarfile.open(tmp_path / "tiny.tar.gz", "w:gz") as archive:
        archive.add(index_directory, "tiny")
    monkeypatch.setenv("PYSERINI_CACHE", str(tmp_path / "cache"))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/tiny.tar.gz"
        checksum = hashlib.md5((tmp_path / "tiny.tar.gz").read_bytes()).hexdigest()
        catalog = {"tiny": {"urls": [url], "md5": checksum}, "corrupt": {"urls": [url], "md5": "0"}}
        monkeypatch.setattr("pyserini.util.TF_INDEX_INFO", catalog)
        try:
            download_directory = locate_index("tiny")
            with pytest.raises(SetupError, match="checksum"):
                locate_index("corrupt")
        finally:
            server.shutdown()
    assert LuceneIndex(download_directory).commit_id == index.commit_id
    assert locate_index("tiny") == download_directory
    assert capsys.readouterr().out == ""


def test_locate_index_accepts_a_directory_and_rejects_unknown_names(index_directory):
    assert locate_index(str(index_directory)) == index_directory.resolve()
    with pytest.raises(InvalidIndexError, match="not a directory"):
        locate_index(index_directory / "absent")
    with pytest.raises(InvalidIndexError, match="neither a directory nor"):
        locate_index("no-such-name")
