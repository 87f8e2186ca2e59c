import polars as pl
import pytest

from colbert_pyserini.errors import InputError
from colbert_pyserini.trec.qrels import read_qrels

TREC = "007 0 é#1 2\n007 0 07 -2\n7 0 7 0\n"
BEIR = "007\té#1\t2\n007\t07\t-2\n7\t7\t0\n"


@pytest.mark.parametrize(
    "text",
    [
        TREC,
        TREC + TREC,
        TREC.replace(" 0 ", "  Q0  ").replace("\n", ".0 \r\n\r\n"),
        BEIR,
        "\ufeffquery-id\tcorpus-id\tscore\n" + BEIR,
        "Judgments;;\n;;\nQuery ID;Doc ID;Relevance\n" + BEIR.replace("\t", ";"),
        "query_id,doc_id,relevance,iteration\n" + BEIR.replace("\t", ",").replace("\n", ",0\n"),
        'docid,qid,label,comment\né#1,007,2,"good, really"\n07,007,-2,\n7,7,0,\n',
    ],
)
def test_read_qrels_returns_the_same_judgments_from_every_format(tmp_path, text):
    (tmp_path / "qrels").write_bytes(text.encode())
    assert read_qrels(tmp_path / "qrels") == {"007": {"é#1": 2, "07": -2}, "7": {"7": 0}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "contains no data"),
        (TREC + "007 0 07 1\n", "line 4: query 007 already has another grade for 07"),
        (TREC + "8 0 a 0.5\n", "line 4: the grade is '0.5', and must be an integer"),
        (TREC + "8 0 a yes\n", "line 4: the grade is 'yes'"),
        (TREC + "8 a 1\n", "line 4: a field is missing"),
        (TREC + "8 0 a 4000000000\n", "line 4: the grade 4000000000 exceeds"),
        ("1 Q0 d 1 2.5 tag\n", "line 1: too many fields"),
    ],
)
def test_read_qrels_reports_the_line_of_a_malformed_judgment(tmp_path, text, message):
    (tmp_path / "qrels").write_bytes(text.encode())
    with pytest.raises(InputError, match=message):
        read_qrels(tmp_path / "qrels")


@pytest.mark.parametrize("collection", ["cranfield", "scifact", "trec-dl19"])
def test_read_qrels_returns_the_same_judgments_from_trec_and_beir_files(data_directory, collection):
    directory = data_directory / "collections" / collection
    assert read_qrels(directory / "qrels.txt") == read_qrels(directory / "qrels" / "test.tsv")


@pytest.mark.parametrize("header", ["query-id\tcorpus-id\tscore\n", ""])
def test_read_qrels_unquotes_beir_ids(tmp_path, header):
    (tmp_path / "test.tsv").write_text(header + '1\t"""Rivers""_(song)"\t1\n1\t"Lakes"_(song)\t2\n1\t5"\t0\n')
    assert read_qrels(tmp_path / "test.tsv") == {"1": {'"Rivers"_(song)': 1, '"Lakes"_(song)': 2, '5"': 0}}


@pytest.mark.parametrize(
    "text",
    [
        '{"qid": 0, "query": "what lifts boxes?", "answer_pids": [0, 5]}',
        '{"id": "0", "query": "what lifts boxes?", "gold_ids": ["0", "5"], "excluded_ids": ["N/A"]}',
        '{"query-id": "0", "corpus-id": "0", "score": 1}\n{"query-id": "0", "corpus-id": "5", "score": 1.0}',
        '{"0": {\n"0": 1, "5": 1}}',
    ],
    ids=["lotte", "bright", "mteb", "pytrec_eval"],
)
def test_read_qrels_reads_json(tmp_path, text):
    (tmp_path / "qas.search.jsonl").write_text(text)
    assert read_qrels(tmp_path / "qas.search.jsonl") == {"0": {"0": 1, "5": 1}}
    (tmp_path / "qas.search.jsonl").write_text(text + '\n{"qid": 1, "docid": 2, "rel": "yes"}')
    with pytest.raises(InputError, match=r"line \d: the grade is 'yes'"):
        read_qrels(tmp_path / "qas.search.jsonl")


def test_read_qrels_reads_mteb_and_bright_parquet_files(tmp_path):
    path = tmp_path / "test-00000-of-00001.parquet"
    pl.DataFrame({"query-id": ["q1", "q2"], "corpus-id": ["d1", "d2"], "score": [2, 0]}).write_parquet(path)
    assert read_qrels(path) == {"q1": {"d1": 2}, "q2": {"d2": 0}}
    pl.DataFrame({"query": ["why"], "id": ["7"], "gold_ids": [["a", "b"]]}).write_parquet(path)
    assert read_qrels(path) == {"7": {"a": 1, "b": 1}}
    pl.DataFrame({"qid": [1, 1], "docid": ["a", "b"], "score": [1, None]}).write_parquet(path)
    with pytest.raises(InputError, match="row 2: the grade is None"):
        read_qrels(path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qrels.jsonl", '{"qid": "007", "text": "who", "doc_id": "a"}\n{"qid": 7, "text": "when", "doc_id": "a"}'),
        ("qrels.tsv", "query-id\tcorpus-id\n007\ta\n7\ta\n"),
        ("qrels.csv", "qid, docid,\n007, a,\n  \n7, a,\n"),
        ("qrels.csv", '\ufeff"Doc ID";"Query ID"\r\na;007\r\n;\r\na;7\r\n'),
    ],
)
def test_read_qrels_assigns_grade_1_to_a_pair_without_a_grade(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_qrels(tmp_path / name) == {"007": {"a": 1}, "7": {"a": 1}}


def test_read_qrels_preserves_quotation_marks_in_a_pair_without_a_grade(tmp_path):
    (tmp_path / "qrels.tsv").write_text('qid\tdocid\n1\t"Lakes"_(song)\n')
    assert read_qrels(tmp_path / "qrels.tsv") == {"1": {'"Lakes"_(song)': 1}}


@pytest.mark.parametrize("header", ["qid,docid", "qid,docid,,"])
def test_read_qrels_rejects_a_grade_without_a_heading(tmp_path, header):
    (tmp_path / "qrels.csv").write_text(f"{header}\n1,a,0\n")
    with pytest.raises(InputError, match="line 2: expected 2 columns"):
        read_qrels(tmp_path / "qrels.csv")


def test_read_qrels_rejects_a_number_under_an_unknown_name(tmp_path):
    (tmp_path / "qrels.jsonl").write_text('{"qid": "1", "doc_id": "a", "rating": 0}')
    with pytest.raises(InputError, match=r"rating\) is the grade"):
        read_qrels(tmp_path / "qrels.jsonl")
