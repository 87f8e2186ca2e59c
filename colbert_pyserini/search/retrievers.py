"""The `Retriever` protocol, which every source of candidates implements, and the sources that are not searches."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, override

from colbert_pyserini.errors import InputError
from colbert_pyserini.records import ensure_list
from colbert_pyserini.search.candidates import Candidates
from colbert_pyserini.search.filters import DocFilter
from colbert_pyserini.search.queries import Query, check_same_length
from colbert_pyserini.search.stages import CandidateStage
from colbert_pyserini.store.snapshot import Store


class Retriever(Protocol):
    """A source of candidates. Implementations subclass it for the defaults."""

    stage_name: str = ""
    """The name under which the pipeline times it. Empty if it times itself."""
    needs_vectors: bool = True
    """Whether queries must be encoded first. If not, its results are reused after feedback."""
    obeys_depth: bool = True
    """Whether it returns at most `depth` candidates, best first."""
    applies_exclusions: bool = False
    """Whether it omits `Query.excluded` itself, as a search over a row mask can."""

    @property
    def label(self) -> str:
        """The name of its scores in an explanation."""
        return "first stage"

    @property
    def can_prefetch(self) -> bool:
        """Whether it may retrieve for the next batch on another thread."""
        return False

    def retrieve(self, queries: Sequence[Query], depth: int, doc_filter: DocFilter | None) -> list[Candidates]:
        """Return each query's best `depth` passages among those that `doc_filter` allows."""


def retrieve_candidates(
    retriever: Retriever, queries: Sequence[Query], depth: int, doc_filter: DocFilter | None
) -> list[Candidates]:
    """Run `retriever` and apply each query's exclusions, which do not count towards `depth`."""
    if retriever.applies_exclusions or not any(query.excluded for query in queries):
        return retriever.retrieve(queries, depth, doc_filter)
    return [
        candidates.exclude_docids(query.excluded).select(slice(depth if retriever.obeys_depth else None))
        for query in queries
        for candidates in retriever.retrieve([query], depth + len(query.excluded), doc_filter)
    ]


@dataclass
class _ListRetriever(Retriever):
    """Looks up lists of docids or hits, which were made with no regard for the filter."""

    store: Store
    with_scores: bool = True
    include_absent: bool = False
    """As in `DocFilter.apply`."""

    obeys_depth = False

    def _resolve_lists(self, lists: Iterable[Iterable[Any]], doc_filter: DocFilter | None) -> list[Candidates]:
        results = [Candidates.from_items(self.store, items, with_scores=self.with_scores) for items in lists]
        if doc_filter is None:
            return results
        return [doc_filter.apply(candidates, include_absent=self.include_absent) for candidates in results]


@dataclass(kw_only=True)
class CustomRetriever(_ListRetriever):
    """Retrieves with a user's stage."""

    stage: CandidateStage

    stage_name = "candidates"

    @override
    def retrieve(self, queries: Sequence[Query], depth: int, doc_filter: DocFilter | None) -> list[Candidates]:
        lists = ensure_list(self.stage.find(queries, depth, doc_filter), "lists of candidates")
        check_same_length(lists, "lists from the candidate stage", queries, "queries")
        return self._resolve_lists(lists, doc_filter)


@dataclass(kw_only=True)
class SuppliedRetriever(_ListRetriever):
    """Returns the lists that the caller of `rerank` supplied, one for each query in turn."""

    lists: Iterator[Iterable[Any]]
    remaining_count: int
    """The number of queries to come, which must be the number of lists that are left."""

    stage_name = "lookup"
    needs_vectors = False

    def __post_init__(self) -> None:
        self._read_lists(0)  # If there are no queries, `retrieve` is never called.

    @override
    def retrieve(self, queries: Sequence[Query], depth: int, doc_filter: DocFilter | None) -> list[Candidates]:
        return self._resolve_lists(self._read_lists(len(queries)), doc_filter)

    def _read_lists(self, count: int) -> list[Iterable[Any]]:
        self.remaining_count -= count
        lists = list(itertools.islice(self.lists, count if self.remaining_count else count + 1))
        if len(lists) != count:
            raise InputError("candidate_lists and queries differ in length. Expected one for each.")
        return lists
