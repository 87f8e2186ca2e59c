"""Comparing and fusing run files. Nothing here needs Java or torch."""

from colbert_pyserini.compare.across import compare_across
from colbert_pyserini.compare.comparison import Comparison, compare_runs
from colbert_pyserini.compare.formats import render
from colbert_pyserini.compare.fusing import RunFuser, Tuning
from colbert_pyserini.compare.paper_table import Layout
from colbert_pyserini.compare.report import write_report
from colbert_pyserini.compare.significance import Statistics

__all__ = [
    "Comparison",
    "Layout",
    "RunFuser",
    "Statistics",
    "Tuning",
    "compare_across",
    "compare_runs",
    "render",
    "write_report",
]
