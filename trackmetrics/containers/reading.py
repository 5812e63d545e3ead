"""Reads and resets the tasks of a container."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from trackmetrics.containers.node import Node, report_invalid_batches
from trackmetrics.functional.diagnostics import raise_for_invalid_batches, raise_if_unnormalized
from trackmetrics.functional.group_results import GroupResults, TaskGroups
from trackmetrics.functional.grouping import get_group_view, has_too_many_groups
from trackmetrics.functional.ordering import RankMetric
from trackmetrics.functional.results import (
    Path,
    PerClassTensor,
    TaskResults,
    flatten_results,
    format_value,
    get_metric_path,
)
from trackmetrics.functional.stacking import Evaluation, precompute_results
from trackmetrics.functional.view import StatisticView
from trackmetrics.state.accumulator import AccumulatorState, ViewName
from trackmetrics.state.snapshot import is_full_pass_due
from trackmetrics.statistics.means import MetricValue


def read_results(root: Node, view_name: ViewName) -> dict[Path, Any]:
    """Return the values of one view by path. It is collective, except for ``"val"``."""
    with root.lock():
        nodes = root.drain(True) if view_name == "val" else root.drain_and_synchronize(view_name, view_name == "bat")
        report_invalid_batches(nodes)
        tasks = _evaluate_tasks(nodes, view_name)
        for task in tasks:
            raise_if_unnormalized(task.view)
    results = flatten_results(tasks, root.aggregation)
    for path, node in nodes.items():
        for name, formula in node.plan.formulas.items() if node.plan.binding.class_indices else ():
            if columns := formula.result_columns:
                key = get_metric_path(path, name)
                results[key] = PerClassTensor.create(results[key], [node.class_names[column] for column in columns])
    return results


def _evaluate_tasks(nodes: Mapping[Path, Node], view_name: ViewName) -> list[TaskResults]:
    evaluations = [Evaluation(node.plan, get_view(node, view_name)) for node in nodes.values()]
    precompute_results(evaluations)
    return [TaskResults(path, plan.evaluate(view), view) for path, (plan, view, _) in zip(nodes, evaluations)]


def read_bounds(root: Node) -> dict[Path, Any]:
    """Collective: return the bounds of the order-based metrics by path."""
    with root.lock():
        report_invalid_batches(nodes := root.drain_and_synchronize("bounds", False))
        return {
            get_metric_path(path, name): formula.compute_bounds(get_view(node, "avg"))
            for path, node in nodes.items()
            for name, formula in node.plan.formulas.items()
            if isinstance(formula, RankMetric)
        }


def read_group_results(root: Node) -> GroupResults:
    """Collective: return the results of each group."""
    tasks = []
    with root.lock():
        report_invalid_batches(nodes := root.drain_and_synchronize("by_group", False))
        for path, node in nodes.items():
            raise_if_unnormalized(view := get_view(node, "avg"))
            if has_too_many_groups(view.values):
                raise ValueError(
                    f"groups has had more than {node.plan.schema.max_group_count:,} distinct ids in this epoch, which "
                    "is the limit for these metrics; use coarser groups"
                )
            if groups := get_group_view(view):
                metrics = {name: formula.group_formula for name, formula in node.plan.formulas.items()}
                tasks.append(
                    TaskGroups(path, groups, metrics, node.class_names if node.plan.binding.class_indices else ())
                )
    return GroupResults(tasks, root.aggregation, root.is_bare)


def read_known_view(node: Node) -> StatisticView:
    """View one task's data: of all ranks between a sync and the next update, and otherwise of this rank."""
    with node.lock():
        report_invalid_batches(node.drain(False))
        return node.state.accumulator.get_known_view(node.ranks.get_rank())


def read_last_batch_view(node: Node) -> StatisticView:
    with node.lock():
        node.drain(True)
        return get_view(node, "val")


def reset_tasks(root: Node, keeps_unlogged_data: bool = True) -> None:
    with root.lock():
        nodes = root.drain(False).values()
        invalid_batch_count = sum(node.state.accumulator.state.invalid_batch_count for node in nodes)
        for node, state in compute_reset_states(nodes, keeps_unlogged_data).items():
            node.state.restart(state)
            for metric in node.plan.wrapped_metrics.values():
                metric.metric.reset()
    raise_for_invalid_batches(invalid_batch_count)


def compute_reset_states(nodes: Iterable[Node], keeps_unlogged_data: bool) -> dict[Node, AccumulatorState]:
    """Return the state that each drained node has after a reset."""
    states = {node: node.state.accumulator.state for node in nodes}
    has_data = any(state.synced or state.local for state in states.values())
    was_logged = keeps_unlogged_data and any(state.unlogged is not None for state in states.values())
    return {node: state.start_next_epoch(node.plan.schema, has_data, was_logged) for node, state in states.items()}


def get_view(node: Node, view_name: ViewName) -> StatisticView:
    if view_name == "avg":
        return node.state.accumulator.get_synced_view("job" if node.ranks.get_world_size() > 1 else "rank")
    return node.state.accumulator.get_last_batch_view(is_synced=view_name == "bat")


class _FullPass(NamedTuple):
    reset_index: int
    score_count: int
    values: Mapping[str, MetricValue]


class ProgressFormatter:
    """Formats a container. Metrics that need a full pass are refreshed at the cadence of logging."""

    def __init__(self) -> None:
        self._full_passes: dict[Path, _FullPass] = {}

    def clear(self) -> None:
        self._full_passes = {}

    def read_values(self, root: Node) -> tuple[dict[Path, Any], dict[Path, Any]]:
        """Return `val` and `avg` by path, from what this rank knows."""
        with root.lock():
            nodes = root.drain(True)
            last_values = flatten_results(_evaluate_tasks(nodes, "val"), root.aggregation)
            averages = flatten_results([self._evaluate(path, node) for path, node in nodes.items()], root.aggregation)
        return last_values, averages

    def format(self, root: Node, spec: str) -> str:
        last_values, averages = self.read_values(root)
        lines: dict[Path, list[str]] = {}
        for path, average in averages.items():
            task, name = (path[:1], path[1:]) if root.children and len(path) > 1 else ((), path[root.is_bare :])
            text = f"{format_value(last_values.get(path, math.nan), spec)} ({format_value(average, spec)})"
            lines.setdefault(task, []).append(f"{'/'.join(name)}: {text}" if name else text)
        return "\n".join("".join(f"{name}: " for name in task) + "\t".join(cells) for task, cells in lines.items())

    def _evaluate(self, path: Path, node: Node) -> TaskResults:
        accumulator, rank, previous = node.state.accumulator, node.ranks.get_rank(), self._full_passes.get(path)
        view, reset_index = accumulator.get_known_view(rank), accumulator.state.reset_index
        score_count = view.sample_count * node.plan.task.column_count
        is_current = previous and previous.reset_index == reset_index and previous.score_count <= score_count
        if (
            previous
            and is_current
            and (score_count == previous.score_count or not is_full_pass_due(score_count, previous.score_count))
        ):
            # Values that a read has computed from this view are newer than those of the last full pass.
            return TaskResults(
                path, {**previous.values, **node.plan.evaluate(view, False), **view.memoize("results", dict)}, view
            )
        view = accumulator.get_known_view(rank, for_full_pass=True)
        self._full_passes[path] = _FullPass(reset_index, score_count, values := node.plan.evaluate(view))
        return TaskResults(path, values, view)
