"""Evaluation during training: the model re-ranks the same candidates of queries that it is not trained on."""

import json
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import batched, chain
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from tqdm.auto import tqdm

from colbert_pyserini.compare import compare_runs, render
from colbert_pyserini.compare.evaluation import format_examples
from colbert_pyserini.compare.inputs import load_qrels, load_run
from colbert_pyserini.compare.measures import parse_measures
from colbert_pyserini.encoder.pairs import score_pairs
from colbert_pyserini.errors import InputError
from colbert_pyserini.records import Hit
from colbert_pyserini.training.bm25 import TemporaryBM25Index
from colbert_pyserini.training.settings import HeldOut
from colbert_pyserini.training.triples import Example
from colbert_pyserini.trec.run_writer import write_run
from colbert_pyserini.trec.topics import read_topics
from colbert_pyserini.utils.files import list_directory
from colbert_pyserini.utils.progress import track_progress

_DIRECTORY_NAME, _MEASURES_FILE = "held-out", "measures.csv"
_FIRST_STAGE = "first stage"
_PASSAGES_PER_CALL = 1_024


class HeldOutEvaluator:
    """Saves each evaluation as a run in `work_directory`, so that a resumed training run has the earlier ones."""

    def __init__(
        self,
        held_out: HeldOut,
        texts: Mapping[str, str],
        bm25: TemporaryBM25Index,
        min_grade: int,
        work_directory: Path,
    ) -> None:
        self.steps, self._measures, self._min_grade = held_out.steps, held_out.measures, min_grade
        parse_measures(self._measures, min_grade)
        topics = read_topics(held_out.topics) if isinstance(held_out.topics, str | os.PathLike) else held_out.topics
        self._topics = {str(qid): query for qid, query in topics.items()}
        qrels = load_qrels(held_out.qrels)
        self._qrels = {qid: qrels[qid] for qid in self._topics if qid in qrels}
        if not self._qrels:
            raise InputError(
                f"No held-out query has judgments: the topics have {format_examples(list(self._topics))}, "
                f"and the judgments have {format_examples(list(qrels))}. Pass their judgments with --eval-qrels."
            )
        self._candidates = self._retrieve_candidates(held_out, texts, bm25)
        self._queries = [self._topics[qid] for qid in self._candidates]
        self._texts = [[texts[docid] for docid in docids] for docids in self._candidates.values()]
        digest = xxhash.xxh3_64()
        for entry in zip(self._candidates.items(), self._queries, self._texts, strict=True):
            digest.update(json.dumps(entry).encode())
        self._directory = work_directory / f"{_DIRECTORY_NAME}-{digest.hexdigest()}"

    def _retrieve_candidates(
        self, held_out: HeldOut, texts: Mapping[str, str], bm25: TemporaryBM25Index
    ) -> dict[str, list[str]]:
        if held_out.run is None:
            rankings = {qid: bm25.search(self._topics[qid], held_out.depth) for qid in self._qrels}
        else:
            run = load_run(held_out.run)
            rankings = {qid: run.get_ranking(qid, held_out.depth)[0].to_list() for qid in self._qrels}
        all_docids = dict.fromkeys(chain.from_iterable(rankings.values()))
        if missing := [docid for docid in all_docids if docid not in texts]:
            raise InputError(
                f"The collection is missing {len(missing):,} of the held-out candidates: {format_examples(missing)}. "
                "Use a run over this collection."
            )
        if not any(self._qrels[qid].get(docid, 0) > 0 for qid, docids in rankings.items() for docid in docids):
            raise InputError(
                "No held-out query has a relevant passage among its candidates, so every model would score 0. "
                "Check that the topics, the judgments, the collection and any run use the same ids."
            )
        return {qid: docids for qid, docids in rankings.items() if docids}

    def exclude_held_out(self, training_examples: Iterable[Example]) -> Iterator[Example]:
        """Drop examples by their query's text, since triples may have no qids, and one text may have two."""
        held_out_queries, skipped_count = {_normalize_query(self._topics[qid]) for qid in self._qrels}, 0
        for example in training_examples:
            if _normalize_query(example[0]) in held_out_queries:
                skipped_count += 1
            else:
                yield example
        if skipped_count:
            print(f"Skipped {skipped_count:,} training examples: their queries are held out.", file=sys.stderr)

    def begin(self, model: Any, step: int) -> None:
        """Discard the runs after `step`, where training resumes, and evaluate the initial `model` if necessary."""
        self._directory.mkdir(exist_ok=True)
        for saved_step, path in self._list_runs().items():
            if saved_step > step or not step:
                path.unlink()
        self._print_measures(_FIRST_STAGE, {_FIRST_STAGE: self._get_first_stage_run()})
        if 0 not in self._list_runs():
            self.evaluate(model, 0)

    def evaluate(self, model: Any, step: int) -> None:
        """Re-rank the candidates with `model`, save the run, and print its measures."""

        def encode(texts: list[str]) -> Iterator[list[np.ndarray]]:
            for batch in batched(track_progress(texts, "Evaluating", len(texts), "passages"), _PASSAGES_PER_CALL):
                yield from ([vectors] for vectors in _encode_texts(model.encode_document, list(batch)))

        scores = score_pairs(_encode_texts(model.encode_query, self._queries), self._texts, encode)
        run = {
            qid: dict(zip(docids, values, strict=True))
            for (qid, docids), values in zip(self._candidates.items(), scores, strict=True)
        }
        write_run(self._directory / f"step-{step}.trec", run, tag=f"step-{step}")
        runs = self._list_runs()
        self._print_measures(f"step {step}", {"step 0": runs[0], f"step {step}": runs[step]})

    def finish(self, model: Any, step: int, model_directory: Path) -> None:
        """Write the runs, and their comparison with the initial model's, to `model_directory`."""
        if step not in self._list_runs():
            self.evaluate(model, step)
        directory = Path(shutil.copytree(self._directory, model_directory / _DIRECTORY_NAME))
        runs: dict[str, Any] = {f"step {saved_step}": path for saved_step, path in self._list_runs().items()}
        runs[_FIRST_STAGE] = self._get_first_stage_run()
        comparison = compare_runs(self._qrels, runs, measures=self._measures, relevance_level=self._min_grade)
        (directory / _MEASURES_FILE).write_text(render(comparison, "csv") + "\n", encoding="utf-8")

    def _list_runs(self) -> dict[int, Path]:
        paths = list_directory(self._directory, "step-*.trec")
        return dict(sorted((int(path.stem.removeprefix("step-")), path) for path in paths))

    def _get_first_stage_run(self) -> dict[str, list[Hit]]:
        return {
            qid: [Hit(docid, -rank) for rank, docid in enumerate(docids, 1)] for qid, docids in self._candidates.items()
        }

    def _print_measures(self, name: str, runs: Mapping[str, Any]) -> None:
        comparison = compare_runs(self._qrels, runs, measures=self._measures, relevance_level=self._min_grade)
        parts = []
        for measure in comparison.requested_measures:
            change = comparison.differences.get(name, {}).get(measure)
            change_text = f" ({change.difference:+.4f} from step 0, p = {change.p_t:.2g})" if change else ""
            parts.append(f"{measure} {comparison.means[name][measure]:.4f}{change_text}")
        tqdm.write(f"Held out, {name}: {'; '.join(parts)}", file=sys.stderr)


def _normalize_query(query: str) -> str:
    return " ".join(str(query).casefold().split())


def _encode_texts(encode: Any, texts: list[str]) -> list[np.ndarray]:
    arrays = [vectors.float().cpu().numpy() for vectors in encode(texts, show_progress_bar=False)]
    if not all(np.isfinite(vectors).all() for vectors in arrays):
        raise InputError("Training diverged: the model's vectors are not finite. Lower the learning rate.")
    return arrays
