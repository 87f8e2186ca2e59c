import gzip
import os
import threading

import pytest
from run_files import read_candidates

from colbert_pyserini.errors import InputError
from colbert_pyserini.records import Hit
from colbert_pyserini.trec import columns
from colbert_pyserini.trec.runs import aggregate_max_passage, read_run

TREC_RUN = "007 Q0 é#1 1 2.5 t\n007 Q0 007 2 -1e-3 t\n007 Q0 7 3 -4 t\n7 Q0 NA 1 9 t\n"
RANKING = {"007": ["é#1", "007", "7"], "7": ["NA"]}
HEADER = "query_id Q0 doc_id rank score tag\n"


@pytest.fixture
def write_file(tmp_path):
    def write(content, name="run.txt"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    "text",
    [
        TREC_RUN,
        TREC_RUN.rstrip(),
        "\ufeff" + TREC_RUN.replace("\n", "\r\n"),
        TREC_RUN.replace("\n", "\r"),
        TREC_RUN.replace(" ", "\t"),
        "  " + TREC_RUN.replace(" ", " \t  ").replace("\n", " \n "),
        "\n\n" + TREC_RUN.replace("\n", "\n\n \n"),
        "# made on Monday\n" + TREC_RUN + "# the end\n",
        HEADER + TREC_RUN,
        TREC_RUN + "# top hits 1 2 each\n",
        ',query,qid,docid,docno,score\n0,"a, b",007,1,é#1,3\n1,,007,2,007,2\n2,,007,3,7,1\n3,c,7,4,NA,1\n',
        "My run\n\n" + HEADER.upper() + TREC_RUN,
        (HEADER + TREC_RUN).replace(" ", ",") + ",,,,,\n",
        TREC_RUN.replace(" ", "; "),
        "".join(",".join(f'"{field}"' for field in line.split()) + "\n" for line in TREC_RUN.splitlines()),
        TREC_RUN.replace(" t\n", " t and more words\n"),
        TREC_RUN.replace(" t\n", "\n"),
        TREC_RUN.replace(" t\n", "\n").replace(" Q0", ""),
        "007\t7\t3\n007\té#1\t1\n007\t007\t2\n7\tNA\t1\n",
        "Score\tDoc ID\tQuery ID\n-4\t7\t007\n9\tNA\t7\n2\té#1\t007\n0\t007\t007\n",
        "".join(TREC_RUN.splitlines(keepends=True)[i] for i in (2, 3, 0, 1)),
    ],
)
def test_read_run_returns_the_same_ranking_from_every_format(write_file, text):
    assert list(read_candidates(write_file(text)).items()) == list(RANKING.items())


def test_read_run_reads_gzip_and_pipes(write_file, tmp_path):
    assert read_candidates(write_file(gzip.compress(TREC_RUN.encode()), "run.GZ")) == RANKING
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[TREC_RUN.encode()], daemon=True).start()
    assert read_candidates(tmp_path / "pipe") == RANKING


@pytest.mark.parametrize("docid", ['"a', 'a"b"', "a,b,c", "a;b;c;d", "null", "1e5", "#1"])
def test_read_run_preserves_unusual_docids(write_file, docid):
    assert read_candidates(write_file(f"q Q0 {docid} 1 2 t\nq Q0 z 2 1 t\n")) == {"q": [docid, "z"]}


def test_read_run_orders_ties_by_rank_unlike_trec_eval(write_file):
    path = write_file("q Q0 b 2 20.0 t\nq Q0 a 1 20.0 t\nq Q0 c 3 19.9999999 t\nq Q0 d 4 1 t\nr Q0 e 1 1 t\n")
    assert read_candidates(path)["q"] == ["a", "b", "c", "d"]
    assert read_run(path).sort_like_trec_eval().docids.to_list() == ["c", "b", "a", "d", "e"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "contains no data"),
        (HEADER, "contains no data"),
        (TREC_RUN + "\n007 Q0 7 4 -5 t\n", "line 6: query 007 repeats the docid 7 of line 3"),
        (TREC_RUN + "7 Q0 x 2 nan t\n", "line 5: the score is 'nan'"),
        ("7 Q0 x 2 NaN t\n", "line 1: the score is 'NaN'"),
        (TREC_RUN + "7 Q0 x 2 -inf t\n", "line 5: the score is '-inf'"),
        (TREC_RUN + "7 Q0 x 2 1,5 t\n", "line 5: the score is '1,5'"),
        ("7 Q0 x 1 high t\n" + TREC_RUN, "line 1: the score is 'high'"),
        (TREC_RUN + "7 Q0 x 2 1.", "line 5: a field is missing"),
        (TREC_RUN + "7 Q0 my doc 2 1.5 t\n", "line 5: the rank is 'doc'"),
        (TREC_RUN + "7 Q0 chapter 3 2 1.5 t\n", "line 5: too many fields"),
        ("q a 0.9\nq b 0.5\n", "line 1: the rank is '0.9'"),
        ("q a 90\nq b 50\n", "ranks do not start at 0 or 1"),
        ("q a 1\nq b 1\n", "line 2: query q repeats the rank 1"),
        ("q 0 11 1\nq 0 12 1\n", "are these judgments"),
        ("q 0 d1 1\nq 0 d2 1\n", "A line of a run is"),
        ('{"q": {"d": [1.5]}}', "line 1"),
        ("q\tQ0\tmy doc\tx y\n", "A line of a run is"),
        (TREC_RUN.encode("latin-1"), "line 1: this is not UTF-8"),
        (TREC_RUN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_read_run_reports_the_location_and_cause_of_malformed_input(write_file, content, message):
    with pytest.raises(InputError, match=message) as error:
        read_run(write_file(content))
    assert "run.txt" in str(error.value)


def test_read_run_rejects_a_missing_or_truncated_file(write_file, tmp_path):
    with pytest.raises(InputError, match="Cannot read"):
        read_run(tmp_path / "absent")
    with pytest.raises(InputError, match="corrupt gzip"):
        read_run(write_file(gzip.compress(TREC_RUN.encode())[:-9], "run.gz"))


def test_read_run_tracks_lines_across_blocks(write_file, monkeypatch):
    monkeypatch.setattr(columns, "BLOCK_CHARACTERS", 101)
    text = "".join(f"q Q0 d{i} {i} {-i} t\n\n" for i in range(100))
    assert read_candidates(write_file(text)) == {"q": [f"d{i}" for i in range(100)]}
    with pytest.raises(InputError, match="line 201:"):
        read_run(write_file(text + "q Q0\n"))
    with pytest.raises(InputError, match="has a line of over"):
        read_run(write_file(text + "x" * 200_000))


def test_max_passage_scores_a_document_by_its_best_passage():
    hits = [Hit("a#2", 5), Hit("b#0#1", 4), Hit("a#0", 3), Hit("c", 2), Hit("d#1", 1)]
    assert aggregate_max_passage(hits, "#", 3) == [Hit("a", 5), Hit("b", 4), Hit("c", 2)]
    assert aggregate_max_passage(hits, "", 9) == hits


def test_read_run_reads_ms_marco_top1000_in_line_order(write_file, caplog):
    path = write_file('7\t12\t2024\t"Cranes lift.\n8\t12\twho\t3 bees\tfly\n7\t11\t2024\t\n', "top1000.dev")
    assert read_candidates(path) == {"7": ["12", "11"], "8": ["12"]}
    assert not read_run(path).has_scores
    assert "without ranks" in caplog.text
    assert read_candidates(write_file('"7"\t"12"\t"what"\t"Cranes lift."\t\n')) == {"7": ["12"]}


@pytest.mark.parametrize(
    "text",
    [
        '{"q1": {"c": 0.4, "b": 2, "a": 0.4}, "q2": {}, "q3": {"d": -1}}',
        '\ufeff{\r\n "q1": {"c": 0.4, "b": 2, "a": 0.4},\r\n "q3": {"d": -1}\r\n}',
        '{"q1": {"c": 0.4, "b": 2, "a": 0.4}}\n{"q3": {"d": -1}}',
    ],
)
def test_read_run_reads_json_scores_by_docid(write_file, text):
    expected = {"q1": [Hit("b", 2.0), Hit("c", 0.4), Hit("a", 0.4)], "q3": [Hit("d", -1.0)]}
    assert dict(read_run(write_file(text, "run.json"))) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"q1": ["a"]}', "line 1: a JSON run is"),
        ('{"q1": {"a": "1"}}', "line 1: a JSON run is"),
        ('{"q1": {"a": NaN}}', "not finite"),
        ('{"q1": {}}', "no hits"),
        ('{"q1": {"a": 1}}\n{"q1": {"a": 2}}', "line 2: query q1 repeats the docid a"),
    ],
)
def test_read_run_rejects_malformed_json(write_file, text, message):
    with pytest.raises(InputError, match=message):
        read_run(write_file(text, "run.json"))


def test_read_run_uses_the_file_order_when_all_ranks_are_minus_1(write_file):
    assert read_candidates(write_file("1\tb\t-1\n2\tz\t-1\n1\tc\t-1\n1\ta\t-1\n")) == {"1": ["b", "c", "a"], "2": ["z"]}
