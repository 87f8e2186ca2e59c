import pytest

from colbert_pyserini.records import Hit
from colbert_pyserini.trec.run_writer import write_run


@pytest.fixture
def write_run_file(tmp_path):
    """Write a run from each query's docids, best first."""

    def write(name, rankings):
        hits = {qid: [Hit(docid, 100 - i) for i, docid in enumerate(docids)] for qid, docids in rankings.items()}
        write_run(tmp_path / name, hits.items())
        return tmp_path / name

    return write


@pytest.fixture
def small_experiment(tmp_path, write_run_file):
    """Judgments and two runs. Their reciprocal ranks are 1/2, 1, 1/3, 1/2 and 1, 1/2, 1, 0."""
    (tmp_path / "qrels").write_text("1 0 a 2\n1 0 b 0\n2 0 a 1\n3 0 a 1\n4 0 a 1\n")
    old = write_run_file("old.trec", {"1": "ba", "2": "ab", "3": "bca", "4": "ba"})
    new = write_run_file("new.trec", {"1": "ab", "2": "ba", "3": "ad", "9": "a"})
    return tmp_path / "qrels", [old, new]
