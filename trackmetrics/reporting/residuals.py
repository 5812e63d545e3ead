"""The figures of a regression: its residuals, and predicted against true."""

from collections.abc import Iterator, Sequence

import numpy as np

from trackmetrics.backends import NUMPY_BACKEND, copy_to_host
from trackmetrics.functional.view import StatisticView
from trackmetrics.inputs.batch import Chunk, widen_scores
from trackmetrics.records import Curves, Histogram, Line, Record
from trackmetrics.reporting.curves import MAX_LINES
from trackmetrics.reporting.keys import join_key
from trackmetrics.statistics.grid import JointSketch
from trackmetrics.statistics.samples import WEIGHT_TOTALS_KEY
from trackmetrics.statistics.scores import StoredScores

_BIN_COUNT, _POINT_COUNT = 50, 600
_MAX_RESIDUAL = 1e150  # Axes that reach further overflow.


def create_regression_figures(key: str, view: StatisticView, names: Sequence[str]) -> Iterator[Record]:
    """Yield the figures of the first outputs, from stored scores or a `JointSketch`, in two passes over them."""
    total_weights: dict[int, float] = {}
    low, high = np.inf, -np.inf
    for output in range(min(len(names), MAX_LINES)):
        for _, _, weights, residuals in _iterate_points(view, output):
            total_weights[output] = total_weights.get(output, 0.0) + weights.sum()
            low, high = min(low, residuals.min()), max(high, residuals.max())
    if not total_weights:
        return
    margin = max(1e-9 * max(abs(low), abs(high)), 1 / _MAX_RESIDUAL) if high > low else max(0.5, abs(low) / 2)
    limits, series, lines = (low - margin, high + margin), {}, []
    for output, total_weight in total_weights.items():
        name, counts, points, weight_before = names[output] if len(names) > 1 else "", np.zeros(_BIN_COUNT), [], 0.0
        point_count = _POINT_COUNT // len(total_weights)
        quantiles = (np.arange(point_count) + 0.5) * (total_weight / point_count)
        for predictions, targets, weights, residuals in _iterate_points(view, output):
            counts += np.histogram(residuals, _BIN_COUNT, limits, weights=weights)[0]
            running = weights.cumsum() + weight_before
            covered = quantiles[(quantiles > weight_before) & (quantiles <= running[-1])]
            sample: np.ndarray = np.unique(running.searchsorted(covered))
            points.append(np.array([targets[sample], predictions[sample]], np.float64))
            weight_before = running[-1]
        series[name] = counts if WEIGHT_TOTALS_KEY in view.values else counts.astype(np.int64)
        lines.append(Line(name, *np.concatenate(points, 1)))
    yield Histogram(join_key(key, "residuals"), "predicted - true", np.linspace(*limits, _BIN_COUNT + 1), series)
    yield Curves(join_key(key, "predicted_vs_true"), "scatter", "Predicted against true", "True", "Predicted", lines)


def _iterate_points(view: StatisticView, output: int) -> Iterator[list[np.ndarray]]:
    """Yield blocks of one output's predictions, targets, weights and residuals, without those that cannot be drawn."""
    for predictions, targets, weights in _iterate_chunks(view, output):
        residuals = predictions.astype(np.float64) - targets
        kept = np.flatnonzero(abs(residuals) < _MAX_RESIDUAL)
        if len(kept):
            weights = np.ones(len(residuals)) if weights is None else weights
            yield [array.take(kept) for array in (predictions, targets, weights, residuals)]


def _iterate_chunks(view: StatisticView, output: int) -> Iterator[Chunk]:
    sketch, step = JointSketch(view.task), NUMPY_BACKEND.block_size
    if (value := view.get(sketch)) and value.tables:
        yield sketch.list_weighted_pairs(value, output)
        return
    for chunk in value.pending if value else view[StoredScores(view.task)]:
        for start in range(0, chunk.scores.shape[1], step):
            block = Chunk._make(None if array is None else array[output, start : start + step] for array in chunk)
            yield copy_to_host(block._replace(scores=widen_scores(block.scores)))
