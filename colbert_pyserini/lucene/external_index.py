"""Inferring what an index that this package did not write leaves unrecorded: its type, analyzer and duplicate ids."""

import contextlib
import functools
import itertools
import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from colbert_pyserini.errors import InputError, InvalidIndexError
from colbert_pyserini.lucene.analysis import analyze_text, list_mapped_languages, make_analyzer
from colbert_pyserini.lucene.documents import read_document
from colbert_pyserini.lucene.index_reader import DocNumbers, get_terms, iter_terms, list_segments
from colbert_pyserini.lucene.jvm import JavaObject, load_lucene_class, lock_jvm

_warn_once = functools.cache(logging.getLogger(__name__).warning)

SAMPLE_DOCUMENTS, SAMPLE_CHARACTERS, SAMPLE_TERMS = 8, 400, 200
MIN_MATCH_FRACTION = 0.9
"""The fraction of an analyzer's terms that must be indexed. It is below 1, as a record may have unindexed fields."""

type DocidBatches = Iterator[tuple[DocNumbers, list[str]]]
type Postings = set[tuple[int, str]]
"""Pairs of a document number and a term."""


def reject_impact_index(reader: JavaObject, path: Path) -> None:
    """Raise InvalidIndexError for an impact index. The caller holds the JVM lock.

    Anserini writes an impact as the term frequency, and 1 as every document length. In an index of text, no term
    frequency exceeds the document's length.
    """
    sample = sorted({index * reader.maxDoc() // SAMPLE_DOCUMENTS for index in range(SAMPLE_DOCUMENTS)})
    if (
        _has_unit_lengths(reader, sample)
        and (number := _find_document_with_repeated_term(reader)) is not None
        and _has_unit_lengths(reader, [number])
    ):
        raise InvalidIndexError(
            f"{path} is an impact index (such as SPLADE or uniCOIL), which BM25 cannot search. Search it with "
            f"--impact, or in Python with searcher=LuceneImpactSearcher({str(path)!r}, query_encoder)."
        )


def _has_unit_lengths(reader: JavaObject, sorted_numbers: list[int]) -> bool:
    norms = load_lucene_class("index.MultiDocValues").getNormValues(reader, "contents")
    if norms is None:
        return False
    return all(norms.longValue() <= 1 for number in sorted_numbers if norms.advanceExact(number))


def _find_document_with_repeated_term(reader: JavaObject) -> int | None:
    """Return a document with a term frequency above 1, or None if the first `SAMPLE_TERMS` terms show none."""
    if (terms := get_terms(reader, "contents")) is None:
        return None
    cursor = terms.iterator()
    for _ in iter_terms(cursor, SAMPLE_TERMS):
        if cursor.totalTermFreq() > cursor.docFreq():
            postings = cursor.postings(None)
            for _ in range(min(cursor.docFreq(), SAMPLE_TERMS)):
                if (number := postings.nextDoc()) >= 0 and postings.freq() > 1:
                    return number
    return None


def has_possible_duplicates(reader: JavaObject) -> bool:
    """Return False only if all docids are unique, which Pyserini does not enforce. The caller holds the JVM lock."""
    segments = list_segments(reader)
    if len(segments) != 1:
        return bool(segments)
    docid_terms = segments[0][1].terms("id")
    return docid_terms is not None and docid_terms.size() != docid_terms.getSumDocFreq()


def drop_duplicate_docids(iter_batches: Callable[[], DocidBatches], path: Path) -> DocidBatches:
    """Yield the batches with only the first occurrence of each docid, and warn if any was dropped.

    A first pass over hashes avoids keeping every docid in memory.
    """
    hashes = [np.fromiter(map(hash, docids), np.int64) for _, docids in iter_batches()]
    unique_hashes, counts = np.unique(np.concatenate(hashes), return_counts=True)
    seen, duplicates = set[str](), list[str]()
    for (numbers, docids), batch_hashes in zip(iter_batches(), hashes, strict=True):
        is_first = np.ones(len(docids), bool)
        for index in np.flatnonzero(np.isin(batch_hashes, unique_hashes[counts > 1])):
            if docids[index] in seen:
                is_first[index] = False
                duplicates.append(docids[index])
            seen.add(docids[index])
        yield numbers[is_first], list(itertools.compress(docids, is_first))
    if duplicates:
        _warn_once(
            f"{path} has duplicate ids, such as {duplicates[0]!r}. "
            f"The first document with each id is used, and {len(duplicates):,} are skipped."
        )


def sample_texts(reader: JavaObject, is_live: NDArray[np.bool_]) -> dict[int, str]:
    """Return the stored texts of up to `SAMPLE_DOCUMENTS` evenly spaced live documents, by document number."""
    numbers, texts = np.flatnonzero(is_live), {}
    for number in numbers[:: len(numbers) // SAMPLE_DOCUMENTS + 1].tolist():
        with contextlib.suppress(InvalidIndexError), lock_jvm():
            texts[number] = read_document(reader.storedFields(), number, "").contents() or ""
    return texts


def detect_language(reader: JavaObject, texts: dict[int, str], expected_language: str) -> str | None:
    """Return the language whose analyzer built the index, judging by `texts`, which are keyed by document number.

    Returns `expected_language` unless there is evidence against it, and None if no known analyzer matches instead.
    """
    texts = {number: suffix for number, text in texts.items() if (suffix := _get_text_suffix(text))}
    with lock_jvm():
        if (terms := get_terms(reader, "contents")) is None:
            return expected_language
        if not texts:
            return expected_language if _is_consistent_with_cjk_terms(terms, expected_language) else None
        expected_postings = _analyze_texts(texts, expected_language)
        is_indexed = _check_postings(terms, expected_postings)
        if (expected_fraction := _get_true_fraction(is_indexed)) >= MIN_MATCH_FRACTION:
            return expected_language
        # "sw" represents the languages that share the whitespace analyzer.
        best_fraction, best_language = max(
            (_get_true_fraction(_check_postings(terms, _analyze_texts(texts, language))), language)
            for language in {"en", "sw", *list_mapped_languages()}
        )
        if best_fraction >= MIN_MATCH_FRACTION and best_fraction - expected_fraction >= 1 - MIN_MATCH_FRACTION:
            return best_language
        # The stored text may simply differ from the indexed text. But words that are indexed unchanged, although the
        # expected analyzer would change them, indicate another stemmer.
        words = {(number, word) for number, text in texts.items() for word in re.findall(r"\w+", text.lower())}
        unchanged_count = sum(_check_postings(terms, words - expected_postings))
        return None if 0 < is_indexed.count(False) <= 4 * unchanged_count else expected_language


def make_language_error(path: Path, language: str, detected_language: str | None) -> InputError:
    """Return the error for an index that was not built with the analyzer of `language`."""
    hint = "the --language that it was built with"
    if detected_language:
        hint = f"--language {detected_language}, whose analyzer matches its terms"
    return InputError(
        f"The Lucene index {path} was not built with the analyzer of language={language!r}, so BM25 would miss its "
        f"terms. Pass {hint}, or in Python pass a LuceneSearcher that has the index's analyzer as searcher=."
    )


def _get_true_fraction(flags: list[bool]) -> float:
    return sum(flags) / max(len(flags), 1)


def _get_text_suffix(text: str) -> str:
    """Return the last complete words of `text`. Its start may be a title that was indexed in another field."""
    if len(text) > SAMPLE_CHARACTERS:
        text = "".join(text[-SAMPLE_CHARACTERS:].split(maxsplit=1)[-1:])
    return text.encode(errors="replace").decode()


def _analyze_texts(texts: dict[int, str], language: str) -> Postings:
    analyzer = make_analyzer(language)
    return {(number, term) for number, text in texts.items() for term in analyze_text(analyzer, text)}


def _check_postings(terms: JavaObject, postings: Postings) -> list[bool]:
    """Return whether each of `postings` is in the index."""
    cursor, bytes_ref_class = terms.iterator(), load_lucene_class("util.BytesRef")
    return [
        bool(cursor.seekExact(bytes_ref_class(term.encode()))) and cursor.postings(None).advance(number) == number
        for number, term in postings
    ]


def _is_consistent_with_cjk_terms(terms: JavaObject, language: str) -> bool:
    """Return False if the analyzer of `language` would split most of the index's terms of CJK ideographs."""
    cursor = terms.iterator()
    if cursor.seekCeil(load_lucene_class("util.BytesRef")("\u4e00".encode())).toString() == "END":
        return True
    analyzer = make_analyzer(language)
    is_split = [len(analyze_text(analyzer, term.utf8ToString())) > 1 for term in iter_terms(cursor, SAMPLE_TERMS)]
    return _get_true_fraction(is_split) < 0.5
