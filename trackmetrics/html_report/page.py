"""Collects the content of the page and fills its template."""

import base64
import itertools
import math
import warnings
from collections.abc import Iterable, Sequence
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import numpy as np
lazy import jinja2

from trackmetrics.analysis.comparison import Comparison, Query, RunRow, compare_runs, list_phases
from trackmetrics.analysis.runs import Run
from trackmetrics.html_report import charts
from trackmetrics.html_report.attachments import Attachments, read_attachments
from trackmetrics.html_report.charts import Chart, LineStyle, Series
from trackmetrics.reporting.keys import join_key
from trackmetrics.sinks.names import escape_unprintable
from trackmetrics.sinks.sources import is_path_source

# The first runs get a colour each, and their figures. The others are grey.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7b3294", "#8c510a")
BACKGROUND_STYLE = LineStyle("#c9ced6", stroke_width=1)
DASHES = ("none", "5 4", "1 4", "9 3 1 3")  # By phase.
MAX_METRICS = 48
MAX_TABLE_ROWS = 100
MAX_IMAGES_PER_RUN = 24


class Section(NamedTuple):
    """The comparison of one phase.

    Attributes:
        attachments: One for each row.
        intervals: One for each row, by metric.
        best_values: By metric, where it has a direction and the runs differ.
    """

    comparison: Comparison
    metrics: list[str]
    attachments: list[Attachments]
    intervals: list[dict[str, tuple[float, float]]]
    best_values: dict[str, float]


def render_report(runs: Sequence[Run], phase: str | None, query: Query, title: str) -> str:
    """Return the page. `query` applies to `phase`, by default validation; other phases show their last epoch."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        first_phase, *other_phases = phases = list_phases(runs, phase)
        first = compare_runs(runs, first_phase, query)
        ordered = list(dict.fromkeys([*(row.run for row in first.rows), *runs]))
        comparisons = [first]
        for other in other_phases:
            members = [run for run in ordered if other in run.phases and run.read_phase(other).epochs]
            comparisons += [compare_runs(members, other, Query(are_folds=query.are_folds))] if members else []
        colors = dict(zip(ordered, COLORS))
        sections = [_create_section(comparison, colors) for comparison in comparisons]
    for warning in caught:
        warnings.warn(warning.message, stacklevel=2)
    metrics = _select_metrics(key for comparison in comparisons for key in comparison.modes)
    phase_styles = {
        one: LineStyle(color if len(runs) == 1 else "#333", dashes)
        for one, color, dashes in zip(phases, itertools.cycle(COLORS), itertools.cycle(DASHES))
    }
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(cell=_format_cell, base64=lambda data: base64.b64encode(data).decode())
    return environment.from_string(resources.read_text(__package__, "page.html")).render(
        title=title,
        query=query,
        run_count=len(runs),
        sections=sections,
        colors=colors,
        phase_styles=phase_styles,
        background_style=BACKGROUND_STYLE,
        charts=list(filter(None, (_create_chart(key, ordered, first, phase_styles) for key in metrics))),
        box=charts,
        notes=list(dict.fromkeys(str(warning.message) for warning in caught)),
        max_table_rows=MAX_TABLE_ROWS,
        max_image_count=MAX_IMAGES_PER_RUN,
    )


def _select_metrics(keys: Iterable[str]) -> list[str]:
    """Of too many metrics, keep the first and those of the whole model, rather than of tasks and classes."""
    unique = list(dict.fromkeys(keys))
    by_depth = sorted(unique[1:], key=lambda key: key.removeprefix("aggregate/").count("/"))
    kept = {*unique[:1], *by_depth[: MAX_METRICS - 1]}
    return [key for key in unique if key in kept]


def _create_section(comparison: Comparison, featured_runs: Iterable[Run]) -> Section:
    metrics = _select_metrics(comparison.modes)
    attachments = [_read_attachments(row, row.run in featured_runs) for row in comparison.rows]
    missing = [
        row.run.name for row, one in zip(comparison.rows, attachments) if row.run in featured_runs and not one.images
    ]
    if missing and any(one.images for one in attachments):
        message = f"phase {comparison.phase!r} has no figures for the compared epoch of {', '.join(missing)}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    limit_keys = {key: [join_key(comparison.phase, key, limit) for limit in ("low", "high")] for key in metrics}
    intervals = [
        {
            key: (one.summary[low], one.summary[high])
            for key, (low, high) in limit_keys.items()
            if low in one.summary and high in one.summary
        }
        for one in attachments
    ]
    best_values = {}
    for key in metrics:
        values = {row.selected.values.get(key, math.nan) for row in comparison.rows if not row.selected.is_partial}
        defined = [value for value in values if not math.isnan(value)]
        if (mode := comparison.modes[key]) and len(defined) > 1:
            best_values[key] = min(defined) if mode == "min" else max(defined)
    return Section(comparison, metrics, attachments, intervals, best_values)


def _read_attachments(row: RunRow, with_figures: bool) -> Attachments:
    if not is_path_source(row.run.source):
        return Attachments()
    return read_attachments(Path(row.run.source).expanduser(), row.selected.last_entries, with_figures)


def _create_chart(
    key: str, runs: Sequence[Run], first: Comparison, phase_styles: dict[str | None, LineStyle]
) -> Chart | None:
    selected_epochs = {(row.run, first.phase): row.selected.epoch for row in first.rows}
    all_series = []
    for run, color in itertools.zip_longest(runs, COLORS[: len(runs)]):
        for phase, style in phase_styles.items():
            epochs = run.read_phase(phase).epochs if phase in run.phases else []
            points = [(epoch.epoch, epoch.values[key]) for epoch in epochs if key in epoch.values]
            if points:
                style = style if len(runs) == 1 else style._replace(color=color) if color else BACKGROUND_STYLE
                label = ", ".join(filter(None, (run.name, phase)))
                marked_epoch = selected_epochs.get((run, phase)) if color else None
                numbers, values = np.array(points, np.float64).T
                all_series.append(Series(label, style, numbers, values, marked_epoch))
                if not color:
                    break  # Grey lines cannot be told apart, so each run has one.
    return charts.create_chart(key, all_series[::-1]) if all_series else None


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        if 1000 <= abs(value) < 1e12:
            return f"{value:,.0f}"
        return f"{value:.4f}" if 0.001 <= abs(value) < 1000 or value == 0 else f"{value:.3g}"
    return "" if value is None else escape_unprintable(str(value))
