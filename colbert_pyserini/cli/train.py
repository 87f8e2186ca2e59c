"""The `train` command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from colbert_pyserini.cli.options import Flag, add_flags, create_flags
from colbert_pyserini.config import EncoderSettings
from colbert_pyserini.config.indexing import InputSettings
from colbert_pyserini.errors import InputError
from colbert_pyserini.training.settings import HeldOut, TrainingSettings

_ENCODER_FLAGS = create_flags(EncoderSettings)
_FIELD_FLAGS = create_flags(InputSettings, exclude=["metadata_types"])
_TRAINING_FLAGS = {
    "epochs": Flag(int, f"The number of passes over the data. By default {TrainingSettings.epochs}."),
    "batch_size": Flag(int, f"The number of examples per step. By default {TrainingSettings.batch_size}."),
    "learning_rate": Flag(float, f"By default {TrainingSettings.learning_rate}."),
    "query_length": Flag(int, "By default the checkpoint's, or 32."),
    "passage_length": Flag(int, "By default the checkpoint's, or 180."),
    "mining_depth": Flag(int, f"BM25 hits to draw negatives from. By default {TrainingSettings.mining_depth}."),
    "negatives": Flag(int, f"Triples to mine for each relevant passage. By default {TrainingSettings.negatives}."),
    "min_grade": Flag(int, f"The lowest grade of a positive. By default {TrainingSettings.min_grade}."),
    "nway": Flag(int, "Scored passages to use for each query. By default all."),
    "seed": Flag(int, f"By default {TrainingSettings.seed}."),
    "save_steps": Flag(int, f"Steps between the checkpoints to resume from. By default {TrainingSettings.save_steps}."),
    "device": _ENCODER_FLAGS["device"],
    "precision": Flag(str, "auto (the default), fp32 or bf16."),
}
_EVALUATION_FLAGS = {
    "eval_topics": Flag(str, "Queries to hold out, and to evaluate on during training."),
    "eval_qrels": Flag(Path, "Their judgments. By default --qrels."),
    "eval_run": Flag(Path, "Their candidates, as a run. By default BM25's."),
    "eval_depth": Flag(int, f"Candidates per query. By default {HeldOut.depth}."),
    "eval_steps": Flag(int, f"Steps between evaluations. By default {HeldOut.steps}."),
    "eval_measures": Flag(str, f"By default {HeldOut.measures}."),
}


@add_flags(
    encoder=Flag(str, "A ColBERT checkpoint or a plain BERT. By default colbert-ir/colbertv2.0."),
    trust_remote_code=_ENCODER_FLAGS["trust_remote_code"],
    **_FIELD_FLAGS,
    **_TRAINING_FLAGS,
    **_EVALUATION_FLAGS,
)
def run_train(
    output: Annotated[Path, Option(help="A new directory for the checkpoint.")],
    triples: Annotated[
        Path | None, Option(help="Query, positive and negative, or passages with a teacher's scores: as texts or ids.")
    ] = None,
    input: Annotated[str | None, Option(help="The passages, for ids, judgments or evaluation.")] = None,
    topics: Annotated[str | None, Option(help="The queries, for ids or judgments.")] = None,
    qrels: Annotated[Path | None, Option(help="Judgments. Negatives are then mined by BM25.")] = None,
    **options: Any,
) -> None:
    """Fine-tune an encoder on triples, a teacher's scores or judgments. The same command resumes."""
    from colbert_pyserini.training.fine_tune import train
    from colbert_pyserini.trec.collection import read_collection

    training, evaluation, fields = (
        {keyword.removeprefix("eval_"): options.pop(keyword) for keyword in flags if keyword in options}
        for flags in (_TRAINING_FLAGS, _EVALUATION_FLAGS, _FIELD_FLAGS)
    )
    settings = TrainingSettings(**training)
    if evaluation and "topics" not in evaluation:
        raise InputError(f"--eval-{next(iter(evaluation))} needs the held-out queries. Pass --eval-topics.")
    if evaluation and not evaluation.setdefault("qrels", qrels):
        raise InputError("--eval-topics needs judgments. Pass --eval-qrels.")
    train(
        output,
        triples=triples,
        collection=read_collection(input, **fields) if input else None,
        topics=topics,
        qrels=qrels,
        settings=settings,
        held_out=HeldOut(**evaluation) if evaluation else None,
        **options,
    )
    trust = " --trust-remote-code" if "trust_remote_code" in options else ""
    print(f"Wrote {output}. Use it with: colbert-pyserini index --encoder {output}{trust}")
