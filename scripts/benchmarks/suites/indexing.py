"""Building and importing an index."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from colbert_pyserini import import_index
from scripts.benchmarks.baselines import DENSE_SYSTEMS, PROJECT, get_system_index
from scripts.benchmarks.environments import run_system
from scripts.benchmarks.metrics import compute_ndcg, compute_score_error
from scripts.benchmarks.registry import register
from scripts.benchmarks.results import Row
from scripts.benchmarks.timing import time_calls
from scripts.benchmarks.workload import Workload


@register("compress", is_default=True)
def measure_compression(workload: Workload, *, rebuild: bool = False) -> Iterator[Row]:
    """Time codec training and compression of the pool's vectors. Baselines are timed again only with --rebuild."""
    builds = {name: get_system_index(workload.pool, name, rebuild or name == PROJECT)[1] for name in DENSE_SYSTEMS}
    for system, figures in builds.items():
        yield Row({"System": system} | figures | {"Ratio": figures["Seconds"] / builds[PROJECT]["Seconds"]})


@register("import", is_default=True)
def measure_import(workload: Workload) -> Iterator[Row]:
    """Import PLAID's index of the pool, and measure the error of its scores on BM25's candidates."""
    pool, (source, _) = workload.pool, get_system_index(workload.pool, "PLAID")
    plaid = run_system("plaid:time_maxsim", index=source, queries=pool.query_vectors, candidates=pool.candidate_rows)
    with tempfile.TemporaryDirectory(dir=workload.directory) as index:
        timing = time_calls(import_index, [source], [index], [pool.passages])
        scores = run_system(
            "project:time_maxsim", index=Path(index), queries=pool.query_vectors, candidates=pool.candidates
        )
    run = pool.rank_candidates(scores.outputs)
    figures = {"Seconds": timing.seconds[0], "Bytes per vector": timing.outputs[0].store_bytes_per_vector}
    for name, reference in (("PLAID", pool.rank_candidates(plaid.outputs)), ("exact", pool.exact_candidate_run)):
        figures[f"Score error against {name}"] = compute_score_error(run, reference)
    yield Row(figures | {"nDCG@10": compute_ndcg(run, pool.qrels)})


@register("scale")
def measure_build_scale(workload: Workload, *, passages: int | None = None) -> Iterator[Row]:
    """Time each stage of a large build, with a table lookup in place of the encoder."""
    for count in [passages] if passages else workload.select([100_000, 1_000_000], smoke=[2_000]):
        timing = run_system("stubs:time_build_stages", passage_count=count, directory=workload.directory)
        totals = {
            "All, s": timing.seconds[0],
            "Peak GB": timing.peak_megabytes / 1e3,
            "Load average": os.getloadavg()[0],
        }
        yield Row({"Passages": count} | timing.figures | totals)


# Single-threaded, so that all work is done by threads whose CPU time can be read.
@register("host-work", environment={"TOKENIZERS_PARALLELISM": "false"})
def measure_host_work(workload: Workload, *, passages: int = 200_000) -> Iterator[Row]:
    """Measure the host's CPU time in a GPU build and search, with the GPU's calls stubbed out."""
    job = {"checkpoint": workload.checkpoint, "texts": list(workload.pool.passages.values())}
    queries = workload.ms_marco_queries[: workload.select(None, smoke=3)]
    count = workload.select(passages, smoke=2_000)
    for name, seconds in run_system("stubs:measure_host_seconds", 1, count=count, queries=queries, **job).items():
        yield Row({"Work": name, "CPU time, µs": 1e6 * seconds})


@register("compile-kernels", environment={"TRITON_INTERPRET": "0"})
def measure_kernel_resources(workload: Workload, *, architectures: str = "80,90") -> Iterator[Row]:
    """Compile each Triton kernel without a GPU, and report its registers and shared memory."""
    from scripts.benchmarks.systems.gpu_compiler import LAUNCHERS, compile_kernels

    for architecture in map(int, architectures.split(",")):
        for case, launch in LAUNCHERS.items():
            yield from (Row({"Case": case} | usage) for usage in compile_kernels(architecture, launch))
