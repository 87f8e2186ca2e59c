import pytest

from colbert_pyserini.compare import compare_runs, report, write_report
from colbert_pyserini.errors import InputError
from colbert_pyserini.records import Hit
from colbert_pyserini.trec.provenance import write_provenance
from tests.browser import browser, page  # noqa: F401


@pytest.fixture
def show_report(page, tmp_path):  # noqa: F811
    """Open a comparison's page, which must load no other resource and log nothing."""
    path, events = tmp_path / "page.html", []
    page.on("request", lambda request: events.append(request.url.partition("#")[0]))
    page.on("console", lambda message: events.append(message.text))

    def open_page(comparison, **options):
        write_report(comparison, path, **options)
        page.goto(path.as_uri())
        return page

    yield open_page
    assert set(events) == {path.as_uri()}


def read_rankings(tab):
    return ["".join(column.locator(".docid").all_text_contents()) for column in tab.locator("#rankings ol").all()]


def test_report_shows_table_plots_and_selected_query(small_experiment, show_report):
    write_provenance(small_experiment[1][1], checkpoint="my-model", index=None, settings={}, timings={"all": 30})
    tab = show_report(
        compare_runs(*small_experiment, measures="RR,P@1", topics={"3": "third"}),
        collection={docid: f"text of {docid}" for docid in "abcd"},
    )
    assert tab.locator("table").first.locator("tr").last.inner_text().split() == [
        *("new.trec", "0.6250", "0.5000", "0.5000", "30.0")
    ]
    assert tab.locator("#recall polyline").count() == 2
    assert tab.locator("#latency circle").all_text_contents() == ["new.trec: 0.6250 in 30.0 ms"]
    assert tab.inner_text("#rankings h2") == "Query 3: third"
    assert read_rankings(tab) == ["bca", "ad"]
    relevant = tab.locator("#rankings li.relevant").last.inner_text()
    assert " ".join(relevant.split()) == "1 a grade 1 baseline: rank 3 text of a"

    plot = tab.locator("#differences svg")
    plot.click(position={"x": plot.bounding_box()["width"] - 30, "y": 100})
    assert tab.inner_text("#rankings h2") == "Query 4"
    assert "has no hits for the query" in tab.inner_text("#rankings")
    tab.locator("#losses button").last.click()
    assert read_rankings(tab) == ["ab", "ba"]
    tab.select_option("#query", label="1")
    assert read_rankings(tab) == ["ba", "ab"]
    tab.select_option("#measure", label="P@1")
    assert tab.inner_text("#differences > .quiet") == "Wins: 2. Ties: 1. Losses: 1."


def test_report_compares_third_run_on_narrow_screen(small_experiment, show_report, write_run_file):
    tab = show_report(
        compare_runs(small_experiment[0], [*small_experiment[1], write_run_file("third", {"3": "cb"})], measures="RR")
    )
    tab.set_viewport_size({"width": 375, "height": 700})
    tab.select_option("#run", label="third")
    assert read_rankings(tab) == ["bca", "cb"]
    assert tab.locator(".elsewhere").all_text_contents()[:3] == ["run: rank 2", "run: rank 1", "run: not in top 100"]
    assert tab.evaluate("document.documentElement.scrollWidth") == 375


def test_report_does_not_clip_text_on_a_phone(small_experiment, show_report):
    qrels, [old, new] = small_experiment
    query = "which of the harbour's cranes lift the steel boxes from the ships that come in at night " * 2
    runs = {"bm25": old, "colbertv2.msmarco-v1-passage.rerank.depth-1000.two-bit-residuals.trec": new}
    tab = show_report(compare_runs(qrels, runs, topics=dict.fromkeys("1234", query)))
    tab.set_viewport_size({"width": 390, "height": 844})
    is_clipped = "(e) => e.scrollWidth > e.clientWidth + 1 || e.getBoundingClientRect().right > 390"
    assert tab.locator(".changes span").count() == 4
    for part in (".scroll", "td", ".changes span", "#rankings h2"):
        assert tab.locator(part).evaluate_all(f"(nodes) => nodes.filter({is_clipped}).length") == 0
    row = tab.locator("tbody tr").nth(1)
    assert row.bounding_box()["height"] < 200
    headings = row.locator("td.number").evaluate_all(
        "(cells) => cells.map((e) => getComputedStyle(e, ':before').content)"
    )
    assert headings == ['"nDCG@10"', '"AP"', '"RR@10"', '"R@1000"', '"Judged@10"']


def test_report_selection_survives_reload_and_back(small_experiment, show_report, write_run_file):
    tab = show_report(
        compare_runs(
            small_experiment[0], [*small_experiment[1], write_run_file("a&b #3", {"3": "cb"})], measures="RR,P@1"
        )
    )

    def read_view():
        return [tab.inner_text(part) for part in ("#rankings", "#differences")]

    views = [read_view()]
    for menu, label in (("#query", "1"), ("#measure", "P@1"), ("#run", "a&b #3")):
        tab.select_option(menu, label=label)
        views.append(read_view())
    tab.locator("#losses button").first.click()
    views.append(read_view())
    assert len(set(map(tuple, views))) == 5
    tab.reload()
    assert read_view() == views[-1]
    for earlier in views[-2::-1]:
        tab.go_back()
        assert read_view() == earlier


def test_report_flags_collection_with_other_ids(small_experiment, show_report, tmp_path):
    comparison = compare_runs(*small_experiment, measures="RR")
    with pytest.raises(InputError, match=r"ids do not match the runs': it has .*x.*, and they have .*a"):
        write_report(comparison, tmp_path / "page.html", collection={"x": "text"})
    assert not (tmp_path / "page.html").exists()
    tab = show_report(comparison, collection={"a": "text of a"})
    assert "ids do not match 3 of the 4 hits" in tab.inner_text("#notes")
    assert tab.locator("#rankings li p").all_text_contents()[1:3] == ["The collection has no such id.", "text of a"]
    assert tab.inner_text("#rankings > .quiet") == ""


def test_report_escapes_ids_queries_and_passages(show_report):
    markup = "</script><!--<img/src=x/onerror=alert(1)>{{7*7}}&amp;é"
    runs = {"__proto__": {markup: [Hit("constructor", 1)]}, markup: {markup: [Hit(markup, 1)]}}
    tab = show_report(
        compare_runs({markup: {markup: 1}}, runs, topics={markup: markup}),
        collection=[(markup, markup), ("constructor", markup)],
    )
    assert tab.inner_text("#rankings h2") == f"Query {markup}: {markup}"
    assert tab.locator("#rankings li p").all_text_contents() == [markup, markup]
    assert tab.locator("tbody td").all_text_contents().count(markup) > 1
    assert tab.locator("img").count() == 0


def test_report_supports_one_run_equal_runs_and_no_judgments(small_experiment, show_report):
    qrels, [old, new] = small_experiment
    assert read_rankings(show_report(compare_runs(qrels, [old]))) == ["ba"]
    assert "Ties: 4" in show_report(compare_runs(qrels, [old, old])).inner_text("#differences")
    tab = show_report(compare_runs(None, [old, new]))
    assert read_rankings(tab) == ["ba", "ab"]
    assert tab.locator("svg:visible").count() == 0


def test_report_embeds_passages_only_for_top_changed_queries(small_experiment, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "QUERIES_WITH_PASSAGES", 1)
    collection = [("d", "long " * 500), ("z", "not retrieved")]
    write_report(compare_runs(*small_experiment, measures="RR"), tmp_path / "page.html", collection=collection)
    text = (tmp_path / "page.html").read_text("utf-8")
    assert (text.count("long "), "not retrieved" in text) == (report.PASSAGE_CHARACTERS // 5, False)
