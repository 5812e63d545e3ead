"""The geometry of line charts, in the coordinates of an SVG view box."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
lazy from matplotlib.ticker import MaxNLocator

WIDTH, HEIGHT = 360, 220
LEFT, RIGHT, TOP, BOTTOM = 52, 348, 10, 184
MAX_BUCKETS = 100  # Each keeps its lowest and its highest point.
_MAX_MAGNITUDE = 1e150  # A longer axis overflows, so greater values count as not finite.


class LineStyle(NamedTuple):
    color: str
    dashes: str = "none"
    stroke_width: float = 1.8


class Series(NamedTuple):
    """`marked_epoch` gets a dot."""

    label: str
    style: LineStyle
    epochs: np.ndarray
    values: np.ndarray
    marked_epoch: int | None


class ChartLine(NamedTuple):
    label: str
    style: LineStyle
    path: str
    markers: list[tuple[float, float]]


class Chart(NamedTuple):
    """A tick is its coordinate and its label."""

    title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: list[ChartLine]


def create_chart(title: str, all_series: Sequence[Series]) -> Chart | None:
    """Return ``None`` if there is no finite value. Other values leave a gap in their line."""
    values = np.concatenate([series.values for series in all_series])
    values = values[abs(values) < _MAX_MAGNITUDE]
    if not len(values):
        return None
    epochs = np.concatenate([series.epochs for series in all_series])
    x_range = (epochs.min(), epochs.max()) if np.ptp(epochs) else (epochs[0] - 0.5, epochs[0] + 0.5)
    x_ticks = np.asarray(MaxNLocator(6, integer=True, min_n_ticks=1).tick_values(*x_range))
    x_ticks = x_ticks[(x_ticks >= x_range[0]) & (x_ticks <= x_range[1])]
    margin = 0 if np.ptp(values) > 1e-5 * abs(values).max() else 0.01 * (abs(values[0]) or 1)
    y_locator = MaxNLocator(5, steps=[1, 2, 5, 10])
    y_ticks = np.asarray(y_locator.tick_values(values.min() - margin, values.max() + margin))

    def map_x(epochs: np.ndarray) -> np.ndarray:
        return np.interp(epochs, x_range, (LEFT, RIGHT)).round(1)

    def map_y(values: np.ndarray) -> np.ndarray:
        return np.interp(values, y_ticks[[0, -1]], (BOTTOM, TOP)).round(1)

    lines = []
    for label, style, epochs, values, marked_epoch in all_series:
        is_finite = abs(values) < _MAX_MAGNITUDE
        x, y = map_x(epochs), map_y(np.where(is_finite, values, np.nan))
        is_marked = is_finite & ((epochs == marked_epoch) | (is_finite.sum() == 1))
        markers = list(zip(x[is_marked].tolist(), y[is_marked].tolist()))
        lines.append(ChartLine(label, style, _format_path(x, y), markers))
    x_labels, y_labels = [f"{tick:.0f}" for tick in x_ticks], [f"{tick:.6g}" for tick in y_ticks]
    return Chart(title, list(zip(map_x(x_ticks), x_labels)), list(zip(map_y(y_ticks), y_labels)), lines)


def _format_path(x: np.ndarray, y: np.ndarray) -> str:
    if len(x) > 2 * MAX_BUCKETS:
        buckets = np.array_split(np.arange(len(x)), MAX_BUCKETS)
        extremes = [bucket[[y[bucket].argmin(), y[bucket].argmax()]] for bucket in buckets]
        kept = np.unique([(0, len(x) - 1), *extremes])
        x, y = x[kept], y[kept]
    commands, is_connected = [], False
    for point_x, point_y in zip(x.tolist(), y.tolist()):
        if point_y == point_y:
            commands.append(f"L{point_x} {point_y}" if is_connected else f"M{point_x} {point_y}h0")
        is_connected = point_y == point_y
    return "".join(commands)
