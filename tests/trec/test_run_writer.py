import json
import re

import hypothesis
import ir_measures
import numpy as np
import pytest
from hypothesis import strategies as st
from run_files import read_candidates

from colbert_pyserini.errors import InputError
from colbert_pyserini.records import Hit
from colbert_pyserini.trec import run_writer
from colbert_pyserini.trec.run_writer import write_run
from colbert_pyserini.trec.runs import read_run

RESULTS = [("007", [Hit('é"1', 2.5), Hit("7", -0.0)]), ("empty", []), ("8", [Hit("a,b", np.float32(1e7))])]
EXISTING_RUN = "1 Q0 old 1 2.5 tag\n"


def test_write_run_writes_trec_msmarco_and_kilt(tmp_path):
    def write_and_read(**options):
        write_run(tmp_path / "run", RESULTS, **options)
        return (tmp_path / "run").read_text("utf-8")

    assert write_and_read(tag="t") == '007 Q0 é"1 1 2.500000 t\n007 Q0 7 2 0.000000 t\n8 Q0 a,b 1 10000000.000000 t\n'
    assert write_and_read(format="msmarco") == '007\té"1\t1\n007\t7\t2\n8\ta,b\t1\n'
    topics = {"007": "why", "8": {"id": "8", "input": "who", "meta": 1, "output": "old"}}
    assert list(map(json.loads, write_and_read(format="kilt", topics=topics).splitlines())) == [
        {"id": "007", "input": "why", "output": [{"provenance": [{"wikipedia_id": 'é"1'}, {"wikipedia_id": "7"}]}]},
        {"id": "empty", "output": [{"provenance": []}]},
        {"id": "8", "input": "who", "meta": 1, "output": [{"provenance": [{"wikipedia_id": "a,b"}]}]},
    ]


@pytest.mark.parametrize("name", ["run", "run.gz"])
def test_write_run_round_trips_across_blocks(tmp_path, monkeypatch, name):
    monkeypatch.setattr(run_writer, "ROWS_PER_WRITE", 7)
    rankings = {f"q{q}": [f"d{i}" for i in range(q)] for q in range(1, 12)}
    write_run(tmp_path / name, ((qid, [Hit(docid, 1) for docid in docids]) for qid, docids in rankings.items()))
    assert read_candidates(tmp_path / name) == rankings


@hypothesis.given(
    top=st.sampled_from([0, 3e-6, 8, 16, 16.000004, -15.999997, 32, 140998, -1e9]) | st.floats(-100, 100),
    gaps=st.lists(st.sampled_from([0, 0, 1e-9, 4e-7, 1e-6, 2e-6, 0.1]), min_size=2, max_size=12),
)
def test_write_run_preserves_the_order_of_ties_for_trec_eval(tmp_path_factory, top, gaps):
    path = tmp_path_factory.getbasetemp() / "ties.trec"
    scores = top - np.cumsum(gaps)
    hits = [Hit(f"d{i:02}", score) for i, score in enumerate(scores)]  # Ascending docids: trec_eval reverses a tie.
    write_run(path, [(hit.docid, hits) for hit in hits])
    qrels = {hit.docid: {hit.docid: 1} for hit in hits}
    metrics = ir_measures.pytrec_eval.iter_calc([ir_measures.RR], qrels, ir_measures.read_trec_run(str(path)))
    assert {m.query_id: round(1 / m.value) for m in metrics} == {hit.docid: i + 1 for i, hit in enumerate(hits)}
    score_texts = [line.split()[4] for line in path.read_text().splitlines()[: len(hits)]]
    assert all(re.fullmatch(r"-?\d+\.\d{6}", text) for text in score_texts)
    step = max(1e-6, np.spacing(np.float32(abs(scores).max() * 1.01)))
    assert np.abs(np.array(score_texts, dtype=float) - scores).max() <= (len(hits) + 1) * step


def test_round_scores_only_rounds_distinct_scores():
    hits = [Hit("a", 109.1055454), Hit("b", 20.1234567), Hit("c", 0.0000026)]
    assert run_writer.round_scores("q", hits).tolist() == [109.105545, 20.123457, 0.000003]


@pytest.mark.parametrize(
    ("last", "options", "message"),
    [
        (("q", [Hit("a", float("nan"))]), {}, "Query q has a score that is NaN"),
        (("q", [Hit("a b", 1)]), {}, "whitespace"),
        (("q\n", [Hit("a", 1)]), {"format": "msmarco"}, "whitespace"),
        (("8", []), {}, "Query 8 occurs twice"),
        (("q", [Hit("a", 2), Hit("a", 1)]), {}, "same docid more than once"),
        (("q", ["a"]), {}, "a docid and a score"),
        (("q", [Hit("a", None)]), {}, "a docid and a score"),
        (("q", None), {}, "a query's id and its hits"),
        (("q", []), {"tag": "my run"}, "one word"),
        (("q", []), {"format": "json"}, "trec, msmarco, kilt"),
    ],
)
def test_write_run_preserves_the_existing_file_on_error(tmp_path, monkeypatch, last, options, message):
    monkeypatch.setattr(run_writer, "ROWS_PER_WRITE", 1)
    (tmp_path / "run").write_text(EXISTING_RUN)
    with pytest.raises(InputError, match=message):
        write_run(tmp_path / "run", [*RESULTS, last], **options)
    assert [path.read_text() for path in tmp_path.iterdir()] == [EXISTING_RUN]


def test_write_run_accepts_any_mapping(tmp_path):
    hits = {"7": [Hit("a", 2.5), Hit("9", 1.0)]}
    for results in (hits, {7: {9: 1, "a": 2.5}}, {"7": [("a", 2.5), (9, 1)]}):
        write_run(tmp_path / "run", results)
        assert read_run(tmp_path / "run") == hits
    write_run(tmp_path / "copy", read_run(tmp_path / "run"))
    assert (tmp_path / "copy").read_text() == (tmp_path / "run").read_text()
