"""The checkpoint's torch module on a GPU, for architectures that the packed model does not support."""

import copy
import threading

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from colbert_pyserini.encoder.backends.gpu.inputs import ModelInputs
from colbert_pyserini.encoder.checkpoint.model import ColBERTModel

# All but cuDNN, which builds a plan for each shape in each thread, and never frees it.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_attention_lock = threading.Lock()  # `sdpa_kernel` sets and restores flags of the whole process.


class PaddedModel:
    """Maps `ModelInputs` to the float32 unit vectors of the output tokens, padding on the GPU. It copies `model`."""

    is_padded = True
    description = "the torch module"

    def __init__(self, model: ColBERTModel, device: torch.device, dtype: torch.dtype) -> None:
        self.module = copy.deepcopy(model)
        # Weights only: buffers such as rotary frequencies need full precision. The small projection stays in fp32 too.
        for weight in self.module.backbone.parameters():
            weight.data = weight.data.to(dtype)
        self.module.to(device)

    def __call__(self, inputs: ModelInputs) -> torch.Tensor:
        """Queue the forward pass."""
        starts, output_indexes = inputs.starts, inputs.output_indexes
        positions = torch.arange(inputs.max_length, device=starts.device)
        tokens = (starts[:-1, None] + positions).clamp(max=len(inputs.ids) - 1)
        ids = inputs.ids[tokens].long() * (tokens < starts[1:, None])
        mask = positions < inputs.key_counts.clamp(min=1)[:, None]  # A padding sequence needs one key too.
        with _attention_lock, torch.inference_mode(), sdpa_kernel(_ATTENTION_BACKENDS):
            vectors = self.module(ids, mask.long())
        return vectors[torch.searchsorted(starts[1:-1], output_indexes, right=True), inputs.positions[output_indexes]]
