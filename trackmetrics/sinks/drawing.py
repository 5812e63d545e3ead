"""Heatmaps, curves and histograms on a matplotlib canvas of their own, without pyplot."""

import io
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps, font_manager
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter
from PIL import Image

from trackmetrics.records import Curves, Heatmap, Histogram, Plot

AXES_INCHES = 4.8
CHARACTER_INCHES = 0.078  # An upper estimate of the width of one character of a label.
MAX_TICKS = 30
MAX_OVERLAID_SERIES = 3  # A histogram of more has a row for each.
MAX_ANNOTATED_CLASSES = 20
MAX_CELLS = 200  # along a side, so that each covers at least two pixels
LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
COLORS = [colormaps["tab10"](index) for index in range(10)]
POINT_STYLE: dict[str, Any] = {"linestyle": "", "marker": "o", "markersize": 7, "markeredgecolor": "black"}
BASELINE_STYLE: dict[str, Any] = {"linestyle": "--", "linewidth": 0.8, "zorder": 1}


class DisplayableFigure(Figure):
    """A figure that a notebook shows although pyplot has not set up a backend."""

    def _repr_png_(self) -> bytes:
        return encode_png(self)


def create_figure(record: Plot) -> Figure:
    if isinstance(record, Heatmap):
        return _draw_heatmap(record)
    if isinstance(record, Curves):
        return _draw_curves(record)
    return _draw_histogram(record) if len(record.series) <= MAX_OVERLAID_SERIES else _draw_histogram_rows(record)


def encode_png(figure: Figure) -> bytes:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    png = io.BytesIO()
    Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB").save(png, "PNG", compress_level=3)
    return png.getvalue()


def draw_figure(record: Plot) -> bytes:
    return encode_png(create_figure(record))


def _draw_heatmap(heatmap: Heatmap) -> Figure:
    size = len(heatmap.labels)
    counts = np.asarray(heatmap.counts, dtype=np.float64).reshape(size, size)
    ticks = range(0, size, math.ceil(size / MAX_TICKS))
    labels = _format_labels([heatmap.labels[tick] for tick in ticks], 24)
    longest = max(map(len, labels)) * CHARACTER_INCHES
    upright = longest < AXES_INCHES / len(labels)
    margins = {"left": 0.6 + longest, "bottom": 0.6 + (0.1 if upright else longest)}
    figure, axes = _create_axes(heatmap.key, heatmap.caption, "Predicted class", "True class", **margins)

    # Colouring by row share keeps a rare class visible. A matrix with other values than counts has no shares.
    has_shares = bool(np.isfinite(counts).all()) and counts.min() >= 0
    totals = counts.sum(1, keepdims=True) if has_shares else np.ones(1)
    values = counts / np.where(totals, totals, 1)
    # Resampling would skip cells and with them rare confusions, so a block of cells shows its largest.
    block = math.ceil(size / MAX_CELLS)
    starts = np.arange(0, size, block)
    shown = np.fmax.reduceat(np.fmax.reduceat(values, starts, axis=0), starts, axis=1)
    finite = values[np.isfinite(values)]
    # A square-root scale keeps the errors visible beside the diagonal.
    norm = PowerNorm(0.5, finite.min(initial=0), 1 if has_shares else finite.max(initial=0) or 1)
    end = len(starts) * block - 0.5
    image = axes.imshow(shown, cmap="Blues", norm=norm, interpolation="nearest", extent=(-0.5, end, end, -0.5))
    axes.grid(False)
    axes.set_xticks(ticks, labels, rotation=0 if upright else 90, fontsize=9, **LITERAL_TEXT)
    axes.set_yticks(ticks, labels, fontsize=9, **LITERAL_TEXT)
    bar_format = PercentFormatter(1) if has_shares else None
    bar = figure.colorbar(image, cax=axes.inset_axes((1.03, 0, 0.04, 1)), format=bar_format)
    block_note = f", largest of each {block} x {block} cells" if block > 1 else ""
    bar.set_label(("Share of the true class" if has_shares else "Value") + block_note)
    if size <= MAX_ANNOTATED_CLASSES:
        _annotate_cells(axes, counts, values if has_shares else None, norm(values) > 0.6)
    return figure


def _annotate_cells(axes: Axes, counts: np.ndarray, shares: np.ndarray | None, is_dark: np.ndarray) -> None:
    """Write each count and below it its share, or only what fits at a legible font size."""
    size, min_points = len(counts), 5.5
    cell_points = 72 * AXES_INCHES / size
    count_texts = [_format_number(count) for count in counts.ravel().tolist()]
    share_texts = [] if shares is None else [_format_share(share) for share in shares.ravel().tolist()]
    for lines in ([count_texts, share_texts], [share_texts]) if share_texts else ([count_texts],):
        width = max(3, *(len(text) for texts in lines for text in texts))
        points = min(14, cell_points / (0.72 * width), cell_points / (1.4 * len(lines)))
        if points >= min_points:
            style: dict[str, Any] = {"ha": "center", "va": "center", "fontsize": points, **LITERAL_TEXT}
            for (row, column), *texts in zip(np.ndindex(size, size), *lines):
                if counts[row, column] or size <= 5:
                    axes.text(column, row, "\n".join(texts), color="white" if is_dark[row, column] else "k", **style)
            return


def _draw_curves(curves: Curves) -> Figure:
    names = _format_labels([line.name for line in curves.lines], 24)
    labels = [
        name if line.area is None else f"{name} (area {line.area:.3f})" if name else f"Area {line.area:.3f}"
        for name, line in zip(names, curves.lines)
    ]
    references = {}
    if curves.operating_points:
        rule = _format_labels([curves.decision_rule], 24)[0]
        references[f"At {rule}" if rule else "Operating point"] = Line2D([], [], color="white", **POINT_STYLE)
    if curves.baselines or curves.kind == "roc":
        references["Random scores"] = Line2D([], [], color="grey", **BASELINE_STYLE)
    labels += references
    right = _estimate_legend_width(labels)
    figure, axes = _create_axes(curves.title, curves.caption, curves.x_label, curves.y_label, right=right)
    styles: dict[str, dict[str, Any]] = {
        "scatter": {"linestyle": "", "marker": ".", "alpha": 0.5},
        "reliability": {"marker": "o", "markersize": 4},
    }
    handles = []
    for line, color in zip(curves.lines, itertools.cycle(COLORS)):
        handles += axes.plot(line.x, line.y, color=color, **styles.get(curves.kind, {}))
        if line.name in curves.operating_points:
            axes.plot(*curves.operating_points[line.name], color=color, zorder=3, **POINT_STYLE)
        if line.name in curves.baselines:
            axes.axhline(curves.baselines[line.name], color=color, **BASELINE_STYLE)
    if curves.kind == "scatter":
        both = (*axes.get_xlim(), *axes.get_ylim())
        limits = min(both), max(both)
    else:
        limits = -0.02, 1.02
    if curves.kind != "pr":
        axes.plot(limits, limits, color="grey", **BASELINE_STYLE)
    axes.set(xlim=limits, ylim=limits)
    axes.grid(True, alpha=0.3)
    _add_legend(axes, [*handles, *references.values()], labels)
    return figure


def _draw_histogram(histogram: Histogram) -> Figure:
    labels = _format_labels(list(histogram.series), 24)
    right = _estimate_legend_width(labels)
    figure, axes = _create_axes(histogram.key, histogram.caption, histogram.x_label, "Count", right=right)
    handles = [
        axes.stairs(counts, histogram.edges, fill=True, alpha=0.55, color=color)
        for counts, color in zip(histogram.series.values(), COLORS)
    ]
    peaks = [counts.max() for counts in histogram.series.values() if counts.any()]
    if peaks and max(peaks) > 20 * min(peaks):  # On a linear scale, a rare class would be invisible.
        axes.set_yscale("symlog", linthresh=1)
        axes.yaxis.set_major_formatter(lambda count, _: _format_number(count))
    axes.set_ylim(bottom=0)
    _add_legend(axes, handles, labels)
    return figure


def _draw_histogram_rows(histogram: Histogram) -> Figure:
    """Draw each series in a row of its own, scaled to its peak."""
    names = _format_labels(list(histogram.series), 24)
    labels = [f"{name} ({_format_number(counts.sum())})" for name, counts in zip(names, histogram.series.values())]
    y_label, left = (
        "Square root of the count, scaled to each row's peak",
        0.7 + CHARACTER_INCHES * max(map(len, labels)),
    )
    figure, axes = _create_axes(histogram.key, histogram.caption, histogram.x_label, y_label, left=left, right=0.3)
    for row, (counts, color) in enumerate(zip(histogram.series.values(), itertools.cycle(COLORS))):
        heights = 0.9 * np.sqrt(counts / (counts.max() or 1))
        axes.stairs(heights - row, histogram.edges, baseline=-row, fill=True, color=color)
        axes.axhline(-row, color="lightgrey", linewidth=0.6, zorder=0)
    axes.set_yticks(0.4 - np.arange(len(labels)), labels, fontsize=9, **LITERAL_TEXT)
    axes.tick_params(axis="y", length=0)
    axes.set_ylim(1 - len(labels), 1)
    return figure


def _create_axes(
    title: str, caption: str, x_label: str, y_label: str, *, left: float = 1.0, bottom: float = 0.7, right: float = 1.2
) -> tuple[Figure, Axes]:
    """Create square axes within margins given in inches. A layout engine would draw everything twice."""
    width, height = left + AXES_INCHES + right, bottom + AXES_INCHES + (0.7 if caption else 0.5)
    figure = DisplayableFigure(figsize=(width, height), dpi=100)
    figure.set_layout_engine("none")
    axes = figure.add_axes((left / width, bottom / height, AXES_INCHES / width, AXES_INCHES / height))
    title, caption, x_label, y_label = _format_labels([title, caption, x_label, y_label], 56)
    axes.set_title(f"{title}\n{caption}" if caption else title, y=1, fontsize=11, **LITERAL_TEXT)
    axes.set_xlabel(x_label, fontsize=10, **LITERAL_TEXT)
    axes.set_ylabel(y_label, fontsize=10, **LITERAL_TEXT)
    return figure, axes


def _estimate_legend_width(labels: Sequence[str]) -> float:
    return 0.8 + CHARACTER_INCHES * max(map(len, labels)) if any(labels) else 0.3


def _add_legend(axes: Axes, handles: Sequence[Artist], labels: Sequence[str]) -> None:
    if any(labels):
        # The texts are set afterwards because a legend may skip labels that start with an underscore.
        legend = axes.legend(handles, ["-"] * len(labels), loc=(1.02, 0), fontsize=9, frameon=False)
        for text, label in zip(legend.get_texts(), labels):
            text.set(text=label, **LITERAL_TEXT)


def _format_labels(texts: Sequence[str], limit: int) -> list[str]:
    """Spell out the characters that the font lacks, and shorten long texts in the middle."""
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    spelled = [
        "".join(c if c.isprintable() and font.get_char_index(ord(c)) else ascii(c)[1:-1] for c in text)
        for text in texts
    ]
    half = (limit - 3) // 2
    return [text if len(text) <= limit else f"{text[:half]}...{text[-half:]}" for text in spelled]


def _format_number(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 100 or value == np.round(value) else f"{value:.3g}"


def _format_share(share: float) -> str:
    """Round to a percentage, but never to 0% or 100%, which would hide errors."""
    return "<1%" if 0 < share < 0.01 else ">99%" if 0.99 < share < 1 else f"{share:.0%}"
