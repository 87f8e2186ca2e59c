"""Measures of a ranking's quality, and of speed at equal quality."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

type Ranking = dict[str, float]
"""Scores by docid, best first."""
type Run = dict[str, Ranking]
"""Rankings by query id."""


def rank_by_score(docids: Sequence[str], scores: Sequence[float] | np.ndarray, k: int = 1000) -> Ranking:
    """Return the `k` docids that have the highest scores."""
    return {docids[index]: float(scores[index]) for index in np.argsort(np.negative(scores), kind="stable")[:k]}


def compute_score_error(run: Run, reference: Run) -> float:
    """Return the standard deviation of score minus reference score, after subtracting each query's mean error."""
    errors = [np.array([score - reference[qid][docid] for docid, score in run[qid].items()]) for qid in run if run[qid]]
    return float(np.concatenate([error - error.mean() for error in errors]).std())


def compute_overlap(run: Run, reference: Run, k: int = 10, depth: int | None = None) -> float:
    """Return the mean fraction of the reference's top `k` that is in the run's top `depth` (by default `k`)."""
    pairs = [(list(reference[qid])[:k], list(run[qid])[: depth or k]) for qid in run if reference[qid]]
    return float(np.mean([len({*expected} & {*actual}) / len(expected) for expected, actual in pairs]))


def compute_ndcg(run: Run, qrels: Mapping[str, Mapping[str, int]]) -> float:
    """Return trec_eval's nDCG@10, averaged over the run's queries."""
    import ir_measures

    measure = ir_measures.nDCG @ 10
    return ir_measures.calc_aggregate([measure], {qid: qrels[qid] for qid in run}, run)[measure]


def find_pareto_frontier(points: Iterable[tuple[float, float]]) -> list[tuple[float, float]]:
    """Return the (time, quality) points whose quality no faster point reaches, fastest first."""
    frontier: list[tuple[float, float]] = []
    for time, quality in sorted(points):
        if not frontier or quality > frontier[-1][1]:
            frontier.append((time, quality))
    return frontier


def interpolate_time(quality: float, points: Iterable[tuple[float, float]]) -> float:
    """Return the time at which the Pareto frontier of `points` reaches `quality`, clamped to its end points."""
    times, qualities = zip(*find_pareto_frontier(points), strict=True)
    return float(np.interp(quality, qualities, times))
