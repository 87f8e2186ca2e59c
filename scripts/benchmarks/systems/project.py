"""This package, with default settings."""

import os
import shutil
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

from colbert_pyserini import ColBERTEncoder, ColBERTIndex, ColBERTReranker, ColBERTSearcher, Query, build_index
from colbert_pyserini.kernels import scorer
from colbert_pyserini.search.first_stage import FirstStageRetriever
from colbert_pyserini.store.arrays import release_pages
from colbert_pyserini.store.codec import CENTROID_SHIFT
from colbert_pyserini.store.segment import expand_ranges
from scripts.benchmarks.collection import ReplayEncoder
from scripts.benchmarks.systems import SearchCases
from scripts.benchmarks.timing import JVM_WARM_UP_SECONDS, Timing, time_calls, time_warm_calls, warm_up


def time_bm25(index: Path, queries: list[str], use_lucene_searcher: bool = False) -> Timing:
    """Time BM25's top 1,000 as store rows, optionally through a user's `LuceneSearcher`. Outputs are docids."""
    searcher = None
    if use_lucene_searcher:
        from pyserini.search.lucene import LuceneSearcher

        searcher = LuceneSearcher(str(index / "lucene"))
    colbert_index = ColBERTIndex(index, searcher=searcher)
    retrieve = FirstStageRetriever(colbert_index.first_stage).retrieve
    timing = time_warm_calls(lambda query: retrieve([Query(query)], 1000, None)[0].rows, queries, JVM_WARM_UP_SECONDS)
    return timing.map_outputs(colbert_index.store.docids)


def time_maxsim(index: Path, queries: list[np.ndarray], candidates: list[list[str]], from_disk: bool = False) -> Timing:
    """Time the scoring of each query's candidates. With `from_disk`, the page cache is emptied before each query."""
    colbert_index = ColBERTIndex(index)
    store, score = colbert_index.store, colbert_index.scorer.score
    row_lists, segment = list(map(store.get_rows, candidates)), store.segments[0]

    def time_uncached(query: np.ndarray, rows: np.ndarray) -> float:
        for name in ("heads", "codes"):
            release_pages(segment[name])
            with (store.get_segment_path(0) / f"{name}.bin").open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return time_calls(score, [[query]], [[rows]]).seconds[0]

    score(queries, row_lists)  # The first access to a page is a fault, which a process incurs only once.
    if from_disk:
        return Timing(list(map(time_uncached, queries, row_lists)))
    timing = time_warm_calls(lambda at: next(iter(score([queries[at]], [row_lists[at]]))), range(len(queries)))
    if len(store.segments) == 1 and segment.compressed:
        heads = (
            segment["heads"][expand_ranges(segment["window_starts"], segment.get_windows(rows)[0])[0]]
            for rows in row_lists
        )
        timing.figures["Centroids used"] = int(np.median([len(np.unique(head >> CENTROID_SHIFT)) for head in heads]))
    return timing


def time_maxsim_without_prefetch(index: Path, queries: list[np.ndarray], candidates: list[list[str]]) -> Timing:
    """Time scoring from disk, with each page read when it faults."""
    with mock.patch.object(scorer, "prefetch_if_cold"):
        return time_maxsim(index, queries, candidates, from_disk=True)


def time_encoding(checkpoint: str, queries: list[str], batches: dict[int, list[str]]) -> list[Timing]:
    """Time single queries, then each of `batches`, whose key is its passage length."""
    encoder = ColBERTEncoder(checkpoint)
    timings = [time_warm_calls(lambda query: encoder.encode_queries([query])[0], queries)]
    timings[0].figures["Precision"] = encoder.precision
    for passage_length, texts in batches.items():
        encoder = ColBERTEncoder(checkpoint, passage_length=passage_length)
        encoder.encode_passages(queries[:8], "cut")
        timings.append(time_calls(encoder.encode_passages, [texts], ["cut"]))
    return timings


def time_query(index: Path, queries: list[str], warm_up_seconds: float = JVM_WARM_UP_SECONDS) -> Timing:
    """Time query text to top 10, with the mean time of each stage. With no warm-up, time one pass."""
    reranker = ColBERTReranker(index)
    warm_up(reranker.search, queries, warm_up_seconds)
    reranker.timings.reset()
    timing = time_warm_calls(reranker.search, queries, 0) if warm_up_seconds else time_calls(reranker.search, queries)
    timing.figures = {f"{stage}, mean ms": value for stage, value in reranker.timings.milliseconds().items()}
    return timing.map_outputs(lambda hits: [hit.docid for hit in hits])


def time_search(
    index: Path, queries: list[np.ndarray], cases: SearchCases, warm_up_seconds: float = 0.3
) -> list[Timing]:
    """Time dense search for each of `cases`. Outputs are docids."""
    colbert_index = ColBERTIndex(index)
    searches = [partial(ColBERTSearcher(colbert_index, **options).search, k=k) for k, options in cases]
    timings = [time_warm_calls(search, queries, warm_up_seconds) for search in searches]
    return [timing.map_outputs(lambda hits: [hit.docid for hit in hits]) for timing in timings]


def time_build(fp16_index: Path, passages: dict[str, str], index: Path) -> Timing:
    """Time `build_index` without the encoder and Lucene, after a small build that loads the kernels."""
    build = partial(
        build_index, index=index, encoder=ReplayEncoder(fp16_index, passages), long_passages="cut", bm25=False
    )
    build(list(passages.items())[:600])
    shutil.rmtree(index)
    return Timing(time_calls(build, [passages]).seconds)
