"""Reading stored text and metadata from a Lucene index."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from colbert_pyserini.errors import InputError, InvalidIndexError
from colbert_pyserini.lucene.index_reader import list_segments, read_doc_values
from colbert_pyserini.lucene.jvm import JavaObject, attach_thread, lock_jvm
from colbert_pyserini.metadata.encoding import JSON_FIELD, decode_metadata
from colbert_pyserini.records import Passage
from colbert_pyserini.text.fields import get_passage_text

METADATA_BATCH_SIZE = 256


class Document:
    """A stored document, with the methods of Pyserini's `Document`."""

    def __init__(self, docid: str, raw: str | None, contents: str | None) -> None:
        self._docid, self._raw, self._contents = docid, raw, contents

    def docid(self) -> str:
        """Return the document's id."""
        return self._docid

    id = docid

    def raw(self) -> str | None:
        """Return the original JSON record or markup, or None if the index does not store it."""
        return self._raw

    def contents(self) -> str | None:
        """Return the indexed text, or None if the index stores no text.

        Raises:
            InvalidIndexError: If only the raw record is stored, and no text can be extracted from it.
        """
        if self._contents is not None or self._raw is None:
            return self._contents
        try:
            return parse_raw_text(self._raw)
        except InputError as error:
            raise InvalidIndexError(
                f"The text of the Lucene document {self._docid!r} cannot be read: {error}. "
                "Index the collection's source files instead, or rebuild the Lucene index with --storeContents."
            ) from None

    def __repr__(self) -> str:
        return f"Document({self._docid!r})"


def parse_raw_text(raw: str) -> str:
    """Return the text of a stored `raw` field. Raises InputError unless it is markup or a JSON record with text."""
    if raw.lstrip().startswith("<"):  # Pyserini's TREC and web collections store their markup.
        from colbert_pyserini.text.markup import extract_markup_text

        return extract_markup_text(raw, flatten=True)
    try:
        record = json.loads(raw, strict=False)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise InputError("its raw field is neither a JSON object nor markup")
    return get_passage_text(record)


def read_document(stored_fields: JavaObject, number: int, docid: str) -> Document:
    """Return the document `number` of a `StoredFields`. The caller holds the JVM lock."""
    fields = stored_fields.document(number)
    return Document(docid, fields.get("raw"), fields.get("contents"))


def read_metadata(reader: JavaObject, sorted_numbers: Sequence[int], path: Path) -> list[dict[str, Any]]:
    """Return the metadata of each document."""
    with attach_thread(path):
        texts = read_doc_values(reader, JSON_FIELD, np.array(sorted_numbers, np.int32))
    return [decode_metadata(text) for text in texts or [""] * len(sorted_numbers)]


def read_passages(reader: JavaObject, numbered_docids: Iterable[tuple[int, str]], path: Path) -> Iterator[Passage]:
    """Yield the passage of each (document number, docid). The numbers must be in ascending order."""
    with lock_jvm(path):
        segments = iter(list_segments(reader))
    segment_end = 0
    for batch in itertools.batched(numbered_docids, METADATA_BATCH_SIZE):
        records = read_metadata(reader, [number for number, _ in batch], path)
        for (number, docid), metadata in zip(batch, records, strict=True):
            with lock_jvm(path):
                while number >= segment_end:
                    leaf, segment = next(segments)
                    doc_base, segment_end = leaf.docBase, leaf.docBase + segment.maxDoc()
                    # Text is compressed in blocks. The merge instance decompresses each once, not once per document.
                    stored_fields = segment.getFieldsReader().getMergeInstance()
                document = read_document(stored_fields, number - doc_base, docid)
            if (text := document.contents()) is None:
                raise InvalidIndexError(
                    f"The Lucene index {path} stores no text to encode. Use one that was built with --storeRaw: "
                    "for a prebuilt index, the name without -slim."
                )
            yield Passage(docid, text, document.raw(), f"{path}, document {docid}", metadata or None)
