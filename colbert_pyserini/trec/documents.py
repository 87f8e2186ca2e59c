"""A document as a passage, whose id is the document's path."""

import re
from functools import cache, partial
from urllib.parse import quote

import xxhash

from colbert_pyserini.metadata.extraction import extract_metadata
from colbert_pyserini.readers.formats import read_document
from colbert_pyserini.records import Passage
from colbert_pyserini.trec.validation import validate_text
from colbert_pyserini.utils.limits import MAX_DOCID_BYTES, MAX_PASSAGE_CHARACTERS

# The percent sign is escaped too, so that no two paths have the same id.
_ESCAPED_CHARACTER = re.compile(r"[%\s\x00-\x1f\x7f\ufeff\ud800-\udfff]")
_percent_encode = cache(partial(quote, errors="surrogatepass"))


def path_to_docid(relative_path: str) -> str:
    """Return the path, percent-encoded where a run file requires it. An overlong path is truncated and hashed."""
    docid = _ESCAPED_CHARACTER.sub(lambda match: _percent_encode(match[0]), relative_path)
    if len(encoded := docid.encode()) > MAX_DOCID_BYTES:
        return f"{encoded[: MAX_DOCID_BYTES - 34].decode(errors='ignore')}%%{xxhash.xxh3_128_hexdigest(encoded)}"
    return docid


def read_document_passage(path: str, relative_path: str) -> Passage:
    """Return the document at `path`. `relative_path` determines its id and its `path` metadata field."""
    text, metadata = read_document(path)
    text = validate_text(text.strip(), MAX_PASSAGE_CHARACTERS)
    return Passage(path_to_docid(relative_path), text, None, path, extract_metadata(metadata | {"path": relative_path}))
