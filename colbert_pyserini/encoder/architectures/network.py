"""A transformer encoder as NumPy arrays, in a form that fits every supported architecture.

Each token has a residual stream, which starts as its embedding. Each block normalizes the residual, computes attention
or a feed-forward layer from the result, and adds that to the residual.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from colbert_pyserini.encoder.checkpoint.model import ColBERTModel

type Floats = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Linear:
    """The affine map `x @ weight + bias`."""

    weight: Floats
    """[inputs, outputs]."""
    bias: Floats
    module: torch.nn.Module
    """The source module, whose inputs calibration records."""

    def split(self, parts: int) -> list["Linear"]:
        """Split the outputs into `parts` layers of equal size."""
        pairs = zip(np.hsplit(self.weight, parts), np.split(self.bias, parts), strict=True)
        return [Linear(weight, bias, self.module) for weight, bias in pairs]


@dataclass(frozen=True)
class Norm:
    """A layer normalization."""

    gain: Floats
    shift: Floats
    epsilon: float
    replaces_residual: bool
    """True in BERT. In ModernBERT the normalized values are only the block's input."""


@dataclass(frozen=True, eq=False)
class Rotary:
    """A rotary embedding: the cosines and sines of the angles, [positions, head size / 2]."""

    cosines: Floats
    sines: Floats


@dataclass(frozen=True)
class Attention:
    """A multi-head self-attention block."""

    norm: Norm
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    rotary: Rotary | None = None
    radius: int | None = None
    """In local attention, the maximum distance between a query and a key."""


@dataclass(frozen=True)
class FeedForward:
    """down(gelu(up(x))), or with a gate (GeGLU), down(gelu(up(x)) * gate(x))."""

    norm: Norm
    up: Linear
    gate: Linear | None
    down: Linear


@dataclass(frozen=True)
class Network:
    """The embeddings, the blocks in order, and the projection to token vectors."""

    word_embeddings: Floats
    position_embeddings: Floats | None
    head_count: int
    blocks: list[Attention | FeedForward]
    final_norm: Norm
    projection: Linear

    @property
    def width(self) -> int:
        return self.word_embeddings.shape[1]


def read_linear(module: torch.nn.Module) -> Linear:
    """Convert a `torch.nn.Linear`."""
    return Linear(module.weight.numpy().T, _read_bias(module), module)


def read_norm(module: torch.nn.Module, *, replaces_residual: bool) -> Norm:
    """Convert a `torch.nn.LayerNorm`."""
    return Norm(module.weight.numpy(), _read_bias(module), module.eps, replaces_residual)


def read_projection(model: ColBERTModel, width: int) -> Linear:
    """Collapse the projection's linear layers into one, by applying them to a basis."""
    offset = model.project(torch.zeros(width))
    scale = 1024  # So that subtracting a large offset loses no precision.
    weight = (model.project(scale * torch.eye(width)) - offset) / scale
    return Linear(weight.numpy(), offset.numpy(), model.projections)


def _read_bias(module: torch.nn.Module) -> Floats:
    return np.zeros(len(module.weight), np.float32) if module.bias is None else module.bias.numpy()
