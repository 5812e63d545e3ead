"""Descriptors as ``torchmetrics.Metric`` objects."""

import zlib
from functools import partial, reduce
from typing import Any

import torch
import torchmetrics
from torch import Tensor
from torchmetrics.utilities.data import dim_zero_cat

from trackmetrics.backends import Array, copy_to_host, exclude_from_compilation, from_tensor, is_host_device, to_tensor
from trackmetrics.functional.aggregates import AggregateFormula
from trackmetrics.functional.descriptor import MetricFunc
from trackmetrics.functional.formula import Binding
from trackmetrics.functional.oneshot import evaluate_values
from trackmetrics.functional.options import validate_option
from trackmetrics.functional.plan import Plan
from trackmetrics.functional.ranking import binned_auprc, fpr_at_recall
from trackmetrics.functional.settings import create_formulas, resolve_task
from trackmetrics.inputs.batch import Chunk
from trackmetrics.inputs.layout import LayoutHints
from trackmetrics.inputs.task import DEFAULT_IGNORE_INDEX
from trackmetrics.inputs.validation import ValidatedBatch
from trackmetrics.statistics.base import ArrayStatistic, Statistic
from trackmetrics.statistics.counts import Confusion, ConfusionCounts
from trackmetrics.statistics.samples import SAMPLE_COUNTS_KEY, WEIGHT_TOTALS_KEY, has_logit_evidence
from trackmetrics.statistics.scores import StoredScores

_FIXED_OPTIONS = ("recall_level", "pos_label", "threshold", "average", "num_labels", "num_classes")


class DescriptorMetric(torchmetrics.Metric):
    """Keeps a descriptor's statistics as torchmetrics states, which torchmetrics then syncs, saves and moves."""

    is_differentiable = False
    full_state_update = False
    _batch_values: dict[str, Any] | None = None  # Where `update` leaves its statistics for `forward`.

    def __init__(self, descriptor: MetricFunc, class_dim: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        formulas = create_formulas([descriptor], {})
        self.descriptor, self._plan = descriptor, Plan(Binding(resolve_task(formulas, {})), formulas)
        vars(self)["higher_is_better"] = descriptor.higher_is_better
        self._parser, self._hints = self._plan.create_parser(class_dim), LayoutHints()
        task = self._plan.task
        # A collection shares states of equal names and values, so the names say all that the states depend on.
        prefix = (
            f"(Task(kind={task.kind!r}, columns={task.column_count}, ignore_index={task.ignore_index}, "
            f"from_logits={task.from_logits}, ignore_nan={task.ignore_nan}), "
        )
        keys = [key for key in self._plan.schema.collected_entries if key != WEIGHT_TOTALS_KEY]
        self._state_names = {key: f"state_{zlib.crc32(f'{prefix}{key!r})'.encode()):08x}" for key in keys}
        for key, name in self._state_names.items():
            statistic = self._plan.schema.entries[key].statistic
            if isinstance(statistic, StoredScores):
                self.add_state(name, [], "cat")
                self.add_state(f"{name}_labels", [], "cat")
            else:
                self.add_state(name, _create_empty_state(statistic), partial(_merge_states, statistic))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED_OPTIONS and type(self).__module__ == __name__:
            raise AttributeError(f"assigning {name} would have no effect; make a new metric with {name}={value!r}")
        super().__setattr__(name, value)

    def _parse(self, preds: Any, target: Any) -> ValidatedBatch:
        batch, self._hints = self._parser.parse(preds, target, hints=self._hints)
        return batch

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Update, and return the batch's value. Scores are logits if any since the last reset has shown so."""
        if self.dist_sync_on_step:
            self._parse(*args, **kwargs)  # The base class sets the states aside, and loses them if the batch is bad.
            return super().forward(*args, **kwargs)
        batch_values = self._batch_values = {}
        try:
            self.update(*args, **kwargs)
        finally:
            self._batch_values = None
        counts = copy_to_host({SAMPLE_COUNTS_KEY: getattr(self, self._state_names[SAMPLE_COUNTS_KEY])})
        values = self._plan.schema.finalize(batch_values)
        self._forward_cache = evaluate_values(self._plan, values, self.device, has_logit_evidence(counts))
        return self._forward_cache

    def _apply(self, fn: Any, *args: Any, **kwargs: Any) -> Any:
        """Follow a model to its device, but not to its dtype, which would round the states."""
        device = fn(torch.empty(0, device=self.device)).device
        return super()._apply(lambda state: state.to("cpu" if is_host_device(device) else device), *args, **kwargs)

    def reset(self) -> None:
        super().reset()
        self._hints = self._hints._replace(has_logit_pairs=None)

    @exclude_from_compilation
    def update(self, preds: Any, target: Any) -> None:
        values = self._plan.reduce(self._parse(preds, target), bool(self._plan.task.from_logits))
        if self._batch_values is not None:
            self._batch_values.update(values)
        for key, value in values.items():
            name, statistic = self._state_names[key], self._plan.schema.entries[key].statistic
            if isinstance(statistic, StoredScores):
                for state_name, array in zip((name, f"{name}_labels"), statistic.join(value)[:2]):
                    getattr(self, state_name).append(self._convert_to_state(array).movedim(-1, 0).contiguous())
            else:
                added = self._convert_to_state(
                    statistic.to_matrix(value) if isinstance(statistic, Confusion) else value
                )
                setattr(self, name, _merge_states(statistic, [getattr(self, name), added]))

    @exclude_from_compilation
    def compute(self) -> Tensor:
        values: dict[str, Any] = {}
        for key, name in self._state_names.items():
            statistic, state = self._plan.schema.entries[key].statistic, getattr(self, name)
            if isinstance(statistic, Confusion):
                values[key] = ConfusionCounts(state, state[0, :0])
            elif not isinstance(statistic, StoredScores):
                values[key] = state
            elif len(state):
                states = state, getattr(self, f"{name}_labels")
                values[key] = (Chunk(*(from_tensor(dim_zero_cat(part).movedim(0, -1)) for part in states)),)
        return evaluate_values(self._plan, self._plan.schema.finalize(values), self.device)

    def _convert_to_state(self, array: Array) -> Tensor:
        return to_tensor(array).to(self.device)


def _create_empty_state(statistic: Statistic[Any]) -> Tensor:
    if not isinstance(statistic, ArrayStatistic):
        return torch.zeros(statistic.task.column_count, statistic.task.column_count, dtype=torch.int64)
    return torch.zeros(statistic.shape, dtype=torch.int64 if statistic.is_count else torch.float64)


def _merge_states(statistic: Statistic[Any], states: Any) -> Tensor:
    return reduce(torch.add if isinstance(statistic, Confusion) else statistic.merge, states)


def as_torchmetric(descriptor: MetricFunc, **kwargs: Any) -> torchmetrics.Metric:
    """Return a ``torchmetrics.Metric`` with the descriptor's exact value, as a float64 tensor.

    `kwargs` are `class_dim` and those of ``torchmetrics.Metric``.

    >>> as_torchmetric(binary_recall())(tensor([0.9, 0.2]), tensor([1, 1])).item()
    0.5
    """
    if not isinstance(descriptor, MetricFunc):
        raise TypeError(f"as_torchmetric takes a descriptor, such as binary_f1_score(), got {descriptor!r}")
    if isinstance(descriptor, AggregateFormula):
        raise TypeError(f"as_torchmetric cannot take {descriptor!r}; pass it to a container, such as tm.MetricMeter")
    return DescriptorMetric(descriptor, **kwargs)


class FPRx(DescriptorMetric):
    """`fpr_at_recall` of scores against labels of the same shape, as a torchmetrics metric. NaN with only one class.

    Labels are 0 and 1, unless `pos_label` is another number; then every label but that one is negative.

    >>> metric = FPRx(recall_level=0.95, pos_label=1)
    >>> metric.update(tensor([0.9, 0.8, 0.7, 0.6, 0.4, 0.2, 0.1]), tensor([1, 0, 1, 0, 0, 1, 0]))
    >>> metric.compute().item()
    0.75
    """

    def __init__(self, recall_level: float, pos_label: int = 1, **kwargs: Any) -> None:
        name = f"fpr{100 * validate_option('recall_level', recall_level):g}"
        super().__init__(fpr_at_recall(recall_level, int(pos_label != 0), task="binary", name=name), **kwargs)
        vars(self).update(recall_level=recall_level, pos_label=pos_label)
        if pos_label not in (0, 1):
            del self.descriptor  # The descriptor alone would read these labels otherwise.
            self.add_state(f"label_{pos_label}", torch.tensor(0), "max")  # Keeps a collection from sharing the states.

    def _parse(self, confidences: Any, target: Any) -> ValidatedBatch:
        if self.pos_label not in (0, 1):
            confidences, labels = self._parser.convert(confidences, target)[0][:2]
            target = 1 * (labels == self.pos_label) + DEFAULT_IGNORE_INDEX * (labels == DEFAULT_IGNORE_INDEX)
        return super()._parse(confidences, target)

    def update(self, confidences: Any, target: Any) -> None:
        super().update(confidences, target)


class FPR95(FPRx):
    """`FPRx` at a recall of 95%.

    >>> FPR95(pos_label=1)(tensor([0.9, 0.8, 0.1]), tensor([0, 1, 0])).item()
    0.5
    """

    def __init__(self, pos_label: int = 1, **kwargs: Any) -> None:
        super().__init__(0.95, pos_label, **kwargs)


class MultilabelBinnedAUPRC(DescriptorMetric):
    """The value of `multilabel_binned_auprc` over many batches, as a torchmetrics metric.

    >>> metric = MultilabelBinnedAUPRC(num_labels=2, threshold=3)
    >>> metric.update(tensor([[0.9, 0.2], [0.6, 0.7]]), tensor([[1, 0], [0, 1]]))
    >>> metric.compute().item()
    0.75
    """

    def __init__(
        self,
        num_labels: int,
        *,
        threshold: int | list[float] | Tensor = 100,
        average: str | None = "macro",
        optimization: str = "vectorized",
        device: torch.device | str | None = None,
        **kwargs: Any,
    ) -> None:
        validate_option("optimization", optimization)
        super().__init__(binned_auprc(threshold, num_labels=num_labels, average=average), **kwargs)
        if device is not None:
            self.to(device)
