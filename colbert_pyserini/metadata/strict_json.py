"""Parsing JSON that may contain a `where`. A duplicate key is an error, since it would silently drop a condition."""

import json
from collections import Counter
from typing import Any

from colbert_pyserini.errors import InputError


class NotJSONError(InputError):
    """The text is not syntactically valid JSON."""


def parse_strict_json(text: str | bytes) -> Any:
    """Parse `text`. Raises NotJSONError for invalid syntax, and InputError for a duplicate key."""
    try:
        return _DECODER.decode(text if isinstance(text, str) else text.decode(json.detect_encoding(text)))
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise NotJSONError(f"This is not JSON: {error}.") from None


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise InputError(f"Duplicate key {key!r:.60} in a JSON object. Remove one, or combine conditions with $and.")
    return mapping


_DECODER = json.JSONDecoder(object_pairs_hook=_reject_duplicate_keys)  # `json.loads` would construct one for each call.


def parse_where_json(value: Any) -> dict[str, Any]:
    """Return a `where` from JSON text or from an already parsed object."""
    try:
        where = parse_strict_json(value) if isinstance(value, str) else value
    except NotJSONError:
        where = None
    if not isinstance(where, dict):
        raise InputError('The metadata filter `where` must be a JSON object, such as {"year": {"$gte": 2024}}.')
    return where
