import csv
import io
import json
import re

import pytest
from markdown_it import MarkdownIt

from colbert_pyserini.compare import compare_runs, render
from colbert_pyserini.records import Hit

NAME = r"[a]_b|\input{x} 5% & $#~^ <b>*"
QUERY = '=SUM(A1,"x")\n\x1b[2J`code`'


@pytest.fixture(scope="module")
def special_comparison():
    """Ten queries on which a run with special characters in its name is always better."""
    qids = [f"@{i}" for i in range(10)]
    worse = {qid: [Hit(docid, 0) for docid in "xyz"[: 1 + i % 3] + "a"] for i, qid in enumerate(qids)}
    runs = {"-1+1": worse, NAME: {qid: [Hit("a", 0)] for qid in qids}}
    return compare_runs({qid: {"a": 1} for qid in qids}, runs, measures="P@1", topics=dict.fromkeys(qids, QUERY))


def test_render_table_aligns_columns_and_removes_control_characters(special_comparison, small_experiment):
    assert render(compare_runs(*small_experiment, measures="RR")).splitlines()[:5] == [
        "Means over 4 judged queries, relevance level 1",
        "Run           RR  Judged@10",
        "--------  ------  ---------",
        "old.trec  0.5833     0.5833",
        "new.trec  0.6250     0.5000",
    ]
    assert f"{NAME}  1.0000*" in render(special_comparison)
    assert "\x1b" not in render(special_comparison)


def test_render_markdown_escapes_names(special_comparison):
    tokens = MarkdownIt().enable("table").parse(render(special_comparison, "markdown"))
    parts = [part for token in tokens for part in token.children or ()]
    assert {part.type for part in parts} == {"text", "strong_open", "strong_close"}
    assert {NAME, '=SUM(A1,"x") [2J`code`', " †"} <= {part.content for part in parts}


def test_render_latex_escapes_names(special_comparison):
    latex = render(special_comparison, "latex")
    name = r"{[}a]\_b\textbar{}\textbackslash{}input\{x\} 5\% \& \$\#\textasciitilde{}\textasciicircum{} "
    assert name + r"\textless{}b\textgreater{}{*} & $\mathbf{1.0000}$\rlap{$^\dagger$} & $1.0000$ \\" in latex
    assert not re.search(r"\\input|(?<!\\)[%#_]", latex)


def test_render_csv_escapes_formulas(special_comparison):
    rows = list(csv.DictReader(io.StringIO(render(special_comparison, "csv"))))
    assert [(row["run"], row["mean"], row["wins"]) for row in rows if row["measure"] == "P@1"] == [
        ("'-1+1", "0.0", ""),
        (NAME, "1.0", "10"),
    ]
    last = list(csv.reader(io.StringIO(render(special_comparison, "csv", per_query=True))))[-1]
    assert last == [NAME, "'@9", '\'=SUM(A1,"x") [2J`code`', "1.0", "1.0"]


def test_render_json_preserves_values(special_comparison):
    document = json.loads(render(special_comparison, "json", per_query=True, changed_queries=1))
    assert document["means"][NAME] == {"P@1": 1, "Judged@10": 1}
    assert document["differences"][NAME]["P@1"]["p_randomization"] == 2 / 1024
    assert document["largest_changes"][NAME] == {
        "gains": [{"qid": "@0", "query": QUERY, "baseline": 0, "score": 1}],
        "losses": [],
    }
    assert document["per_query"]["-1+1"]["Judged@10"]["@2"] == 0.25


@pytest.mark.parametrize("format", ["table", "json", "csv", "markdown", "latex"])
def test_render_supports_one_run_and_no_judgments(small_experiment, format):
    assert "0.5833" in render(compare_runs(small_experiment[0], small_experiment[1][:1], measures="RR"), format)
    assert "0.777" in render(compare_runs(None, small_experiment[1]), format)
