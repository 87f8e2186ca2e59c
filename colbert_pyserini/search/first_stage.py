"""The first stage: BM25, or any searcher of the user's."""

import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, override

from colbert_pyserini import lucene
from colbert_pyserini.config import BM25Settings
from colbert_pyserini.errors import InputError
from colbert_pyserini.lucene.prebuilt import locate_external_index, resolve_bm25_settings
from colbert_pyserini.lucene.text_sources import find_document_source
from colbert_pyserini.records import ensure_list
from colbert_pyserini.search.candidates import Candidates
from colbert_pyserini.search.docid_map import DocIdMap
from colbert_pyserini.search.filters import DocFilter
from colbert_pyserini.search.queries import Query
from colbert_pyserini.search.retrievers import Retriever
from colbert_pyserini.store.manifest import LUCENE_DIRECTORY
from colbert_pyserini.store.snapshot import Store
from colbert_pyserini.utils.files import PathLike, to_absolute_path
from colbert_pyserini.utils.parallel import map_parallel
from colbert_pyserini.utils.signatures import has_parameter


def check_searcher(searcher: Any) -> None:
    """Raise `InputError` unless `searcher` has the method `search`."""
    if not callable(getattr(searcher, "search", None)):
        raise InputError(
            f"searcher must be a Lucene index's directory or name, or have `search`; got {searcher!r:.60}."
        )


class FirstStage:
    """The Lucene indexes or the searcher behind a store. Lucene is opened on first use, since that starts the JVM.

    Each open Lucene index is held as a `DocIdMap`, which pairs it with the store's rows.

    `searcher` is any Pyserini searcher, or a Lucene index (open, or its directory or name). With None, the Lucene index
    that the store was built with is searched.
    """

    def __init__(self, store: Store, searcher: Any, settings: BM25Settings) -> None:
        self.store, commit = store, store.manifest.lucene
        self._borrowed_index = searcher if isinstance(searcher, lucene.LuceneIndex) else None
        if self._borrowed_index:
            searcher, settings = self._borrowed_index.path, self._borrowed_index.settings
        self.location = os.fspath(searcher) if isinstance(searcher, str | os.PathLike) else None
        self.searcher: Any = None if self.location else searcher
        if self.searcher is not None:
            check_searcher(searcher)
            if settings != BM25Settings():
                raise InputError("An open searcher keeps its own settings. Set BM25's parameters on it.")
        external = commit.external if commit else None
        self.settings = resolve_bm25_settings(
            settings, self.location or external or "", commit.language if commit else "en"
        )
        # Paths are resolved now, since a link or the working directory may change before Lucene is opened.
        self._override_path, self._external_path = _resolve_location(self.location), _resolve_location(external)
        self._lock = threading.RLock()
        self._docid_maps: dict[str, DocIdMap] = {}

    @property
    def exists(self) -> bool:
        return bool(self.store.manifest.lucene or self.location) or self.searcher is not None

    @property
    def has_text(self) -> bool:
        return bool(self.store.manifest.lucene or self.location) or find_document_source(self.searcher) is not None

    def get_document(self, docid: str) -> lucene.Document | None:
        """Return the document `docid`, or None if there is none."""
        in_lucene = self.searcher is None or self.store.manifest.lucene
        documents = self._get_default_map().index if in_lucene else find_document_source(self.searcher)
        return None if documents is None else documents.doc(docid)

    def get_built_index_map(self) -> DocIdMap:
        """Return the map of the Lucene index that the store was built with, which contains the metadata."""
        return self._get_map("internal", self._open_internal_index)

    def get_search_map(self) -> DocIdMap | None:
        """Return the map of the index to search natively, or None if `searcher` does more than a Lucene search."""
        if self.searcher is None:
            return self._get_default_map()
        view = lucene.LuceneIndex.from_native_searcher(self.searcher)
        return self._get_map("view", lambda: view) if view else None

    def call_searcher(self, text: str, k: int) -> list[Any]:
        """Return the top `k` hits of the user's searcher."""
        search = self.searcher.search
        with self._lock:  # Nothing says that it is thread-safe.
            has_two_depths = has_parameter(search, "k0")  # As Pyserini's HybridSearcher does.
            return ensure_list(search(text, k0=k, k=k) if has_two_depths else search(text, k), "hits")

    def close(self) -> None:
        """Close the Lucene indexes that this object opened."""
        for docid_map in self._docid_maps.values():
            if docid_map.index is not self._borrowed_index:
                docid_map.index.close()

    def _get_default_map(self) -> DocIdMap:
        if index := self._borrowed_index:
            return self._get_map("borrowed", lambda: index)
        if path := self._override_path:
            return self._get_map("override", lambda: lucene.LuceneIndex(lucene.locate_index(path), None, self.settings))
        return self.get_built_index_map()

    def _get_map(self, key: str, open_index: Callable[[], lucene.LuceneIndex]) -> DocIdMap:
        with self._lock:
            if key not in self._docid_maps:
                self._docid_maps[key] = DocIdMap(self.store, open_index())
            return self._docid_maps[key]

    def _open_internal_index(self) -> lucene.LuceneIndex:
        if not (commit := self.store.manifest.lucene):
            raise InputError(
                f"{self.store.path} has no Lucene index, so no BM25, no text and no metadata. "
                "Build it with one, or for BM25 pass a searcher."
            )
        settings = (
            resolve_bm25_settings(BM25Settings(), language=commit.language) if self._override_path else self.settings
        )
        if self._external_path:
            fallback_path = self._override_path or getattr(self.searcher, "index_dir", None)
            index = lucene.LuceneIndex(locate_external_index(self._external_path, fallback_path), None, settings)
        else:
            index = lucene.LuceneIndex(self.store.path / LUCENE_DIRECTORY, commit.generation, settings)
        commit.verify_identity(index.commit_id, index.contents_id, index.path, self.store.path)
        self.store.lease.release()  # The commit's last files are now open, so a writer may delete them.
        return index


def _resolve_location(name: str | None) -> PathLike | None:
    """Return the real path if `name` is a directory, and otherwise `name`, which may be a prebuilt index's."""
    return to_absolute_path(name).resolve() if name and to_absolute_path(name).is_dir() else name


@dataclass
class FirstStageRetriever(Retriever):
    """Retrieves by the query's text, with Lucene or with the user's searcher."""

    first_stage: FirstStage
    ordered: bool = False
    """Whether ties and rounding must be Pyserini's. That takes time, and does not matter if MaxSim alone ranks."""
    include_absent: bool = False
    """Whether a filter may let through passages that are not in the store."""

    stage_name = "bm25"
    needs_vectors = False

    @property
    @override
    def label(self) -> str:
        return "BM25" if self.first_stage.get_search_map() else super().label

    @property
    @override
    def can_prefetch(self) -> bool:
        return self.first_stage.get_search_map() is not None

    @override
    def retrieve(self, queries: Sequence[Query], depth: int, doc_filter: DocFilter | None) -> list[Candidates]:
        texts = [query.get_first_stage_text() for query in queries]
        if not (docid_map := self.first_stage.get_search_map()):
            return [self._retrieve_with_searcher(text, depth, doc_filter) for text in texts]
        lucene_filter = None
        if doc_filter:
            lucene_filter = docid_map.get_lucene_filter(doc_filter, include_absent=self.include_absent)
        results = docid_map.index.batch_search(
            texts, depth, lucene_filter, ordered=self.ordered, read_docids=docid_map.get_docids
        )
        if self.include_absent and not docid_map.is_complete:  # Reading docids from Lucene is slow.
            return map_parallel(docid_map.to_candidates, results)
        return list(map(docid_map.to_candidates, results))

    def _retrieve_with_searcher(self, text: str, depth: int, doc_filter: DocFilter | None) -> Candidates:
        """Ask a searcher, which cannot filter, for ever more hits until enough are allowed or it has no more."""
        target_count = depth
        if doc_filter and (allowed := doc_filter.docids if self.include_absent else doc_filter.rows) is not None:
            target_count = min(depth, len(allowed))
        k = depth
        while True:
            hits = self.first_stage.call_searcher(text, k) if target_count else []
            candidates = Candidates.from_items(self.first_stage.store, hits)
            if doc_filter:
                eligible = candidates if self.include_absent else candidates.select(candidates.rows >= 0)
                candidates = doc_filter.apply(eligible, include_absent=self.include_absent)
            if not doc_filter or len(hits) < k or len(candidates) >= target_count:
                return candidates.select(slice(depth))
            k *= 4
