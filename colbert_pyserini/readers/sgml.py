"""TREC's SGML document files, such as Robust04's: a sequence of `<DOC>` elements."""

import re

from colbert_pyserini.readers.text import MAX_DOCUMENT_BYTES, Records, UnreadableFileError, format_location, read_lines
from colbert_pyserini.utils.files import PathLike

_DOC_START = re.compile(r"\s*<DOC[\s>]", re.IGNORECASE)
_DOC_END = re.compile(r"(?<=</DOC>)", re.IGNORECASE)
_DOCID = re.compile(r"""<DOCNO>\s*([^<]*?)\s*</DOCNO>|<DOC\s+id=["']([^"']*)[^>]*>""", re.IGNORECASE)
# The elements that Anserini indexes. The others contain page numbers, codes and subject terms.
_CONTENT = re.compile(r"<(TEXT|HEADLINE|TITLE|HL|HEAD|TTL|DD|DATE|LP|LEADPARA)>.*?(?:</\1>|\Z)", re.DOTALL)


def is_sgml(head: str) -> bool:
    """Return whether a file that begins with `head` contains TREC documents."""
    return bool(_DOC_START.match(head) and _DOCID.search(head))


def read_sgml(path: PathLike) -> Records:
    """Yield the `id` and `contents` of each document."""
    buffer: list[str] = []
    start_line = size = 0
    # TREC's disks contain invalid bytes, which Anserini also replaces.
    for line_number, line in enumerate(read_lines(path, strict=False), 1):
        for fragment in _DOC_END.split(line) if "</" in line else (line,):
            if not buffer:
                if not fragment.strip("\x1a\0 \t\r\n"):
                    continue
                start_line, size = line_number, 0
            buffer.append(fragment)
            size += len(fragment)
            if fragment[-6:].upper() == "</DOC>":
                yield start_line, _parse_document("".join(buffer), format_location(path, start_line)), None
                buffer.clear()
        if size > MAX_DOCUMENT_BYTES:
            break
    if buffer:
        location = format_location(path, start_line)
        raise UnreadableFileError(f"{location}: this document has no </DOC>. Is the file truncated?")


def _parse_document(document: str, location: str) -> dict[str, str]:
    from colbert_pyserini.text.markup import extract_markup_text

    docid = _DOCID.search(document)
    if not docid or len(re.findall("<DOCNO>", document, re.IGNORECASE)) > 1:
        raise UnreadableFileError(f"{location}: a document needs one <DOCNO> between its <DOC> and </DOC>.")
    body = document[docid.end() :]
    _, is_web_page, page = body.partition("</DOCHDR>")
    content = page if is_web_page else "\n".join(element[0] for element in _CONTENT.finditer(body)) or body
    return {"id": docid[1] or docid[2] or "", "contents": extract_markup_text(content, flatten=True)}
