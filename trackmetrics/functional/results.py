"""From the values of each task to the mapping that a user reads."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from trackmetrics.backends import to_tensor
from trackmetrics.functional.html_tables import format_html_result
from trackmetrics.functional.view import StatisticView
from trackmetrics.statistics.means import MetricValue, WeightedSum
from trackmetrics.statistics.samples import SAMPLE_COUNTS_KEY

type Path = tuple[str, ...]  # The names of a task, a metric and the parts of its value.

AGGREGATE_KEY = "aggregate"


class Aggregation(NamedTuple):
    """How to average over tasks: ``"macro"``, ``"micro"``, or ``"weighted"`` by `weights`."""

    mode: str
    weights: Mapping[str, float] | None = None


class TaskResults(NamedTuple):
    """The values of one task by metric name, and the statistics that they come from."""

    path: Path
    values: Mapping[str, MetricValue]
    view: StatisticView


class Result(dict[str, Any]):
    """Values by name, also as attributes. Scalars are floats, and per-class values are float64 tensors.

    >>> result = Result(acc=0.75)
    >>> result.acc, f"{result:.1f}"
    (0.75, 'acc: 0.8')
    """

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"there is no {name!r} among {list(self)}") from None

    def __eq__(self, other: object) -> bool:
        return _convert_to_lists(self) == _convert_to_lists(other) if isinstance(other, dict) else NotImplemented

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __format__(self, spec: str) -> str:
        return "\t".join(f"{name}: {format_value(value, spec)}" for name, value in self.items()) if spec else str(self)

    def _repr_html_(self) -> str:
        return format_html_result(self)


class PerClassTensor(torch.Tensor):
    """A per-class result that also takes a class name as an index. What is computed from it is a plain tensor."""

    __torch_function__ = torch.nn.Parameter.__torch_function__
    class_names: Sequence[str] = ()

    @classmethod
    def create(cls, values: np.ndarray, class_names: Sequence[str]) -> Self:
        tensor = to_tensor(values).as_subclass(cls)
        vars(tensor)["class_names"] = class_names
        return tensor

    def __getitem__(self, index: Any) -> torch.Tensor:
        if isinstance(index, str) and index not in self.class_names:
            raise KeyError(f"there is no class {index!r} among {list(self.class_names)[:12]}")
        return self.detach()[self.class_names.index(index) if isinstance(index, str) else index]

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.detach())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Self:
        return self.create(self.numpy(), self.class_names)


def get_metric_path(task_path: Path, name: str) -> Path:
    """Return the path of a metric. One without a name is its task's value, and a lambda takes the task's name."""
    return (*task_path, task_path[-1] if task_path and name == "<lambda>" else name) if name else task_path


def flatten_results(tasks: Sequence[TaskResults], aggregation: Aggregation | None = None) -> dict[Path, Any]:
    """Return every value by its whole path, followed by their means over tasks."""
    flat: dict[Path, Any] = {}
    by_metric: dict[Path, list[_WeightedValue]] = {}
    for task_path, values, view in tasks:
        task_values: dict[Path, Any] = {} if aggregation else flat
        for name, value in values.items():
            _add_value(task_values, get_metric_path(task_path, name), value)
        if aggregation:
            flat |= task_values
            for path, value in task_values.items():
                if len(path) > 1:
                    weight = _get_task_weight(aggregation, path[0], view)
                    by_metric.setdefault(path[1:], []).append(_WeightedValue(value, weight, view.nan_count > 0))
    for metric_path, entries in by_metric.items():
        defined = [value for value, _, _ in entries if not (isinstance(value, float) and math.isnan(value))]
        if len(set(map(np.shape, defined))) <= 1:
            flat[AGGREGATE_KEY, *metric_path] = _average_tasks(entries)
    return flat


def nest_results(flat: Mapping[Path, Any], is_bare: bool = False) -> Any:
    """Return flat values as nested `Result` mappings, or if `is_bare`, as the value of the one metric."""
    root = Result()
    for path, value in flat.items():
        if not path:
            return convert_to_public(value)
        level = root
        for name in path[:-1]:
            level = level.setdefault(name, Result())
        level[path[-1]] = value if type(value) is float else convert_to_public(value)
    return next(iter(root.values())) if is_bare else root


def convert_to_public(value: Any) -> Any:
    """Return a value as floats, tensors and `Result` mappings."""
    if isinstance(value, dict):
        return Result({name: convert_to_public(part) for name, part in value.items()})
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(convert_to_public, value))
    return value if isinstance(value, PerClassTensor) else to_tensor(value) if np.ndim(value) else float(value)


def format_value(value: Any, spec: str) -> str:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list):
        return f"[{', '.join(format_value(part, spec) for part in value)}]"
    return f"{{{value:{spec}}}}" if isinstance(value, Result) else format(value, spec)


class _WeightedValue(NamedTuple):
    value: Any
    weight: float
    has_nan_scores: bool


def _convert_to_lists(values: Mapping[str, Any]) -> dict[str, Any]:
    """Convert tensors to lists, which compare as a whole."""
    return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in values.items()}


def _add_value(flat: dict[Path, Any], path: Path, value: MetricValue) -> None:
    if isinstance(value, dict):
        for name, part in value.items():
            _add_value(flat, (*path, name), part)
    else:
        flat[path] = value


def _get_task_weight(aggregation: Aggregation, task_name: str, view: StatisticView) -> float:
    mode, weights = aggregation
    if mode != "micro":
        return weights.get(task_name, 0.0) if weights else 1.0
    if SAMPLE_COUNTS_KEY in view.values:
        return view.sample_weight.item()
    return sum(float(value.weight) for value in view.values.values() if isinstance(value, WeightedSum))


def _average_tasks(entries: Sequence[_WeightedValue]) -> Any:
    """Leave out NaN, unless NaN scores may be its cause."""
    total: Any = 0.0
    total_weight: Any = 0.0
    for value, weight, has_nan_scores in entries:
        is_included = (value == value) | has_nan_scores
        if weight and np.any(is_included):
            total, total_weight = total + np.where(is_included, value, 0) * weight, total_weight + is_included * weight
    mean = total / np.where(total_weight, total_weight, math.nan)
    return mean if mean.ndim else float(mean)
