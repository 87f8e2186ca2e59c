"""MaxSim kernels on a GPU. Each `prepare_` function returns a call that scores `rows` of a store for all `queries`."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from colbert_pyserini.gpu import triton_kernel
from colbert_pyserini.gpu.scorer import GPUScorer
from colbert_pyserini.gpu.segment import PairTensors, QueryTensors
from colbert_pyserini.store.codec import CENTROID_SHIFT, CENTROID_UNIT
from colbert_pyserini.store.segment import expand_ranges
from colbert_pyserini.store.snapshot import Store
from scripts.benchmarks.timing import time_repeats


def time_kernel(launch: Callable[[], object], device: str) -> float:
    """Return the median milliseconds by the GPU's clock, with its L2 cache flushed before each launch."""
    if device == "cpu":
        return time_repeats(launch).median_ms
    from triton.testing import do_bench

    launch()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # A graph's time excludes the Python that launches it.
        launch()
    return do_bench(graph.replay, return_mode="median")


def count_min_bytes(store: Store, rows: np.ndarray) -> int:
    """Return the size of each head, code and distinct centroid of `rows`, which any kernel must read once."""
    (segment,) = store.segments
    heads = segment["heads"][expand_ranges(segment["window_starts"], rows)[0]]
    centroid_bytes = len(np.unique(heads >> CENTROID_SHIFT)) * segment["centroids"].shape[1]
    return heads.nbytes + len(heads) * segment["codes"].shape[1] + centroid_bytes


def prepare_triton(store: Store, rows: np.ndarray, queries: torch.Tensor) -> Callable[[], object]:
    """Prepare this package's kernel."""
    scorer = GPUScorer(store, "triton", queries.device.type, None)
    scorer.prepare()
    to_device, (count, length, _) = partial(torch.tensor, device=queries.device), queries.shape
    batch = QueryTensors(queries.flatten(0, 1), to_device(length * np.arange(count + 1)))
    pairs = PairTensors(to_device(np.arange(count).repeat(len(rows))), to_device(np.tile(rows, count)))
    scores = torch.empty(count * len(rows), device=queries.device)
    return lambda: triton_kernel.score_pairs(batch, pairs, scorer.resident_segments, scores)


def prepare_late_interaction_kernels(store: Store, rows: np.ndarray, queries: torch.Tensor) -> Callable[[], object]:
    """Prepare its 2-bit kernel on the same centroids and lengths, with the candidates gathered beforehand."""
    from late_interaction_kernels.plaid import maxsim_residual_varlen

    (segment,), to_device = store.segments, partial(torch.tensor, device=queries.device)
    positions, starts = expand_ranges(segment["window_starts"], rows)
    return partial(
        maxsim_residual_varlen,
        queries.half(),
        to_device((segment["heads"][positions] >> CENTROID_SHIFT).astype(np.int32)),
        torch.randint(256, (len(positions), queries.shape[-1] // 4), dtype=torch.uint8, device=queries.device),
        to_device(starts.astype(np.int32)),
        to_device(segment["centroids"] / CENTROID_UNIT).half(),
        to_device([-0.05, -0.015, 0.015, 0.05]),
        nbits=2,
        max_seqlen_d=int(np.diff(starts).max()),
    )


def prepare_flash_maxsim(store: Store, rows: np.ndarray, queries: torch.Tensor, packed: bool) -> Callable[[], object]:
    """Prepare it on fp16 vectors of the same lengths: padded, or packed, which takes one query at a time."""
    from flash_maxsim import flash_maxsim_batched, flash_maxsim_packed

    to_device, queries = partial(torch.tensor, dtype=torch.int32, device=queries.device), queries.half()
    starts = expand_ranges(store.segments[0]["window_starts"], rows)[1]
    max_length = int(np.diff(starts).max())
    shape = (int(starts[-1]),) if packed else (len(rows), max_length)
    passages = torch.randn(*shape, queries.shape[-1], device=queries.device).half()
    if not packed:
        return partial(flash_maxsim_batched, queries, passages, to_device(np.diff(starts)), pad_lq=False)
    device_starts = to_device(starts)
    return lambda: [flash_maxsim_packed(query, passages, device_starts, max_length) for query in queries]


BASELINES: dict[str, Callable[[Store, np.ndarray, torch.Tensor], Callable[[], object]]] = {
    "late-interaction-kernels": prepare_late_interaction_kernels,
    "flash-maxsim, padded": partial(prepare_flash_maxsim, packed=False),
    "flash-maxsim, packed": partial(prepare_flash_maxsim, packed=True),
}
