"""Reads the specification of a task, which `Plan.spec` writes."""

from collections.abc import Mapping
from typing import Any

from trackmetrics.formats.validation import require
from trackmetrics.functional.aggregates import AggregateFormula, per_sample
from trackmetrics.functional.custom import ALL_TASK_KINDS, ExternalFormula
from trackmetrics.functional.formula import FORMULA_REGISTRY, Binding, Formula, normalize_stored_name
from trackmetrics.functional.options import validate_option
from trackmetrics.functional.plan import Plan
from trackmetrics.inputs.task import Task

MAX_COLUMNS = 1 << 24
_MAX_CELLS = 1 << 28


def normalize_spec(spec: Mapping[str, Any]) -> dict[str, Any]:
    """Return `spec` with formula names as this release spells them."""
    metrics = {
        name: {**metric, "formula": metric["formula"] and normalize_stored_name(metric["formula"])}
        for name, metric in spec["metrics"].items()
    }
    return {**spec, "metrics": metrics}


def find_formula_class(stored_name: str | None) -> type[Formula] | None:
    """Look a formula up among the classes that are already defined. Nothing is imported."""
    return FORMULA_REGISTRY.get(normalize_stored_name(stored_name or ""))


def _decode_formula(name: str, metric: Mapping[str, Any], column_count: int, allows_full_pass: bool) -> Formula | None:
    formula_class = find_formula_class(metric["formula"])
    if formula_class is None or issubclass(formula_class, ExternalFormula):
        return None
    options = metric["options"]
    if issubclass(formula_class, AggregateFormula):
        # A ledger has the sums of `per_sample` whatever its metric needs, but no scores of groups.
        inner = _decode_formula(name, options["metric"], column_count, formula_class is per_sample)
        return inner and formula_class.from_metric(inner)
    if formula_class.requires_full_pass and not (allows_full_pass and formula_class.ranks_groups):
        return None
    require(isinstance(options.get("thresholds", []), list), f"{name} has no list of thresholds")
    require(options.get("bins", 0) <= MAX_COLUMNS, f"{name} has {options.get('bins')} bins")
    require(column_count * len(options.get("thresholds", [])) <= _MAX_CELLS, f"{name} has too many cells")
    return formula_class(**options)


def decode_plan(spec: Mapping[str, Any]) -> Plan:
    """Return the plan of the metrics in `spec` that a ledger can give, or raise `ValueError`."""
    try:
        stored, formulas = spec["task"], {}
        kind, column_count = stored["kind"], stored["columns"]
        require(kind in ALL_TASK_KINDS, f"the task is {kind!r}")
        require(type(column_count) is int and 0 < column_count <= MAX_COLUMNS, f"the task has {column_count!r} columns")
        ignore_index, from_logits, ignore_nan = (
            validate_option(name, stored[name]) for name in ("ignore_index", "from_logits", "ignore_nan")
        )
        for name, metric in spec["metrics"].items():
            if formula := _decode_formula(name, metric, column_count, False):
                formulas[name] = formula
        return Plan(Binding(Task(kind, column_count, ignore_index, from_logits, ignore_nan)), formulas)
    except (KeyError, TypeError, AttributeError, NotImplementedError) as error:
        raise ValueError(f"the specification of the metrics is damaged: {error!r}") from None
