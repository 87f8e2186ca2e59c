"""Selection of the metadata fields that an index stores."""

import logging
from collections.abc import Collection, Iterable, Iterator

from msgspec.structs import replace

from colbert_pyserini.records import Passage

log = logging.getLogger(__name__)

_MAX_NAMES_SHOWN = 20


def format_names(names: Collection[str]) -> str:
    """Return the first `names` in sorted order, quoted, with a count of the others."""
    suffix = f" and {len(names) - _MAX_NAMES_SHOWN:,} more" if len(names) > _MAX_NAMES_SHOWN else ""
    return ", ".join(repr(name) for name in sorted(names, key=str)[:_MAX_NAMES_SHOWN]) + suffix


def select_metadata(
    passages: Iterable[Passage], fields: Collection[str] | None, *, is_build: bool
) -> Iterator[Passage]:
    """Yield `passages` with only the metadata `fields`, or with all if that is None. Log the outcome at the end."""
    seen_fields: set[str] = set()
    for passage in passages:
        if passage.metadata:
            seen_fields.update(passage.metadata)
            metadata = {name: value for name, value in passage.metadata.items() if fields is None or name in fields}
            if len(metadata) < len(passage.metadata):
                passage = replace(passage, metadata=metadata, raw=None)  # The raw record contains all fields.
        yield passage
    if is_build and fields is None and seen_fields:
        log.info("Storing the metadata fields %s. --metadata-fields selects a subset.", format_names(seen_fields))
    if is_build and (missing_fields := set(fields or ()) - seen_fields):
        log.warning(
            "No passage has the metadata fields %s. They have %s.",
            format_names(missing_fields),
            format_names(seen_fields) or "none",
        )
    if fields is not None and (dropped_fields := seen_fields.difference(fields)):
        log.info(
            "Omitting the fields %s, which are not among the index's --metadata-fields.", format_names(dropped_fields)
        )


def drop_metadata(passages: Iterable[Passage]) -> Iterator[Passage]:
    """Yield `passages` without metadata. Warn at the end if they had any."""
    seen_fields: set[str] = set()
    for passage in passages:
        seen_fields.update(passage.metadata or ())
        yield replace(passage, metadata=None) if passage.metadata else passage
    if seen_fields:
        log.warning(
            "Metadata is not stored (%s): it requires the internal Lucene index, and with --lucene-index or "
            "bm25=False there is none.",
            format_names(seen_fields),
        )
