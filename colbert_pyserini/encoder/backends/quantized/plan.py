"""The formats that the writer and the kernels share.

All work is done on tiles of 32 tokens by 64 channels. A block is 32 tokens of one sequence, and a chunk is 64
channels. Each token has a separate scale in each chunk, so a tile is quantized as soon as it is computed, and a text's
vectors are independent of the rest of its batch.
"""

import numpy as np

BLOCK = 32
CHUNK = 64
TILE = BLOCK * CHUNK

# Weights and inputs take one byte or two. These are the bounds on one value, and on the L2 norm of half a chunk.
#
# AVX2 multiplies unsigned by signed bytes, so int8 weights are stored with their bound added. It adds adjacent products
# in 16 bits, and 2 * 180 * 90 just fits. Widening those sums costs as much as multiplying, so half a chunk is summed in
# 16 bits first. That is exact too: a dot product is at most the product of the two norms, and 181 * 181 just fits. In
# int16, two half chunks fit in 32 bits in the same way. Rounding can add 3 to a norm.
INT8_MAX_VALUE, INT8_MAX_NORM = 90, 181 - 3
INT16_MAX_VALUE = INT16_MAX_NORM = 32_767 - 3

EMBED, NORMALIZE, QUERY_KEY_VALUE, ATTEND, EXPAND, ADD_RESIDUAL, PROJECT = range(7)

ABSENT = -1
OP = np.dtype(
    [
        ("opcode", np.int64),
        ("parts", np.int64),  # Tasks per block: one for each output chunk, or for every `TOKENS_PER_TASK` tokens.
        ("source", np.int64),  # The first chunk of quantized inputs that a matrix product reads.
        ("depth", np.int64),  # The number of chunks that it reads.
        ("head_size", np.int64),
        ("radius", np.int64),  # The maximum distance between a query and a key in attention.
        ("gated", np.int64),
        ("replaces_residual", np.int64),
        ("epsilon", np.float64),
        # The rest are offsets into the weights file, in units of the array's item size.
        ("weights", np.int64),
        ("gains", np.int64),  # An output is multiplied by its gain, and then its bias is added.
        ("biases", np.int64),
        ("positions", np.int64),  # Position embeddings, or a rotary table.
        ("smoothing_gains", np.int64),  # A second affine map, applied just before the outputs are quantized.
        ("smoothing_biases", np.int64),
    ]
)
TOKENS_PER_TASK = 8
"""In the ops that process all the channels of a token together."""

SPAN = np.dtype(
    [
        ("tokens", np.int64),
        ("position", np.int64),  # Of the first token within its sequence.
        ("key_count", np.int64),  # The number of leading tokens of that sequence that are attention keys.
    ]
)
"""The part of a sequence that occupies one block."""
