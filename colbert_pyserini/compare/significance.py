"""Paired significance tests over queries, and Holm's correction."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy import special

from colbert_pyserini.errors import InputError

TESTS = ("t", "randomization")
MAX_TRIALS = 10_000_000
# Differences smaller than this are rounding error.
TIE = 1e-12


@dataclass(frozen=True)
class Statistics:
    """The settings of the significance tests."""

    test: str = "t"
    """The test that decides what is marked significant. Both are always reported."""
    alpha: float = 0.05
    """The significance level. Intervals have the confidence `1 - alpha`."""
    trials: int = 10_000
    seed: int = 0

    def __post_init__(self) -> None:
        if self.test not in TESTS:
            raise InputError(f"test must be {' or '.join(TESTS)}, got {self.test!r}.")
        if not 0 < self.alpha < 1:
            raise InputError(f"alpha, the significance level, must be between 0 and 1, got {self.alpha}.")
        if not 1 <= self.trials <= MAX_TRIALS:
            raise InputError(f"trials must be from 1 to {MAX_TRIALS:,}, got {self.trials}.")
        if self.seed < 0:
            raise InputError(f"seed must be 0 or more, got {self.seed}.")


@dataclass(frozen=True)
class Difference:
    """A run's scores minus the baseline's, on one measure. With one query there is no interval."""

    difference: float
    ci_low: float | None
    ci_high: float | None
    p_t: float
    p_t_holm: float
    p_randomization: float
    p_randomization_holm: float
    significant: bool
    wins: int
    ties: int
    losses: int


def compute_differences(
    baseline: np.ndarray, runs: Mapping[str, np.ndarray], settings: Statistics
) -> dict[str, Difference]:
    """Test each run's per-query scores against the baseline's. These tests are the family of Holm's correction."""
    changes = [subtract_baseline(baseline, scores) for scores in runs.values()]
    t_tests = [run_t_test(values, settings.alpha) for values in changes]
    p_t = [p for p, _, _ in t_tests]
    p_randomization = [run_randomization_test(values, settings.trials, settings.seed) for values in changes]
    corrected = {"t": apply_holm_correction(p_t), "randomization": apply_holm_correction(p_randomization)}
    return {
        name: Difference(
            difference=float(values.mean()),
            ci_low=t_tests[i][1],
            ci_high=t_tests[i][2],
            p_t=p_t[i],
            p_t_holm=corrected["t"][i],
            p_randomization=p_randomization[i],
            p_randomization_holm=corrected["randomization"][i],
            significant=corrected[settings.test][i] < settings.alpha,
            wins=int((values > 0).sum()),
            ties=int((values == 0).sum()),
            losses=int((values < 0).sum()),
        )
        for i, (name, values) in enumerate(zip(runs, changes, strict=True))
    }


def find_significant_pairs(runs: Mapping[str, np.ndarray], settings: Statistics) -> set[tuple[str, str]]:
    """Return the (better, worse) pairs of runs that differ significantly, with Holm's correction over all pairs."""
    changes = {(first, second): subtract_baseline(runs[second], runs[first]) for first, second in combinations(runs, 2)}
    p_values = [
        run_t_test(values, settings.alpha)[0]
        if settings.test == "t"
        else run_randomization_test(values, settings.trials, settings.seed)
        for values in changes.values()
    ]
    return {
        (first, second) if values.mean() > 0 else (second, first)
        for ((first, second), values), p in zip(changes.items(), apply_holm_correction(p_values), strict=True)
        if p < settings.alpha
    }


def subtract_baseline(baseline: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return `scores - baseline`, with rounding errors set to 0."""
    return np.where(np.abs(scores - baseline) < TIE, 0.0, scores - baseline)


def run_t_test(changes: np.ndarray, alpha: float) -> tuple[float, float | None, float | None]:
    """Return the two-sided p-value of a paired t-test, and the bounds of the mean's confidence interval."""
    degrees_of_freedom = len(changes) - 1
    if degrees_of_freedom == 0:
        return 1.0, None, None
    mean, standard_error = float(changes.mean()), float(changes.std(ddof=1) / np.sqrt(len(changes)))
    p = 2 * special.stdtr(degrees_of_freedom, -abs(mean) / standard_error) if standard_error else mean == 0
    margin = float(special.stdtrit(degrees_of_freedom, 1 - alpha / 2)) * standard_error
    return float(p), mean - margin, mean + margin


def run_randomization_test(changes: np.ndarray, trials: int, seed: int) -> float:
    """Return the two-sided p-value of a sign-flip test. It is exact if `trials` covers all sign assignments.

    One byte flips eight queries at once, by indexing a table of their 256 signed sums.
    """
    changes = changes[changes != 0]
    exact = len(changes) < trials.bit_length()
    flips = np.arange(2 ** len(changes) if exact else trials)
    signs = 1.0 - 2 * np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    rng = np.random.default_rng(seed)
    totals = np.zeros(len(flips))
    for i, block in enumerate(np.pad(changes, (0, -len(changes) % 8)).reshape(-1, 8)):
        sign_bytes = (flips >> 8 * i) & 255 if exact else np.frombuffer(rng.bytes(trials), dtype=np.uint8)
        totals += (signs @ block).take(sign_bytes)
    extreme_count = int((np.abs(totals) >= abs(changes.sum()) - TIE * len(changes)).sum())
    # A sampled test also counts the observed signs, so that p is never 0.
    return extreme_count / len(flips) if exact else (extreme_count + 1) / (trials + 1)


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Return `p_values` after Holm's step-down correction."""
    order = np.argsort(p_values)
    corrected = np.empty(len(order))
    corrected[order] = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1))
    return np.minimum(corrected, 1).tolist()
