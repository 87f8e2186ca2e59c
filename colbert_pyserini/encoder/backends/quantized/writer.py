"""Quantize a `Network` into a plan and a file of int8 or int16 weights.

A few of a transformer's channels are tens of times larger than the rest, and naive int8 spends its entire range on
them. So each linear layer's input is centered, smoothed (large channels shrink, and their weights grow to match) and
rotated by a Hadamard matrix, which spreads any remaining outlier over its chunk. The weights undo all three.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.linalg import hadamard

from colbert_pyserini.encoder.architectures.network import Attention, FeedForward, Floats, Linear, Network, Norm, Rotary
from colbert_pyserini.encoder.backends.cpu import TorchBackend
from colbert_pyserini.encoder.backends.quantized import plan
from colbert_pyserini.encoder.backends.quantized.plan import BLOCK, CHUNK, TOKENS_PER_TASK
from colbert_pyserini.encoder.checkpoint.model import ColBERTModel
from colbert_pyserini.encoder.sequences import TokenSequence
from colbert_pyserini.utils.files import replace_atomically

_UNLIMITED_RADIUS = 1 << 23  # The radius of global attention.
_HADAMARD = hadamard(CHUNK).astype(np.float32)
_TOKEN_PARTS = BLOCK // TOKENS_PER_TASK


def supports_network(network: Network) -> bool:
    """Return whether the layers' sizes are multiples of a chunk, and a chunk contains one head or two."""
    inner = [len(block.down.weight) for block in network.blocks if isinstance(block, FeedForward)]
    fills_chunks = all(width % CHUNK == 0 for width in (network.width, *inner))
    return fills_chunks and network.width // network.head_count in (CHUNK, CHUNK // 2)


@dataclass(frozen=True)
class _Smoothing:
    center: Floats
    gains: Floats


def write_plan(
    network: Network, model: ColBERTModel, calibration: Sequence[TokenSequence], path: Path, item_size: int
) -> None:
    """Write the plan to `path`, and the weights next to it. `item_size` is the bytes of a weight."""
    samples = _record_inputs(network, model, calibration)
    with replace_atomically(path.with_suffix(".weights")) as temp_path, temp_path.open("wb") as file:
        writer = _PlanWriter(network, samples, file, item_size)
    chunks = max(op["source"] + op["depth"] for op in writer.ops)
    with replace_atomically(path) as temp_path, temp_path.open("wb") as file:
        np.savez(file, ops=np.array(writer.ops), sizes=[network.width, chunks, len(network.projection.bias), item_size])


class _PlanWriter:
    def __init__(
        self, network: Network, samples: dict[torch.nn.Module, Floats], file: BinaryIO, item_size: int
    ) -> None:
        self.ops: list[NDArray[Any]] = []
        self._samples, self._file, self._item_size = samples, file, item_size
        self._head_size = network.width // network.head_count
        self._rotaries: dict[Rotary | None, int] = {None: plan.ABSENT}
        positions = plan.ABSENT if network.position_embeddings is None else self._store(network.position_embeddings)
        self._add_op(plan.EMBED, _TOKEN_PARTS, weights=self._store(network.word_embeddings), positions=positions)
        for block in network.blocks:
            if isinstance(block, Attention):
                self._add_attention(block)
            else:
                self._add_feed_forward(block)
        self._add_norm(network.final_norm, smoothing_gains=plan.ABSENT)
        self._add_projection(network.projection)

    def _add_attention(self, block: Attention) -> None:
        scale = np.float32(math.log2(math.e) / math.sqrt(self._head_size))  # The softmax is in powers of 2.
        query, key = replace(block.query, weight=block.query.weight * scale, bias=block.query.bias * scale), block.key
        if block.rotary is not None:  # Make the two channels of each rotated pair adjacent.
            order = np.arange(len(key.bias)).reshape(-1, 2, self._head_size // 2).swapaxes(1, 2).ravel()
            query, key = _permute_outputs(query, order), _permute_outputs(key, order)
            if block.rotary not in self._rotaries:
                self._rotaries[block.rotary] = self._store(_build_rotary_table(block.rotary))
        qkv = _interleave_layers([query, key, block.value])
        input_smoothing, inner_smoothing = self._fit_smoothing(qkv), self._fit_smoothing(block.output)
        parts = len(key.bias) // CHUNK
        self._add_norm(block.norm, **self._store_smoothing(input_smoothing))
        qkv_fields = self._store_linear(qkv, input_smoothing)
        self._add_op(plan.QUERY_KEY_VALUE, 3 * parts, positions=self._rotaries[block.rotary], **qkv_fields)
        radius = _UNLIMITED_RADIUS if block.radius is None else block.radius
        smoothing_fields = self._store_smoothing(inner_smoothing)
        self._add_op(plan.ATTEND, parts, head_size=self._head_size, radius=radius, **smoothing_fields)
        self._add_op(plan.ADD_RESIDUAL, parts, **self._store_linear(block.output, inner_smoothing))

    def _add_feed_forward(self, block: FeedForward) -> None:
        inner, width = block.down.weight.shape
        up = block.up if block.gate is None else _interleave_layers([block.up, block.gate])
        input_smoothing, inner_smoothing = self._fit_smoothing(up), self._fit_smoothing(block.down)
        self._add_norm(block.norm, **self._store_smoothing(input_smoothing))
        up_fields = self._store_linear(up, input_smoothing) | self._store_smoothing(inner_smoothing)
        self._add_op(plan.EXPAND, inner // CHUNK, gated=block.gate is not None, **up_fields)
        down_fields = self._store_linear(block.down, inner_smoothing)
        self._add_op(plan.ADD_RESIDUAL, width // CHUNK, source=width // CHUNK, **down_fields)

    def _add_norm(self, norm: Norm, **fields: int) -> None:
        fields |= {"gains": self._store(norm.gain), "biases": self._store(norm.shift)}
        self._add_op(
            plan.NORMALIZE, _TOKEN_PARTS, epsilon=norm.epsilon, replaces_residual=norm.replaces_residual, **fields
        )

    def _add_projection(self, layer: Linear) -> None:
        padding = (0, -len(layer.bias) % (CHUNK // 2))
        weight = np.pad(layer.weight, ((0, 0), padding)).reshape(len(layer.weight), -1, CHUNK // 2).swapaxes(0, 1)
        self._add_op(
            plan.PROJECT, _TOKEN_PARTS, weights=self._store(weight), biases=self._store(np.pad(layer.bias, padding))
        )

    def _fit_smoothing(self, layer: Linear) -> _Smoothing:
        sample = self._samples.pop(layer.module)
        # Weight tokens by inverse squared norm: in some layers a few have a thousand times the norm of the others.
        token_weights = 1 / (np.square(sample).sum(axis=1) + 1e-12)
        token_weights = np.minimum(token_weights, np.median(token_weights))
        center = token_weights @ sample / token_weights.sum()
        deviations = np.sqrt(token_weights @ np.square(sample - center) / token_weights.sum())
        deviations = np.maximum(deviations, np.median(deviations))  # A small channel may be larger on other text.
        magnitudes = np.sqrt(np.square(layer.weight).mean(axis=1))
        gains = np.sqrt((magnitudes + 1e-8) / (deviations + 1e-8))
        # An output's weights share one scale, which is used best if their magnitude is equal in every chunk.
        chunk_magnitudes = np.sqrt(np.square(magnitudes / gains).reshape(-1, CHUNK).mean(axis=1)) + 1e-8
        return _Smoothing(center, gains * np.repeat(chunk_magnitudes, CHUNK))

    def _store_smoothing(self, smoothing: _Smoothing) -> dict[str, int]:
        biases = -smoothing.center * smoothing.gains
        return {"smoothing_gains": self._store(smoothing.gains), "smoothing_biases": self._store(biases)}

    def _store_linear(self, layer: Linear, smoothing: _Smoothing) -> dict[str, int]:
        depth, outputs = len(layer.weight) // CHUNK, len(layer.bias)
        weight = _HADAMARD / CHUNK @ (layer.weight / smoothing.gains[:, None]).reshape(depth, CHUNK, outputs)
        integers, scales = round_weights(weight.reshape(-1, outputs), self._item_size)
        return {
            "depth": depth,
            "weights": self._store(pack_weights(integers, self._item_size)),
            "gains": self._store(scales),
            "biases": self._store(layer.bias + smoothing.center @ layer.weight),
        }

    def _store(self, array: NDArray[Any]) -> int:
        array = np.ascontiguousarray(array, np.uint8 if array.dtype == np.uint8 else np.float32)
        start = self._file.seek(-self._file.tell() % 64, 1)
        self._file.write(array.data)
        return start // array.itemsize

    def _add_op(self, opcode: int, parts: int, **fields: float) -> None:
        op = np.zeros((), plan.OP)
        for name, value in {"opcode": opcode, "parts": parts, **fields}.items():
            op[name] = value
        self.ops.append(op)


def round_weights(weight: Floats, item_size: int) -> tuple[Floats, Floats]:
    """Return integers within the plan's bounds, and each output's scale."""
    max_value, max_norm = (
        (plan.INT8_MAX_VALUE, plan.INT8_MAX_NORM) if item_size == 1 else (plan.INT16_MAX_VALUE, plan.INT16_MAX_NORM)
    )
    norms = np.sqrt(np.square(weight).reshape(-1, CHUNK // 2, weight.shape[1]).sum(axis=1).max(axis=0))
    scales = np.maximum(np.abs(weight).max(axis=0) / max_value, norms / max_norm) + 1e-30
    return np.rint(weight / scales), scales


def pack_weights(integers: Floats, item_size: int) -> NDArray[np.uint8]:
    """Rearrange [inputs, outputs] as [output chunk, input chunk, group, output, 4 bytes]."""
    if item_size == 2:
        pairs = (
            np.nan_to_num(integers).reshape(len(integers) // CHUNK, CHUNK // 2, 2, -1, CHUNK).transpose(3, 0, 1, 4, 2)
        )
        return pairs.astype(np.int16, order="C").view(np.uint8)
    stored = (np.nan_to_num(integers) + plan.INT8_MAX_VALUE).astype(np.uint8)
    return stored.reshape(len(integers) // CHUNK, 2, CHUNK // 4, 2, -1, CHUNK).transpose(4, 0, 2, 5, 1, 3)


def _interleave_layers(layers: list[Linear]) -> Linear:
    """Merge layers that have the same input into one, whose output chunks alternate between them."""
    weight, bias = np.hstack([layer.weight for layer in layers]), np.hstack([layer.bias for layer in layers])
    order = np.arange(len(bias)).reshape(len(layers), -1, CHUNK).swapaxes(0, 1).ravel()
    return _permute_outputs(Linear(weight, bias, layers[0].module), order)


def _permute_outputs(layer: Linear, order: NDArray[np.intp]) -> Linear:
    return replace(layer, weight=layer.weight[:, order], bias=layer.bias[order])


def _build_rotary_table(rotary: Rotary) -> Floats:
    """Return [position, cosines then signed sines, chunk], with an extra row for a block's padding token."""
    cosines, sines = np.repeat(rotary.cosines, 2, axis=1), np.repeat(rotary.sines, 2, axis=1)
    sines[:, ::2] *= -1
    return np.pad(np.tile(np.stack([cosines, sines], axis=1), CHUNK // sines.shape[1]), ((0, 1), (0, 0), (0, 0)))


def _record_inputs(
    network: Network, model: ColBERTModel, sequences: Sequence[TokenSequence]
) -> dict[torch.nn.Module, Floats]:
    """Run the model in torch, and return the input rows of each linear layer."""
    rows = defaultdict(list)
    with ExitStack() as hooks:
        for block in network.blocks:
            for layer in (block.query, block.output) if isinstance(block, Attention) else (block.up, block.down):
                add_hook = layer.module.register_forward_pre_hook
                hooks.enter_context(add_hook(lambda module, inputs: rows[module].append(inputs[0][0].numpy().copy())))
        TorchBackend(model).encode_sequences(sequences)
    return {module: np.concatenate(rows.pop(module)) for module in list(rows)}
