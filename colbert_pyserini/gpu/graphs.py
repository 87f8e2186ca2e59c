"""Replaying a function's kernels as one CUDA graph, which saves the host hundreds of launches."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch

from colbert_pyserini.gpu.checks import run_check
from colbert_pyserini.gpu.stream import Stream

MAX_GRAPHS = 64


def round_up_capacity(count: int, minimum: int = 32) -> int:
    """Return `count` rounded up to a power of two, at least `minimum`, so that a few graphs serve all input sizes."""
    return max(1 << (count - 1).bit_length(), minimum)


class _Graph(NamedTuple):
    inputs: list[torch.Tensor]
    output: torch.Tensor
    replay: Callable[[], None]


class GraphCache:
    """A cache of CUDA graphs of `function(key, *inputs)`, one for each key, which must determine the input shapes.

    A stream's graphs share memory, so an output is valid only until the next run. `function` must also accept zeros.
    `compare` raises if a replay's output differs too much from the eager output.
    """

    def __init__(
        self, stream: Stream, function: Callable[..., torch.Tensor], compare: Callable[[np.ndarray, np.ndarray], None]
    ) -> None:
        self._stream, self._function, self._compare = stream, function, compare
        self._graphs: dict[Hashable, _Graph] = {}
        self.is_capture_enabled = stream.is_cuda

    def __len__(self) -> int:
        return len(self._graphs)

    def clear(self) -> None:
        """Free all graphs."""
        self._graphs.clear()

    def run(self, key: Any, *inputs: torch.Tensor) -> torch.Tensor:
        """Queue the function on `inputs`, which are in pinned or device memory. The caller has entered the stream."""
        if graph := self._graphs.get(key):
            return _replay(graph, inputs)
        with self._stream.acquire():
            if self.is_capture_enabled and len(self._graphs) < MAX_GRAPHS:
                # Capture fails for a model that synchronizes with the host, which a graph cannot replay.
                self.is_capture_enabled = run_check(
                    "A CUDA graph", lambda: self._add_graph(key, inputs), fallback="eager launches"
                )
            return _replay(graph, inputs) if (graph := self._graphs.get(key)) else self._run_eagerly(key, inputs)

    def _run_eagerly(self, key: Any, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        return self._function(key, *(tensor.to(self._stream.device, non_blocking=True) for tensor in inputs))

    def _add_graph(self, key: Any, inputs: Sequence[torch.Tensor]) -> None:
        """Capture a graph on zeros and verify it on `inputs`, which detects values that the capture made constant."""
        # The eager run is also the warm-up, in which libraries compile and initialise.
        expected = self._stream.fetch(self._run_eagerly(key, inputs))()
        graph = self._capture(key, [torch.zeros_like(tensor, device=self._stream.device) for tensor in inputs])
        self._compare(self._stream.fetch(_replay(graph, inputs))(), expected)
        self._graphs[key] = graph

    def _capture(self, key: Any, buffers: list[torch.Tensor]) -> _Graph:
        # `torch.cuda.graph` would synchronize the device, and stay on its stream if the capture failed.
        graph, live_graphs = torch.cuda.CUDAGraph(), list(self._stream.graphs)
        pool = live_graphs[0].pool() if live_graphs else torch.cuda.graph_pool_handle()
        with torch.cuda.stream(self._stream.capture_stream):
            # One pool for all graphs: they share cuBLAS's workspace, which torch frees when any of them is freed.
            # Relaxed, since other threads keep using the GPU, and the garbage collector may free an old graph.
            graph.capture_begin(pool=pool, capture_error_mode="relaxed")
            try:
                output = self._function(key, *buffers)
            finally:
                _end_capture(graph, self._stream.device, pool)
        self._stream.graphs.add(graph)
        return _Graph(buffers, output, graph.replay)


def _end_capture(graph: torch.cuda.CUDAGraph, device: torch.device, pool: tuple[int, int]) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # After an invalid capture, torch leaves its allocator recording, and would refuse later captures into the pool.
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(device.index, pool)
        raise


def _replay(graph: _Graph, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
    for buffer, tensor in zip(graph.inputs, inputs, strict=True):
        buffer.copy_(tensor, non_blocking=True)
    graph.replay()
    return graph.output
