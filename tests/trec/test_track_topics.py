import json

import pytest

from colbert_pyserini.errors import InputError
from colbert_pyserini.lucene import topics as java_topics
from colbert_pyserini.trec.topics import read_topics


def format_trec_topics(*numbers):
    topic = "<top>\n<num> Number: {}\n<title> Topic: harbour cranes\n<desc> Description:\nAny.\n<narr> All.\n</top>\n"
    return "".join(map(topic.format, numbers))


# For each of Anserini's readers, a file and the ids that its judgments use.
FILES = {
    "Trec": (format_trec_topics("098", "100", "AR26"), ["98", "100", "26"]),
    "Microblog": ("<top>\n<num> Number: MB001 </num>\n<query> harbour cranes </query>\n</top>\n", ["1"]),
    "Webxml": ('<track>\n<topic number="051">\n<query>harbour cranes</query>\n</topic>\n</track>\n', ["51"]),
    "Covid": (
        '<topics><topic number="1"><query>harbour cranes</query><question>Why?</question></topic></topics>',
        ["1"],
    ),
    "Ntcir": ("<queries>\n<query>\n<qid>0001</qid>\n<content>harbour cranes</content>\n</query>\n</queries>\n", ["1"]),
    "Cacm": ("<DOC>\n<DOCNO> 01 </DOCNO>\n harbour\n cranes\n</DOC>\n", ["1"]),
    "Qa": ("<QApairs id='3'>\n<question>\nharbour cranes\n</question>\n</QApairs>\n", ["3"]),
    "Web": ("1:harbour cranes\n02:harbour cranes\n", ["1", "2"]),
    "PrioritizedWeb": ("20001:1:harbour cranes\n20002:4:harbour cranes\n", ["20001", "20002"]),
    "Car": ("enwiki:harbour%20cranes\n", ["enwiki:harbour%20cranes"]),
    "DprNq": ("harbour cranes\t['a']\n" + 'harbour cranes\t"[""a\'s"", \'b\']"\n', ["0", "1"]),
    "DprJsonl": ('{"question": "harbour cranes", "answer": ["a"]}\n' * 2, ["0", "1"]),
    "EpidemicQA": (
        '[{"question_id": "EQ001", "question": "Why?", "query": "harbour cranes", "background": ""}]',
        ["1"],
    ),
    "JsonString": ('{"id": "007", "title": "harbour cranes"}\n', ["007"]),
    "TsvString": ("007\tharbour cranes\n", ["007"]),
    "TsvInt": ("7\tharbour cranes\n", ["7"]),
}


def parse_topics(tmp_path, content, name="topics.txt"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_topics(tmp_path / name)


@pytest.mark.parametrize("reader", FILES)
def test_read_topics_returns_the_ids_of_every_anserini_reader(tmp_path, reader):
    content, qids = FILES[reader]
    assert {qid for qid, _ in java_topics.parse_anserini_topics(reader, content, "topics")} == set(qids)
    for variant in (content, "\ufeff\r\n" + content.replace("\n", "\r\n\r\n")):
        assert list(parse_topics(tmp_path, variant).items()) == [(qid, "harbour cranes") for qid in qids]


def test_read_topics_preserves_the_text_of_questions_and_headings(tmp_path):
    assert parse_topics(tmp_path, "who is “é” 😀\t['a']\n", "nq-test.qa.csv") == {"0": "who is “é” 😀"}
    expected = {"Otter/Diet": "Otter/Diet", "Otter/River%20habitat": "Otter/River habitat"}
    assert parse_topics(tmp_path, "Otter/River%20habitat\nOtter/Diet\n") == expected
    assert parse_topics(tmp_path, b"1:http://a.b c\n2:ni\xf1o\n") == {"1": "http://a.b c", "2": "ni\ufffdo"}


def test_read_topics_reads_tables_that_resemble_a_track_format(tmp_path):
    assert parse_topics(tmp_path, "1\t['a']\n") == {"1": "['a']"}
    assert parse_topics(tmp_path, "1:2\tcats\n") == {"1:2": "cats"}
    assert parse_topics(tmp_path, "qid,query\n1,tcp/ip\n") == {"1": "tcp/ip"}


def test_read_topics_retains_ids_that_differ_only_in_letters(tmp_path):
    assert list(parse_topics(tmp_path, format_trec_topics("A1", "B1"))) == ["A1", "B1"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (FILES["Cacm"][0] * 2, "finds 1 of its 2"),
        (FILES["Cacm"][0].replace("01", "one"), "CacmTopicReader, which cannot read it"),
        ("1:cats\ndogs\n", "line 2: expected a number, a colon"),
        ("<top><num> Number: 321 </num><docid>9171</docid><url>x</url></top>", "background linking"),
        ('[{"number": 31, "turn": [{"number": 1}]}]', "each turn a number and an utterance"),
    ],
)
def test_read_topics_rejects_topics_that_would_be_dropped(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        parse_topics(tmp_path, content)


@pytest.mark.parametrize(
    "conversation",
    [
        {"turn": [{"number": 1, "raw_utterance": "Bees?"}, {"number": 2, "raw_utterance": "Where?", "passage": "x"}]},
        {"turns": [{"turn_id": 1, "utterance": "Bees?"}, {"turn_id": 2, "utterance": "Where?"}]},
        {
            "turn": [
                {"number": 1, "utterance": "Bees?"},
                {"number": "1-2", "participant": "System", "response": "Yes."},
                {"number": 2, "utterance": "Where?", "manual_rewritten_utterance": "Where do bees fly?"},
            ]
        },
    ],
)
def test_read_topics_returns_the_user_turns_of_a_conversation(tmp_path, conversation):
    content = json.dumps([{"number": 31, "title": "bees", **conversation}], indent=1)
    assert parse_topics(tmp_path, content, "cast.json") == {"31_1": "Bees?", "31_2": "Where?"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "q.jsonl",
            '{"id": 1, "query": "a", "excluded_ids": ["d", 7]}\n{"id": 2, "query": "b", "excluded_ids": ["N/A"]}',
        ),
        ("q.csv", "id,query,excluded_ids\n1,a,\"['d', '7']\"\n2,b,N/A\n"),
        ("q.json", '{"1": {"title": "a", "excluded_ids": ["d", "7"]}, "2": {"title": "b", "excluded_ids": null}}'),
    ],
)
def test_read_topics_returns_bright_excluded_ids(tmp_path, name, content):
    topics = parse_topics(tmp_path, content, name)
    assert (topics, topics.excluded) == ({"1": "a", "2": "b"}, {"1": ["d", "7"]})


def test_read_topics_warns_of_a_bright_file_without_excluded_ids(tmp_path, caplog):
    parse_topics(tmp_path, "1\ta\n", "topics.bright-aops.tsv")
    assert "is missing BRIGHT's excluded_ids" in caplog.text


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ('{"query_id": 3, "query_title": "Tidal power", "query_text": "Where?"}', "Tidal power Where?"),
        ('{"query_id": 3, "query_title": "Tidal power", "query_text": null}', "Tidal power"),
        (
            '{"topic_id": "3", "topics": [{"source": "human translation", "topic_title": "Gezeitenkraft"}, '
            '{"source": "original", "topic_title": "Tidal power", "topic_description": "Where?"}]}',
            "Tidal power",
        ),
    ],
    ids=["FreshStack", "title only", "NeuCLIR"],
)
def test_read_topics_uses_the_title(tmp_path, record, expected):
    (tmp_path / "topics.jsonl").write_text(record)
    assert read_topics(tmp_path / "topics.jsonl") == {"3": expected}
