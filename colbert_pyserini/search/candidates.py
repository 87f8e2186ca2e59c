"""`Candidates`, the value that passes between the stages of a search, and its ranking into hits."""

import math
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

import msgspec
import numpy as np

from colbert_pyserini.records import Hit, as_docids, ensure_list
from colbert_pyserini.store import ids
from colbert_pyserini.store.snapshot import SegmentSet
from colbert_pyserini.utils.jit import kernel


class Candidates(msgspec.Struct, frozen=True, eq=False):
    """One query's distinct passages, as rows of `store`. Docids are read only on demand, since strings are slow.

    A passage that is absent from the store has the negative row `~i`, where `absent_docids[i]` is its docid.
    """

    store: SegmentSet
    rows: np.ndarray
    scores: np.ndarray
    """NaN where a candidate has no score."""
    absent_docids: Sequence[str] = ()

    @classmethod
    def from_items(cls, store: SegmentSet, items: Iterable[Any], *, with_scores: bool = True) -> "Candidates":
        """Look up docids or hits, in their order. Of items with the same docid, the first counts."""
        items = ensure_list(items, "ids")
        docids = as_docids(items)
        if with_scores:
            first_items = {str(getattr(item, "docid", item)): item for item in reversed(items)}
            scores = np.array([_get_score(first_items[docid]) for docid in docids], float)
        else:
            scores = np.full(len(docids), np.nan)
        return cls.from_lookup(store, store.find_rows(docids), scores, docids)

    @classmethod
    def from_lookup(cls, store: SegmentSet, rows: np.ndarray, scores: np.ndarray, docids: Any) -> "Candidates":
        """Take over `rows`. Where `rows[i]` is `ids.ABSENT`, `docids[i]` must be the docid."""
        if not len(absent := np.flatnonzero(rows == ids.ABSENT)):
            return cls(store, rows, scores)
        rows[absent] = ~np.arange(len(absent))
        return cls(store, rows, scores, [docids[index] for index in absent.tolist()])

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def has_absent(self) -> bool:
        return bool(self.absent_docids) and bool((self.rows < 0).any())

    def get_docids(self) -> list[str]:
        """Return each candidate's docid."""
        if not self.absent_docids:
            return self.store.docids(self.rows)
        is_absent, docids = self.rows < 0, np.empty(len(self), object)
        docids[is_absent] = [self.absent_docids[index] for index in (~self.rows[is_absent]).tolist()]
        docids[~is_absent] = self.store.docids(self.rows[~is_absent])
        return docids.tolist()

    def select(self, selector: np.ndarray | slice) -> "Candidates":
        """Return the candidates that a mask, an array of indexes or a slice selects."""
        return Candidates(self.store, self.rows[selector], self.scores[selector], self.absent_docids)

    def exclude_docids(self, docids: Sequence[str]) -> "Candidates":
        """Return the candidates whose docids are not in `docids`."""
        rows, excluded = self.store.find_rows(docids), set(docids)
        absent_rows = [~index for index, docid in enumerate(self.absent_docids) if docid in excluded]
        return self.select(~np.isin(self.rows, [*rows[rows != ids.ABSENT].tolist(), *absent_rows]))

    def resolve_rows(self, store: SegmentSet) -> "Candidates":
        """Return the same passages as rows of `store`, or raise `MissingPassageError`."""
        if store is self.store and not self.has_absent:
            return self
        return Candidates(store, store.get_rows(self.get_docids()), self.scores)

    def select_top(self, k: int) -> "Candidates":
        """Return the best `k`, in the order of `rank_hits`."""
        return self.select(self._rank(k)[0])

    def rank_hits(self, k: int) -> list[Hit]:
        """Return the best `k` as hits: by descending score, then by ascending docid, whatever the store's layout."""
        return list(map(Hit, *self._rank(k)[1:]))

    def to_hits(self) -> list[Hit]:
        """Return all as hits, in their present order."""
        return list(map(Hit, self.get_docids(), self.scores.tolist()))

    def _rank(self, k: int) -> tuple[np.ndarray, list[str], list[float]]:
        """Return the indexes, docids and scores of the best `k`. No candidate may be absent."""
        scores = self.scores
        if 0 < k < len(scores):
            order = _find_top(scores, k)
            order = order[(-scores[order]).argsort()]
        else:
            order = (-scores).argsort()[:k]
        docids, sorted_scores = self.store.docids(self.rows[order]), scores[order]
        values = sorted_scores.tolist()
        if len(set(values)) < len(values):
            equals_next = np.flatnonzero(sorted_scores[1:] == sorted_scores[:-1])
            tied_ranks = np.union1d(equals_next, equals_next + 1).tolist()
            tied = sorted((-values[rank], docids[rank], order.item(rank)) for rank in tied_ranks)
            for rank, (_, docid, index) in zip(tied_ranks, tied, strict=True):
                docids[rank], order[rank] = docid, index
        return order[:k], docids[:k], values[:k]


def _get_score(item: Any) -> float:
    return float(score) if isinstance(score := getattr(item, "score", None), Real) else math.nan


@kernel
def _find_top(scores: np.ndarray, k: int) -> np.ndarray:
    """Return the indexes of the scores that are at least the k-th highest, which a min-heap finds."""
    heap = np.full(k, -np.inf, scores.dtype)
    for score in scores:
        if score > heap[0]:
            parent, child = 0, 1
            while child < k:
                child += child + 1 < k and heap[child + 1] < heap[child]
                if heap[child] >= score:
                    break
                heap[parent], parent, child = heap[child], child, 2 * child + 1
            heap[parent] = score
    return np.nonzero(scores >= heap[0])[0]
