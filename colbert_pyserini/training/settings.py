"""The settings of `train`."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from colbert_pyserini.errors import InputError
from colbert_pyserini.utils.files import PathLike

type Topics = PathLike | Mapping[str, str]
type Judgments = PathLike | Mapping[str, Mapping[str, int]]


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    """The hyperparameters and the device of a training run.

    Args:
        epochs: The number of passes over the examples.
        batch_size: The number of examples in a step.
        learning_rate: The peak learning rate.
        query_length: Queries are padded with `[MASK]` to this length. By default the checkpoint's, or 32.
        passage_length: Passages are truncated to this length. By default the checkpoint's, or 180.
        mining_depth: Negatives are sampled from this many of BM25's top passages.
        negatives: The number of triples mined for each relevant passage.
        min_grade: The lowest relevance grade of a positive.
        nway: The number of each query's scored passages to use, from the first. By default all.
        seed: The seed for mining, shuffling and a new projection.
        save_steps: The number of steps between the checkpoints from which a run resumes.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        precision: `auto`, `fp32` or `bf16`.

    Raises:
        InputError: A value has the wrong type or is out of range.
    """

    epochs: int = 1
    batch_size: int = 32
    learning_rate: float = 1e-5
    query_length: int | None = None
    passage_length: int | None = None
    mining_depth: int = 100
    negatives: int = 1
    min_grade: int = 1
    nway: int | None = None
    seed: int = 0
    save_steps: int = 500
    device: str = "auto"
    precision: str = "auto"

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size", "mining_depth", "negatives", "min_grade", "save_steps"):
            _check_positive_integer(name, getattr(self, name))
        for name in ("query_length", "passage_length", "nway"):
            if (value := getattr(self, name)) is not None:
                _check_positive_integer(name, value)
        if not (isinstance(self.learning_rate, Real) and 0 < self.learning_rate < math.inf):
            raise InputError(f"learning_rate is {self.learning_rate!r:.60}. Use a finite number above 0.")
        if self.nway == 1:
            raise InputError("nway is 1. Distillation compares passages, so use at least 2.")
        if not (isinstance(self.seed, Integral) and 0 <= self.seed < 2**32):
            raise InputError(f"seed is {self.seed!r}. Use an integer from 0 to {2**32 - 1}.")
        if self.precision not in ("auto", "fp32", "bf16"):
            raise InputError(f"precision is {self.precision!r}. Training supports auto, fp32 and bf16.")


@dataclass(frozen=True)
class HeldOut:
    """Queries to evaluate on during training. They are excluded from the training examples.

    Args:
        topics: A topics file, or query texts by qid.
        qrels: A qrels file, or grades by qid and docid.
        run: The candidates that the model re-ranks, as a run file or a dictionary. By default BM25's.
        depth: The number of candidates for each query.
        steps: The number of steps between evaluations. The initial and the final model are evaluated too.
        measures: The measures, as for `compare_runs`.

    Raises:
        InputError: A value has the wrong type or is out of range.
    """

    topics: Topics
    qrels: Judgments
    run: PathLike | Mapping[str, Any] | None = None
    depth: int = 100
    steps: int = 500
    measures: str | Sequence[str] = "nDCG@10,RR@10"

    def __post_init__(self) -> None:
        for name in ("topics", "qrels") if self.run is None else ("topics", "qrels", "run"):
            if not isinstance(value := getattr(self, name), str | os.PathLike | Mapping):
                raise InputError(f"The held-out {name} must be a file or a dictionary; got {value!r:.60}.")
        for name in ("depth", "steps"):
            _check_positive_integer(f"The held-out {name}", getattr(self, name))


def _check_positive_integer(name: str, value: object) -> None:
    if not (isinstance(value, Integral) and int(value) > 0):
        raise InputError(f"{name} is {value!r:.60}. Use an integer above 0.")
