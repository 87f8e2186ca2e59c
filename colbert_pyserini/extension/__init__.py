"""ColBERT's searchers in Pyserini's namespace. This directory is installed as `pyserini.search.colbert`."""

from colbert_pyserini import ColBERTEncoder, ColBERTHybridSearcher, ColBERTReranker, ColBERTSearcher

__all__ = ["ColBERTEncoder", "ColBERTHybridSearcher", "ColBERTReranker", "ColBERTSearcher"]
