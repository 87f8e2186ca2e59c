from contextlib import closing

import pytest

from colbert_pyserini.errors import InputError
from colbert_pyserini.training.bm25 import TemporaryBM25Index
from colbert_pyserini.training.mining import mine_triples
from colbert_pyserini.training.settings import TrainingSettings
from colbert_pyserini.training.triples import read_id_triples, read_text_triples

TRIPLES = [("why so", "a cat", "a dog"), ("how", "a dog", "a cat")]


def write_file(path, content):
    path.write_bytes(content.encode())
    return path


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.tsv", "why so\ta cat\ta dog\nhow\ta dog\ta cat\n"),
        ("t.csv", "\ufeffNegative;Query;Positive\r\na dog;why so;a cat\r\n\r\na cat;how;a dog\r\n"),
        ("t.jsonl", '["why so", "a cat", "a dog"]\n["how", "a dog", "a cat"]\n'),
        (
            "t.json",
            '[{"anchor": "why so", "pos": "a cat", "neg": "a dog"},\n{"query": "how", "pos": "a dog", "neg": "a cat"}]',
        ),
    ],
    ids=["tsv", "csv", "arrays", "objects"],
)
def test_text_triples_are_read_from_every_format(tmp_path, name, content):
    assert list(read_text_triples(write_file(tmp_path / name, content))) == TRIPLES


@pytest.mark.parametrize(
    ("name", "content"), [("t.tsv", "1\t007\t7\n2\t7\t007"), ("t.jsonl", '[1, "007", 7]\n[2, 7, "007"]')]
)
def test_id_triples_are_resolved_to_texts(tmp_path, name, content):
    path = write_file(tmp_path / name, content)
    queries, texts = {"1": "why so", "2": "how"}, {"007": "a cat", "7": "a dog"}
    assert list(read_id_triples(path, queries, texts)) == TRIPLES
    with pytest.raises(InputError, match="line 1: the id 007 is not in the collection"):
        list(read_id_triples(path, queries, {"7": "a dog"}))
    with pytest.raises(InputError, match="line 2: the id 2 is not in the topics"):
        list(read_id_triples(path, {"1": "why so"}, texts))
    with pytest.raises(InputError, match="line 1: these are ids"):
        list(read_text_triples(path))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.tsv", "a b\tc\td\ne f\tg\n", "line 2: expected 3 columns"),
        ("t.jsonl", '["a", "b", "c"]\n["a", "b"]', r"line 2: expected \[query"),
        ("t.jsonl", '{"query": "a", "positive": "b"}', "line 1: .* is the negative"),
        ("t.jsonl", '{"query": "a", "pos": ["b"], "neg": ["c"]}', "line 1: the text is a list"),
        ("t.tsv", "why so\ta cat\t1\nwhy so\ta dog\t0\n", "line 1: these are pairs with a label"),
        ("t.jsonl", '["why so", "a cat", 0.5]', "line 1: these are pairs with a label"),
        ("t.csv", "query,passage,label\nwhy so,a cat,1\n", "line 2: these are pairs with a label"),
        ("t.tsv", "My triples\t\t\nwhy so\ta cat\ta dog\n", "line 1: .* title"),
        ("t.csv", "Export 7,March 2024,\nwhy so,a cat,a dog\n", "line 1: .* title"),
        ("t.tsv", "My triples\nwhy so\ta cat\ta dog\n", "line 1: .* title"),
        ("t.csv", "Frage,gut,schlecht\nwhy so,a cat,a dog\n", "line 1: .*Is this line a header"),
        ("t.jsonl", '["q", ["a", 1]]', "line 1: 1 passages and 1 scores"),
        ("t.jsonl", '["q", ["a", 1], ["b", "high"]]', "line 1: each score must be a finite number"),
        ("t.jsonl", '["q", ["a", 1], ["b", 0]]\n["q", "a", "b"]', "line 2: some rows have scores"),
        ("t.jsonl", '["q", ["a", 1], ["b", 0]]\n["q", ["a", 1], ["b", 0], ["c", 0]]', "line 2: 3 scored .* --nway"),
    ],
)
def test_invalid_triple_is_rejected_with_its_line(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        list(read_text_triples(write_file(tmp_path / name, content)))


def test_labels_are_not_mistaken_for_docids(tmp_path):
    queries, texts = {"1": "why"}, {str(number): "text" for number in range(20)}
    for content in ("1\t7\t1\n1\t8\t0\n", "1\t7\t3\n1\t8\t2\n1\t9\t2\n"):
        with pytest.raises(InputError, match="line 1: these are pairs with a label"):
            list(read_id_triples(write_file(tmp_path / "t.tsv", content), queries, texts))
    assert len(list(read_id_triples(write_file(tmp_path / "t.tsv", "1\t2\t1\n1\t7\t3\n"), queries, texts))) == 2


@pytest.mark.parametrize(
    "content",
    ["[1, [7, 9.5], [8, -1], [9, 0]]", '{"query_id": "1", "document_ids": [7, 8, 9], "scores": [9.5, -1, 0]}'],
    ids=["colbert-ai", "pylate"],
)
def test_teacher_scores_are_read(tmp_path, content):
    path, texts = write_file(tmp_path / "examples.json", content), {"7": "a", "8": "b", "9": "c"}
    assert list(read_id_triples(path, {"1": "why"}, texts)) == [("why", "a", "b", "c", [9.5, -1.0, 0.0])]
    assert list(read_id_triples(path, {"1": "why"}, texts, nway=2)) == [("why", "a", "b", [9.5, -1.0])]


TEXTS = {
    "best": "cat food",
    "copy": "cat food",
    "fair": "cat milk",
    "no": "cat toy",
    "new": "a big cat flap",
    "far": "sky",
}
QRELS = {"1": {"best": 2, "fair": 1, "no": 0, "gone": 2}, "2": {"far": 2}, "held-out": {"new": 2}}


def test_mined_negatives_are_non_relevant_bm25_hits(tmp_path, capsys):
    settings = TrainingSettings(negatives=9, min_grade=2)
    with closing(TemporaryBM25Index(TEXTS, tmp_path / "lucene")) as bm25:
        triples = list(mine_triples(TEXTS, {"1": "cats", "2": "sky"}, QRELS, bm25, settings))
    assert sorted(triples) == [("cats", "cat food", "a big cat flap"), ("cats", "cat food", "cat toy")]
    stderr = capsys.readouterr().err
    assert "1 of 3 positives" in stderr
    assert "1 of 2 queries" in stderr
    assert not list(tmp_path.iterdir())


def test_mining_rejects_judgments_for_other_ids(tmp_path):
    with pytest.raises(InputError, match="use the same ids"):
        list(
            mine_triples(
                TEXTS, {"q1": "cats"}, QRELS, TemporaryBM25Index(TEXTS, tmp_path / "lucene"), TrainingSettings()
            )
        )
