"""Finding the id field and the text fields of a record by their names."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from colbert_pyserini.errors import InputError

type FieldTiers = tuple[tuple[str, ...], ...]
"""Normalized field names by priority. An earlier tier takes precedence, and two names of one tier are ambiguous."""

# An MS MARCO v2 passage has both a `pid` and its document's `docid`.
PASSAGE_ID: FieldTiers = (("id", "_id"), ("pid", "passageid", "chunkid"), ("docid", "docno", "documentid"))
PASSAGE_BODY: FieldTiers = (
    ("contents",),
    ("text", "passage", "passagetext", "body", "content", "pagecontent", "abstract", "segment", "document"),
)
PASSAGE_TITLE: FieldTiers = (("title",),)
QUERY_ID: FieldTiers = (("qid", "queryid", "questionid", "topicid"), ("id", "_id"), ("num", "number", "topicnumber"))
QUERY_TEXT: FieldTiers = (("query", "querytext", "question", "input"), ("text", "contents", "title"))


@lru_cache(maxsize=1024)
def normalize_field_name(name: str) -> str:
    """Return the form that `Doc ID`, `doc_id` and `doc-id` share. BEIR's `_id` keeps its underscore."""
    return re.sub(r"(?<=.)[\s_-]", "", str(name).strip().lower())


def find_field(names: Iterable[str], tiers: FieldTiers) -> str | None:
    """Return the name with the highest priority in `tiers`, or None. Raises InputError if two names tie."""
    normalized_names = [(name, normalize_field_name(name)) for name in names]
    for tier in tiers:
        matches = [name for name, normalized in normalized_names if normalized in tier]
        if len(matches) > 1:
            raise InputError(f"the fields {matches[0]!r} and {matches[1]!r} are ambiguous")
        if matches:
            return matches[0]
    return None


def require_field(names: Sequence[str], tiers: FieldTiers, role: str) -> str:
    """Return `find_field(names, tiers)`, or raise an InputError that names `role`, such as "the id"."""
    if (field := find_field(names, tiers)) is None:
        raise InputError(f"none of the fields ({', '.join(str(name)[:40] for name in names[:20])}) is {role}")
    return field


@lru_cache(maxsize=256)
def find_text_fields(names: tuple[str, ...]) -> tuple[str, ...]:
    """Return the fields that form a passage's text, in order: the title, if any, and the body."""
    body = require_field(names, PASSAGE_BODY, "the text")
    title = find_field(names, PASSAGE_TITLE)
    # Pyserini indexes only `contents`, even if the record has a title.
    return (body,) if title is None or normalize_field_name(body) == "contents" else (title, body)


def join_text_fields(record: Mapping[str, Any], names: Iterable[str]) -> str:
    """Return the non-empty values of the fields `names`, joined by spaces."""
    parts = []
    for name in names:
        value = record[name]
        if isinstance(value, str):
            if value:
                parts.append(value)
        elif type(value) in (int, float):
            if value == value:  # pandas writes NaN for an empty cell.
                parts.append(str(value))
        elif value is not None:
            raise InputError(f"the field {name!r} contains a {type(value).__name__}, not text")
    return " ".join(parts)


def get_passage_text(record: Mapping[str, Any]) -> str:
    """Return the text of a record. Raises InputError if its text field is missing or ambiguous."""
    return join_text_fields(record, find_text_fields(tuple(record)))
