"""Metrics of real-valued predictions. NaN targets are missing, output by output.

`multioutput` is ``"uniform_average"`` for the mean over the outputs where the metric is defined,
``"variance_weighted"`` for a mean weighted by the targets' variance, or ``"raw_values"`` for a tensor.
"""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from trackmetrics.functional.averaging import ColumnFormula
from trackmetrics.functional.formula import Terms
from trackmetrics.functional.view import StatisticView
from trackmetrics.statistics.base import Statistic
from trackmetrics.statistics.correlation import compute_rank_sums
from trackmetrics.statistics.grid import JointSketch
from trackmetrics.statistics.grouped_ranking import compute_grouped_rank_sums
from trackmetrics.statistics.moments import (
    ABSOLUTE_ERROR,
    COVARIATION,
    SQUARED_DEVIATIONS,
    SQUARED_ERROR,
    WEIGHT,
    Moments,
)
from trackmetrics.statistics.scores import StoredScores


class _RegressionMetric(ColumnFormula, stored_name="RegressionMetric"):
    task, tasks = "regression", ("regression",)
    options: ClassVar[tuple[str, ...]] = ("multioutput",)
    positional: ClassVar[tuple[str, ...]] = ("multioutput",)
    multioutput = "uniform_average"
    higher_is_better = True

    def value(self, view: StatisticView, moments: np.ndarray) -> np.ndarray:
        """Return the value of each output, from `moments` with their rows on the first axis."""
        raise NotImplementedError

    def resolve_options(self) -> dict[str, Any]:
        return {"average": {"uniform_average": "macro", "variance_weighted": "weighted"}.get(self.multioutput)}

    def declare_statistics(self) -> Sequence[Statistic[Any]]:
        return [Moments(self.binding.task)]

    def compute(self, view: StatisticView) -> Any:
        moments = view[self.statistics[0]]
        moments = moments if moments.ndim == 2 else np.moveaxis(moments, -2, 0)
        values = self.value(view, moments)
        if view.task.column_count == 1 and self.average:
            return view.propagate_nan(values[..., 0])
        # An output that infinities made NaN is broken rather than undefined, so it stays in the mean.
        is_included = (values == values) | ~np.isfinite(moments[SQUARED_ERROR])
        return self.combine(view, values, is_included, moments[SQUARED_DEVIATIONS][1])


class mse(_RegressionMetric, stored_name="mse"):
    """The mean squared error. NaN without data.

    >>> mse()(MetricState(tensor([1.0, 5.0]), tensor([2.0, 2.0]))).item()
    5.0
    """

    name, higher_is_better = "mse", False
    positional = ("num_outputs",)
    row = SQUARED_ERROR

    def value(self, view: StatisticView, moments: np.ndarray) -> np.ndarray:
        return moments[self.row] / moments[WEIGHT]

    def compute_terms(self, view: StatisticView) -> Terms | None:
        totals = view[self.statistics[0]][self.row]
        if self.result_columns is not None:
            return totals, view.target_weights
        return (totals.item(), view.sample_weight.item()) if len(totals) == 1 else None


class mae(mse, stored_name="mae"):
    """The mean absolute error. NaN without data.

    >>> mae()(MetricState(tensor([1.0, 5.0]), tensor([2.0, 2.0]))).item()
    2.0
    """

    name, row = "mae", ABSOLUTE_ERROR


class rmse(_RegressionMetric, stored_name="rmse"):
    """The root of each output's mean squared error. NaN without data.

    >>> rmse()(MetricState(tensor([1.0, 9.0]), tensor([2.0, 2.0]))).item()
    5.0
    """

    name, higher_is_better = "rmse", False
    positional = ("num_outputs",)

    def value(self, view: StatisticView, moments: np.ndarray) -> np.ndarray:
        return np.sqrt(moments[SQUARED_ERROR] / moments[WEIGHT])


class r2_score(_RegressionMetric, stored_name="r2_score"):
    """One minus the squared error over the targets' squared deviations.

    It is NaN below two samples. For constant targets it is 1 if they are met exactly, and otherwise 0.

    >>> r2_score()(MetricState(tensor([1.0, 2.0, 4.0]), tensor([1.0, 2.0, 3.0]))).item()
    0.5
    """

    name = "r2"

    def value(self, view: StatisticView, moments: np.ndarray) -> np.ndarray:
        error, deviations = moments[SQUARED_ERROR], moments[SQUARED_DEVIATIONS][1]
        return np.where(view.target_counts < 2, math.nan, np.where(deviations == 0, error == 0, 1 - error / deviations))


class pearson(_RegressionMetric, stored_name="pearson"):
    """The linear correlation of predictions and targets. NaN if either is constant.

    >>> round(pearson()(MetricState(tensor([1.0, 3.0, 2.0]), tensor([1.0, 2.0, 3.0]))).item(), 9)
    0.5
    """

    name = "pearson"

    def value(self, view: StatisticView, moments: np.ndarray) -> np.ndarray:
        return _compute_correlation(moments[COVARIATION], *moments[SQUARED_DEVIATIONS])


class spearman(_RegressionMetric, stored_name="spearman"):
    """The correlation of the ranks of predictions and targets, with ties at their mean rank. NaN if either is constant.

    >>> round(spearman()(MetricState(tensor([1.0, 30.0, 2.0]), tensor([1.0, 2.0, 3.0]))).item(), 9)
    0.5
    """

    name, requires_full_pass, ranks_groups = "spearman", True, True

    def declare_statistics(self) -> Sequence[Statistic[Any]]:
        task, is_stream, _ = self.binding
        return [*super().declare_statistics(), (JointSketch if is_stream else StoredScores)(task)]

    def value(self, view: StatisticView, moments: np.ndarray) -> np.ndarray:
        if view.resampler:
            return _compute_correlation(*view.resampler.compute_rank_sums())
        if scores := view.get_segmented_scores():
            return _compute_correlation(*compute_grouped_rank_sums(view.task, scores))
        sketch = JointSketch(view.task)
        if (value := view.get(sketch)) and value.tables:
            return _compute_correlation(*sketch.compute_rank_sums(value))
        return _compute_correlation(
            *compute_rank_sums(view.task, value.pending if value else view[StoredScores(view.task)])
        )


def _compute_correlation(covariation: np.ndarray, first_squares: np.ndarray, second_squares: np.ndarray) -> np.ndarray:
    return np.maximum(np.minimum(covariation / (np.sqrt(first_squares) * np.sqrt(second_squares)), 1), -1)
