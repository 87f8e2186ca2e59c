"""Escaping untrusted text for a terminal."""


def to_printable(text: str) -> str:
    """Return `text` with line breaks and control characters replaced by spaces."""
    return "".join(character if character.isprintable() else " " for character in text)
