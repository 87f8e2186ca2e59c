"""Top-k search that returns Pyserini's hits as document numbers, without loading stored fields.

Lucene orders equal scores by document number, and Pyserini by docid. Comparing docids during collection is slow, so
`collect_hits` or `collect_batch_hits` fetches some extra hits, and `select_top_hits` then breaks ties by docid.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from colbert_pyserini.lucene import handles
from colbert_pyserini.lucene.bitsets import DocumentBitSet
from colbert_pyserini.lucene.handles import Handle, call, declare_arguments, get_handle, make_constant, run
from colbert_pyserini.lucene.index_reader import DocNumbers
from colbert_pyserini.lucene.jvm import (
    JavaObject,
    cast,
    load_anserini_class,
    load_java_class,
    load_lucene_class,
    lock_jvm,
)
from colbert_pyserini.lucene.queries import RERANK, get_query_generator
from colbert_pyserini.utils.parallel import get_available_core_count

type Scores = NDArray[np.float32]
type Hits = tuple[DocNumbers, Scores]
type ReadDocids = Callable[[DocNumbers], list[str]]

_SEARCH = "TopDocs IndexSearcher.search(Query, int)"
_NO_MORE_DOCS = 2**31 - 1


def collect_hits(searcher: JavaObject, query: JavaObject, doc_filter: DocumentBitSet | None, count: int) -> Hits:
    """Return the top `count` hits of any Lucene `query` within `doc_filter`, with ties in Lucene's order."""
    if doc_filter is None:
        top_docs = run(get_handle(_SEARCH), searcher, query, count)
    else:
        top_docs = _search_with_filter(searcher, query, doc_filter, count)
    with lock_jvm():
        buffer = load_java_class("java.nio.ByteBuffer").allocate(4 + 8 * count)
        run(_build_hits_writer(), top_docs, buffer)
        return _parse_hits(handles.from_buffer(buffer), 1)[0]


def _search_with_filter(searcher: JavaObject, query: JavaObject, doc_filter: DocumentBitSet, count: int) -> JavaObject:
    # Lucene has no public query for a set of document numbers, but a scorer accepts one as the live documents.
    score = get_handle("int BulkScorer.score(LeafCollector, Bits, int, int)")
    with lock_jvm():
        weight = searcher.createWeight(searcher.rewrite(query), load_lucene_class("search.ScoreMode").TOP_SCORES, 1.0)
        collector = load_lucene_class("search.TopScoreDocCollectorManager")(count, count).newCollector()
        collector = cast(collector, "org.apache.lucene.search.TopDocsCollector")
    for leaf, bits in doc_filter.java_bit_sets:
        with lock_jvm():
            scorer, leaf_collector = weight.bulkScorer(leaf), collector.getLeafCollector(leaf)
        if scorer is not None:
            run(score, scorer, leaf_collector, bits, 0, _NO_MORE_DOCS)
    with lock_jvm():
        return collector.topDocs()


def collect_batch_hits(searcher: JavaObject, analyzer: JavaObject, texts: Sequence[str], count: int) -> list[Hits]:
    """Return the top `count` hits of each text's bag-of-words query, with ties in Lucene's order.

    The batch is one call into the JVM, which runs the queries on all cores without the GIL.
    """
    is_parallel, output_size = len(texts) > 1 and get_available_core_count() > 1, len(texts) * (4 + 8 * count)
    header = count.to_bytes(4) + is_parallel.to_bytes(4) + output_size.to_bytes(4)
    # pyjnius passes a string several times faster than an array of bytes. Latin-1 maps each byte to one character.
    request = (header + handles.pack_list(list(map(str.encode, texts)))).decode("latin-1")
    return _parse_hits(run(_build_batch_program(), request, searcher, analyzer).tostring(), len(texts))


def get_fetch_count(k: int) -> int:
    """Return how many hits to collect for the top `k`, including extra ones for ties at rank `k`."""
    return k + k // 8 + 32


def select_top_hits(
    hits: Hits, refetch: Callable[[int], Hits], k: int, read_docids: ReadDocids, *, ordered: bool, deduplicate: bool
) -> Hits:
    """Return the top `k` hits by descending score. Ties at rank `k` are broken by docid, as in Pyserini.

    `hits` are the top `get_fetch_count(k)`, and `refetch(count)` returns more if the ties extend beyond them. `ordered`
    orders all ties by docid and rounds the scores. `deduplicate` keeps only the best hit of each docid.
    """
    count = get_fetch_count(k)
    while True:
        numbers, scores = _drop_duplicates(read_docids, *hits) if deduplicate else hits
        if len(hits[1]) < count or (len(scores) >= k and hits[1].item(-1) < scores.item(k - 1)):
            break
        hits = refetch(count := count * 4)
    if len(scores) > k and (cutoff_score := scores.item(k - 1)) == scores.item(k):
        tied = (scores == cutoff_score).nonzero()[0]
        start, end = tied.item(0), tied.item(-1) + 1
        # Python orders strings by code point, which is the order of the UTF-8 bytes that Lucene compares.
        docids = read_docids(tied_numbers := numbers[start:end])
        numbers[start:k] = tied_numbers[sorted(range(end - start), key=docids.__getitem__)[: k - start]]
    numbers, scores = numbers[:k], scores[:k]
    if ordered:
        _sort_ties_by_docid(read_docids, numbers, scores)
        scores = _adjust_scores(scores)
    return numbers, scores


def _drop_duplicates(read_docids: ReadDocids, numbers: DocNumbers, scores: Scores) -> Hits:
    docids = read_docids(numbers)
    if len(set(docids)) == len(docids):
        return numbers, scores
    first_indexes = sorted({docid: index for index, docid in reversed(list(enumerate(docids)))}.values())
    return numbers[first_indexes], scores[first_indexes]


def _sort_ties_by_docid(read_docids: ReadDocids, numbers: DocNumbers, scores: Scores) -> None:
    equals_previous = np.zeros(len(scores) + 1, bool)
    equals_previous[1:-1] = scores[:-1] == scores[1:]
    if len(tied := (equals_previous[:-1] | equals_previous[1:]).nonzero()[0]):
        docids = read_docids(numbers[tied])
        by_docid = tied[sorted(range(len(docids)), key=docids.__getitem__)]
        numbers[tied] = numbers[by_docid[(-scores[by_docid]).argsort(kind="stable")]]


def _adjust_scores(scores: Scores) -> Scores:
    """Round descending scores to four decimals and perturb ties, with the Anserini class that Pyserini uses."""
    if not len(scores):
        return scores
    with lock_jvm():
        adjuster, scored_docs = (
            load_anserini_class("rerank.lib.ScoreTiesAdjusterReranker")(),
            load_anserini_class("search.ScoredDocs")(),
        )
        buffer = load_java_class("java.nio.FloatBuffer").wrap(scores.tolist(), pass_by_reference=False)
        return np.array(run(_build_score_adjuster(), adjuster, scored_docs, buffer, None), dtype=np.float32)


def _parse_hits(data: bytes, list_count: int) -> list[Hits]:
    """Return the `list_count` consecutive lists of hits that `_build_hits_writer` wrote."""
    integers, hit_lists, start = np.frombuffer(data, ">i4").astype(np.int32), [], 1
    floats = integers.view(np.float32)
    for _ in range(list_count):
        end = start + 2 * integers.item(start - 1)
        hit_lists.append((integers[start:end:2], floats[start + 1 : end : 2]))
        start = end + 1
    return hit_lists


# The programs that run inside the JVM


@functools.cache
def _build_batch_program() -> Handle:
    """Return the program (request, searcher, analyzer) that decodes a request and returns its hits as bytes."""
    with lock_jvm():
        request, searcher, analyzer = declare_arguments(3)
        jobs = call("new ArrayList(int)", make_constant(handles.box_integer(64), request))
        header = [handles.read_int(request)] * 3
        search_buffer = call(_build_batch_search(), request, searcher, analyzer, jobs, *header)
        data = call("byte[] String.getBytes(String)", request, make_constant("ISO-8859-1", request))
        return call(search_buffer, call("static ByteBuffer ByteBuffer.wrap(byte[])", data), searcher, analyzer)


def _build_batch_search() -> Handle:
    """Return the program that reads each text of a buffer into a job, and maps a search over a stream of the jobs."""

    def add_job(text: Handle, jobs: Handle, *shared_arguments: Handle) -> Handle:
        job = handles.collect_array(*shared_arguments, handles.decode_utf8(text))
        return call("boolean List.add(Object)", jobs, job)

    buffer, searcher, analyzer, jobs, count, parallel_flag, output_size = declare_arguments(7)
    is_parallel = call("boolean Object.equals(Object)", parallel_flag, make_constant(handles.box_integer(1), jobs))
    spliterator = call("Spliterator List.spliterator()", jobs)
    stream = call("static Stream StreamSupport.stream(Spliterator, boolean)", spliterator, is_parallel)
    results = call("Stream Stream.map(Function)", stream, handles.make_function(_build_text_search(), jobs))
    output = call("static ByteBuffer ByteBuffer.allocate(int)", output_size)
    return handles.make_sequence(
        call(handles.make_list_reader(5, add_job), buffer, jobs, searcher, analyzer, count),
        call(_build_results_writer(), call("Object[] Stream.toArray()", results), output),
    )


def _build_text_search() -> Handle:
    """Return the program that searches for one text's bag-of-words query, and returns a `TopDocs`."""
    searcher, analyzer, count, text = declare_arguments(4)
    generator, field = make_constant(get_query_generator(), text), make_constant("contents", text)
    query = call("Query QueryGenerator.buildQuery(String, Analyzer, String)", generator, field, analyzer, text)
    return call(_SEARCH, searcher, query, count)


def _build_results_writer() -> Handle:
    """Return the program (results, output) that writes the hits of each `TopDocs`, and returns the bytes."""
    index, results, output = declare_arguments(3)
    body = call(_build_hits_writer(), handles.get_element("Object[]", results, index), output)
    results, output = declare_arguments(2)
    loop = handles.make_loop(handles.get_length("Object[]", results), body)
    return handles.make_sequence(loop, call("byte[] ByteBuffer.array()", output))


@functools.cache
def _build_hits_writer() -> Handle:
    """Return the program (top_docs, buffer) that writes the hit count, then each hit's number and score."""
    get_hits, put_int = "get ScoreDoc[] TopDocs.scoreDocs", "ByteBuffer ByteBuffer.putInt(int)"
    index, top_docs, buffer = declare_arguments(3)
    hit = handles.get_element("ScoreDoc[]", call(get_hits, top_docs), index)
    body = handles.make_sequence(
        call(put_int, buffer, call("get int ScoreDoc.doc", hit)),
        call("ByteBuffer ByteBuffer.putFloat(float)", buffer, call("get float ScoreDoc.score", hit)),
    )
    top_docs, buffer = declare_arguments(2)
    count = handles.get_length("ScoreDoc[]", call(get_hits, top_docs))
    program = handles.make_sequence(call(put_int, buffer, count), handles.make_loop(count, body))
    return handles.compile_separately(program)


@functools.cache
def _build_score_adjuster() -> Handle:
    """Return the program that sets the fields of `scored_docs` that the adjuster reads, and returns its scores."""
    adjuster, scored_docs, buffer, context = declare_arguments(4)
    scores = call("float[] FloatBuffer.array()", buffer)
    null_documents = handles.allocate_array("Document[]", handles.get_length("float[]", scores))
    return handles.make_sequence(
        call("set float[] ScoredDocs.scores", scored_docs, scores),
        call("set Document[] ScoredDocs.lucene_documents", scored_docs, null_documents),
        call("get float[] ScoredDocs.scores", call(RERANK, adjuster, scored_docs, context)),
    )
