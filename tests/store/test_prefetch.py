import itertools
import mmap
from typing import override

import numpy as np
import pytest

from colbert_pyserini.store import prefetch
from colbert_pyserini.store.segment import Segment, compute_starts, expand_ranges

pytestmark = pytest.mark.skipif(not hasattr(mmap, "MADV_WILLNEED"), reason="This system has no madvise.")


class RecordingMap(mmap.mmap):
    @override
    def madvise(self, advice, first, length):
        super().madvise(advice, first, length)
        self.requested_pages += range(first // mmap.PAGESIZE, -(-(first + length) // mmap.PAGESIZE))


@pytest.fixture
def segment():
    starts = compute_starts(np.random.default_rng(0).integers(1, 400, 500))
    arrays = {"window_starts": starts}
    for name, width in (("heads", 4), ("codes", 16)):
        memory = RecordingMap(-1, int(starts[-1]) * width)
        memory.requested_pages, arrays[name] = [], np.ndarray((starts[-1], width), np.uint8, memory)
    return Segment(arrays)


@pytest.mark.parametrize("windows", [[0], [499], [7, 3, 4, 499, 250, 3], range(500)])
def test_prefetch_requests_every_candidate_page_once_on_a_cold_store(segment, monkeypatch, windows):
    monkeypatch.setattr(prefetch, "_count_major_faults", itertools.count().__next__)
    prefetch.prefetch_if_cold(segment, windows := np.array(windows))
    vectors = expand_ranges(segment["window_starts"], windows)[0]
    for array in (segment["heads"], segment["codes"]):
        assert array.base.requested_pages == np.unique(vectors * array.strides[0] // mmap.PAGESIZE).tolist()


def test_prefetch_offsets_the_pages_of_a_sliced_segment(segment, monkeypatch):
    monkeypatch.setattr(prefetch, "_count_major_faults", itertools.count().__next__)
    skipped = 3 * mmap.PAGESIZE // 16
    sliced = {name: segment[name][skipped:] for name in ("heads", "codes")}
    prefetch.prefetch_if_cold(Segment(sliced | {"window_starts": np.array([0, 5])}), np.array([0]))
    assert segment["codes"].base.requested_pages == [3]


def test_prefetch_requests_nothing_for_a_cached_store(segment):
    prefetch.prefetch_if_cold(segment, np.arange(100))
    assert segment["codes"].base.requested_pages == []
