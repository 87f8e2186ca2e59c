"""A `Network` on a GPU with no padding: cuBLAS computes the matrix products, and Triton kernels the rest."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from colbert_pyserini.encoder.architectures.network import Attention, FeedForward, Linear, Network, Norm, Rotary
from colbert_pyserini.encoder.backends.gpu.inputs import ModelInputs
from colbert_pyserini.gpu import transformer_kernels as kernels
from colbert_pyserini.gpu.tiles import require_triton

type _Linear = tuple[torch.Tensor, torch.Tensor | None]
"""A weight [outputs, inputs], and its bias unless that is zero."""
type _Norm = tuple[torch.Tensor, torch.Tensor, float, bool]


class _PackedBlock(NamedTuple):
    """`contract(f(expand(norm(x))))`, where f is attention or an activation."""

    norm: _Norm
    expand: _Linear
    contract: _Linear
    is_attention: bool
    rotary: torch.Tensor | None = None
    radius: int | None = None
    is_gated: bool = False


class PackedModel:
    """Maps `ModelInputs` to the float32 unit vectors of the output tokens. It never waits for the GPU."""

    is_padded = False
    description = "packed Triton kernels"

    def __init__(self, network: Network, device: torch.device, dtype: torch.dtype) -> None:
        require_triton(device)

        def upload(array: np.ndarray, dtype: torch.dtype = dtype) -> torch.Tensor:
            return torch.tensor(array, device=device).to(dtype).contiguous()

        def upload_linear(*layers: Linear) -> _Linear:
            bias = np.concatenate([layer.bias for layer in layers])
            return torch.cat([upload(layer.weight.T) for layer in layers]), upload(bias) if bias.any() else None

        def upload_norm(norm: Norm) -> _Norm:
            gain, shift = upload(norm.gain, torch.float32), upload(norm.shift, torch.float32)
            return gain, shift, norm.epsilon, norm.replaces_residual

        @cache
        def upload_rotary(rotary: Rotary) -> torch.Tensor:
            return upload(np.hstack([rotary.cosines, rotary.cosines, -rotary.sines, rotary.sines]), torch.float32)

        def upload_block(block: Attention | FeedForward) -> _PackedBlock:
            norm = upload_norm(block.norm)
            if isinstance(block, Attention):
                qkv, rotary = upload_linear(block.query, block.key, block.value), block.rotary
                return _PackedBlock(
                    norm, qkv, upload_linear(block.output), True, rotary and upload_rotary(rotary), block.radius
                )
            up = upload_linear(block.up, block.gate) if block.gate else upload_linear(block.up)
            return _PackedBlock(norm, up, upload_linear(block.down), False, is_gated=block.gate is not None)

        self._head_count, self._word_embeddings = network.head_count, upload(network.word_embeddings)
        self._position_embeddings = None if network.position_embeddings is None else upload(network.position_embeddings)
        self._blocks, self._final_norm = list(map(upload_block, network.blocks)), upload_norm(network.final_norm)
        # The bias is added in fp32: if the vectors lie in a narrow cone, it is far larger than their differences.
        self._projection = upload(network.projection.weight.T), upload(network.projection.bias, torch.float32)

    def __call__(self, inputs: ModelInputs) -> torch.Tensor:
        """Queue the forward pass."""
        linear = torch.nn.functional.linear
        update = self._word_embeddings.index_select(0, inputs.ids)
        residual = (
            None if self._position_embeddings is None else self._position_embeddings.index_select(0, inputs.positions)
        )
        sequences = inputs.starts, inputs.key_counts, inputs.max_length
        for block in self._blocks:
            hidden, residual = kernels.add_layer_norm(update, residual, *block.norm)
            hidden = linear(hidden, *block.expand)
            if block.is_attention:
                hidden = kernels.compute_attention(hidden, *sequences, self._head_count, block.rotary, block.radius)
            else:
                hidden = kernels.apply_gelu(hidden, block.is_gated)
            update = linear(hidden, *block.contract)
        hidden, _ = kernels.add_layer_norm(update, residual, *self._final_norm)
        weight, bias = self._projection
        return kernels.normalize_rows(linear(hidden, weight), inputs.output_indexes, bias)
