"""Word documents. mammoth converts the content that Word displays to HTML."""

import io
import re
from pathlib import Path
from typing import BinaryIO
from zipfile import ZipFile

import mammoth
from lxml import etree

from colbert_pyserini.errors import InputError
from colbert_pyserini.readers.text import Document
from colbert_pyserini.text.markup import MAX_TAGS, extract_markup_text

MAX_XML_BYTES = 50_000_000
_MAX_STYLE_DEPTH = 10
# Formatting, links and pictures cost mammoth time and add no text. It would skip the text inside the unwrapped tags.
_DROPPED_TAGS = "pPr rPr tcPr rt drawing imagedata instrText footnoteReference endnoteReference"
_UNWRAPPED_TAGS = "r hyperlink fldSimple ruby rubyBase dir bdo oMathPara oval"


def read_document(path: str) -> Document:
    """Return the body, notes, headers and footers. Raises `InputError` past `MAX_XML_BYTES` or `MAX_TAGS`."""
    with Path(path).open("rb") as file:
        return _extract_text(file) if file.peek(1) else "", {}


def _extract_text(file: BinaryIO) -> str:
    package = _parse_package(file)
    (body,) = package.iterfind("{*}document/{*}body")
    w = body.tag.removesuffix("body")  # The `w:` namespace, transitional or strict, in braces.
    _remove_hidden_text(package, w)
    for note_tag in (f"{w}footnote", f"{w}endnote"):
        note_ids = {reference.get(f"{w}id") for reference in body.iter(f"{note_tag}Reference")}
        body.extend([block for note in package.iter(note_tag) if note.get(f"{w}id") in note_ids for block in note])
    body.extend(package.findall(f"{w}hdr/*") + package.findall(f"{w}ftr/*"))
    etree.strip_elements(body, *(f"{{*}}{tag}" for tag in _DROPPED_TAGS.split()))
    etree.strip_tags(body, *(f"{{*}}{tag}" for tag in _UNWRAPPED_TAGS.split()))
    for element in list(body.iter("{*}oMath", f"{w}br", f"{w}cr", f"{w}ptab")):
        text = " ".join(element.itertext())
        element.clear()
        element.tag, element.text = f"{w}t" if text else f"{w}br", text
    with ZipFile(visible_content := io.BytesIO(), "w") as archive:
        archive.writestr("word/document.xml", etree.tostring(body.getparent()))
    return extract_markup_text(mammoth.convert_to_html(visible_content).value)


def _parse_package(file: BinaryIO) -> etree._Element:
    """Return an element whose children are the roots of the archive's `word/*.xml` parts."""
    with ZipFile(file) as archive:
        entries = [entry for entry in archive.infolist() if re.fullmatch(r"word/[^/]+\.xml", entry.filename)]
        if sum(entry.file_size for entry in entries) > MAX_XML_BYTES:
            raise InputError(f"its XML decompresses to over the limit of {MAX_XML_BYTES:,} bytes. Split it")
        parts = [archive.open(entry).read(entry.file_size) for entry in entries]
    if sum(part.count(b"<") for part in parts) > MAX_TAGS:
        raise InputError(f"its XML has over the limit of {MAX_TAGS:,} tags. Split it")
    package = etree.Element("package")
    package.extend(etree.fromstring(part, etree.XMLParser(resolve_entities=False)) for part in parts)
    return package


def _remove_hidden_text(package: etree._Element, w: str) -> None:
    """Remove empty paragraphs, and runs with the `vanish` property, set directly or by a style. mammoth ignores it."""

    def get_value(element: etree._Element, path: str) -> str | None:
        return next((child.get(f"{w}val", "1") for child in element.iterfind(path, {None: w.strip("{}")})), None)

    styles = {style.get(f"{w}styleId", ""): style for style in package.iter(f"{w}style")}
    vanish = {style_id: get_value(style, "rPr/vanish") for style_id, style in styles.items()}
    for _ in range(_MAX_STYLE_DEPTH):
        vanish = {key: value or vanish.get(get_value(styles[key], "basedOn")) for key, value in vanish.items()}
    for paragraph in package.iter(f"{w}p"):
        if next(paragraph.iter("{*}t", f"{w}footnoteReference", f"{w}endnoteReference"), None) is None:
            paragraph.tag = "hidden"
            continue
        inherited = vanish.get(get_value(paragraph, "pPr/pStyle"))
        for run in filter(len, paragraph.iter("{*}r")):
            value = get_value(run, "rPr/vanish") or vanish.get(get_value(run, "rPr/rStyle")) or inherited
            if value in ("1", "true", "on"):
                run.tag = "hidden"
    etree.strip_elements(package, "hidden")
