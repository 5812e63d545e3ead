"""Statistics of the labels that decision counts do not hold."""

from dataclasses import dataclass

import numpy as np

from trackmetrics.backends import Array
from trackmetrics.inputs.batch import Batch
from trackmetrics.statistics.base import ArrayStatistic, is_equal


@dataclass(frozen=True)
class _ColumnTotals(ArrayStatistic):
    @property
    def shape(self) -> tuple[int, ...]:
        return (self.task.column_count,)


@dataclass(frozen=True)
class PositiveTotals(_ColumnTotals):
    """The weight of each column's positives. A target distribution is shared among its classes."""

    key = "positives"
    is_count = False

    def reduce(self, batch: Batch, is_logits: bool) -> Array:
        if batch.distribution is not None:
            return batch.sum(batch.backend.cast(batch.distribution, batch.backend.float64))
        size = self.task.column_count
        totals = batch.histogram(batch.true_classes, size) if batch.is_multiclass else batch.count(batch.is_positive)
        return batch.backend.cast(totals, batch.backend.float64)


@dataclass(frozen=True)
class ClassDistances(_ColumnTotals):
    """The multiclass samples by the absolute difference between their predicted and their true class index."""

    key = "distances"

    def reduce(self, batch: Batch, is_logits: bool) -> Array:
        return batch.histogram(abs(batch.summary.top_classes - batch.true_classes), self.task.column_count)

    def is_plausible(self, value: np.ndarray, target_weights: np.ndarray) -> bool:
        return value.min() >= 0 and is_equal(value.sum(), target_weights)
