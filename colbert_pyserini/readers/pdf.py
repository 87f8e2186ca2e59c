"""PDF documents, read by pypdf."""

import re
from collections import Counter
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO

from pypdf import PdfReader

from colbert_pyserini.errors import InputError
from colbert_pyserini.readers.text import Document
from colbert_pyserini.text.ligatures import AMBIGUOUS_HYPHEN, expand_ligatures

MAX_CONTENT_BYTES = 100_000_000
_XOBJECT_INVOCATION = re.compile(rb"(/[^\s/]+)\s+Do\b")
_HYPHENATED_WORD = re.compile(r"\b(\w+)[-\u2010\u00ad] ?\n(\w+)")


def read_document(path: str) -> Document:
    """Return each page's text, then the form fields' values. Raises `InputError` for a scan or an oversized file."""
    with Path(path).open("rb") as file:
        return _extract_text(file) if file.peek(1) else "", {}


def _extract_text(file: BinaryIO) -> str:
    document, form_sizes = PdfReader(file), dict[int, int]()
    sizes = (_measure_content(page.get_contents(), page, form_sizes) for page in document.pages)
    if any(total > MAX_CONTENT_BYTES for total in accumulate(sizes)):
        raise InputError(f"its pages decompress to over the limit of {MAX_CONTENT_BYTES:,} bytes. Split it")
    texts = [page.extract_text() for page in document.pages]
    values = [field.value for field in (document.get_fields() or {}).values() if field.field_type != "/Btn"]
    texts += [text for value in values for text in (value if isinstance(value, list) else [value])]
    text = "\n\n".join(text for text in texts if isinstance(text, str))
    if not text.strip() and any(page.images for page in document.pages):
        raise InputError("a PDF with no text, such as a scan. Run OCR on it")
    # A font's Unicode map may yield surrogates, paired or not.
    return _join_hyphenated_words(expand_ligatures(text)).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _join_hyphenated_words(text: str) -> str:
    """Join words across line-end hyphens. A word's spelling elsewhere in `text` decides whether its hyphen stays."""
    words = set(re.findall(r"\w+", text.lower())) | set(re.findall(r"\b(?=(\w+-\w+))", text.lower()))

    def join_word(match: re.Match[str]) -> str:
        left, right = match.groups()
        is_in_compound = "-" in (text[match.start() - 1 : match.start()], text[match.end() : match.end() + 1])
        is_word_boundary = not (left[-1] + right[0]).isalpha() or (left[-1].islower() and right[0].isupper())
        if is_word_boundary or f"{left}-{right}".lower() in words:
            return f"{left}-{right}"
        if (left + right).lower() in words:
            return left + right
        return f"{left}-{right}" if is_in_compound else left + AMBIGUOUS_HYPHEN + right

    return _HYPHENATED_WORD.sub(join_word, text)


def _measure_content(stream: Any, parent: Any, form_sizes: dict[int, int]) -> int:
    """Return the decompressed size of `stream`, counting a form XObject of `parent` every time that it is drawn."""
    data = b"" if stream is None else stream.get_data()
    size = len(data)
    for name, count in Counter(_XOBJECT_INVOCATION.findall(data)).items():
        try:
            form = parent["/Resources"]["/XObject"][name.decode("latin-1")]
            if form["/Subtype"] == "/Form" and id(form) not in form_sizes:
                form_sizes[id(form)] = 0  # A form may draw itself.
                form_sizes[id(form)] = _measure_content(form, form if "/Resources" in form else parent, form_sizes)
        except (KeyError, TypeError):  # pypdf skips a missing XObject too.
            continue
        size += count * form_sizes.get(id(form), 0)
    return size
