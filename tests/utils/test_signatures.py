import importlib
import inspect
from typing import TYPE_CHECKING

import pytest

from colbert_pyserini import ColBERTReranker, Hit
from colbert_pyserini.utils.signatures import has_parameter

if TYPE_CHECKING:
    from pyserini.search.lucene import JScoredDoc


class AnnotatedSearcher:
    def search(self, q: str, k: int = 10) -> list[JScoredDoc]:
        return [Hit("d1", 2.0), Hit("d2", 1.0)]


def test_reranker_accepts_a_searcher_with_a_type_checking_annotation(index):
    hits = ColBERTReranker(index, searcher=AnnotatedSearcher()).search("sky")
    assert {hit.docid for hit in hits} == {"d1", "d2"}


def test_has_parameter_reads_names_without_evaluating_annotations():
    assert has_parameter(AnnotatedSearcher().search, "k")
    assert not has_parameter(AnnotatedSearcher().search, "k0")
    assert not has_parameter(max, "key")  # It has no signature.


@pytest.mark.parametrize("suffix", ["", ".compare", ".pyterrier", ".serve"])
def test_public_signatures_can_be_evaluated(suffix):
    """Notebooks and PyTerrier do so, and an unquoted name from TYPE_CHECKING would raise NameError."""
    module = importlib.import_module(f"colbert_pyserini{suffix}")
    exported = [getattr(module, name) for name in module.__all__]
    methods = [
        method
        for cls in filter(inspect.isclass, exported)
        for name, method in inspect.getmembers(cls, inspect.isfunction)
        if (name == "__init__" or not name.startswith("_")) and method.__module__.startswith("colbert_pyserini")
    ]
    assert [inspect.signature(function) for function in [*filter(inspect.isfunction, exported), *methods]]
