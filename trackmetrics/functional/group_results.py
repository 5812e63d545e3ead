"""The results of a container by group."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from trackmetrics.functional.formula import Formula
from trackmetrics.functional.grouping import GroupView
from trackmetrics.functional.html_tables import MAX_ROWS, format_html_result
from trackmetrics.functional.results import (
    Aggregation,
    Path,
    PerClassTensor,
    TaskResults,
    flatten_results,
    get_metric_path,
    nest_results,
)
from trackmetrics.functional.view import StatisticView
from trackmetrics.statistics.groups import find_ids
from trackmetrics.statistics.means import MetricValue

type GroupId = int | str


class TaskGroups(NamedTuple):
    """One task's groups. `metrics` has a formula, or the values by id as text, for each name."""

    path: Path
    view: GroupView
    metrics: Mapping[str, Formula | Mapping[str, MetricValue]]
    class_names: Sequence[str] = ()

    def find_index(self, group_id: object) -> int | None:
        ids = self.view.ids
        if not isinstance(group_id, int | str):
            return None
        if ids.dtype.kind == "U":
            group_id = group_id if isinstance(group_id, str) else str(group_id)
        elif isinstance(group_id, str):
            is_number = group_id.removeprefix("-").isdecimal() and len(group_id) < 21 and str(int(group_id)) == group_id
            return self.find_index(int(group_id)) if is_number else None
        index = int(ids.searchsorted(group_id))
        return index if index < len(ids) and ids.item(index) == group_id else None

    def evaluate(self, index: int | None) -> TaskResults:
        """Return the results of one group, which are those of no data if `index` is ``None``."""
        view = StatisticView(self.view.task, {}, False) if index is None else self.view.create_row_view(index)
        values: dict[str, Any] = {}
        for name, metric in self.metrics.items():
            if not isinstance(metric, Formula):
                values[name] = math.nan if index is None else metric.get(str(self.view.ids[index]), math.nan)
            else:
                values[name] = metric.evaluate(view) if index is None else self.view.evaluate_one(metric, index)
        return TaskResults(self.path, values, view)


class GroupResults(Mapping[GroupId, Any]):
    """A result like `avg` for each group, by id in sorted order. Each metric is evaluated on first use.

    It has the tasks that were given `groups`, and later updates do not change it.
    """

    def __init__(self, tasks: Sequence[TaskGroups], aggregation: Aggregation | None, is_bare: bool) -> None:
        self._tasks, self._aggregation, self._is_bare = tasks, aggregation, is_bare

    @cached_property
    def _ids(self) -> np.ndarray:
        ids = [task.view.ids for task in self._tasks]
        return np.unique(np.concatenate(ids)) if len(ids) > 1 else ids[0] if ids else np.empty(0)

    @cached_property
    def counts(self) -> dict[GroupId, float]:
        """The samples of each group, or a meter's weight. With several tasks, it is the most of any."""
        counts = np.zeros(len(self), np.result_type(np.int64, *(task.view.counts for task in self._tasks)))
        for task in self._tasks:
            rows = find_ids(self._ids, task.view.ids)
            counts[rows] = np.maximum(counts[rows], task.view.counts)
        return dict(zip(self, counts.tolist()))

    def __getitem__(self, group_id: Any) -> Any:
        indices = self._find_indices(group_id)
        if all(index is None for index in indices):
            raise KeyError(f"there is no group {group_id!r} among {self._ids[:12].tolist()}")
        results = flatten_results(
            [task.evaluate(index) for task, index in zip(self._tasks, indices)], self._aggregation
        )
        for task in self._tasks:
            for name, metric in task.metrics.items() if task.class_names else ():
                if isinstance(metric, Formula) and (columns := metric.result_columns):
                    path = get_metric_path(task.path, name)
                    results[path] = PerClassTensor.create(results[path], [task.class_names[i] for i in columns])
        return nest_results(results, self._is_bare)

    def __contains__(self, group_id: object) -> bool:
        return any(index is not None for index in self._find_indices(group_id))

    def __iter__(self) -> Iterator[GroupId]:
        return iter(self._ids.tolist())

    def __len__(self) -> int:
        return len(self._ids)

    def _repr_html_(self) -> str:
        return format_html_result({group_id: self[group_id] for group_id in itertools.islice(self, MAX_ROWS + 1)})

    def __repr__(self) -> str:
        shown = [f"{group_id!r}: {self[group_id]!r}" for group_id in self._ids[:20].tolist()]
        return "{" + ", ".join(shown + ([f"... {len(self) - 20:,} more"] if len(self) > 20 else [])) + "}"

    def _find_indices(self, group_id: Any) -> list[int | None]:
        group_id = group_id.item() if getattr(group_id, "ndim", None) == 0 else group_id
        group_id = int(group_id) if isinstance(group_id, float) and group_id.is_integer() else group_id
        return [task.find_index(group_id) for task in self._tasks]
