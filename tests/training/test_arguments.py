"""Device selection, on a simulated machine with two GPUs."""

import pytest
import torch

pytest.importorskip("accelerate")

from colbert_pyserini.errors import InputError, SetupError
from colbert_pyserini.training.arguments import create_training_arguments
from colbert_pyserini.training.fine_tune import train
from colbert_pyserini.training.model import load_initial_model
from colbert_pyserini.training.settings import TrainingSettings
from colbert_pyserini.training.trainer import ColBERTTrainer

SETTINGS = TrainingSettings(batch_size=3)


@pytest.fixture(autouse=True)
def two_gpus(monkeypatch):
    """Simulate what the driver reports: both are too old for bf16."""
    state = {"current": 0}
    monkeypatch.setattr("colbert_pyserini.gpu.device.count_gpus", lambda: 2)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: state.update(current=torch.device(device).index))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: state["current"])


@pytest.mark.parametrize(("device", "current_index"), [("cuda", 0), ("cuda:1", 1)])
def test_arguments_select_only_the_requested_gpu(tmp_path, device, current_index):
    arguments = create_training_arguments(tmp_path, SETTINGS, device, 6, is_distillation=False)
    assert (arguments.device, arguments.n_gpu) == (torch.device(device), 1)
    assert (arguments.train_batch_size, arguments.bf16) == (SETTINGS.batch_size, False)
    assert torch.cuda.current_device() == current_index


def test_trainer_moves_the_model_to_the_requested_device_without_data_parallel(tiny_checkpoint, tmp_path):
    # `meta` is the one device other than the CPU to which tensors can be moved on any machine.
    arguments = create_training_arguments(tmp_path, SETTINGS, "meta", 6, is_distillation=False)
    trainer = ColBERTTrainer(load_initial_model(str(tiny_checkpoint), SETTINGS), arguments)
    assert {weight.device for weight in trainer.model.parameters()} == {torch.device("meta")}
    assert trainer.accelerator.device == torch.device("meta")
    assert trainer._wrap_model(trainer.model) is trainer.model


def test_arguments_reject_bf16_on_an_older_gpu(tmp_path):
    with pytest.raises(InputError, match="'bf16', which the GPU cuda:1 does not support"):
        create_training_arguments(tmp_path, TrainingSettings(precision="bf16"), "cuda:1", 6, is_distillation=False)


def test_train_rejects_a_gpu_that_does_not_exist(tiny_checkpoint, tmp_path):
    settings = TrainingSettings(device="cuda:2")
    with pytest.raises(SetupError, match="finds 2 GPU"):
        train(tmp_path / "out", triples=[("cat", "the milk", "a dog")], encoder=tiny_checkpoint, settings=settings)
