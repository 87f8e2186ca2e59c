import pytest
from hypothesis import given
from hypothesis import strategies as st

from colbert_pyserini.compare.similarity import measure_similarity
from colbert_pyserini.records import Hit
from colbert_pyserini.trec.runs import Run

rankings = st.builds(lambda order, size: order[:size], st.permutations(range(130)), st.integers(1, 130))


def make_run(**queries):
    return Run.from_hits({qid: [Hit(str(docid), 0) for docid in docids] for qid, docids in queries.items()})


def compute_extrapolated_rbo(first, second, p=0.9):
    short, long = sorted((len(first), len(second)))
    common = [len(set(first[:depth]) & set(second[:depth])) for depth in range(long + 1)]
    seen = sum(common[d] / d * p**d for d in range(1, long + 1))
    extrapolated = sum(common[short] * (d - short) / (short * d) * p**d for d in range(short + 1, long + 1))
    return (1 - p) / p * (seen + extrapolated) + (
        (common[long] - common[short]) / long + common[short] / short
    ) * p**long


@given(rankings, rankings)
def test_rank_biased_overlap_matches_formula(first, second):
    assert measure_similarity(make_run(q=first), make_run(q=second))["RBO"] == pytest.approx(
        compute_extrapolated_rbo(first[:100], second[:100])
    )


@pytest.mark.parametrize(("second", "expected"), [("abc", 1), ("xyz", 0)])
def test_similarity_is_one_for_equal_and_zero_for_disjoint_runs(second, expected):
    assert list(measure_similarity(make_run(q="abc"), make_run(q=second)).values()) == pytest.approx([expected] * 3)


def test_overlap_averages_over_common_queries():
    actual = measure_similarity(make_run(a=range(20), b="xy", c="x"), make_run(d="x", b="x", a=range(3, 23)))
    assert (actual["Overlap@10"], actual["Overlap@100"]) == pytest.approx(((0.7 + 0.5) / 2, (0.85 + 0.5) / 2))
