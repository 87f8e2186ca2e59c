"""Similarity of two runs, which needs no judgments."""

import numpy as np
import polars as pl

from colbert_pyserini.trec.runs import Run

DEPTH = 100
PERSISTENCE = 0.9
MEASURES = ("Overlap@10", f"Overlap@{DEPTH}", "RBO")


def measure_similarity(first: Run, second: Run) -> dict[str, float] | None:
    """Return the mean of each of `MEASURES` over the queries in both runs, or None if there are none.

    Overlap@k is the number of hits in both top-k lists, divided by the length of the longer list.
    """
    hits = [run.truncate(DEPTH).to_frame() for run in (first, second)]
    queries = hits[0].group_by("qid").len().join(hits[1].group_by("qid").len(), on="qid").sort("qid").with_row_index()
    if queries.is_empty():
        return None
    common = hits[0].join(hits[1], on=["qid", "docid"]).join(queries, on="qid")
    cells = common.select(pl.col("index").cast(pl.Int64) * DEPTH + pl.max_horizontal("rank", "rank_right") - 1)
    shared = np.bincount(cells.to_series().to_numpy(), minlength=len(queries) * DEPTH).reshape(-1, DEPTH).cumsum(axis=1)
    shorter, longer = np.sort(queries.select("len", "len_right").to_numpy().astype(np.int64), axis=1).T
    overlaps = [shared[:, k - 1] / np.minimum(longer, k) for k in (10, DEPTH)]
    values = [*overlaps, _compute_rank_biased_overlap(shared, shorter[:, None], longer[:, None])]
    return {name: float(value.mean()) for name, value in zip(MEASURES, values, strict=True)}


def _compute_rank_biased_overlap(shared: np.ndarray, shorter: np.ndarray, longer: np.ndarray) -> np.ndarray:
    """Return the extrapolated RBO of Webber, Moffat and Zobel. `shared[q, d - 1]` counts the common hits to depth d.

    Beyond its end, the shorter list is assumed to agree at the same rate as before it.
    """
    depths = np.minimum(np.arange(1, DEPTH + 1), longer)
    rate = np.take_along_axis(shared, shorter - 1, axis=1) / shorter
    agreement = (shared + rate * np.maximum(depths - shorter, 0)) / depths
    weights = (1 - PERSISTENCE) * PERSISTENCE ** np.arange(DEPTH)
    return agreement @ weights + agreement[:, -1] * PERSISTENCE**DEPTH
