"""The demo's output: the measures over all questions, then the questions on which the systems differ most."""

from collections.abc import Iterator
from itertools import zip_longest

from colbert_pyserini.compare import Comparison
from colbert_pyserini.compare.comparison import QueryChange
from colbert_pyserini.compare.formats import format_terminal_table
from colbert_pyserini.compare.tables import Cell, Table, make_number_cell

_HITS_SHOWN = 3
_MARKS = {2: "*", 1: "+"}


def format_report(comparison: Comparison) -> str:
    """Return the report on a `comparison` of two runs. Its first measure selects the examples."""
    baseline, system = comparison.runs
    measure, means = comparison.measures[0], comparison.means
    rows = [
        [Cell(name), *(make_number_cell(means[name][label], ".3f") for label in comparison.requested_measures)]
        for name in comparison.runs
    ]
    difference = comparison.differences[system][measure]
    table = Table(
        f"On all {len(comparison.qrels)} questions (the judgments are model-labelled)",
        ["", *comparison.requested_measures],
        rows,
        f"By {measure}, {system} is better than {baseline} on {difference.wins} and worse on {difference.losses} "
        f"(paired t-test, p = {difference.p_t:.1g}).",
    )
    parts = [format_terminal_table(table)]
    for change_type, changes in zip(("gain", "loss"), comparison.find_largest_changes(system, 1), strict=True):
        parts += ["\n".join(_format_example(comparison, change_type, change)) for change in changes]
    return "\n\n".join([*parts, "* answers the question, and + helps."])


def _format_example(comparison: Comparison, change_type: str, change: QueryChange) -> Iterator[str]:
    yield f'The largest {change_type}: "{change.query}"'
    grades, columns = comparison.qrels[change.qid], []
    for (name, run), score in zip(comparison.runs.items(), (change.baseline, change.score), strict=True):
        hits = run.top.get(change.qid, [])[:_HITS_SHOWN]
        heading = f"  {name}, {comparison.measures[0]} {score:.2f}"
        columns.append([heading, *(f"{_MARKS.get(grades.get(hit.docid, 0), ' ')} {hit.docid}" for hit in hits)])
    width = max(36, *map(len, columns[0]))
    yield from (f"  {left:{width}}  {right}".rstrip() for left, right in zip_longest(*columns, fillvalue=""))
