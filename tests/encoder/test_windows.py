from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from colbert_pyserini.encoder.windows import split_into_windows


def make_word_ids(lengths):
    return np.repeat(np.arange(len(lengths)), lengths).tolist()


@given(st.lists(st.integers(1, 40), min_size=1, max_size=60), st.integers(1, 30))
def test_windows_cover_every_token_within_the_size_limits(lengths, size):
    word_ids = make_word_ids(lengths)
    windows = split_into_windows(word_ids, size)
    assert {token for window in windows for token in window} == set(range(len(word_ids)))
    assert all(min(size // 2, len(word_ids)) <= len(window) <= size for window in windows)
    assert all(before.stop == after.start for before, after in pairwise(windows[:-1]))


@given(st.lists(st.integers(1, 4), min_size=1, max_size=80), st.integers(8, 30))
def test_windows_end_at_word_boundaries(lengths, size):
    starts = {0, *np.cumsum(lengths).tolist()}
    assert all({window.start, window.stop} <= starts for window in split_into_windows(make_word_ids(lengths), size))


def test_short_last_window_overlaps_the_previous_one():
    assert split_into_windows(range(11), 10) == [range(10), range(6, 11)]
    assert split_into_windows(range(20), 10) == [range(10), range(10, 20)]
