"""Evaluates one formula on one batch, by the same steps as a container."""

from collections.abc import Mapping
from typing import Any

import torch

from trackmetrics.backends import exclude_from_compilation, get_device, to_tensor
from trackmetrics.functional.diagnostics import raise_for_invalid_batches, raise_if_unnormalized, warn_of_nan_scores
from trackmetrics.functional.formula import Binding, Formula, Terms
from trackmetrics.functional.plan import Plan
from trackmetrics.functional.settings import resolve_task
from trackmetrics.functional.state import MetricState
from trackmetrics.functional.view import StatisticView
from trackmetrics.inputs.conversion import ClassIndices, convert_to_dense
from trackmetrics.inputs.task import SIZE_OPTIONS
from trackmetrics.inputs.validation import ValidatedBatch
from trackmetrics.statistics.base import StatisticValues
from trackmetrics.statistics.means import map_value
from trackmetrics.statistics.samples import INVALID_BATCH_COUNT, get_count


class StandardFormula(Formula, stored_name="StandardFormula"):
    """A formula over the library's own statistics, which can also be called on a `MetricState`."""

    @exclude_from_compilation
    def __call__(self, state: MetricState) -> torch.Tensor:
        """Evaluate on the predictions and targets of `state`, whose shape gives a size that the formula lacks."""
        if state.confmat is not None and not len(state.targets):
            raise ValueError(f"{self!r} needs a state with preds and targets; ask for them with preds_targets=True")
        scores, settings = state.preds if state.scores is None else state.scores, dict[str, Any]()
        shape = convert_to_dense(scores, "preds").shape
        if len(shape) == 2 and self.task != "binary" and not self.explicit_options.keys() & SIZE_OPTIONS.values():
            has_indices = convert_to_dense(state.targets, "targets").ndim == 1
            settings[SIZE_OPTIONS[self.task or ("multiclass" if has_indices else "multilabel")]] = shape[1]
        if scores is not state.preds and "from_logits" not in self.explicit_options and self.task != "regression":
            settings["from_logits"] = not torch.allclose(scores, state.preds.to(scores.dtype), 0, 0.01, equal_nan=True)
        plan = create_plan(self, settings)
        return evaluate_batch(plan, plan.create_parser().parse(scores, state.targets, None, state.sample_weight)[0])


class RatioFormula(StandardFormula, stored_name="RatioFormula"):
    """A formula that is one ratio of sums over all columns."""

    def compute_ratio(self, view: StatisticView) -> Terms:
        """Return the numerator and the denominator, as arrays with the view's leading axes."""
        raise NotImplementedError

    def compute(self, view: StatisticView) -> Any:
        numerator, denominator = self.compute_ratio(view)
        return view.propagate_nan(numerator / denominator)

    def compute_terms(self, view: StatisticView) -> Terms | None:
        numerator, denominator = self.compute_ratio(view)
        return view.propagate_nan(numerator).item(), denominator.item()


def create_plan(
    formula: Formula, settings: Mapping[str, Any] = frozendict(), class_indices: ClassIndices | None = None
) -> Plan:
    formulas = {formula.name: formula}
    return Plan(Binding(resolve_task(formulas, settings), False, class_indices), formulas)


def evaluate_batch(plan: Plan, batch: ValidatedBatch, ignores_sigmoid: bool = False) -> torch.Tensor:
    """Return the value of the plan's one metric, as a float64 tensor where the batch is.

    `ignores_sigmoid` says that a sigmoid leaves the value unchanged, which saves looking for logits.
    """
    is_logits = bool(plan.task.from_logits) or (ignores_sigmoid and plan.task.kind != "multiclass")
    values, device = plan.reduce(batch, is_logits, owns_memory=True), get_device(batch.labels)
    return evaluate_values(plan, plan.schema.finalize(values) if device else values, device)


def evaluate_values(plan: Plan, values: StatisticValues, device: torch.device | None, is_logits: bool = False) -> Any:
    """Return the value of the plan's one metric for finalized `values`, as float64 tensors on `device`."""
    raise_for_invalid_batches(get_count(values, INVALID_BATCH_COUNT))
    view = plan.create_view(values, is_logits, device=device)
    if view.nan_count:
        warn_of_nan_scores(view)
    (value,) = plan.evaluate(view).values()
    if not isinstance(value, float) or value != value:
        raise_if_unnormalized(view)
    return map_value(lambda part: to_tensor(part) if device is None else to_tensor(part).to(device), value)
