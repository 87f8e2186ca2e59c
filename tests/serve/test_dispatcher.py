import http.client
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing

import pytest

from colbert_pyserini.errors import InputError
from colbert_pyserini.serve import Access, limits, service


def connect(client):
    return closing(http.client.HTTPConnection(client.url.removeprefix("http://"), timeout=30))


def read_error(connection):
    response = connection.getresponse()
    return response.status, json.load(response)["error"]


def test_access_defaults_to_loopback_and_needs_a_token_for_other_addresses():
    with Access(port=0).bind_socket() as listener:
        assert listener.getsockname()[0] == "127.0.0.1"
        listener.listen()
        with pytest.raises(InputError, match="another --port"):
            Access(port=listener.getsockname()[1]).bind_socket()
    for wildcard in ("0.0.0.0", "::", ""):
        with pytest.raises(InputError, match="needs a token"):
            Access(wildcard, 0).bind_socket()
    with pytest.raises(InputError, match="needs a token"):
        Access(proxy_names=("search.example",))
    with pytest.raises(InputError, match="not empty"):
        Access(token="")


def test_token_guards_every_route_that_reveals_the_collection(serve, small_index):
    client = serve(small_index, token="sesame", proxy_names=("search.example",))
    routes = client.get("/openapi.json").json()["paths"]
    assert {"/search", "/rerank", "/explain", "/v2/rerank", "/metrics", "/settings"} < routes.keys()
    for method, path in [(verb, route) for route in routes.keys() - {"/health"} for verb in routes[route]]:
        for invalid in ("", "Bearer", "Bearer sesam", "Bearer sésame", "Basic sesame"):
            assert client.send(method, f"{path}?query=sky", headers={"Authorization": invalid}).status_code == 401
    headers = {"Authorization": "bearer sesame", "Host": "Search.example"}
    assert client.send("GET", "/search?query=sky", headers=headers).json()["hits"][0]["docid"] == "sky"
    assert [client.get(path).status_code for path in ("/", "/health", "/docs")] == [200] * 3
    assert "sesame" not in client.get("/openapi.json").text + repr(Access(token="sesame"))


def test_dispatcher_rejects_foreign_hosts_and_cross_site_requests(client):
    def send_search(**headers):
        return client.send("GET", "/search?query=sky", headers={n.replace("_", "-"): v for n, v in headers.items()})

    assert {send_search(Host=host).status_code for host in ("localhost:1", "LOCALHOST", "127.0.0.1", "[::1]:80")} == {
        200
    }
    assert {
        send_search(Host=host).status_code for host in ("a.example", "localhost.example", "127.0.0.1.example:80")
    } == {403}
    assert send_search(Sec_Fetch_Site="cross-site", Sec_Fetch_Dest="image").status_code == 403
    assert send_search(Sec_Fetch_Site="cross-site", Sec_Fetch_Dest="document").status_code == 200
    assert not [
        name for name in send_search(Origin="https://a.example").headers if name.lower().startswith("access-control")
    ]


def test_dispatcher_rejects_a_large_or_slow_body_before_its_end(client, monkeypatch):
    def start_request(connection, name, value):
        connection.putrequest("POST", "/search")
        connection.putheader(name, value)
        connection.endheaders()

    with connect(client) as connection:
        start_request(connection, "Content-Length", limits.MAX_BODY_BYTES + 1)
        assert read_error(connection) == (413, "The body is over the limit of 4,194,304 bytes.")
    with connect(client) as connection:
        start_request(connection, "Transfer-Encoding", "chunked")
        connection.send(b"%x\r\n" % (2 * limits.MAX_BODY_BYTES) + b" " * (limits.MAX_BODY_BYTES + 1))
        assert read_error(connection)[0] == 413
    monkeypatch.setattr(limits, "MAX_BODY_SECONDS", 0.05)
    with connect(client) as connection:
        start_request(connection, "Content-Length", 10)
        assert read_error(connection)[0] == 408


def test_dispatcher_rejects_a_long_url_in_json(client):
    with connect(client) as connection:
        connection.send(b"GET /search?query=" + b"a" * limits.MAX_URL_BYTES)
        response = http.client.HTTPResponse(connection.sock)
        response.begin()
        assert response.status == 400 and "65,536 bytes" in json.load(response)["error"]


def test_dispatcher_rejects_excess_requests_and_still_serves_health(client, monkeypatch):
    release, search_batch = threading.Event(), service.search_batch
    monkeypatch.setattr(limits, "MAX_PENDING_REQUESTS", 3)
    monkeypatch.setattr(service, "search_batch", lambda *batch: release.wait(30) and search_batch(*batch))
    with ThreadPoolExecutor(5) as pool:
        responses = as_completed([pool.submit(client.get, "/search", query="sky") for _ in range(5)])
        rejected = [next(responses).result() for _ in range(2)]
        assert client.get("/health").json()["status"] == "ok"
        assert 'colbert_errors_total{route="/search",status="503"} 2.0' in client.get("/metrics").text
        release.set()
        assert [response.result().status_code for response in responses] == [200] * 3
    assert [(response.status_code, response.headers["Retry-After"]) for response in rejected] == [(503, "1")] * 2
    assert client.get("/search", query="sky").status_code == 200


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("POST", "/search?filter=d1", '{"query": "sky"}'),
        ("GET", "/search?query=sky", '{"filter": ["d1"]}'),
        ("POST", "/search", '{"query": "sky", "filter": ["d1"], "filter": null}'),
        ("GET", '/search?query=sky&where={"a":1,"a":2}', ""),
    ],
)
def test_dispatcher_rejects_a_filter_that_would_be_dropped(client, method, path, body):
    response = client.send(method, path, data=body, headers={"Content-Type": "application/json"})
    assert response.status_code == 422 and re.search("takes all of its|Duplicate key", response.json()["error"])
