"""A batch of token sequences as one int32 array, so that a single copy sends it to the GPU."""

from typing import NamedTuple

import numpy as np
import torch

from colbert_pyserini.utils.jit import kernel


class InputShape(NamedTuple):
    """The capacities of a batch. Padding tokens have id 0, and padding sequences are empty."""

    tokens: int
    output_tokens: int
    sequences: int
    max_length: int

    @property
    def size(self) -> int:
        return 2 * self.tokens + self.output_tokens + 2 * self.sequences + 1


class ModelInputs(NamedTuple):
    """A batch on the GPU. Sequence i spans the tokens from `starts[i]` to `starts[i + 1]`."""

    ids: torch.Tensor
    positions: torch.Tensor
    """Each token's position in its sequence."""
    output_indexes: torch.Tensor
    """The tokens whose vectors are returned."""
    starts: torch.Tensor
    key_counts: torch.Tensor
    """For each sequence, the number of leading tokens that are attention keys."""
    max_length: int


def unpack_inputs(buffer: torch.Tensor, shape: InputShape) -> ModelInputs:
    """Return views of a buffer that `pack_inputs` has filled."""
    sizes = [shape.tokens, shape.tokens, shape.output_tokens, shape.sequences + 1, shape.sequences]
    return ModelInputs(*buffer.split(sizes), max_length=shape.max_length)  # type: ignore[misc]


@kernel
def pack_inputs(
    buffer: np.ndarray,
    capacities: tuple[int, int, int],
    ids: np.ndarray,
    token_mask: np.ndarray,
    starts: np.ndarray,
    key_counts: np.ndarray,
) -> None:
    """Fill `buffer` with the arrays of a `TokenBatch`. `capacities` are the first three fields of its `InputShape`."""
    tokens, output_tokens, sequences = capacities
    output_offset, starts_offset = 2 * tokens, 2 * tokens + output_tokens
    buffer[:] = 0
    for sequence in range(len(key_counts)):
        buffer[starts_offset + sequence] = starts[sequence]
        buffer[starts_offset + sequences + 1 + sequence] = key_counts[sequence]
        for token in range(starts[sequence], starts[sequence + 1]):
            buffer[token], buffer[tokens + token] = ids[token], token - starts[sequence]
            if token_mask[token]:
                buffer[output_offset] = token
                output_offset += 1
    buffer[starts_offset + len(key_counts) : starts_offset + sequences + 1] = len(ids)
