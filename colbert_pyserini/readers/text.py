"""UTF-8 text files, optionally gzipped. Errors name the file and the line."""

import gzip
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from colbert_pyserini.errors import InputError
from colbert_pyserini.utils.files import PathLike, is_stream
from colbert_pyserini.utils.limits import MAX_PASSAGE_CHARACTERS

type NumberedLines = Iterator[tuple[int, str]]
"""Lines with their 1-based numbers and their line endings."""
type Records = Iterator[tuple[int, dict[str, Any], str | None]]
"""For each record: its first line (its row in Parquet), its fields, and its source text if that is JSON."""
type Document = tuple[str, dict[str, Any]]
"""A document's text and metadata."""

HEAD_BYTES = 1 << 16
MAX_DOCUMENT_BYTES = 10 * MAX_PASSAGE_CHARACTERS


class UnreadableFileError(InputError):
    """A file that is corrupt or inaccessible, as opposed to a valid file with unexpected content."""


def parse_path(path: PathLike) -> Path:
    """Return `path` with `~` expanded. Raises `InputError` if it is not a path."""
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise InputError(f"Expected a file path, got {path!r:.60}.")
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib rejects a name such as `~draft`)


def get_suffix(path: PathLike) -> str:
    """Return the lowercase suffix that identifies the format: `.tsv` for `queries.TSV.gz`."""
    return Path(parse_path(path).name.lower().removesuffix(".gz")).suffix


def format_location(path: PathLike, number: int | str) -> str:
    """Return the location of line `number` for messages: `corpus.tsv, line 7`, or `corpus.parquet, row 7`."""
    unit = "row" if str(path).lower().endswith(".parquet") else "line"
    return f"{path}, {unit} {number}"


def open_file(path: PathLike, mode: str, **options: Any) -> IO[Any]:
    """Open `path`, decompressing it if its name ends in `.gz`."""
    path = parse_path(path)
    return (gzip.open if path.suffix.lower() == ".gz" else open)(path, mode, **options)  # type: ignore[return-value]


def read_head(path: PathLike) -> str:
    """Return the first `HEAD_BYTES` for format detection, or "" for a pipe, which can be read only once."""
    if is_stream(parse_path(path)):
        return ""
    with _translate_errors(path, lambda: 0), open_file(path, "rb") as file:
        return file.read(HEAD_BYTES).decode("utf-8-sig", errors="replace")


def read_lines(path: PathLike, *, strict: bool = True) -> Iterator[str]:
    """Yield each line with its line ending, as `csv.reader` requires. `path` may be a pipe.

    Invalid UTF-8 raises `UnreadableFileError` if `strict` is set, and otherwise becomes U+FFFD.
    """
    line_count = 0
    # A strict decoder fails on a whole block. Escaped bytes fail in `encode` below, where their line is known.
    errors = "surrogateescape" if strict else "replace"
    with (
        _translate_errors(path, lambda: line_count),
        open_file(path, "rt", encoding="utf-8-sig", errors=errors, newline="") as file,
    ):
        for line in file:
            line_count += 1
            if not line.isascii():
                line.encode()
            yield line


def read_text(path: PathLike) -> str:
    """Return the whole file, with its line endings unchanged."""
    return "".join(read_lines(path))


def read_bytes(path: str, max_bytes: int) -> bytes:
    """Return the first `max_bytes` of a file. For a small file, a `Path` and a buffer would cost more than the read."""
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        return file.read(max_bytes) if os.fstat(file.fileno()).st_size > max_bytes else file.readall()


def read_document_bytes(path: str) -> bytes:
    """Return a document's content. Raises `InputError` if it exceeds `MAX_DOCUMENT_BYTES`."""
    content = read_bytes(path, MAX_DOCUMENT_BYTES + 1)
    if len(content) > MAX_DOCUMENT_BYTES:
        raise InputError(f"over the limit of {MAX_DOCUMENT_BYTES:,} bytes. Split it")
    return content


def read_document(path: str) -> Document:
    """Return the text of a plain text document, with line endings normalized to LF."""
    content = read_document_bytes(path)
    try:
        if b"\0" not in content:  # UTF-16 without a byte order mark can be valid UTF-8.
            return content.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n"), {}
    except UnicodeDecodeError:
        pass
    raise InputError("not UTF-8 text. Save it as UTF-8")


@contextmanager
def _translate_errors(path: PathLike, get_line_count: Callable[[], int]) -> Iterator[None]:
    try:
        yield
    except UnicodeEncodeError:
        location = format_location(path, get_line_count())
        raise UnreadableFileError(f"{location}: this is not UTF-8 text. Save the file as UTF-8.") from None
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        location = format_location(path, get_line_count() + 1)
        raise UnreadableFileError(f"{location}: corrupt gzip data ({error}). Copy the file again.") from None
    except OSError as error:
        raise UnreadableFileError(f"Cannot read {path}: {error.strerror}.") from None
