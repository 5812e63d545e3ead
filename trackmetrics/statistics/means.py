"""Weighted sums of values that were computed elsewhere."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

from trackmetrics.backends import Array, copy_to_host, get_backend, get_device, is_array
from trackmetrics.inputs.conversion import convert_to_dense
from trackmetrics.inputs.task import CLASSIFICATION_KINDS
from trackmetrics.statistics.base import Statistic

type Number = float | Array
type MetricValue = Number | dict[str, MetricValue]
type ValueShape = tuple[int, ...] | dict[str, ValueShape]


class WeightedSum(NamedTuple):
    """A weighted `total` and its `weight`. While there is one value, it is kept, since division would round it."""

    total: MetricValue
    weight: Number
    only_value: MetricValue | None = None

    @classmethod
    def from_mean(cls, value: MetricValue, weight: Number) -> Self:
        """A value of weight 0 adds nothing, even if it is NaN."""
        return cls(map_value(lambda part: select_where(weight > 0, part * weight, 0.0), value), weight, value)

    def compute_mean(self) -> MetricValue:
        if not self.weight:
            return map_value(lambda part: part * math.nan, self.total)
        return map_value(lambda part: part / self.weight, self.total) if self.only_value is None else self.only_value


@dataclass(frozen=True)
class Mean(Statistic[WeightedSum]):
    """The weighted mean of numbers, of arrays of one shape, or of dicts of those."""

    label: str = ""

    @cached_property
    def key(self) -> str:
        return f"mean({self.label})"

    @property
    def depends_on_score_type(self) -> bool:
        return self.task.kind in CLASSIFICATION_KINDS

    def merge(self, left: WeightedSum, right: WeightedSum) -> WeightedSum:
        require_same_shape(left.total, right.total)
        return WeightedSum(_add_values(left.total, right.total), left.weight + right.weight)

    def finalize(self, value: WeightedSum) -> WeightedSum:
        return WeightedSum._make(map_value(_unwrap_scalar, item) for item in copy_to_host(value))

    def rebuild(self, value: Any) -> WeightedSum:
        return WeightedSum(*value)


def convert_to_value(value: object, name: str) -> MetricValue:
    """Convert the argument `name` to a float, an independent float64 array, or a dict of those."""
    if isinstance(value, Mapping):
        return {str(key): convert_to_value(part, name) for key, part in value.items()}
    if isinstance(value, float):
        return float(value)
    array = convert_to_dense(value, name)
    backend = get_backend(array)
    if backend.is_host and not array.ndim:
        return float(array)
    return backend.copy(array) if array.dtype == backend.float64 else backend.cast(array, backend.float64)


def map_value(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to a value, or to every part of a dict."""
    if isinstance(value, dict):
        return {name: map_value(function, part) for name, part in value.items()}
    return function(value)


def select_where(condition: Any, chosen: Any, otherwise: float) -> Any:
    """Apply `where` to Python numbers, or to arrays on either backend."""
    array = next((part for part in (condition, chosen) if is_array(part)), None)
    if array is None:
        return chosen if condition else otherwise
    if get_device(array) and not is_array(condition):
        return chosen if condition else get_backend(array).full(array.shape, otherwise, array.dtype, array)
    return get_backend(array).where(condition, chosen, otherwise)


def get_value_shape(value: MetricValue) -> ValueShape:
    return map_value(lambda part: tuple(getattr(part, "shape", ())), value)


def require_same_shape(left: MetricValue, right: MetricValue) -> None:
    if type(left) is type(right) is float:
        return
    if (left_shape := get_value_shape(left)) != (right_shape := get_value_shape(right)):
        raise ValueError(f"cannot average values of shapes {left_shape} and {right_shape}; keep to one shape")


def _add_values(left: Any, right: Any) -> MetricValue:
    if isinstance(left, dict):
        return {name: _add_values(part, right[name]) for name, part in left.items()}
    return left + right


def _unwrap_scalar(part: Any) -> Any:
    return part.item() if getattr(part, "ndim", 1) == 0 else part
