"""Chance-corrected agreement between decisions and truth."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from trackmetrics.functional.decisions import CountMetric, Counts
from trackmetrics.functional.view import StatisticView
from trackmetrics.statistics.base import Statistic
from trackmetrics.statistics.labels import ClassDistances


class _AgreementMetric(CountMetric, stored_name="AgreementMetric"):
    """A function of one-vs-rest products of counts, which are summed over the classes unless `average` is given."""

    average, inherited = "micro", ("threshold",)
    options: ClassVar[tuple[str, ...]] = ("threshold", "average", "classes")

    def compute_products(self, c: Counts) -> Sequence[Any]:
        raise NotImplementedError

    def normalize(self, products: np.ndarray) -> Any:
        raise NotImplementedError

    @property
    def _spans_all_classes(self) -> bool:
        return self.multiclass and "average" not in self.explicit_options

    def resolve_options(self) -> dict[str, Any]:
        if self._spans_all_classes and self.classes is not None:
            raise ValueError(f"{self!r} has no average for classes= to restrict; give it one")
        return super().resolve_options()

    def describe(self) -> dict[str, Any]:
        description = super().describe()
        if self._spans_all_classes:
            for name in _AgreementMetric.options:
                del description["options"][name]
        return description

    def compute(self, view: StatisticView) -> Any:
        if not self._spans_all_classes:
            return super().compute(view)
        return view.propagate_nan(self.normalize(self._stack_products(self.get_counts(view)).sum(-1)))

    def value(self, c: Counts) -> Any:
        return self.normalize(self._stack_products(c))

    def _stack_products(self, counts: Counts | np.ndarray) -> np.ndarray:
        # Products of counts overflow 64-bit integers.
        return np.array(self.compute_products(Counts._make(np.array(counts, np.float64))))


class mcc(_AgreementMetric, stored_name="mcc"):
    """Matthews' correlation between decisions and truth, or 0 if either is constant.

    It is taken over all classes at once, or over all cells of a multilabel task, and takes no `average` from its
    container. Given one, it averages one-vs-rest values.

    >>> mcc()(MetricState(tensor([0.9, 0.8, 0.3, 0.1]), tensor([1, 1, 0, 0]))).item()
    1.0
    """

    name = "mcc"

    def compute_products(self, c: Counts) -> Sequence[Any]:
        return c.tp * c.tn - c.fp * c.fn, (c.tp + c.fp) * (c.tn + c.fn), (c.tp + c.fn) * (c.tn + c.fp)

    def normalize(self, products: np.ndarray) -> Any:
        covariance, predicted_variance, true_variance = products
        return self.divide_terms(covariance, np.sqrt(predicted_variance * true_variance))


class CohenKappa(_AgreementMetric, stored_name="CohenKappa"):
    """One minus the observed over the expected disagreement. NaN if decisions and truth are the same constant.

    `weights` is ``"linear"`` or ``"quadratic"`` to weight each error of a multiclass task by the distance between the
    class indices, or by its square. `average` is as for `mcc`.

    >>> CohenKappa("linear", num_classes=3)(MetricState(tensor([0, 1, 1, 2]), tensor([0, 0, 2, 2]))).item()
    0.5
    """

    name, zero_division = "kappa", math.nan
    options, positional = (*_AgreementMetric.options, "weights"), ("weights",)
    weights: str | None = None

    @property
    def _uses_distances(self) -> bool:
        return self.weights is not None and self.multiclass

    def resolve_options(self) -> dict[str, Any]:
        if self.weights not in (None, "linear", "quadratic"):
            raise ValueError(f"weights must be 'linear', 'quadratic' or None, got {self.weights!r}")
        if self._uses_distances and not self._spans_all_classes:
            raise ValueError(f"{self!r} has weights, which need all classes at once; leave out average=")
        return super().resolve_options()

    def declare_statistics(self) -> Sequence[Statistic[Any]]:
        return [*super().declare_statistics(), *([ClassDistances(self.binding.task)] if self._uses_distances else [])]

    def compute_products(self, c: Counts) -> Sequence[Any]:
        return (c.fp + c.fn) * sum(c), (c.tp + c.fp) * (c.fp + c.tn) + (c.tp + c.fn) * (c.fn + c.tn)

    def normalize(self, products: Sequence[Any] | np.ndarray) -> Any:
        observed, expected = products
        return self.divide_terms(expected - observed, expected)

    def compute(self, view: StatisticView) -> Any:
        if not self._uses_distances:
            return super().compute(view)
        tp, fp, fn, _ = self.get_counts(view) * 1.0
        predicted, true, is_quadratic = tp + fp, tp + fn, self.weights == "quadratic"
        costs = np.arange(view.task.column_count) ** (2.0 if is_quadratic else 1.0)
        observed = (view[self.statistics[1]] @ costs) * true.sum(-1)
        expected = _sum_distances(predicted, true, is_quadratic) + _sum_distances(true, predicted, is_quadratic)
        return view.propagate_nan(self.normalize((observed, expected)))


def _sum_distances(lower: np.ndarray, upper: np.ndarray, is_quadratic: bool) -> np.ndarray:
    """Sum ``lower[i] * upper[j] * (j - i)``, or with the squared distance, over ``i < j``, in linear time."""
    sums = lower.cumsum(-1).cumsum(-1)[..., :-1]  # At index j - 1, the sum of lower[i] * (j - i).
    return np.vecdot(upper[..., 1:], 2 * sums.cumsum(-1) - sums if is_quadratic else sums)
