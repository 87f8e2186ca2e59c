"""BM25 over the training collection, for negatives and for the held-out queries' candidates."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from colbert_pyserini.lucene import LuceneIndex, update_index
from colbert_pyserini.records import Passage


class TemporaryBM25Index:
    """An index of `texts` by docid, which the first search builds in `directory`."""

    def __init__(self, texts: Mapping[str, str], directory: Path) -> None:
        self._texts, self._directory = texts, directory
        self._index: LuceneIndex | None = None

    def search(self, query: str, depth: int) -> list[str]:
        """Return the top `depth` docids, best first."""
        if self._index is None:
            shutil.rmtree(self._directory, ignore_errors=True)
            update_index(self._directory, None, add=(Passage(docid, text) for docid, text in self._texts.items()))
            self._index = LuceneIndex(self._directory)
        lucene_docids, _ = self._index.search(query, depth, ordered=True)
        return list(self._index.get_docids(lucene_docids))

    def close(self) -> None:
        """Delete the index. It is safe to call this again."""
        if self._index is not None:
            self._index.close()
            self._index = None
        shutil.rmtree(self._directory, ignore_errors=True)
