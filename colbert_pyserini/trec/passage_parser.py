"""Conversion of a collection's records to passages."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice, tee
from typing import Any

from colbert_pyserini.errors import InputError
from colbert_pyserini.metadata.extraction import extract_metadata
from colbert_pyserini.readers.cell_types import infer_column_types, parse_cell
from colbert_pyserini.readers.formats import JSON_SUFFIXES, TABLE_SUFFIXES, read_records
from colbert_pyserini.readers.header import HEAD_LINES
from colbert_pyserini.readers.tables import TableSchema, find_table_header
from colbert_pyserini.readers.text import (
    Records,
    UnreadableFileError,
    format_location,
    get_suffix,
    parse_path,
    read_head,
)
from colbert_pyserini.records import Passage
from colbert_pyserini.text import fields
from colbert_pyserini.trec.validation import validate_id, validate_text
from colbert_pyserini.utils.files import PathLike, is_stream
from colbert_pyserini.utils.limits import MAX_PASSAGE_CHARACTERS

_STANDARD_ID_NAMES, _STANDARD_TEXT_NAMES = sum(fields.PASSAGE_ID, ()), sum(fields.PASSAGE_BODY, ())
log = logging.getLogger(__name__)


class PassageParser:
    """Converts records to passages, using the requested fields or else the standard ones.

    Args:
        id_field: The field that contains the id, or its 1-based column number in a table without a header.
        text_fields: The fields that are joined to form the text, or their column numbers.
        saved_id: The `id_field` saved in the index that is being extended. It applies to records that have it.
        saved_text: The `text_fields` saved in that index, likewise.
        get_metadata_type: Returns a field's type in that index, which a table column of that name then has too.
    """

    def __init__(
        self,
        id_field: str | None = None,
        text_fields: Sequence[str] | None = None,
        saved_id_field: str | None = None,
        saved_text_fields: tuple[str, ...] = (),
        get_metadata_type: Callable[[str], str | None] = lambda name: None,
    ) -> None:
        names: Any = text_fields if isinstance(text_fields, list | tuple) else [text_fields] if text_fields else []
        if not all(isinstance(name, str) for name in (id_field or "", *names)):
            raise InputError(
                f"Field names must be strings; got id_field={id_field!r:.60}, text_fields={text_fields!r:.60}."
            )
        self.id_field, self.text_fields = id_field, tuple(names)
        self._saved_id, self._saved_text = None if id_field else saved_id_field, () if names else saved_text_fields
        self._get_metadata_type = get_metadata_type
        self.select_fields = lru_cache(maxsize=256)(self._select_fields)
        if _are_column_numbers(self.text_fields):
            self._schema = TableSchema((), (), ())
        elif _are_column_numbers(self._saved_text):
            self._schema = TableSchema(_STANDARD_ID_NAMES, _STANDARD_TEXT_NAMES, ())
        else:
            self._schema = TableSchema(
                id_names=(id_field,) if id_field else (*filter(None, [saved_id_field]), *_STANDARD_ID_NAMES),
                text_names=self.text_fields or (*saved_text_fields, *_STANDARD_TEXT_NAMES),
                default_names=("id", "text"),
                rename_hint="select its columns with --id-field and --text-fields",
            )

    def read_records(self, path: PathLike) -> Records:
        """Yield the records of a file. A table with metadata columns is read twice, first to infer their types."""
        records = read_records(path, self._schema)
        if (first := next(records, None)) is None:
            return
        line_number, first_record, raw = first
        records = chain([first], records)
        if raw is None and get_suffix(path) != ".parquet":
            try:
                id_field, text_fields = self.select_fields(tuple(first_record))
            except InputError as error:
                raise InputError(f"{format_location(path, line_number)}: {error}.") from None
            if first_record.keys() != {id_field, *text_fields}:
                records = self._parse_metadata_cells(path, records, list(first_record), (id_field, *text_fields))
        yield from records

    def parse_records(self, path: PathLike, records: Records) -> Iterator[Passage]:
        """Yield a validated passage for each of the `records` of the file `path`."""
        location_prefix = format_location(path, "")
        has_custom_text = bool(self.text_fields or self._saved_text)
        for number, record, raw in records:
            origin = f"{location_prefix}{number}"
            try:
                docid, text, metadata = self.split_record(record)
                if raw is None:
                    docid = docid.strip() if isinstance(docid, str) else docid  # Table cells are often padded.
                elif has_custom_text and not _has_standard_text(record, text):
                    raw = None  # Readers of `raw` would derive a different text from it.
                docid, text = validate_id(docid), validate_text(text, MAX_PASSAGE_CHARACTERS)
            except InputError as error:
                raise InputError(f"{origin}: {error}.") from None
            yield Passage(docid, text, raw, origin, metadata)

    def split_record(self, record: Mapping[str, Any]) -> tuple[Any, str, dict[str, Any] | None]:
        """Return the unvalidated id, the text and the metadata of `record`."""
        id_field, text_fields = self.select_fields(tuple(record))
        metadata = extract_metadata(record, (id_field, *text_fields)) if len(record) > 1 + len(text_fields) else None
        return record[id_field], fields.join_text_fields(record, text_fields), metadata

    def has_passage_fields(self, path: str) -> bool:
        """Return whether a file's header, or any of its first records, has an id field and a text field."""

        def has_id_and_text(names: Iterable[str]) -> bool:
            return bool(
                _filter_present(self._schema.id_names, names) and _filter_present(self._schema.text_names, names)
            )

        if get_suffix(path) not in (*JSON_SUFFIXES, ".parquet"):
            if _are_column_numbers(self.text_fields):
                return get_suffix(path) in TABLE_SUFFIXES
            # The header of a UTF-16 file is recognized too, so that the file is reported rather than skipped.
            lines = re.sub("[\0\ufffd]", "", read_head(path)).splitlines()
            return find_table_header(path, enumerate(lines, 1), self._schema) is not None
        try:
            return any(has_id_and_text(record) for _, record, _ in islice(read_records(path, self._schema), HEAD_LINES))
        except UnreadableFileError:
            raise
        except InputError:  # The first JSON value is not an object.
            return has_id_and_text(re.findall(r'"([^"]{1,100})"\s*:', read_head(path)))

    def _parse_metadata_cells(
        self, path: PathLike, rows: Records, names: list[str], passage_names: tuple[str, ...]
    ) -> Records:
        """Yield `rows` with typed metadata cells, and without the metadata columns that have no name."""
        has_names = bool(self._schema.default_names)
        field_types = {
            name: self._get_metadata_type(name)
            for name in names
            if has_names and name.strip() and name not in passage_names
        }
        rows, first_pass = tee(rows) if is_stream(parse_path(path)) else (rows, read_records(path, self._schema))
        column_types = infer_column_types((row for _, row, _ in first_pass), field_types, path)
        del first_pass  # Otherwise `tee` would buffer all remaining rows.
        for line_number, row, _ in rows:
            metadata = {name: parse_cell(row[name], column_type) for name, column_type in column_types.items()}
            yield line_number, {name: row[name] for name in passage_names} | metadata, None

    def _select_fields(self, names: tuple[str, ...]) -> tuple[str, tuple[str, ...]]:
        """Return the id field and the text fields among the field `names` of a record."""
        try:
            return self._select_id_field(names), self._select_text_fields(names)
        except InputError as error:
            raise InputError(f"{error}. Select the fields with --id-field and --text-fields") from None

    def _select_id_field(self, names: tuple[str, ...]) -> str:
        if name := self.id_field or (self._saved_id if _filter_present([self._saved_id], names) else None):
            return _resolve_name(name, names)
        if not self._schema.default_names and "1" in names:
            return "1"
        return fields.require_field(names, fields.PASSAGE_ID, "the id")

    def _select_text_fields(self, names: tuple[str, ...]) -> tuple[str, ...]:
        saved = self._saved_text
        if not self.text_fields and not saved:
            return fields.find_text_fields(names)
        if len(present := _filter_present(saved, names)) < len(saved):
            with suppress(InputError):
                standard = ("2",) if names == ("1", "2") else fields.find_text_fields(names)
                if _filter_present(present, standard) == present:  # Otherwise a saved text field would be dropped.
                    if len(names) > 1 + len(standard):
                        log.warning("Records without the index's text fields %s are read by %s.", saved, standard)
                    return standard
        return tuple(_resolve_name(name, names) for name in self.text_fields or saved)


def _are_column_numbers(names: Sequence[str]) -> bool:
    return bool(names) and all(map(str.isdigit, names))


def _filter_present(candidates: Iterable[str | None], names: Iterable[str]) -> list[str]:
    """Return the `candidates` that occur in `names`, in any spelling."""
    normalized_names = set(map(fields.normalize_field_name, names))
    return [name for name in candidates if name and fields.normalize_field_name(name) in normalized_names]


def _resolve_name(name: str, names: tuple[str, ...]) -> str:
    """Return the spelling of `name` in `names`. Raises `InputError` if it is missing or ambiguous."""
    return name if name in names else fields.require_field(names, ((fields.normalize_field_name(name),),), repr(name))


def _has_standard_text(record: Mapping[str, Any], text: str) -> bool:
    """Return whether the standard text fields of `record` form `text`."""
    try:
        return fields.get_passage_text(record) == text
    except InputError:
        return False
