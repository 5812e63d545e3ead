"""Operating points: the best value of a metric over all thresholds, and the threshold that gives it."""

import math
import warnings
from typing import Any, ClassVar

import numpy as np

from trackmetrics.backends import Array
from trackmetrics.functional.decisions import CountMetric, Counts
from trackmetrics.functional.ordering import OrderFormula, RankMetric, create_ranking
from trackmetrics.functional.view import StatisticView
from trackmetrics.statistics.levels import ScoreLevels, find_thresholds
from trackmetrics.statistics.ranking import Ranking, RankingOptions
from trackmetrics.statistics.sweep import Sweep

_TASK_OPTIONS = ("task", "num_labels", "ignore_index", "from_logits")


class _ConstrainedMaximum(RankMetric, stored_name="ConstrainedMaximum"):
    """The largest `term` along a ranking, where `term` is 0 unless another metric reaches `level`."""

    options: ClassVar[tuple[str, ...]] = (*RankMetric.options, "level")
    positional, takes_maximum, level = ("level",), True, 0.95

    @property
    def _required(self) -> float:
        return self.level * (1 - 1e-12)  # Weight sums are rounded.


class recall_at_precision(_ConstrainedMaximum, stored_name="recall_at_precision"):
    """The highest recall of any threshold whose precision reaches `level`: 0 if none does, and NaN without positives.

    >>> recall_at_precision(0.9)(MetricState(tensor([0.9, 0.6, 0.4, 0.2]), tensor([1, 0, 0, 1]))).item()
    0.5
    """

    name = "recall_at_precision"

    def term(self, ranking: Ranking, s: Sweep) -> Array:
        return s.found * (s.found >= self._required * (s.found + s.fp))

    def value(self, total: np.ndarray, positives: np.ndarray, negatives: np.ndarray) -> np.ndarray:
        return total / positives


class precision_at_recall(_ConstrainedMaximum, stored_name="precision_at_recall"):
    """The highest precision of any threshold whose recall reaches `level`. NaN without positives.

    >>> precision_at_recall(0.9)(MetricState(tensor([0.9, 0.6, 0.4, 0.2]), tensor([1, 0, 0, 1]))).item()
    0.5
    """

    name = "precision_at_recall"

    def term(self, ranking: Ranking, s: Sweep) -> Array:
        return s.found / (s.found + s.fp) * (s.found >= s.broadcast(ranking.positives * self._required))

    def value(self, total: np.ndarray, positives: np.ndarray, negatives: np.ndarray) -> np.ndarray:
        return np.where(positives > 0, total, math.nan)


class best_threshold(OrderFormula, stored_name="best_threshold"):
    """The `threshold` at which the count metric `metric` is best. Of several it is the highest.

    It is a probability, also for logits, midway between the two scores that it separates. A multilabel task has one
    for each label, or one for all if the `average` of `metric` is ``"micro"``. Past its exact scores, stream mode
    chooses among the edges of its bins.

    >>> best_threshold(F1())(MetricState(tensor([0.875, 0.625, 0.5, 0.25]), tensor([1, 1, 0, 0]))).item()
    0.5625
    """

    name, tasks, inherited = "best_threshold", ("binary", "multilabel"), ("average",)
    options = ("average",)

    def __init__(self, metric: CountMetric, **options: Any) -> None:
        if not isinstance(metric, CountMetric):
            raise TypeError(f"metric must be a count metric, such as F.F1() or F.mcc(), got {metric!r}")
        if metric.explicit_options.get("classes") and metric.average != "micro":
            raise ValueError(f"threshold= needs a value for every label, so leave out classes= in {metric!r}")
        shared = {name: value for name, value in metric.explicit_options.items() if name in _TASK_OPTIONS}
        super().__init__(**shared | options)
        self.metric = metric

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.metric!r}, name={self.name!r})"

    def resolve_options(self) -> dict[str, Any]:
        metric = self.metric.bind(self.binding, {"average": self.average})
        if self.binding.task.kind == "binary" or self.explicit_options.get("average", metric.average) == "micro":
            return {"metric": metric, "average": "micro", "classes": metric.classes}
        return {"metric": metric, "average": None}

    def describe(self) -> dict[str, Any]:
        metric = self.metric.describe()
        metric["options"].pop("threshold", None)
        return {"formula": self.stored_name, "options": {"metric": metric, "average": self.average}}

    def compute_columns(self, view: StatisticView, tie_fraction: float = 0.5) -> tuple[np.ndarray, np.ndarray]:
        ranking = create_ranking(view, RankingOptions(self._get_pooled_columns(view)))
        thresholds = np.full(ranking.positives.shape, math.nan)
        for column in range(thresholds.shape[-1]):
            if len((levels := ranking.list_levels(column)).lows):
                thresholds[..., column] = self._find_best(levels, view.is_logits, not view.nan_count)
        return thresholds, ranking.positives

    def _find_best(self, levels: ScoreLevels, is_logits: bool, may_warn: bool) -> np.ndarray:
        tp, fp = levels.accumulate()
        values = self.metric.value(Counts(tp, fp, tp[..., -1:] - tp, fp[..., -1:] - fp))
        values = np.fmax(-values if self.metric.higher_is_better is False else values, -np.finfo(float).max)
        thresholds = find_thresholds(*levels.get_gaps(values.argmax(-1, keepdims=True)), is_logits)[..., 0]
        if not np.isnan(thresholds).any():
            return thresholds
        thresholds = find_thresholds(*levels.get_gaps(np.arange(values.shape[-1])), is_logits)
        reachable = np.where(np.isnan(thresholds), -np.inf, values)
        if may_warn and is_logits and (reachable.max(-1) < values.max(-1)).any():
            message = (
                f"the best cut of {self.metric!r} lies between logits whose probabilities are equal in float64, so "
                f"{self.name} is the best that threshold= can express. Scale the logits down to reach it"
            )
            warnings.warn(message, RuntimeWarning, skip_file_prefixes=(__file__.rpartition("functional")[0],))
        return thresholds[reachable.argmax(-1)]
