import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from colbert_pyserini import ColBERTIndex, build_index
from colbert_pyserini.errors import InputError, InvalidIndexError
from colbert_pyserini.search.presets import SEARCHERS
from colbert_pyserini.serve import Access, SearchSettings, Server, limits, service

QUERY = "why is the sky blue"


@pytest.fixture(scope="module")
def searchers(index, tiny_encoder):
    shared_index = ColBERTIndex(index, encoder=tiny_encoder, device="cpu")
    return {mode: searcher(shared_index) for mode, searcher in SEARCHERS.items()}


def to_json(hits):
    return {"hits": [{"docid": hit.docid, "score": hit.score} for hit in hits]}


@pytest.mark.parametrize("mode", SEARCHERS)
def test_search_returns_the_hits_of_the_library_with_or_without_a_filter(client, searchers, mode):
    allowed = [f"d{number}" for number in range(0, 300, 7)]
    unfiltered, filtered = searchers[mode].search(QUERY, 7), searchers[mode].search(QUERY, 7, filter=allowed)
    assert len(unfiltered) == len(filtered) == 7 and unfiltered != filtered
    assert client.get("/search", query=QUERY, k=7, mode=mode.upper()).json() == to_json(unfiltered)
    assert client.get("/search", query=QUERY, k=7, mode=mode, filter=allowed).json() == to_json(filtered)
    assert client.post("/search", query=QUERY, k=7, mode=mode, filter=allowed).json() == to_json(filtered)
    assert client.post("/search", query=QUERY, mode=mode, filter=[]).json() == {"hits": []}
    assert client.get("/search", query=QUERY, mode=mode, filter="").json() == {"hits": []}


def test_search_defaults_to_ten_hits_even_for_a_typo_and_returns_text_on_request(client, searchers, passages):
    assert client.get("/search", query=QUERY).json() == to_json(searchers["auto"].search(QUERY))
    assert (len(client.search_docids("watr")), client.search_docids("watr", mode="rerank")) == (10, [])
    hits = client.get("/search", query=QUERY, text="true").json()["hits"]
    assert [hit["text"] for hit in hits] == [dict(passages)[hit["docid"]] for hit in hits]


def test_search_returns_the_same_hits_for_concurrent_and_sequential_requests(client):
    parameter_sets = [
        {"query": f"{word} water and light", "mode": mode, "k": k}
        for word in ("cat", "red apple", "the old moon")
        for mode in SEARCHERS
        for k in (3, 20)
    ] + [{"query": "sky", "where": "{}"}]
    expected = [client.get("/search", **parameters).json() for parameters in parameter_sets]
    with ThreadPoolExecutor(len(parameter_sets)) as pool:
        assert (
            list(pool.map(lambda parameters: client.get("/search", **parameters).json(), parameter_sets * 2))
            == expected * 2
        )
    assert ["error" in response for response in expected] == [False] * (len(expected) - 1) + [True]


def test_rerank_accepts_docids_or_texts(client, searchers, tiny_encoder):
    docids, texts = ["d5", "long3", "d9", "d5"], ["a red apple", "the sky is blue"]
    expected = searchers["rerank"].rerank(QUERY, docids)
    assert client.post("/rerank", query=QUERY, docids=docids).json() == to_json(expected)
    assert client.post("/rerank", query=QUERY, docids=docids, k=2).json() == to_json(expected[:2])
    assert client.post("/rerank", query=QUERY, texts=texts).json() == to_json(tiny_encoder.rerank(QUERY, texts))
    (best,) = client.post("/rerank", query=QUERY, texts=texts, k=1, text=True).json()["hits"]
    assert (best["docid"], best["text"]) == ("1", texts[1])
    assert client.post("/rerank", query=QUERY, docids=[]).json() == {"hits": []}


def test_explain_returns_the_explanation_of_the_library_as_json_or_html(client, searchers):
    expected = searchers["rerank"].explain(QUERY, "d5")
    assert client.get("/explain", query=QUERY, docid="d5").text == expected.to_json()
    assert client.get("/explain", query=QUERY, docid="d5", format="html").text == expected.to_html()


def test_responses_match_the_openapi_schemas(client):
    description = client.get("/openapi.json").json()
    for path, parameters in {
        "/search": {"query": QUERY, "marks": True, "excerpts": True},
        "/settings": {},
        "/explain": {"query": QUERY, "docid": "d1"},
        "/health": {},
    }.items():
        schema = description["paths"][path]["get"]["responses"]["200"]["content"]["application/json"]["schema"]
        validator = jsonschema.Draft202012Validator(schema | {"components": description["components"]})
        validator.validate(client.get(path, **parameters).json())
        assert not validator.is_valid({})


@pytest.mark.parametrize(
    ("method", "path", "options", "status", "cause"),
    [
        ("GET", "/search", {}, 422, "query: Field required"),
        ("GET", "/search?query=a&k=-1", {}, 422, "k: "),
        ("GET", "/search?query=a&k=1001", {}, 422, "The limit of k is 1,000."),
        ("GET", "/search?query=a&k=51&marks=1", {}, 422, "limit of k is 50"),
        ("GET", "/search?query=a&mode=fast", {}, 422, "'hybrid'"),
        ("GET", "/search?query=a&filters=d1", {}, 422, "filters: "),
        ("GET", "/search?query=" + "a" * (limits.MAX_QUERY_CHARACTERS + 1), {}, 422, "limit is 4,096."),
        ("GET", "/search?query=a&where=", {}, 422, "JSON object"),
        ("GET", "/search?query=a&where=null", {}, 422, "JSON object"),
        ("GET", "/search?query=a&where=" + "[" * 20_000, {}, 422, "JSON object"),
        ("GET", '/search?query=a&where={"a":1}&where={"b":1}', {}, 422, "given 2 times"),
        ("POST", "/search", {"json": {"query": "a", "where": {"tenant": "a"}}}, 422, "No passage has the field"),
        ("POST", "/search", {"json": {"query": "a", "where": {}}}, 422, "one or more"),
        ("POST", "/rerank", {"json": {"query": "a", "texts": ["a"], "where": {"a": 1}}}, 422, "not texts"),
        ("POST", "/v1/rerank", {"json": {"query": "a", "documents": [{"title": "a"}]}}, 422, "rank_fields"),
        ("POST", "/v1/rerank", {"json": {"query": "a", "documents": [{"text": ["a"]}]}}, 422, "not text"),
        ("POST", "/v2/rerank", {"json": {"query": "a", "documents": ["a" * 10**5] * 11}}, 422, "1,000,000"),
        ("GET", "/explain?query=a&docid=nowhere", {}, 404, "'nowhere'"),
        ("GET", "/nowhere", {}, 404, "Not Found"),
        ("GET", "/rerank", {}, 405, "Method"),
        ("POST", "/rerank", {"json": {"query": "a", "docids": ["d1", 7]}}, 404, "'7'"),
        ("POST", "/rerank", {"json": {"query": "a"}}, 422, "either docids or texts"),
        ("POST", "/rerank", {"json": {"query": "a", "docids": ["d1"] * 10_001}}, 422, "10,000"),
        ("POST", "/rerank", {"json": {"query": "a", "texts": ["a" * 200_001]}}, 422, "200,000"),
        ("POST", "/rerank", {"json": {"query": "a", "texts": ["\ud800"]}}, 422, "Unicode"),
        ("POST", "/search", {"json": {"query": "\ud800"}}, 422, "Unicode"),
        ("POST", "/v2/rerank", {"json": {"query": "a", "documents": ["a"], "model": "\ud800"}}, 422, "Unicode"),
        ("POST", "/v1/rerank", {"json": {"query": "a", "documents": [{"text": "a", "\ud800": 1}]}}, 422, "Unicode"),
        ("POST", "/rerank", {"json": {"query": "a", "documents": ["a"], "filter": []}}, 422, "filter cannot be"),
        ("POST", "/v2/rerank", {"json": {"query": "a" * 20_001, "documents": ["a"]}}, 422, "limit is 20,000"),
        ("POST", "/search", {"json": ["a"]}, 422, "JSON object"),
        ("POST", "/search", {"data": "[" * 10**6, "headers": {"Content-Type": "application/json"}}, 422, "JSON"),
        ("POST", "/search", {"data": b'"\xff"', "headers": {"Content-Type": "application/json"}}, 422, "valid JSON"),
        ("POST", "/rerank", {"json": {"query": "a", "docids": ["\ud800"]}}, 422, "Unicode"),
        ("POST", "/search", {"json": {"query": "a", "filter": "d1"}}, 422, "list"),
        ("POST", "/search", {"data": {"query": "a"}}, 422, "Content-Type"),
        ("POST", "/search", {"data": "{", "headers": {"Content-Type": "application/json"}}, 422, "not valid JSON"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_request_gets_json_that_names_the_cause(client, method, path, options, status, cause):
    response = client.send(method, path, **options)
    assert response.status_code == status
    assert cause in response.json()["error"] == response.json()["detail"]


@pytest.mark.parametrize("error_type", [InvalidIndexError, RuntimeError])
def test_server_error_is_logged_and_hidden_from_the_client(client, monkeypatch, log, error_type):
    def raise_error(*_):
        raise error_type("/private/index is corrupt")

    with monkeypatch.context() as patch:
        patch.setattr(service, "search_batch", raise_error)
        response = client.get("/search", query=QUERY)
    assert (response.status_code, response.json()["error"]) == (500, "The service failed. Its log has the cause.")
    assert "/private" not in response.text
    assert "/private/index" in log.text
    assert len(client.search_docids(QUERY)) == 10


def test_index_without_bm25_is_served_in_the_dense_modes(serve, tmp_path, tiny_encoder):
    build_index([("a", "red apple"), ("b", "blue sky")], tmp_path, encoder=tiny_encoder, bm25=False)
    client = serve(tmp_path)
    assert client.get("/health").json()["modes"] == ["auto", "dense"]
    assert client.search_docids("blue sky", marks=True) == ["b", "a"]
    response = client.get("/search", query="sky", mode="hybrid")
    assert response.status_code == 422 and str(tmp_path) not in response.text


def test_rerank_only_setting_changes_the_default_mode_and_is_reported(index, tiny_encoder):
    settings = SearchSettings.of(encoder=tiny_encoder, device="cpu", bm25_weight=0.5, k1=1.2)
    with Server(index, Access(port=0), settings).in_background() as url, requests.Session() as session:
        session.trust_env = False
        health, reported, results = (
            session.get(url + path).json() for path in ("/health", "/settings", "/search?query=sky")
        )
    searcher = SEARCHERS["rerank"](index, encoder=tiny_encoder, device="cpu", bm25_weight=0.5, k1=1.2)
    assert (health["modes"][0], results) == ("rerank", to_json(searcher.search("sky")))
    assert reported["modes"]["rerank"] == json.loads(json.dumps(searcher.settings()))


def test_search_settings_reject_an_unknown_mode():
    with pytest.raises(InputError, match="'hybird'"):
        SearchSettings(modes={"hybird": {"depth": 5}})


def test_metrics_count_requests_errors_and_stages_and_contain_no_client_data(serve, small_index):
    client = serve(small_index)
    for path, k in (("/search", 1), ("/search", 2), ("/search", 0), ("/confidential", 1)):
        client.get(path, query="confidential sky", k=k, text=True)
    text = client.get("/metrics").text
    families = text_string_to_metric_families(text)
    values = {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}
    assert values["colbert_requests_total", "/search", "200"] == 2
    assert values["colbert_errors_total", "/search", "422"] == values["colbert_errors_total", "other", "404"] == 1
    assert (values["colbert_queue_length", "searches"], values["colbert_passages",]) == (0, 3)
    assert all(values["colbert_stage_seconds_total", stage] > 0 for stage in ("encode", "bm25", "maxsim", "details"))
    assert "confidential" not in text


def test_server_serves_an_open_searcher_in_its_mode_and_leaves_it_open(searchers):
    searcher = searchers["rerank"]
    with Server(searcher, Access(port=0)).in_background() as url, requests.Session() as session:
        session.trust_env = False
        assert session.get(f"{url}/health").json()["modes"] == ["rerank"]
        assert session.get(f"{url}/search?query=sky&mode=dense").status_code == 422
        assert session.post(f"{url}/v2/rerank", json={"query": "sky", "documents": ["sky"]}).ok
        response = session.get(f"{url}/search?query=sky").json()
    assert response == to_json(searcher.search("sky"))


def test_openapi_description_lists_parameters_and_its_references_resolve(client):
    response = client.get("/openapi.json")
    description = response.json()
    assert set(re.findall(r'"\$ref":"#/components/schemas/(.*?)"', response.text)) <= set(
        description["components"]["schemas"]
    )
    parameters = {item["name"]: item["required"] for item in description["paths"]["/search"]["get"]["parameters"]}
    assert (parameters["query"], parameters["k"], parameters["filter"]) == (True, False, False)
