"""Prefetching the candidates' vectors from disk in one batch, if they are not in the page cache."""

import mmap

import numpy as np

from colbert_pyserini.store.segment import Segment

_PROBE_COUNTS = (1, 8, 64)  # Increasing, since on a cold store each probe blocks on the disk.


def prefetch_if_cold(segment: Segment, windows: np.ndarray) -> None:
    """Request the pages of `windows` from the operating system, if probing a sample of them causes a major fault.

    Otherwise a kernel would block on one page after another, each with a large read-ahead. The probe comes first
    because prefetching costs a system call for each window.
    """
    arrays = [segment[name] for name in (("heads", "codes") if segment.compressed else ("vectors",))]
    if not hasattr(mmap, "MADV_WILLNEED"):
        return
    starts, initial_faults = segment["window_starts"], _count_major_faults()
    for count in _PROBE_COUNTS:
        arrays[-1][starts[windows[:: 1 + len(windows) // count]], 0]  # Read only to cause page faults.
        if _count_major_faults() != initial_faults:
            for array in arrays:
                _prefetch_rows(array, starts[windows], starts[windows + 1])
            return


def _count_major_faults() -> int:
    import resource  # Windows has neither this nor madvise.

    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_majflt


def _prefetch_rows(array: np.ndarray, firsts: np.ndarray, ends: np.ndarray) -> None:
    """Call `madvise` once for each contiguous run of pages that contains the rows `firsts[i]:ends[i]`."""
    base_array = array.base if isinstance(array.base, np.ndarray) else array  # A shard's array is a slice.
    if not isinstance(base_array.base, mmap.mmap):
        return
    byte_offset = array.ctypes.data - base_array.ctypes.data
    firsts, ends = (np.sort(rows) * array.strides[0] + byte_offset for rows in (firsts, ends))
    firsts -= firsts % mmap.PAGESIZE
    gaps = np.flatnonzero(firsts[1:] > ends[:-1])
    for first, end in zip(firsts[np.r_[0, gaps + 1]].tolist(), ends[np.r_[gaps, -1]].tolist(), strict=True):
        base_array.base.madvise(mmap.MADV_WILLNEED, first, end - first)
