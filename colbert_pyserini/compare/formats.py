"""Rendering of a comparison for the terminal, Markdown, LaTeX, CSV and JSON, with ids and queries escaped."""

import csv
import io
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields
from itertools import groupby
from typing import Any

import msgspec
from rich.cells import cell_len

from colbert_pyserini.compare import across
from colbert_pyserini.compare.comparison import Comparison
from colbert_pyserini.compare.paper_table import Layout, build_paper_table
from colbert_pyserini.compare.significance import Difference
from colbert_pyserini.compare.tables import ABSENT, WORSE, Cell, Table, build_tables, collect_notes
from colbert_pyserini.errors import InputError

FORMATS = ("table", "json", "csv", "markdown", "latex")
TERMINAL_CELL_CHARACTERS = 100
_LATEX = {character: "\\" + character for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    # At the start of a row, these would be parsed as arguments of the preceding line break.
    "[": "{[}",
    "*": "{*}",
    WORSE: r"$\downarrow$",
}


def check_format(format: str, per_query: bool = False) -> None:
    """Raise `InputError` unless `format` exists and, if `per_query` is set, supports per-query scores."""
    if format not in FORMATS:
        raise InputError(f"format must be one of {', '.join(FORMATS)}; got {format!r}.")
    if per_query and format not in ("csv", "json"):
        raise InputError(f"per_query requires the format csv or json, got {format!r}.")


def render(
    comparison: Comparison | across.Comparisons,
    format: str = "table",
    *,
    changed_queries: int = 3,
    per_query: bool = False,
    layout: Layout | None = None,
) -> str:
    """Format a comparison as text.

    Args:
        comparison: A result of `compare_runs`, or of `compare_across` for a table of systems by collections.
        format: `table`, `markdown`, `latex`, `csv` or `json`.
        changed_queries: The number of largest gains, and of largest losses, to list for each run.
        per_query: Whether to include each query's scores. Requires `csv` or `json`.
        layout: The layout of a table of systems by collections.

    Returns:
        The text, without a trailing newline.

    Raises:
        InputError: The format is unknown, or does not support `per_query` or `layout`.
    """
    check_format(format, per_query)
    if isinstance(comparison, Mapping):
        across.check_compatible(comparison)
    elif not isinstance(comparison, Comparison):
        raise InputError(f"comparison must be a result of compare_runs, got {comparison!r:.60}.")
    if layout not in (None, Layout()) and not (
        isinstance(layout, Layout) and isinstance(comparison, Mapping) and format not in ("json", "csv")
    ):
        raise InputError("Decimals, pairwise marks and transposing are for --across, as a table, markdown or latex.")
    if format == "json":
        return msgspec.json.format(msgspec.json.encode(_build_json(comparison, changed_queries, per_query))).decode()
    if format == "csv":
        return _format_csv(_iter_csv_rows(comparison, per_query))
    formatters = {"table": format_terminal_table, "markdown": _format_markdown_table, "latex": _format_latex_table}
    if isinstance(comparison, Mapping):
        tables = [build_paper_table(comparison, layout or Layout())]
    else:
        tables = build_tables(comparison, changed_queries)
    return "\n\n".join(filter(None, [*map(formatters[format], tables), "\n".join(format_notes(comparison, format))]))


def format_notes(comparison: Comparison | across.Comparisons, format: str = "table") -> list[str]:
    """Return the notes of a comparison as escaped lines of `format`."""
    prefix = {"markdown": "-", "latex": "%"}.get(format, "Note:")
    escape = _escape_markdown if format == "markdown" else _to_single_line
    messages = across.collect_notes_across(comparison) if isinstance(comparison, Mapping) else collect_notes(comparison)
    return [f"{prefix} {escape(note)}" for note in messages]


def _to_single_line(text: str) -> str:
    """Replace whitespace and control characters, which would end a row or act as terminal escape codes."""
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text)


def format_terminal_table(table: Table) -> str:
    """Return `table` as aligned plain text."""
    columns = []
    for column, (numeric, cells) in enumerate(zip(table.numeric, zip(*table.rows, strict=True), strict=True)):
        marks = [(cell.mark or "*") * cell.significant for cell in cells]
        mark_width = max(map(len, marks))
        headings = [*table.groups[column : column + 1], table.header[column]]
        headings = [_to_single_line(heading) + " " * mark_width for heading in headings]
        texts = [_truncate_cell(cell.text) + mark.ljust(mark_width) for cell, mark in zip(cells, marks, strict=True)]
        width = max(map(cell_len, headings + texts))
        texts = [*headings, "-" * width, *texts]
        gaps = [" " * (width - cell_len(text)) for text in texts]
        columns.append([gap + text if numeric else text + gap for text, gap in zip(texts, gaps, strict=True)])
    lines = ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]
    return "\n".join(filter(None, [_to_single_line(table.title), *lines, _to_single_line(table.note)]))


def _truncate_cell(text: str) -> str:
    text = _to_single_line(text)
    return text if len(text) <= TERMINAL_CELL_CHARACTERS else text[: TERMINAL_CELL_CHARACTERS - 3] + "..."


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|~&$#]", r"\\\g<0>", _to_single_line(text))


def _format_markdown_table(table: Table) -> str:
    def format_cell(cell: Cell) -> str:
        mark = f"<sup>{cell.mark}</sup>" if cell.mark and cell.mark != WORSE else f" {cell.mark or '†'}"
        return (f"**{cell.text}**" if cell.best else _escape_markdown(cell.text)) + mark * cell.significant

    header = [f"{group} {heading}".strip() for group, heading in zip(table.groups, table.header, strict=False)]
    rows = [map(_escape_markdown, header or table.header), ("---:" if numeric else ":---" for numeric in table.numeric)]
    lines = [f"| {' | '.join(row)} |" for row in [*rows, *(map(format_cell, row) for row in table.rows)]]
    blocks = [f"### {_escape_markdown(table.title)}", "\n".join(lines), _escape_markdown(table.note)]
    return "\n\n".join(filter(None, blocks))


def _escape_latex(text: str) -> str:
    return re.sub(r"-(?=-)", "-{}", _to_single_line(text).translate(str.maketrans(_LATEX)))


def _format_latex_table(table: Table) -> str:
    # A single symbol can overhang into the column gap. Letters take up width, so numbers are then left-aligned.
    has_letter_marks = any(cell.mark and cell.mark != WORSE for row in table.rows for cell in row)

    def format_cell(cell: Cell) -> str:
        if cell.text == ABSENT:
            return "--"
        text = f"${cell.text}$" if cell.numeric and cell.text else _escape_latex(cell.text)
        sign = r"\downarrow" if cell.mark == WORSE else r"\dagger"
        mark = f"$^{{{cell.mark}}}$" if has_letter_marks else rf"\rlap{{$^{sign}$}}"
        return (rf"$\mathbf{{{cell.text}}}$" if cell.best else text) + mark * cell.significant

    alignments = [
        r"p{0.4\linewidth}" if name == "Text" and not numeric else "r" if numeric and not has_letter_marks else "l"
        for name, numeric in zip(table.header, table.numeric, strict=True)
    ]
    rows = ["{}" * row[0].text.startswith("(") + " & ".join(map(format_cell, row)) + r" \\" for row in table.rows]
    if table.summary_rows:
        rows.insert(-table.summary_rows, r"\midrule")
    return "\n".join(
        [
            r"\begin{table*}",
            r"\centering\small",
            rf"\caption{{{_escape_latex(f'{table.title}. {table.note}'.strip())}}}",
            rf"\begin{{tabular}}{{{''.join(alignments)}}}",
            r"\toprule",
            *_format_latex_groups(table.groups),
            " & ".join(map(_escape_latex, table.header)) + r" \\",
            r"\midrule",
            *rows,
            r"\bottomrule",
            r"\end{tabular}",
            r"\end{table*}",
        ]
    )


def _format_latex_groups(groups: list[str]) -> list[str]:
    headings, rules, column = [], "", 1
    for name, members in groupby(groups):
        span = len(list(members))
        headings.append(rf"\multicolumn{{{span}}}{{c}}{{{_escape_latex(name)}}}" if name else "")
        rules += rf"\cmidrule(lr){{{column}-{column + span - 1}}}" * bool(name)
        column += span
    return [" & ".join(headings) + r" \\", rules] if groups else []


def _format_csv(rows: Iterator[list[Any]]) -> str:
    def escape_formula(value: Any) -> Any:
        """Prefix text that a spreadsheet would evaluate as a formula."""
        return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else value

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(escape_formula, row) for row in rows)
    return text.getvalue().removesuffix("\n")


def _iter_csv_rows(comparison: Comparison | across.Comparisons, per_query: bool) -> Iterator[list[Any]]:
    if not isinstance(comparison, Mapping):
        yield from _iter_query_rows(comparison) if per_query else _iter_mean_rows(comparison)
        return
    for position, (name, collection_comparison) in enumerate(comparison.items()):
        header, *rows = _iter_csv_rows(collection_comparison, per_query)
        yield from [["collection", *header]] if position == 0 else []
        yield from ([name, *row] for row in rows)


def _iter_mean_rows(comparison: Comparison) -> Iterator[list[Any]]:
    names = [field.name for field in fields(Difference)]
    yield ["run", "measure", "mean", "baseline", *names]
    for run, means in comparison.means.items():
        for measure, mean in (means | (comparison.similarity.get(run) or {})).items():
            difference = comparison.differences.get(run, {}).get(measure)
            yield [run, measure, mean, comparison.baseline, *(getattr(difference, name, None) for name in names)]


def _iter_query_rows(comparison: Comparison) -> Iterator[list[Any]]:
    yield ["run", "qid", "query", *comparison.measures]
    for name, run in comparison.runs.items():
        for qid, *scores in zip(comparison.qids, *(values.tolist() for values in run.scores.values()), strict=True):
            yield [name, qid, _to_single_line(comparison.topics.get(qid, "")), *scores]


def _build_json(comparison: Comparison | across.Comparisons, changed_queries: int, per_query: bool) -> dict[str, Any]:
    if isinstance(comparison, Mapping):
        collections = {name: _build_json(result, changed_queries, per_query) for name, result in comparison.items()}
        return {"means": across.compute_means(comparison), "collections": collections}
    qids = comparison.qids
    document = {
        "baseline": comparison.baseline,
        "queries": len(qids),
        "relevance_level": comparison.relevance_level,
        "statistics": asdict(comparison.statistics),
        "means": comparison.means,
        "differences": comparison.differences,
        "similarity": comparison.similarity,
        "largest_changes": {
            name: dict(zip(("gains", "losses"), comparison.find_largest_changes(name, changed_queries), strict=True))
            for name in comparison.differences
        },
        "missing_queries": {name: comparison.find_missing_queries(name) for name in comparison.runs},
        "provenance": {name: run.record for name, run in comparison.runs.items()},
        "notes": collect_notes(comparison),
    }
    if per_query:
        document["per_query"] = {
            name: {measure: dict(zip(qids, values.tolist(), strict=True)) for measure, values in run.scores.items()}
            for name, run in comparison.runs.items()
        }
    return document
