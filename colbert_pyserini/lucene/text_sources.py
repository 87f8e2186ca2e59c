"""Sources of passage text for on-demand re-ranking: a Lucene index, or any searcher with a `doc` method."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from colbert_pyserini.errors import InputError, InvalidIndexError, MissingPassageError
from colbert_pyserini.lucene.documents import Document
from colbert_pyserini.lucene.index import LuceneIndex
from colbert_pyserini.records import Passage

_TEXT_INDEX_HINT = "Pass the Lucene index that stores the texts as text_index (--text-index)"


class LuceneTextSource:
    """The texts of a Lucene commit. A commit is immutable, so its id is their `version`."""

    def __init__(self, index: LuceneIndex) -> None:
        if not index.has_text():
            raise InvalidIndexError(
                f"The Lucene index {index.path} stores no text to encode. {_TEXT_INDEX_HINT}: one that was built with "
                "--storeRaw, or a prebuilt one whose name has no -slim."
            )
        self.index, self.name = index, str(index.path.resolve())
        self.version: str | None = index.commit_id

    def select_existing(self, docids: Iterable[str]) -> list[str]:
        """Return those of `docids` that exist."""
        return list(self.index.get_doc_numbers(docids))

    def iter_passages(self, docids: Sequence[str]) -> Iterable[Passage]:
        """Return the passages of `docids` in index order. Raises MissingPassageError for an unknown docid."""
        return self.index.iter_passages(docids)

    def doc(self, docid: str) -> Document | None:
        """Return the document with `docid`, or None."""
        return self.index.doc(docid)

    def get_metadata(self, docid: str) -> dict[str, Any]:
        """Return the metadata of the passage `docid`."""
        return self.index.get_metadata(docid)

    def match_where(self, where: Mapping[str, Any], docids: Iterable[str] | None) -> list[str]:
        """Return the docids that satisfy `where`, restricted to `docids` unless that is None."""
        matches = self.index.match_where(where)
        if docids is not None:
            matches &= self.index.match_docids(docids)
        return self.index.get_docids(np.flatnonzero(matches.mask))


class SearcherTextSource:
    """The texts of a custom searcher. They may change at any time, so they have no `version`."""

    version: str | None = None

    def __init__(self, searcher: Any) -> None:
        self._searcher, self.name = searcher, f"a {type(searcher).__name__}"

    def select_existing(self, docids: Iterable[str]) -> list[str]:
        """Return those of `docids` that exist."""
        return [docid for docid in docids if self.doc(docid)]

    def iter_passages(self, docids: Sequence[str]) -> Iterator[Passage]:
        """Yield the passages of `docids`. Raises MissingPassageError for an unknown docid."""
        for docid in docids:
            if (text := self._require_document(docid).contents()) is None:
                raise InputError(f"The searcher's document {docid!r} has no text. {_TEXT_INDEX_HINT}.")
            yield Passage(docid, text, origin=f"the searcher's document {docid}")

    def doc(self, docid: str) -> Document | None:
        """Return the document with `docid`, or None."""
        if (document := self._searcher.doc(docid)) is None:
            return None
        if not any(callable(getattr(document, name, None)) for name in ("contents", "raw")):
            raise InputError(f"`doc` must return an object with `contents()` or `raw()`; got {document!r:.60}.")
        raw, contents = (getattr(document, name, lambda: None)() for name in ("raw", "contents"))
        return Document(docid, raw, contents)

    def _require_document(self, docid: str) -> Document:
        if (document := self.doc(docid)) is None:
            raise MissingPassageError(f"The searcher has no document {docid!r}. Check that it is from this collection.")
        return document

    def get_metadata(self, docid: str) -> dict[str, Any]:
        """Return an empty mapping. Raises MissingPassageError for an unknown docid."""
        self._require_document(docid)
        return {}

    def match_where(self, where: Mapping[str, Any], docids: Iterable[str] | None) -> list[str]:
        """Raise InputError, since these texts have no metadata."""
        raise InputError("`where` needs texts from a Lucene index, which stores the metadata. Filter by ids instead.")


def find_document_source(searcher: Any) -> Any:
    """Return the object whose `doc` returns a searcher's documents, or None. For Pyserini's, it is a `LuceneIndex`."""
    for attribute in ("ssearcher", "sparse_searcher"):  # Of a prebuilt FAISS index, and of a HybridSearcher.
        if hasattr(searcher, attribute):
            return find_document_source(getattr(searcher, attribute))
    if not callable(doc := getattr(searcher, "doc", None)):
        return None
    if getattr(doc, "__module__", "").startswith("pyserini.search."):
        return LuceneIndex.from_searcher(doc.__self__) if hasattr(doc.__self__, "index_dir") else None
    return searcher


def open_text_source(source: Any) -> LuceneTextSource | SearcherTextSource:
    """Return the texts of `source`, which is a searcher or a `LuceneIndex`."""
    if (documents := find_document_source(source)) is None:
        raise InputError(f"There are no texts to encode in {source!r:.60}. {_TEXT_INDEX_HINT}.")
    return LuceneTextSource(documents) if isinstance(documents, LuceneIndex) else SearcherTextSource(documents)
