"""A retriever and a document compressor for LangChain."""

import asyncio
from collections.abc import Sequence
from typing import Annotated, Any, override

from pydantic import BeforeValidator, ConfigDict

from colbert_pyserini.encoder import DEFAULT_CHECKPOINT
from colbert_pyserini.integrations.common import EncoderField, ensure_searcher, require_extra, retrieve_excerpts
from colbert_pyserini.search.filters import Where
from colbert_pyserini.search.searcher import FilterLike
from colbert_pyserini.search.text_reranking import rerank_texts

with require_extra("langchain"):
    from langchain_core.documents import BaseDocumentCompressor, Document
    from langchain_core.retrievers import BaseRetriever


class ColBERTRetriever(BaseRetriever):
    """Returns the best window of each of the best passages.

    `invoke` also takes `k`, a `filter` of ids, and a `where`, which applies in addition to the retriever's.

    Attributes:
        searcher: An open searcher, or an index directory to search in the mode `auto`.
        k: The number of passages.
        where: Conditions on metadata.
    """

    # A misspelled filter that was ignored would return what it was meant to hide.
    model_config = ConfigDict(extra="forbid")

    searcher: Annotated[Any, BeforeValidator(ensure_searcher)]
    k: int = 4
    where: Where | None = None

    @override
    def _get_relevant_documents(
        self,
        query: str,
        *,
        run_manager: Any,
        k: int | None = None,
        where: Where | None = None,
        filter: FilterLike = None,
        verbose: bool = False,  # LangChain applies it to its callbacks, and then forwards it.
    ) -> list[Document]:
        documents = []
        for excerpt in retrieve_excerpts(self.searcher, query, self.k if k is None else k, [self.where, where], filter):
            fields = {"colbert_score": excerpt.score, "colbert_start": excerpt.start, "colbert_end": excerpt.end}
            documents.append(Document(excerpt.text, id=excerpt.docid, metadata=excerpt.metadata | fields))
        return documents

    @override
    async def _aget_relevant_documents(self, query: str, *, run_manager: Any, **options: Any) -> list[Document]:
        return await asyncio.to_thread(self._get_relevant_documents, query, run_manager=run_manager, **options)


class ColBERTCompressor(BaseDocumentCompressor):
    """Re-ranks the documents of any retriever, and adds a `relevance_score` from 0 to 1 to their metadata.

    Attributes:
        encoder: A checkpoint's name or directory, or an open `ColBERTEncoder`.
        top_n: The number of results. None returns all.
    """

    model_config = ConfigDict(extra="forbid")

    encoder: EncoderField = DEFAULT_CHECKPOINT
    top_n: int | None = 3

    @override
    def compress_documents(self, documents: Sequence[Document], query: str, callbacks: Any = None) -> list[Document]:
        hits = rerank_texts(query, [document.page_content for document in documents], self.top_n, encoder=self.encoder)
        results = [(documents[int(hit.docid)], {"relevance_score": hit.score}) for hit in hits]
        return [document.model_copy(update={"metadata": document.metadata | fields}) for document, fields in results]
