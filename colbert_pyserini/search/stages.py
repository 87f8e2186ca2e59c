"""The protocols of the four stages of a search. Any object with the right method can be a custom stage.

query encoder  ->  candidates  ->  scorer  ->  fusion
"""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from colbert_pyserini.search.filters import DocFilter
from colbert_pyserini.search.queries import Query


class QueryEncoder(Protocol):
    """The value of the keyword `encoder`."""

    def encode_queries(self, texts: list[str], /) -> Sequence[np.ndarray]:
        """Return one array [tokens, dim] for each text."""


class CandidateStage(Protocol):
    """The value of the keyword `candidates`."""

    def find(self, queries: Sequence[Query], depth: int, doc_filter: DocFilter | None, /) -> Iterable[Any]:
        """Return about `depth` docids or hits for each query, best first. The caller applies `doc_filter` to them."""


class Scorer(Protocol):
    """The value of the keyword `scorer`."""

    def score(self, queries: Sequence[np.ndarray], candidates: Sequence[np.ndarray], /) -> Iterable[np.ndarray]:
        """Return, for each query's vectors, one score for each of its store rows in `candidates`.

        The result may be lazy: it is read only after the next batch has been retrieved and submitted.
        """


class Fuser(Protocol):
    """The value of the keyword `fusion`."""

    def fuse(self, lists: Sequence[tuple[np.ndarray, np.ndarray]], /) -> tuple[np.ndarray, np.ndarray]:
        """Merge lists of rows and scores into one. Each retriever's list comes first, then the scorer's if any."""
