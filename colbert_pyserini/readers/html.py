"""HTML documents."""

from w3lib.encoding import html_to_unicode

from colbert_pyserini.readers.text import Document, read_document_bytes
from colbert_pyserini.text.markup import extract_markup_text


def read_document(path: str) -> Document:
    """Return a page's visible text. The encoding is determined as in a browser."""
    _, markup = html_to_unicode(None, read_document_bytes(path))
    return extract_markup_text(markup), {}
