"""Classification of a collection's files as documents (one passage), record files (many passages) or skipped files.

`among_documents` is set for a directory that contains documents, or that is below one that does. A table there may be
unrelated data, so it counts as a record file only if it names an id field and a text field.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from colbert_pyserini.errors import InputError
from colbert_pyserini.readers.formats import RECORD_READERS, get_document_suffix
from colbert_pyserini.readers.header import HEAD_LINES
from colbert_pyserini.readers.sgml import is_sgml
from colbert_pyserini.readers.text import HEAD_BYTES, UnreadableFileError, get_suffix, read_bytes, read_head
from colbert_pyserini.trec.destinations import is_colbert_index, is_lucene_index
from colbert_pyserini.trec.directory_listing import EXTERNAL_LINK, NO_FIELDS, UNSUPPORTED_TYPE, DirectoryListing

_README_NAME = re.compile(r"(.*/)?(readme|licen[cs]e)[^/]*$", re.IGNORECASE)
_AUXILIARY_NAME = re.compile(rf"(.*/)?_|{_README_NAME.pattern}", re.IGNORECASE)
_CORPUS_NAME = re.compile(r"(corpus|collection)(/.+|[-_.]?\d[-\dof]*)?\.(jsonl?|tsv|parquet)(\.gz)?$", re.IGNORECASE)
# Queries and judgments as BEIR, MS MARCO and LoTTE name them. `help-topics.jsonl` and `topics/` may contain passages.
_EVALUATION_NAME = re.compile(
    r"(^|[/._-])qrels(\b|_)|(^|[/.])(((train|dev|test|eval)[_-]|docv?2?[a-z]*[_-])?(queries(\b|_)|topics\.)"
    r"|(questions|qas)\.(search|forum)\.)",
    re.IGNORECASE,
)
_EVALUATION_SUFFIXES = (*RECORD_READERS, "", ".txt", ".trec", ".xml", ".qrels", ".train", ".dev", ".test")
_TSV_ROW = re.compile(r"(?![\d:]+:\d+\t)\S*[^\s:.)]\t[^\t]")  # The id is not `1.`, `Name:` or `12:30`.
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_JSON_PASSAGE = re.compile(r'\{\s*"(_?id|docid|pid)":.*"(contents|text|passage)":')


def select_files(
    root: Path, has_passage_fields: Callable[[str], bool], *, among_documents: bool = False
) -> DirectoryListing:
    """Return the listing of the directory `root`. Raises `InputError` if it is an index, unreadable or ambiguous."""
    listing, external_links = DirectoryListing(str(root)), set[str]()
    try:
        if is_lucene_index(root):
            raise InputError(f"{root} is a Lucene index. Pass it as --lucene-index, not as the collection.")
        if is_colbert_index(root):
            raise InputError(f"{root} is a ColBERT index. Pass it as --index, and the collection as --input.")
        names = list(listing.walk_files(external_links))
    except OSError as error:
        raise UnreadableFileError(f"Cannot read {error.filename}: {error.strerror}.") from None
    classifier = _FileClassifier(listing, has_passage_fields)
    names = _exclude_evaluation_files(classifier, names, among_documents)
    has_documents = among_documents or _detect_documents(classifier, [n for n in names if n not in external_links])

    for name in names:
        is_primary = not _AUXILIARY_NAME.match(name)
        if name in external_links and (has_documents or not _has_record_suffix(name)):
            # Shards are often links, as in Hugging Face's cache. Among documents, a link could expose any file.
            listing.skipped[EXTERNAL_LINK].append(name)
        elif is_primary and classifier.is_record_file(name, among_documents=has_documents):
            listing.files[name] = False
        elif get_document_suffix(name):
            listing.files[name] = True
        else:
            listing.skipped[NO_FIELDS if is_primary and _has_record_suffix(name) else UNSUPPORTED_TYPE].append(name)

    record_files = [name for name, is_document in listing.files.items() if not is_document]
    # If shards are recognized only by their content, an unreadable file may be another one, so raise its error.
    if classifier.unreadable_names and not all(map(_has_record_suffix, record_files)):
        read_head(listing.get_path(min(classifier.unreadable_names)))
    if record_files and not has_documents:
        for name in [name for name, is_document in listing.files.items() if is_document]:
            listing.skipped["about the collection"].append(name)
            del listing.files[name]
    return listing


def select_single_document(
    path: Path, has_passage_fields: Callable[[str], bool], *, among_documents: bool = False
) -> DirectoryListing | None:
    """Return a listing of only the file `path` if it is a document, or None if it is a record file."""
    listing, suffix = DirectoryListing(str(path.parent), {path.name: True}), get_document_suffix(path.name)
    if suffix is None or is_sgml(head := read_head(path)):
        return None
    if suffix == ".txt" and not among_documents:
        lines = _split_head(head)
        # A single tab suffices, so that malformed rows are reported rather than read as prose.
        if not lines or any(re.match(r"\S.*\t", line) for line in lines):
            return None
    classifier = _FileClassifier(listing, has_passage_fields)
    return None if classifier.is_record_file(path.name, among_documents=among_documents) else listing


@dataclass
class _FileClassifier:
    """Classifies the files of `listing` by their suffix, or else by their head."""

    listing: DirectoryListing
    has_passage_fields: Callable[[str], bool]
    """Returns whether the file at a path names an id field and a text field."""
    unreadable_names: set[str] = field(default_factory=set)
    """The files whose head could not be read."""

    def is_document(self, name: str) -> bool:
        return get_document_suffix(name) is not None and not self.is_record_file(name)

    def is_record_file(self, name: str, *, among_documents: bool = False) -> bool:
        document_suffix = get_document_suffix(name)
        if document_suffix not in (None, ".txt"):
            return False
        if document_suffix is None and _has_record_suffix(name):
            return not among_documents or self.has_passage_fields(self.listing.get_path(name))
        if (head := self.read_head(name)) is None:
            return not among_documents  # Reading it as a record file reports the error.
        if is_sgml(head):
            return True
        if not (lines := _split_head(head)):  # An empty shard must not turn the other shards into documents.
            return document_suffix is not None and not among_documents
        if among_documents:
            return bool(_JSON_PASSAGE.match(lines[0])) or ("\t" in lines[0] and self._has_header(name))
        return bool(_JSON_START.match(head)) or _are_tsv_rows(lines) or self._has_header(name)

    def read_head(self, name: str) -> str | None:
        path = self.listing.get_path(name)
        try:
            if get_document_suffix(name):
                return read_bytes(path, HEAD_BYTES).decode("utf-8-sig", "replace")
            return read_head(path)
        except (UnreadableFileError, OSError):
            self.unreadable_names.add(name)
            return None

    def _has_header(self, name: str) -> bool:
        try:
            return self.has_passage_fields(self.listing.get_path(name))
        except InputError:  # Prose that begins like JSON, or that has a line which resembles a header.
            return False


def _exclude_evaluation_files(classifier: _FileClassifier, names: list[str], among_documents: bool) -> list[str]:
    """Return `names` without queries and judgments, which must never become passages.

    For a test collection, only the corpus is returned.
    """
    listing = classifier.listing
    evaluation_names = {
        name for name in filter(_EVALUATION_NAME.search, names) if get_suffix(name) in _EVALUATION_SUFFIXES
    }
    if evaluation_names and not among_documents:
        other_names = [name for name in names if name not in evaluation_names and not _AUXILIARY_NAME.match(name)]
        corpus = dict.fromkeys(filter(_CORPUS_NAME.match, other_names))
        top_level_names = (name for name in evaluation_names if _EVALUATION_NAME.search(name.partition("/")[0]))
        if corpus and any("qrels" in name.lower() or classifier.is_record_file(name) for name in top_level_names):
            listing.skipped["not in the corpus of a test collection"] += [name for name in names if name not in corpus]
            return list(corpus)
        name = next(filter(classifier.is_record_file, sorted(evaluation_names)), None)
        if name and not any(map(classifier.is_document, other_names)):
            raise InputError(
                f"{listing.root} contains {name}, whose name indicates queries or judgments. "
                "Pass the file of passages itself, or a directory that contains only passages."
            )
    if excluded := set(filter(_has_record_suffix, evaluation_names)):
        listing.skipped["named like queries or judgments"] += sorted(excluded)
    return [name for name in names if name not in excluded]


def _detect_documents(classifier: _FileClassifier, names: list[str]) -> bool:
    """Return whether `names` include a document that is content. Raises `InputError` if that is ambiguous."""
    primary_names = dict.fromkeys(name for name in names if not _AUXILIARY_NAME.match(name))
    # Blogs keep their pages in directories such as `_posts`. Tools that write shards give such names to `.txt` logs.
    if not any(
        classifier.is_document(name)
        for name in names
        if name in primary_names or not (_README_NAME.match(name) or get_document_suffix(name) == ".txt")
    ):
        return False
    # Markdown with nothing but headerless rows may be shards with notes, or documents with a table.
    other_names = [name for name in primary_names if get_suffix(name) != ".md"]
    if all(map(classifier.is_record_file, other_names)):
        for name in other_names:
            has_rows = get_suffix(name) == ".tsv" or _are_tsv_rows(_split_head(classifier.read_head(name) or ""))
            if has_rows and not classifier.is_record_file(name, among_documents=True):
                raise InputError(
                    f"{classifier.listing.root} contains Markdown, and {name}, which has rows but no header that names "
                    "an id and a text. If the rows are passages, put the line id<TAB>text above them, or move the "
                    "Markdown away. If not, hide the file, or rename it to .md to read it as one document."
                )
    return True


def _has_record_suffix(name: str) -> bool:
    return get_suffix(name) in RECORD_READERS


def _split_head(head: str) -> list[str]:
    return [line for line in head.split("\n", HEAD_LINES)[:HEAD_LINES] if line.strip()]


def _are_tsv_rows(lines: list[str]) -> bool:
    """Return whether at least half of `lines` are rows, so that a malformed row does not make its file a document."""
    return 2 * sum(bool(_TSV_ROW.match(line)) for line in lines) >= len(lines) > 0
