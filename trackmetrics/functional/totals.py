"""Formulas of the meters that report a total or a rate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trackmetrics.backends import get_backend
from trackmetrics.functional.custom import MeanFormula
from trackmetrics.functional.view import StatisticView
from trackmetrics.statistics.base import Statistic
from trackmetrics.statistics.means import Mean, MetricValue, WeightedSum


class SumFormula(MeanFormula, stored_name="Sum"):
    """The total of the values that are stored under `key`."""

    def evaluate(self, view: StatisticView) -> MetricValue:
        weighted_sum = view.get(self.statistics[0])
        return 0.0 if weighted_sum is None else weighted_sum.total

    def compute_terms(self, view: StatisticView) -> None:
        return None


@dataclass(frozen=True)
class _TimedItems(Mean):
    """The seconds of each rank as `total`, and the items of all as `weight`. A resume may change the rank count."""

    def merge(self, left: WeightedSum, right: WeightedSum) -> WeightedSum:
        vectors: list[Any] = [left.total, right.total]
        shorter, longer = sorted(vectors, key=len)
        seconds = get_backend(longer).copy(longer)
        seconds[: len(shorter)] += shorter
        return WeightedSum(seconds, left.weight + right.weight)


class ThroughputFormula(SumFormula, stored_name="Throughput"):
    """The items of all ranks over the longest time of any."""

    def declare_statistics(self) -> Sequence[Statistic[Any]]:
        return [_TimedItems(self.binding.task, self.key)]

    def evaluate(self, view: StatisticView) -> MetricValue:
        timed_items = view.get(self.statistics[0])
        seconds = 0.0 if timed_items is None else float(np.max(timed_items.total))
        return timed_items.weight / seconds if timed_items and seconds else math.nan
