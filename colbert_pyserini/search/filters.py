"""The passages that a search may return."""

import copy
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from colbert_pyserini import lucene
from colbert_pyserini.errors import InputError
from colbert_pyserini.records import as_docids
from colbert_pyserini.search.candidates import Candidates
from colbert_pyserini.store import ids
from colbert_pyserini.store.snapshot import Store

type Where = Mapping[str, Any]


class MetadataMatches(NamedTuple):
    """The passages that a `where` matches, in three forms of which two are computed on demand."""

    lucene_filter: lucene.DocumentBitSet
    get_row_mask: Callable[[], np.ndarray]
    select_docids: Callable[[Iterable[str]], Iterable[str]]


def parse_filter_docids(docids: Any) -> list[str]:
    """Return the distinct docids in the value of the keyword `filter`."""
    if isinstance(docids, Mapping):
        raise InputError("filter must be a list of ids, not a mapping. Pass conditions on metadata as `where`.")
    return as_docids(docids)


class DocFilter:
    """Allowed docids, conditions on metadata, or both, looked up once. Docids that are not in the index are ignored."""

    def __init__(
        self,
        store: Store,
        docids: Iterable[Any] | None,
        where: Where | None = None,
        matches: MetadataMatches | None = None,
    ) -> None:
        self.store, self.matches = store, matches
        self.docids = None if docids is None and where is not None else dict.fromkeys(parse_filter_docids(docids))
        self.where = copy.deepcopy(where)
        self.lucene_filters: dict[tuple[str, bool], lucene.DocumentBitSet] = {}
        """A cache for `DocIdMap.get_lucene_filter`, by Lucene commit and `include_absent`."""

    def combine_conditions(self, where: Where | None) -> tuple[list[str] | None, Where | None]:
        """Return the docids and the conditions of a filter that is this one and also `where`."""
        conditions = [condition for condition in (self.where, where) if condition is not None]
        docids = None if self.docids is None else list(self.docids)
        return docids, {"$and": conditions} if len(conditions) > 1 else next(iter(conditions), None)

    def apply(self, candidates: Candidates, *, include_absent: bool) -> Candidates:
        """Return the candidates that are allowed.

        With `include_absent`, passages that are not in the store are tested like all others. Without it they pass
        unless `docids` omits them, so that they are reported as missing and never dropped silently.
        """
        if include_absent:
            allowed = self.select_docids(docids := candidates.get_docids())
            return candidates.select(np.array([docid in allowed for docid in docids], bool))
        if not candidates.has_absent:
            return candidates.select(~self.excluded[candidates.rows])
        mask = np.array([self.docids is None or docid in self.docids for docid in candidates.get_docids()])
        is_stored = candidates.rows >= 0
        mask[is_stored] = ~self.excluded[candidates.rows[is_stored]]
        return candidates.select(mask)

    def select_docids(self, docids: Collection[str]) -> set[str]:
        """Return those of `docids` that are allowed, whether or not they are in the store."""
        docids = docids if self.docids is None else [docid for docid in docids if docid in self.docids]
        return set(self.matches.select_docids(docids) if self.matches else docids)

    def is_allowed(self, docid: str) -> bool:
        """Return whether `docid` is allowed, whether or not it is in the store."""
        return bool(self.select_docids([docid]))

    @cached_property
    def rows(self) -> np.ndarray:
        """The allowed rows, in ascending order."""
        if self.docids is None:
            return np.flatnonzero(~self.excluded)
        rows = self.store.find_rows(list(self.docids))
        rows = np.sort(rows[rows != ids.ABSENT])
        return rows[self.matches.get_row_mask()[rows]] if self.matches else rows

    @cached_property
    def excluded(self) -> np.ndarray:
        """A mask of the rows that are not allowed."""
        if self.matches and self.docids is None:
            return ~self.matches.get_row_mask()
        mask = np.ones(len(self.store.deleted), bool)
        mask[self.rows] = False
        return mask
