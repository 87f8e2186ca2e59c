"""Pseudo-relevance feedback: a query is extended with vectors of its best passages, and is searched for again.

That is ColBERT-PRF's idea (arXiv 2106.11251). The vectors are chosen as in PLAID-PRF (arXiv 2607.18626), which needs
no clustering: a vector's centroid stands for its term.
"""

from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from colbert_pyserini.config import FeedbackSettings
from colbert_pyserini.search.candidates import Candidates
from colbert_pyserini.search.queries import Query
from colbert_pyserini.search.terms import TermStatistics
from colbert_pyserini.search.windows import Windows
from colbert_pyserini.store.snapshot import Store

_statistics_cache = WeakKeyDictionary[Store, TermStatistics]()


class Feedback:
    """Expands queries from the passages of `store`."""

    def __init__(self, store: Store, settings: FeedbackSettings) -> None:
        self._store, self._settings, self.depth = store, settings, settings.depth
        self._windows = Windows(store)

    @property
    def _statistics(self) -> TermStatistics:
        """Computed on first use, once for all the searchers of an open index."""
        if self._store not in _statistics_cache:
            _statistics_cache[self._store] = TermStatistics(self._store.segments)
        return _statistics_cache[self._store]

    def expand_query(self, query: Query, results: Candidates) -> Query:
        """Return `query` with vectors of the best of its `results` appended."""
        rows, query_vectors, settings = results.select_top(self.depth).rows, query.require_vectors(), self._settings
        if not len(rows):
            return query
        passages, terms = zip(*(self._read_best_window(query_vectors, row) for row in rows), strict=True)
        vectors, relevance = (
            _normalize(np.concatenate(passages)),
            self._statistics.compute_tf_idf(np.concatenate(terms)),
        )
        relevance = (relevance - relevance.min()) / (np.ptp(relevance) or 1)
        selected = _select_by_mmr(vectors, relevance, _normalize(query_vectors), settings.vectors, settings.diversity)
        source_rows = np.repeat(rows, list(map(len, passages)))[selected]
        expanded = np.concatenate([query_vectors, np.float32(settings.beta) * vectors[selected]])
        return replace(query, vectors=expanded, feedback=self._store.docids(source_rows))

    def _read_best_window(self, query: np.ndarray, row: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the vectors and the terms of the window that determines the score of `row`."""
        segment_index, windows = self._windows.locate(row)
        window = windows[self._windows.find_best(query, segment_index, windows)]
        vectors = self._store.segments[segment_index].decode_window(window)[:, : query.shape[1]]
        return vectors, self._statistics.get_window_terms(segment_index, window)


def _select_by_mmr(
    vectors: np.ndarray, relevance: np.ndarray, query: np.ndarray, count: int, diversity: float
) -> list[int]:
    """Return the indexes of `count` unit `vectors`, by maximal marginal relevance.

    Each step trades a vector's relevance against its highest cosine with the query and the earlier choices.
    """
    # Not `@`: BLAS would wake threads that spin, which slows the second search.
    redundancy = np.vecdot(vectors[:, None], query).max(axis=1).clip(0, None)
    weighted_relevance, selected = (1 - diversity) * relevance, []
    for _ in range(min(count, len(vectors))):
        selected.append(best := int(np.argmax(weighted_relevance - diversity * redundancy)))
        weighted_relevance[best] = -np.inf
        redundancy = np.maximum(redundancy, np.vecdot(vectors, vectors[best]))
    return selected


def _normalize(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-9, None)
