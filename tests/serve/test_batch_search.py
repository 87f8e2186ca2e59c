import numpy as np
import pytest

from colbert_pyserini.errors import InputError, MissingPassageError
from colbert_pyserini.serve import SearchSettings
from colbert_pyserini.serve.batch_search import SearchJob, search_batch
from colbert_pyserini.serve.generation import Generation
from colbert_pyserini.serve.schemas import RerankRequest, SearchRequest


@pytest.fixture
def generation(index, tiny_encoder):
    generation = Generation.from_directory(index, SearchSettings(), tiny_encoder)
    yield generation
    generation.close()


def search_requests(generation, requests):
    prepare_filter = generation.reranker.prepare_filter
    return search_batch(
        [SearchJob(generation, request, request.filter and prepare_filter(request.filter)) for request in requests]
    )


def test_search_batch_passes_a_uniform_batch_to_the_library_as_text_in_one_call(generation, monkeypatch):
    searcher, queries, calls = generation.searchers["auto"], ["red apple", "blue sky"], []
    expected, stream = [searcher.search(query) for query in queries], searcher.stream
    monkeypatch.setattr(searcher, "stream", lambda *args, **kwargs: calls.append(args) or stream(*args, **kwargs))
    requests = [SearchRequest(query=queries[0]), SearchRequest(query=queries[1], mode="auto")]
    assert search_requests(generation, requests) == expected
    assert calls == [(queries, 10)]


def test_search_batch_encodes_once_and_isolates_a_bad_request(generation, tiny_encoder, monkeypatch):
    requests = [
        SearchRequest(query="red apple", marks=True),
        SearchRequest(query="red apple", k=3),
        SearchRequest(query="blue sky", mode="dense", filter=["d1", "d2"]),
        RerankRequest(query="cold water", docids=["nowhere"]),
        RerankRequest(query="hot fire", docids=["d1", "d2"]),
        SearchRequest(query="old moon", mode="bm25", excerpts=True),
        SearchRequest(query="green tree", mode="bm25"),
    ]
    encoded_batches, encode = [], tiny_encoder.encode_queries
    monkeypatch.setattr(tiny_encoder, "encode_queries", lambda texts: encoded_batches.append(texts) or encode(texts))
    outcomes = search_requests(generation, requests)
    assert encoded_batches == [["red apple", "blue sky", "cold water", "hot fire"]]
    assert type(outcomes[3]) is MissingPassageError
    for position in (0, 1, 2, 4, 5, 6):
        assert [outcomes[position]] == search_requests(generation, [requests[position]])


@pytest.mark.parametrize("k", [10, 3], ids=["uniform", "mixed"])
def test_search_batch_isolates_a_query_that_the_encoder_fails_on(generation, tiny_encoder, monkeypatch, k):
    def encode_with_nan(texts):
        return [vectors * (np.nan if text == "bad" else 1) for text, vectors in zip(texts, encode(texts), strict=True)]

    encode = tiny_encoder.encode_queries
    monkeypatch.setattr(tiny_encoder, "encode_queries", encode_with_nan)
    error, hits = search_requests(generation, [SearchRequest(query="bad"), SearchRequest(query="sky", k=k)])
    assert type(error) is InputError and len(hits) == k
