"""Comparison of runs with a baseline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from colbert_pyserini.compare.evaluation import Evaluator, check_common_queries
from colbert_pyserini.compare.inputs import RunSource, RunSources, load_qrels, load_record, load_run, resolve_run_names
from colbert_pyserini.compare.measures import JUDGED, get_default_measures, parse_measures
from colbert_pyserini.compare.significance import Difference, Statistics, compute_differences, subtract_baseline
from colbert_pyserini.compare.similarity import DEPTH, measure_similarity
from colbert_pyserini.errors import InputError
from colbert_pyserini.trec.provenance import Provenance
from colbert_pyserini.trec.qrels import Qrels
from colbert_pyserini.trec.runs import Run
from colbert_pyserini.trec.topics import read_topics
from colbert_pyserini.utils.files import PathLike


@dataclass(frozen=True)
class RunResult:
    """The summary of one run. Runs are read one at a time, so only one is in memory in full."""

    top: Run
    """The top `similarity.DEPTH` hits of each query."""
    record: Provenance | None
    scores: dict[str, np.ndarray] = field(default_factory=dict)
    """Per-query scores by measure, in the order of `Comparison.qids`."""
    recall: np.ndarray = field(default_factory=lambda: np.zeros(0))
    """Mean recall at each depth, from 1."""


@dataclass(frozen=True)
class QueryChange:
    """One query's score in the baseline and in another run."""

    qid: str
    query: str | None
    baseline: float
    score: float


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare_runs`. `render` formats it as text, and `write_report` as a web page."""

    runs: dict[str, RunResult]
    """Results by run name. The baseline is first."""
    qrels: Qrels
    measures: list[str]
    relevance_level: int
    statistics: Statistics
    topics: Mapping[str, str]
    differences: dict[str, dict[str, Difference]]
    """Differences from the baseline, by run and then by measure."""
    similarity: dict[str, dict[str, float] | None]
    """Similarity to the baseline, by run and then by measure. None for a run with no query in common."""
    requested_measures: list[str]
    """`measures` without Judged@10, unless the caller requested it."""

    @property
    def baseline(self) -> str:
        return next(iter(self.runs))

    @property
    def qids(self) -> list[str]:
        """The judged queries, over which all means are taken."""
        return sorted(self.qrels)

    @property
    def means(self) -> dict[str, dict[str, float]]:
        """The mean scores, by run and then by measure."""
        return {name: {m: float(run.scores[m].mean()) for m in self.measures} for name, run in self.runs.items()}

    def find_missing_queries(self, name: str) -> list[str]:
        """Return the judged queries that the run `name` does not contain. They score 0."""
        return [qid for qid in self.qids if qid not in self.runs[name].top.rows]

    def find_unjudged_queries(self, name: str) -> list[str]:
        """Return the queries of the run `name` that have no judgments. The means exclude them."""
        return [qid for qid in self.runs[name].top.qids if qid not in self.qrels]

    def find_largest_changes(self, name: str, count: int = 3) -> tuple[list[QueryChange], list[QueryChange]]:
        """Return the `count` largest gains and the `count` largest losses of the run `name` on the first measure."""
        before, after = (self.runs[run].scores[self.measures[0]] for run in (self.baseline, name))
        qids = self.qids

        def select_largest(values: np.ndarray) -> list[QueryChange]:
            order = [i for i in np.argsort(-values, kind="stable")[:count] if values[i] > 0]
            return [QueryChange(qids[i], self.topics.get(qids[i]), float(before[i]), float(after[i])) for i in order]

        return select_largest(subtract_baseline(before, after)), select_largest(subtract_baseline(after, before))


def compare_runs(
    qrels: PathLike | Qrels | None,
    runs: RunSources,
    *,
    measures: str | Sequence[str] | None = None,
    relevance_level: int = 1,
    baseline: PathLike | None = None,
    topics: PathLike | Mapping[str, str] | None = None,
    statistics: Statistics | None = None,
) -> Comparison:
    """Score runs as `trec_eval -c` does, and compare each with the baseline.

    Args:
        qrels: A judgments file, or grades by query id and docid. With None, only the runs' similarity is measured.
        runs: A list of run files, or a mapping of names to run files or to results of `batch_search`.
        measures: `ir_measures` or trec_eval names. The default depends on the grades in `qrels`.
        relevance_level: The lowest grade that counts as relevant.
        baseline: The baseline's name or path. Defaults to the first run.
        topics: A topics file, or query texts by id, to show in reports.
        statistics: The settings of the significance tests.

    Returns:
        The means, the per-query scores, and each run's differences from and similarity to the baseline.

    Raises:
        InputError: A file or measure is invalid, or a run has no query in common with the judgments.
    """
    statistics = statistics or Statistics()
    sources = _move_baseline_first(resolve_run_names(runs), baseline)
    texts = topics if isinstance(topics, Mapping) else read_topics(topics) if topics else {}
    if qrels is None:
        if measures or len(sources) < 2:
            raise InputError(
                "Scoring runs needs judgments (--qrels). Without them, pass two or more runs to measure similarity."
            )
        judgments, tested, reported, evaluator = {}, {}, {}, None
    else:
        judgments = load_qrels(qrels)
        measures = get_default_measures(judgments) if measures is None else measures
        tested = parse_measures(measures, relevance_level)
        reported = tested | {label: m for label, m in parse_measures(JUDGED).items() if m not in tested.values()}
        evaluator = Evaluator(judgments, reported)
    results = {name: _summarize_run(name, source, evaluator, relevance_level) for name, source in sources.items()}
    if evaluator is None:
        check_common_queries(*((name, result.top.qids) for name, result in results.items()))
    (_, first), *others = results.items()
    similarity = {name: measure_similarity(first.top, result.top) for name, result in others}
    by_measure = {
        m: compute_differences(first.scores[m], {n: run.scores[m] for n, run in others}, statistics) for m in tested
    }
    by_run = {name: {m: by_measure[m][name] for m in tested} for name, _ in others if tested}
    return Comparison(
        results, judgments, list(reported), relevance_level, statistics, texts, by_run, similarity, list(tested)
    )


def _move_baseline_first(sources: dict[str, RunSource], baseline: PathLike | None) -> dict[str, RunSource]:
    if baseline is None:
        return sources
    for name, source in sources.items():
        is_same_file = not isinstance(source, Mapping) and Path(source).resolve() == Path(baseline).resolve()
        if name == str(baseline) or is_same_file:
            return {name: source} | sources
    raise InputError(f"The baseline {baseline} must be one of the runs: {', '.join(sources)}.")


def _summarize_run(name: str, source: RunSource, evaluator: Evaluator | None, relevance_level: int) -> RunResult:
    run = load_run(source).sort_like_trec_eval()
    top, record = run.truncate(DEPTH).copy_docids(), load_record(source)
    if evaluator is None:
        return RunResult(top, record)
    check_common_queries((name, run.qids), ("the judgments", evaluator.qids))
    judged = evaluator.find_judged_hits(run)
    recall = evaluator.compute_recall_curve(judged, relevance_level, int(np.diff(run.offsets).max()))
    return RunResult(top, record, evaluator.score_queries(run, judged), recall)
