"""Reading the collection of a build, an addition or a sync, with the fields and root directory that the index has."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from colbert_pyserini.config.indexing import InputSettings
from colbert_pyserini.errors import InputError
from colbert_pyserini.indexing.metadata import drop_metadata, select_metadata
from colbert_pyserini.indexing.metadata_types import MetadataTypeChecker
from colbert_pyserini.indexing.spool import Spool
from colbert_pyserini.indexing.writer import IndexWriter
from colbert_pyserini.metadata.value_types import MetadataType
from colbert_pyserini.readers.text import parse_path
from colbert_pyserini.store import ids
from colbert_pyserini.store.manifest import FieldSelection, InputOrigin
from colbert_pyserini.store.snapshot import Store
from colbert_pyserini.trec.collection import CollectionSource, open_collection
from colbert_pyserini.trec.directory_listing import NO_FIELDS, NO_TEXT, DirectoryListing
from colbert_pyserini.trec.documents import path_to_docid
from colbert_pyserini.trec.passage_parser import PassageParser
from colbert_pyserini.utils.files import is_regular_file, resolve_path


@dataclass(frozen=True)
class SpooledCollection:
    """A collection that has been read. A "document" is a file that is one passage, and a "table" a file of many."""

    spool: Spool
    fields: FieldSelection
    """The `fields` of the next manifest."""
    origin: InputOrigin
    """The `origin` of the next manifest."""
    type_checker: MetadataTypeChecker
    listing: DirectoryListing
    """The files that were read or skipped. It is empty unless the collection is a directory or a document."""
    document_ids: list[str]
    """The ids of the documents, relative to the listed directory."""
    unreadable_docids: set[str]
    is_outside_root: bool
    """Whether the documents are outside the directory that the index's ids are relative to."""

    @property
    def empty_docids(self) -> set[str]:
        """The ids of the documents that have no text."""
        return {path_to_docid(self.listing.prefix + name) for name in self.listing.skipped.get(NO_TEXT, ())}

    def check_no_id_collision(self, base: Store) -> None:
        """Raise `InputError` if a document from outside the index's root has the id of a passage in `base`."""
        if self.is_outside_root and (docid := _find_first_stored(base, self.document_ids)):
            raise InputError(
                f"Nothing was added: the index has the id {docid!r}, and its documents are those of "
                f"{base.manifest.origin.root}, which does not contain {self.listing.root}. Move the file into that "
                "directory, or delete the id first. If the directory has moved, run `sync` on it."
            )

    def check_no_stale_documents(self, base: Store) -> None:
        """Raise `InputError` if an addition would leave the old text of an empty or unreadable document searchable."""
        docids = [] if self.is_outside_root else sorted(self.unreadable_docids | self.empty_docids)
        if docid := _find_first_stored(base, docids):
            raise InputError(
                f"Nothing was added: the document {docid!r} is empty or unreadable, and the index has its previous "
                "text. Repair the file, or remove the passage with `delete` or `sync`."
            )

    def find_unreadable(self, absent_docids: list[str]) -> list[str]:
        """Return the ids of unreadable documents, and those of `absent_docids` whose files exist but were skipped."""
        skipped_docids = set(filter(self.listing.make_skipped_predicate(), absent_docids))
        return sorted(self.unreadable_docids | (skipped_docids - self.empty_docids))

    def check_tables_were_read(self, base: Store, absent_docids: list[str]) -> None:
        """Raise `InputError` if `absent_docids` may be in a table that exists but was not read.

        The index does not record which table a passage came from, so one unread table blocks all deletions.
        """
        if (tables := base.manifest.origin.tables) is None:  # Unknown, so any skipped table counts.
            unread_tables = self.listing.skipped.get(NO_FIELDS, [])
        else:
            is_skipped, document_ids = self.listing.make_skipped_predicate(), set(self.document_ids)
            unread_tables = [name for name in tables if name in document_ids or is_skipped(name)]
        if absent_docids and unread_tables:
            raise InputError(
                f"Nothing was changed: {len(absent_docids):,} passages would be deleted, and {unread_tables[0]} in "
                f"{self.listing.root} may contain them, but is no longer read as a file of passages. "
                "Repair it, or move it out of the directory."
            )


def spool_collection(
    writer: IndexWriter,
    collection: CollectionSource,
    settings: InputSettings,
    fields: FieldSelection,
    *,
    is_complete: bool,
) -> SpooledCollection:
    """Read and validate `collection` into the writer's spool.

    `fields` are the index's current ones. A collection that `is_complete`, as in a build or a sync, sets the index's
    id field, text fields and root directory. An addition only follows them.
    """
    origin = writer.base.manifest.origin if writer.base else InputOrigin()
    path = resolve_path(parse_path(collection)) if isinstance(collection, str | os.PathLike) else None
    # A directory that was read as one of documents stays so, whichever files remain in it.
    root = origin.root if not is_complete or str(path) == origin.root else None
    fields = _add_declared_types(writer, fields, settings.metadata_types or {})
    base_lucene = writer.internal_lucene if writer.base else None
    type_checker = MetadataTypeChecker(
        fields.types,
        writer.base.manifest.metadata_types if writer.base else {},
        (lambda: base_lucene.reader) if base_lucene else None,
    )
    if is_complete:
        fields = replace(fields, id=settings.id_field or fields.id, text=tuple(settings.text_fields or fields.text))
        parser = PassageParser(fields.id, fields.text, get_metadata_type=type_checker.get_type)
    else:
        parser = PassageParser(
            settings.id_field, settings.text_fields, fields.id, fields.text, get_metadata_type=type_checker.get_type
        )
    unreadable_docids: set[str] = set()
    allow_empty = is_complete and bool(writer.base)
    passages, listing = open_collection(collection, parser, unreadable_docids, root, allow_empty=allow_empty)
    if writer.internal_lucene:
        passages = select_metadata(passages, fields.metadata, is_build=not writer.base)
    else:
        passages = drop_metadata(passages)
    spool = writer.spool_passages(type_checker.check_passages(passages))

    files = listing.files if listing else {}
    document_ids = [path_to_docid(name) for name, is_document in files.items() if is_document]
    tables = [name for name, is_document in files.items() if not is_document]
    document_root = _resolve_root(listing.root) if listing and document_ids else None
    if is_complete:
        origin = InputOrigin(document_root or origin.root, tuple(map(path_to_docid, tables)))
    elif not root:
        origin = replace(origin, root=document_root)
    elif path:
        paths = [path / name for name in tables] if listing else [path] if is_regular_file(path) else []
        relative_paths = (table.relative_to(root).as_posix() for table in paths if table.is_relative_to(root))
        origin = origin.with_tables(map(path_to_docid, relative_paths))
    is_outside_root = bool(root and not (document_root and Path(document_root).is_relative_to(root)))
    return SpooledCollection(
        spool,
        fields,
        origin,
        type_checker,
        listing or DirectoryListing(""),
        document_ids,
        unreadable_docids,
        is_outside_root,
    )


def _add_declared_types(
    writer: IndexWriter, fields: FieldSelection, metadata_types: Mapping[str, MetadataType]
) -> FieldSelection:
    if metadata_types and not writer.internal_lucene:
        raise InputError("metadata_types has no effect: with --lucene-index or bm25=False no metadata is stored.")
    return replace(fields, types=dict(sorted({**fields.types, **metadata_types}.items())))


def _resolve_root(directory: str) -> str | None:
    """Return the absolute path of `directory`, or None if it is not valid Unicode, which the manifest requires."""
    root = str(resolve_path(Path(directory)))
    return root if root.encode(errors="replace").decode() == root else None


def _find_first_stored(store: Store, docids: list[str]) -> str | None:
    if docids and (is_stored := store.find_rows(docids) != ids.ABSENT).any():
        return docids[is_stored.argmax()]
    return None
