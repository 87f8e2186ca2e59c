"""Parsing a `where` into a tree of conditions on metadata keys. No value is ever interpreted as query syntax."""

from collections import defaultdict
from collections.abc import Mapping, Set
from dataclasses import dataclass
from reprlib import Repr
from typing import Any

import numpy as np

from colbert_pyserini.errors import InputError
from colbert_pyserini.metadata.encoding import (
    KEY_TYPES,
    MAX_SORTABLE_BYTES,
    POINT_BYTES,
    KeyType,
    encode_value_key,
    get_key_prefix,
)
from colbert_pyserini.metadata.extraction import extract_metadata
from colbert_pyserini.metadata.value_types import is_ambiguous_date

MAX_NESTING_DEPTH = 16
MAX_CONDITIONS = 256
MAX_VALUES = 100_000

_RANGE_OPERATORS = ("$gt", "$gte", "$lt", "$lte")
_OPERATORS = ("$eq", "$ne", "$in", "$nin", *_RANGE_OPERATORS, "$exists")
format_value = Repr(maxstring=60, maxlevel=2).repr


@dataclass(frozen=True)
class Exists:
    """The field has any value."""

    field: str


@dataclass(frozen=True)
class OneOf:
    """The field has a value whose key is in `keys`."""

    field: str
    key_type: KeyType
    keys: frozenset[bytes]
    text_keys: frozenset[bytes] = frozenset()
    """For dates that were passed as strings, the keys of those strings, which match a text field."""


@dataclass(frozen=True)
class Between:
    """The field has a value whose key is in the half-open range [`start`, `stop`)."""

    field: str
    key_type: KeyType
    start: bytes
    stop: bytes


@dataclass(frozen=True)
class Not:
    """The negation of a condition."""

    operand: "Condition"


@dataclass(frozen=True)
class AllOf:
    """A conjunction."""

    operands: tuple["Condition", ...]


@dataclass(frozen=True)
class AnyOf:
    """A disjunction."""

    operands: tuple["Condition", ...]


type Condition = Exists | OneOf | Between | Not | AllOf | AnyOf


def parse_where(where: Mapping[str, Any]) -> Condition:
    """Return the condition tree of `where`. Anything unrecognized raises InputError, so that no filter fails open."""
    return _Parser().parse_mapping(where, 0)


class _Parser:
    """A recursive parser that enforces the size limits over a whole `where`."""

    def __init__(self) -> None:
        self._condition_count = self._value_count = 0

    def parse_mapping(self, where: object, depth: int) -> Condition:
        if not isinstance(where, Mapping) or not where:
            raise InputError(
                "`where` must map one or more fields to values, as in {'year': {'$gte': 2024}}; "
                f"got {format_value(where)}."
            )
        if depth > MAX_NESTING_DEPTH:
            raise InputError(f"`where` may nest $and and $or at most {MAX_NESTING_DEPTH} levels deep.")
        return AllOf(tuple(self._parse_entry(name, operand, depth) for name, operand in where.items()))

    def _parse_entry(self, name: object, operand: Any, depth: int) -> Condition:
        if name in ("$and", "$or"):
            if not isinstance(operand, list | tuple) or not operand:
                raise InputError(f"{name} takes a list of one or more conditions, not {format_value(operand)}.")
            return (AllOf if name == "$and" else AnyOf)(tuple(self.parse_mapping(item, depth + 1) for item in operand))
        if not isinstance(name, str) or name.startswith("$"):
            raise InputError(f"The keys of `where` must be field names, $and or $or; got {format_value(name)}.")
        self._condition_count += 1
        if self._condition_count > MAX_CONDITIONS:
            raise InputError(f"`where` may name fields at most {MAX_CONDITIONS} times. Use $in for a list of values.")
        operators = operand if isinstance(operand, Mapping) else {"$eq": operand}
        if not operators or not set(operators) <= set(_OPERATORS):
            unknown: object = next((operator for operator in operators if operator not in _OPERATORS), {})
            raise InputError(
                f"{format_value(unknown)}, under {format_value(name)}, is not an operator. "
                f"Use {', '.join(_OPERATORS)}. A nested field is named with a dot, as in author.name."
            )
        bounds = {operator: value for operator, value in operators.items() if operator in _RANGE_OPERATORS}
        conditions = [self._parse_operator(name, *item) for item in operators.items() if item[0] not in bounds]
        if bounds:
            conditions.append(_parse_range(name, bounds))
        return AllOf(tuple(conditions))

    def _parse_operator(self, name: str, operator: str, operand: Any) -> Condition:
        if operator == "$exists":
            if not isinstance(operand, bool | np.bool_):
                raise InputError(f"$exists takes true or false, not {format_value(operand)}.")
            return Exists(name) if operand else Not(Exists(name))
        values = [operand] if operator in ("$eq", "$ne") else operand
        if not isinstance(values, list | tuple | Set) and getattr(values, "ndim", 0) != 1:
            raise InputError(f"{operator} takes a list of values, not {format_value(operand)}.")
        self._value_count += len(values)
        if self._value_count > MAX_VALUES:
            raise InputError(f"`where` may list at most {MAX_VALUES:,} values.")
        keys = defaultdict[KeyType, set[bytes]](set)
        text_keys = defaultdict[KeyType, set[bytes]](set)
        for value in values:
            key_type, key = _encode_operand(name, value)
            keys[key_type].add(key)
            if key_type == "date" and isinstance(value, str):
                text_keys[key_type].add(encode_value_key(name, value, is_text_field=True)[1])
        # An empty list matches nothing, and its field must still exist.
        membership = AnyOf(
            tuple(
                OneOf(name, key_type, frozenset(keys[key_type]), frozenset(text_keys[key_type]))
                for key_type in list(keys) or KEY_TYPES[:1]
            )
        )
        return membership if operator in ("$eq", "$in") else Not(membership)


def _parse_range(name: str, bounds: Mapping[str, Any]) -> Between:
    """Return all bounds as one condition, so that a single value of a list must satisfy them all."""
    if ambiguous_date := next(filter(is_ambiguous_date, bounds.values()), None):
        raise InputError(
            f"The bound {format_value(ambiguous_date)} of {format_value(name)} is an ambiguous date. "
            "Write it as year-month-day."
        )
    bound_keys = {operator: _encode_operand(name, value) for operator, value in bounds.items()}
    key_type, *other_types = {key_type for key_type, _ in bound_keys.values()}
    if other_types or key_type == "boolean":
        raise InputError(f"The bounds of {format_value(name)} must be all numbers, all dates or all text.")
    prefix = get_key_prefix(name, key_type)
    starts, stops = [prefix], [prefix + b"\xff" * POINT_BYTES]
    for operator, (_, key) in bound_keys.items():
        if len(key) > len(prefix) + MAX_SORTABLE_BYTES:
            raise InputError(f"A text that bounds {format_value(name)} may have at most {MAX_SORTABLE_BYTES:,} bytes.")
        # Nothing sorts between a key and that key followed by a zero byte.
        (starts if operator.startswith("$gt") else stops).append(key + b"\0" * (operator in ("$gt", "$lte")))
    return Between(name, key_type, max(starts), min(stops))


def _encode_operand(name: str, operand: Any) -> tuple[KeyType, bytes]:
    value = (extract_metadata({"value": operand}) or {}).get("value")
    if isinstance(value, list | dict):
        raise InputError(
            f"Compare {format_value(name)} with one value, or with several by $in, not with {format_value(value)}."
        )
    if value is None or (type(operand) is str and value != operand):
        raise InputError(
            f"{format_value(name)} cannot be compared with {format_value(operand)}. For an empty field, use $exists."
        )
    if isinstance(value, int) and abs(value) > 2**64:
        raise InputError(f"{format_value(name)} cannot be compared with an integer of over 64 bits: index it as text.")
    return encode_value_key(name, value)
