"""Read training examples from a file or Python objects: triples, or passages that a teacher has scored."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import msgspec
import numpy as np

from colbert_pyserini.errors import InputError
from colbert_pyserini.readers.formats import TABLE_SUFFIXES, read_records
from colbert_pyserini.readers.tables import TableSchema
from colbert_pyserini.readers.text import format_location, get_suffix, read_lines
from colbert_pyserini.text import fields
from colbert_pyserini.trec.validation import validate_id, validate_text
from colbert_pyserini.utils.files import PathLike
from colbert_pyserini.utils.limits import MAX_PASSAGE_CHARACTERS, MAX_QUERY_CHARACTERS

type Triple = tuple[str, str, str]
type Example = tuple[Any, ...]
"""A triple; or a query, its passages and then the list of their scores."""
type TripleSource = PathLike | Iterable[Sequence[Any] | Mapping[str, Any]]
type _Row = tuple[str, Any, list[Any], list[float] | None]
"""An example's location in the input, its query, its passages and their scores."""

_LABEL_SAMPLE_SIZE = 1_000
_MAX_SCORE = 1e30
_QUERY: fields.FieldTiers = (("query", "question", "anchor"), ("qid", "queryid"))
_POSITIVE: fields.FieldTiers = (("positive", "pos", "positivepassage", "relevant"), ("positiveid", "posid", "pospid"))
_NEGATIVE: fields.FieldTiers = (
    ("negative", "neg", "negativepassage", "nonrelevant"),
    ("negativeid", "negid", "negpid"),
)
_PASSAGES: fields.FieldTiers = (("documents", "passages"), ("documentids", "docids", "pids"))
_SCORES: fields.FieldTiers = (("scores",), ("label", "score", "relevance", "rel", "grade"))
_SCHEMA = TableSchema(sum(_QUERY, ()), sum(_POSITIVE, ()), ("query", "positive", "negative"), "rename its columns")
_ID_PATTERN = re.compile(r"(?=.*\d)[\w.#:-]+", re.ASCII)
_LABEL_PATTERN = re.compile(r"-?\d+([.,]\d+)?|true|false|yes|no", re.IGNORECASE)
_LABELED_PAIRS_ERROR = (
    "these are pairs with a label, not triples. Pass them as judgments (--qrels), with --topics and --input"
)


def read_text_triples(source: TripleSource, nway: int | None = None) -> Iterator[Example]:
    """Yield the examples of a source of texts. `nway` keeps only each query's first scored passages."""
    for location, query, passages, scores in _read_rows(source, nway):
        try:
            if all(_ID_PATTERN.fullmatch(str(value).strip()) for value in (query, *passages)):
                raise InputError("these are ids, not texts. Pass --topics and --input as well")
            texts = [validate_text(query, MAX_QUERY_CHARACTERS)]
            texts += [validate_text(passage, MAX_PASSAGE_CHARACTERS) for passage in passages]
            if not all(map(str.strip, texts)):
                raise InputError("a text is empty. If this is a title or a note, remove it")
        except InputError as error:
            raise InputError(f"{location}: {error}.") from None
        yield (*texts, scores) if scores else tuple(texts)


def read_id_triples(
    source: TripleSource, queries: Mapping[str, str], texts: Mapping[str, str], nway: int | None = None
) -> Iterator[Example]:
    """Yield the examples of a source of ids, with their texts looked up in `queries` and `texts`."""
    for location, query, passages, scores in _read_rows(source, nway, has_ids=True):
        try:
            qid, *docids = (
                validate_id(value.strip() if isinstance(value, str) else value) for value in (query, *passages)
            )
            example = (queries[qid], *(texts[docid] for docid in docids))
        except InputError as error:
            raise InputError(f"{location}: {error}. With --topics and --input, triples contain ids.") from None
        except KeyError as error:
            source_name = "collection" if qid in queries else "topics"
            raise InputError(f"{location}: the id {error.args[0]} is not in the {source_name}.") from None
        yield (*example, scores) if scores else example


def _read_rows(source: TripleSource, nway: int | None, *, has_ids: bool = False) -> Iterator[_Row]:
    """Yield the parsed rows. All must have the shape of the first, since a batch is a table."""
    if isinstance(source, str | os.PathLike):
        items = _read_file(source)
    elif isinstance(source, Iterable):
        items = ((f"triple {number}", item) for number, item in enumerate(source, 1))
    else:
        raise InputError(f"triples must be a file or an iterable; got {source!r:.60}.")
    rows = (_parse_row(location, item, nway) for location, item in items)
    if not (sample := list(islice(rows, _LABEL_SAMPLE_SIZE))):
        return
    first_location, _, first_passages, first_scores = sample[0]
    if not first_scores and _has_label_column([passages for _, _, passages, _ in sample], has_ids):
        raise InputError(f"{first_location}: {_LABELED_PAIRS_ERROR}.")
    for row in chain(sample, rows):
        location, _, passages, scores = row
        if bool(scores) != bool(first_scores):
            raise InputError(f"{location}: some rows have scores and some have none. Use one format throughout.")
        if len(passages) != len(first_passages):
            raise InputError(
                f"{location}: {len(passages)} scored passages, but {first_location} has {len(first_passages)}. "
                "Set --nway to the minimum over all queries."
            )
        yield row


def _has_label_column(rows: list[list[Any]], has_ids: bool) -> bool:
    """Return whether the second passage of each row looks like a relevance label."""
    passages, last_column = ({str(row[column]).strip() for row in rows} for column in (0, 1))
    if not has_ids:
        return all(map(_LABEL_PATTERN.fullmatch, last_column)) and not all(map(_ID_PATTERN.fullmatch, passages))
    # If passages are numbered, grades are valid ids too. But real negatives vary as much as the positives do.
    grades = {"-1", "0", "1", "2", "3", "4"}
    return last_column <= grades and (
        len(passages - grades) > len(last_column) or (last_column <= {"0", "1"} and len(rows) > 1)
    )


def _parse_row(location: str, item: object, nway: int | None) -> _Row:
    try:
        query, passages, scores = _split_item(item)
        if scores is None and nway:
            raise InputError("--nway is for passages with a teacher's scores, and this triple has none")
        if scores is not None:
            if len(scores) != len(passages) or len(scores) < (nway or 2):
                requirement = f"equal numbers, at least {nway or 2}"
                raise InputError(f"{len(passages)} passages and {len(scores)} scores, but expected {requirement}")
            if not all(_is_score(score) for score in scores):
                raise InputError(f"each score must be a finite number, unlike {scores!r:.60}")
            passages, scores = passages[:nway], [float(score) for score in scores[:nway]]
    except InputError as error:
        raise InputError(f"{location}: {error}.") from None
    return location, query, passages, scores


def _is_score(value: Any) -> bool:
    return isinstance(value, int | float | np.number) and bool(-_MAX_SCORE < value < _MAX_SCORE)  # NaN is not.


def _split_item(item: Any) -> tuple[Any, list[Any], list[Any] | None]:
    match item:
        case (query, *pairs) if pairs and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
            return query, [passage for passage, _ in pairs], [score for _, score in pairs]
        case (query, positive, negative):
            return query, [positive, negative], None
        case Mapping():
            return _split_record(item)
    raise InputError(f"expected [query, positive, negative] or [query, [passage, score], ...], found {item!r:.60}")


def _split_record(record: Mapping[str, Any]) -> tuple[Any, list[Any], list[Any] | None]:
    names = tuple(record)
    passages, label = fields.find_field(names, _PASSAGES), fields.find_field(names, _SCORES)
    scores = record[label] if label and isinstance(record[label], list) else None
    if label and scores is None and not fields.find_field(names, _NEGATIVE):
        raise InputError(_LABELED_PAIRS_ERROR)
    try:
        query = record[fields.require_field(names, _QUERY, "the query")]
        if passages and scores is not None and isinstance(record[passages], list):
            return query, record[passages], scores
        pair = [
            fields.require_field(names, *role) for role in ((_POSITIVE, "the positive"), (_NEGATIVE, "the negative"))
        ]
    except InputError as error:
        raise InputError(f"{error}. Name them query, positive and negative; or query, documents and scores") from None
    return query, [record[name] for name in pair], scores


def _read_file(path: PathLike) -> Iterator[tuple[str, object]]:
    lines = iter(()) if get_suffix(path) == ".parquet" else read_lines(path)
    first_lines = list(islice(lines, 100))
    first = next(filter(str.strip, first_lines), "")
    if get_suffix(path) not in TABLE_SUFFIXES and _decode_list(first):  # colbert-ai's format: one array on each line.
        numbered = enumerate(chain(first_lines, lines), 1)
        return (
            (format_location(path, number), _decode_list(line) or line) for number, line in numbered if line.strip()
        )
    records = read_records(path, _SCHEMA, chain(first_lines, lines))
    return ((format_location(path, number), record) for number, record, _ in records)


def _decode_list(line: str) -> list[Any] | None:
    try:
        return msgspec.json.decode(line, type=list[str | int | float | bool | list[Any]])
    except msgspec.DecodeError, RecursionError:
        return None
