"""Reads the curves and the confidence intervals of a container, and compares two."""

from collections.abc import Iterable, Mapping
from typing import Any

from trackmetrics.containers.node import Node, report_invalid_batches
from trackmetrics.containers.reading import get_view
from trackmetrics.functional.diagnostics import raise_if_unnormalized
from trackmetrics.functional.formula import Formula
from trackmetrics.functional.results import Path, get_metric_path, nest_results
from trackmetrics.functional.view import StatisticView
from trackmetrics.inference.curves import CURVE_COLUMNS, compute_curves
from trackmetrics.inference.intervals import (
    BootstrapOptions,
    compute_comparisons,
    compute_intervals,
    explain_missing_state,
)
from trackmetrics.inputs.task import CLASSIFICATION_KINDS
from trackmetrics.state.batch_state import BatchState
from trackmetrics.statistics.sketches import RankingSketch

type _Formulas = Mapping[Path, Mapping[str, Formula]]


def read_curves(root: Node, kind: str) -> Any:
    """Collective: return the curves of the tasks that keep a ranking."""
    if kind not in CURVE_COLUMNS:
        raise ValueError(f"kind must be 'pr' or 'roc', got {kind!r}")
    curves: dict[Path, Any] = {}
    for path, (node, view) in _read_synced_views(root, f"compute_curve({kind!r})").items():
        plan = node.plan
        if plan.task.kind in CLASSIFICATION_KINDS and (plan.stores_scores or plan.find_statistic(RankingSketch)):
            keys: Any = node.class_names if plan.binding.class_indices else range(plan.task.column_count)
            columns = list(compute_curves(view, kind))
            curves[path] = columns[0] if plan.task.kind == "binary" else dict(zip(keys, columns))
    if not curves:
        raise ValueError(
            "compute_curve needs a classification task that keeps the order of its scores; add F.AUROC() to the "
            "metrics, or pass store_scores=True"
        )
    return nest_results(curves)


def read_intervals(root: Node, names: Iterable[str] | None, options: BootstrapOptions) -> Any:
    """Collective: return the intervals of the metrics with these `names`, or of all."""
    options, tasks = options.validate(), _read_synced_views(root, "compute_intervals()")
    selected = _select_formulas(_list_formulas(tasks), names)
    for path, formulas in selected.items():
        _require_state(path, formulas, tasks[path][1], is_paired=False)
    intervals = {
        get_metric_path(path, name): interval
        for path, formulas in selected.items()
        for name, interval in compute_intervals(formulas, tasks[path][1], options).items()
    }
    return nest_results(intervals, root.is_bare)


def read_comparisons(baseline: Node, candidate: Node, names: Iterable[str] | None, options: BootstrapOptions) -> Any:
    """Collective: compare the metrics with these `names`, or all that both containers have."""
    options, sides = (
        options.validate(),
        [_read_synced_views(root, "compare_metrics()") for root in (baseline, candidate)],
    )
    first, second = map(_list_formulas, sides)
    shared = {path: {name: one for name, one in first[path].items() if name in second.get(path, ())} for path in first}
    comparisons: dict[Path, Any] = {}
    for path, selected in _select_formulas(shared, names).items():
        formulas = selected, {name: second[path][name] for name in selected}
        views = tuple(tasks[path][1] for tasks in sides)
        for side, view in zip(formulas, views):
            _require_state(path, side, view, is_paired=True)
        for name, comparison in compute_comparisons(formulas, views, options).items():
            comparisons[get_metric_path(path, name)] = comparison
    return nest_results(comparisons)


def _list_formulas(tasks: Mapping[Path, tuple[Node, StatisticView]]) -> _Formulas:
    """Leave out the meters, which have no samples."""
    return {path: node.plan.formulas for path, (node, _) in tasks.items() if isinstance(node.state, BatchState)}


def _select_formulas(formulas: _Formulas, names: Iterable[str] | None) -> _Formulas:
    available = {name: None for by_name in formulas.values() for name in by_name}
    selected = set(available if names is None else [names] if isinstance(names, str) else names)
    if not available:
        raise ValueError(
            "there is no metric to resample: meters have no samples, and compared metrics need equal names"
        )
    if not selected or selected - available.keys():
        raise ValueError(f"names must be among {list(available)}, got {names!r}")
    subsets = {path: {name: one for name, one in formulas[path].items() if name in selected} for path in formulas}
    return {path: subset for path, subset in subsets.items() if subset}


def _require_state(path: Path, formulas: Mapping[str, Formula], view: StatisticView, is_paired: bool) -> None:
    raise_if_unnormalized(view)
    for name, formula in formulas.items():
        if reason := explain_missing_state(formula, view, is_paired):
            raise ValueError(f"{'/'.join(get_metric_path(path, name))!r} {reason}, or leave it out with names=")


def _read_synced_views(root: Node, call: str) -> Mapping[Path, tuple[Node, StatisticView]]:
    with root.lock():
        report_invalid_batches(nodes := root.drain_and_synchronize(call, False))
        return {path: (node, get_view(node, "avg")) for path, node in nodes.items()}
