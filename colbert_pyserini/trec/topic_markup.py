"""TREC topics in SGML and XML. The SGML files have unclosed tags, so an XML parser cannot read them."""

import html
import re
from collections.abc import Iterator
from typing import Any

from colbert_pyserini.errors import InputError
from colbert_pyserini.readers.text import format_location
from colbert_pyserini.utils.files import PathLike

type TopicRecords = Iterator[tuple[str, dict[str, Any]]]
"""The location of each topic, for error messages, and its fields."""

_TOPIC_START = re.compile(r"<(?:\w+:)?(top|topic)(\s[^<>]*)?>", re.IGNORECASE)
_ID_ATTRIBUTE = re.compile(r"""\s(?:number|num|id)\s*=\s*["']?([^"'\s]*)""", re.IGNORECASE)
_COMMENT_OR_CDATA = re.compile(r"<!--.*?(?:-->|\Z)|<!\[CDATA\[(.*?)(?:\]\]>|\Z)", re.DOTALL)
# Only entities that end in a semicolon: the SGML files contain `R&D` and `cut&copy` unescaped.
_ENTITY = re.compile(r"&#?\w+;")


def parse_markup_topics(path: PathLike, text: str) -> TopicRecords:
    """Yield the number and the title or query of each `<top>` or `<topic>` element in `text`."""
    text = _COMMENT_OR_CDATA.sub(lambda match: html.escape(match[1] or "\n" * match[0].count("\n")), text)
    tags = list(_TOPIC_START.finditer(text))
    if not tags:
        raise InputError(f"{path} contains no <top> or <topic> element. Pass TREC topics, TSV or JSON Lines.")
    topics, line_number, offset = [], 1, 0
    for tag, end in zip(tags, [*(tag.start() for tag in tags[1:]), len(text)], strict=True):
        line_number += text.count("\n", offset, tag.start())
        offset, location, body = tag.start(), format_location(path, line_number), text[tag.end() : end]
        attribute = _ID_ATTRIBUTE.search(tag[2] or "")
        qid = attribute[1] if attribute else _find_element_text(body, "num|number|qid", "Number:")
        query = _find_element_text(body, "title|query", "Topic:")
        if query is None and _find_element_text(body, "docid", ""):
            raise InputError(
                f"{location}: this topic names an article and has no query, as in background linking. "
                "Pass a file with each topic's number and its article's text."
            )
        if qid is None or query is None:
            raise InputError(f"{location}: this topic needs a number, and a <title> or <query>.")
        if not re.search(rf"</(\w+:)?{tag[1]}\s*>", body, re.IGNORECASE):
            raise InputError(f"{location}: this topic has no </{tag[1]}>. Is the file truncated?")
        topics.append((location, qid, query))
    # If both `A1` and `B1` are topics, the judgments must use the original ids.
    qids = {qid for _, qid, _ in topics}
    can_normalize = len(set(map(normalize_qid, qids))) == len(qids)
    for location, qid, query in topics:
        yield location, {"qid": normalize_qid(qid) if can_normalize else qid, "query": query}


def normalize_qid(qid: str) -> str:
    """Return the id that a track's judgments use, as Anserini does: 51 for `051`, and 1 for `MB001`."""
    match = re.fullmatch(r"[A-Za-z]*0*([0-9]+)", qid)
    return match[1] if match else qid


def _find_element_text(body: str, tags: str, label: str) -> str | None:
    """Return the text from one of `tags` to the next tag, without the `label` that NIST prefixes."""
    match = re.search(rf"<(?:\w+:)?(?:{tags})(?:\s[^<>]*)?>(.*?)(?=</?[a-z][^<>]*>|\Z)", body, re.I | re.DOTALL)
    if match is None:
        return None
    text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), match[1])
    return " ".join(text.strip().removeprefix(label).split())
