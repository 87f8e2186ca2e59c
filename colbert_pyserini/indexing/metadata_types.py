"""One type for each metadata field of an index: declared by the user, recorded in the manifest, or inferred."""

import functools
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, cast

from colbert_pyserini.errors import InputError
from colbert_pyserini.indexing.metadata import format_names
from colbert_pyserini.lucene import LuceneIndex
from colbert_pyserini.metadata.value_types import (
    MetadataType,
    convert_value,
    get_value_type,
    is_ambiguous_date,
    parse_date,
)
from colbert_pyserini.records import Passage
from colbert_pyserini.store.manifest import MAX_LISTED_FIELDS, RecordedType

log = logging.getLogger(__name__)

_DATE_TEXT = "date text"
"""The type of a string that denotes a date. It is valid in both date fields and text fields."""


class MetadataTypeChecker:
    """Checks the passages of one change against the types of the index's fields.

    `declared_types` are the user's, to which values are converted. `recorded_types` are the manifest's. `open_base`
    returns the Lucene commit that is being changed, for the fields that the manifest does not list.
    """

    def __init__(
        self,
        declared_types: Mapping[str, MetadataType],
        recorded_types: Mapping[str, RecordedType],
        open_base: Callable[[], LuceneIndex] | None,
    ) -> None:
        self._declared_types, self._recorded_types, self._open_base = declared_types, recorded_types, open_base
        self.get_type = functools.cache(self._get_type)
        self.field_types: dict[str, MetadataType] = {}
        """The type of each field that the passages have, once they have all been checked."""
        self._examples = defaultdict[str, dict[str, tuple[Any, str]]](dict)
        """By field and value type, the first value and its origin."""
        self._counts = Counter[tuple[str, str]]()
        self._object_origins: dict[str, str] = {}
        """By field, the origin of its first object value."""

    def _get_stored_type(self, name: str) -> RecordedType | None:
        return _read_field_type(self._open_base(), name) if self._open_base else None

    def _get_type(self, name: str) -> MetadataType | None:
        """Return the type that the values of the field `name` must have, or None if it is to be inferred."""
        field_type = self._declared_types.get(name) or self._recorded_types.get(name) or self._get_stored_type(name)
        return None if field_type == "mixed" else field_type

    def find_retyped_fields(self, field_types: Mapping[str, MetadataType]) -> list[str]:
        """Return the fields whose stored values have a different type from the one in `field_types`."""
        return [
            name
            for name, field_type in field_types.items()
            if self._recorded_types.get(name) != field_type and self._get_stored_type(name) not in (None, field_type)
        ]

    def check_passages(self, passages: Iterable[Passage]) -> Iterator[Passage]:
        """Yield the passages with declared fields converted. Raises InputError for a value of another type."""
        for passage in passages:
            if passage.metadata:
                passage.metadata = self._check_value("", passage.metadata, passage.origin)
            yield passage
        self._check_objects()
        self.field_types = {name: self.get_type(name) or self._infer_type(name) for name in self._examples}
        if not self._open_base and (unused_names := self._declared_types.keys() - self.field_types.keys()):
            log.warning("metadata_types declares %s, which no passage has.", format_names(unused_names))

    def _check_value(self, name: str, value: Any, origin: str) -> Any:
        if isinstance(value, dict):
            self._object_origins.setdefault(name, origin)
            prefix = f"{name}." if name else ""
            return {key: self._check_value(prefix + key, item, origin) for key, item in value.items()}
        if isinstance(value, list):
            return [self._check_value(name, item, origin) for item in value]
        examples = self._examples[name]
        if value == "":  # In a non-text field, this is a missing value.
            return value
        if declared_type := self._declared_types.get(name):
            value = convert_value(value, declared_type)
        value_type = _DATE_TEXT if isinstance(value, str) and parse_date(value) else get_value_type(value)
        self._counts[name, value_type] += 1
        if value_type not in examples:
            if (field_type := self.get_type(name)) and not _are_compatible(value_type, field_type):
                raise _make_type_error(name, value, origin, f"its type in the index is {field_type}")
            for other_type, (other_value, other_origin) in examples.items():
                if not _are_compatible(value_type, other_type):
                    raise _make_type_error(name, value, origin, f"it is {other_value!r:.60} at {other_origin}")
            examples[value_type] = value, origin
        return value

    def _check_objects(self) -> None:
        """Raise if a field has both objects and single values: a negated filter on one form would match the other."""
        for name, origin in self._object_origins.items():
            if name and (self._examples.get(name) or self.get_type(name)):
                raise _make_object_error(name, origin, "an object, but elsewhere it is a single value")
        parents = {name[:index] for name in self._recorded_types for index, dot in enumerate(name) if dot == "."}
        for name in (parents & self._examples.keys()) - self._recorded_types.keys():
            for value, origin in self._examples[name].values():
                raise _make_object_error(name, origin, f"{value!r:.60}, but in the index it is an object")

    def _infer_type(self, name: str) -> MetadataType:
        """Return the type of the field `name`. If at least half of its strings are dates, the others are errors."""
        examples = self._examples[name]
        if "text" in examples and self._counts[name, _DATE_TEXT] >= self._counts[name, "text"]:
            date_text, origin = examples[_DATE_TEXT]
            raise _make_type_error(name, *examples["text"], f"it is the date {date_text!r} at {origin}")
        value_type = "text" if "text" in examples else next(iter(examples), "text")
        return cast(MetadataType, value_type.replace(_DATE_TEXT, "date"))


def _are_compatible(first_type: str, second_type: str) -> bool:
    return first_type == second_type or {first_type, second_type} in ({_DATE_TEXT, "date"}, {_DATE_TEXT, "text"})


def _make_type_error(name: str, value: Any, origin: str, conflict: str) -> InputError:
    description = "an ambiguous date; write it as year-month-day" if is_ambiguous_date(value) else get_value_type(value)
    return InputError(
        f"{origin}: the metadata field {name!r:.60} is {value!r:.60} ({description}), but {conflict}. "
        f"A field has one type: correct the value, or declare the type with --metadata-types {name:.60}=TYPE on "
        "`index` or `sync` (metadata_types= in Python), where TYPE is text, number, boolean or date."
    )


def _make_object_error(name: str, origin: str, conflict: str) -> InputError:
    return InputError(
        f"{origin}: the metadata field {name!r:.60} is {conflict}. A field has one type: correct or rename it, or "
        "exclude it with --metadata-fields."
    )


def _read_field_type(index: LuceneIndex, name: str) -> RecordedType | None:
    value_types = index.get_value_types(name)
    return "mixed" if len(value_types) > 1 else next(iter(value_types), None)


def collect_recorded_types(
    index: LuceneIndex, names: Iterable[str], previous_types: Mapping[str, RecordedType]
) -> dict[str, RecordedType]:
    """Return the types for a new manifest. A field keeps its previous type even while no passage has it."""
    field_types = {name: field_type for name in names if (field_type := _read_field_type(index, name))}
    for name, field_type in previous_types.items():
        if field_type != "mixed" and len(field_types) < MAX_LISTED_FIELDS:
            field_types.setdefault(name, field_type)
    return dict(sorted(field_types.items()))
