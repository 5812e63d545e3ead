"""Figures as tables, for trackers that keep the numbers beside the image."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from trackmetrics.records import Cell, Curves, Heatmap, Histogram, Line, Number, Table
from trackmetrics.sinks.names import escape_markdown, escape_spreadsheet

MAX_ROWS = 10_000
MAX_MARKDOWN_ROWS = 1_000
SUMMARY_COLUMNS = ("epoch", "low", "high", "best", "best_epoch")


def tabulate(figure: Heatmap | Curves | Histogram | Table) -> Table:
    """The numbers in a figure, with text that is safe to export to a spreadsheet."""
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    if isinstance(figure, Heatmap):
        columns, rows = ("true", "predicted", "count"), _select_largest_cells(figure)
    elif isinstance(figure, Curves):
        has_thresholds = any(line.thresholds is not None for line in figure.lines)
        columns = ("series", figure.x_label, figure.y_label, *(["threshold"] if has_thresholds else []))
        rows = [(line.name, *point) for line in figure.lines for point in _list_points(line, has_thresholds)]
    elif isinstance(figure, Histogram):
        columns, edges = ("series", "from", "to", "count"), figure.edges.tolist()
        rows = [
            (name, *row) for name, counts in figure.series.items() for row in zip(edges, edges[1:], counts.tolist())
        ]
    else:
        columns, rows = figure.columns, figure.rows
    rows = [[escape_spreadsheet(cell) if isinstance(cell, str) else cell for cell in row] for row in rows[:MAX_ROWS]]
    return Table(figure.key, [escape_spreadsheet(column) for column in columns], rows)


def _list_points(line: Line, has_thresholds: bool) -> Iterable[tuple[Cell, ...]]:
    thresholds = [None] * len(line.x) if line.thresholds is None else line.thresholds.tolist()
    return zip(line.x.tolist(), line.y.tolist(), *([thresholds] if has_thresholds else []))


def _select_largest_cells(heatmap: Heatmap) -> list[tuple[Cell, ...]]:
    cells = np.flatnonzero(heatmap.counts)
    counts = heatmap.counts.ravel()[cells]
    selected = np.sort(np.argsort(counts, kind="stable")[-MAX_ROWS:])
    true, predicted = np.divmod(cells[selected], len(heatmap.labels))
    return [
        (heatmap.labels[i], heatmap.labels[j], count) for i, j, count in zip(true, predicted, counts[selected].tolist())
    ]


def tabulate_summary(summary: Mapping[str, Number]) -> Table:
    """Return a row for each metric, with a column for each last key segment, such as ``best``."""
    rows: dict[str, dict[str, Number]] = {}
    for key, value in summary.items():
        name, _, column = key.rpartition("/")
        if column not in SUMMARY_COLUMNS or not name:
            name, column = key, "value"
        rows.setdefault(name, {})[column] = value
    columns = [column for column in (*SUMMARY_COLUMNS, "value") if any(column in row for row in rows.values())]
    headers = ["last" if column == "epoch" else column for column in columns]
    return Table("summary", ["metric", *headers], [[name, *map(rows[name].get, columns)] for name in sorted(rows)])


def to_csv(table: Table) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([table.columns, *table.rows])
    return text.getvalue()


def to_markdown(columns: Sequence[str], rows: Sequence[Sequence[Cell]]) -> str:
    lines = [
        "| " + " | ".join("" if cell is None else escape_markdown(str(cell)) for cell in row) + " |"
        for row in [columns, ["---"] * len(columns), *rows[:MAX_MARKDOWN_ROWS]]
    ]
    if len(rows) > MAX_MARKDOWN_ROWS:
        lines.append(f"\nThe first {MAX_MARKDOWN_ROWS:,} of {len(rows):,} rows.")
    return "\n".join(lines)
