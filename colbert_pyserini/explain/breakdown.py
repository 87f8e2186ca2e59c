"""A score decomposed into the terms of its sum."""

import msgspec
import numpy as np


class Token(msgspec.Struct, frozen=True):
    """A passage token and its character span."""

    text: str
    start: int
    end: int
    """Character offsets in the passage. Both are 0 for a marker."""


class Match(msgspec.Struct, frozen=True):
    """A query token, its most similar passage token, and their similarity."""

    query_token: str
    passage_token: Token
    contribution: float
    added: bool
    """Whether the encoder added this query token: a marker, or `[MASK]` padding."""


class Mark(msgspec.Struct, frozen=True):
    """A character span of a passage, and the tokens of the query's text that match it."""

    start: int
    end: int
    query_tokens: list[str]


class Part(msgspec.Struct, frozen=True):
    """The contribution of one candidate list to a fused score."""

    name: str
    score: float | None
    """The passage's score in that list; None if it is not in it."""
    contribution: float


class Breakdown(msgspec.Struct, frozen=True):
    """The data of an explanation."""

    query: str
    docid: str
    text: str
    score: float
    """The score that the searcher returns: the sum of the parts' contributions."""
    parts: list[Part]
    """MaxSim alone, or each list that was fused."""
    maxsim: float
    """The sum of the matches' contributions."""
    matches: list[Match]
    """One for each query token, `[MASK]` padding included."""
    window: int
    """The index of the passage's best-scoring window."""
    windows: int
    passage_tokens: list[Token]
    similarities: list[list[float]]
    """[query token][passage token], for that window."""

    @property
    def is_fused(self) -> bool:
        return [part.name for part in self.parts] != ["MaxSim"]

    def normalize_similarities(self) -> np.ndarray:
        """Return the similarities rescaled from 0, for the mean or less, to 1, as some checkpoints' are all near 1."""
        above = np.array(self.similarities) - np.mean(self.similarities)
        return (above / (above.max() or 1)).clip(0, None)

    def marks(self) -> list[Mark]:
        """Return the matched spans in text order, merged where they overlap. Added query tokens are not listed."""
        marks: list[Mark] = []
        for match in sorted(self.matches, key=lambda match: match.passage_token.start):
            mark = Mark(match.passage_token.start, match.passage_token.end, [] if match.added else [match.query_token])
            if marks and mark.start < marks[-1].end:
                last = marks.pop()
                mark = Mark(last.start, max(last.end, mark.end), last.query_tokens + mark.query_tokens)
            if mark.start < mark.end:
                marks.append(mark)
        return marks
