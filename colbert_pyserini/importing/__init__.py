"""Converting an index of Stanford ColBERT or RAGatouille, without encoding its passages again."""

from colbert_pyserini.importing.convert import import_index

__all__ = ["import_index"]
