"""Writing a Lucene index with the same fields as Pyserini's indexer."""

import contextlib
import functools
import struct
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import msgspec

from colbert_pyserini.errors import ColBERTError, InputError
from colbert_pyserini.lucene import commits, handles
from colbert_pyserini.lucene.analysis import make_analyzer
from colbert_pyserini.lucene.documents import parse_raw_text
from colbert_pyserini.lucene.handles import Handle, call, declare_arguments, get_handle, make_constant, pack_list, run
from colbert_pyserini.lucene.jvm import (
    JavaObject,
    attach_thread,
    load_java_class,
    load_lucene_class,
    lock_jvm,
    make_unicode_error,
)
from colbert_pyserini.metadata import encoding
from colbert_pyserini.metadata.value_types import MetadataType
from colbert_pyserini.records import Passage
from colbert_pyserini.text.ligatures import make_bm25_contents
from colbert_pyserini.utils.files import PathLike

BUFFER_MEGABYTES = 128.0
BATCH_BYTES = 1 << 18
"""The size of the documents passed to Java in one call, during which the GIL is released."""
_QUEUED_BATCHES_PER_THREAD = 16  # The other threads continue while one thread flushes a segment.
_NO_METADATA = pack_list(()) * 4
_pack_list_header = struct.Struct(">ii").pack  # The header of a one-item `pack_list`, in a fifth of the time.


def update_index(
    path: PathLike,
    base_generation: int | None,
    *,
    add: Iterable[Passage] = (),
    delete: Iterable[str] = (),
    compact: bool = False,
    language: str = "en",
    field_types: Mapping[str, MetadataType] | None = None,
    threads: int = 1,
) -> int:
    """Delete, then add, starting from `base_generation` (or from nothing if None). Return the new generation.

    The base commit stays on disk until `prune_commits` removes it, so the caller decides when a change is final.
    A value of a metadata field that is not in `field_types` is indexed by the type that it has. With several
    `threads`, the order of documents is not deterministic, and each thread writes separate segments.
    """
    path = Path(path)
    writer = _open_writer(path, base_generation, language)
    try:
        _delete_documents(writer, delete, path)
        _add_documents(writer, (_serialize_passage(passage, field_types or {}) for passage in add), path, threads)
        with attach_thread(path):
            if compact:
                run(get_handle("void IndexWriter.forceMerge(int)"), writer, 1)
            run(get_handle("long IndexWriter.commit()"), writer)
        return commits.list_generations(path)[-1]
    finally:
        # A failure here must not hide the first one.
        with contextlib.suppress(ColBERTError, OSError), attach_thread(path):
            run(get_handle("void IndexWriter.rollback()"), writer)
            # After a full disk, Lucene leaves the partially written files that filled it.
            commits.prune_commits(path, commits.list_generations(path))


def _open_writer(path: Path, base: int | None, language: str) -> JavaObject:
    analyzer = make_analyzer(language)
    if base is None:
        path.mkdir(parents=True, exist_ok=True)
        directory = commits.open_directory(path)
    else:
        directory = commits.open_index_directory(path, base)
        commits.prune_commits(path, [generation for generation in commits.list_generations(path) if generation <= base])
    with lock_jvm(path):
        modes = load_lucene_class("index.IndexWriterConfig$OpenMode")
        config = load_lucene_class("index.IndexWriterConfig")(analyzer)
        config.setOpenMode(modes.CREATE if base is None else modes.APPEND)
        config.setIndexDeletionPolicy(load_lucene_class("index.NoDeletionPolicy").INSTANCE)
        config.setRAMBufferSizeMB(BUFFER_MEGABYTES)
        config.setUseCompoundFile(False)
        # A merge that fails on a background thread prints a stack trace.
        config.setMergeScheduler(load_lucene_class("index.SerialMergeScheduler")())
        writer = load_lucene_class("index.IndexWriter")(directory, config)
        # Setting this counts as a change, so that there is a new commit even if no document changes.
        user_data = load_java_class("java.util.Collections").singletonMap(commits.LANGUAGE_KEY, language)
        writer.setLiveCommitData(user_data.entrySet())
        return writer


def _delete_documents(writer: JavaObject, docids: Iterable[str], path: Path) -> None:
    delete_documents = get_handle("long IndexWriter.deleteDocuments(Term[])")
    for docid in docids:
        with attach_thread(path):
            run(delete_documents, writer, load_lucene_class("index.Term")("id", docid))


def _add_documents(writer: JavaObject, documents: Iterable[bytes], path: Path, threads: int) -> None:
    def add_batch(batch: list[bytes]) -> None:
        with attach_thread(path):
            with lock_jvm(path):
                program = _build_document_adder()
            run(program, handles.to_buffer(len(batch).to_bytes(4) + b"".join(batch)), writer)

    if threads == 1:
        for batch in _group_by_size(documents):
            add_batch(batch)
        return
    with ThreadPoolExecutor(threads, "colbert-lucene-add") as pool:
        pending = deque[Future[None]]()
        for batch in _group_by_size(documents):
            if len(pending) == _QUEUED_BATCHES_PER_THREAD * threads:
                pending.popleft().result()
            pending.append(pool.submit(add_batch, batch))
        for future in pending:
            future.result()


def _group_by_size(documents: Iterable[bytes]) -> Iterator[list[bytes]]:
    batch, size = [], 0
    for document in documents:
        batch.append(document)
        if (size := size + len(document)) >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _serialize_passage(passage: Passage, field_types: Mapping[str, MetadataType]) -> bytes:
    """Return a packed list of values for each field of `_make_schema`."""
    try:
        docid, raw = passage.docid.encode(), _get_raw_record(passage).encode()
        contents = make_bm25_contents(passage.text).encode()
    except UnicodeEncodeError as error:
        raise make_unicode_error(error) from None
    id_list = _pack_list_header(1, len(docid)) + docid
    text_fields = b"".join(
        [id_list, id_list, _pack_list_header(1, len(raw)), raw, _pack_list_header(1, len(contents)), contents]
    )
    if not passage.metadata:
        return text_fields + _NO_METADATA
    text, *keys = encoding.encode_index_fields(passage.metadata, field_types)
    return b"".join([text_fields, pack_list([text]), *map(pack_list, keys)])


def _make_schema() -> list[tuple[str, JavaObject, bool]]:
    """Return each field's name and type, and whether its values are strings."""
    # The fields of Pyserini's --storeDocvectors --storeRaw. BM25, RM3 and Rocchio read no positions.
    contents_type, point_type = load_lucene_class("document.FieldType")(), load_lucene_class("document.FieldType")()
    contents_type.setIndexOptions(load_lucene_class("index.IndexOptions").DOCS_AND_FREQS)
    contents_type.setStoreTermVectors(True)
    point_type.setDimensions(1, encoding.POINT_BYTES)
    string_field = load_lucene_class("document.StringField")
    doc_values = load_lucene_class("document.BinaryDocValuesField").TYPE
    return [
        ("id", string_field.TYPE_STORED, True),
        ("id", doc_values, False),
        ("raw", load_lucene_class("document.StoredField").TYPE, True),
        ("contents", contents_type, True),
        (encoding.JSON_FIELD, doc_values, False),
        (encoding.NAMES_FIELD, string_field.TYPE_NOT_STORED, False),
        (encoding.TERMS_FIELD, string_field.TYPE_NOT_STORED, False),
        (encoding.POINTS_FIELD, point_type, False),
    ]


@functools.cache
def _build_document_adder() -> Handle:
    """Return the program (buffer, writer) that reads each document in the buffer and calls `writer.addDocument`."""
    buffer, writer, document = declare_arguments(3)
    add_document = handles.make_sequence(
        *(call(_build_field_reader(*field), buffer, document) for field in _make_schema()),
        call("long IndexWriter.addDocument(Iterable)", writer, document),
    )
    _, buffer, writer = declare_arguments(3)
    new_document = call("new ArrayList(int)", make_constant(handles.box_integer(16), buffer))
    document_count = handles.read_int(declare_arguments(2)[0])
    return handles.make_loop(document_count, call(add_document, buffer, writer, new_document))


def _build_field_reader(name: str, field_type: JavaObject, is_string: bool) -> Handle:
    """Return the program (buffer, document) that reads a packed list, and adds a `Field` for each value."""
    constructor = f"new Field(String, {'CharSequence' if is_string else 'BytesRef'}, IndexableFieldType)"

    def add_field(value: Handle, document: Handle) -> Handle:
        value = handles.decode_utf8(value) if is_string else value
        field = call(constructor, make_constant(name, value), value, make_constant(field_type, value))
        return call("boolean List.add(Object)", document, field)

    return handles.make_list_reader(2, add_field)


def _get_raw_record(passage: Passage) -> str:
    """Return the passage's original record if its text can be extracted from it, else {"id": ..., "contents": ...}."""
    if passage.raw is not None:
        with contextlib.suppress(InputError):
            if parse_raw_text(passage.raw) == passage.text:
                return passage.raw
    return msgspec.json.encode({"id": passage.docid, "contents": passage.text}).decode()
