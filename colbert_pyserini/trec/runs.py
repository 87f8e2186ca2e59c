"""Runs, and a reader for the formats of Anserini, Terrier, Indri, MS MARCO, BEIR and `colbert-ai`."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from colbert_pyserini.errors import InputError
from colbert_pyserini.readers.json import read_json
from colbert_pyserini.readers.text import format_location, read_head
from colbert_pyserini.records import Hit
from colbert_pyserini.trec.columns import ColumnFormat, read_columns
from colbert_pyserini.trec.provenance import read_provenance
from colbert_pyserini.trec.run_writer import round_scores, validate_results
from colbert_pyserini.utils.files import PathLike

_RUN_FORMAT = ColumnFormat(
    description="A line of a run is `query Q0 docid rank score tag` (TREC) or `query docid rank` (MS MARCO).",
    default_columns={
        3: ("qid", "docid", "rank"),
        4: ("qid", "docid", "rank", "score"),
        5: ("qid", "q0", "docid", "rank", "score"),
        6: ("qid", "q0", "docid", "rank", "score", "tag"),
    },
    numeric_headings={"rank": ("rank",), "score": ("score", "sim", "similarity")},
    accepts_candidates=True,
)
_JSON_START = re.compile(r'\s*\{\s*"')
_MIN_COUNTDOWN_LENGTH = 3
log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False, repr=False)
class Run(Mapping[str, list[Hit]]):
    """A mapping from qid to hits, best first. All hits are stored in two columns, `docids` and `scores`."""

    qids: list[str]
    offsets: np.ndarray
    """The hits of `qids[i]` are the rows `offsets[i] : offsets[i + 1]`."""
    docids: pl.Series
    scores: np.ndarray
    has_scores: bool = True
    """False if the file had only ranks, in which case `scores` are the negated ranks."""

    def __getitem__(self, qid: str) -> list[Hit]:
        rows = self.rows[qid]
        return list(map(Hit, self.docids[rows].to_list(), self.scores[rows].tolist()))

    def __contains__(self, qid: object) -> bool:
        return qid in self.rows

    def __iter__(self) -> Iterator[str]:
        return iter(self.qids)

    def __len__(self) -> int:
        return len(self.qids)

    def __repr__(self) -> str:
        return f"<Run of {len(self.scores):,} hits for {len(self):,} queries>"

    @classmethod
    def from_hits(cls, results: Mapping[str, Sequence[Hit]]) -> "Run":
        """Return the run that `write_run` would write for a searcher's `results`."""
        if isinstance(results, Run):
            return results
        results = {qid: hits for qid, hits in validate_results(results) if hits}
        docids = pl.Series([hit.docid for hits in results.values() for hit in hits], dtype=pl.String)
        scores = np.concatenate([np.zeros(0), *(round_scores(qid, hits) for qid, hits in results.items())])
        return cls(list(results), np.cumsum([0, *map(len, results.values())]), docids, scores)

    @cached_property
    def rows(self) -> dict[str, slice]:
        """The slice of `docids` and `scores` for each qid."""
        return dict(zip(self.qids, map(slice, self.offsets[:-1].tolist(), self.offsets[1:].tolist()), strict=True))

    def get_ranking(self, qid: str, depth: int | None = None) -> tuple[pl.Series, np.ndarray]:
        """Return the top `depth` docids of `qid` and their scores. Both are empty if `qid` is not in the run."""
        rows = self.rows.get(qid, slice(0, 0))
        scores = self.scores[rows][:depth]
        return self.docids.slice(rows.start, len(scores)), scores

    def truncate(self, depth: int | np.ndarray) -> "Run":
        """Return a run with the top `depth` hits of each query. An array has one depth for each query."""
        counts = np.minimum(np.diff(self.offsets), depth)
        offsets = np.concatenate([[0], counts.cumsum()])
        if offsets[-1] == len(self.scores):
            return self
        rows = np.arange(offsets[-1]) + np.repeat(self.offsets[:-1] - offsets[:-1], counts)
        return replace(self, offsets=offsets, docids=self.docids[rows], scores=self.scores[rows])

    def copy_docids(self) -> "Run":
        """Return a run with copied docids. Polars strings are views, so a truncated run retains all original docids."""
        return replace(self, docids=pl.Series(self.docids.to_list(), dtype=pl.String))

    def to_frame(self, rows: np.ndarray | None = None) -> pl.DataFrame:
        """Return the `qid`, `docid` and 1-based `rank` of `rows`, by default of all rows."""
        rows = np.arange(len(self.scores)) if rows is None else rows
        query_indexes = np.searchsorted(self.offsets, rows, side="right") - 1
        qids = pl.Series(self.qids, dtype=pl.String)[query_indexes]
        return pl.DataFrame({"qid": qids, "docid": self.docids[rows], "rank": rows - self.offsets[query_indexes] + 1})

    def sort_like_trec_eval(self) -> "Run":
        """Return the run in trec_eval's order: by float32 score, with ties broken by descending docid, not by rank."""
        with np.errstate(over="ignore"):
            scores = self.scores.astype(np.float32)
        equals_previous = np.concatenate([[False], scores[1:] == scores[:-1], [False]])
        equals_previous[self.offsets] = False
        tied = np.flatnonzero(equals_previous[:-1] | equals_previous[1:])
        if not len(tied):
            return self
        ties = pl.DataFrame({"row": tied, "tie": np.cumsum(~equals_previous[tied]), "docid": self.docids[tied]})
        order = np.arange(len(scores), dtype=np.uint32)
        order[tied] = ties.sort("tie", "docid", descending=[False, True])["row"].to_numpy()
        return replace(self, docids=self.docids[order], scores=self.scores[order])


def read_run(path: PathLike) -> Run:
    """Read a run.

    Args:
        path: A run in TREC or MS MARCO format, a table with a header, or JSON of the form `{qid: {docid: score}}`.
            It may be gzipped.

    Returns:
        A mapping from qid to hits, by descending score. Equal scores are ordered by the file's ranks.

    Raises:
        InputError: The file is unreadable, malformed or empty, or a query has a duplicate docid.
    """
    frame = _read_json_run(path) if _JSON_START.match(read_head(path)) else read_columns(path, _RUN_FORMAT)
    _reject_duplicates(path, frame, "docid", "Remove one of the two lines. Or are these judgments, not a run?")
    if not (has_scores := "score" in frame.columns):
        frame = _derive_scores(path, frame)
    segments = frame["qid"].rle().struct.unnest()  # Consecutive lines of one query.
    qids, counts = segments["value"], segments["len"].to_numpy()
    docids, scores = frame["docid"], frame["score"].to_numpy()
    ranks = frame["rank" if "rank" in frame.columns else "line"].to_numpy()
    is_unsorted = (scores[1:] > scores[:-1]) | ((scores[1:] == scores[:-1]) & (ranks[1:] < ranks[:-1]))
    is_unsorted[counts.cumsum(dtype=np.int64)[:-1] - 1] = False
    del frame, segments
    if is_unsorted.any() or qids.n_unique() < len(qids):
        qids, counts, order = _sort_rows(qids, counts, scores, ranks)
        docids, scores = docids[order], scores[order]
    return Run(qids.to_list(), np.concatenate([[0], counts.cumsum(dtype=np.int64)]), docids, scores, has_scores)


def count_real_scores(run: Run, path: PathLike | None = None) -> np.ndarray:
    """Return, for each query of `run`, how many hits precede the placeholder scores that `keep_rest` writes.

    Placeholders are the integers after the last fractional score. They are recognized by the provenance of `path`, or
    else by counting down in steps of 1 from just below that score.
    """
    provenance = None if path is None else read_provenance(path)
    has_placeholders = bool(provenance and provenance.settings.get("keep_rest"))
    counts = np.diff(run.offsets)
    for index, rows in enumerate(run.rows.values()):
        scores = run.scores[rows]
        if len(fractional := np.flatnonzero(scores % 1)):
            steps = np.diff(np.floor(scores[fractional[-1] :]))
            if has_placeholders or (len(steps) >= _MIN_COUNTDOWN_LENGTH and (steps == -1).all()):
                counts[index] = fractional[-1] + 1
    return counts


def aggregate_max_passage(hits: Sequence[Hit], delimiter: str, k: int) -> list[Hit]:
    """Return the top `k` documents of the sorted `hits`, each with the score of its best passage (MaxP).

    With the `delimiter` "#", `doc#3` is a passage of the document `doc`.
    """
    best_scores: dict[str, float] = {}
    for hit in hits:
        if len(best_scores) >= k:
            break
        best_scores.setdefault(hit.docid.partition(delimiter)[0] if delimiter else hit.docid, hit.score)
    return [Hit(docid, score) for docid, score in best_scores.items()]


def _read_json_run(path: PathLike) -> pl.DataFrame:
    """Return the `line`, `qid`, `docid` and `score` of each hit in `{query: {docid: score}}`, as BEIR and ranx save."""
    frames = []
    for line_number, record, _ in read_json(path):
        location = format_location(path, line_number)
        for qid, scores in record.items():
            if not isinstance(scores, dict) or not set(map(type, scores.values())) <= {int, float}:
                expected = "a JSON run is {query: {docid: score}}"
                raise InputError(f"{location}: {expected}, but {qid!r:.60} has {scores!r:.60}.")
            if scores:
                values = pl.Series(list(scores.values()), dtype=pl.Float64, strict=False)
                if not values.is_finite().all(ignore_nulls=False):
                    raise InputError(f"{location}: query {qid} has a score that is not finite.")
                frames.append(pl.DataFrame({"line": line_number, "qid": qid, "docid": list(scores), "score": values}))
    if not frames:
        raise InputError(f"{path} contains no hits.")
    return pl.concat(frames, rechunk=True)


def _derive_scores(path: PathLike, frame: pl.DataFrame) -> pl.DataFrame:
    """Return `frame` with the negated ranks as `score`. Without ranks, the line order determines them."""
    if "rank" not in frame.columns or (frame["rank"] == -1).all():  # -1 is a placeholder, not a rank.
        log.warning("%s lists candidates without ranks or scores, so they are ranked in line order.", path)
        frame = frame.with_columns(rank=pl.int_range(1, pl.len() + 1).over("qid").cast(pl.Float64))
    hint = "If that column contains scores, put the header `qid docid score` above it."
    _reject_duplicates(path, frame, "rank", hint)
    if frame.select(pl.col("rank").min()).item() not in (0, 1):
        raise InputError(f"{path}: the ranks do not start at 0 or 1. {hint}")
    return frame.with_columns(score=-pl.col("rank"))


def _sort_rows(
    qids: pl.Series, counts: np.ndarray, scores: np.ndarray, ranks: np.ndarray
) -> tuple[pl.Series, np.ndarray, np.ndarray]:
    """Return the unique qids, their hit counts and the row order, given the run-length encoded `qids` and `counts`."""
    unique_qids = qids.unique(maintain_order=True)
    query_indexes = np.repeat(qids.cast(pl.Enum(unique_qids)).to_physical().to_numpy(), counts)
    hit_counts = np.bincount(query_indexes)
    order = np.argsort(query_indexes, kind="stable")
    for rows in np.split(order, hit_counts.cumsum()[:-1]):  # Sorting per query is faster and needs no copy of the run.
        rows[:] = rows[np.lexsort((ranks[rows], -scores[rows]))]
    return unique_qids, hit_counts, order


def _reject_duplicates(path: PathLike, frame: pl.DataFrame, column: str, hint: str) -> None:
    """Raise `InputError` if two rows have the same `qid` and the same value in `column`."""
    hashes = frame.select(pl.col("qid").hash(1) ^ pl.col(column).hash(2)).to_series()
    sorted_hashes = np.sort(hashes.to_numpy())  # Several times faster and smaller than a hash table of all pairs.
    collisions = sorted_hashes[1:][sorted_hashes[1:] == sorted_hashes[:-1]]
    if not len(collisions):
        return
    duplicates = frame.filter(hashes.is_in(pl.Series(collisions).implode())).filter(pl.len().over("qid", column) > 1)
    if len(duplicates):
        first = duplicates.row(0, named=True)
        second_line = duplicates.filter(pl.col("qid") == first["qid"], pl.col(column) == first[column])["line"][1]
        value = first[column] if column == "docid" else int(first[column])
        raise InputError(
            f"{format_location(path, second_line)}: query {first['qid']} repeats the {column} {value} of line "
            f"{first['line']}. {hint}"
        )
