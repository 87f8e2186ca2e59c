"""Sets of documents as bit sets, laid out so that they pass into and out of the JVM as one block of bytes."""

import functools

import numpy as np
from numpy.typing import NDArray

from colbert_pyserini.errors import InputError
from colbert_pyserini.lucene import handles
from colbert_pyserini.lucene.handles import Handle, call, declare_arguments, run
from colbert_pyserini.lucene.index_reader import list_segments
from colbert_pyserini.lucene.jvm import JavaObject, attach_thread, load_java_class, load_lucene_class, lock_jvm

type Words = NDArray[np.uint64]

_AS_LONG_BUFFER = "LongBuffer ByteBuffer.asLongBuffer()"
_GET_WORDS = "long[] FixedBitSet.getBits()"


class BitSetLayout:
    """One bit for each document of a commit, in 64-bit words as in `FixedBitSet`. Each segment starts a new word."""

    def __init__(self, reader: JavaObject, commit_id: str) -> None:
        self._reader, self.commit_id = reader, commit_id
        with lock_jvm():
            self._segments = list_segments(reader)
            self._doc_counts = [segment.maxDoc() for _, segment in self._segments]
        self._word_starts = np.cumsum([0, *(-(-count // 64) for count in self._doc_counts)])

    @functools.cached_property
    def live_docs(self) -> "DocumentBitSet":
        """The documents that are not deleted."""
        bit_set = self.from_mask(np.ones(sum(self._doc_counts), bool))
        with lock_jvm():
            for start, (_, segment) in zip(self._word_starts, self._segments, strict=False):
                if (live_docs := segment.getLiveDocs()) is not None:
                    words = np.array(load_lucene_class("util.FixedBitSet").copyOf(live_docs).getBits(), np.int64)
                    bit_set.words[start:][: len(words)] = words.view(np.uint64)
        return bit_set

    def collect_matches(self, weight: JavaObject) -> Words:
        """Return the documents that a query's `Weight` matches, including deleted ones."""
        with attach_thread():
            with lock_jvm():
                program, leaves = _build_matches_writer(), self._reader.leaves()
                buffer = load_java_class("java.nio.ByteBuffer").allocate(8 * int(self._word_starts[-1]))
            run(program, leaves, weight, run(handles.get_handle(_AS_LONG_BUFFER), buffer))
            return np.frombuffer(handles.from_buffer(buffer), ">u8").astype(np.uint64)

    def from_mask(self, mask: NDArray[np.bool_]) -> "DocumentBitSet":
        """Return the bit set for a mask over document numbers."""
        packed, doc_base = np.zeros(8 * self._word_starts[-1], np.uint8), 0
        for start, count in zip(self._word_starts, self._doc_counts, strict=False):
            segment_bits = np.packbits(mask[doc_base : doc_base + count], bitorder="little")
            packed[8 * start :][: len(segment_bits)] = segment_bits
            doc_base += count
        return DocumentBitSet(self, packed.view("<u8"))

    def to_mask(self, words: Words) -> NDArray[np.bool_]:
        """Return `words` as a mask over document numbers."""
        packed = words.astype("<u8", copy=False).view(np.uint8)
        segments = zip(self._word_starts, self._doc_counts, strict=False)
        bits = [np.unpackbits(packed[8 * start :], count=count, bitorder="little") for start, count in segments]
        return np.concatenate([np.empty(0, np.uint8), *bits]).view(bool)

    def to_java(self, words: Words) -> list[tuple[JavaObject, JavaObject]]:
        """Return the `LeafReaderContext` and `FixedBitSet` of each segment in which `words` has a bit set."""
        with lock_jvm():
            program, starts, bit_sets = _build_bit_set_reader(), self._word_starts, []
            for (leaf, _), start, stop in zip(self._segments, starts, starts[1:], strict=False):
                if (segment_words := words[start:stop]).any():
                    buffer = handles.to_buffer(segment_words.astype(">u8").tobytes())
                    bit_sets.append((leaf, run(program, leaf, buffer)))
        return bit_sets


class DocumentBitSet:
    """A set of documents of one commit. It can filter any number of searches of that commit."""

    def __init__(self, layout: BitSetLayout, words: Words) -> None:
        self._layout, self.words, self.commit_id = layout, words, layout.commit_id

    def __and__(self, other: "DocumentBitSet") -> "DocumentBitSet":
        self.check_commit(other.commit_id)
        return DocumentBitSet(self._layout, self.words & other.words)

    def check_commit(self, commit_id: str) -> None:
        """Raise InputError unless this set belongs to the commit `commit_id`."""
        if commit_id != self.commit_id:
            raise InputError("This filter was prepared for another commit of the index: prepare it again.")

    @functools.cached_property
    def mask(self) -> NDArray[np.bool_]:
        """For each document number, whether it is in the set."""
        return self._layout.to_mask(self.words)

    @functools.cached_property
    def java_bit_sets(self) -> list[tuple[JavaObject, JavaObject]]:
        """The set as `BitSetLayout.to_java` returns it."""
        return self._layout.to_java(self.words)


def _allocate_bit_set(leaf: Handle) -> Handle:
    doc_count = call("int LeafReader.maxDoc()", call("LeafReader LeafReaderContext.reader()", leaf))
    return call("new FixedBitSet(int)", doc_count)


@functools.cache
def _build_bit_set_reader() -> Handle:
    """Return the program (leaf, buffer) that returns the segment's `FixedBitSet`, filled from the buffer."""
    bits, buffer = declare_arguments(2)
    fill = call("LongBuffer LongBuffer.get(long[])", call(_AS_LONG_BUFFER, buffer), call(_GET_WORDS, bits))
    leaf, buffer = declare_arguments(2)
    return call(handles.make_sequence(fill, bits), _allocate_bit_set(leaf), buffer)


@functools.cache
def _build_matches_writer() -> Handle:
    """Return the program (leaves, weight, output) that writes the words of each segment's matching documents."""
    scorer, bits, output = declare_arguments(3)
    set_bits = call("void FixedBitSet.or(DocIdSetIterator)", bits, call("DocIdSetIterator Scorer.iterator()", scorer))
    write_segment = handles.make_sequence(
        handles.make_conditional(call("static boolean Objects.nonNull(Object)", scorer), set_bits),
        call("LongBuffer LongBuffer.put(long[])", output, call(_GET_WORDS, bits)),
    )
    index, leaves, weight, output = declare_arguments(4)
    leaf = call("Object List.get(int)", leaves, index)
    scorer = call("Scorer Weight.scorer(LeafReaderContext)", weight, leaf)
    leaf_count = call("int List.size()", declare_arguments(3)[0])
    return handles.make_loop(leaf_count, call(write_segment, scorer, _allocate_bit_set(leaf), output))
