"""Reading segments, terms and doc values from a Java `IndexReader`."""

import functools
import hashlib
import itertools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from colbert_pyserini.lucene import handles
from colbert_pyserini.lucene.handles import Handle, call
from colbert_pyserini.lucene.jvm import JavaObject, cast, load_java_class, load_lucene_class, lock_jvm

type DocNumbers = NDArray[np.int32]
"""Lucene's internal document numbers, which are valid for one commit only. A *docid* is the user's string id."""

FINGERPRINT_TERM_COUNT = 200


def list_segments(reader: JavaObject) -> list[tuple[JavaObject, JavaObject]]:
    """Return each segment's `LeafReaderContext` and `CodecReader`. The caller holds the JVM lock."""
    return [(leaf, cast(leaf.reader(), "org.apache.lucene.index.CodecReader")) for leaf in reader.leaves().toArray()]


def get_terms(reader: JavaObject, field: str) -> JavaObject:
    """Return the `Terms` of `field` over all segments, or None. The caller holds the JVM lock."""
    return load_lucene_class("index.MultiTerms").getTerms(reader, field)


def iter_terms(cursor: JavaObject, limit: int) -> Iterator[JavaObject]:
    """Advance a `TermsEnum` up to `limit` times, yielding each term. The caller holds the JVM lock."""
    # A bound method of pyjnius does not keep its receiver, so `next` is looked up for each call.
    return itertools.islice(iter(lambda: cursor.next(), None), limit)


def compute_contents_fingerprint(reader: JavaObject) -> str:
    """Return a hash of the term statistics of the `contents` field. The caller holds the JVM lock."""
    statistics = []
    if (terms := get_terms(reader, "contents")) is not None:
        statistics += [terms.getDocCount(), terms.getSumDocFreq(), terms.getSumTotalTermFreq()]
        # Different small collections can have equal totals.
        cursor = terms.iterator()
        for term in iter_terms(cursor, FINGERPRINT_TERM_COUNT):
            statistics += [term.toString(), cursor.docFreq(), cursor.totalTermFreq()]
    return hashlib.sha256(repr(statistics).encode()).hexdigest()[:32]


def read_doc_values(reader: JavaObject, field: str, sorted_numbers: DocNumbers) -> list[str] | None:
    """Return the documents' binary doc values as text, or None if `field` has none. A missing value is "".

    This takes one JVM call, and is far faster than reading stored fields.
    """
    if not len(sorted_numbers):
        return []
    with lock_jvm():
        doc_values = load_lucene_class("index.MultiDocValues").getBinaryValues(reader, field)
        if doc_values is None:
            return None
        numbers = load_java_class("java.nio.IntBuffer").wrap(sorted_numbers.tolist(), pass_by_reference=False)
        builder, program = load_java_class("java.lang.StringBuilder")(), _build_doc_values_joiner()
    # The leading NUL also keeps pyjnius from interpreting the first character as a byte-order mark.
    return handles.run(program, doc_values, numbers, builder).split("\0")[1:]


@functools.cache
def _build_doc_values_joiner() -> Handle:
    """Return the program (doc_values, numbers, builder) that joins the values, with a NUL before each."""
    append = "StringBuilder StringBuilder.append(String)"
    _, doc_values, numbers, builder = handles.declare_arguments(4)
    has_value = call("boolean BinaryDocValues.advanceExact(int)", doc_values, call("int IntBuffer.get()", numbers))
    value = handles.decode_utf8(call("BytesRef BinaryDocValues.binaryValue()", doc_values))
    body = handles.make_sequence(
        call(append, builder, handles.make_constant("\0", builder)),
        handles.make_conditional(has_value, call(append, builder, value)),
    )
    _, numbers, builder = handles.declare_arguments(3)
    return handles.make_sequence(
        handles.make_loop(call("int IntBuffer.remaining()", numbers), body),
        call("String StringBuilder.toString()", builder),
    )
