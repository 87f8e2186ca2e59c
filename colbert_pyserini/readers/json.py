"""JSON Lines, JSON arrays and indented JSON, streamed one object at a time.

Event parsers such as ijson report neither an object's line number nor its source text, which an index stores as `raw`.
"""

import json
import re
from collections.abc import Iterator
from itertools import chain

import msgspec

from colbert_pyserini.errors import InputError
from colbert_pyserini.readers.text import NumberedLines, Records, UnreadableFileError, format_location, read_lines
from colbert_pyserini.utils.files import PathLike

_MIN_READ_CHARACTERS = 1 << 16
_OBJECT_SEPARATOR = re.compile(r"[\s,\[\]]*")
_decode_object = msgspec.json.Decoder(dict).decode


def read_json(path: PathLike, lines: NumberedLines | None = None) -> Records:
    """Yield each top-level object, or each object of a top-level array. `lines` defaults to those of `path`."""
    lines = lines or enumerate(read_lines(path), 1)
    for line_number, line in lines:
        if source := line.strip():
            try:
                record = _decode_object(source)
            except (msgspec.DecodeError, RecursionError):
                # The slower parser reads arrays and indented JSON, and describes syntax errors.
                yield from _parse_object_stream(path, line_number, chain([line], (line for _, line in lines)))
                return
            yield line_number, record, source


def _parse_object_stream(path: PathLike, line_number: int, lines: Iterator[str]) -> Records:
    """Yield objects that may span lines or share one. `line_number` tracks the line of `buffer[offset]`."""
    decode = json.JSONDecoder().raw_decode
    buffer, offset, array_depth = "", 0, 0
    while True:
        separator = _OBJECT_SEPARATOR.match(buffer, offset)[0]  # type: ignore[index]
        offset += len(separator)
        line_number += separator.count("\n")
        array_depth += separator.count("[") - separator.count("]")
        try:
            record, end = decode(buffer, offset)
        except json.JSONDecodeError as error:
            # No JSON token spans lines, so an incomplete object fails exactly at the end of the buffer.
            is_incomplete = error.pos == len(buffer)
            # The buffer at least doubles, so a long object is parsed only a few times.
            if is_incomplete and (chunk := _read_chunk(lines, max(len(buffer) - offset, _MIN_READ_CHARACTERS))):
                buffer, offset = buffer[offset:] + chunk, 0
                continue
            if offset == len(buffer) and not array_depth:
                return
            cause = "unexpected end of file" if is_incomplete else error.msg.removesuffix(" at")
            location = format_location(path, line_number)
            raise UnreadableFileError(f"{location}: this is not valid JSON ({cause}). Correct it.") from None
        except (RecursionError, ValueError):
            location = format_location(path, line_number)
            raise InputError(f"{location}: this JSON is nested too deeply or has a huge number.") from None
        if not isinstance(record, dict):
            location = format_location(path, line_number)
            raise InputError(f'{location}: expected a JSON object, such as {{"id": "1", "text": "..."}}.')
        source = buffer[offset:end]
        yield line_number, record, source
        line_number += source.count("\n")
        offset = end


def _read_chunk(lines: Iterator[str], min_characters: int) -> str:
    """Return whole lines that exceed `min_characters` in total, or all remaining lines."""
    chunk, size = [], 0
    for line in lines:
        chunk.append(line)
        size += len(line)
        if size > min_characters:
            break
    return "".join(chunk)
