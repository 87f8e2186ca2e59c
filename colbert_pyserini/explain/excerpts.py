"""The window of a long passage that produced its score."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from colbert_pyserini.encoder.tokenizer import TokenSpan

_PUNCTUATION = re.compile(r"[^\w\s]{0,20}")


class Excerpt(msgspec.Struct, frozen=True):
    """A hit with the text of its best window and its metadata."""

    docid: str
    score: float
    text: str
    """The passage's text from `start` up to `end`, counted in characters."""
    start: int
    end: int
    metadata: dict[str, Any]


def find_window_span(text: str, tokens: Sequence[TokenSpan]) -> tuple[int, int]:
    """Return a window's character span in `text`, including adjacent punctuation, which has no vectors."""
    spans = [(start, end) for _, start, end in tokens if end]
    if not spans:
        return 0, 0
    start, end = spans[0][0], spans[-1][1]
    before, after = _PUNCTUATION.match(text[max(0, start - 20) : start][::-1]), _PUNCTUATION.match(text, end)
    assert before and after
    return start - before.end(), after.end()
