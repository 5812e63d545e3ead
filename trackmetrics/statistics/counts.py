"""Counts of decisions: int64, or float64 with weights."""

import math
import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from trackmetrics.backends import Array, get_backend
from trackmetrics.inputs.batch import Batch
from trackmetrics.statistics.base import ArrayStatistic, Statistic, is_at_most, is_equal
from trackmetrics.statistics.softmax import compute_logit, compute_probabilities

MAX_CONFUSION_CLASSES = 1024


@dataclass(frozen=True)
class _ThresholdStatistic(ArrayStatistic):
    """A statistic of the scores that lie strictly above the probability `threshold`, or above that of their label."""

    threshold: float | tuple[float, ...]
    depends_on_score_type = True

    def __post_init__(self) -> None:
        if isinstance(self.threshold, tuple) and len(self.threshold) != self.task.column_count:
            raise ValueError(
                f"threshold has {len(self.threshold)} values, but this {self.task.kind} task has "
                f"{self.task.column_count} label(s)"
            )

    @property
    def _parameter(self) -> str:
        return _abbreviate(self.threshold) if isinstance(self.threshold, tuple) else repr(self.threshold)

    @cached_property
    def _label_thresholds(self) -> np.ndarray:
        """A column of the thresholds as probabilities, and one as logits."""
        probabilities = np.ravel(self.threshold).tolist()
        return np.array([probabilities, list(map(compute_logit, probabilities))])[..., None]

    def predict_positive(self, batch: Batch, is_logits: bool) -> Array:
        if isinstance(self.threshold, tuple):
            thresholds = batch.backend.from_host(self._label_thresholds[int(is_logits)], batch.scores)
            is_above = batch.scores > batch.backend.cast(thresholds, batch.scores.dtype)
        else:
            is_above = batch.scores > (compute_logit(self.threshold) if is_logits else self.threshold)
        return is_above if batch.is_valid is None else is_above & batch.is_valid


@dataclass(frozen=True)
class LabelCounts(_ThresholdStatistic):
    """The true positives, predicted positives and positives of each label."""

    @cached_property
    def key(self) -> str:
        return f"counts({self._parameter})"

    @property
    def shape(self) -> tuple[int, ...]:
        return 3, self.task.column_count

    def reduce(self, batch: Batch, is_logits: bool) -> Array:
        predicted, positive = self.predict_positive(batch, is_logits), batch.is_positive
        return batch.backend.stack([batch.count(mask) for mask in (predicted & positive, predicted, positive)], -2)

    def is_plausible(self, value: np.ndarray, target_weights: np.ndarray) -> bool:
        tp, predicted, positives = value
        return value.min() >= 0 and is_at_most(tp, value) and is_at_most(predicted + positives, target_weights + tp)


@dataclass(frozen=True)
class ExactMatches(_ThresholdStatistic):
    """The samples whose labels are all predicted correctly."""

    shape = (1,)

    @cached_property
    def key(self) -> str:
        return f"matches({self._parameter})"

    def reduce(self, batch: Batch, is_logits: bool) -> Array:
        is_match = (self.predict_positive(batch, is_logits) == batch.is_positive).all(0)
        if batch.is_valid is not None:
            is_match &= batch.is_valid.any(0)
        return batch.count(is_match[None], per_sample=True)

    def is_plausible(self, value: np.ndarray, target_weights: np.ndarray) -> bool:
        return value.min() >= 0 and is_at_most(value, target_weights.sum())


@dataclass(frozen=True)
class ClassCounts(ArrayStatistic):
    """`LabelCounts` for classes. A sample predicts its true class if that is among its top `k`, else its top class."""

    k: int

    @cached_property
    def key(self) -> str:
        return f"top({self.k})"

    @property
    def shape(self) -> tuple[int, ...]:
        return 3, self.task.column_count

    def reduce(self, batch: Batch, is_logits: bool) -> Array:
        backend, class_count = batch.backend, self.task.column_count
        if self.k == 1 and _prefers_matrix(batch):
            return count_matrix_classes(_compute_confusion_matrix(batch))
        true, predicted = batch.true_classes, batch.summary.top_classes
        if self.k > 1:
            predicted = backend.where(batch.summary.true_ranks < self.k, true, predicted)
        indices = backend.where(predicted == true, true, class_count), predicted, true
        return backend.stack([batch.histogram(index, class_count) for index in indices], -2)

    def is_plausible(self, value: np.ndarray, target_weights: np.ndarray) -> bool:
        return value.min() >= 0 and is_at_most(value[0], value) and is_equal(value[1:].sum(1), target_weights)


class ConfusionCounts(NamedTuple):
    """A dense `matrix`, if any, plus the flat `cells` and `weights` of the samples that are not in it yet."""

    matrix: Array | None
    cells: Array
    weights: Array | None = None


@dataclass(frozen=True)
class Confusion(Statistic[ConfusionCounts]):
    """The multiclass confusion matrix. A small batch costs time in proportion to its size, not to the matrix's."""

    key = "confusion"
    in_ledger = False

    def reduce(self, batch: Batch, is_logits: bool) -> ConfusionCounts:
        if _prefers_matrix(batch):
            return ConfusionCounts(_compute_confusion_matrix(batch), batch.backend.arange(0, batch.labels))
        cells = batch.mask_invalid(_compute_cells(batch), self.task.column_count**2)
        return ConfusionCounts(None, cells, batch.weights)

    def merge(self, left: ConfusionCounts, right: ConfusionCounts) -> ConfusionCounts:
        if left.matrix is not None and right.matrix is not None and not len(right.cells):
            return ConfusionCounts(left.matrix + right.matrix, left.cells, left.weights)
        backend, weights = get_backend(left.cells), None
        matrices = [value.matrix for value in (left, right) if value.matrix is not None]
        if left.weights is not None or right.weights is not None:
            weights = backend.concatenate([_get_weights(left), _get_weights(right)])
        cells = backend.concatenate([left.cells, right.cells])
        merged = ConfusionCounts(sum(matrices[1:], matrices[0]) if matrices else None, cells, weights)
        if len(cells) < max(4096, self.task.column_count**2 // 16):
            return merged
        return ConfusionCounts(self.to_matrix(merged), backend.arange(0, cells))

    def rebuild(self, value: Any) -> ConfusionCounts:
        return ConfusionCounts(*value)

    def to_matrix(self, value: ConfusionCounts) -> Array:
        size = self.task.column_count
        counts = get_backend(value.cells).bincount(value.cells, size * size + 1, value.weights)[:-1].reshape(size, size)
        return counts if value.matrix is None else counts + value.matrix


def count_matrix_classes(matrix: Array) -> Array:
    """Return the top-1 `ClassCounts` of a confusion matrix."""
    return get_backend(matrix).stack([matrix.diagonal(0, -2, -1), matrix.sum(-2), matrix.sum(-1)], -2)


def _abbreviate(thresholds: tuple[float, ...]) -> str:
    return f"{len(thresholds)},{zlib.crc32(repr(thresholds).encode()):08x}"


def _get_weights(value: ConfusionCounts) -> Array:
    backend = get_backend(value.cells)
    return backend.full(value.cells.shape, 1, backend.float64, value.cells) if value.weights is None else value.weights


def _prefers_matrix(batch: Batch) -> bool:
    return batch.task.column_count**2 * batch.segment_count <= batch.size


def _compute_cells(batch: Batch) -> Array:
    return batch.true_classes * batch.task.column_count + batch.summary.top_classes


def _compute_confusion_matrix(batch: Batch) -> Array:
    if Confusion.key not in batch.cache:
        size = batch.task.column_count
        counts = batch.histogram(_compute_cells(batch), size * size)
        batch.cache[Confusion.key] = counts.reshape(*counts.shape[:-1], size, size)
    return batch.cache[Confusion.key]


@dataclass(frozen=True)
class BinnedCounts(ArrayStatistic):
    """The negatives and positives of each column from each of `edges` up to the next.

    Without a softmax, a threshold on probabilities is also one on logits. The edges then hold both, and one histogram
    serves both score types.
    """

    thresholds: tuple[float, ...]

    @cached_property
    def key(self) -> str:
        return f"binned({_abbreviate(self.thresholds)})"

    @property
    def depends_on_score_type(self) -> bool:
        return self.task.kind == "multiclass"

    @property
    def shape(self) -> tuple[int, ...]:
        return 2, self.task.column_count, len(self.edges)

    @cached_property
    def edges(self) -> tuple[float, ...]:
        score_types = (False, True) if self.task.from_logits is None else (self.task.from_logits,)
        return tuple(sorted({edge for is_logits in score_types for edge in self._scale_thresholds(is_logits)}))

    def reduce(self, batch: Batch, is_logits: bool) -> Array:
        backend, (_, column_count, edge_count) = batch.backend, self.shape
        scores = compute_probabilities(batch.scores, True) if is_logits else batch.scores
        is_transposed = backend.is_column_major(scores)
        index = backend.bucketize(scores.T, self.edges).T if is_transposed else backend.bucketize(scores, self.edges)
        index += backend.cast(backend.arange(column_count, scores)[:, None] * edge_count - 1, backend.int32)
        index += index
        index += batch.is_positive
        counts = batch.histogram(index, 2 * column_count * edge_count)
        return backend.moveaxis(counts.reshape(*counts.shape[:-1], column_count, edge_count, 2), -1, -3)

    def count_at_thresholds(self, value: np.ndarray, is_logits: bool) -> np.ndarray:
        """Return the negatives and positives at or above each threshold: shape ``(..., 2, columns, thresholds)``."""
        indices = np.searchsorted(self.edges, self._scale_thresholds(is_logits))
        return value[..., ::-1].cumsum(-1)[..., ::-1][..., indices]

    def is_plausible(self, value: np.ndarray, target_weights: np.ndarray) -> bool:
        return value.min() >= 0 and is_equal(value.sum((0, 2)), target_weights)

    def _scale_thresholds(self, is_logits: bool) -> list[float]:
        """Return the thresholds on the scale of the counted scores. A threshold of 0 includes everything."""
        convert = compute_logit if is_logits and not self.depends_on_score_type else float
        return [convert(threshold) if threshold else -math.inf for threshold in self.thresholds]
