import pytest

from colbert_pyserini.compare import compare_runs, render
from colbert_pyserini.errors import InputError
from colbert_pyserini.records import Hit
from colbert_pyserini.trec.provenance import write_provenance


def test_compare_runs_scores_missing_query_zero_and_reports_it(small_experiment):
    comparison = compare_runs(*small_experiment, measures="RR")
    assert comparison.means["new.trec"] == {"RR": 2.5 / 4, "Judged@10": 2 / 4}
    difference = comparison.differences["new.trec"]["RR"]
    assert (difference.difference, difference.wins, difference.ties, difference.losses) == (
        pytest.approx(1 / 24),
        2,
        0,
        2,
    )
    assert "new.trec is missing 1 of the judged queries, which count as 0: 4" in render(comparison)
    assert "new.trec has no judgments for 1 of its queries" in render(comparison)


def test_find_largest_changes_includes_query_text(small_experiment):
    gains, losses = compare_runs(*small_experiment, measures="RR", topics={"3": "third"}).find_largest_changes(
        "new.trec", 3
    )
    assert [(query.qid, query.query) for query in gains] == [("3", "third"), ("1", None)]
    assert [(query.qid, query.baseline, query.score) for query in losses] == [("2", 1, 0.5), ("4", 0.5, 0)]


def test_compare_runs_applies_relevance_level_to_score_and_label(small_experiment):
    assert compare_runs(*small_experiment, measures="RR", relevance_level=2).means["new.trec"]["RR(rel=2)"] == 1 / 4


def test_compare_runs_accepts_any_run_as_baseline(small_experiment):
    for baseline in ("new.trec", small_experiment[1][1]):
        comparison = compare_runs(*small_experiment, measures="RR", baseline=baseline)
        assert comparison.differences["old.trec"]["RR"].difference == pytest.approx(-1 / 24)
    with pytest.raises(InputError, match="must be one of the runs"):
        compare_runs(*small_experiment, baseline="other")


def test_compare_runs_disambiguates_equal_file_names(small_experiment, write_run_file):
    paths = [write_run_file(name, {"1": "a"}) for name in ("x/run", "y/run", "y/other")]
    assert list(compare_runs(small_experiment[0], [*paths, paths[2]]).runs) == ["x/run", "y/run", "other", "other (2)"]


def test_compare_runs_reads_latency_and_skips_provenance_files(small_experiment, tmp_path):
    write_provenance(small_experiment[1][0], checkpoint=None, index=None, settings={}, timings={"bm25": 12.5})
    comparison = compare_runs(small_experiment[0], sorted(tmp_path.glob("*.trec*")))
    assert [run.record and run.record.latency for run in comparison.runs.values()] == [None, 12.5]


def test_compare_runs_keeps_the_order_of_search_results():
    results = {"q": [Hit("a", 1), Hit("b", 1)], "r": []}
    comparison = compare_runs({"q": {"a": 1}, "r": {"a": 1}}, {"mine": results}, measures="RR")
    assert (comparison.means["mine"]["RR"], comparison.find_missing_queries("mine")) == (0.5, ["r"])
    with pytest.raises(InputError, match="same docid"):
        compare_runs({"q": {"a": 1}}, {"mine": {"q": [Hit("a", 2), Hit("a", 1)]}})


def test_compare_runs_measures_similarity_without_judgments(small_experiment):
    assert compare_runs(None, small_experiment[1]).similarity["new.trec"]["Overlap@10"] == pytest.approx(7 / 9)
    with pytest.raises(InputError, match="needs judgments"):
        compare_runs(None, small_experiment[1], measures="AP")


def test_compare_runs_rejects_disjoint_queries_and_shows_example_ids(small_experiment, write_run_file):
    other = write_run_file("other", {"q1": "a"})
    with pytest.raises(InputError, match=r"other and the judgments have no query in common \(q1 versus 1, 2, 3"):
        compare_runs(small_experiment[0], [other])
    with pytest.raises(InputError, match="no query in common"):
        compare_runs(None, [small_experiment[1][0], other])


def test_render_notes_a_run_with_no_judged_hit(small_experiment, write_run_file):
    assert "Are its docids written as" in render(
        compare_runs(small_experiment[0], [write_run_file("other", {"1": "XY"})])
    )
