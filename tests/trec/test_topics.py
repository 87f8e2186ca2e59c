import json

import pytest

from colbert_pyserini.errors import InputError
from colbert_pyserini.trec.topics import read_topics
from colbert_pyserini.utils.limits import MAX_QUERY_CHARACTERS

TOPICS = {"7": "R&D, costs", "007": "is 1 < 2"}
TSV = "7\tR&D, costs\n007\tis 1 < 2\n"


def format_json_lines(id_field, text_field, **fields):
    return "".join(json.dumps({id_field: qid, text_field: text, **fields}) + "\n" for qid, text in TOPICS.items())


FILES = {
    "beir-cacm.tsv": TSV,
    "header.txt": "Query ID\tQuery\n" + TSV,
    "q.csv": '7,"R&D, costs"\n007,is 1 < 2\n',
    "titled.csv": "Our queries\nquestion;qid\nR&D, costs;7\nis 1 < 2;007\n",
    "beir.jsonl": format_json_lines("_id", "text", title="", metadata={}),
    "pyserini.jsonl": format_json_lines("id", "title"),
    "raw.jsonl": format_json_lines("qid", "query", title="a heading"),
    "kilt.jsonl": format_json_lines("id", "input", output=[]).replace("R&D", "[START_ENT]R&D[END_ENT]"),
    "keyed.json": json.dumps({qid: {"title": text} for qid, text in TOPICS.items()}, indent=1),
    "plain.json": json.dumps(TOPICS),
    "sgml.txt": "<top>\n<num> Number: 7\n<title> Topic: R&D,\n costs\n<desc> Description:\nmore\n</top>\n"
    "<TOP><NUM>007</NUM><TITLE>is 1 < 2</TITLE></TOP>",
    "web.xml": '<?xml version="1.0"?>\n<topics><!-- <topic number="0"> -->\n'
    '<topic number="7" type="x"><query>R&amp;D, costs</query><subtopic number="1">s</subtopic></topic>\n'
    "<topic number='007'><query><![CDATA[is 1 < 2]]></query></topic></topics>",
}


def write_file(path, content):
    path.write_bytes(content.encode())
    return path


@pytest.mark.parametrize(
    "transform", [str, lambda text: "\ufeff\r\n" + text.replace("\n", "\r\n\r\n")], ids=["clean", "windows"]
)
@pytest.mark.parametrize("name", FILES)
def test_read_topics_returns_the_same_queries_from_every_format(tmp_path, name, transform):
    assert list(read_topics(write_file(tmp_path / name, transform(FILES[name]))).items()) == list(TOPICS.items())


def test_read_topics_retains_an_empty_query(tmp_path):
    assert read_topics(write_file(tmp_path / "q.tsv", "1\t\n2\ttitle\n")) == {"1": "", "2": "title"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("q.tsv", "1\ta\n\n1\tb\n", r"line 3: the query id 1 is already used \(.*line 1\)"),
        ("q.json", '{"1": "a", "1": "b"}', "entry 2: the query id 1 is already used"),
        ("q.txt", "1 why so\n", "line 1: expected 2 columns"),
        ("q.tsv", "1\t" + "x" * (MAX_QUERY_CHARACTERS + 1), "line 1: .*the limit is 100,000"),
        ("q.tsv", "qid\tquery\n", "contains no queries"),
        ("q.jsonl", '{"id": 1, "title": "a", "text": "b"}', "line 1: .*'title' and 'text'"),
        ("q.jsonl", '{"id": 1, "words": "a"}', "line 1: none of the fields"),
        ("q.trec", "\n<top><num>1</num></top>", "line 2: this topic needs"),
        ("q.trec", "<top><num>1</num><title>cut sho", "truncated"),
        ("q.xml", "<html></html>", "no <top> or <topic>"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_read_topics_reports_the_location_and_cause_of_malformed_input(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_topics(write_file(tmp_path / name, content))


def test_read_topics_rejects_image_formats(tmp_path):
    with pytest.raises(InputError, match="text only"):
        read_topics(write_file(tmp_path / "q.tsv", TSV), "mbeir")


def test_read_topics_reads_real_trec_topics(data_directory):
    topics = read_topics(data_directory / "trec-files/terrier-vaswani.topics")
    assert list(topics) == [str(number) for number in range(1, 94)]
    assert topics["4"] == "SYSTEMS OF DATA CODING FOR INFORMATION TRANSFER"
