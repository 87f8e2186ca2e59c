"""Explanations of scores, and excerpts of the text that produced them."""

from colbert_pyserini.explain.breakdown import Mark, Part
from colbert_pyserini.explain.excerpts import Excerpt, find_window_span
from colbert_pyserini.explain.explanation import Explanation, explain

__all__ = ["Excerpt", "Explanation", "Mark", "Part", "explain", "find_window_span"]
