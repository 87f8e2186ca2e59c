"""The cost of individual features: call styles, filters, feedback, on-demand encoding, Ray and `compare`."""

import itertools
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from colbert_pyserini import BM25Searcher, ColBERTIndex, ColBERTReranker, ColBERTSearcher, Hit, read_topics, write_run
from colbert_pyserini.lucene import LuceneIndex, update_index
from colbert_pyserini.records import Passage
from scripts.benchmarks.collection import build_once
from scripts.benchmarks.environments import CLI_COMMAND, ENVIRONMENTS, time_command
from scripts.benchmarks.registry import register
from scripts.benchmarks.results import Row
from scripts.benchmarks.synthetic import MS_MARCO_PASSAGE_COUNT
from scripts.benchmarks.timing import JVM_WARM_UP_SECONDS, Timing, time_calls, time_interleaved, warm_up
from scripts.benchmarks.workload import POOL, Workload

SEARCHERS = {"Re-ranker": ColBERTReranker, "Dense": ColBERTSearcher}


@register("wide", is_default=True)
def measure_call_styles(workload: Workload, *, collection: str = POOL, batch: int = 200) -> Iterator[Row]:
    """Time each way to call the re-ranker: on text, hits or docids; singly, in a batch, or as a command."""
    index = workload.load_collection(collection).index_path
    reranker = ColBERTReranker(index)
    queries = workload.ms_marco_queries[: workload.select(batch, smoke=3)]
    hits = list(BM25Searcher(reranker.index).stream(queries, 1000))
    qids = list(map(str, range(len(queries))))
    docids = [[hit.docid for hit in ranking] for ranking in hits]
    calls: dict[str, Callable[[int], object]] = {
        "search": lambda k: [reranker.search(query, k) for query in queries],
        "rerank on hits": lambda k: list(map(partial(reranker.rerank, k=k), queries, hits)),
        "rerank on docids": lambda k: list(map(partial(reranker.rerank, k=k), queries, docids)),
        "batch_search": partial(reranker.batch_search, queries, qids),
        "batch_rerank on hits": partial(reranker.batch_rerank, queries, qids, hits),
        "batch_rerank on docids": partial(reranker.batch_rerank, queries, qids, docids),
    }
    warm_up(reranker.search, queries, JVM_WARM_UP_SECONDS)
    for k, name in itertools.product((10, 1000), calls):
        reranker.timings.reset()
        figures = {"Call": name, "k": k, "ms per query": time_calls(calls[name], [k]).median_ms / len(queries)}
        yield Row(figures | reranker.timings.milliseconds())
    (topics := workload.directory / "topics.json").write_text(json.dumps(dict(zip(qids, queries, strict=True))))
    for k in (10, 1000):
        arguments = "--index", index, "--topics", topics, "--output", topics.with_name("wide.trec"), "--hits", k
        timing = time_command([*CLI_COMMAND, "search", *arguments], warm_up_count=0)
        yield Row({"Call": "search --topics", "k": k, "ms per query": timing.median_ms / len(queries)})


@register("filters")
def measure_filters(workload: Workload) -> Iterator[Row]:
    """Time BM25's top 1,000 of a million synthetic passages, with a new `where` filter for each query."""
    random, tenants = np.random.default_rng(0), [f"t{number}" for number in range(1_000)]
    weights = 1 / np.arange(30, 100_000)  # Zipf's law, without the 30 most frequent words, which BM25 drops.

    def generate_texts(count: int, length: int) -> Iterator[str]:
        word_ids = random.choice(len(weights), (count, length), p=weights / weights.sum())
        return (" ".join(f"w{word_id}" for word_id in row.tolist()) for row in word_ids)

    def generate_passages() -> Iterator[Passage]:
        for row, text in enumerate(generate_texts(workload.select(1_000_000, smoke=1_000), 30)):
            metadata = {"tenant": tenants[random.integers(len(tenants))], "time": random.random()}
            yield Passage(str(row), text, metadata=metadata)

    def create_filters(fraction: float) -> dict[str, Any]:
        start = random.uniform(0, 1 - fraction)
        allowed = random.choice(tenants, round(fraction * len(tenants)), replace=False).tolist()
        return {
            "No filter": None,
            "`$in`": {"tenant": {"$in": allowed}},
            "A range": {"time": {"$gte": start, "$lt": start + fraction}},
        }

    path = build_once(workload.directory / "filters", lambda path: update_index(path, None, add=generate_passages()))
    with LuceneIndex(path) as index:

        def search(name: str, job: tuple[str, dict[str, Any]]) -> object:
            query, filters = job
            return index.search(query, 1000, filters[name] and index.match_where(filters[name]))

        for fraction in (0.001, 0.1, 0.9):
            for _ in range(2):  # The first pass is a warm-up. Repeating its filters would hit caches.
                jobs = [(query, create_filters(fraction)) for query in generate_texts(workload.select(100, smoke=2), 4)]
                figures = {f"{name}, ms": time_calls(partial(search, name), jobs).median_ms for name in jobs[0][1]}
            yield Row({"The filter allows": f"{100 * fraction:g}%"} | figures)


@register("feedback-costs")
def measure_feedback_costs(workload: Workload) -> Iterator[Row]:
    """Time query text to top 10, without and with pseudo-relevance feedback."""
    for collection in map(workload.load_collection, (POOL, "scifact")):
        for name, searcher_class in SEARCHERS.items():
            searches = {prf: searcher_class(collection.index, prf=prf).search for prf in (False, True)}
            base, prf = time_interleaved(searches, collection.queries[:43]).values()
            figures = {
                "Without, ms": base.median_ms,
                "With, ms": prf.median_ms,
                "Ratio": prf.median_ms / base.median_ms,
            }
            yield Row({"Collection": collection.name, "Searcher": name} | figures)


@register("on-demand")
def measure_on_demand(workload: Workload) -> Iterator[Row]:
    """Time on-demand re-ranking: of cached passages against a built index, of new ones against the encoder."""
    pool, encoder = workload.pool, workload.pool.index.encoder
    open_cache = partial(ColBERTReranker.on_demand, pool.index_path / "lucene")
    with tempfile.TemporaryDirectory(dir=workload.directory) as directory:
        with open_cache(Path(directory, "full"), encoder=pool.replay_encoder, long_passages="cut") as reranker:
            batches = itertools.batched(pool.docids, workload.select(10, smoke=200))
            additions = time_calls(partial(reranker.rerank, pool.query_vectors[0]), batches)
        yield Row({"Measure": "An addition without encoding, median ms", "Value": additions.median_ms}, "new")
        rerankers = {
            "A built index, compressed": ColBERTReranker(pool.index),
            "A built index in fp16": ColBERTReranker(pool.open_store(pool.fp16_path)),
            "On demand, all cached": open_cache(Path(directory, "full"), encoder=encoder),
        }
        singles = time_interleaved({name: item.search for name, item in rerankers.items()}, pool.queries, 3)
        batch_calls = {name: partial(item.batch_search, pool.queries) for name, item in rerankers.items()}
        batched = time_interleaved(batch_calls, [list(pool.topics)], 3)
        for name in rerankers:
            batch_ms = batched[name].median_ms / len(pool.queries)
            yield Row({"Vectors from": name, "One query, ms": singles[name].median_ms, "Each of a batch, ms": batch_ms})
        with open_cache(Path(directory, "empty"), encoder=encoder, depth=100) as reranker:
            reranker.rerank("warm-up", cached := pool.docids[:2])
            encoder_ms = search_ms = 0.0
            for query, candidates in zip(pool.queries[:3], pool.candidates, strict=False):
                texts = [pool.passages[docid] for docid in candidates[:100] if docid not in cached]
                cached += candidates[:100]
                encoder_ms += time_calls(encoder.encode_passages, [texts]).median_ms
                search_ms += time_calls(reranker.search, [query]).median_ms
        yield Row({"Measure": "100 new candidates, over encoding them", "Value": search_ms / encoder_ms}, "new")


@contextmanager
def _start_two_nodes() -> Iterator[str]:
    """Yield the address of a loopback Ray cluster whose two nodes have half of the cores each."""
    from ray.cluster_utils import Cluster

    from colbert_pyserini.distributed.session import NO_TPU, restrict_to_loopback

    with restrict_to_loopback():
        cluster, cores = Cluster(), sorted(os.sched_getaffinity(0))
        try:
            for node_cores in np.array_split(cores, 2):
                os.sched_setaffinity(0, node_cores.tolist())  # The node's processes inherit it.
                cluster.add_node(num_cpus=len(node_cores), include_dashboard=False, resources=dict(NO_TPU))
            os.sched_setaffinity(0, cores)
            yield cluster.address
        finally:
            cluster.shutdown()


def _create_cluster_jobs(index: ColBERTIndex, queries: list[np.ndarray]) -> dict[str, Callable[[int], list[Hit]]]:
    reranker = ColBERTReranker(index)
    dense = ColBERTSearcher(index)
    exhaustive = ColBERTSearcher(index, exhaustive=True)
    random, rows = np.random.default_rng(0), index.store.get_live_rows()
    candidates = [index.store.docids(random.choice(rows, min(1000, len(rows)), replace=False)) for _ in queries]
    first_and_last = index.store.docids(rows[[0, -1]])
    return {
        "Re-rank one passage on each node": lambda at: reranker.rerank(queries[at], first_and_last),
        "Re-rank 1,000": lambda at: reranker.rerank(queries[at], candidates[at], 10),
        "Dense top 10": lambda at: dense.search(queries[at]),
    } | ({"Exhaustive top 10": lambda at: exhaustive.search(queries[at])} if len(rows) <= 100_000 else {})


@register("cluster")
def measure_cluster(workload: Workload, *, index: Path | None = None, topics: str | None = None) -> Iterator[Row]:
    """Measure the latency that Ray adds on two local nodes, without the encoder and BM25. It needs Linux."""
    index = index or workload.pool.index_path
    texts = list(read_topics(topics).values()) if topics else workload.pool.queries
    local_index = ColBERTIndex(index)
    queries = local_index.encoder.encode_queries(texts[:40])
    with _start_two_nodes() as address, closing(ColBERTIndex(index, ray=address)) as ray_index:
        local_jobs = _create_cluster_jobs(local_index, queries)
        ray_jobs = _create_cluster_jobs(ray_index, queries)
        for name in local_jobs:
            calls = {"local": local_jobs[name], "ray": ray_jobs[name]}
            local, ray = time_interleaved(calls, range(len(queries)), 3).values()
            if local.outputs != ray.outputs:
                raise RuntimeError(f"{name}: the hits on Ray differ from those of one process.")
            added = Timing(np.subtract(ray.seconds, local.seconds).tolist()).summarize()
            start = time.process_time()
            time_calls(ray_jobs[name], range(len(queries)))
            figures = {"Work": name, "One process, ms": local.median_ms, "On Ray, ms": ray.median_ms}
            figures |= {"Added, median ms": added["Median ms"], "Added, p95 ms": added["p95 ms"]}
            yield Row(figures | {"Driver's CPU, ms": 1000 * (time.process_time() - start) / len(queries)})


@register("compare", is_default=True)
def measure_compare(workload: Workload) -> Iterator[Row]:
    """Time `compare` against ranx and ir_measures, as whole processes, on two runs of 7,000 x 1,000 hits."""
    random, measures = np.random.default_rng(0), ["nDCG@10", "RR@10", "AP", "R@1000"]
    # A judged passage may have any rank, so every ranking must be read to its end.
    query_count = workload.select(7_000, smoke=5)
    pools = dict(enumerate(random.choice(MS_MARCO_PASSAGE_COUNT, 1_250, replace=False) for _ in range(query_count)))

    def create_ranking(docids: np.ndarray) -> list[Hit]:
        scores = np.sort(random.uniform(5, 30, 1_000))[::-1].tolist()
        return list(map(Hit, map(str, random.permutation(docids)[:1_000].tolist()), scores))

    with tempfile.TemporaryDirectory() as directory:
        qrels, *runs = paths = [Path(directory, name) for name in ("qrels.txt", "a.trec", "b.trec")]
        lines = (f"{qid} 0 {docid} {random.integers(1, 4)}\n" for qid in pools for docid in pools[qid][:3])
        qrels.write_text("".join(lines))
        for run in runs:
            write_run(run, ((str(qid), create_ranking(pool)) for qid, pool in pools.items()))
        options = "--format", "json", "--measures", ",".join(measures), "--qrels"
        timings = {"compare": time_command([*CLI_COMMAND, "compare", *options, *paths])}
        report = json.loads(timings["compare"].outputs[0])
        means = [[values[name] for name in measures] for values in report["means"].values()]
        script = [*ENVIRONMENTS["evaluators"].get_python(), "-m", "scripts.benchmarks.systems.evaluators"]
        for tool in ("ranx", "ir_measures"):
            timings[tool] = time_command([*script, tool, *paths])
            np.testing.assert_allclose(json.loads(timings[tool].outputs[0]), means, rtol=0, atol=1e-9)
    for tool, timing in timings.items():
        figures = {"Seconds": timing.seconds[0], "Ratio": timing.median_ms / timings["compare"].median_ms}
        yield Row({"Tool": tool} | figures | {"Peak GiB": timing.peak_megabytes * 1e6 / 2**30})
