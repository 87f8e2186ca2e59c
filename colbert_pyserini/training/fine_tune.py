"""`train`: from triples or judgments to a checkpoint's directory."""

import importlib.util
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path

import filelock

from colbert_pyserini.encoder.checkpoint.source import normalize_name
from colbert_pyserini.encoder.colbert import DEFAULT_CHECKPOINT
from colbert_pyserini.errors import IndexBusyError, InputError, SetupError
from colbert_pyserini.training.bm25 import TemporaryBM25Index
from colbert_pyserini.training.mining import mine_triples
from colbert_pyserini.training.settings import HeldOut, Judgments, Topics, TrainingSettings
from colbert_pyserini.training.triples import Example, TripleSource, read_id_triples, read_text_triples
from colbert_pyserini.trec.collection import CollectionSource, read_collection
from colbert_pyserini.trec.destinations import check_outside_index
from colbert_pyserini.trec.qrels import read_qrels
from colbert_pyserini.trec.topics import read_topics
from colbert_pyserini.utils.files import (
    PathLike,
    is_directory,
    list_directory,
    path_exists,
    sync_to_disk,
    to_absolute_path,
)

_LOCK_FILE = "training.lock"


def train(
    output: PathLike,
    *,
    triples: TripleSource | None = None,
    collection: CollectionSource | None = None,
    topics: Topics | None = None,
    qrels: Judgments | None = None,
    encoder: PathLike = DEFAULT_CHECKPOINT,
    settings: TrainingSettings | None = None,
    held_out: HeldOut | None = None,
    trust_remote_code: bool = False,
) -> Path:
    """Fine-tune `encoder`, and write the result to `output`. The same call resumes an unfinished run.

    The examples are `triples` of texts; or a `collection` and `topics`, with `triples` of ids or with `qrels`.

    Args:
        output: A new or empty directory for the checkpoint. The run works in `OUTPUT.partial` until it ends.
        triples: A file or an iterable of `[query, positive, negative]`, or of `[query, [passage, score], ...]` to
            distill from a teacher's scores.
        collection: The passages, for `triples` of ids, `qrels` or `held_out`.
        topics: The training queries: a topics file, or texts by qid.
        qrels: Judgments, for which negatives are mined with BM25: a qrels file, or grades by qid and docid.
        encoder: A ColBERT checkpoint or a base model, such as BERT.
        settings: The hyperparameters and the device.
        held_out: Queries to evaluate on during training. The results are written to `output/held-out`.
        trust_remote_code: Whether the custom code of `encoder` may run.

    Returns:
        The absolute path of `output`.

    Raises:
        InputError: The arguments or examples are invalid, `output` is not empty, the unfinished run had other settings
            or examples, or training diverged.
        SetupError: The `train` extra is missing, or `encoder` cannot be loaded.
        IndexBusyError: Another process is training `output`.
    """
    settings = settings or TrainingSettings()
    for name, value, expected_type in (
        ("settings", settings, TrainingSettings),
        ("held_out", held_out, HeldOut),
        ("trust_remote_code", trust_remote_code, bool),
    ):
        if value is not None and not isinstance(value, expected_type):
            raise InputError(f"{name} must be a {expected_type.__name__}; got {value!r:.60}.")
    if held_out and collection is None:
        raise InputError("Evaluating on held-out queries needs their passages. Pass --input.")
    has_ids = collection is not None and topics is not None
    has_texts = topics is qrels is None and (collection is None or held_out is not None)
    if (triples is None) == (qrels is None) or not (has_ids or has_texts):
        raise InputError("Pass --triples of texts; or --input and --topics, with --triples of ids or with --qrels.")
    if settings.nway and qrels is not None:
        raise InputError("--nway is for --triples with a teacher's scores. With --qrels, use --negatives.")
    if not all(map(importlib.util.find_spec, ("accelerate", "datasets"))):
        raise SetupError("Training needs an extra: pip install 'colbert-pyserini[train]'")
    checkpoint, target = normalize_name(encoder), to_absolute_path(output).resolve()
    check_outside_index(output)
    if path_exists(target) and (not is_directory(target) or any(target.iterdir())):
        raise InputError(f"{output} exists already, and an index may depend on it. Use a new directory.")
    work_directory = target.with_name(f"{target.name}.partial")
    if list_directory(work_directory) and not any(
        path_exists(work_directory / name) for name in (_LOCK_FILE, "recipe.json")
    ):
        raise InputError(f"Training uses {work_directory}, which contains other files. Move it, or use another output.")

    from colbert_pyserini.training.held_out import HeldOutEvaluator
    from colbert_pyserini.training.trainer import run_trainer

    work_directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(work_directory / _LOCK_FILE, timeout=0).acquire()
    except filelock.Timeout:
        raise IndexBusyError(f"Another process is training {output}. Wait for it, or use another output.") from None
    with lock:
        try:
            queries = read_topics(topics) if isinstance(topics, str | os.PathLike) else topics
            judgments = read_qrels(qrels) if isinstance(qrels, str | os.PathLike) else qrels
            texts = {} if collection is None else _read_texts(collection)
            with closing(TemporaryBM25Index(texts, work_directory / "lucene")) as bm25:
                source = () if triples is None else triples
                examples, evaluator = _generate_examples(source, texts, queries, judgments, bm25, settings), None
                if held_out:
                    evaluator = HeldOutEvaluator(held_out, texts, bm25, settings.min_grade, work_directory)
                    examples = evaluator.exclude_held_out(examples)
                model_directory = run_trainer(
                    checkpoint, examples, work_directory, settings, evaluator, trust_remote_code
                )
        except BaseException:
            if not list_directory(work_directory, "checkpoint-*"):
                shutil.rmtree(work_directory, ignore_errors=True)  # There is nothing to resume.
            raise
        for path in model_directory.rglob("*"):
            sync_to_disk(path)
        model_directory.replace(target)
        shutil.rmtree(work_directory, ignore_errors=True)
    return target


def _read_texts(collection: CollectionSource) -> dict[str, str]:
    texts: dict[str, str] = {}
    for passage in read_collection(collection):
        if passage.docid in texts:
            raise InputError(f"{passage.origin}: the id {passage.docid} is a duplicate. Remove or rename one.")
        texts[passage.docid] = passage.text
    return texts


def _generate_examples(
    triples: TripleSource,
    texts: Mapping[str, str],
    queries: Mapping[str, str] | None,
    judgments: Mapping[str, Mapping[str, int]] | None,
    bm25: TemporaryBM25Index,
    settings: TrainingSettings,
) -> Iterator[Example]:
    with closing(bm25):  # Its index is not needed once the examples are written.
        if queries is None:
            yield from read_text_triples(triples, settings.nway)
        elif judgments is None:
            yield from read_id_triples(triples, queries, texts, settings.nway)
        else:
            yield from mine_triples(texts, queries, judgments, bm25, settings)
