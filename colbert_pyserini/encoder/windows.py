"""Split a long text into windows that fit the model, and many texts into groups that fit in memory."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray


def split_into_windows(word_ids: Sequence[int] | NDArray[np.int32], size: int) -> list[range]:
    """Cover the tokens with windows of at most `size`. `word_ids` contains the index of each token's word.

    Windows are consecutive and end at word boundaries. A last window that would be less than half full overlaps the
    previous one, because a few isolated tokens have too little context.
    """

    def find_word_start(position: int, min_position: int) -> int:
        indexes = range(position, max(min_position, 1) - 1, -1)
        return next((index for index in indexes if word_ids[index] != word_ids[index - 1]), position)

    windows, start, end = [], 0, len(word_ids)
    while end - start > size:
        stop = find_word_start(start + size, start + size // 2 + 1)
        windows.append(range(start, stop))
        start = stop
    if windows and end - start < size // 2:
        start = find_word_start(end - size // 2, end - size)
    return [*windows, range(start, end)]


def group_texts(texts: list[str], max_texts: int, max_characters: int) -> Iterator[list[str]]:
    """Yield consecutive groups. Each ends with the text that reaches `max_texts` or `max_characters`."""
    ends, first = np.fromiter(map(len, texts), np.int64, len(texts)).cumsum(), 0
    while first < len(texts):
        last = int(ends.searchsorted(max_characters + (ends[first - 1] if first else 0)))
        yield texts[first : (first := min(last + 1, first + max_texts))]
