"""Metrics of decisions. A score is a positive decision when it is strictly above `threshold`, or among the top `k`.

All are exact in both modes. 0/0 is 0 unless `zero_division` is given, and no data is NaN.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trackmetrics.functional.decisions import CountMetric, Counts, divide
from trackmetrics.functional.formula import Terms, define_task_variants
from trackmetrics.functional.oneshot import RatioFormula
from trackmetrics.functional.view import StatisticView
from trackmetrics.statistics.base import Statistic
from trackmetrics.statistics.counts import ExactMatches


class Accuracy(CountMetric, stored_name="Accuracy"):
    """The share of correct decisions: over samples, or over all cells of a multilabel task. NaN without data.

    It takes no `average` from its container. Given one, a class's accuracy is its recall.

    >>> multiclass_accuracy(3, k=2)(MetricState(tensor([[0.5, 0.3, 0.2], [0.5, 0.3, 0.2]]), tensor([1, 2]))).item()
    0.5
    """

    name, average, inherited = "acc", "micro", ("threshold",)

    def ratio(self, c: Counts) -> Terms:
        return (c.tp, c.tp + c.fn) if self.multiclass else (c.tp + c.tn, c.tp + c.fp + c.fn + c.tn)


class HammingLoss(Accuracy, stored_name="HammingLoss"):
    """One minus `Accuracy`: the share of wrong decisions. NaN without data.

    >>> binary_hamming_loss()(MetricState(tensor([0.9, 0.8, 0.3, 0.1]), tensor([1, 0, 0, 0]))).item()
    0.25
    """

    name, higher_is_better = "hamming_loss", False
    zero_division = 1.0  # A class without samples has an accuracy of 0.

    def ratio(self, c: Counts) -> Terms:
        correct, total = super().ratio(c)
        return total - correct, total


class Precision(CountMetric, stored_name="Precision"):
    """``tp / (tp + fp)``, or 0 if nothing is predicted.

    >>> binary_precision()(MetricState(tensor([0.9, 0.8, 0.3]), tensor([1, 0, 1]))).item()
    0.5
    """

    name = "precision"

    def ratio(self, c: Counts) -> Terms:
        return c.tp, c.tp + c.fp


class Recall(CountMetric, stored_name="Recall"):
    """``tp / (tp + fn)``, or 0 without positives.

    >>> binary_recall(threshold=0.2)(MetricState(tensor([0.9, 0.8, 0.3]), tensor([1, 0, 1]))).item()
    1.0
    """

    name = "recall"

    def ratio(self, c: Counts) -> Terms:
        return c.tp, c.tp + c.fn


class Specificity(CountMetric, stored_name="Specificity"):
    """``tn / (tn + fp)``, or 0 without negatives.

    >>> binary_specificity()(MetricState(tensor([0.9, 0.8, 0.3]), tensor([1, 0, 0]))).item()
    0.5
    """

    name = "specificity"

    def ratio(self, c: Counts) -> Terms:
        return c.tn, c.tn + c.fp


class F1(CountMetric, stored_name="F1"):
    """``2 tp / (2 tp + fp + fn)``, the harmonic mean of precision and recall, or 0 if both are undefined.

    >>> multiclass_f1_score(3, average=None)(MetricState(tensor([0, 1, 1, 1]), tensor([0, 1, 2, 2]))).tolist()
    [1.0, 0.5, 0.0]
    """

    name = "f1"

    def ratio(self, c: Counts) -> Terms:
        return 2 * c.tp, 2 * c.tp + c.fp + c.fn


class Dice(F1, stored_name="Dice"):
    """Twice the overlap of prediction and truth over their total size: `F1` under the name ``dice``.

    >>> binary_dice()(MetricState(tensor([[0.9, 0.8], [0.7, 0.1]]), tensor([[1, 0], [0, 0]]))).item()
    0.5
    """

    name, options = "dice", ("threshold", "average", "classes")


class FBeta(CountMetric, stored_name="FBeta"):
    """`F1` with recall counting `beta` times as much as precision.

    >>> binary_fbeta_score(2)(MetricState(tensor([0.9, 0.8, 0.7, 0.6]), tensor([1, 0, 0, 0]))).item()
    0.625
    """

    name, beta = "fbeta", 1.0
    options, positional = (*CountMetric.options, "beta"), ("beta",)

    def ratio(self, c: Counts) -> Terms:
        numerator = (1 + self.beta**2) * c.tp
        return numerator, numerator + c.fp + self.beta**2 * c.fn


class Jaccard(CountMetric, stored_name="Jaccard"):
    """``tp / (tp + fp + fn)``, the intersection over the union, or 0 if the union is empty.

    >>> binary_jaccard_index()(MetricState(tensor([0.9, 0.8, 0.3]), tensor([1, 0, 0]))).item()
    0.5
    """

    name, options = "jaccard", ("threshold", "average", "classes")

    def ratio(self, c: Counts) -> Terms:
        return c.tp, c.tp + c.fp + c.fn


class IoU(Jaccard, stored_name="IoU"):
    """`Jaccard` under the name ``iou``."""

    name = "iou"


class BalancedAccuracy(CountMetric, stored_name="BalancedAccuracy"):
    """The mean recall of the classes that are present. A binary task and each label have two classes.

    A multiclass task allows only ``average="macro"`` and ``k=1``.

    >>> multiclass_balanced_accuracy(3)(MetricState(tensor([0, 2, 1]), tensor([0, 0, 1]))).item()
    0.75
    """

    name = "balanced_accuracy"

    def resolve_options(self) -> dict[str, Any]:
        if self.multiclass and (self.explicit_options.get("average", "macro") != "macro" or self.k != 1):
            raise ValueError(f"{self!r} is defined only for average='macro' and k=1; use multiclass_recall")
        return super().resolve_options() | ({"average": "macro"} if self.multiclass else {})

    def value(self, c: Counts) -> Any:
        positives, negatives = c.tp + c.fn, c.tn + c.fp
        if self.multiclass:
            return self.divide_terms(c.tp, positives)
        return (divide(c.tp, positives) + divide(c.tn, negatives)) / (1 + ((positives > 0) & (negatives > 0)))

    def is_in_mean(self, c: Counts) -> np.ndarray:
        return c.tp + c.fn > 0 if self.multiclass else super().is_in_mean(c)


class multilabel_exact_match(RatioFormula, stored_name="multilabel_exact_match"):
    """The share of samples whose labels are all correct, ignored ones aside. NaN without data.

    >>> multilabel_exact_match(2)(MetricState(tensor([[0.9, 0.1], [0.9, 0.1]]), tensor([[1, 0], [1, 1]]))).item()
    0.5
    """

    name, task, higher_is_better = "exact_match", "multilabel", True
    options, positional = ("threshold",), ("num_labels", "threshold", "ignore_index")

    def declare_statistics(self) -> Sequence[Statistic[Any]]:
        return [ExactMatches(self.binding.task, self.threshold)]

    def compute_ratio(self, view: StatisticView) -> Terms:
        return view[self.statistics[0]][..., 0], view.sample_weight


binary_accuracy, multiclass_accuracy, multilabel_accuracy = define_task_variants(Accuracy, "accuracy")
binary_hamming_loss, multiclass_hamming_loss, multilabel_hamming_loss = define_task_variants(
    HammingLoss, "hamming_loss"
)
binary_precision, multiclass_precision, multilabel_precision = define_task_variants(Precision, "precision")
binary_recall, multiclass_recall, multilabel_recall = define_task_variants(Recall, "recall")
binary_specificity, multiclass_specificity, multilabel_specificity = define_task_variants(Specificity, "specificity")
binary_f1_score, multiclass_f1_score, multilabel_f1_score = define_task_variants(F1, "f1_score")
binary_dice, multiclass_dice, multilabel_dice = define_task_variants(Dice, "dice")
binary_fbeta_score, multiclass_fbeta_score, multilabel_fbeta_score = define_task_variants(FBeta, "fbeta_score")
binary_jaccard_index, multiclass_jaccard_index, multilabel_jaccard_index = define_task_variants(
    Jaccard, "jaccard_index"
)
binary_iou, multiclass_iou, multilabel_iou = define_task_variants(IoU, "iou")
binary_balanced_accuracy, multiclass_balanced_accuracy, multilabel_balanced_accuracy = define_task_variants(
    BalancedAccuracy, "balanced_accuracy"
)
binary_f1, binary_fbeta = binary_f1_score, binary_fbeta_score
