"""The results table of a paper: systems by collections and measures, with means and significance marks."""

from dataclasses import dataclass
from string import ascii_lowercase

from colbert_pyserini.compare.across import Comparisons, compute_means, get_measure_labels, list_systems
from colbert_pyserini.compare.comparison import Comparison
from colbert_pyserini.compare.significance import find_significant_pairs
from colbert_pyserini.compare.tables import ABSENT, TEST_NAMES, WORSE, Cell, Table
from colbert_pyserini.errors import InputError


@dataclass(frozen=True)
class Layout:
    """The layout of a table of systems by collections."""

    decimals: int = 4
    pairwise: bool = False
    """Mark each score with the letters of all systems that it significantly exceeds, not only the baseline."""
    transpose: bool = False
    """Use one row for each collection, which suits many collections."""

    def __post_init__(self) -> None:
        if self.decimals not in range(1, 11):
            raise InputError(f"decimals must be an integer from 1 to 10, got {self.decimals!r}.")


def build_paper_table(comparisons: Comparisons, layout: Layout) -> Table:
    """Return the table of systems by collections."""
    systems = list_systems(comparisons)
    if layout.pairwise and len(systems) > len(ascii_lowercase):
        raise InputError(f"pairwise marks support at most 26 systems, got {len(systems)}.")
    letters = dict(zip(systems, ascii_lowercase, strict=False)) if layout.pairwise else {}

    def make_cells(values: dict[str, float], marks: dict[str, str]) -> list[Cell]:
        texts = {system: f"{value:.{layout.decimals}f}" for system, value in values.items()}
        # Scores that print the same are all bold.
        best = texts[max(values, key=values.__getitem__)] if len(values) > 1 else None
        texts = dict.fromkeys(systems, ABSENT) | texts
        return [Cell(text, True, text == best, system in marks, marks.get(system)) for system, text in texts.items()]

    columns = []
    for name, labels in get_measure_labels(comparisons).items():
        for measure, label in labels.items():
            means = {system: run_means[label] for system, run_means in comparisons[name].means.items()}
            columns.append((name, measure, make_cells(means, _compute_marks(comparisons[name], label, letters))))
    overall = compute_means(comparisons) if len(comparisons) > 1 else {}
    columns += [("Mean", measure, make_cells(values, {})) for measure, values in overall.items()]
    collections, measures, cells = map(list, zip(*columns, strict=True))
    names = [f"({letters[system]}) {system}" if letters else system for system in systems]
    has_measure_column = len(set(measures)) > 1
    title, note = ", ".join(dict.fromkeys(measures)), _format_footnote(comparisons, layout, bool(overall))
    if layout.transpose:
        rows = [[Cell(name), *[Cell(measure)] * has_measure_column, *column] for name, measure, column in columns]
        header = ["Collection", *["Measure"] * has_measure_column, *names]
        return Table(title, header, rows, note, summary_rows=len(overall))
    rows = [[Cell(name), *row] for name, row in zip(names, zip(*cells, strict=True), strict=True)]
    if has_measure_column:
        return Table(title, ["System", *measures], rows, note, groups=["", *collections])
    return Table(title, ["System", *collections], rows, note)


def _compute_marks(comparison: Comparison, measure: str, letters: dict[str, str]) -> dict[str, str]:
    """Return the significance mark of each system that has one. An empty mark stands for the default dagger."""
    if not letters:
        differences = {system: by_measure[measure] for system, by_measure in comparison.differences.items()}
        return {system: WORSE * (diff.difference < 0) for system, diff in differences.items() if diff.significant}
    scores = {name: run.scores[measure] for name, run in comparison.runs.items()}
    pairs = find_significant_pairs(scores, comparison.statistics)
    return {winner: "".join(letters[other] for other in letters if (winner, other) in pairs) for winner, _ in pairs}


def _format_footnote(comparisons: Comparisons, layout: Layout, has_mean: bool) -> str:
    first = next(iter(comparisons.values()))
    query_counts = ", ".join(f"{len(comparison.qrels):,} for {name}" for name, comparison in comparisons.items())
    sentences = [f"Queries: {query_counts}."]
    relevance_levels = {name: comparison.relevance_level for name, comparison in comparisons.items()}
    if levels := [f"{level} for {name}" for name, level in relevance_levels.items() if level != 1]:
        sentences.append(f"The relevance level is {', '.join(levels)}.")
    if any(comparison.differences for comparison in comparisons.values()):
        marks = f"Marked: better than {first.baseline}, or with {WORSE} worse,"
        if layout.pairwise:
            marks = "Letters name the systems that a figure is better than,"
        method = f"{TEST_NAMES[first.statistics.test]}, Holm's correction within each collection and measure"
        sentences.append(f"{marks} at p < {first.statistics.alpha:g} ({method}).")
    if has_mean:
        sentences.append("The mean weighs collections equally, and is not tested.")
    return " ".join(sentences)
