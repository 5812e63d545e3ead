"""Precision-recall curves, ROC curves and score histograms."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trackmetrics.backends import get_backend
from trackmetrics.functional.ordering import create_ranking
from trackmetrics.functional.view import StatisticView
from trackmetrics.inference.curves import compute_cut_thresholds
from trackmetrics.records import Curves, Histogram, Line, Record
from trackmetrics.reporting.keys import join_key
from trackmetrics.statistics.counts import BinnedCounts
from trackmetrics.statistics.ranking import Ranking, RankingOptions

MAX_LINES = 10
_GRID_STEPS = 100  # Between the evenly spaced thresholds, and the number of buckets for thinning.


class _OperatingPoints(NamedTuple):
    """One column's counts and thresholds along its curves, its areas, and its ``(2, thresholds)`` grid counts."""

    name: str
    tp: np.ndarray
    fp: np.ndarray
    thresholds: np.ndarray
    pr_area: float
    roc_area: float
    grid_counts: np.ndarray


def create_ranking_figures(
    key: str, view: StatisticView, names: Sequence[str], roc_areas: np.ndarray, pr_areas: np.ndarray
) -> Iterator[Record]:
    """Yield the figures of stored or sketched scores."""
    ranking = create_ranking(view, RankingOptions())
    histograms = {column: _compute_histogram(ranking, column) for column in _select_columns(view, pr_areas)}
    curves = [
        _OperatingPoints(
            names[column],
            *_find_operating_points(ranking, column),
            pr_areas[column],
            roc_areas[column],
            histogram[:, ::-1].cumsum(1)[:, ::-1],
        )
        for column, histogram in histograms.items()
    ]
    yield from _create_curves(key, curves, int((pr_areas == pr_areas).sum()))
    if view.task.kind == "multiclass":
        label = "probability given to the true class"
        series = {names[column]: histogram[1] for column, histogram in histograms.items()}
    else:
        columns = np.flatnonzero((view.target_counts > 0) & (view.nan_counts == 0)).tolist()
        pooled = sum(histograms[one] if one in histograms else _compute_histogram(ranking, one) for one in columns)
        label, series = "predicted probability", dict(zip(("negative", "positive"), pooled)) if columns else {}  # type: ignore[arg-type]
    if series:
        coarse = {name: np.add.reduceat(counts, np.arange(0, _GRID_STEPS, 2)) for name, counts in series.items()}
        yield Histogram(join_key(key, "scores"), label, np.linspace(0, 1, _GRID_STEPS // 2 + 1), coarse)


def create_binned_figures(
    key: str, view: StatisticView, names: Sequence[str], binned: BinnedCounts
) -> Iterator[Record]:
    """Yield the curves of counts at fixed thresholds."""
    counts = binned.count_at_thresholds(view[binned], view.is_logits)
    fp, tp = np.pad(counts[..., ::-1], ((0, 0), (0, 0), (1, 0)))
    pr_areas = (np.diff(tp) * _compute_precision(tp, fp)[:, 1:]).sum(1) / tp[:, -1]
    roc_areas = np.trapezoid(tp, fp) / tp[:, -1] / fp[:, -1]
    # A grid point between two thresholds gets the counts of the lower one.
    grid = np.searchsorted(binned.thresholds, np.linspace(0, 1, _GRID_STEPS + 1) + 1e-9) - 1
    thresholds = np.array([1.0, *reversed(binned.thresholds)])
    curves = [
        _OperatingPoints(
            names[column],
            tp[column],
            fp[column],
            thresholds,
            pr_areas[column],
            roc_areas[column],
            counts[:, column, grid],
        )
        for column in _select_columns(view, pr_areas)
    ]
    return _create_curves(key, curves, int((pr_areas == pr_areas).sum()))


def _select_columns(view: StatisticView, areas: np.ndarray) -> list[int]:
    """Return the columns that have a curve. Of too many, those evenly spaced from the worst to the best."""
    columns = np.flatnonzero((areas == areas) & (view.nan_counts == 0))
    if len(columns) > MAX_LINES:
        ranks = np.linspace(0, len(columns) - 1, MAX_LINES).round().astype(int)
        columns = np.sort(columns[areas[columns].argsort(kind="stable")[ranks]])
    return columns.tolist()


def _compute_histogram(ranking: Ranking, column: int) -> np.ndarray:
    """Return the negatives and positives from each threshold of the grid to the next."""
    histogram = np.zeros((2, _GRID_STEPS + 1))
    for probabilities, *weights in ranking.iterate_probabilities(column):
        backend = get_backend(probabilities)
        scaled = backend.cast(probabilities, backend.float64) * _GRID_STEPS + 1e-5
        index = backend.cast(backend.clip(backend.where(scaled == scaled, scaled, 0), 0, _GRID_STEPS), backend.int64)
        histogram += [backend.to_host(backend.bincount(index, _GRID_STEPS + 1, weight)) for weight in weights]
    return histogram if ranking.positives.dtype.kind == "f" else histogram.astype(np.int64)


def _find_operating_points(ranking: Ranking, column: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return ``tp``, ``fp`` and the threshold just above and at the scores that have positives, and at both ends.

    Each segment of the sweep keeps only the points that either curve can show.
    """
    positives, negatives = ranking.positives[column], ranking.negatives[column]
    parts = [np.zeros((2, 1))]
    for sweep in ranking.sweep_column(column):
        backend = get_backend(sweep.tp)
        pairs = (sweep.tp - sweep.size, sweep.tp), (sweep.fp - sweep.tied, sweep.fp)
        tp, fp = (np.maximum(backend.to_host(backend.stack(pair, 1)).ravel(), 0) for pair in pairs)
        recall, rate = tp / positives, fp / (negatives or 1)
        kept = np.union1d(_thin_points(_compute_precision(tp, fp), recall), _thin_points(recall, (rate + recall) / 2))
        parts.append(np.array([tp[kept], fp[kept]]))
    tp, fp = np.concatenate([*parts, [[positives], [negatives]]], 1)
    return tp, fp, compute_cut_thresholds(ranking, *ranking.find_gaps(column, tp + fp))


def _compute_precision(tp: np.ndarray, fp: np.ndarray) -> np.ndarray:
    return np.where(tp + fp > 0, tp / (tp + fp), 1.0)


def _create_curves(key: str, curves: Sequence[_OperatingPoints], defined_count: int) -> Iterator[Record]:
    pr_lines, roc_lines = [], []
    for name, tp, fp, thresholds, pr_area, roc_area, (grid_fp, grid_tp) in curves:
        recall, counts = tp / tp[-1], np.array([grid_tp, grid_fp, grid_fp[0] - grid_fp, grid_tp[0] - grid_tp])
        kept = _thin_line(recall, precision := _compute_precision(tp, fp), recall)
        pr_lines.append(Line(name, recall[kept], precision[kept], float(pr_area), counts, thresholds[kept]))
        if fp[-1]:
            rate = fp / fp[-1]
            kept = _thin_line(rate, recall, (rate + recall) / 2)
            roc_lines.append(Line(name, rate[kept], recall[kept], float(roc_area), thresholds=thresholds[kept]))
    note = f" ({len(curves)} of {defined_count} classes, from worst to best)" if defined_count > MAX_LINES else ""
    if pr_lines:
        yield Curves(join_key(key, "pr_curve"), "pr", "Precision-recall" + note, "Recall", "Precision", pr_lines)
    if roc_lines:
        yield Curves(
            join_key(key, "roc_curve"), "roc", "ROC" + note, "False positive rate", "True positive rate", roc_lines
        )


def _thin_points(y: np.ndarray, progress: np.ndarray) -> np.ndarray:
    """Return the indices of the first, last, lowest and highest point of each hundredth of increasing `progress`."""
    if len(y) <= 4 * _GRID_STEPS:
        return np.arange(len(y))
    edges = np.unique([0, *progress.searchsorted(np.arange(1, _GRID_STEPS) / _GRID_STEPS).tolist(), len(y)]).tolist()
    return np.unique([(a, b - 1, a + y[a:b].argmin(), a + y[a:b].argmax()) for a, b in itertools.pairwise(edges)])


def _thin_line(x: np.ndarray, y: np.ndarray, progress: np.ndarray) -> np.ndarray:
    """Apply `_thin_points`, and drop repeated points."""
    kept = _thin_points(y, progress)
    return kept[np.append(True, (np.diff(x[kept]) != 0) | (np.diff(y[kept]) != 0))]
