"""Indexes that Pyserini built in ways that BM25's defaults would mishandle."""

import random

import pytest

from colbert_pyserini.config import BM25Settings
from colbert_pyserini.errors import InputError, InvalidIndexError
from colbert_pyserini.lucene import LuceneIndex, update_index
from colbert_pyserini.records import Passage

TEXTS = {
    "en": ["Cranes lifted the heavy boxes onto waiting ships.", "The universities are studying migrating birds."],
    "zh": ["北京是中国的首都", "猫喜欢吃鱼"],
    "de": ["Die alten Häuser stehen an den Straßen der Städte.", "Kinder spielen gerne unter großen Bäumen."],
    "ru": ["Москва является столицей России.", "Кошки любят свежую рыбу."],
    "ar": ["القاهرة هي العاصمة المصرية", "القطط تحب الأسماك الطازجة"],
    "fr": ["Les vieilles maisons bordent l'avenue principale.", "Les enfants jouaient sous les grands arbres."],
    "sw": ["Nairobi ni mji mkuu wa Kenya.", "Paka wanapenda samaki, Maziwa na Nyama."],
}


def make_records(texts):
    return [{"id": f"d{number}", "contents": text} for number, text in enumerate(texts)]


def search_docids(index, query, k=10):
    return index.get_docids(index.search(query, k, ordered=True)[0])


def test_open_rejects_an_impact_index(build_pyserini_index):
    vectors = [{"id": "a", "contents": "", "vector": {"crane": 120, "##s": 1}}, {"id": "b", "vector": {"fly": 80}}]
    path = build_pyserini_index(vectors, "-impact", "-pretokenized", collection="JsonVectorCollection")
    with pytest.raises(InvalidIndexError, match=r"impact index.*searcher=LuceneImpactSearcher\("):
        LuceneIndex(path)


@pytest.mark.parametrize("texts", [["crane"] * 20, ["crane"] * 21 + ["crane crane"], ["the", "of", "crane"]])
def test_open_does_not_mistake_short_texts_for_impacts(build_pyserini_index, texts):
    assert search_docids(LuceneIndex(build_pyserini_index(make_records(texts))), "crane")


@pytest.mark.parametrize("language", TEXTS)
def test_language_mismatch_raises_and_names_the_index_language(build_pyserini_index, language):
    path = build_pyserini_index(make_records(TEXTS[language]), "-storeRaw", "-language", language)
    index = LuceneIndex(path, None, BM25Settings(language=language))
    index.check_language(language)
    assert search_docids(index, TEXTS[language][0])[0] == "d0"
    other_language = "de" if language == "en" else "en"
    index = LuceneIndex(path, None, BM25Settings(language=other_language))
    assert [passage.text for passage in index.iter_passages()] == TEXTS[language]
    for action in (lambda: index.check_language(other_language), lambda: index.search("a", 1)):
        with pytest.raises(InputError, match=f"--language {language},"):
            action()


def test_language_is_detected_without_stored_text(build_pyserini_index):
    index = LuceneIndex(build_pyserini_index(make_records(TEXTS["de"]), "-language", "de"))
    with pytest.raises(InputError, match="--language de,"):
        index.check_language("en", [Passage("d0", TEXTS["de"][0]), Passage("absent", "other words")])
    with pytest.raises(InputError, match="--language"):
        LuceneIndex(build_pyserini_index(make_records(TEXTS["zh"]), "-language", "zh")).search("中国首都", 1)
    assert search_docids(LuceneIndex(build_pyserini_index(make_records(TEXTS["en"] + TEXTS["zh"]))), "首都") == ["d2"]


def test_search_rejects_an_index_with_another_stemmer(build_pyserini_index):
    with pytest.raises(InputError, match="LuceneSearcher that has the index's analyzer"):
        LuceneIndex(build_pyserini_index(make_records(TEXTS["en"]), "-storeRaw", "-stemmer", "krovetz")).search(
            "boxes", 1
        )


def test_search_accepts_stored_text_that_was_not_indexed(build_pyserini_index):
    titled = [{"_id": "a", "title": "Harbours, docks and their machinery", "text": TEXTS["en"][0]}]
    path = build_pyserini_index(titled, "-storeRaw", "-fields", "title", collection="BeirMultifieldCollection")
    assert search_docids(LuceneIndex(path), "box") == ["a"]


def test_update_index_records_its_language(tmp_path):
    update_index(tmp_path, None, add=[Passage("a", TEXTS["zh"][0])], language="zh")
    assert search_docids(LuceneIndex(tmp_path), "中国首都") == ["a"]
    with pytest.raises(InputError, match="--language zh,"):
        LuceneIndex(tmp_path, None, BM25Settings(language="en")).search("中国首都", 1)


def test_duplicate_docids_are_returned_once(build_pyserini_index, open_lucene_searcher, corpus, caplog, monkeypatch):
    monkeypatch.setattr("colbert_pyserini.lucene.index.DOCID_BATCH_SIZE", 400)
    unique_records = [{"id": passage.docid, "contents": passage.text} for passage in corpus[:300]]
    repeated = unique_records + unique_records[:20] * 40 + unique_records[::3]
    random.Random(0).shuffle(repeated)
    path = build_pyserini_index(repeated, "-storeRaw")
    index, searcher = LuceneIndex(path), open_lucene_searcher(path)
    assert [passage.docid for passage in index.iter_passages()] == list(
        dict.fromkeys(record["id"] for record in repeated)
    )
    assert "900 are skipped" in caplog.text
    for query in ("ka0", "ka1 ka5 lo3"):
        expected = list(dict.fromkeys(hit.docid for hit in searcher.search(query, 5000)))
        for k in (1, 10, 1000):
            assert (
                search_docids(index, query, k)
                == search_docids(LuceneIndex.from_native_searcher(searcher), query, k)
                == expected[:k]
            )
