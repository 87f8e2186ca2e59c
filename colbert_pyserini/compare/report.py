"""A comparison as one self-contained web page."""

import base64
import hashlib
import logging
from collections.abc import Iterable
from importlib import resources
from typing import Any

import jinja2
import msgspec
import numpy as np

from colbert_pyserini.compare import similarity
from colbert_pyserini.compare.comparison import Comparison
from colbert_pyserini.compare.evaluation import format_examples
from colbert_pyserini.compare.tables import build_tables, collect_notes
from colbert_pyserini.errors import InputError
from colbert_pyserini.trec.collection import CollectionSource, read_collection
from colbert_pyserini.trec.destinations import check_page_destination
from colbert_pyserini.utils.files import PathLike, replace_atomically

SHOWN_HITS = 10
QUERIES_WITH_PASSAGES = 300
PASSAGE_CHARACTERS = 400
RECALL_POINTS = 120
log = logging.getLogger(__name__)


def write_report(comparison: Comparison, path: PathLike, *, collection: CollectionSource | None = None) -> None:
    """Write a comparison as a web page that loads no other resource.

    Args:
        comparison: A result of `compare_runs`.
        path: The HTML file to write.
        collection: The collection that was searched. With it, the rankings of the most changed queries show passages.

    Raises:
        InputError: `path` is an existing file other than a report, or `collection` contains none of the hits.
    """
    check_page_destination(path)
    qids = comparison.qids or comparison.runs[comparison.baseline].top.qids
    rankings = [_build_rankings(comparison, qid) for qid in qids]
    shown_docids = {
        hit[0] for i in _find_largest_spreads(comparison, len(qids)) for hits in rankings[i] for hit in hits
    }
    passages, mismatch_notes = ({}, []) if collection is None else _read_excerpts(collection, shown_docids)
    files = {file.name: file.read_text("utf-8") for file in (resources.files(__package__) / "page").iterdir()}
    script = files["charts.js"] + files["report.js"]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    page = environment.from_string(files["report.html"]).render(
        comparison=comparison,
        tables=build_tables(comparison, changed_queries=0),
        notes=collect_notes(comparison) + mismatch_notes,
        records={
            name: msgspec.json.format(msgspec.json.encode(run.record)).decode()
            for name, run in comparison.runs.items()
            if run.record
        },
        data=_build_page_data(comparison, qids, rankings)
        | {"passages": list(passages.items()), "absent": sorted(shown_docids - passages.keys()) if passages else []},
        style=files["report.css"],
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    with replace_atomically(path) as temp_path:
        temp_path.write_text(page, encoding="utf-8", errors="replace")


def _read_excerpts(collection: CollectionSource, docids: set[str]) -> tuple[dict[str, str], list[str]]:
    """Return the start of each passage in `docids`, and a note if some are missing."""
    excerpts, first_ids = {}, list[str]()
    for passage in read_collection(collection, unreadable=set()):
        first_ids += [passage.docid] * (len(first_ids) < 3)
        if passage.docid in docids:
            excerpts[passage.docid] = _truncate_passage(passage.text)
    if not (missing := sorted(docids - excerpts.keys())):
        return excerpts, []
    if not excerpts:
        raise InputError(
            f"The collection's ids do not match the runs': it has {format_examples(first_ids)}, "
            f"and they have {format_examples(missing)}. Pass the collection that was searched."
        )
    note = f"The collection's ids do not match {len(missing):,} of the {len(docids):,} hits that are shown: "
    note += f"{format_examples(missing)}. Is it the collection that was searched?"
    log.warning("%s", note)
    return excerpts, [note]


def _build_page_data(comparison: Comparison, qids: list[str], rankings: list[Any]) -> dict[str, Any]:
    """Return the page's data. Ids are values, never keys: keys such as `__proto__` are special in JavaScript."""
    return {
        "measures": comparison.measures,
        "level": comparison.relevance_level,
        "depth": similarity.DEPTH,
        "queries": [
            {"id": qid, "text": comparison.topics.get(qid, ""), "rankings": query_rankings}
            for qid, query_rankings in zip(qids, rankings, strict=True)
        ],
        "runs": [
            {
                "name": name,
                "scores": [run.scores[measure].round(13).tolist() for measure in comparison.measures],
                "recall": _sample_recall_curve(run.recall),
                "latency": run.record and run.record.latency,
            }
            for name, run in comparison.runs.items()
        ],
    }


def _build_rankings(comparison: Comparison, qid: str) -> list[list[list[Any]]]:
    """Return each run's top hits as [docid, grade, ranks]. A rank is 0 if the hit is below `similarity.DEPTH`."""
    docids = [run.top.get_ranking(qid)[0].to_list() for run in comparison.runs.values()]
    ranks = [dict(zip(ranking, range(1, len(ranking) + 1), strict=True)) for ranking in docids]
    grades = comparison.qrels.get(qid, {})

    def describe_hits(ranking: list[str], others: Iterable[dict[str, int]]) -> list[list[Any]]:
        return [[docid, grades.get(docid), [other.get(docid, 0) for other in others]] for docid in ranking[:SHOWN_HITS]]

    # The page shows one run next to the baseline, so only the baseline's hits need their ranks in all runs.
    return [describe_hits(docids[0], ranks), *(describe_hits(ranking, ranks[:1]) for ranking in docids[1:])]


def _find_largest_spreads(comparison: Comparison, count: int) -> list[int]:
    spread = np.zeros(count)
    if comparison.measures:
        spread = np.ptp([run.scores[comparison.measures[0]] for run in comparison.runs.values()], axis=0)
    return np.argsort(-spread, kind="stable")[:QUERIES_WITH_PASSAGES].tolist()


def _truncate_passage(text: str) -> str:
    return text if len(text) <= PASSAGE_CHARACTERS else text[:PASSAGE_CHARACTERS] + "…"


def _sample_recall_curve(recall: np.ndarray) -> list[list[float]]:
    if not len(recall):
        return []
    depths = np.unique(np.geomspace(1, len(recall), RECALL_POINTS).round().astype(int))
    return [[int(depth), round(float(recall[depth - 1]), 5)] for depth in depths]
