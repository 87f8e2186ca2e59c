"""Measuring a dense searcher's recall and time against exhaustive search."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from colbert_pyserini.errors import InputError
from colbert_pyserini.search.filters import DocFilter, Where
from colbert_pyserini.search.presets import ColBERTSearcher
from colbert_pyserini.search.queries import AnyQuery, Query, validate_count, validate_queries
from colbert_pyserini.search.searcher import FilterLike, Searcher
from colbert_pyserini.utils.progress import track_progress

_UNCOMPRESSED_NOTE = "The index is not compressed, so a dense search of it scores every passage too."


@dataclass(frozen=True)
class RecallReport:
    """The result of `measure_recall`. Each array has a value for each query, and times exclude the encoder."""

    k: int
    recalls: np.ndarray
    seconds: np.ndarray
    exhaustive_seconds: np.ndarray
    compressed: bool

    @property
    def recall(self) -> float:
        """The mean over the queries."""
        return float(self.recalls.mean())

    def __str__(self) -> str:
        count = len(self.recalls)
        error = f" (standard error {self.recalls.std(ddof=1) / count**0.5:.4f})" if count > 1 else ""
        lines = [
            f"Recall of the exhaustive top {self.k:,}, over {count:,} queries: {self.recall:.4f}{error}.",
            f"All were found for {np.mean(self.recalls == 1):.0%} of the queries, "
            f"and the worst has {self.recalls.min():.2f}.",
            "",
            f"{'ms a query, without the encoder':32}{'Mean':>10}{'Median':>10}{'95%':>10}",
        ]
        for name, seconds in (("This search", self.seconds), ("Exhaustive search", self.exhaustive_seconds)):
            statistics = seconds.mean(), *np.percentile(seconds, [50, 95])
            lines.append(f"{name:32}" + "".join(f"{1000 * value:10,.2f}" for value in statistics))
        ratio = self.exhaustive_seconds.sum() / self.seconds.sum()
        lines += ["", f"Exhaustive search takes {ratio:.1f} times as long." if self.compressed else _UNCOMPRESSED_NOTE]
        return "\n".join(lines)


def measure_recall(
    searcher: Searcher,
    queries: Iterable[AnyQuery],
    k: int = 10,
    *,
    filter: FilterLike = None,
    where: Where | None = None,
) -> RecallReport:
    """Compare a searcher's best `k` with those of scoring every passage of its index, one query at a time.

    Args:
        searcher: Any of this package's searchers over a built index.
        queries: The queries, each as for `search`.
        k: The number of top hits that the recall is of.
        filter: As for `search`. It applies to both searches.
        where: As for `search`. It applies to both searches.

    Returns:
        Each query's recall and times. `str` formats a summary.

    Raises:
        InputError: An argument is invalid, or no query has any hit.
    """
    if not isinstance(searcher, Searcher):
        raise InputError(f"searcher must be one of this package's searchers; got {searcher!r:.60}.")
    k, valid_queries = validate_count("k", k, 1), validate_queries(queries, searcher.store.manifest.encoding.dim)
    doc_filter = None if filter is None and where is None else searcher.prepare_filter(filter, where)
    scorer, feedback = searcher.config.stages.get("scorer"), searcher.config.feedback.to_keywords()
    exhaustive = ColBERTSearcher(searcher.index, exhaustive=True, scorer=scorer, **feedback)
    encoded = searcher.pipeline.create_batch(valid_queries).encode()
    expected, exhaustive_seconds = _time_searches("Scoring every passage", exhaustive, encoded, k, doc_filter)
    if not any(expected):
        raise InputError("There is nothing to measure. Pass some queries, and a filter that allows some passages.")
    actual, seconds = _time_searches("Searching", searcher, encoded, k, doc_filter)
    recalls = [len(docids & best) / len(best) if best else 1 for docids, best in zip(actual, expected, strict=True)]
    compressed = any(segment.compressed for segment in searcher.store.segments)
    return RecallReport(k, np.array(recalls, float), seconds, exhaustive_seconds, compressed)


def _time_searches(
    label: str, searcher: Searcher, queries: Sequence[Query], k: int, doc_filter: DocFilter | None
) -> tuple[list[set[str]], np.ndarray]:
    """Return each query's docids and seconds, after one search to warm up."""
    results, seconds = [], []
    for query in track_progress([*queries[:1], *queries], label, len(queries) + 1, "queries"):
        start = time.perf_counter()
        hits = searcher.search(query, k, filter=doc_filter)
        seconds.append(time.perf_counter() - start)
        results.append({hit.docid for hit in hits})
    return results[1:], np.array(seconds[1:])
