"""A retriever and a node postprocessor for LlamaIndex."""

import asyncio
from typing import Any, override

import msgspec
from pydantic import ConfigDict

from colbert_pyserini.encoder import DEFAULT_CHECKPOINT
from colbert_pyserini.errors import InputError
from colbert_pyserini.integrations.common import (
    EncoderField,
    ensure_searcher,
    require_extra,
    retrieve_excerpts,
    serialize_encoder,
)
from colbert_pyserini.search.filters import Where
from colbert_pyserini.search.searcher import Searcher
from colbert_pyserini.search.text_reranking import rerank_texts
from colbert_pyserini.utils.files import PathLike

with require_extra("llama-index"):
    from llama_index.core.postprocessor.types import BaseNodePostprocessor
    from llama_index.core.retrievers import BaseRetriever
    from llama_index.core.schema import MetadataMode, NodeWithScore, QueryBundle, TextNode


class ColBERTRetriever(BaseRetriever):
    """Returns the best window of each of the best passages.

    Args:
        searcher: An open searcher, or an index directory to search in the mode `auto`.
        similarity_top_k: The number of passages.
        where: Conditions on metadata.
        **options: The options of LlamaIndex's `BaseRetriever`.

    Raises:
        InputError: The index stores no text.
    """

    def __init__(
        self, searcher: Searcher | PathLike, similarity_top_k: int = 4, where: Where | None = None, **options: Any
    ) -> None:
        super().__init__(**options)
        self.searcher, self.similarity_top_k, self.where = ensure_searcher(searcher), similarity_top_k, where

    @override
    def _retrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        nodes = []
        for excerpt in retrieve_excerpts(self.searcher, query_bundle.query_str, self.similarity_top_k, [self.where]):
            metadata = msgspec.to_builtins(excerpt.metadata)  # It must be JSON, so dates become ISO 8601 strings.
            node = TextNode(
                id_=excerpt.docid,
                text=excerpt.text,
                metadata=metadata,
                start_char_idx=excerpt.start,
                end_char_idx=excerpt.end,
            )
            nodes.append(NodeWithScore(node=node, score=excerpt.score))
        return nodes

    @override
    async def _aretrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        return await asyncio.to_thread(self._retrieve, query_bundle)


class ColBERTPostprocessor(BaseNodePostprocessor):
    """Re-ranks the nodes of any retriever, with scores from 0 to 1.

    Attributes:
        encoder: A checkpoint's name or directory, or an open `ColBERTEncoder`.
        top_n: The number of results. None returns all.
    """

    model_config = ConfigDict(extra="forbid")

    encoder: EncoderField = DEFAULT_CHECKPOINT
    top_n: int | None = 3

    @classmethod
    @override
    def class_name(cls) -> str:
        return "ColBERTPostprocessor"

    def __getstate__(self) -> dict[str, Any]:
        """Return the state for pickling. The base class would delete an open encoder, from this instance too."""
        return BaseNodePostprocessor.__getstate__(self.model_copy(update={"encoder": serialize_encoder(self.encoder)}))

    @override
    def _postprocess_nodes(
        self, nodes: list[NodeWithScore], query_bundle: QueryBundle | None = None
    ) -> list[NodeWithScore]:
        if query_bundle is None:
            raise InputError("Re-ranking needs the query: pass query_str or query_bundle.")
        texts = [candidate.node.get_content(MetadataMode.EMBED) for candidate in nodes]
        hits = rerank_texts(query_bundle.query_str, texts, self.top_n, encoder=self.encoder)
        return [NodeWithScore(node=nodes[int(hit.docid)].node, score=hit.score) for hit in hits]
