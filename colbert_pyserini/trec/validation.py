"""Validation of the ids and texts of passages and queries. The caller prefixes each error with its location."""

import numbers
import re

from colbert_pyserini.errors import InputError
from colbert_pyserini.utils.limits import MAX_DOCID_BYTES

_INVALID_ID_CHARACTER = re.compile(r"[\s\x00-\x1f\ufeff\ud800-\udfff]")


def validate_id(value: object) -> str:
    """Return `value` as a string that is a valid id in a run file, or raise `InputError`."""
    if not isinstance(value, str):
        # pandas converts integers to floats, which lose digits past 2^53.
        is_exact_float = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
        if isinstance(value, bool) or not (is_exact_float or isinstance(value, numbers.Integral)):
            raise InputError(f"the id {value!r:.60} is neither a string nor an integer")
        value = str(int(value))  # type: ignore[call-overload]
    if not value:
        raise InputError("the id is empty")
    if _INVALID_ID_CHARACTER.search(value):
        raise InputError(
            f"the id {value[:60]!r} contains whitespace or an invisible character, which is invalid in a run file. "
            "Replace it, for example with an underscore"
        )
    if len(value.encode()) > MAX_DOCID_BYTES:
        raise InputError(f"the id {value[:60]!r}... is longer than the limit of {MAX_DOCID_BYTES:,} bytes")
    return value


def validate_ids(values: object) -> list[str]:
    """Return a list of ids as valid strings, or raise `InputError`."""
    if not isinstance(values, list):
        raise InputError(f"expected a list of ids, got {values!r:.60}")
    return list(map(validate_id, values))


def validate_text(text: object, max_characters: int) -> str:
    """Return `text` if it is a valid Unicode string of at most `max_characters`, or raise `InputError`."""
    if not isinstance(text, str):
        raise InputError(f"the text is a {type(text).__name__}, not a string")
    if len(text) > max_characters:
        raise InputError(f"the text has {len(text):,} characters, and the limit is {max_characters:,}. Split it")
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text contains an unpaired surrogate ({text[error.start]!r}). Remove it") from None
    return text
