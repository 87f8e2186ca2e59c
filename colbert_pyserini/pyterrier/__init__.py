"""Transformers, an indexer and an artifact for PyTerrier."""

from importlib.util import find_spec

from colbert_pyserini.errors import SetupError

if not find_spec("pyterrier"):
    raise SetupError("The transformers need PyTerrier: run `pip install 'colbert-pyserini[pyterrier]'`.")

from colbert_pyserini.pyterrier.artifact import Artifact, Indexer
from colbert_pyserini.pyterrier.java import share_java
from colbert_pyserini.pyterrier.text_scorer import TextScorer
from colbert_pyserini.pyterrier.transformers import Reranker, Retriever, TextLoader

__all__ = ["Artifact", "Indexer", "Reranker", "Retriever", "TextLoader", "TextScorer", "share_java"]
