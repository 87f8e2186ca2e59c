"""Batching for a model on a GPU. Small batches replay CUDA graphs, and large ones run on a separate stream."""

from collections.abc import Callable
from functools import partial
from typing import Protocol, override

import numpy as np
import torch

from colbert_pyserini.encoder.architectures import read_network
from colbert_pyserini.encoder.backends.base import EncoderBackend
from colbert_pyserini.encoder.backends.gpu.inputs import InputShape, ModelInputs, pack_inputs, unpack_inputs
from colbert_pyserini.encoder.backends.gpu.padded import PaddedModel
from colbert_pyserini.encoder.checkpoint.model import ColBERTModel
from colbert_pyserini.encoder.sequences import TokenBatch, Vectors
from colbert_pyserini.gpu.checks import assert_within_tolerance
from colbert_pyserini.gpu.graphs import GraphCache, round_up_capacity
from colbert_pyserini.gpu.queries import DeviceQueries
from colbert_pyserini.gpu.stream import GPUMemoryError, Stream, open_stream
from colbert_pyserini.store.segment import expand_ranges

MAX_BATCH_TOKENS = 65_536
MAX_GRAPH_TOKENS = 4_096  # Above this the launch overhead is negligible, and a graph would retain much memory.
_TOLERANCE = 0.03  # A fraction of the vectors' spread. The codec's error is about ten times as large.
_INPUT_DTYPE = np.dtype(np.int32)
_DTYPES = {"fp16": torch.float16, "fp32": torch.float32}


class GPUModel(Protocol):
    """A checkpoint's model whose weights are on a GPU."""

    is_padded: bool
    """Whether the cost of a batch is its number of sequences times its maximum length."""
    description: str

    def __call__(self, inputs: ModelInputs) -> torch.Tensor:
        """Queue the computation of the output tokens' float32 unit vectors."""


class GPUBackend(EncoderBackend):
    """Runs `model`, which is on `device`. `spread` is the typical distance of its vectors from their mean."""

    is_gpu = True

    def __init__(self, model: GPUModel, device: str, precision: str, position_limit: int, spread: float = 1) -> None:
        # Queries share the scorer's stream, so their vectors reach it without synchronization.
        self._query_stream, self._bulk_stream = open_stream(device, "search"), open_stream(device, "encoding")
        self.model, self.device, self.precision = model, str(self._query_stream.device), precision
        self.description = f"{model.description} in {precision} on {self.device}"
        self._position_limit = position_limit
        self.max_batch_tokens, self.max_graph_tokens = MAX_BATCH_TOKENS, MAX_GRAPH_TOKENS
        self.graphs = GraphCache(
            self._query_stream, partial(_run_model, model), partial(compare_vectors, spread=spread)
        )

    def launch_queries(
        self, batch: TokenBatch, starts: np.ndarray, check: Callable[[list[np.ndarray]], None]
    ) -> DeviceQueries:
        """Queue the encoding of queries, and return without waiting. See `DeviceQueries` for `starts` and `check`."""
        vectors = self._launch_graph(batch)
        is_rounded_up = vectors is not None
        if vectors is None:
            vectors = self._launch_batches(self._query_stream, batch, torch.float32)
        return DeviceQueries(self._query_stream, vectors, starts, check, is_rounded_up=is_rounded_up)

    @override
    def encode(self, batch: TokenBatch, *, use_graph: bool = True) -> Vectors:
        stream, vectors = self._query_stream, self._launch_graph(batch) if use_graph else None
        if vectors is None:
            stream, vectors = self._bulk_stream, self._launch_batches(self._bulk_stream, batch, torch.float32)
        with stream:
            wait = stream.fetch(vectors)
        return wait()[: np.count_nonzero(batch.token_mask)]

    def encode_on_device(self, batch: TokenBatch) -> torch.Tensor:
        """Queue the encoding on the stream "encoding", and return the output tokens' fp16 vectors."""
        return self._launch_batches(self._bulk_stream, batch, torch.float16)

    def _get_graph_shape(self, batch: TokenBatch) -> InputShape | None:
        """Return capacities that are rounded up, so that a few graphs serve all small batches; None for a large one."""
        sequence_count, tokens = len(batch.key_counts), round_up_capacity(len(batch.ids))
        max_length = tokens if sequence_count == 1 else round_up_capacity(int(np.diff(batch.starts).max()))
        shape = InputShape(tokens, tokens, round_up_capacity(sequence_count, 1), min(max_length, self._position_limit))
        cost = shape.sequences * shape.max_length if self.model.is_padded else tokens
        return shape if cost <= min(self.max_graph_tokens, self.max_batch_tokens) else None

    def _launch_graph(self, batch: TokenBatch) -> torch.Tensor | None:
        """Return the output vectors followed by padding rows, or None if the batch is too large for a graph."""
        if shape := self._get_graph_shape(batch):
            try:
                with self._query_stream:
                    return self.graphs.run(shape, _pack_batch(self._query_stream, batch, shape)).clone()
            except GPUMemoryError:
                self.max_batch_tokens = min(self.max_batch_tokens, shape.tokens // 2)
        return None

    def _launch_batches(self, stream: Stream, batch: TokenBatch, dtype: torch.dtype) -> torch.Tensor:
        if not self.model.is_padded:
            return self._launch_in_order(stream, batch, dtype)
        order = np.argsort(-np.diff(batch.starts), kind="stable")  # Similar lengths need little padding.
        sorted_batch = batch.select(order)
        vectors = self._launch_in_order(stream, sorted_batch, dtype)
        with stream.acquire():
            return vectors[stream.send(expand_ranges(sorted_batch.get_vector_starts(), order.argsort())[0])]

    def _launch_in_order(self, stream: Stream, batch: TokenBatch, dtype: torch.dtype) -> torch.Tensor:
        lengths, outputs, first = np.diff(batch.starts), [], 0
        with stream.acquire():
            while first < len(lengths):
                end = batch.find_end(first, self.max_batch_tokens)
                if self.model.is_padded:
                    end = min(end, first + max(self.max_batch_tokens // int(lengths[first]), 1))
                part = batch.slice(first, end)
                output_count, max_length = int(np.count_nonzero(part.token_mask)), int(lengths[first:end].max())
                shape = InputShape(len(part.ids), output_count, end - first, max_length)
                try:
                    inputs = _pack_batch(stream, part, shape).to(stream.device, non_blocking=True)
                    outputs.append(_run_model(self.model, shape, inputs).to(dtype))
                    first = end
                except torch.OutOfMemoryError:
                    if shape.sequences == 1:
                        raise
                    self.max_batch_tokens = min(self.max_batch_tokens, shape.tokens // 2)
            return torch.cat(outputs)


def create_backend(
    model: ColBERTModel, layout: str, precision: str, device: str, position_limit: int, spread: float = 1
) -> GPUBackend:
    """Copy `model` to `device`, without any check. `layout` is "packed" or "padded"."""
    stream = open_stream(device, "encoding")
    gpu_model: GPUModel
    with stream.acquire():
        if layout == "packed":
            from colbert_pyserini.encoder.backends.gpu.packed import PackedModel  # Triton may be missing.

            network = read_network(model)
            assert network is not None
            gpu_model = PackedModel(network, stream.device, _DTYPES[precision])
        else:
            gpu_model = PaddedModel(model, stream.device, _DTYPES[precision])
    stream.synchronize()
    return GPUBackend(gpu_model, device, precision, position_limit, spread)


def compare_vectors(actual: np.ndarray, expected: np.ndarray, spread: float) -> None:
    """Raise `ArithmeticError` if any vector is further from the expected one than fp16 rounding explains."""
    assert_within_tolerance(np.linalg.norm(actual - expected, axis=-1), _TOLERANCE * spread)


def _pack_batch(stream: Stream, batch: TokenBatch, shape: InputShape) -> torch.Tensor:
    buffer = stream.allocate_pinned((shape.size,), _INPUT_DTYPE)
    pack_inputs(buffer.numpy(), shape[:3], *batch)
    return buffer


def _run_model(model: GPUModel, shape: InputShape, buffer: torch.Tensor) -> torch.Tensor:
    return model(unpack_inputs(buffer, shape))
