"""The mean of a metric over groups, or over the samples on axis 0."""

import copy
import json
import math
import warnings
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from trackmetrics.functional.decisions import CountMetric
from trackmetrics.functional.formula import Binding, Formula, Terms
from trackmetrics.functional.grouping import (
    GroupView,
    get_group_view,
    has_too_many_groups,
    is_segmentable,
    requires_group_scores,
)
from trackmetrics.functional.oneshot import StandardFormula
from trackmetrics.functional.state import MetricState
from trackmetrics.functional.view import StatisticView
from trackmetrics.statistics.base import Statistic
from trackmetrics.statistics.groups import GroupScores, SampleSums
from trackmetrics.statistics.moments import SQUARED_ERROR, Moments


class AggregateFormula(Formula, stored_name="AggregateFormula"):
    """The mean of `metric` over parts of the data, without those where it is undefined."""

    name_suffix: ClassVar[str]
    metric: Formula

    def __init__(self, metric: Formula, *, name: str | None = None) -> None:
        if not isinstance(metric, StandardFormula):
            raise TypeError(
                f"{type(self).__name__} takes a descriptor of one metric, such as F.AUROC() or F.Dice(); got {metric!r}"
            )
        metric = copy.copy(metric)
        if isinstance(metric, CountMetric) and "zero_division" not in metric.explicit_options:
            metric._set_options({"zero_division": math.nan})
        self.name = name or f"{metric.name}_{self.name_suffix}"
        self.higher_is_better = metric.higher_is_better
        self._set_metric(metric)

    def _set_metric(self, metric: Formula) -> None:
        shared = "tasks", "explicit_options", "requires_scores"
        vars(self).update({name: getattr(metric, name) for name in shared}, metric=metric)

    @classmethod
    def from_metric(cls, metric: Formula) -> Self:
        """Wrap a decoded `metric`, whose options are final."""
        formula = cls(metric)
        formula._set_metric(metric)
        return formula

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.metric!r})"

    def __call__(self, state: MetricState) -> Any:
        raise TypeError(f"{self!r} needs the groups or samples of an update, so pass it to a container")

    def bind(self, binding: Binding, settings: Mapping[str, Any] = frozendict()) -> Self:
        unbound = copy.copy(self)
        unbound._set_metric(self.metric.bind(binding, settings))
        return Formula.bind(unbound, binding, settings)

    @property
    def result_columns(self) -> Sequence[int] | None:
        return self.metric.result_columns

    def describe(self) -> dict[str, Any]:
        return {"formula": self.stored_name, "options": {"metric": self.metric.describe()}}

    def evaluate_parts(self, view: GroupView) -> tuple[np.ndarray, np.ndarray]:
        """Return the values of the parts, in the shape ``(parts, columns)``, and whether each enters the mean.

        A NaN that comes from broken predictions does, so that they cannot improve the result.
        """
        values = np.asarray(view.evaluate_all(self.metric)).reshape(len(view.ids), -1)
        is_broken = view.nan_counts > 0
        if (moments := view.get(Moments(view.task))) is not None:
            is_broken |= ~np.isfinite(moments[:, SQUARED_ERROR])
        columns = self.result_columns or getattr(self.metric, "classes", None)
        is_broken = is_broken.take(columns, 1) if columns and view.task.target_count > 1 else is_broken
        return values, (values == values) | (is_broken if self.result_columns else is_broken.any(1, keepdims=True))

    def _select_result(self, values: np.ndarray) -> np.ndarray:
        return values[..., 0] if self.result_columns is None else values


class per_group(AggregateFormula, stored_name="per_group"):
    """The plain mean of `metric` over the `groups` of the updates. Groups where it is undefined are left out.

    >>> metrics = GlobalMetrics(gauc=per_group(AUROC()))
    >>> metrics.update([0.9, 0.2, 0.3, 0.3, 0.8], [1, 0, 1, 0, 1], groups=["a", "a", "b", "b", "c"])
    >>> metrics.avg.gauc
    0.75
    """

    name_suffix, requires_full_pass = "per_group", True

    @property
    def group_formula(self) -> Formula:
        return self.metric

    def declare_statistics(self) -> Sequence[Statistic[Any]]:
        scores = [GroupScores(self.binding.task)] if requires_group_scores(self.metric) else []
        return [*filter(is_segmentable, self.metric.statistics), *scores]

    def compute(self, view: StatisticView) -> Any:
        if (groups := get_group_view(view)) is None:
            if has_too_many_groups(view.values):
                warnings.warn(f"{self.name} is NaN, since groups has more ids than the limit", RuntimeWarning, 2)
            return self._select_result(np.full(len(self.result_columns or (0,)), math.nan))
        values, is_included = self.evaluate_parts(groups)
        return self._select_result(values.sum(0, where=is_included) / is_included.sum(0))


class per_sample(AggregateFormula, stored_name="per_sample"):
    """The mean of `metric` over axis 0, such as images, in constant memory. Undefined values are left out.

    A sample counts with the mean `sample_weight` of its valid positions.

    >>> metrics = StreamMetrics(dice=per_sample(Dice()))
    >>> metrics.update([[0.9, 0.8, 0.7], [0.1, 0.2, 0.3], [0.9, 0.1, 0.1]], [[1, 0, 0], [0, 0, 0], [1, 0, 0]])
    >>> metrics.avg.dice
    0.75
    """

    name_suffix = "per_sample"

    def declare_statistics(self) -> Sequence[Statistic[Any]]:
        digest = zlib.crc32(json.dumps(self.metric.describe(), sort_keys=True).encode())
        return [SampleSums(self.binding.task, f"{digest:08x}", len(self.result_columns or (0,)))]

    def compute_sums(self, samples: GroupView) -> np.ndarray:
        """Return the `SampleSums` of each sample."""
        values, is_included = self.evaluate_parts(samples)
        weights = is_included * (samples.sample_weight / samples.sample_counts)[:, None]
        return np.stack([np.where(is_included, values * weights, 0), weights], 1)

    def compute(self, view: StatisticView) -> Any:
        sums = view[self.statistics[0]]
        return self._select_result(sums[..., 0, :] / sums[..., 1, :])

    def compute_terms(self, view: StatisticView) -> Terms:
        totals, weights = view[self.statistics[0]]
        return (totals.item(), weights.item()) if self.result_columns is None else (totals, weights)
