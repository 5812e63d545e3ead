"""Metrics of the probabilities themselves. A multilabel task pools its cells. All are NaN without data."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from trackmetrics.functional.formula import Terms, define_task_variants
from trackmetrics.functional.oneshot import RatioFormula, StandardFormula
from trackmetrics.functional.view import StatisticView
from trackmetrics.statistics.base import ArrayStatistic, Statistic
from trackmetrics.statistics.labels import PositiveTotals
from trackmetrics.statistics.losses import LogLossSum, ReliabilityBins, SquaredErrorSum, UnnormalizedCount


class _MeanLoss(RatioFormula, stored_name="MeanLoss"):
    """The mean of a loss over the targets. It is NaN for multiclass probabilities that do not sum to 1."""

    loss_sum: ClassVar[type[ArrayStatistic]]
    higher_is_better = False

    def declare_statistics(self) -> Sequence[Statistic[Any]]:
        task = self.binding.task
        return [self.loss_sum(task), *([UnnormalizedCount(task)] if task.kind == "multiclass" else [])]

    def compute_ratio(self, view: StatisticView) -> Terms:
        return view[self.statistics[0]][..., 0], view.target_weights.sum(-1)

    def compute(self, view: StatisticView) -> Any:
        value, unnormalized = super().compute(view), view.get(UnnormalizedCount(view.task))
        return value if unnormalized is None else np.where(unnormalized[..., 0] > 0, math.nan, value)


class log_loss(_MeanLoss, stored_name="log_loss"):
    """The mean negative log-probability of the targets. Probabilities, unlike logits, are clipped to 2.2e-16.

    >>> round(log_loss()(MetricState(tensor([0.5, 0.5]), tensor([0, 1]))).item(), 4)
    0.6931
    """

    name, loss_sum = "log_loss", LogLossSum


class perplexity(log_loss, stored_name="perplexity"):
    """The exponential of `log_loss`, which is the mean over all tokens that are not ignored.

    >>> round(perplexity()(MetricState(tensor([[2.0, 2.0, 2.0]]), tensor([1]))).item(), 9)
    3.0
    """

    name = "perplexity"

    def compute(self, view: StatisticView) -> Any:
        return np.exp(super().compute(view))

    def compute_terms(self, view: StatisticView) -> None:
        return None


class normalized_entropy(log_loss, stored_name="normalized_entropy"):
    """`log_loss` over that of predicting the base rate of each class or label. NaN if the targets are constant.

    >>> round(normalized_entropy()(MetricState(tensor([0.25, 0.25, 0.25, 0.25]), tensor([0, 0, 0, 1]))).item(), 9)
    1.0
    """

    name = "normalized_entropy"

    def declare_statistics(self) -> Sequence[Statistic[Any]]:
        return [*super().declare_statistics(), PositiveTotals(self.binding.task)]

    def compute_ratio(self, view: StatisticView) -> Terms:
        positives, totals = view[self.statistics[-1]], view.target_weights
        entropy = np.float64(0)
        for weights in (positives,) if view.task.kind == "multiclass" else (positives, totals - positives):
            rates = weights / totals
            is_uncertain = abs(rates - 0.5) < 0.5 - 1e-12  # Weight sums are rounded.
            entropy = entropy - np.where(is_uncertain, weights * np.log(rates), 0).sum(-1)
        return super().compute_ratio(view)[0], np.where(entropy > 0, entropy, math.nan)

    def compute_terms(self, view: StatisticView) -> None:
        return None


class brier_score(_MeanLoss, stored_name="brier_score"):
    """The mean squared distance between probabilities and truth, summed over classes and halved if there are two.

    >>> brier_score()(MetricState(tensor([0.5, 1.0]), tensor([0, 1]))).item()
    0.125
    """

    name, loss_sum = "brier", SquaredErrorSum

    def compute_ratio(self, view: StatisticView) -> Terms:
        total, weight = super().compute_ratio(view)
        return total / 2 if (view.task.kind, view.task.column_count) == ("multiclass", 2) else total, weight


class expected_calibration_error(StandardFormula, stored_name="expected_calibration_error"):
    """The mean gap between confidence and accuracy, in `bins` equal bins that include their lower edge.

    Confidence is the top class's probability in a multiclass task, and the positive's otherwise. A container with this
    metric logs a reliability diagram at the end of an epoch.

    >>> expected_calibration_error()(MetricState(tensor([0.75, 0.75]), tensor([0, 1]))).item()
    0.25
    """

    name, higher_is_better, bins = "ece", False, 15
    options = ("bins",)

    def declare_statistics(self) -> Sequence[Statistic[Any]]:
        return [ReliabilityBins(self.binding.task, self.bins)]

    def compute(self, view: StatisticView) -> Any:
        weights, correct, confidence = np.moveaxis(view[self.statistics[0]], -2, 0)
        return view.propagate_nan(abs(correct - confidence).sum(-1) / weights.sum(-1))


binary_log_loss, multiclass_log_loss, multilabel_log_loss = define_task_variants(log_loss, "log_loss")
binary_brier_score, multiclass_brier_score, multilabel_brier_score = define_task_variants(brier_score, "brier_score")
binary_calibration_error, multiclass_calibration_error, multilabel_calibration_error = define_task_variants(
    expected_calibration_error, "calibration_error"
)
