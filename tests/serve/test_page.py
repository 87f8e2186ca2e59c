import pytest
from playwright.sync_api import expect

from colbert_pyserini import build_index
from tests.browser import browser, page  # noqa: F401


@pytest.fixture
def visit(page):  # noqa: F811
    """Open a server's page, which must send no request to another host."""
    requested_urls, servers = [], []
    page.on("request", lambda request: requested_urls.append(request.url))

    def open_page(client, path="/"):
        servers.append(client.url)
        page.goto(client.url + path)
        return page

    yield open_page
    assert [url for url in requested_urls if not url.startswith((*servers, "data:"))] == []


def search(tab, query):
    tab.fill("#query", query)
    tab.press("#query", "Enter")
    tab.wait_for_selector("#results[aria-busy=false]", state="attached")


def test_page_shows_bm25_and_colbert_for_the_query_in_the_url(client, visit):
    tab = visit(client, "/?query=blue+sky&mode=dense")
    tab.wait_for_selector("#colbert li")
    assert tab.locator("#bm25 .docid").all_text_contents() == client.search_docids("blue sky", mode="bm25")
    assert tab.locator("#colbert .docid").all_text_contents() == client.search_docids("blue sky", mode="dense")
    assert tab.locator("#bm25").bounding_box()["y"] == tab.locator("#colbert").bounding_box()["y"]
    assert set(tab.locator("#bm25 mark").all_text_contents()) == {"blue", "sky"}
    tab.set_viewport_size({"width": 375, "height": 700})
    assert tab.evaluate("document.documentElement.scrollWidth") == 375


def test_page_asks_for_the_token_marks_the_right_characters_and_escapes_text(serve, small_index, visit):
    tab = visit(serve(small_index, token="sesame"), "/?mode=rerank")
    tab.wait_for_selector("#results[aria-busy=false]", state="attached")
    search(tab, "cat fish")
    assert tab.inner_text("#error") == "This service needs its token."
    tab.fill("#token", "sesame")
    search(tab, "cat fish")
    assert tab.locator("li p").all_text_contents() == ["🐈🐈 the cats <b>eat</b> fish"] * 2
    assert tab.locator("#bm25 mark").all_text_contents() == ["cats", "fish"]
    assert tab.locator("#colbert mark:not(.added)").all_text_contents() == ["cat", "fish"]

    search(tab, "<u>apple</u>")
    assert tab.locator(".docid").all_text_contents() == ["<i>7</i>"] * 2
    tab.click("text=Why?")
    heat_map = tab.frame_locator("iframe")
    assert heat_map.locator("h1").inner_text() == "<u>apple</u>"
    assert heat_map.locator("#passage").inner_text() == "<img src=x> a red apple"
    assert tab.locator("img, i, u").count() == heat_map.locator("img, i, u").count() == 0


@pytest.mark.parametrize("path", ["/docs", "/docs/"])
def test_api_page_runs_a_search_offline(client, visit, path):
    tab = visit(client, path)
    tab.click(".opblock-get [data-path='/search']")
    tab.click("text=Try it out")
    tab.fill("input[placeholder=query]", "blue sky")
    tab.click("button.execute")
    assert client.search_docids("blue sky")[0] in tab.inner_text(".live-responses-table .highlight-code")


def read_state(tab):
    tab.wait_for_selector("#results[aria-busy=false]", state="attached")
    return tab.input_value("#query"), tab.input_value("#mode"), tab.locator("#colbert .docid").all_text_contents()


def test_page_restores_results_on_back_and_forward(client, visit):
    tab = visit(client)
    search(tab, "blue sky")
    search(tab, "red apple")
    tab.click("text=Why?")
    tab.frame_locator("iframe").locator("h1").wait_for()
    tab.click("text=Close")
    tab.select_option("#mode", "hybrid")
    views = [
        (query, mode, client.search_docids(query, mode=mode))
        for query, mode in (("red apple", "hybrid"), ("red apple", "auto"), ("blue sky", "auto"))
    ]
    for view in views:
        assert read_state(tab) == view
        tab.go_back()
    assert read_state(tab)[0] == "" and tab.is_hidden("#results")
    tab.go_forward()
    assert read_state(tab) == views[-1]


def test_why_explains_the_displayed_hybrid_score(client, visit):
    tab = visit(client, "/?query=blue+sky&mode=hybrid")
    hit = tab.locator("#colbert li").nth(1)
    hit.get_by_text("Why?").click()
    score = float(tab.frame_locator("iframe").locator("header b").first.inner_text())
    explanation = client.get(
        "/explain", query="blue sky", docid=hit.locator(".docid").inner_text(), mode="hybrid"
    ).json()
    parts = [part["contribution"] for part in explanation["parts"]]
    assert score == pytest.approx(float(hit.locator(".score").inner_text()), abs=0.0051)
    assert len(parts) == 2 and sum(parts) == pytest.approx(score, abs=1e-4)
    assert all(f"{part:.4f}" in tab.frame_locator("iframe").locator("body").inner_text() for part in parts)


def test_escape_closes_why_from_inside_the_heat_map_and_focus_returns(client, visit):
    tab = visit(client, "/?query=blue+sky")
    button = tab.locator("#colbert li button").nth(2)
    button.focus()
    tab.keyboard.press("Enter")
    tab.frame_locator("iframe").locator("h1").wait_for()
    tab.wait_for_function("() => document.querySelector('iframe').contentDocument.readyState === 'complete'")
    tab.keyboard.press("Tab")
    assert tab.evaluate("document.activeElement.tagName") == "IFRAME"
    tab.keyboard.press("Escape")
    tab.wait_for_selector("dialog", state="hidden")
    expect(button).to_be_focused()


def test_page_shows_a_message_for_a_limit_or_a_stopped_service(run_server, small_index, visit):
    with run_server(small_index) as client:
        tab = visit(client)
        search(tab, "sky." * 20_000)
        assert tab.inner_text("#error") == "The query has 80,000 characters, and the limit is 4,096."
        assert tab.is_hidden("#results")
        search(tab, "sky")
        assert tab.is_hidden("#error")
    search(tab, "cat")
    assert tab.inner_text("#error") == "The service does not respond. Check that it is running, and search again."


def test_page_filters_by_metadata_and_shows_the_best_window(serve, metadata_index, visit):
    tab = visit(serve(metadata_index))
    tab.fill("#where", '{"year": {"$lt": 2024}}')
    search(tab, "green leaf")
    for _ in ("typed", "reloaded"):
        assert read_state(tab)[2] == ["manual"]
        excerpt = tab.inner_text("#colbert .excerpt")
        assert excerpt.startswith("… ") and "green leaf" in excerpt and len(excerpt) < 1000
        assert tab.locator("#results mark:not(.added)").all_text_contents() == ["green", "leaf"] * 2
        assert 'tags: ["<b>vpn</b>","hr"] · tenant: acme' in tab.inner_text("#colbert li")
        tab.reload()
    tab.fill("#where", "year < 2024")
    search(tab, "green leaf")
    assert "must be a JSON object" in tab.inner_text("#error") and tab.is_hidden("#results")


def test_why_shows_a_heat_map_that_scrolls_sideways_on_a_phone(client, visit):
    tab = visit(client, "/?query=blue+sky")
    tab.set_viewport_size({"width": 390, "height": 844})
    tab.locator("#colbert li button").first.click()
    heat_map = tab.frame_locator("iframe")
    expect(heat_map.locator("td.top").first).to_be_visible()
    expect(heat_map.locator("thead th[scope=col]").first).to_be_visible()
    assert heat_map.locator(".scroll").evaluate("node => node.scrollWidth > node.clientWidth")


def test_why_shows_progress_and_errors_in_view_from_far_down_the_page(run_server, index, visit):
    with run_server(index) as client:
        tab, delayed_requests = visit(client, "/?query=blue+sky"), []
        tab.set_viewport_size({"width": 1200, "height": 400})
        button, status = tab.locator("#colbert li button").nth(9), tab.locator("#why-status")
        tab.route("**/explain", lambda route: delayed_requests.append(route), times=1)
        button.click()
        assert tab.evaluate("scrollY") > 400
        expect(status).to_have_text("Loading the heat map…")
        expect(status).to_be_in_viewport()
        while not delayed_requests:
            tab.wait_for_timeout(10)
        delayed_requests[0].continue_()
        expect(tab.frame_locator("iframe").locator("h1")).to_have_text("blue sky")
        expect(status).to_be_hidden()
        tab.click("text=Close")
    button.click()
    expect(status).to_contain_text("The service does not respond.")
    expect(status).to_be_in_viewport()
    expect(tab.locator("iframe")).to_be_hidden()


def test_bm25_excerpts_of_long_files_contain_the_terms_and_keep_line_breaks(serve, visit, tmp_path, tiny_encoder):
    (tmp_path / "files").mkdir()
    for index in range(4):
        # MaxSim prefers the lines with the query's stop words. Only one line has its term, in another inflection.
        lines = ["- it is not in the with or"] * 150
        lines.insert(index * 45, "# Zebras")
        (tmp_path / "files" / f"{index}.md").write_text("\n".join(lines))
    build_index(tmp_path / "files", tmp_path / "index", encoder=tiny_encoder)
    tab = visit(serve(tmp_path / "index"), "/?query=it+is+not+in+the+zebra")
    expect(tab.locator("#bm25 .excerpt mark")).to_have_text(["Zebras"] * 4)
    for column in ("#bm25", "#colbert"):
        assert "with or\n- it is" in tab.locator(f"{column} .excerpt").first.inner_text()


def test_page_shows_the_first_colbert_hit_on_the_first_screen_of_a_phone(client, visit):
    tab = visit(client)
    tab.set_viewport_size({"width": 390, "height": 664})
    search(tab, "blue sky")
    expect(tab.locator("#colbert .excerpt").first).to_be_in_viewport()
    assert tab.locator("#bm25 li").count() == 10


def test_page_shows_the_empty_state_for_a_blank_query(client, visit):
    tab = visit(client, "/?query=+++")
    assert read_state(tab)[2] == [] and tab.is_hidden("#results")
    search(tab, "blue sky")
    assert tab.is_visible("#results")
    search(tab, "   ")
    assert tab.is_hidden("#results") and tab.is_hidden("#error")


def test_page_shows_unequal_rrf_scores_differently(serve, index, visit):
    client = serve(index, modes={"hybrid": {"fusion": "rrf"}})
    tab = visit(client, "/?query=blue+sky&mode=hybrid")
    scores = [hit["score"] for hit in client.get("/search", query="blue sky", mode="hybrid").json()["hits"]]
    tab.wait_for_selector("#colbert li")
    labels = tab.locator("#colbert .score").all_text_contents()
    assert len(set(labels)) == len(set(scores)) > 5
    assert list(map(float, labels)) == pytest.approx(scores, abs=5e-4)
