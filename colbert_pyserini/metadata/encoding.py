"""Encoding a passage's metadata as JSON for storage, and as binary keys for filtering.

All metadata fields share four Lucene fields, so that none can collide with `id` or `contents`. `JSON_FIELD` stores the
metadata. `NAMES_FIELD` has a term for each field name and type, `TERMS_FIELD` a term for each text and boolean, and
`POINTS_FIELD` a point for each number and date. A value's key starts with a hash of its field and type, and sorts as
the value does, so a range of values is a range of keys.
"""

import functools
import hashlib
import json
import struct
from collections.abc import Iterator, Mapping
from datetime import UTC, date, datetime, timedelta
from typing import Any, Literal

from colbert_pyserini.errors import InputError
from colbert_pyserini.metadata.extraction import extract_metadata
from colbert_pyserini.metadata.value_types import MetadataType, parse_date

type KeyType = Literal["text", "number", "boolean", "date", "container"]

FIELD_PREFIX = "colbert."
JSON_FIELD, NAMES_FIELD = f"{FIELD_PREFIX}metadata", f"{FIELD_PREFIX}names"
TERMS_FIELD, POINTS_FIELD = f"{FIELD_PREFIX}terms", f"{FIELD_PREFIX}points"
KEY_TYPES: tuple[KeyType, ...] = ("text", "number", "boolean", "date", "container")
POINT_TYPES = ("number", "date")
POINT_BYTES = 16
MAX_SORTABLE_BYTES = 1_024
"""Lucene limits a term's length. The key of a longer text has this prefix, for ranges, and a hash, for equality."""

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_DATE_TAG = "\ud800date"  # No field can have this name, which is not valid Unicode.
_to_json = json.JSONEncoder(
    sort_keys=True, separators=(",", ":"), default=lambda timestamp: {_DATE_TAG: timestamp.isoformat()}
).encode


def encode_metadata(metadata: Mapping[str, Any]) -> str:
    """Return canonical JSON, with sorted keys and tagged dates, so that equal metadata has equal text."""
    return _to_json(_normalize_metadata(metadata))


def _normalize_metadata(metadata: object) -> dict[str, Any]:
    if not isinstance(metadata, Mapping):
        raise InputError(f"Metadata must be a mapping from names to values, not a {type(metadata).__name__}.")
    return extract_metadata(metadata) or {}


def decode_metadata(text: str) -> dict[str, Any]:
    """Invert `encode_metadata`. An empty `text` means no metadata."""
    return json.loads(text, object_hook=_decode_date) if text else {}


def _decode_date(record: dict[str, Any]) -> Any:
    if (text := record.get(_DATE_TAG)) is None:
        return record
    return datetime.fromisoformat(text) if "T" in text else date.fromisoformat(text)


def encode_index_fields(
    metadata: Mapping[str, Any], field_types: Mapping[str, MetadataType]
) -> tuple[bytes, set[bytes], list[bytes], list[bytes]]:
    """Return one passage's values for the four Lucene fields. Empty text is a value only in a text field."""
    metadata = _normalize_metadata(metadata)
    names, terms, points = set(), list[bytes](), list[bytes]()
    for name, value in _flatten_fields(metadata, ""):
        if value == "" and field_types.get(name, "text") != "text":
            continue
        if isinstance(value, list | dict):
            names.add(encode_name_key(name, "container"))
        else:
            key_type, key = encode_value_key(name, value, field_types.get(name) == "text")
            names.add(encode_name_key(name, key_type))
            (points if key_type in POINT_TYPES else terms).append(key)
    return _to_json(metadata).encode(), names, terms, points


def _flatten_fields(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yield each nested value, including containers, with its dotted field name."""
    if isinstance(value, dict):
        for child_name, item in value.items():
            yield from _flatten_fields(item, f"{name}.{child_name}" if name else child_name)
    elif isinstance(value, list):
        for item in value:
            yield from _flatten_fields(item, name)
    if name:
        yield name, value


@functools.lru_cache(maxsize=4_096)
def encode_name_key(name: str, key_type: KeyType) -> bytes:
    """Return the term in `NAMES_FIELD` that marks passages whose field `name` has a value of this type."""
    return f"{key_type}:".encode() + _encode_text(name)


def decode_name_key(key: bytes) -> str:
    """Return the field name in a term of `NAMES_FIELD`."""
    return key.partition(b":")[2][:MAX_SORTABLE_BYTES].decode(errors="replace")


def encode_value_key(name: str, value: str | float | date, is_text_field: bool = False) -> tuple[KeyType, bytes]:
    """Return a value's type and key. JSON has no dates, so outside a text field, text that denotes a date is one."""
    if isinstance(value, str):
        if is_text_field or (timestamp := parse_date(value)) is None:
            return "text", get_key_prefix(name, "text") + _encode_text(value)
        value = timestamp
    if isinstance(value, bool):
        return "boolean", get_key_prefix(name, "boolean") + bytes([value])
    if isinstance(value, date):
        return "date", get_key_prefix(name, "date") + _encode_number(_to_microseconds(value))
    return "number", get_key_prefix(name, "number") + _encode_number(value)


@functools.lru_cache(maxsize=4_096)
def get_key_prefix(name: str, key_type: KeyType) -> bytes:
    """Return the prefix that all keys of this field and type share."""
    # A point has 6 bytes left for the prefix. With 1,000 fields, the probability of a collision is 1 in 500 million.
    return hashlib.sha256(encode_name_key(name, key_type)).digest()[: 6 if key_type in POINT_TYPES else 16]


def _encode_text(text: str) -> bytes:
    encoded = text.encode(errors="surrogatepass")
    if len(encoded) <= MAX_SORTABLE_BYTES:
        return encoded
    return encoded[:MAX_SORTABLE_BYTES] + hashlib.sha256(encoded).digest()


def _encode_number(number: float) -> bytes:
    """Encode the nearest float and an integer's rounding error, so that 2 equals 2.0 and 64-bit ids stay distinct."""
    nearest = float(number) + 0.0  # The sum turns -0.0 into 0.0.
    remainder = max(-(2**15), min(number - int(nearest), 2**15 - 1)) if isinstance(number, int) else 0
    bits = int.from_bytes(struct.pack(">d", nearest))
    return struct.pack(">QH", bits ^ (2**64 - 1 if nearest < 0 else 2**63), remainder + 2**15)


def _to_microseconds(value: date) -> int:
    timestamp = value if isinstance(value, datetime) else datetime(value.year, value.month, value.day)
    return ((timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)) - _EPOCH) // timedelta(microseconds=1)
