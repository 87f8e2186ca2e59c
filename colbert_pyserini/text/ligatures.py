"""Typographic characters that change how a word is encoded, but not which word it is."""

import re
import unicodedata

# Latin and Armenian ligatures, and Arabic presentation forms.
_LIGATURE = re.compile("[\u0132\u0133\ufb00-\ufb17\ufb50-\ufdff\ufe70-\ufefc]")
AMBIGUOUS_HYPHEN = "\u00ad" * 2
"""Two soft hyphens, which mark a PDF's line-end hyphen that may belong to a compound. Tokenizers of BERT drop them."""
_AMBIGUOUS_WORD = re.compile(rf"\b(\w++){AMBIGUOUS_HYPHEN}(?=(\w+))")


def expand_ligatures(text: str) -> str:
    """Return `text` with each ligature replaced by its letters."""
    return _LIGATURE.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)


def normalize_for_bm25(text: str) -> str:
    """Return `text` without ligatures and soft hyphens, which Lucene's analyzers would keep inside a term."""
    return text if text.isascii() else expand_ligatures(text.replace("\u00ad\n", "").replace("\u00ad", ""))


def make_bm25_contents(text: str) -> str:
    """Return the text to index. A word with an `AMBIGUOUS_HYPHEN` is indexed both whole and as its two parts."""
    pairs = _AMBIGUOUS_WORD.findall(text) if AMBIGUOUS_HYPHEN in text else ()
    return normalize_for_bm25(" ".join([text, *map(" ".join, pairs)]))
