import json

import pytest

from colbert_pyserini.compare import Layout, compare_across, compare_runs, render
from colbert_pyserini.compare.across import derive_system_names
from colbert_pyserini.errors import InputError


@pytest.fixture
def run_across(cli, tmp_path, write_run_file):
    """RR is 1/2 and 1 on all 12 queries of `big`. On `small`, at level 2, it is 1 and 1 against 1 and 1/2."""
    qids = list(map(str, range(12)))
    (tmp_path / "big.qrels").write_text("".join(f"{qid} 0 a 1\n" for qid in qids))
    (tmp_path / "small.qrels").write_text("1 0 a 2\n2 0 a 2\n2 0 b 1\n")
    write_run_file("big/bm25.trec", dict.fromkeys(qids, "ba"))
    write_run_file("big/my_model.trec", dict.fromkeys(qids, "ab"))
    write_run_file("small/bm25.trec", {"1": "ab", "2": "ab"})
    write_run_file("small/my_model.trec", {"1": "ab", "2": "ba"})
    paths = ["--qrels", tmp_path / "{}.qrels", tmp_path / "{}/bm25.trec", tmp_path / "{}/my_model.trec"]
    return lambda *options, names="big,small:2": cli("compare", *paths, "--across", names, "-m", "RR", *options)


def test_across_table_has_means_and_significance_marks(run_across):
    assert run_across("--format", "markdown").splitlines()[2:6] == [
        "| System | big | small | Mean |",
        "| :--- | ---: | ---: | ---: |",
        "| bm25 | 0.5000 | **1.0000** | 0.7500 |",
        r"| my\_model | **1.0000** † | 0.7500 | **0.8750** |",
    ]
    latex = run_across("--format", "latex")
    assert r"my\_model & $\mathbf{1.0000}$\rlap{$^\dagger$} & $0.7500$ & $\mathbf{0.8750}$ \\" in latex
    assert "The relevance level is 2 for small" in latex
    assert "0.5000↓" in run_across("--baseline", "my_model")


def test_across_csv_and_json_contain_every_collection(run_across):
    assert json.loads(run_across("--format", "json"))["means"] == {"RR": {"bm25": 0.75, "my_model": 0.875}}
    rows = [row.split(",")[:4] for row in run_across("--format", "csv").splitlines()]
    assert rows[0] == ["collection", "run", "measure", "mean"]
    assert ["small", "my_model", "RR(rel=2)", "0.75"] in rows


@pytest.mark.parametrize(
    ("names", "message"), [("big,big", "each name once"), ("big:-1", "relevance level"), ("big,gone", r"gone\.qrels")]
)
def test_across_rejects_invalid_collections(run_across, names, message):
    with pytest.raises(SystemExit, match=message):
        run_across(names=names)


def test_render_rejects_comparisons_with_different_baselines(small_experiment):
    qrels, runs = small_experiment
    with pytest.raises(InputError, match="differ in their baseline"):
        render({"a": compare_runs(qrels, runs, measures="RR"), "b": compare_runs(qrels, runs[::-1], measures="RR")})


def test_derive_system_names_removes_the_placeholder():
    assert list(derive_system_names(["run.{}.bm25.txt", "runs/colbert/{}.trec.gz", "x/fused-{}"])) == [
        *("run.bm25", "colbert", "fused")
    ]


def test_across_groups_measures_by_collection_and_averages_common_ones(run_across):
    options = ("--names", "BM25,Ours", "--decimals", 2, "--format", "latex")
    assert run_across(*options, names="Big=big,R&D=small:2:P@1:rr").splitlines()[3:12] == [
        r"\begin{tabular}{lrrrr}",
        r"\toprule",
        r" & \multicolumn{1}{c}{Big} & \multicolumn{2}{c}{R\&D} & \multicolumn{1}{c}{Mean} \\",
        r"\cmidrule(lr){2-2}\cmidrule(lr){3-4}\cmidrule(lr){5-5}",
        r"System & RR & P@1 & RR & RR \\",
        r"\midrule",
        r"BM25 & $0.50$ & $\mathbf{1.00}$ & $\mathbf{1.00}$ & $0.75$ \\",
        r"Ours & $\mathbf{1.00}$\rlap{$^\dagger$} & $0.50$ & $0.75$ & $\mathbf{0.88}$ \\",
        r"\bottomrule",
    ]


def test_across_pairwise_marks_and_missing_runs(run_across, write_run_file, tmp_path):
    write_run_file("big/weak.trec", dict.fromkeys(map(str, range(12)), "cba"))
    weak = tmp_path / "{}/weak.trec"
    with pytest.raises(SystemExit, match=r"small/weak\.trec"):
        run_across(weak)
    with pytest.raises(SystemExit, match="no file on any collection"):
        run_across(tmp_path / "{}/typo.trec", "--allow-missing")
    printed = run_across(weak, "--allow-missing", "--pairwise", "--transpose", "--format", "markdown")
    assert printed.replace("\N{EN DASH}", "-").splitlines()[2:7] == [
        r"| Collection | (a) bm25 | (b) my\_model | (c) weak |",
        "| :--- | ---: | ---: | ---: |",
        "| big | 0.5000<sup>c</sup> | **1.0000**<sup>ac</sup> | 0.3333 |",
        "| small | **1.0000** | 0.7500 | - |",
        "| Mean | 0.7500 | **0.8750** | - |",
    ]
    assert "small: weak has no run" in printed


def test_across_bolds_equal_printed_scores_and_omits_mean_of_one_collection(small_experiment):
    qrels, runs = small_experiment
    comparisons = compare_across(qrels, runs, "Only", measures="RR")
    assert render(comparisons, "markdown", layout=Layout(decimals=1)).splitlines()[2:6] == [
        *("| System | Only |", "| :--- | ---: |", "| old | **0.6** |", "| new | **0.6** |")
    ]
    with pytest.raises(InputError, match="are for --across"):
        render(comparisons, "csv", layout=Layout(pairwise=True))
