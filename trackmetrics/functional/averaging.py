"""From one value per class, label or output to what a descriptor returns."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trackmetrics.functional.oneshot import StandardFormula
from trackmetrics.functional.view import StatisticView


class ColumnFormula(StandardFormula, stored_name="ColumnFormula"):
    """A formula with a value for each column, which is the last axis.

    `average` is ``"macro"`` for their mean, ``"weighted"`` for a mean weighted by positives, ``"micro"`` for the value
    of all columns pooled, or ``None`` for a tensor of them. `classes` restricts any of these to some columns.
    """

    average: str | None = "macro"
    classes: Sequence[int] | None = None

    def resolve_options(self) -> dict[str, Any]:
        task, _, class_indices = self.binding
        resolved: dict[str, Any] = {"average": "micro"} if task.kind == "binary" else {}
        if self.classes is None:
            return resolved
        named_indices: Mapping[Any, int] = class_indices or {}
        classes = tuple(named_indices.get(name, name) for name in self.classes)
        if task.kind == "binary" or not all(isinstance(one, int) and one < task.column_count for one in classes):
            raise ValueError(
                f"{self!r} names a class that this {task.kind} task does not have; it has {task.column_count} "
                f"column(s), and class_names={list(named_indices)[:12] or None}"
            )
        if len(set(classes)) < len(classes):
            raise ValueError(f"{self!r} lists one class both by name and by index")
        return resolved | {"classes": classes}

    @property
    def result_columns(self) -> Sequence[int] | None:
        return (self.classes or range(self.binding.task.column_count)) if self.average is None else None

    def pool(self, view: StatisticView, values: np.ndarray) -> np.ndarray:
        """Sum `values` over the columns that count."""
        if view.unused_columns is not None:
            values = values * ~view.unused_columns
        return np.add.reduce(values if self.classes is None else values.take(self.classes, -1), -1)

    def propagate_pooled_nan(self, view: StatisticView, values: Any) -> Any:
        """Return pooled `values`, with NaN where a NaN score is in their columns."""
        if not view.nan_count or view.task.target_count == 1:
            return view.propagate_nan(values)
        return np.where(self.pool(view, view.nan_counts) > 0, math.nan, values)

    def combine(self, view: StatisticView, values: np.ndarray, is_included: np.ndarray, weights: np.ndarray) -> Any:
        """Average `values` over the columns that `is_included` marks. A NaN score makes its column NaN and included."""
        if view.nan_count:
            values, is_included = np.where(view.nan_counts, math.nan, values), is_included | (view.nan_counts > 0)
        if view.unused_columns is not None:
            values, is_included = np.where(view.unused_columns, math.nan, values), is_included & ~view.unused_columns
        if self.classes is not None:
            values, is_included, weights = (array.take(self.classes, -1) for array in (values, is_included, weights))
        if self.average is None:
            return values
        if self.average == "weighted":
            weights = np.where(is_included, weights, 0)
            weights = np.where(weights.any(-1, keepdims=True), weights, is_included)
            return np.add.reduce(values * weights, -1, where=is_included) / np.add.reduce(weights, -1)
        if np.count_nonzero(is_included) == values.size:  # A masked sum takes several times as long.
            return np.add.reduce(values, -1) / values.shape[-1]
        return np.add.reduce(values, -1, where=is_included) / np.add.reduce(is_included, -1)
