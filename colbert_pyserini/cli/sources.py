"""Opening the searcher of `search` and `rerank`, whose first stage and passages need not be those of an index."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from colbert_pyserini.config import BM25Settings, CacheSettings, SearcherSettings
from colbert_pyserini.config.sources import format_flag
from colbert_pyserini.errors import InputError

if TYPE_CHECKING:
    from colbert_pyserini.search.searcher import Searcher


@dataclass(frozen=True)
class SearchSources:
    """The flags that say where candidates and passages come from, validated before anything is loaded.

    Attributes:
        options: The keywords of the searcher.
        first_stage: The flags of an impact or FAISS first stage.
    """

    index: Path | None
    on_demand: bool
    lucene_index: str | None
    cache: CacheSettings
    options: dict[str, Any]
    text_index: str | None = None
    first_stage: SearcherSettings = field(default_factory=SearcherSettings)

    def __post_init__(self) -> None:
        impact, faiss_index = self.first_stage.impact, self.first_stage.faiss_index
        if not self.on_demand:
            if self.index is None:
                raise InputError("Pass --index. Or re-rank with no ColBERT index: --on-demand --lucene-index NAME.")
            for name, value in (self.cache.to_keywords() | {"text_index": self.text_index}).items():
                if value:
                    raise InputError(f"{format_flag(name)} has no meaning without --on-demand.")
        if impact and not self.lucene_index:
            raise InputError("--impact requires --lucene-index, whose type it specifies.")
        if faiss_index and self.lucene_index and (self.text_index or not self.on_demand):
            raise InputError("--lucene-index has no meaning with --faiss-index, which provides the candidates.")
        if self.on_demand and not (self.lucene_index or faiss_index):
            raise InputError("--on-demand needs --lucene-index: the directory or name of a Pyserini index with text.")
        for name in BM25Settings.get_fields().keys() & self.options.keys():
            if faiss_index or (impact and not name.startswith(("rm3", "rocchio"))):
                raise InputError(
                    f"{format_flag(name)} has no meaning with {'--impact' if impact else '--faiss-index'}."
                )

    @contextmanager
    def open_searcher(self, mode: str) -> Iterator[tuple[Searcher, dict[str, Any]]]:
        """Yield the searcher, and these flags as a run's provenance record stores them."""
        from colbert_pyserini.gpu.device import resolve_device
        from colbert_pyserini.lucene.pyserini_searchers import open_faiss_searcher, open_impact_searcher
        from colbert_pyserini.search.presets import open_searcher
        from colbert_pyserini.search.reranker import ColBERTReranker

        options, first_stage, text_index = self.options, self.lucene_index, self.text_index
        record = {
            "lucene_index": self.lucene_index,
            "encoder": options.get("encoder"),
            **self.first_stage.to_keywords(),
        }
        if self.first_stage.impact:
            expansion = BM25Settings.from_keywords(options).with_pyserini_defaults(None, None)
            options = {name: value for name, value in options.items() if name not in BM25Settings.get_fields()}
            first_stage = open_impact_searcher(str(self.lucene_index), self.first_stage, expansion)
            record |= {name: value for name, value in expansion.to_keywords().items() if value not in (None, ())}
        elif self.first_stage.faiss_index:
            first_stage = open_faiss_searcher(self.first_stage, resolve_device(options.get("device", "auto")))
            text_index = text_index or self.lucene_index
        if self.index and not self.on_demand:
            with open_searcher(self.index, mode, searcher=first_stage, **options) as searcher:
                yield searcher, record
            return
        options = options | self.cache.to_keywords()
        with ColBERTReranker.on_demand(first_stage, self.index, text_index=text_index, **options) as reranker:
            yield reranker, record | {"on_demand": True, "text_index": self.text_index}
            store = reranker.store
            size = f"{store.num_docs:,}, in {sum(file.size for file in store.files.values()) / 1e6:,.1f} MB"
            print(f"Passages encoded: {reranker.encoded:,}. The cache contains {size}: {store.path}", file=sys.stderr)
