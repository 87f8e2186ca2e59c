"""Convert `TrainingSettings` to the trainer's arguments, for a single device."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import override

import torch
from accelerate.state import AcceleratorState, PartialState
from sentence_transformers import MultiVectorEncoderTrainingArguments

from colbert_pyserini.errors import InputError
from colbert_pyserini.gpu.device import get_capability, make_current
from colbert_pyserini.training.settings import TrainingSettings

_MIN_BF16_CAPABILITY = (8, 0)


@dataclass
class _SingleDeviceArguments(MultiVectorEncoderTrainingArguments):
    """transformers would take the first GPU, and use any others through `DataParallel`, on which the losses fail."""

    device_name: str = "cpu"

    @cached_property
    @override
    def _setup_devices(self) -> torch.device:
        AcceleratorState._reset_state(reset_partial_state=True)  # It is global, and may be an earlier run's.
        self.distributed_state = PartialState(cpu=self.use_cpu)
        self.distributed_state.device = device = torch.device(self.device_name)  # For the model and the batches.
        self._n_gpu = 0 if self.use_cpu else 1
        return device


def create_training_arguments(
    work_directory: Path, settings: TrainingSettings, device: str, example_count: int, *, is_distillation: bool
) -> MultiVectorEncoderTrainingArguments:
    """Return the arguments for training on `device`, which becomes the current GPU if it has an index."""
    is_gpu = device != "cpu"
    if is_gpu:
        has_fast_bf16 = get_capability(device) >= _MIN_BF16_CAPABILITY
    else:
        has_fast_bf16 = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()
    if is_gpu and settings.precision == "bf16" and not has_fast_bf16:
        raise InputError(f"precision is 'bf16', which the GPU {device} does not support. Use auto or fp32.")
    if ":" in device:  # The trainer pins memory, and saves the random state, on the current GPU.
        make_current(device)
    return _SingleDeviceArguments(
        device_name=device,
        output_dir=str(work_directory),
        num_train_epochs=settings.epochs,
        per_device_train_batch_size=settings.batch_size,
        learning_rate=settings.learning_rate,
        # Warmup starts at a rate of 0, so a run of one step would learn nothing.
        warmup_steps=0.1 if example_count * settings.epochs >= 10 * settings.batch_size else 0,
        seed=settings.seed,
        # With duplicates in a batch of triples, a query's other relevant passages would be its negatives.
        batch_sampler="batch_sampler" if is_distillation else "no_duplicates",
        save_steps=settings.save_steps,
        save_total_limit=1,
        logging_steps=50,
        use_cpu=not is_gpu,
        dataloader_pin_memory=is_gpu,
        bf16=settings.precision == "bf16" or (settings.precision == "auto" and has_fast_bf16),
        report_to="none",
    )
