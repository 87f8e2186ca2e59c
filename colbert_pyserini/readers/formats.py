"""The reader for each file suffix. A record file contains many records, and a document is a single text."""

from collections.abc import Callable, Iterator
from importlib import import_module
from itertools import chain

from colbert_pyserini.errors import InputError
from colbert_pyserini.readers.json import read_json
from colbert_pyserini.readers.parquet import read_parquet
from colbert_pyserini.readers.tables import TableSchema, read_table
from colbert_pyserini.readers.text import Document, NumberedLines, Records, get_suffix, read_lines
from colbert_pyserini.utils.files import PathLike

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
TABLE_SUFFIXES = (".tsv", ".csv")

RECORD_READERS: dict[str, Callable[[PathLike, NumberedLines, TableSchema], Records]] = {
    **dict.fromkeys(JSON_SUFFIXES, lambda path, lines, schema: read_json(path, lines)),
    **dict.fromkeys(TABLE_SUFFIXES, read_table),
    ".parquet": lambda path, lines, schema: read_parquet(path),
}

DOCUMENT_FORMATS = {
    **dict.fromkeys((".txt", ".text", ".rst"), "Text"),
    **dict.fromkeys((".md", ".markdown", ".mdx"), "Markdown"),
    **dict.fromkeys((".html", ".htm", ".xhtml"), "HTML"),
    ".pdf": "PDF",
    ".docx": "Word",
}
"""A format's reader is `read_document` in the module of that name, which is imported on first use."""
_OPTIONAL_FORMATS = ("PDF", "Word")


def read_records(path: PathLike, schema: TableSchema, lines: Iterator[str] | None = None) -> Records:
    """Stream the records of a JSON, table or Parquet file. An unknown suffix is resolved by the first character.

    A caller that has already opened `path`, which may be a pipe, passes all of its `lines`.
    """
    numbered_lines = enumerate(read_lines(path) if lines is None else lines, 1)
    return RECORD_READERS.get(get_suffix(path), _read_json_or_table)(path, numbered_lines, schema)


def _read_json_or_table(path: PathLike, lines: NumberedLines, schema: TableSchema) -> Records:
    for number, line in lines:
        if content := line.strip():
            lines = chain([(number, line)], lines)
            yield from read_json(path, lines) if content[0] in "{[" else read_table(path, lines, schema)
            return


def get_document_suffix(name: str) -> str | None:
    """Return the lowercase suffix of `name` if it is that of a document format, and None otherwise."""
    suffix = name[name.rfind(".") :].lower()
    return suffix if suffix in DOCUMENT_FORMATS else None


def read_document(path: str) -> Document:
    """Return a document's text and metadata. An `InputError` states only the cause, since the caller names the file."""
    document_format = DOCUMENT_FORMATS[get_document_suffix(path) or ".txt"]
    try:
        return import_module(f"{__package__}.{document_format.lower()}").read_document(path)
    except OSError as error:
        raise InputError(str(error.strerror or error).lower()) from None
    except Exception as error:  # pypdf and mammoth propagate the errors of their ZIP, zlib and XML parsers.
        if isinstance(error, InputError) or document_format not in _OPTIONAL_FORMATS:
            raise
        if isinstance(error, ImportError):
            raise InputError("PDF and Word need an extra: pip install 'colbert-pyserini[documents]'") from None
        raise InputError(f"not readable as {document_format}: {str(error).rstrip('.')}") from None
