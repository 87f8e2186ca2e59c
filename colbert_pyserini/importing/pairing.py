"""Matching a collection to a PLAID index, which identifies a passage only by its position (pid)."""

from collections.abc import Iterable

import numpy as np

from colbert_pyserini.encoder import ColBERTEncoder
from colbert_pyserini.errors import InputError
from colbert_pyserini.importing.plaid import PlaidIndex
from colbert_pyserini.records import Passage

_MAX_SAMPLE_SIZE = 2_000
# These allow for a title that was joined to the text, or for unfiltered punctuation. Another passage differs by more.
_RELATIVE_LENGTH_TOLERANCE, _ABSOLUTE_LENGTH_TOLERANCE = 0.2, 2
_MAX_MISMATCH_FRACTION = 1 / 3


def match_pids(passages: Iterable[Passage], index: PlaidIndex, encoder: ColBERTEncoder, exact: bool) -> np.ndarray:
    """Return the pid of each passage, after comparing token counts with vector counts.

    With `exact` every count must be equal. Otherwise most counts in a sample must be close.
    """
    stride, sample, count = 1 if exact else 1 + len(index.lengths) // _MAX_SAMPLE_SIZE, [], 0
    for count, passage in enumerate(passages, 1):
        if (count - 1) % stride == 0 and count <= len(index.lengths):
            sample.append(passage)
    pids = _infer_pids(index, count, sample[0].docid if sample else "")
    if index.config.pool_factor != 1:  # Pooling merges vectors, so the counts cannot be compared.
        return pids
    pairs = [(passage, length) for passage, length in zip(sample, index.lengths[pids[::stride]], strict=True) if length]
    mismatches = []
    for passage, vector_count in pairs:
        token_count = len(encoder.passage_tokens(passage.text, "cut")[0])
        tolerance = 0 if exact else _ABSOLUTE_LENGTH_TOLERANCE + _RELATIVE_LENGTH_TOLERANCE * vector_count
        if abs(token_count - vector_count) > tolerance:
            mismatches.append(f"{passage.origin} has {token_count} tokens, and {vector_count} vectors in the source")
    if len(mismatches) > (0 if exact else _MAX_MISMATCH_FRACTION * len(pairs)):
        raise InputError(
            f"The text does not match the vectors in {index.directory}, for {len(mismatches):,} of {len(pairs):,} "
            f"passages checked: {mismatches[0]}. Pass the collection that was indexed, in the same order (--input), "
            "and its checkpoint (--encoder)."
        )
    return pids


def _infer_pids(index: PlaidIndex, passage_count: int, first_docid: str) -> np.ndarray:
    pid_count, live_pids = len(index.lengths), np.flatnonzero(index.lengths)
    if passage_count == pid_count:
        return np.arange(pid_count)
    if passage_count == len(live_pids):
        return live_pids
    if passage_count == pid_count - 1 and first_docid == "1":  # colbert-ai indexes a TSV file's header as pid 0.
        return np.arange(1, pid_count)
    raise InputError(
        f"The collection has {passage_count:,} passages, and {index.directory} has {len(live_pids):,}. "
        "Pass the collection that was indexed, in the same order (--input)."
    )
