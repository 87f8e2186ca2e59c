"""The types of metadata values, and the text that denotes a number, a boolean or a date."""

import re
from datetime import date, datetime
from typing import Any, Literal, Self

MetadataType = Literal["text", "number", "boolean", "date"]

# A leading zero or plus sign, or more than 18 digits, marks a code or a telephone number, which is text.
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,17})(\.\d+([eE][-+]?\d{1,3})?|[eE][-+]\d{1,3})?", re.ASCII)
_DATE = re.compile(
    r"(\d{4})[-/](\d\d?)[-/](\d\d?)(?:[T ](\d\d?)(:\d\d(?::\d\d(?:\.\d{1,9})?)?) ?(Z|UTC|[+-]\d\d(?::?\d\d)?)?)?",
    re.ASCII,
)
_AMBIGUOUS_DATE = re.compile(r"\d\d?[-/.]\d\d?[-/.]\d{4}([T ]\d\d?:\d\d.*)?", re.ASCII)
_DECLARED_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


class NumberLiteral:
    """A number whose `str` is its source text, so that `1.10` stays `1.10` in a field that is declared as text."""

    source: str

    def with_source(self, source: str) -> Self:
        """Set the source text, and return this number."""
        self.source = source
        return self

    def __str__(self) -> str:
        return self.source


class _IntLiteral(NumberLiteral, int): ...


class _FloatLiteral(NumberLiteral, float): ...


def attach_source(number: float, source: str) -> float:
    """Return a number that equals `number`, and whose `str` is `source`."""
    if str(number) == source:
        return number
    return (_IntLiteral(number) if isinstance(number, int) else _FloatLiteral(number)).with_source(source)


def parse_number(text: str) -> float | None:
    """Return the int or float that `text` denotes, or None. Text with a leading zero is not a number."""
    match = _NUMBER.fullmatch(text)
    return match and (float(text) if match[2] else int(text))


def parse_boolean(text: str) -> bool | None:
    """Return the value of `true` or `false` in any letter case, or None for other text."""
    return {"true": True, "false": False}.get(text.lower())


def parse_date(text: str) -> datetime | None:
    """Return the time that `text` denotes in year-month-day order, or None if it is not such a date."""
    if not (match := _DATE.fullmatch(text)):
        return None
    year, month, day, hour, minutes, zone = match.groups("")
    time = f"T{hour:0>2}{minutes}{zone.replace('UTC', 'Z')}" if hour else ""
    try:
        return datetime.fromisoformat(f"{year}-{month:0>2}-{day:0>2}{time}")
    except ValueError:
        return None


def is_ambiguous_date(value: object) -> bool:
    """Return whether `value` is text such as `1/2/2024`, in which the day or the month may come first."""
    return isinstance(value, str) and _AMBIGUOUS_DATE.fullmatch(value) is not None


def get_value_type(value: str | float | date) -> MetadataType:
    """Return the type of a scalar. Every `str` is text here, even if `parse_date` accepts it."""
    if isinstance(value, str):
        return "text"
    return "boolean" if isinstance(value, bool) else "date" if isinstance(value, date) else "number"


def convert_value(value: str | float | date, declared_type: MetadataType) -> Any:
    """Return `value` as the declared type, or unchanged if it has no exact equivalent in that type."""
    match declared_type, value:
        case "text", bool():
            return str(value).lower()
        case "text", _:
            return str(value)
        case "number", str() as text if (number := parse_number(text.strip())) is not None:
            return number
        case "boolean", _:
            return _DECLARED_BOOLEANS.get(str(value).strip().lower(), value)
    return value
