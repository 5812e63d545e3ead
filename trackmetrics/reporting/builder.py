"""Turns a snapshot into the values of records. Nothing here depends on a destination."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from trackmetrics.functional.formula import Formula, Terms
from trackmetrics.functional.grouping import get_group_view, has_too_many_groups
from trackmetrics.functional.results import AGGREGATE_KEY, Path, TaskResults, flatten_results, get_metric_path
from trackmetrics.functional.stacking import Evaluation, precompute_results
from trackmetrics.records import Number, Record, Table
from trackmetrics.reporting.figures import MAX_ROWS, create_epoch_figures
from trackmetrics.reporting.groups import GroupReport, get_direction
from trackmetrics.reporting.intervals import compute_interval_ends
from trackmetrics.reporting.keys import flatten_value, format_key, join_key
from trackmetrics.state.accumulator import ViewName
from trackmetrics.state.snapshot import Snapshot, TaskSnapshot, evaluate_tasks
from trackmetrics.statistics.base import StatisticValues
from trackmetrics.statistics.means import MetricValue

MAX_CHARTED_CLASSES = 20  # A result with more values than this is in the ledger and in a table, but has no scalars.


class EpochValue(NamedTuple):
    value: float
    higher_is_better: bool | None


class ReportBuilder:
    """Builds each part once, however many sinks a call has."""

    def __init__(self, snapshot: Snapshot, phase: str | None, views: Sequence[ViewName]) -> None:
        self.snapshot, self.phase, self._views = snapshot, phase, views
        self.tasks = [task for task in snapshot.tasks if task.plan.formulas]
        self._scalars: dict[str, float] | None = None

    def get_scalars(self) -> dict[str, float]:
        """Return the values of the requested views. The caller must not modify them."""
        if self._scalars is None:
            scalars: dict[str, float] = {}
            previous = None
            for view, results in zip(self._views, evaluate_tasks(self.tasks, self._views)):
                if results is not previous:
                    previous, flat = results, self._flatten(results)
                self._add_results(scalars, flat, view)
            self._scalars = scalars
        return self._scalars

    def create_window_scalars(self, deltas: Sequence[StatisticValues]) -> dict[str, float]:
        """Evaluate the metrics that the ledger statistics in `deltas`, one for each task, are enough for."""
        views = [task.plan.create_view(delta, task.avg.is_logits) for task, delta in zip(self.tasks, deltas)]
        precompute_results([Evaluation(task.plan, view, False) for task, view in zip(self.tasks, views)])
        results = []
        with np.errstate(all="ignore"):
            for task, view in zip(self.tasks, views):
                known: dict[str, MetricValue] = view.memoize("results", dict)
                values = {
                    name: known[name] if name in known else formula.evaluate(view)
                    for name, formula in task.plan.formulas.items()
                    if not formula.requires_full_pass
                    and all(one.is_optional or view.get(one) is not None for one in formula.statistics)
                }
                results.append(TaskResults(task.path, values, view))
        scalars: dict[str, float] = {}
        self._add_results(scalars, self._flatten(results), "window")
        return scalars

    def _flatten(self, results: Sequence[TaskResults]) -> dict[Path, Any]:
        """Return the values by path, without the aggregates that would miss a task whose metric was not evaluated."""
        flat = flatten_results(results, self.snapshot.aggregation)
        if not self.snapshot.aggregation:
            return flat
        incomplete = {
            (AGGREGATE_KEY, *get_metric_path(task.path, name)[1:])
            for task, result in zip(self.tasks, results)
            if result.view.values
            for name in task.plan.formulas.keys() - result.values.keys()
        }
        return {path: value for path, value in flat.items() if incomplete.isdisjoint(_iterate_prefixes(path))}

    def _add_results(
        self, output: dict[str, Any], results: Mapping[Path, Any], suffix: str, prefix: str | None = None
    ) -> None:
        phase = self.phase
        for path, value in results.items():
            if type(value) is float and (key := format_key(prefix, phase, path, suffix)) not in output:
                output[key] = value
            elif _count_values(value) <= MAX_CHARTED_CLASSES:
                flatten_value(output, format_key(prefix, phase, path, ""), suffix, value, self._get_labels(path))

    def add_terms(
        self, output: dict[str, Number], phase: str | None, task: TaskSnapshot, terms: Mapping[str, Terms]
    ) -> None:
        for name, (numerator, denominator) in terms.items():
            path = get_metric_path(task.path, name)
            numerator_key = format_key("terms", phase, path, "num")
            if type(numerator) in (int, float) and type(denominator) in (int, float) and numerator_key not in output:
                output[numerator_key], output[format_key("terms", phase, path, "den")] = numerator, denominator
            elif _count_values(numerator) <= MAX_CHARTED_CLASSES:
                key, labels = format_key("terms", phase, path, ""), _get_formula_labels(task, task.plan.formulas[name])
                flatten_value(output, key, "num", numerator, labels)
                flatten_value(output, key, "den", denominator, labels)

    @cached_property
    def _formulas_by_path(self) -> dict[Path, list[tuple[TaskSnapshot, Formula]]]:
        formulas: dict[Path, list[tuple[TaskSnapshot, Formula]]] = {}
        for task in self.tasks:
            for name, formula in task.plan.formulas.items():
                formulas.setdefault(path := get_metric_path(task.path, name), []).append((task, formula))
                if self.snapshot.aggregation and len(path) > 1:
                    formulas.setdefault((AGGREGATE_KEY, *path[1:]), []).append((task, formula))
        return formulas

    def _find_formulas(self, path: Path) -> list[tuple[TaskSnapshot, Formula]]:
        """Return the formulas behind the value at `path`: one, or one for each task of an aggregate."""
        return next(filter(None, map(self._formulas_by_path.get, _iterate_prefixes(path))), [])

    def _get_labels(self, path: Path) -> Sequence[str]:
        labels = {tuple(_get_formula_labels(task, formula)) for task, formula in self._find_formulas(path)}
        return labels.pop() if len(labels) == 1 else ()

    @cached_property
    def _epoch_results(self) -> dict[Path, Any]:
        return self._flatten(evaluate_tasks(self.tasks, ["avg"])[0])

    @cached_property
    def epoch_values(self) -> dict[str, EpochValue]:
        """The values of the whole epoch, by their key without a suffix."""
        values: dict[str, float] = {}
        directions: list[bool | None] = []
        for path, value in self._epoch_results.items():
            declared = {formula.higher_is_better for _, formula in self._find_formulas(path)}
            direction = get_direction(path, declared.pop() if len(declared) == 1 else None)
            self._add_results(values, {path: value}, "")
            directions += [direction] * (len(values) - len(directions))
        for worst in (group for report in self._group_reports.values() for group in report.worst_groups):
            flatten_value(values, join_key(self.phase, *worst.path, "worst_group"), "", worst.value)
            directions.append(worst.higher_is_better)
        return {key: EpochValue(value, direction) for (key, value), direction in zip(values.items(), directions)}

    @cached_property
    def interval_ends(self) -> dict[str, float]:
        """The ends of the epoch's confidence intervals, by key."""
        values: dict[str, float] = {}
        for suffix, ends in compute_interval_ends(self.tasks).items():
            self._add_results(values, ends, suffix)
        return values

    @cached_property
    def epoch_scalars(self) -> dict[str, float]:
        """The points that the end of an epoch adds to the charts."""
        scalars = {join_key(key, "epoch"): value for key, (value, _) in self.epoch_values.items()}
        for report in self._group_reports.values():
            report.add_scalars(scalars)
        return scalars

    def get_closing_values(self, task: TaskSnapshot) -> dict[str, MetricValue]:
        """Return the values for the ledger entry that ends the epoch of `task`."""
        report = self._group_reports.get(task.path)
        return {**task.evaluate("avg").values, **(report.get_closing_values() if report else {})}

    @cached_property
    def _group_reports(self) -> dict[Path, GroupReport]:
        if any(has_too_many_groups(task.avg.values) for task in self.tasks):
            warnings.warn("groups has had more ids than the limit, so no group is logged", RuntimeWarning, stacklevel=2)
        views = ((task, get_group_view(task.avg)) for task in self.tasks)
        return {task.path: GroupReport(self.phase, task, view) for task, view in views if view}

    @cached_property
    def figures(self) -> list[Record]:
        records: list[Record] = []
        for task in self.tasks:
            records += create_epoch_figures(join_key(self.phase, *task.path), task.plan, task.avg, task.class_names)
        for report in self._group_reports.values():
            records += report.create_tables()
        for path, value in self._epoch_results.items():
            if _count_values(value) > MAX_CHARTED_CLASSES:
                cells: dict[str, float] = {}
                flatten_value(cells, "", "", value[:MAX_ROWS], self._get_labels(path)[:MAX_ROWS])
                rows = list(cells.items())[:MAX_ROWS]
                records.append(Table(join_key(self.phase, *path, "per_class"), ("class", "value"), rows))
        return records


def _get_formula_labels(task: TaskSnapshot, formula: Formula) -> Sequence[str]:
    columns = formula.result_columns
    return task.class_names if columns is None else [task.class_names[column] for column in columns]


def _iterate_prefixes(path: Path) -> Iterator[Path]:
    return (path[:length] for length in range(len(path), -1, -1))


def _count_values(value: object) -> int:
    return math.prod(getattr(value, "shape", ()))
