"""Rendering of an explanation for the terminal and as a heat map."""

import html
import io
from importlib import resources

import jinja2
from rich.console import Console, Group
from rich.table import Column, Table
from rich.text import Text

from colbert_pyserini.explain.breakdown import Breakdown, Mark
from colbert_pyserini.utils.terminal import to_printable

BAR_WIDTH = 20


def render_terminal_view(explanation: Breakdown) -> Group:
    """Return the highlighted passage and the table of matches, as a Rich renderable."""
    passage = Text()
    for text, mark in _split_at_marks(explanation):
        passage.append(to_printable(text), "" if mark is None else "reverse" if mark.query_tokens else "underline")
    columns = [Column(name, overflow="fold") for name in ("query token", "best match")]
    table = Table(*columns, Column("contribution", justify="right"), "", box=None, pad_edge=False)
    for match, heat in zip(explanation.matches, explanation.normalize_similarities(), strict=True):
        cells = (match.query_token, match.passage_token.text, f"{match.contribution:.4f}")
        bar = "#" * round(BAR_WIDTH * heat.max())
        table.add_row(*(Text(to_printable(cell)) for cell in (*cells, bar)), style="dim" if match.added else "")
    if explanation.is_fused:
        table.add_row("MaxSim", "", f"{explanation.maxsim:.4f}", style="bold", end_section=True)
        for part in explanation.parts:
            part_score = "not found" if part.score is None else f"{part.score:.4f}"
            table.add_row(f"from {part.name}", part_score, f"{part.contribution:.4f}")
    table.add_row("score", "", f"{explanation.score:.4f}", style="bold")
    window_label = _format_window_label(explanation)
    heading = f"Query: {to_printable(explanation.query)}\nPassage {to_printable(explanation.docid)}{window_label}"
    return Group(Text(heading, "bold"), passage, Text(), table)


def render_plain_text(explanation: Breakdown) -> str:
    """Return the terminal view as text without styles."""
    stream = io.StringIO()
    Console(file=stream, width=100, color_system=None, force_jupyter=False).print(render_terminal_view(explanation))
    return "\n".join(line.rstrip() for line in stream.getvalue().splitlines())


def render_heat_map(explanation: Breakdown) -> str:
    """Return the heat map as a self-contained web page."""
    package = resources.files("colbert_pyserini")
    template = (package / "explain/page/heat_map.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    best = [  # Neither is unique alone: pooled tokens share a similarity, and tokens can share a text and span.
        list(zip(explanation.passage_tokens, row, strict=True)).index((match.passage_token, match.contribution))
        for match, row in zip(explanation.matches, explanation.similarities, strict=True)
    ]
    return environment.from_string(template).render(
        explanation=explanation,
        pieces=_split_at_marks(explanation),
        window=_format_window_label(explanation),
        rows=zip(
            explanation.matches,
            explanation.similarities,
            explanation.normalize_similarities().tolist(),
            best,
            strict=True,
        ),
        style=(package / "compare/page/report.css").read_text("utf-8"),
    )


def render_heat_map_frame(explanation: Breakdown) -> str:
    """Return the heat map in an iframe, which isolates its styles from a notebook's."""
    page = html.escape(render_heat_map(explanation))
    return f'<iframe sandbox srcdoc="{page}" title="Heat map" style="width: 100%; height: 900px; border: 0"></iframe>'


def _split_at_marks(explanation: Breakdown) -> list[tuple[str, Mark | None]]:
    """Split the text of the best window at the marks."""
    text, spans = explanation.text, [token for token in explanation.passage_tokens if token.end]
    start = spans[0].start if spans and explanation.window > 0 else 0
    end = spans[-1].end if spans and explanation.window < explanation.windows - 1 else len(text)
    pieces: list[tuple[str, Mark | None]] = [("... " if start else "", None)]
    for mark in explanation.marks():
        pieces += [(text[start : mark.start], None), (text[mark.start : mark.end], mark)]
        start = mark.end
    return [*pieces, (text[start:end] + (" ..." if end < len(text) else ""), None)]


def _format_window_label(explanation: Breakdown) -> str:
    return f", window {explanation.window + 1} of {explanation.windows}" if explanation.windows > 1 else ""
