import json
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from colbert_pyserini import ColBERTHybridSearcher, ColBERTReranker, Hit, build_index
from tests.browser import browser, page  # noqa: F401

QUERY = "why is the sky blue"
TEXTS = {
    "short": "É, the [red]Sky[/red] is <b>blue</b>\x1b[2J",
    "long": "cat dog " * 200 + "the blue sky " + "cat dog " * 200,
    "empty": "",
}


@pytest.fixture(scope="module")
def reranker(tmp_path_factory, tiny_encoder):
    directory = tmp_path_factory.mktemp("explained")
    build_index(TEXTS.items(), directory, encoder=tiny_encoder)
    return ColBERTReranker(directory, encoder=tiny_encoder)


@pytest.mark.parametrize(("kernel", "error"), [("reference", 1e-4), ("auto", 0.01)])
def test_explain_contributions_sum_to_search_score(index, tiny_encoder, kernel, error):
    searcher = ColBERTReranker(index, encoder=tiny_encoder, kernel=kernel)
    for hit in searcher.rerank(QUERY, ["d1", "d2", "d3", "long1", "long2"]):
        explanation = searcher.explain(QUERY, hit.docid)
        contributions = [match.contribution for match in explanation.matches]
        assert sum(contributions) == explanation.score == pytest.approx(hit.score, abs=error)
        assert np.max(explanation.similarities, axis=1).tolist() == contributions
        assert [match.query_token for match in explanation.matches if not match.added] == QUERY.split()


@pytest.mark.parametrize(
    ("searcher_class", "options"),
    [
        (ColBERTReranker, {"bm25_weight": 0.3}),
        (ColBERTHybridSearcher, {"fusion": SimpleNamespace(fuse=lambda lists: lists[0])}),
    ]
    + [
        (ColBERTHybridSearcher, {"fusion": fusion, "depth": 15})
        for fusion in (None, "weighted", "convex", "rrf", "union")
    ],
)
def test_explain_parts_sum_to_fused_score(index, tiny_encoder, searcher_class, options):
    searcher, docids = searcher_class(index, encoder=tiny_encoder, **options), [f"d{number}" for number in range(700)]
    for hit in searcher.search(QUERY, 30, filter=docids)[::6]:
        explanation = searcher.explain(QUERY, hit.docid, 30, filter=docids)
        assert sum(part.contribution for part in explanation.parts) == explanation.score
        assert explanation.score == pytest.approx(hit.score, abs=1e-9 if explanation.is_fused else 0.01)
        assert sum(match.contribution for match in explanation.matches) == explanation.maxsim
        assert all(
            f"{part.contribution:.4f}" in view
            for part in explanation.parts
            for view in (str(explanation), explanation.to_html())
        )


def test_explain_labels_only_a_lucene_first_stage_as_bm25(index, tiny_encoder):
    custom_searcher = SimpleNamespace(search=lambda text, k: [Hit("d1", 2.0), Hit("d2", 1.0)])
    for searcher, label in ((None, "BM25"), (custom_searcher, "first stage")):
        reranker = ColBERTReranker(index, encoder=tiny_encoder, searcher=searcher, bm25_weight=0.3)
        parts = reranker.explain(QUERY, reranker.search(QUERY)[0].docid).parts
        assert [part.name for part in parts] == [label, "MaxSim"]


def test_normalized_similarities_are_invariant_to_a_narrow_cone(reranker):
    wide = reranker.explain(QUERY, "short")
    narrow = msgspec.structs.replace(wide, similarities=(0.95 + 0.05 * np.array(wide.similarities)).tolist())
    assert (
        narrow.normalize_similarities() == pytest.approx(wide.normalize_similarities())
        and wide.normalize_similarities().max() == 1
    )


@pytest.mark.parametrize("docid", ["short", "long"])
def test_marks_cover_matched_characters(reranker, docid):
    marks = reranker.explain("blue sky", docid).marks()
    actual = {TEXTS[docid][mark.start : mark.end].lower(): mark.query_tokens for mark in marks if mark.query_tokens}
    assert actual == {"sky": ["sky"], "blue": ["blue"]}


def test_explain_shows_only_the_best_window(reranker):
    output = str(reranker.explain("blue sky", "long"))
    assert "Passage long, window 3 of 5\n... " in output and "the blue sky" in " ".join(output.split())
    assert output.count("cat") < 130


def test_explain_labels_vectors_of_a_passage_without_text(reranker, tmp_path, tiny_encoder):
    assert reranker.explain(QUERY, "empty").marks() == []
    build_index([("a", "blue sky")], tmp_path, encoder=tiny_encoder, bm25=False)
    explanation = ColBERTReranker(tmp_path, encoder=tiny_encoder).explain("sky", "a")
    assert explanation.matches[2].passage_token.text == "[vector 3]"
    assert "[vector 3]" in explanation.to_html()


def test_explain_command_prints_table_or_json(cli, reranker):
    command = ("explain", "--index", reranker.store.path, "--precision", "fp32", "--query")
    explanation = reranker.explain("red sky", "short")
    assert json.loads(cli(*command, "red sky", "--format", "json")) == json.loads(explanation.to_json())
    table = cli(*command, "red sky", "--docid", "short")
    assert "[red]Sky[/red]" in table and "\x1b" not in table
    rows = [line.split() for line in table.splitlines()]
    assert ["sky", "sky", f"{explanation.matches[3].contribution:.4f}"] in [row[:3] for row in rows]
    assert rows[-1] == ["score", f"{explanation.score:.4f}"]
    with pytest.raises(SystemExit, match="'nowhere'"):
        cli(*command, "sky", "--docid", "nowhere")
    with pytest.raises(SystemExit, match="No passage matches"):
        cli(*command, "the", "--mode", "rerank")
    with pytest.raises(SystemExit, match="inside the index"):
        cli(*command, "sky", "--html", reranker.store.path / "manifest.json")


def test_heat_map_is_self_contained_with_one_cell_per_token_pair(cli, reranker, page, tmp_path):  # noqa: F811
    path, query, requested_urls = tmp_path / "map.html", '"><i>blue</i>', []
    cli("explain", "--index", reranker.store.path, "--precision", "fp32", "--query", query, "--html", path)
    explanation = reranker.explain(query, "short")
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto(path.as_uri())
    assert requested_urls == [path.as_uri()]
    assert (page.text_content("h1"), page.text_content("#passage")) == (query, TEXTS["short"])
    assert page.locator("td").count() == np.size(explanation.similarities)
    framed = page.locator("td.top").evaluate_all("cells => cells.map(cell => cell.cellIndex - 1)")
    assert framed == np.argmax(explanation.similarities, axis=1).tolist()
    colours = page.locator("td").evaluate_all("cells => cells.map(cell => getComputedStyle(cell).backgroundColor)")
    assert len(set(colours)) > 10

    for width in (700, 390):
        page.set_viewport_size({"width": width, "height": 844})
        assert page.locator("td.top").first.is_visible() and page.locator("thead th").last.is_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == width
    page.set_content(explanation._repr_html_())
    assert page.frame_locator("iframe").locator("h1").text_content() == query
