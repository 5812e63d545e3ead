"""Metrics of how well scores rank positives above negatives, one class against the rest.

A mean over classes leaves out those where the metric is undefined.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trackmetrics.backends import Array
from trackmetrics.functional.averaging import ColumnFormula
from trackmetrics.functional.decisions import divide
from trackmetrics.functional.formula import define_task_variants
from trackmetrics.functional.options import validate_option
from trackmetrics.functional.ordering import RankMetric
from trackmetrics.functional.view import StatisticView
from trackmetrics.statistics.base import Statistic
from trackmetrics.statistics.counts import BinnedCounts
from trackmetrics.statistics.ranking import Ranking
from trackmetrics.statistics.sweep import Sweep


class AUROC(RankMetric, stored_name="AUROC"):
    """The probability that a positive outranks a negative, with ties counting half. NaN with only one class.

    >>> binary_auroc()(MetricState(tensor([0.1, 0.4, 0.35, 0.8]), tensor([0, 0, 1, 1]))).item()
    0.75
    """

    name = "auroc"

    def term(self, ranking: Ranking, s: Sweep) -> Array:
        return s.size * (s.fp - s.tied / 2)

    def value(self, total: np.ndarray, positives: np.ndarray, negatives: np.ndarray) -> np.ndarray:
        return 1 - total / (positives * negatives)


class AUPRC(RankMetric, stored_name="AUPRC"):
    """Average precision: the mean, over positives, of the precision at their score. NaN without positives.

    >>> binary_auprc()(MetricState(tensor([0.9, 0.6, 0.4, 0.2]), tensor([1, 0, 0, 1]))).item()
    0.75
    """

    name = "auprc"

    def term(self, ranking: Ranking, s: Sweep) -> Array:
        return s.size * s.tp / (s.tp + s.fp)

    def value(self, total: np.ndarray, positives: np.ndarray, negatives: np.ndarray) -> np.ndarray:
        return total / positives


class fpr_at_recall(RankMetric, stored_name="fpr_at_recall"):
    """The false positive rate at the highest threshold whose recall reaches `recall_level`.

    Scores at or above the threshold are positive, so ties stay whole. ``pos_label=0`` swaps the labels and not the
    scores. It is 0 at level 0, and NaN with only one class.

    >>> scores = tensor([0.9, 0.8, 0.7, 0.6, 0.4, 0.2, 0.1])
    >>> fpr_at_recall(0.95)(MetricState(scores, tensor([1, 0, 1, 0, 0, 1, 0]))).item()
    0.75
    """

    name, higher_is_better, recall_level = "fpr_at_recall", False, 0.95
    options, positional = (*RankMetric.options, "recall_level", "pos_label"), ("recall_level", "pos_label")

    def term(self, ranking: Ranking, s: Sweep) -> Array:
        required = s.broadcast(ranking.positives * (self.recall_level * (1 - 1e-12)))  # Weight sums are rounded.
        return s.fp * ((s.found >= required) & (s.found - s.size < required))

    def value(self, total: np.ndarray, positives: np.ndarray, negatives: np.ndarray) -> np.ndarray:
        return np.where(positives > 0, total / negatives, math.nan)


class binned_auprc(ColumnFormula, stored_name="binned_auprc"):
    """`AUPRC` with scores rounded down to a `threshold`, in constant memory. NaN without positives.

    `threshold` is a number of evenly spaced probabilities, or a sorted list of them from 0 to 1.

    >>> binned_auprc(threshold=3)(MetricState(tensor([0.9, 0.6, 0.4, 0.2]), tensor([1, 0, 0, 1]))).item()
    0.5
    """

    name, higher_is_better = "binned_auprc", True
    options = ("thresholds", "average", "classes")
    thresholds = validate_option("thresholds", 100)

    def __init__(self, threshold: Any = 100, **options: Any) -> None:
        super().__init__(**{"thresholds": threshold} | options)

    def declare_statistics(self) -> Sequence[Statistic[Any]]:
        return [BinnedCounts(self.binding.task, self.thresholds)]

    def compute(self, view: StatisticView) -> Any:
        statistic = self.statistics[0]
        assert isinstance(statistic, BinnedCounts)
        counts = statistic.count_at_thresholds(view[statistic], view.is_logits)
        fp, tp = np.moveaxis(counts, (-3, -1), (0, 1))  # Each has the thresholds first, and the columns last.
        if self.average == "micro":
            fp, tp = self.pool(view, fp), self.pool(view, tp)
        values = (-np.diff(tp, axis=0, append=0) * divide(tp, tp + fp)).sum(0) / tp[0]
        if self.average == "micro":
            return self.propagate_pooled_nan(view, values)
        return self.combine(view, values, tp[0] > 0, tp[0])


binary_auroc, multiclass_auroc, multilabel_auroc = define_task_variants(AUROC, "auroc")
binary_auprc, multiclass_auprc, multilabel_auprc = define_task_variants(AUPRC, "auprc")
