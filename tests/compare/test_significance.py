import numpy as np
import pytest
from scipy import stats

from colbert_pyserini.compare.significance import (
    Statistics,
    apply_holm_correction,
    compute_differences,
    find_significant_pairs,
    run_randomization_test,
)
from colbert_pyserini.errors import InputError


def test_t_test_and_interval_match_scipy():
    baseline, run = np.random.default_rng(0).random((2, 30))
    actual, expected = (
        compute_differences(baseline, {"a": run}, Statistics(alpha=0.1))["a"],
        stats.ttest_rel(run, baseline),
    )
    assert (actual.p_t, actual.ci_low, actual.ci_high) == pytest.approx(
        (expected.pvalue, *expected.confidence_interval(0.9))
    )


@pytest.mark.parametrize("count", [2, 8, 11])
def test_randomization_test_is_exact_on_few_queries(count):
    changes = np.random.default_rng(count).choice([-0.1, 0.1, 0.2, 0.3], count)
    expected = stats.permutation_test([changes], np.mean, permutation_type="samples", n_resamples=np.inf).pvalue
    assert run_randomization_test(np.pad(changes, 20), 10_000, seed=0) == pytest.approx(expected)


def test_randomization_test_is_seeded_and_approximates_sign_test():
    changes = np.repeat([1.0, -1.0], [113, 88])
    first, again, other = (run_randomization_test(changes, 100_000, seed) for seed in (0, 0, 1))
    assert first == again != other
    assert first == pytest.approx(stats.binomtest(113, 201).pvalue, abs=0.004)
    assert run_randomization_test(np.ones(100), 999, seed=0) == 0.001


def test_holm_correction_is_monotonic():
    assert apply_holm_correction([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert apply_holm_correction([0.9, 0.8]) == [1, 1]


def test_significance_uses_selected_test_after_correction():
    baseline, run = np.zeros(6), np.array([0.5, 0.6, 0.4, 0.5, 0.6, 0.4])
    assert compute_differences(baseline, {"a": run}, Statistics("randomization"))["a"].significant  # p = 2 / 64
    assert not compute_differences(baseline, {"a": run, "b": run}, Statistics("randomization"))["a"].significant
    assert compute_differences(baseline, {"a": run, "b": run}, Statistics("t"))["a"].significant


def test_differences_have_no_nan_for_equal_runs_or_one_query():
    same = compute_differences(np.array([0.3, 0.5]), {"a": np.array([0.1 + 0.2, 0.5])}, Statistics())["a"]
    assert (same.p_t, same.p_randomization, same.ci_low, same.ci_high, same.ties) == (1, 1, 0, 0, 2)
    single = compute_differences(np.zeros(1), {"a": np.ones(1)}, Statistics())["a"]
    assert (single.p_t, single.p_randomization, single.ci_low, single.wins) == (1, 1, None, 1)


@pytest.mark.parametrize("settings", [{"test": "z"}, {"alpha": 5}, {"trials": 0}, {"trials": 10**12}, {"seed": -1}])
def test_statistics_rejects_invalid_settings(settings):
    with pytest.raises(InputError):
        Statistics(**settings)


def test_find_significant_pairs_corrects_over_all_pairs():
    noise = np.random.default_rng(0).normal(size=20)
    base, better = np.zeros(20), 0.52 + (noise - noise.mean()) / noise.std(ddof=1)  # Alone, p is 0.03.
    assert find_significant_pairs({"base": base, "better": better}, Statistics()) == {("better", "base")}
    assert find_significant_pairs({"base": base, "better": better, "same": base}, Statistics()) == set()
