"""Docid tables, which need no Python object for each passage.

Docids are concatenated in UTF-8, each terminated by a line feed, and `starts` has their offsets. A hash table of row
numbers, half full and with linear probing, maps a docid to its row.
"""

from collections.abc import Sequence

import numpy as np

from colbert_pyserini.utils.jit import kernel

ABSENT = -1
"""The row of a docid that is not stored."""
_TERMINATOR = ord("\n")


def pack_docids(docids: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the concatenated bytes of `docids`, and their offsets. A line feed in a docid adds an offset."""
    packed = np.frombuffer("\n".join([*docids, ""]).encode(errors="surrogatepass"), np.uint8)
    return packed, np.concatenate([[0], np.flatnonzero(packed == _TERMINATOR) + 1])


@kernel
def _hash_to_slot(packed: np.ndarray, start: int, end: int, slot_count: int) -> np.int64:
    digest = np.uint64(0xCBF29CE484222325)  # FNV-1a, mixed once more since docids often differ in the last byte only.
    for position in range(start, end):
        digest = (digest ^ np.uint64(packed[position])) * np.uint64(0x100000001B3)
    digest = (digest ^ digest >> np.uint64(32)) * np.uint64(0x9E3779B97F4A7C15)
    return np.int64((digest >> np.uint64(32)) * np.uint64(slot_count) >> np.uint64(32))


@kernel
def build_hash_table(packed: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return the hash table of the packed docids."""
    table = np.full(2 * len(starts), ABSENT, np.int32)
    for row in range(len(starts) - 1):
        slot = _hash_to_slot(packed, starts[row], starts[row + 1], len(table))
        while table[slot] != ABSENT:
            slot = (slot + 1) % len(table)
        table[slot] = row
    return table


@kernel
def find_rows(
    queries: np.ndarray, query_starts: np.ndarray, packed: np.ndarray, starts: np.ndarray, table: np.ndarray
) -> np.ndarray:
    """Return the row of each packed docid in `queries`, or ABSENT. It is memory-safe for any contents of `table`."""
    rows = np.full(len(query_starts) - 1, ABSENT, np.int64)
    slots = [_hash_to_slot(queries, query_starts[i], query_starts[i + 1], len(table)) for i in range(len(rows))]
    for i, slot in enumerate(slots):
        start, length = query_starts[i], query_starts[i + 1] - query_starts[i]
        for _ in range(len(table)):
            row = table[slot]
            if not 0 <= row < len(starts) - 1:
                break
            is_equal = starts[row + 1] - starts[row] == length
            for offset in range(length if is_equal else 0):
                is_equal &= packed[starts[row] + offset] == queries[start + offset]
            if is_equal:
                rows[i] = row
                break
            slot = (slot + 1) % len(table)
    return rows


@kernel
def _gather_bytes(rows: np.ndarray, packed: np.ndarray, starts: np.ndarray) -> np.ndarray:
    gathered = np.empty((starts[rows + 1] - starts[rows]).sum(), np.uint8)
    byte_count = 0
    for row in rows:
        for position in range(starts[row], starts[row + 1]):
            gathered[byte_count] = packed[position]
            byte_count += 1
    return gathered


def unpack_docids(rows: np.ndarray, packed: np.ndarray, starts: np.ndarray) -> list[str]:
    """Return the docids of `rows`."""
    return _gather_bytes(rows, packed, starts).tobytes().decode(errors="replace").split("\n")[:-1]
