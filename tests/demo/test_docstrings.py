import shutil

from colbert_pyserini.demo import QRELS, TOPICS, load_docstring_passages
from colbert_pyserini.trec.collection import read_collection
from colbert_pyserini.trec.qrels import read_qrels
from colbert_pyserini.trec.topics import read_topics


def test_docstring_passages_form_a_small_valid_collection():
    passages = {passage.docid: passage.text for passage in read_collection(load_docstring_passages())}
    assert len(passages) == len(load_docstring_passages()) >= 1500
    assert passages["shutil.copytree"].startswith("shutil.copytree: Recursively copy")
    assert sum(len(text.split()) for text in passages.values()) < 80_000


def test_qrels_have_an_existing_answer_for_every_topic():
    qrels = read_qrels(QRELS)
    assert set(read_topics(TOPICS)) == set(qrels)
    assert all(max(grades.values()) == 2 for grades in qrels.values())
    assert {docid for grades in qrels.values() for docid in grades} <= set(dict(load_docstring_passages()))


def test_docstring_passages_ignore_patches_in_this_process(monkeypatch, capfd):
    before = load_docstring_passages()
    monkeypatch.setattr(shutil, "copytree", shutil.rmtree)
    monkeypatch.setenv("PYTHONOPTIMIZE", "2")
    assert load_docstring_passages() == before
    assert capfd.readouterr() == ("", "")
