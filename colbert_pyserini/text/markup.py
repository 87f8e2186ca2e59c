"""Extracting the visible text of HTML, or of the SGML of TREC documents."""

import re

from lxml import etree

from colbert_pyserini.errors import InputError

MAX_HTML_DEPTH = 2_048  # The parser compares an unmatched end tag with every open element.
MAX_TAGS = 1_500_000
_HIDDEN_TAG = re.compile("script|style|template|noscript|svg|iframe|noembed|noframes|rp|rt|rtc")
# These may occur inside a word. Any other tag ends a line.
_INLINE_TAG = re.compile(
    "a|abbr|b|bdi|bdo|big|cite|code|data|del|dfn|em|font|i|ins|kbd|mark|nobr|q|rb|ruby|s|samp|small|span|strike|strong"
    "|sub|sup|time|tt|u|var|wbr"
)


class _TextCollector:
    """A parser target. libxml2 takes quadratic time to build an element with many attributes, so no tree is built."""

    def __init__(self) -> None:
        self._chunks, self._visibility = list[str](), [True]

    # lxml fixes the names of the following methods.
    def start(self, tag: str, attributes: dict[str, str]) -> None:
        if len(self._visibility) > MAX_HTML_DEPTH:
            raise InputError(f"HTML elements are nested deeper than the limit of {MAX_HTML_DEPTH:,}")
        # A user can open what is hidden "until-found", and a script usually shows a hidden body once it has loaded.
        is_hidden = attributes.get("hidden", "until-found").lower() != "until-found"
        is_hidden |= "display:none" in attributes.get("style", "").lower().replace(" ", "")
        is_hidden = (is_hidden and tag not in ("html", "body")) or bool(_HIDDEN_TAG.fullmatch(tag))
        self._visibility.append(self._visibility[-1] and not is_hidden)
        self.data("" if _INLINE_TAG.fullmatch(tag) else "\0")

    def end(self, tag: str) -> None:
        self.data("" if _INLINE_TAG.fullmatch(tag) else "\0")
        self._visibility.pop()

    def data(self, text: str) -> None:
        if self._visibility[-1]:
            self._chunks.append(text)

    def close(self) -> str:
        return "\n".join(filter(None, (" ".join(block.split()) for block in "".join(self._chunks).split("\0"))))


def extract_markup_text(markup: str, *, flatten: bool = False) -> str:
    """Return the visible text of `markup`, with one line for each block.

    Raises `InputError` above `MAX_TAGS` or `MAX_HTML_DEPTH`. With `flatten`, markup that is nested too deeply is parsed
    with its start tags as line breaks.
    """
    if markup.count("<") > MAX_TAGS:
        raise InputError(f"its markup is over the limit of {MAX_TAGS:,} tags. Split it")
    parser = etree.HTMLParser(encoding="utf-8", huge_tree=True, target=_TextCollector())
    try:
        return etree.fromstring(b"<html>" + markup.encode(errors="replace"), parser)
    except InputError:
        if not flatten:
            raise
        return extract_markup_text(re.sub(r"(?i)<(?!(?:script|style)[\s>])[a-z][^\s/<>]*", "<br", markup))
