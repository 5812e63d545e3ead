"""The base of the metrics that are formulas over true and false positives and negatives."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from trackmetrics.functional.averaging import ColumnFormula
from trackmetrics.functional.formula import Terms
from trackmetrics.functional.view import StatisticView
from trackmetrics.statistics.base import ArrayStatistic, Statistic
from trackmetrics.statistics.counts import ClassCounts, LabelCounts

_WEIGHT_ROUNDING = 1e-11  # A difference of weight sums that is this much smaller than they are is zero.


class Counts(NamedTuple):
    """One-vs-rest counts: arrays with the columns on the last axis, or numbers once pooled."""

    tp: Any
    fp: Any
    fn: Any
    tn: Any


def compute_counts(view: StatisticView, statistic: ArrayStatistic) -> np.ndarray:
    """Return the `Counts` of each column, stacked on the first axis, from `ClassCounts` or `LabelCounts`."""

    def compute() -> np.ndarray:
        value, totals = view[statistic], view.target_weights
        tp, predicted, positives = value[..., 0, :], value[..., 1, :], value[..., 2, :]
        fp = predicted - tp
        counts = np.array([tp, fp, positives - tp, totals - positives - fp])
        if counts.dtype.kind == "f":
            counts[1:] *= counts[1:] > _WEIGHT_ROUNDING * np.array(np.broadcast_arrays(predicted, positives, totals))
        return counts

    return view.memoize(statistic.key, compute)


def divide(numerator: Any, denominator: Any) -> Any:
    """Divide, with 0 for 0/0."""
    return numerator / (denominator + (denominator == 0))


class CountMetric(ColumnFormula, stored_name="CountMetric"):
    """A formula over `Counts`. A subclass defines `ratio`, or `value` if the metric is not a ratio of sums.

    `zero_division` is the value of 0/0: 0, 1, or NaN, which leaves the column out of a mean.
    """

    options: ClassVar[tuple[str, ...]] = ("threshold", "average", "k", "classes")
    higher_is_better = True
    requires_scores = False
    k = 1
    zero_division = 0.0

    @classmethod
    def list_accepted_options(cls) -> tuple[str, ...]:
        return *super().list_accepted_options(), "zero_division"

    def describe(self) -> dict[str, Any]:
        description = super().describe()
        # The default is left out, so that checkpoints without the option match. It is text, since NaN equals nothing.
        if (text := str(self.zero_division)) != str(type(self).zero_division):
            description["options"]["zero_division"] = text
        return description

    @property
    def multiclass(self) -> bool:
        return self.binding.task.kind == "multiclass"

    def ratio(self, c: Counts) -> Terms | None:
        """Return the numerator and the denominator."""
        return None

    def value(self, c: Counts) -> Any:
        return self.divide_terms(*self.ratio(c))  # type: ignore[misc]

    def divide_terms(self, numerator: Any, denominator: Any) -> Any:
        """Divide, with `zero_division` for 0/0."""
        quotient = divide(numerator, denominator)
        return np.where(denominator == 0, self.zero_division, quotient) if self.zero_division else quotient

    def is_in_mean(self, c: Counts) -> np.ndarray:
        """Mark the columns that a macro mean includes: a class once it is present or predicted, and a label always."""
        return c.tp + c.fp + c.fn > 0 if self.multiclass else c.tp >= 0

    def resolve_options(self) -> dict[str, Any]:
        if self.k > (self.binding.task.column_count if self.multiclass else 1):
            raise ValueError(f"{self!r} needs a multiclass task with at least k classes")
        if self.multiclass and self.explicit_options.get("threshold", 0.5) != 0.5:
            raise ValueError(f"{self!r} has a threshold, but a multiclass task predicts its top class")
        return super().resolve_options() | {"requires_scores": self.k > 1}

    def declare_statistics(self) -> Sequence[Statistic[Any]]:
        task = self.binding.task
        return [ClassCounts(task, self.k) if self.multiclass else LabelCounts(task, self.threshold)]

    def get_counts(self, view: StatisticView) -> np.ndarray:
        return compute_counts(view, self.statistics[0])  # type: ignore[arg-type]

    def compute(self, view: StatisticView) -> Any:
        if self.average != "micro":
            c = Counts._make(self.get_counts(view).astype(np.float64))  # Operations on one dtype are faster.
            values, is_included = self.value(c), self.is_in_mean(c)
            if math.isnan(self.zero_division):
                is_included = is_included & (values == values)
            return self.combine(view, values, is_included, c.tp + c.fn)
        c = self._pool_counts(view)
        try:
            value = self.value(c)
        except ZeroDivisionError:
            value = math.nan
        has_targets = c.tp + c.fp + c.fn + c.tn > 0
        return self.propagate_pooled_nan(view, value if has_targets is True else np.where(has_targets, value, math.nan))

    def compute_terms(self, view: StatisticView) -> Terms | None:
        if self.average == "micro":
            terms = self.ratio(self._pool_counts(view))
            return (float(self.propagate_pooled_nan(view, terms[0])), terms[1]) if terms and view.nan_count else terms
        if (columns := self.result_columns) is None or not (terms := self.ratio(Counts._make(self.get_counts(view)))):
            return None
        numerator, denominator = (
            term if view.unused_columns is None else term * ~view.unused_columns for term in terms
        )
        numerator = np.where(view.nan_counts, math.nan, numerator) if view.nan_count else numerator
        return numerator.take(columns), denominator.take(columns)

    def _pool_counts(self, view: StatisticView) -> Counts:
        """Return Python integers, whose products cannot overflow, or float64 arrays along the leading axes."""

        def compute() -> Counts:
            pooled = self.pool(view, self.get_counts(view))
            return Counts._make(pooled.tolist() if pooled.ndim == 1 else pooled.astype(np.float64))

        return view.memoize((self.statistics[0].key, self.classes), compute)
