"""All handling of formats 1 and 2. Migration happens in memory, so an old index opens even if it is read-only.

A commit rewrites the manifest but keeps unchanged segments and rows, so an index of the current version may still
contain data of format 1. Each function therefore tests for what is missing, not for the version, where it can.

    Missing before format 3    `metadata_types`, `fields.types`       The defaults of `Manifest`
    Missing before format 2    `fields`, `origin`, `metadata_fields`  The defaults of `Manifest`
                               A segment's `centroid_tokens`          `migrate_segment`
                               A segment's window means               `is_outdated_segment`
                               The snapshot's `digests`               `migrate_snapshot`, `recover_digests`
                               Metadata in `last_input`               `matches_build`
"""

import itertools
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from colbert_pyserini.store import ids
from colbert_pyserini.store.arrays import ArrayDirectory, Arrays
from colbert_pyserini.store.manifest import Manifest
from colbert_pyserini.store.segment import NO_TOKEN

log = logging.getLogger(__name__)

_DIGESTS_PER_BATCH = 4_096


class _OpenStore(Protocol):
    """The part of `snapshot.Store`, which imports this module, that `recover_digests` reads."""

    path: Path
    deleted: np.ndarray
    digests: np.ndarray

    def find_rows(self, docids: Sequence[str]) -> np.ndarray: ...


def migrate_segment(arrays: Arrays) -> Arrays:
    """Return a segment's `arrays`, with NO_TOKEN as the token id of every centroid if none are stored."""
    if "centroids" not in arrays or "centroid_tokens" in arrays:
        return arrays
    return {**arrays, "centroid_tokens": np.broadcast_to(np.int32(NO_TOKEN), len(arrays["centroids"]))}


def migrate_snapshot(arrays: Arrays) -> Arrays:
    """Return a snapshot's `arrays`, with 0 (unknown) as the digests of every row if none are stored."""
    return {"digests": np.broadcast_to(np.int64(0), (len(arrays["deleted"]), 2)), **arrays}


def is_outdated_segment(segment: ArrayDirectory) -> bool:
    """Return whether compaction must rewrite `segment`, even with no deleted rows, to add its window means."""
    return "codes" in segment.arrays and "mean_codes" not in segment.arrays


def recover_digests(store: _OpenStore, text_digests: Iterable[tuple[str, bytes]] | None) -> np.ndarray:
    """Return `store.digests`, with the unknown text digests filled in.

    `text_digests` yields the docid and text digest of each passage in Lucene, and is consumed only if a digest is
    unknown. None means that the index stores no text, so those digests stay 0 and match no passage.
    """
    if (store.digests[:, 0] != 0)[~store.deleted].all():
        return store.digests
    if text_digests is None:
        log.warning("%s was built in format 1 with no text to compare, so it is encoded again, this once.", store.path)
        return store.digests
    digests = np.array(store.digests)
    for batch in itertools.batched(text_digests, _DIGESTS_PER_BATCH):
        docids, batch_digests = zip(*batch, strict=True)
        rows = store.find_rows(docids)
        is_stored = rows != ids.ABSENT
        digests[rows[is_stored], 0] = np.frombuffer(b"".join(batch_digests), "<i8")[is_stored]
    return digests


def matches_build(manifest: Manifest, input_digest: str, metadata_digest: str, index: Path) -> bool:
    """Return whether the last change to `index` was a build with these digests. Format 1 recorded only the first."""
    if manifest.format_version > 1:
        return manifest.last_input == input_digest + metadata_digest
    is_match = manifest.last_input == input_digest
    if is_match and metadata_digest:
        log.warning("%s was built in format 1, which stores no metadata. `sync` adds it, and encodes nothing.", index)
    return is_match
