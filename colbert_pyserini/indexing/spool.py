"""A temporary on-disk copy of the input, so that all of it is validated before encoding and has random access."""

import errno
import functools
import itertools
import sqlite3
import threading
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import xxhash

from colbert_pyserini.errors import InputError
from colbert_pyserini.metadata.encoding import decode_metadata, encode_metadata
from colbert_pyserini.records import Passage
from colbert_pyserini.utils.progress import track_progress

_SCHEMA = """
PRAGMA page_size = 32768; PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -65536;
CREATE TABLE passages (
    row INTEGER PRIMARY KEY, docid TEXT UNIQUE, digests BLOB, origin TEXT, metadata TEXT, text TEXT, raw TEXT
);
"""
_ROWS_PER_QUERY = 50_000


def compute_digest(text: str) -> bytes:
    """Return the 8-byte digest that an index stores for a passage's text or serialized metadata."""
    return xxhash.xxh3_64_digest(text.encode())


def _serialize_metadata(passage: Passage) -> str:
    try:
        return encode_metadata(passage.metadata or {})
    except InputError as error:
        raise InputError(f"{passage.origin}: {error}") from None


class Spool:
    """A table of passages, numbered in input order. Every `rows` parameter must be ascending.

    Attributes:
        rows: All row numbers.
        text_lengths: The number of characters in each row's text.
        digest: A digest of all ids, texts and raw records.
        metadata_digest: A digest of all metadata, or "" if there is none.
    """

    def __init__(self, connect: Callable[[], sqlite3.Connection], passages: Iterable[Passage]) -> None:
        # One connection per thread: two threads that share one can receive the same prepared statement.
        self._get_connection = functools.cache(lambda _thread_id: connect())
        self._database = database = self._get_connection(threading.get_ident())
        database.executescript(_SCHEMA)
        content_hash, metadata_hash, text_lengths = xxhash.xxh3_128(), xxhash.xxh3_128(), array("i")
        passage = Passage("", "")

        def iter_values() -> Iterator[tuple[Any, ...]]:
            nonlocal passage
            for row, passage in enumerate(track_progress(passages, "Reading", None, "passages")):
                if metadata := _serialize_metadata(passage) if passage.metadata else "":
                    metadata_hash.update(f"{row}{metadata}".encode())
                content_hash.update(msgspec.msgpack.encode((passage.docid, passage.text, passage.raw)))
                text_lengths.append(len(passage.text))
                digests = compute_digest(passage.text) + (compute_digest(metadata) if metadata else bytes(8))
                yield row, passage.docid, digests, passage.origin, metadata, passage.text, passage.raw

        try:
            database.executemany("INSERT INTO passages VALUES (?, ?, ?, ?, ?, ?, ?)", iter_values())
        except sqlite3.IntegrityError:
            (origin,) = database.execute("SELECT origin FROM passages WHERE docid = ?", [passage.docid]).fetchone()
            raise InputError(
                f"The id {passage.docid!r} occurs twice: at {origin} and at {passage.origin}. Ids must be unique."
            ) from None
        database.commit()
        self.digest = content_hash.hexdigest()
        has_metadata = metadata_hash.digest() != xxhash.xxh3_128_digest(b"")
        self.metadata_digest = metadata_hash.hexdigest() if has_metadata else ""
        self.text_lengths, self.rows = np.asarray(text_lengths), np.arange(len(text_lengths), dtype=np.int32)

    def _select(self, columns: str, rows: np.ndarray) -> Iterator[tuple[Any, ...]]:
        query = f"SELECT {columns} FROM passages WHERE row IN (SELECT value FROM json_each(?)) ORDER BY row"
        blocks = np.split(rows, range(_ROWS_PER_QUERY, len(rows), _ROWS_PER_QUERY))
        return itertools.chain.from_iterable(
            self._get_connection(threading.get_ident()).execute(query, [str(block.tolist())]) for block in blocks
        )

    def iter_passages(self, rows: np.ndarray) -> Iterator[Passage]:
        """Yield the passages in `rows`."""
        for docid, text, raw, metadata in self._select("docid, text, raw, metadata", rows):
            yield Passage(docid, text, raw, metadata=decode_metadata(metadata))

    def iter_docids(self, rows: np.ndarray) -> Iterator[str]:
        """Yield the ids in `rows`."""
        return (docid for (docid,) in self._select("docid", rows))

    def read_texts(self, rows: np.ndarray) -> tuple[list[str], list[str]]:
        """Return the ids and the texts in `rows`."""
        records = list(self._select("docid, text", rows))
        return [docid for docid, _ in records], [text for _, text in records]

    def iter_digests(self) -> Iterator[tuple[list[str], np.ndarray]]:
        """Yield batches of all ids, with an array [ids, 2] of their text and metadata digests (0 for no metadata)."""
        for batch in itertools.batched(self._select("docid, digests", self.rows), _ROWS_PER_QUERY):
            docids, digests = zip(*batch, strict=True)
            yield list(docids), np.frombuffer(b"".join(digests), "<i8").reshape(-1, 2)

    def find_row(self, docid: str) -> int | None:
        """Return the row of `docid`, or None if it is missing."""
        record = self._database.execute("SELECT row FROM passages WHERE docid = ?", [docid]).fetchone()
        return record[0] if record else None


@contextmanager
def open_spool(passages: Iterable[Passage], directory: Path) -> Iterator[Spool]:
    """Spool `passages` into a file in `directory`, which is removed on exit. SQLite's I/O errors become `OSError`."""
    directory.mkdir(exist_ok=True)
    path = directory / "input.sqlite"
    path.unlink(missing_ok=True)
    try:
        with ExitStack() as stack:
            yield Spool(lambda: stack.enter_context(closing(sqlite3.connect(path, check_same_thread=False))), passages)
    except sqlite3.OperationalError as error:
        is_disk_full = error.sqlite_errorcode == sqlite3.SQLITE_FULL
        raise OSError(errno.ENOSPC if is_disk_full else errno.EIO, str(error), str(path)) from error
    finally:
        path.unlink(missing_ok=True)
