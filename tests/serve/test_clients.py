"""The re-ranking routes, called by the real Haystack and LiteLLM clients on loopback."""

import importlib

import pytest

from colbert_pyserini import rerank_texts

QUERY = "why is the sky blue"
TEXTS = ["a red apple", "the sky is blue", "the old road"]
OFFLINE_ENVIRONMENT = {
    "HAYSTACK_TELEMETRY_ENABLED": "false",
    "LITELLM_MODE": "PRODUCTION",  # Otherwise it loads a .env file.
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "true",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "true",
    "LITELLM_LOCAL_BLOG_POSTS": "true",
    "no_proxy": "127.0.0.1",
}


@pytest.fixture(autouse=True)
def offline_environment(monkeypatch):
    """Both libraries read these on import, so the tests import them after this fixture."""
    for name, value in OFFLINE_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="module", params=["with an index", "without an index"])
def client(request, run_server, index):
    with run_server(index if request.param == "with an index" else None, token="sesame") as client:
        client.headers = {"Authorization": "Bearer sesame"}
        yield client


@pytest.fixture(scope="module")
def expected(tiny_encoder):
    """The best two indices with their scores, and the tokens: 32 for the query, and 3 markers for each text."""
    results = [(int(hit.docid), hit.score) for hit in rerank_texts(QUERY, TEXTS, 2, encoder=tiny_encoder)]
    return results, 32 + sum(len(text.split()) + 3 for text in TEXTS)


def test_haystack_jina_ranker_gets_results_usage_and_error_messages(client, expected):
    from haystack import Document
    from haystack.utils import Secret
    from haystack_integrations.components.rankers.jina import JinaRanker

    ranker = JinaRanker(api_key=Secret.from_token("sesame"), base_url=f"{client.url}/v1/rerank", top_k=2)
    documents = [Document(content=text) for text in TEXTS]
    output = ranker.run(QUERY, documents)
    results = [(TEXTS.index(document.content), document.score) for document in output["documents"]]
    assert (results, output["meta"]["usage"]["total_tokens"]) == expected
    with pytest.raises(RuntimeError, match="the limit is 1,000"):
        ranker.run(QUERY, documents * 334)


@pytest.mark.parametrize(
    ("provider", "path"),
    [("hosted_vllm", ""), ("hosted_vllm", "/v1/rerank"), ("jina_ai", "/v1"), ("cohere", "/v2/rerank")],
)
def test_litellm_providers_get_the_scores_of_the_python_call(client, expected, monkeypatch, provider, path):
    litellm = importlib.import_module("litellm")
    monkeypatch.setattr(litellm, "telemetry", False, raising=False)
    response = litellm.rerank(f"{provider}/any", QUERY, TEXTS, top_n=2, api_base=client.url + path, api_key="sesame")
    assert [(result["index"], result["relevance_score"]) for result in response.results] == expected[0]
    if provider != "cohere":
        assert response.meta["billed_units"]["total_tokens"] == expected[1]


def test_rerank_scores_a_query_of_2048_tokens_without_truncation(client, tiny_encoder):
    query = "water light " * 1024
    results = client.post("/rerank", query=query, documents=TEXTS).json()["results"]
    hits = rerank_texts(query, TEXTS, encoder=tiny_encoder)
    assert [(item["index"], item["relevance_score"]) for item in results] == [(int(h.docid), h.score) for h in hits]
