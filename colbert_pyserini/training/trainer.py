"""Run sentence-transformers' trainer, resuming from its last checkpoint."""

import json
import shutil
import sys
from collections.abc import Iterable
from contextlib import redirect_stdout
from dataclasses import asdict
from itertools import batched, chain
from pathlib import Path
from typing import Any, override

import datasets
import pyarrow
import xxhash
from sentence_transformers import MultiVectorEncoder, MultiVectorEncoderTrainer
from sentence_transformers.multi_vector_encoder.losses import MultiVectorMultipleNegativesRankingLoss
from transformers import TrainerCallback

from colbert_pyserini.encoder.checkpoint.modules import suppress_logging
from colbert_pyserini.encoder.checkpoint.reader import load_checkpoint
from colbert_pyserini.errors import InputError
from colbert_pyserini.gpu.device import resolve_device
from colbert_pyserini.training.arguments import create_training_arguments
from colbert_pyserini.training.distillation import DistillationLoss
from colbert_pyserini.training.held_out import HeldOutEvaluator
from colbert_pyserini.training.model import load_initial_model
from colbert_pyserini.training.settings import TrainingSettings
from colbert_pyserini.training.triples import Example
from colbert_pyserini.utils.files import list_directory, replace_atomically

_LABEL_COLUMN = "label"
"""The column from which the trainer takes a loss's targets."""


class ColBERTTrainer(MultiVectorEncoderTrainer):
    """sentence-transformers' trainer, without a model card."""

    @override
    def add_model_card_callback(self, default_args_dict: dict[str, Any]) -> None:
        """Create no model card, which would quote the user's training texts and query the hub about them."""


class _EvaluationCallback(TrainerCallback):
    def __init__(self, evaluator: HeldOutEvaluator, model: MultiVectorEncoder) -> None:
        self.evaluator, self.model = evaluator, model

    @override
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step % self.evaluator.steps == 0:
            self.evaluator.evaluate(self.model, state.global_step)


def run_trainer(
    checkpoint: str,
    examples: Iterable[Example],
    work_directory: Path,
    settings: TrainingSettings,
    evaluator: HeldOutEvaluator | None,
    trust_remote_code: bool,
) -> Path:
    """Train in `work_directory`, from its last checkpoint if it has one. Return the trained model's directory."""
    device = resolve_device(settings.device)
    dataset, digest = _write_dataset(examples, work_directory / "triples.arrow")
    is_distillation = _LABEL_COLUMN in dataset.column_names
    arguments = create_training_arguments(
        work_directory, settings, device, len(dataset), is_distillation=is_distillation
    )
    model_directory = work_directory / "model"
    shutil.rmtree(model_directory, ignore_errors=True)
    model = load_initial_model(checkpoint, settings, trust_remote_code)
    # Load it back, so that a model that the encoder does not support fails now and not after hours of training.
    _save_model(model, model_directory)
    fingerprint = load_checkpoint(str(model_directory), trust_remote_code=trust_remote_code).settings.fingerprint

    resume_from = _find_last_checkpoint(work_directory)
    recipe = asdict(settings) | {"encoder": fingerprint, "triples": digest}
    _check_recipe(work_directory, recipe, is_resuming=resume_from is not None)
    # The trainer ignores the model's markers, and would train on other tokens than searching uses.
    query_marker, passage_marker = (model.prompts.get(task) or "" for task in ("query", "document"))
    passage_columns = [name for name in dataset.column_names if name not in ("query", _LABEL_COLUMN)]
    arguments.prompts = {"query": query_marker} | dict.fromkeys(passage_columns, passage_marker)
    loss = DistillationLoss(model) if is_distillation else MultiVectorMultipleNegativesRankingLoss(model)
    with redirect_stdout(sys.stderr):
        trainer = ColBERTTrainer(model, arguments, dataset, loss=loss)
        if evaluator:
            evaluator.begin(model, int(resume_from.name.removeprefix("checkpoint-")) if resume_from else 0)
            trainer.add_callback(_EvaluationCallback(evaluator, model))
        trainer.train(resume_from_checkpoint=resume_from and str(resume_from))
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        raise InputError(f"Training diverged. Remove {work_directory}, and lower the learning rate.")
    _save_model(model, model_directory)
    if evaluator:
        evaluator.finish(model, trainer.state.global_step, model_directory)
    return model_directory


def _save_model(model: MultiVectorEncoder, directory: Path) -> None:
    with suppress_logging():
        model.save_pretrained(str(directory), create_model_card=False)


def _write_dataset(examples: Iterable[Example], path: Path) -> tuple[datasets.Dataset, str]:
    """Return the examples, memory-mapped from `path` so that they need not fit in memory, and their hash."""
    examples = iter(examples)
    if (first := next(examples, None)) is None:
        raise InputError("There are no triples to train on.")
    has_scores = isinstance(first[-1], list)
    passage_columns = (
        [f"passage_{index}" for index in range(len(first[-1]))] if has_scores else ["positive", "negative"]
    )
    columns = [(name, pyarrow.large_string()) for name in ("query", *passage_columns)]
    schema = pyarrow.schema(columns + [(_LABEL_COLUMN, pyarrow.list_(pyarrow.float32()))] * has_scores)
    digest = xxhash.xxh3_128()
    with replace_atomically(path) as temp_path, pyarrow.ipc.new_stream(str(temp_path), schema) as writer:
        for batch in batched(chain([first], examples), 20_000 // len(passage_columns) or 1):
            writer.write_batch(pyarrow.record_batch(list(zip(*batch, strict=True)), schema=schema))
            digest.update(json.dumps(batch).encode())
    return datasets.Dataset.from_file(str(path)), digest.hexdigest()


def _find_last_checkpoint(work_directory: Path) -> Path | None:
    """Return the newest complete checkpoint, and delete incomplete ones. The trainer writes its state file last."""
    complete = {}
    for directory in list_directory(work_directory, "checkpoint-*"):
        try:
            complete[json.loads((directory / "trainer_state.json").read_bytes())["global_step"]] = directory
        except FileNotFoundError, ValueError:
            shutil.rmtree(directory)
    return complete[max(complete)] if complete else None


def _check_recipe(work_directory: Path, recipe: dict[str, Any], *, is_resuming: bool) -> None:
    """Save a new run's settings and hashes, or check that a resumed run has the same."""
    path = work_directory / "recipe.json"
    if not is_resuming:
        with replace_atomically(path) as temp_path:
            temp_path.write_text(json.dumps(recipe))
        return
    saved_recipe = json.loads(path.read_bytes())
    ignored_keys = ("device", "precision", "save_steps")
    if changed := [key for key in recipe if key not in ignored_keys and recipe[key] != saved_recipe.get(key)]:
        raise InputError(
            f"{work_directory} contains an unfinished run that differs in: {', '.join(changed)}. "
            "Repeat its command to resume it, or remove that directory to start again."
        )
