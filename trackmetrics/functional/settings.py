"""Turns the arguments of a container into named formulas and one task."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from trackmetrics.functional.custom import CallableFormula, ExternalFormula
from trackmetrics.functional.descriptor import MetricFunc
from trackmetrics.functional.formula import Formula
from trackmetrics.functional.wrapped import WrappedMetric
from trackmetrics.inputs.task import CLASSIFICATION_KINDS, DEFAULT_IGNORE_INDEX, SIZE_OPTIONS, Task

_TASK_OPTIONS = ("task", *SIZE_OPTIONS.values(), "from_logits", "ignore_index")


class _InapplicableOption(NamedTuple):
    task_kinds: tuple[str, ...]
    neutral_value: object
    remedy: str


_INAPPLICABLE_OPTIONS = {
    "threshold": _InapplicableOption(("multiclass", "regression"), 0.5, "leave it out"),
    "ignore_index": _InapplicableOption(
        ("regression",), None, "mark missing targets with NaN, or pass mask= to update"
    ),
    "average": _InapplicableOption(("regression",), "macro", "give a descriptor multioutput="),
    "from_logits": _InapplicableOption(("regression",), False, "convert the predictions with preprocess="),
    "ignore_nan": _InapplicableOption(CLASSIFICATION_KINDS, True, "leave targets out with ignore_index= or mask="),
}


def create_formulas(positional: Iterable[object], keywords: Mapping[str, object]) -> dict[str, Formula]:
    """Return a formula for every metric, by name. One given by keyword replaces a positional one of that name."""
    metrics: dict[str, object] = {}
    for name, metric in _flatten_metrics(positional):
        if not callable(metric):
            raise TypeError(f"a metric must be a descriptor, a callable or a torchmetrics.Metric, got {metric!r}")
        if name in metrics:
            raise ValueError(f"two metrics are named {name!r}; pass one by keyword, or give it name=")
        metrics[name] = metric
    for name, metric in keywords.items():
        if not callable(metric):
            raise TypeError(
                f"{name}={metric!r} is neither an option of this container nor a metric. Options such as classes and k "
                "go on a descriptor, and meters go beside the container in a MultiTaskMetrics"
            )
    return {name: _convert_to_formula(metric, name) for name, metric in {**metrics, **keywords}.items()}


def get_metric_name(metric: object) -> str:
    metric = getattr(metric, "descriptor", metric)
    if isinstance(metric, MetricFunc):
        return metric.name
    function = getattr(metric, "func", metric)
    return getattr(function, "__name__", type(function).__name__)


def reject_inapplicable_options(settings: Mapping[str, object], task: Task) -> None:
    """Raise for an option that would have no effect on `task`, unless its value asks for none."""
    for name, (task_kinds, neutral_value, remedy) in _INAPPLICABLE_OPTIONS.items():
        if task.kind in task_kinds and settings.get(name, neutral_value) != neutral_value:
            raise ValueError(f"{name}={settings[name]!r} does not apply to a {task.kind} task; {remedy}")


def resolve_task(formulas: Mapping[str, Formula], settings: Mapping[str, Any]) -> Task:
    """Return the one task that the container's `settings` and all its descriptors agree on."""
    options = {name: settings[name] for name in _TASK_OPTIONS if name in settings}
    sources = dict.fromkeys(options, "the container")
    for name, formula in formulas.items():
        for option in formula.explicit_options.keys() & _TASK_OPTIONS:
            value, source = formula.explicit_options[option], sources.setdefault(option, repr(name))
            if options.setdefault(option, value) != value:
                raise ValueError(
                    f"{name!r} has {option}={value!r}, but {source} has {options[option]!r}; one container serves one "
                    "task, so make them agree or use two containers"
                )
    ignore_index = options.get("ignore_index", DEFAULT_IGNORE_INDEX)
    for name, formula in formulas.items() if "ignore_index" not in settings else ():
        has_default = not isinstance(formula, ExternalFormula) and "ignore_index" not in formula.explicit_options
        if has_default and ignore_index != DEFAULT_IGNORE_INDEX:
            raise ValueError(
                f"{sources['ignore_index']} has ignore_index={ignore_index}, but {name!r} has the default; it applies "
                "to the whole container, so pass it there"
            )
    sized_kinds = [kind for kind, option in SIZE_OPTIONS.items() if option in options]
    is_classification = any(formula.confmat or "plain" not in formula.tasks for formula in formulas.values())
    kind = options.get("task") or (sized_kinds[0] if sized_kinds else "binary" if is_classification else "plain")
    if conflicts := [SIZE_OPTIONS[other] for other in sized_kinds if other != kind]:
        raise ValueError(f"{sources[conflicts[0]]} has {conflicts[0]}, which does not apply to a {kind} task")
    multioutputs = {formula.explicit_options.get("multioutput", "uniform_average") for formula in formulas.values()}
    if not sized_kinds and (kind in ("multiclass", "multilabel") or multioutputs - {"uniform_average"}):
        raise ValueError(f"a {kind} task needs {SIZE_OPTIONS[kind]}, on the container or on a descriptor")
    if kind in ("multiclass", "multilabel"):
        _reject_one_shot_functions(formulas, kind)
    column_count = options[SIZE_OPTIONS[kind]] if sized_kinds else 1
    if kind in CLASSIFICATION_KINDS:
        return Task(kind, column_count, ignore_index, options.get("from_logits"))
    return Task(kind, column_count, ignore_nan=settings.get("ignore_nan", True))


def _reject_one_shot_functions(formulas: Mapping[str, Formula], kind: str) -> None:
    for formula in formulas.values():
        if isinstance(formula, CallableFormula) and (descriptor := getattr(formula.function, "descriptor_class", None)):
            raise TypeError(
                f"F.{get_metric_name(formula.function)} is a one-shot function, which would read this {kind} task as "
                f"binary; pass the descriptor F.{descriptor.__name__}()"
            )


def _flatten_metrics(metrics: Iterable[object]) -> Iterator[tuple[str, object]]:
    for metric in metrics:
        if isinstance(metric, Mapping | torch.nn.ModuleDict):
            yield from ((str(name), member) for name, member in metric.items())
        elif isinstance(metric, Iterable) and not callable(metric) and not isinstance(metric, str):
            yield from _flatten_metrics(metric)
        else:
            yield get_metric_name(metric), metric


def _convert_to_formula(metric: Any, name: str) -> Formula:
    if isinstance(metric, type):
        raise TypeError(f"got the class {metric.__name__} as a metric; call it: {metric.__name__}(...)")
    metric = getattr(metric, "descriptor", metric)  # What `as_torchmetric` wrapped.
    # A subclass that overrides `__call__` is a custom descriptor, whatever its base.
    if isinstance(metric, Formula) and type(metric).__call__.__module__.startswith("trackmetrics."):
        return metric
    if isinstance(metric, torch.nn.ModuleDict):
        raise TypeError(f"{name!r} is a collection of metrics; pass it to a container by position")
    return WrappedMetric(metric, name) if hasattr(metric, "metric_state") else CallableFormula(metric, name)
