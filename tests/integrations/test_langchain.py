import asyncio

import pytest
from langchain_core.documents import Document

from colbert_pyserini import rerank_texts
from colbert_pyserini.errors import InputError, SetupError
from colbert_pyserini.integrations.common import require_extra
from colbert_pyserini.integrations.langchain import ColBERTCompressor, ColBERTRetriever

QUERY = "green leaf"


def get_ids(documents):
    return [document.id for document in documents]


def test_retriever_returns_excerpts_in_a_chain(searcher, index_directory):
    retriever = ColBERTRetriever(searcher=searcher, k=2)
    expected = searcher.excerpts(QUERY, searcher.search(QUERY, 2))
    for document, excerpt in zip(retriever.invoke(QUERY), expected, strict=True):
        fields = {"colbert_score": excerpt.score, "colbert_start": excerpt.start, "colbert_end": excerpt.end}
        assert document == Document(excerpt.text, id=excerpt.docid, metadata=excerpt.metadata | fields)
    assert (retriever | get_ids).batch([QUERY, "rain"])[0] == [excerpt.docid for excerpt in expected]
    assert get_ids(ColBERTRetriever(searcher=index_directory, k=1).invoke("rain")) == ["memo"]


def test_retriever_combines_its_filter_with_that_of_a_call(searcher):
    retriever = ColBERTRetriever(searcher=searcher, where={"tenant": "acme"})
    assert get_ids(retriever.invoke(QUERY)) == ["manual", "memo"]
    assert get_ids(asyncio.run(retriever.ainvoke(QUERY, where={"year": 2024}))) == ["memo"]
    assert retriever.invoke(QUERY, where={"tenant": "other"}) == retriever.invoke(QUERY, filter=["secret"]) == []
    with pytest.raises(InputError, match="where"):
        retriever.invoke(QUERY, filter={"year": 2024})
    with pytest.raises(ValueError, match="search_kwargs"):
        ColBERTRetriever(searcher=searcher, search_kwargs={"filter": {"tenant": "acme"}})


def test_compressor_returns_the_best_and_does_not_modify_its_input(tiny_encoder):
    texts = ["a red apple", "a green leaf", "a green car"]
    documents = [Document(text, id=text, metadata={"page": 1}) for text in texts]
    compressor = ColBERTCompressor(encoder=tiny_encoder, top_n=2)
    results = asyncio.run(compressor.acompress_documents(documents, QUERY))
    assert get_ids(results) == texts[1:] and documents[1].metadata == {"page": 1}
    assert results[0].metadata == {
        "page": 1,
        "relevance_score": rerank_texts(QUERY, texts, encoder=tiny_encoder)[0].score,
    }
    assert compressor.compress_documents([], QUERY) == []


def test_require_extra_names_the_extra_of_a_missing_package():
    with pytest.raises(SetupError, match=r"colbert-pyserini\[langchain\]"), require_extra("langchain"):
        __import__("absent_framework")


def test_retriever_accepts_verbose_and_rejects_unknown_keywords(searcher):
    retriever = ColBERTRetriever(searcher=searcher)
    expected = retriever.invoke(QUERY)
    assert retriever.invoke(QUERY, verbose=True) == asyncio.run(retriever.ainvoke(QUERY, verbose=True)) == expected
    with pytest.raises(TypeError, match="were"):
        retriever.invoke(QUERY, were={"tenant": "acme"})


def test_compressor_round_trips_through_json(tiny_encoder):
    original, documents = ColBERTCompressor(encoder=tiny_encoder), [Document("a red apple"), Document("a green leaf")]
    copy = ColBERTCompressor.model_validate_json(original.model_dump_json())
    assert copy.compress_documents(documents, QUERY) == original.compress_documents(documents, QUERY)
