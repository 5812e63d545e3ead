"""Formulas over values that are computed elsewhere: a meter's mean, and a user's callable."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch

from trackmetrics.backends import copy_to_host, to_tensor
from trackmetrics.functional.descriptor import MetricFunc
from trackmetrics.functional.formula import Formula, Terms
from trackmetrics.functional.state import (
    MetricState,
    build_metric_state,
    compute_confusion_matrix,
    create_confusion_statistic,
    get_ignored_target,
)
from trackmetrics.functional.view import StatisticView
from trackmetrics.inputs.batch import Batch
from trackmetrics.inputs.task import CLASSIFICATION_KINDS
from trackmetrics.statistics.base import Statistic
from trackmetrics.statistics.means import Mean, MetricValue, WeightedSum, convert_to_value, map_value
from trackmetrics.statistics.samples import SampleCounts, WeightTotals
from trackmetrics.statistics.scores import StoredScores, count_scores

MAX_CONFMAT_CLASSES = 1 << 14
ALL_TASK_KINDS = (*CLASSIFICATION_KINDS, "regression", "plain")


class MeanFormula(Formula, stored_name="Average"):
    """The weighted mean of the values that are stored under `key`."""

    tasks = ALL_TASK_KINDS
    options: ClassVar[tuple[str, ...]] = ("key",)
    name = key = ""
    requires_scores = False

    def __init__(self, key: str = "", higher_is_better: bool | None = None) -> None:
        super().__init__(key=key)
        self.higher_is_better = higher_is_better

    def declare_statistics(self) -> Sequence[Statistic[Any]]:
        return [Mean(self.binding.task, self.key)]

    def evaluate(self, view: StatisticView) -> MetricValue:
        weighted_sum = view.get(self.statistics[0])
        return math.nan if weighted_sum is None else propagate_nan(view, weighted_sum.compute_mean())

    def compute_terms(self, view: StatisticView) -> Terms | None:
        if (weighted_sum := view.get(self.statistics[0])) is None:
            return None
        total, weight, _ = weighted_sum
        weights = map_value(lambda part: weight if isinstance(part, float) else 0 * (part > 0) + weight, total)
        return propagate_nan(view, total), weights


def propagate_nan(view: StatisticView, value: MetricValue) -> MetricValue:
    return map_value(lambda part: part * math.nan, value) if view.nan_count else value


class ExternalFormula(Formula, stored_name="ExternalFormula"):
    """A formula that passes tensors to code outside the library, which may not understand weights or ignored cells."""

    tasks = ALL_TASK_KINDS
    requires_scores = False
    skips_ignored_cells = False

    def check_input(self, has_weights: bool, has_ignored_cells: bool) -> None:
        """Raise `ValueError` for data of which the code would give a wrong value."""
        if has_weights and not self.supports_sample_weight:
            raise ValueError(
                f"sample_weight was given, but the metric {self.name!r} cannot take it. Give a callable a "
                "sample_weight parameter, or a MetricFunc the attribute supports_sample_weight = True"
            )
        if has_ignored_cells and not self.skips_ignored_cells:
            task = self.binding.task
            raise ValueError(
                f"mask= or ignore_index= leaves out only some targets of a sample, which the metric {self.name!r} "
                f"would read as {math.nan if task.kind == 'regression' else get_ignored_target(task)}. Mask whole "
                "samples, or have it skip those cells and declare that with an ignore_index parameter"
            )


@dataclass(frozen=True)
class _BatchMean(Mean):
    """The mean of a function of each batch, weighted by its samples."""

    function: Callable[[Batch, bool], WeightedSum | None] = field(kw_only=True)

    def reduce(self, batch: Batch, is_logits: bool) -> WeightedSum | None:
        return self.function(batch, is_logits)


class CallableFormula(ExternalFormula, MeanFormula, stored_name="CallableFormula"):
    """A plain callable, or a descriptor that reads a `MetricState`."""

    options = ("threshold",)

    def __init__(self, function: Callable[..., object], name: str) -> None:
        self.function, self.name = function, name
        self.higher_is_better = getattr(function, "higher_is_better", None)
        if isinstance(function, MetricFunc):
            vars(self)["explicit_options"] = function.explicit_options
            self.preds_targets, self.confmat = function.preds_targets, function.confmat
            self.supports_sample_weight = function.supports_sample_weight or not self.preds_targets
            self.skips_ignored_cells = "ignore_index" in function.explicit_options or not self.preds_targets
        else:
            parameters = _list_parameters(function)
            self.supports_sample_weight = "sample_weight" in parameters
            self.skips_ignored_cells = "ignore_index" in parameters

    def __repr__(self) -> str:
        return repr(self.function)

    def resolve_options(self) -> dict[str, Any]:
        task, is_stream, _ = self.binding
        if self.confmat and (task.kind not in CLASSIFICATION_KINDS or task.column_count > MAX_CONFMAT_CLASSES):
            raise ValueError(f"{self!r} reads confmat, so it needs a task= of at most {MAX_CONFMAT_CLASSES} classes")
        return {
            "requires_each_batch": self.preds_targets and is_stream,
            "requires_full_pass": self.preds_targets and not is_stream,
        }

    def declare_statistics(self) -> Sequence[Statistic[Any]]:
        if self.requires_each_batch:
            return [_BatchMean(self.binding.task, self.name, function=self._evaluate_batch)]
        return self._list_inputs()

    def declare_batch_statistics(self) -> Sequence[Statistic[Any]]:
        return self._list_inputs() if self.requires_each_batch else ()

    def describe(self) -> dict[str, Any]:
        if self.requires_each_batch:
            return {"formula": MeanFormula.stored_name, "options": {"key": self.name}}
        return {"formula": None}

    def evaluate(self, view: StatisticView) -> MetricValue:
        if not view.sample_count:
            return math.nan
        # The last batches of several ranks are joined, not averaged.
        if self.requires_each_batch and (view.scope != "batch" or view[self.statistics[0]].only_value is not None):
            return MeanFormula.evaluate(self, view)
        chunks = view[StoredScores(view.task)] if self.preds_targets else None
        state = build_metric_state(view.task, chunks, view.is_logits, view.device)
        return propagate_nan(view, copy_to_host(self._call(state, view)))

    def compute_terms(self, view: StatisticView) -> Terms | None:
        return MeanFormula.compute_terms(self, view) if self.requires_each_batch else None

    def _list_inputs(self) -> list[Statistic[Any]]:
        task = self.binding.task
        confusion = [create_confusion_statistic(task, self.threshold)] if self.confmat else []
        return [*confusion, *([StoredScores(task)] if self.preds_targets else [])]

    def _evaluate_batch(self, batch: Batch, is_logits: bool) -> WeightedSum | None:
        task = batch.task
        if not count_scores(chunks := StoredScores(task).finalize((batch.chunk,))):
            return None
        statistics = (SampleCounts(task), WeightTotals(task), *self._list_inputs()[:-1])
        values = {statistic.get_key(is_logits): statistic.reduce(batch, is_logits) for statistic in statistics}
        values = copy_to_host({key: value for key, value in values.items() if value is not None})
        view = StatisticView(task, values, is_logits)
        value = self._call(build_metric_state(task, chunks, is_logits), view)
        return WeightedSum.from_mean(value, view.sample_weight.item())

    def _call(self, state: MetricState, view: StatisticView) -> MetricValue:
        if self.confmat:
            matrix = compute_confusion_matrix(view, create_confusion_statistic(view.task, self.threshold))
            state = MetricState(**vars(state) | {"confmat": to_tensor(matrix).to(state.preds.device)})
        with torch.no_grad():
            if isinstance(self.function, MetricFunc):
                value = self.function(state)
            else:
                weights = {} if state.sample_weight is None else {"sample_weight": state.sample_weight}
                value = self.function(state.preds, state.targets, **weights)
        return convert_to_value(value, f"the result of {self.name}")


def _list_parameters(function: Callable[..., object]) -> list[str]:
    try:
        return list(inspect.signature(function).parameters)
    except ValueError:  # A built-in function, such as torch.dot.
        return []
