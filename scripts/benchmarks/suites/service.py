"""The HTTP service, on loopback."""

import itertools
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import msgspec
import numpy as np
import psutil

from colbert_pyserini import ColBERTEncoder, Hit, read_topics, rerank_texts
from colbert_pyserini.search.presets import SEARCHERS
from colbert_pyserini.search.searcher import Searcher
from colbert_pyserini.serve import Access, SearchSettings, Server, text_batching
from colbert_pyserini.serve.access import TOKEN_VARIABLE
from scripts.benchmarks.environments import CLI_COMMAND, run_system
from scripts.benchmarks.http_load import Connection, format_request, send_requests, start_client_processes
from scripts.benchmarks.registry import register
from scripts.benchmarks.results import Row, check_target
from scripts.benchmarks.timing import Timing, time_interleaved, time_warm_calls
from scripts.benchmarks.workload import POOL, Workload


@register("rerank-texts")
def measure_text_reranking(workload: Workload) -> Iterator[Row]:
    """Time the re-ranking of 20 texts for each of 5 queries, over HTTP and in Python, against PyLate."""
    pool, encoder = workload.pool, ColBERTEncoder(workload.checkpoint)
    jobs = list(zip(pool.queries[:5], map(list, itertools.batched(pool.passages.values(), 20)), strict=False))
    baseline = run_system("pylate:time_reranking", checkpoint=workload.checkpoint, requests=jobs)
    with (
        Server(None, Access(port=0), SearchSettings({"encoder": encoder})).in_background() as url,
        Connection(url) as client,
    ):

        def rerank_over_http(job: tuple[str, list[str]]) -> int:
            body = client.fetch(format_request("POST", "/v2/rerank", {"query": job[0], "documents": job[1]}))
            return msgspec.json.decode(body)["results"][0]["index"]

        calls = {"HTTP": rerank_over_http, "Python": lambda job: int(rerank_texts(*job, encoder=encoder)[0].docid)}
        timings = time_interleaved(calls, jobs) | {"PyLate": baseline}
    for system, timing in timings.items():
        ratios = np.divide(baseline.seconds, timing.seconds)
        matches = np.equal(timing.outputs, baseline.outputs)
        figures = {"Min speedup": ratios.min(), "Max speedup": ratios.max(), "Same best text": matches.mean()}
        yield Row({"System": system, "Texts/s": 20_000 / timing.median_ms} | figures)


@contextmanager
def _start_server(index: str) -> Iterator[tuple[str, psutil.Process]]:
    environment = {name: value for name, value in os.environ.items() if name != TOKEN_VARIABLE}
    command = [*CLI_COMMAND, "serve", "--index", index, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
        try:
            for line in server.stderr or ():
                sys.stderr.write(line)
                if match := re.search(r"http://127\.0\.0\.1:\d+", line):
                    break
            else:
                raise RuntimeError("The server exited before it printed its URL.")
            threading.Thread(target=sys.stderr.writelines, args=[server.stderr], daemon=True).start()
            yield match[0], psutil.Process(server.pid)
        finally:
            server.terminate()


@register("serve-load")
def measure_service_load(
    workload: Workload,
    *,
    index: str = "",
    topics: str = "",
    mode: str = "rerank",
    k: int = 10,
    clients: int = 32,
    seconds: float = 300,
) -> Iterator[Row]:
    """Measure one client's overhead over the Python call, then throughput and memory with many clients."""
    index, seconds = index or str(workload.pool.index_path), workload.select(seconds, smoke=1)
    queries = list(dict.fromkeys(read_topics(topics).values() if topics else workload.ms_marco_queries))
    searcher_class: Any = SEARCHERS[mode]
    queries, searcher = queries[: workload.select(256, smoke=clients)], searcher_class(index)
    if not 1 <= clients <= len(queries):
        raise ValueError(f"--clients must be from 1 to the number of distinct queries, {len(queries)}; got {clients}.")
    requests = {query: format_request("GET", "/search", {"query": query, "mode": mode, "k": k}) for query in queries}
    expected = {requests[query]: msgspec.json.encode({"hits": searcher.search(query, k)}) for query in queries}

    def measure_batch_rate() -> float:
        timing = time_warm_calls(lambda batch: searcher.batch_search(batch, batch, k), [queries] * 3)
        return 1000 * len(queries) / timing.mean_ms

    with _start_server(index) as (url, server):
        with Connection(url) as client:
            calls = {
                "Python": lambda query: searcher.search(query, k),
                "HTTP": lambda query: client.fetch(requests[query]),
            }
            python, http = time_interleaved(calls, queries).values()
        added_ms = 1000 * np.median(np.subtract(http.seconds, python.seconds))
        yield check_target("Added to one client's query, median ms", added_ms, maximum=2)
        rate_before, start, latencies, memory_sizes = measure_batch_rate(), time.perf_counter(), [], []
        for _ in range(10):
            latencies += send_requests(url, list(expected), clients, seconds / 10, expected)
            memory_sizes.append(server.memory_info().rss)
        rate = len(latencies) / (time.perf_counter() - start)
        yield check_target(f"{clients} clients: requests/s", rate)
        batch_rate = (rate_before + measure_batch_rate()) / 2
        yield check_target("Fraction of the rate of batch_search", rate / batch_rate, minimum=0.9)
    yield check_target("Median ms", Timing(latencies).median_ms)
    yield check_target("99th percentile ms", 1000 * float(np.percentile(latencies, 99)))
    yield check_target("Memory growth after the first fifth", memory_sizes[-1] / memory_sizes[1] - 1, maximum=0.05)


@register("serve-overhead")
def measure_service_overhead(workload: Workload, *, clients: int = 64, seconds: float = 5) -> Iterator[Row]:
    """Measure the service's own CPU time per request, with a stub that sleeps in place of the batch calls."""
    query = "what is the average temperature of the sea"
    index = workload.load_collection(POOL, step=50).index_path
    text = "The temperature of the sea depends on the latitude, the season and the depth at which it is measured. " * 3
    hits = [Hit(str(7_000_000 + rank), 25 - rank / 7) for rank in range(10)]
    device_lock = threading.Lock()
    rerank_body = {"query": query, "documents": [text] * 10}
    requests = {
        "`GET /search`, 10 hits": format_request("GET", "/search", {"query": query, "k": 10}),
        "`POST /search`, 10 hits": format_request("POST", "/search", {"query": query, "k": 10}),
        "`POST /v2/rerank`, 10 documents": format_request("POST", "/v2/rerank", rerank_body),
    }

    def simulate_batch(queries: Sequence[object], result: object) -> list[object]:
        with device_lock:  # One batch at a time, without the GIL: 0.6 ms, and 0.09 ms for each query.
            time.sleep((0.6 + 0.09 * len(queries)) / 1000)
        return [result] * len(queries)

    def score_texts(queries: Sequence[str], _: object, token_counts: Any) -> list[object]:
        token_counts.queries[query], token_counts.passages[text] = 32, 60
        return simulate_batch(queries, [hit.score for hit in hits])

    encoder = ColBERTEncoder(workload.checkpoint)
    with (
        mock.patch.object(text_batching, "CPU_BATCH_CHARACTERS", text_batching.GPU_BATCH_CHARACTERS),
        Server(index, Access(port=0), SearchSettings({"encoder": encoder})).in_background() as url,
        start_client_processes(1) as client_process,
        mock.patch.object(Searcher, "stream", lambda _, queries, *args, **kwargs: simulate_batch(queries, hits)),
        mock.patch.object(encoder, "score_texts", score_texts),
    ):
        for name, request in requests.items():
            for duration in (0.5, workload.select(seconds, smoke=0.1)):  # The first is a warm-up.
                start = time.process_time()
                count = len(client_process.submit(send_requests, url, [request] * clients, clients, duration).result())
            yield Row({"Request": name, "CPU time per request, µs": 1e6 * (time.process_time() - start) / count})
