"""Training the codec and compressing vectors on a GPU, on a separate stream from the encoder's."""

import logging
from collections.abc import Callable, Sequence
from typing import override

import numpy as np
import torch

from colbert_pyserini.gpu.checks import assert_within_tolerance, run_check
from colbert_pyserini.gpu.stream import Stream, open_stream
from colbert_pyserini.store.backend import CPU, Array, ArrayBackend, VectorGroups, pad_vectors
from colbert_pyserini.store.codec import decode_vectors
from colbert_pyserini.store.training import Codec, Compressor, train_codec

log = logging.getLogger(__name__)

_CHECK_VECTOR_COUNT, _CHECK_GROUP_COUNT = 2_048, 4
_MAX_TRAINING_LOSS_RATIO = 1.15  # Two random seedings on so few vectors differ by a few percent.
_TRAINING_LOSS_MARGIN = 0.03  # For repetitive vectors, whose loss is near zero and depends on the seeding.
_TRAINING_MEMORY_FACTOR = 14  # Training's peak, in float32 copies and temporaries, over the size of its fp16 sample.

type CodecWork[T] = Callable[[ArrayBackend, Array, np.ndarray], T]
"""A function of a back end, vectors and their token ids."""


class TorchArrayBackend(ArrayBackend):
    """The GPU back end, whose methods must be called within `stream`. The constructor raises if Triton cannot run."""

    xp = torch
    block_size = 1 << 18

    def __init__(self, stream: Stream) -> None:
        from colbert_pyserini.gpu import kmeans, nearest_kernel, tiles

        tiles.require_triton(stream.device)
        self._stream, self._kmeans, self._kernel = stream, kmeans, nearest_kernel

    @override
    def to_device(self, array: Array) -> Array:
        return array if isinstance(array, torch.Tensor) else self._stream.send(array)

    @override
    def to_host(self, array: Array) -> np.ndarray:
        return self._stream.fetch(array)() if isinstance(array, torch.Tensor) else array

    @override
    def gather_padded(self, vectors: Array, indexes: Array, code_bytes: int) -> Array:
        rows, padding = vectors[self.to_device(indexes)].float(), -vectors.shape[1] % code_bytes
        return torch.nn.functional.pad(rows, (0, padding)) if padding else rows

    @override
    def map_blocks[T](self, function: Callable[[slice], T], count: int) -> list[T]:
        return [function(slice(first, first + self.block_size)) for first in range(0, count or 1, self.block_size)]

    @override
    def dot_rows(self, left: Array, right: Array) -> Array:
        return (left * right).sum(1)  # torch's einsum would make a matrix product of each pair.

    @override
    def find_nearest_centres(self, points: Array, centres: Array, firsts: Array, ends: Array) -> Array:
        return self._kernel.find_nearest_centres(points, centres, firsts, ends)

    @override
    def find_nearest_codewords(self, points: Array, codewords: Array) -> Array:
        return self._kernel.find_nearest_codewords(points, codewords)

    @override
    def move_codewords(self, points: Array, codes: Array, codewords: Array) -> None:
        subspaces, count, size = codewords.shape
        indexes = (codes + count * torch.arange(subspaces, device=codes.device)).flatten()
        with_ones = torch.nn.functional.pad(points.reshape(-1, size), (0, 1), value=1)
        sums, members = self._kmeans.sum_by_index(with_ones, indexes, subspaces * count).split([size, 1], dim=1)
        codewords.copy_(torch.where(members > 0, sums / members, codewords.view(-1, size)).view_as(codewords))

    @override
    def cluster_groups(self, vectors: Array, groups: VectorGroups, code_bytes: int, unit: int) -> np.ndarray:
        points = self.gather_padded(vectors, groups.members, code_bytes)
        centres = self._kmeans.cluster_groups(points, groups, self.to_device) if len(points) else points
        return self.to_host((centres * unit).round().to(torch.int8))


class GPUCodecRunner:
    """Runs codec work on `device`, or on the CPU if the GPU fails its check or is out of memory.

    Vectors may be arrays, or tensors on `device` whose computation is complete. If `fallback` is None, a failed check
    raises `SetupError`.
    """

    def __init__(self, device: str, code_bytes: int, fallback: str | None) -> None:
        self._stream, self._encoding_stream = open_stream(device, "compression"), open_stream(device, "encoding")
        self._code_bytes, self._fallback = code_bytes, fallback
        self._backend: TorchArrayBackend | None = None
        self._has_passed_check: bool | None = None

    def run[T](self, work: CodecWork[T], vectors: Array, token_ids: np.ndarray) -> T:
        """Return the result of `work`, which must not contain tensors."""
        device = self._stream.device
        with self._stream:
            if self._has_passed_check is None:
                sample = self.copy_to_host(vectors[:_CHECK_VECTOR_COUNT]), token_ids[:_CHECK_VECTOR_COUNT]
                self._has_passed_check = run_check(
                    f"Compression on {device}", lambda: self._check_against_cpu(*sample), fallback=self._fallback
                )
        if self._has_passed_check and self._backend:
            try:
                with self._stream.acquire():
                    return work(self._backend, vectors, token_ids)
            except MemoryError:
                log.info("%s is out of memory, so this compression step runs on the CPU.", device)
        return work(CPU, self.copy_to_host(vectors), token_ids)

    def copy_to_host(self, vectors: Array) -> np.ndarray:
        """Return `vectors`, a tensor or an array, as an array."""
        with self._stream:
            return vectors.cpu().numpy() if isinstance(vectors, torch.Tensor) else vectors

    def concatenate(self, parts: Sequence[torch.Tensor], indexes: np.ndarray | None = None) -> torch.Tensor:
        """Return the encoder's outputs, or the rows at `indexes` among them, as one tensor. Waits for the encoder."""
        with self._encoding_stream.acquire():
            vectors = torch.cat(list(parts)) if len(parts) > 1 else parts[0]
            vectors = vectors if indexes is None else vectors[self._encoding_stream.send(indexes)]
        self._encoding_stream.synchronize()
        return vectors

    def is_finite(self, vectors: torch.Tensor) -> bool:
        """Return whether all values are finite, by testing their sum: no sum of unit vectors overflows fp32."""
        with self._stream.acquire():
            return bool(vectors.sum(dtype=torch.float32).isfinite())

    def can_retain(self, byte_count: int) -> bool:
        """Return whether a training sample of `byte_count` can stay on the GPU and leave enough memory to train."""
        return _TRAINING_MEMORY_FACTOR * byte_count <= self._stream.get_free_bytes()

    def _check_against_cpu(self, vectors: np.ndarray, token_ids: np.ndarray) -> None:
        """Compare reconstruction losses with the CPU's. The codes themselves differ, from rounding and seeding."""
        self._backend = backend = TorchArrayBackend(self._stream)
        groups = token_ids % _CHECK_GROUP_COUNT  # So that each has several centroids to learn and to choose from.

        def measure_losses(codec: Codec, backend: ArrayBackend) -> np.ndarray:
            heads, codes, _ = Compressor(codec, backend).compress(vectors, groups)
            decoded = decode_vectors(heads, codes, codec.centroids, codec.codewords, codec.scale)
            return np.linalg.norm(decoded - pad_vectors(vectors, self._code_bytes), axis=1)

        expected = measure_losses(codec := train_codec(vectors, groups, self._code_bytes, len(vectors)), CPU)
        with self._stream.acquire():
            extra_losses = measure_losses(codec, backend) - expected
            trained_losses = measure_losses(train_codec(vectors, groups, self._code_bytes, len(vectors), backend), CPU)
        assert_within_tolerance(extra_losses, expected.max() / 2 + 1e-3)
        assert_within_tolerance(extra_losses.mean(keepdims=True), expected.mean() / 100 + 1e-4)
        if len(vectors) == _CHECK_VECTOR_COUNT:  # With fewer, the random seeding dominates the loss.
            assert_within_tolerance(
                trained_losses.mean(keepdims=True), _MAX_TRAINING_LOSS_RATIO * expected.mean() + _TRAINING_LOSS_MARGIN
            )
