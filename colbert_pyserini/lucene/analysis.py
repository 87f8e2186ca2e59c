"""Pyserini's analyzer for each language, and locating a query's terms in a passage for highlighting."""

import functools
import itertools
import re

from colbert_pyserini.errors import InputError
from colbert_pyserini.lucene.handles import get_handle, run
from colbert_pyserini.lucene.jvm import JavaObject, cast, load_anserini_class, load_lucene_class, lock_jvm
from colbert_pyserini.text.ligatures import normalize_for_bm25

MAX_HIGHLIGHT_CHARACTERS = 20_000
"""Terms are located only this far into a text, since each token takes several calls into the JVM."""

_WHITESPACE_LANGUAGES = ("ha", "so", "sw", "yo")
# Half of an excerpt: up to 400 characters that end at white space, or exactly 400 in a script that has none.
_CHUNK = re.compile(r".{1,400}\Z|.{1,400}(?=\s)|.{400}", re.DOTALL)


def list_mapped_languages() -> list[str]:
    """Return the language codes in Anserini's `AnalyzerMap`. The caller holds the JVM lock."""
    return load_anserini_class("analysis.AnalyzerMap").analyzerMap.keySet().toArray()


def make_analyzer(language: str | None) -> JavaObject:
    """Return a new instance of Pyserini's analyzer for `language`. Raises InputError if there is none."""
    with lock_jvm(language):
        if language == "en":
            return load_anserini_class("analysis.DefaultEnglishAnalyzer").newDefaultInstance()
        if language in _WHITESPACE_LANGUAGES:
            return load_lucene_class("analysis.core.WhitespaceAnalyzer")()
        if language not in list_mapped_languages():
            supported = ", ".join(sorted({"en", *_WHITESPACE_LANGUAGES, *list_mapped_languages()}))
            raise InputError(f"Pyserini has no analyzer for language={language!r}. It supports {supported}.")
        return load_anserini_class("analysis.AnalyzerMap").getLanguageSpecificAnalyzer(language)


_get_shared_analyzer = functools.cache(make_analyzer)


def analyze_text(analyzer: JavaObject, text: str) -> list[str]:
    """Return the terms of `text` without their offsets, which takes a fixed number of calls into the JVM."""
    with lock_jvm("a text"):
        return list(
            run(
                get_handle("Object[] List.toArray()"),
                load_anserini_class("analysis.AnalyzerUtils").analyze(analyzer, text),
            )
        )


def find_matching_terms(query: str, text: str, language: str) -> list[tuple[int, int, str]]:
    """Return the start, end and term of each occurrence of a query term in `text`, in order and without overlap."""
    analyzer = _get_shared_analyzer(language)
    query_terms = set(analyze_text(analyzer, normalize_for_bm25(query)))
    normalized_characters = list(map(normalize_for_bm25, text[:MAX_HIGHLIGHT_CHARACTERS]))
    # Java's offsets count UTF-16 code units of the normalized text. A character above U+FFFF has two.
    source_offsets = [
        index for index, piece in enumerate(normalized_characters) for _ in range(len(piece) + (piece > "\uffff"))
    ]
    source_offsets.append(len(normalized_characters))
    matches: list[tuple[int, int, str]] = []
    for term, java_start, java_end in _analyze_with_offsets(analyzer, "".join(normalized_characters)):
        if term in query_terms:
            start, end = max(source_offsets[java_start], matches[-1][1] if matches else 0), source_offsets[java_end]
            if start < end:
                matches.append((start, end, term))
    return matches


def find_best_span(query: str, text: str, language: str) -> tuple[int, int]:
    """Return the span of up to 800 characters with the most distinct terms of `query`, and then the most matches."""
    chunks = list(_CHUNK.finditer(text))
    if len(chunks) <= 2:
        return 0, len(text)
    analyzer = _get_shared_analyzer(language)
    query_terms = set(analyze_text(analyzer, query))
    matches = [[term for term in analyze_text(analyzer, chunk[0]) if term in query_terms] for chunk in chunks]
    scores = [(len({*left, *right}), len(left) + len(right), len(left)) for left, right in itertools.pairwise(matches)]
    best = scores.index(max(scores))
    start, end = chunks[best].start(), chunks[best + 1].end()
    return end - len(text[start:end].lstrip()), end


def _analyze_with_offsets(analyzer: JavaObject, text: str) -> list[tuple[str, int, int]]:
    with lock_jvm("a text"):
        stream = analyzer.tokenStream("contents", text)
        try:
            term = cast(_add_attribute(stream, "CharTermAttribute"), "java.lang.CharSequence")
            offsets, tokens = _add_attribute(stream, "OffsetAttribute"), []
            stream.reset()
            while stream.incrementToken():
                tokens.append((term.toString(), offsets.startOffset(), offsets.endOffset()))
            return tokens
        finally:
            stream.close()


def _add_attribute(stream: JavaObject, name: str) -> JavaObject:
    attribute = stream.addAttribute(load_lucene_class(f"analysis.tokenattributes.{name}")._class)
    return cast(attribute, f"org.apache.lucene.analysis.tokenattributes.{name}")
