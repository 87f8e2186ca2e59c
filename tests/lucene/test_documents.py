import json

import pytest

from colbert_pyserini.errors import InvalidIndexError, MissingPassageError
from colbert_pyserini.lucene import LuceneIndex, update_index
from colbert_pyserini.lucene.analysis import find_matching_terms
from colbert_pyserini.lucene.jvm import load_anserini_class
from colbert_pyserini.records import Passage
from colbert_pyserini.trec.collection import read_collection


def to_pairs(passages):
    return [(passage.docid, passage.text) for passage in passages]


def test_docid_batches_list_every_live_document(index, corpus, monkeypatch):
    monkeypatch.setattr("colbert_pyserini.lucene.index.DOCID_BATCH_SIZE", 400)
    pairs = [pair for numbers, docids in index.iter_docid_batches() for pair in zip(numbers, docids, strict=True)]
    assert [docid for _, docid in pairs] == [passage.docid for passage in corpus]
    assert (index.num_docs, index.max_doc) == (1500, 1530)
    selected = [pairs[position] for position in (1400, 3, 800, 3)]
    assert index.get_docids([number for number, _ in selected]) == [docid for _, docid in selected]


def test_passages_are_read_from_every_segment(index, corpus):
    assert to_pairs(index.iter_passages()) == to_pairs(corpus)
    assert to_pairs(index.iter_passages(passage.docid for passage in corpus[::-650] * 2)) == to_pairs(
        corpus[::-650][::-1]
    )


def test_missing_or_deleted_docid_is_reported(index, corpus):
    assert index.doc("deleted3") is None
    with pytest.raises(MissingPassageError, match=r"missing 2 of the 3 requested ids.*'deleted3', 'never'"):
        index.iter_passages(["never", corpus[0].docid, "deleted3"])


def test_docids_and_texts_round_trip(tmp_path):
    passages = [
        *(Passage("007", 'line\nbreak\t"quoted" \\'), Passage("7", ""), Passage("é#1", "the of")),
        *(Passage("\ufeffmark", "\ufeff\0 \u2028"), Passage("😀", "  𠮷  ")),
    ]
    update_index(tmp_path, None, add=passages)
    index = LuceneIndex(tmp_path)
    assert to_pairs(index.iter_passages()) == to_pairs(passages)
    for passage in passages:
        document = index.doc(passage.docid)
        assert (document.docid(), document.contents()) == (passage.docid, passage.text)
        assert json.loads(document.raw()) == {"id": passage.docid, "contents": passage.text}


def test_raw_record_is_stored_only_if_it_yields_the_text(tmp_path):
    raw = '{"_id": "a", "title": "Sky", "text": "is blue", "year": 1871}'
    update_index(tmp_path, None, add=[Passage("a", "Sky is blue", raw), Passage("b", "1871", raw)])
    index = LuceneIndex(tmp_path)
    assert index.doc("a").raw() == raw
    assert to_pairs(index.iter_passages()) == [("a", "Sky is blue"), ("b", "1871")]


@pytest.mark.parametrize(
    ("collection", "flag", "record"),
    [
        ("JsonCollection", "-storeRaw", {"id": "a", "contents": "Sky is blue"}),
        ("JsonCollection", "-storeContents", {"id": "a", "contents": "Sky is blue"}),
        ("BeirFlatCollection", "-storeRaw", {"_id": "a", "title": "Sky", "text": "is blue", "metadata": {}}),
        ("MsMarcoV2PassageCollection", "-storeRaw", {"pid": "a", "passage": "Sky is blue", "spans": "", "docid": "d"}),
    ],
)
def test_passages_are_read_from_pyserini_collection_formats(build_pyserini_index, collection, flag, record):
    index = LuceneIndex(build_pyserini_index([record], flag, collection=collection))
    assert to_pairs(index.iter_passages()) == [("a", "Sky is blue")]


def test_trec_text_is_equal_in_pyserini_index_and_source_files(tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/la.txt").write_text(
        "<DOC>\n<DOCNO> LA-1 </DOCNO>\n<DOCID> 9 </DOCID>\n<HEADLINE>Harbour</HEADLINE>\n"
        "<TEXT>\n<P>\nCranes &amp; boxes.\n</P>\n</TEXT>\n</DOC>\n"
    )
    options = ["-collection", "TrecCollection", "-input", str(tmp_path / "docs"), "-index", str(tmp_path / "ix")]
    load_anserini_class("index.IndexCollection").main([*options, "-storeRaw", "-threads", "1", "-quiet"])
    expected = [("LA-1", "Harbour\nCranes & boxes.")]
    assert (
        to_pairs(LuceneIndex(tmp_path / "ix").iter_passages())
        == to_pairs(read_collection(tmp_path / "docs"))
        == expected
    )


def test_passages_raises_for_an_index_without_text(build_pyserini_index):
    index = LuceneIndex(build_pyserini_index([{"id": "a", "contents": "blue"}]))
    assert index.doc("a").contents() is None
    with pytest.raises(InvalidIndexError, match="without -slim"):
        list(index.iter_passages())


@pytest.mark.parametrize("word", ["efficient", "e\ufb03cient", "ef\u00adfi\u00adcient"])
def test_search_ignores_ligatures_and_soft_hyphens(tmp_path, word):
    words = ["efficient", "e\ufb03cient", "effi\u00adcient", "effi\u00ad\ncient"]
    passages = [Passage(str(number), f"\ufb01ne {variant} pumps") for number, variant in enumerate(words)]
    update_index(tmp_path, None, add=passages)
    index = LuceneIndex(tmp_path)
    numbers, scores = index.search(word, 10)
    assert len(numbers) == 4 and len(set(scores.tolist())) == 1
    assert to_pairs(index.iter_passages()) == to_pairs(passages)
    for passage in passages[:3]:
        ((start, end, _),) = find_matching_terms(word, passage.text, "en")
        assert passage.text[start:end] == words[int(passage.docid)]
