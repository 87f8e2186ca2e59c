"""The demo's collection, with questions and model-labelled judgments (2 answers the question, 1 helps)."""

from pathlib import Path

from colbert_pyserini.demo.docstrings import load_docstring_passages

__all__ = ["QRELS", "TOPICS", "load_docstring_passages"]

TOPICS = Path(__file__).with_name("topics.tsv")
QRELS = Path(__file__).with_name("qrels.txt")
