"""What custom descriptors and plain callables read."""

import math
from dataclasses import KW_ONLY, dataclass

import numpy as np
import torch
from torch import Tensor

from trackmetrics.backends import Array, get_backend, to_tensor
from trackmetrics.functional.view import StatisticView
from trackmetrics.inputs.task import CLASSIFICATION_KINDS, DEFAULT_IGNORE_INDEX, Task
from trackmetrics.statistics.counts import Confusion, LabelCounts
from trackmetrics.statistics.scores import Chunks, StoredScores


@dataclass
class MetricState:
    """The data that a `MetricFunc` is called with, without the samples that are wholly ignored.

    Attributes:
        preds: Probabilities, or a regression's predictions: ``(n,)`` for one column, otherwise ``(n, columns)``. Those
            computed from logits are float64, so that distinct logits stay distinct as far as possible.
        targets: int64 labels, with ``ignore_index`` in single ignored cells, or a regression's targets, with NaN there.
        confmat: Counts with the truth in rows: ``(2, 2)``, ``(classes, classes)`` or ``(labels, 2, 2)``. They are
            int64, or float64 with weights.
        scores: The scores as they came, which rank correctly even where probabilities saturate.
        sample_weight: The float64 weight of each sample, if any update had weights.
    """

    preds: Tensor
    targets: Tensor
    confmat: Tensor | None = None
    _: KW_ONLY
    scores: Tensor | None = None
    sample_weight: Tensor | None = None


def build_metric_state(
    task: Task, chunks: Chunks | None, is_logits: bool, device: torch.device | None = None
) -> MetricState:
    """Lay out stored scores, in tensors that share no memory with them."""
    if not chunks:
        return MetricState(torch.empty(0), torch.empty(0))

    def convert(array: Array) -> Tensor:
        tensor = to_tensor(get_backend(array).moveaxis(array, -1, 0)).to(device)
        return tensor[:, 0] if task.kind != "plain" and tensor.shape[1:] == (1,) else tensor

    chunk = StoredScores(task).join(chunks)
    scores, targets = convert(chunk.scores), convert(chunk.labels)
    weights = None if chunk.weights is None else convert(chunk.weights)
    if weights is not None and weights.ndim == 2:
        is_ignored = targets.isnan() if task.kind == "regression" else targets < 0
        per_sample = weights.masked_fill(is_ignored, 0).amax(1)
        weights = per_sample if ((weights == per_sample[:, None]) | is_ignored).all() else weights
    if task.kind not in CLASSIFICATION_KINDS:
        return MetricState(scores, targets, scores=scores, sample_weight=weights)
    targets = targets.long().masked_fill(targets < 0, get_ignored_target(task))
    if not scores.is_floating_point():
        return MetricState(scores.long(), targets, sample_weight=weights)
    if is_logits:
        preds = scores.double().softmax(-1) if task.kind == "multiclass" else scores.double().sigmoid()
    else:
        preds = scores.clamp(0, 1)
    return MetricState(preds, targets, scores=scores, sample_weight=weights)


def get_ignored_target(task: Task) -> int:
    """Return the value of an ignored cell in `MetricState.targets`."""
    return DEFAULT_IGNORE_INDEX if task.ignore_index is None else task.ignore_index


def create_confusion_statistic(task: Task, threshold: float | tuple[float, ...]) -> Confusion | LabelCounts:
    """Return the statistic that `compute_confusion_matrix` reads."""
    return Confusion(task) if task.kind == "multiclass" else LabelCounts(task, threshold)


def compute_confusion_matrix(view: StatisticView, statistic: Confusion | LabelCounts) -> np.ndarray:
    """Return the counts that `MetricState.confmat` describes."""
    size = view.task.column_count
    shape = {"binary": (2, 2), "multilabel": (size, 2, 2)}.get(view.task.kind, (size, size))
    if not view.sample_count:
        return np.zeros(math.prod(shape), np.int64).reshape(shape)
    if isinstance(statistic, Confusion):
        return statistic.to_matrix(view[statistic])
    tp, predicted, positives = view[statistic]
    cells = [view.target_weights - predicted - positives + tp, predicted - tp, positives - tp, tp]
    return np.maximum(np.stack(cells, 1), 0).reshape(shape)
