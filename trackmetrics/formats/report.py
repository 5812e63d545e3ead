"""A report as a JSON object, shared by the directory format and the write-ahead log. See docs/trackers.md."""

from collections.abc import Callable, Sequence

import numpy as np

from trackmetrics.formats.json_fields import JsonObject, decode_number, get_field, get_strings
from trackmetrics.records import (
    Cell,
    Curves,
    Figure,
    Heatmap,
    Histogram,
    Image,
    Line,
    Number,
    Plot,
    Table,
    TimestampedReport,
)

type ImageReader = Callable[[str], bytes]

_CURVE_KINDS = ("pr", "roc", "reliability", "scatter")


def encode_report(report: TimestampedReport, figures: list[JsonObject]) -> JsonObject:
    """`figures` holds the results of `encode_figure`."""
    return {
        "time": report.time,
        "step": report.step,
        "phase": report.phase,
        "epoch": report.epoch,
        "scalars": report.scalars,
        "terms": report.terms,
        "summary": report.summary,
        "figures": figures,
        "ledger": report.ledger,
    }


def encode_figure(figure: Figure, file: str | None) -> JsonObject:
    """`file` refers to the figure's PNG data, if there is any."""
    fields: JsonObject
    match figure:
        case Heatmap():
            kind, fields = "heatmap", {"labels": figure.labels, "counts": figure.counts}
        case Curves():
            lines = [
                {"name": line.name, "x": line.x, "y": line.y, "area": line.area, "counts": line.counts}
                | ({} if line.thresholds is None else {"thresholds": line.thresholds})
                for line in figure.lines
            ]
            labels = {"title": figure.title, "x_label": figure.x_label, "y_label": figure.y_label}
            kind, fields = "curves", {"kind": figure.kind, **labels, "lines": lines}
            fields |= {"operating_points": figure.operating_points, "decision_rule": figure.decision_rule}
            fields |= {"baselines": figure.baselines}
        case Histogram():
            kind, fields = "histogram", {"x_label": figure.x_label, "edges": figure.edges, "series": figure.series}
        case Table():
            kind, fields = "table", {"columns": figure.columns, "rows": figure.rows}
        case Image():
            kind, fields = "image", {}
    if isinstance(figure, Plot):
        fields["caption"] = figure.caption
    return {"type": kind, "file": file, "key": figure.key, **fields}


def decode_report(fields: JsonObject, read_image: ImageReader) -> TimestampedReport:
    """Raise `ValueError` unless `fields` is a valid report. `read_image` returns the PNG data for a ``file`` field."""
    return TimestampedReport(
        time=get_field(fields, "time", int),
        step=get_field(fields, "step", int),
        phase=get_field(fields, "phase", str, None),
        epoch=get_field(fields, "epoch", int, None),
        scalars=decode_numbers(fields, "scalars"),
        terms=decode_numbers(fields, "terms"),
        summary=decode_numbers(fields, "summary"),
        figures=[decode_figure(figure, read_image) for figure in get_field(fields, "figures", list)],
        ledger=get_strings(fields, "ledger"),
    )


def decode_numbers(fields: JsonObject, name: str) -> dict[str, Number]:
    return {key: decode_number(value) for key, value in get_field(fields, name, dict).items()}


def decode_figure(fields: JsonObject, read_image: ImageReader) -> Figure:
    key = get_field(fields, "key", str)
    try:
        return _decode_figure_content(key, fields, read_image)
    except ValueError as error:
        raise ValueError(f"figure {key!r}: {error}") from None


def _decode_figure_content(key: str, fields: JsonObject, read_image: ImageReader) -> Figure:
    caption = get_field(fields, "caption", str, None) or ""
    match get_field(fields, "type", str):
        case "heatmap":
            labels = get_strings(fields, "labels")
            return Heatmap(key, labels, _decode_array(fields, "counts", len(labels), len(labels)), caption)
        case "curves" if fields.get("kind") in _CURVE_KINDS:
            title, x_label, y_label = (get_field(fields, name, str) for name in ("title", "x_label", "y_label"))
            lines = [_decode_line(line) for line in get_field(fields, "lines", list)]
            return Curves(key, fields["kind"], title, x_label, y_label, lines, caption, **_decode_markers(fields))
        case "histogram":
            edges, series = _decode_array(fields, "edges", None), get_field(fields, "series", dict)
            counts = {name: _decode_array(series, name, len(edges) - 1) for name in series}
            return Histogram(key, get_field(fields, "x_label", str), edges, counts, caption)
        case "table":
            columns = get_strings(fields, "columns")
            return Table(key, columns, _decode_rows(get_field(fields, "rows", list), len(columns)))
        case "image":
            return Image(key, read_image(get_field(fields, "file", str)))
    raise ValueError(f"unknown type {fields['type']!r} or kind {fields.get('kind')!r}")


def _decode_markers(fields: JsonObject) -> JsonObject:
    if "operating_points" not in fields:  # Version 1 of the directory format has none.
        return {}
    points = get_field(fields, "operating_points", dict)
    return {
        "operating_points": {name: tuple(_decode_array(points, name, 2).tolist()) for name in points},
        "decision_rule": get_field(fields, "decision_rule", str),
        "baselines": decode_numbers(fields, "baselines"),
    }


def _decode_line(fields: JsonObject) -> Line:
    x = _decode_array(fields, "x", None)
    area = None if fields.get("area") is None else decode_number(fields["area"])
    counts = None if fields.get("counts") is None else _decode_array(fields, "counts", 4, None)
    thresholds = None if fields.get("thresholds") is None else _decode_array(fields, "thresholds", len(x))
    return Line(get_field(fields, "name", str), x, _decode_array(fields, "y", len(x)), area, counts, thresholds)


def _decode_array(fields: JsonObject, name: str, *shape: int | None) -> np.ndarray:
    """`None` in `shape` matches any length."""
    array = np.array(get_field(fields, name, list))
    array = array.astype(np.float64) if array.dtype.kind == "U" else array
    matches = array.ndim == len(shape) and all(size in (None, actual) for size, actual in zip(shape, array.shape))
    if array.dtype.kind not in "biuf" or not matches:
        raise ValueError(f"field {name!r} must be numbers of shape {shape}, got {array.dtype} of shape {array.shape}")
    return array


def _decode_rows(rows: list[list[Cell]], column_count: int) -> list[list[Cell]]:
    for row in rows:
        if type(row) is not list or len(row) != column_count or not all(isinstance(cell, Cell) for cell in row):
            raise ValueError(f"each table row must be a list of {column_count} scalar cells")
    return [list(row) for row in zip(*map(_decode_column, zip(*rows)))]


def _decode_column(cells: Sequence[Cell]) -> Sequence[Cell]:
    try:
        return [None if cell is None else decode_number(cell) for cell in cells]
    except ValueError:  # In a column that has other text, "NaN" is text too.
        return cells
