"""A user's image, matrix or table as a record."""

import io
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trackmetrics.records import Cell, Heatmap, Image, Record, Table
from trackmetrics.reporting.figures import MAX_HEATMAP_CLASSES, MAX_ROWS, create_confusion_figure
from trackmetrics.reporting.keys import deduplicate_names

_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")


def create_image(key: str, path: str | os.PathLike[str]) -> Image:
    import PIL.Image

    if not os.path.isfile(path):
        raise FileNotFoundError(f"there is no image file at {os.fspath(path)!r} to log as {key!r}")
    png = io.BytesIO()
    try:
        with PIL.Image.open(path) as image:
            (image if image.mode in _PNG_MODES else image.convert("RGB")).save(png, "PNG")
    except OSError as error:
        raise ValueError(f"{os.fspath(path)!r} cannot be read as an image: {error}") from error
    return Image(key, png.getvalue())


def create_heatmap(key: str, labelmap: Mapping[Any, Any] | Sequence[Any], matrix: Any) -> Record:
    counts = np.array(_convert_to_list(matrix))
    if counts.ndim != 2 or not 0 < counts.shape[0] == counts.shape[1] or counts.dtype.kind not in "iuf":
        raise ValueError(f"matrix must be a square of numbers, got {counts.dtype} of shape {counts.shape}")
    # Indices are compared as text, since that is what they are in a label map read from JSON.
    pairs = labelmap.items() if isinstance(labelmap, Mapping) else enumerate(labelmap)
    names = {str(index): str(name) for index, name in pairs}
    indices = [str(index) for index in range(len(counts))]
    if names.keys() != set(indices):
        raise ValueError(
            f"labelmap must name each index from 0 to {len(counts) - 1} of a matrix of shape {counts.shape}, "
            f"got {len(names)} labels with the indices {', '.join(list(names)[:12])}"
        )
    labels = deduplicate_names([names[index] for index in indices])
    return (
        Heatmap(key, labels, counts)
        if len(counts) <= MAX_HEATMAP_CLASSES
        else create_confusion_figure(key, counts, labels)
    )


def create_table(key: str, data: Mapping[Any, Any]) -> Table:
    if not isinstance(data, Mapping):
        raise TypeError(f"data must be a dict of values, or of 'data', 'rows' and 'columns', got {type(data).__name__}")
    if data.keys() >= {"data", "rows", "columns"}:
        names, columns, cells = (_convert_to_list(data[part]) for part in ("rows", "columns", "data"))
        widths = {len(row) if isinstance(row, list | tuple) else 0 for row in map(_convert_to_list, cells)}
        if len(cells) != len(names) or widths - {len(columns)}:
            raise ValueError(
                f"table {key!r} names {len(names)} rows and {len(columns)} columns, but its data has {len(cells)} "
                f"rows of length {sorted(widths)}"
            )
        header = deduplicate_names([str(column) for column in (*columns, "row")])
        header.insert(0, header.pop())
    else:
        names, header, cells = list(data), ["name", "value"], [[value] for value in data.values()]
    if len(names) > MAX_ROWS:
        raise ValueError(f"table {key!r} has {len(names):,} rows, and trackers keep at most {MAX_ROWS:,}; split it")
    return Table(key, header, [[str(name), *map(_convert_to_cell, row)] for name, row in zip(names, cells)])


def _convert_to_list(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _convert_to_cell(value: Any) -> Cell:
    value = _convert_to_list(value)
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if isinstance(value, str | int | float | None) else str(value)
