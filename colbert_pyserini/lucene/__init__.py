"""BM25 search and Lucene indexes. No other package calls the JVM, and importing this one does not start it.

`index` reads and searches one commit, and `writer` creates commits. Both call Java through `jvm` and `handles`.
"""

from colbert_pyserini.lucene.analysis import make_analyzer
from colbert_pyserini.lucene.bitsets import DocumentBitSet
from colbert_pyserini.lucene.commits import list_commit_files, prune_commits
from colbert_pyserini.lucene.documents import Document
from colbert_pyserini.lucene.index import LuceneIndex
from colbert_pyserini.lucene.prebuilt import locate_index
from colbert_pyserini.lucene.writer import update_index

__all__ = [
    "Document",
    "DocumentBitSet",
    "LuceneIndex",
    "list_commit_files",
    "locate_index",
    "make_analyzer",
    "prune_commits",
    "update_index",
]
