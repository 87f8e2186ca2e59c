"""The provider of the GPU back ends, which are checked against the CPU each time that they are opened."""

from typing import Literal, override

import numpy as np

from colbert_pyserini.encoder.backends.accuracy import load_samples, measure_spread
from colbert_pyserini.encoder.backends.base import BackendError, BackendProvider, BackendRequest, EncoderBackend
from colbert_pyserini.encoder.backends.cpu import TorchBackend
from colbert_pyserini.encoder.sequences import TokenBatch
from colbert_pyserini.gpu.checks import run_check
from colbert_pyserini.gpu.device import supports_triton


class GPUProvider(BackendProvider):
    """The padded layout supports every checkpoint. The packed one needs Triton and a known architecture."""

    is_gpu = True

    def __init__(self, layout: Literal["packed", "padded"], precision: Literal["fp16", "fp32"]) -> None:
        self.name, self.layout, self.precision = f"the {layout} {precision} encoder", layout, precision

    @override
    def find_limitation(self, request: BackendRequest) -> str | None:
        from colbert_pyserini.encoder.architectures import read_network

        if self.layout == "padded":
            return None
        if not supports_triton(request.device):
            return "this GPU is too old for the Triton kernels"
        return None if read_network(request.checkpoint.load().model) else "not implemented for this architecture"

    @override
    def open(self, request: BackendRequest, fallback: BackendProvider | None) -> EncoderBackend:
        from colbert_pyserini.encoder.backends.gpu.backend import GPUBackend, compare_vectors, create_backend

        checkpoint, device = request.checkpoint.load(), request.device
        model, position_limit = checkpoint.model, checkpoint.settings.position_limit
        queries, passages = load_samples(checkpoint, "validation")
        batch = TokenBatch.from_sequences([*queries[:2], passages[0], passages[-1]])
        expected = TorchBackend(model).encode(batch)
        spread = measure_spread(expected)
        backend: GPUBackend

        def create_and_check_sequences() -> None:
            nonlocal backend
            backend = create_backend(model, self.layout, self.precision, device, position_limit, spread)
            actual = [backend.encode(sequence, use_graph=False) for sequence in batch.split(1)]
            compare_vectors(np.concatenate(actual), expected, spread)

        def check_batch() -> None:
            compare_vectors(backend.encode(batch, use_graph=False), expected, spread)

        fallback_name = None if fallback is None else fallback.name if fallback.is_gpu else "the CPU"
        if not run_check(f"{self.name.capitalize()} on {device}", create_and_check_sequences, fallback=fallback_name):
            raise BackendError("it failed its check")
        if not run_check(f"A batch of texts on {device}", check_batch, fallback="one text at a time"):
            backend.max_batch_tokens = 1
        return backend
