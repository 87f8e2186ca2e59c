"""An HTTP service that searches an index and re-ranks texts."""

from colbert_pyserini.serve.access import Access
from colbert_pyserini.serve.generation import SearchSettings
from colbert_pyserini.serve.server import Server

__all__ = ["Access", "SearchSettings", "Server"]
