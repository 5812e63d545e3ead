"""What `epoch_end` logs of one task's groups."""

import math
import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from trackmetrics.functional.formula import Formula
from trackmetrics.functional.grouping import GroupView, requires_group_scores
from trackmetrics.functional.results import Path, get_metric_path
from trackmetrics.records import Record, Table
from trackmetrics.reporting.figures import MAX_ROWS
from trackmetrics.reporting.keys import flatten_value, join_key
from trackmetrics.state.snapshot import TaskSnapshot
from trackmetrics.statistics.groups import CLOSING_GROUPS_KEY, MAX_LEDGER_GROUPS, WEIGHT_KEY
from trackmetrics.statistics.means import MetricValue

MAX_CHARTED_GROUPS = 20
_MAX_COLUMNS_PER_METRIC = 20


class WorstGroup(NamedTuple):
    """The value of one metric in the group where it is worst."""

    path: Path
    higher_is_better: bool
    group_id: int | str
    value: float
    sample_count: float


def get_direction(path: Path, higher_is_better: bool | None) -> bool | None:
    """Return whether higher is better for the value at `path`. Unless declared, lower is better for a loss."""
    return False if higher_is_better is None and path and "loss" in path[-1].lower() else higher_is_better


class GroupReport:
    """A table shows the `MAX_ROWS` largest groups, and the worst group is found among all."""

    def __init__(self, phase: str | None, task: TaskSnapshot, view: GroupView) -> None:
        self._phase, self._task, self._view = phase, task, view
        self._formulas = {name: formula.group_formula for name, formula in task.plan.formulas.items()}
        self._rows = np.arange(len(view.ids))
        if len(view.ids) > MAX_ROWS:
            self._rows = np.sort((-view.counts).argsort(kind="stable")[:MAX_ROWS])

    @cached_property
    def _values(self) -> dict[str, Any]:
        """The values of the table's groups, by metric. A user's metric that fails must not cost the epoch's log."""
        values: dict[str, Any] = {}
        for name, formula in self._formulas.items():
            try:
                values[name] = self._view.evaluate_rows(formula, self._rows)
            except Exception as error:
                message = f"{name} is left out of the logged groups, since it failed for one of them: {error!r}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        return values

    @cached_property
    def _columns(self) -> dict[str, list[float]]:
        """A column for each number of a result, by its key within the task."""
        columns: dict[str, list[float]] = {}
        for name, values in self._values.items():
            key = join_key(*get_metric_path(self._task.path, name)[len(self._task.path) :])
            if getattr(values, "ndim", 0) == 1:
                columns[key] = values.tolist()
            elif np.size(values[0]) <= _MAX_COLUMNS_PER_METRIC:
                rows: list[dict[str, float]] = [{} for _ in values]
                for row, value in zip(rows, values):
                    flatten_value(row, key, "", value, self._get_labels(self._formulas[name]))
                columns |= {part: [row.get(part, math.nan) for row in rows] for part in rows[0]}
        return columns

    @cached_property
    def worst_groups(self) -> list[WorstGroup]:
        """Undefined values are left out, whereas a NaN from broken predictions is the worst."""
        view, worst_groups = self._view, []
        is_broken = view.counts > 0 if WEIGHT_KEY in view.values else view.nan_counts.any(1)
        for name, shown in self._values.items():
            path, formula = get_metric_path(self._task.path, name), self._formulas[name]
            direction = get_direction(path, formula.higher_is_better)
            if direction is None or not isinstance(shown[0], float):
                continue
            values = np.asarray(shown if len(shown) == len(view.ids) else view.evaluate_all(formula))
            if len(candidates := ((values == values) | is_broken).nonzero()[0]):
                index = candidates[(np.argmin if direction else np.argmax)(values[candidates])]
                worst_groups.append(
                    WorstGroup(path, direction, *(x.item(index) for x in (view.ids, values, view.counts)))
                )
        return worst_groups

    def add_scalars(self, output: dict[str, float]) -> None:
        """Add each group's values, if there are few groups."""
        for key, values in self._columns.items() if len(self._view.ids) <= MAX_CHARTED_GROUPS else ():
            for group_id, value in zip(self._view.ids.tolist(), values):
                flatten_value(
                    output, join_key(self._phase, *self._task.path, key, "group", str(group_id)), "epoch", value
                )

    def create_tables(self) -> list[Record]:
        key, view, depth = join_key(self._phase, *self._task.path), self._view, len(self._task.path)
        rows = zip(view.ids[self._rows].tolist(), view.counts[self._rows].tolist(), *self._columns.values())
        columns = "group", "count", *(name + "~" * (name in ("group", "count")) or "value" for name in self._columns)
        tables: list[Record] = [Table(join_key(key, "per_group"), columns, list(rows))]
        if worst := [(join_key(*group.path[depth:]) or "value", *group[2:]) for group in self.worst_groups]:
            tables.append(Table(join_key(key, "worst_groups"), ("metric", "group", "value", "count"), worst))
        return tables

    def get_closing_values(self) -> dict[str, MetricValue]:
        """Return the values that the ledger's statistics cannot give, by metric and then by id."""
        if len(self._view.ids) > MAX_LEDGER_GROUPS or WEIGHT_KEY in self._view.values:
            return {}
        ids = list(map(str, self._view.ids.tolist()))
        values: dict[str, MetricValue] = {
            name: dict(zip(ids, values))
            for name, values in self._values.items()
            if requires_group_scores(self._formulas[name])
        }
        return {CLOSING_GROUPS_KEY: values} if values else {}

    def _get_labels(self, formula: Formula) -> Sequence[str]:
        return [self._task.class_names[column] for column in formula.result_columns or ()]
