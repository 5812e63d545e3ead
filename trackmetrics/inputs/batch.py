"""The view of a validated batch that statistics reduce."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from trackmetrics.backends import Array, get_backend
from trackmetrics.inputs.summary import TOP_CLASS_ONLY, ClassSummary, SummaryFields, summarize_classes
from trackmetrics.inputs.task import Task
from trackmetrics.inputs.validation import ValidatedBatch, has_extreme_outside_unit_interval, is_outside_unit_interval

_MIN_ROW_LENGTH = 48  # NumPy is slow along rows shorter than this, so they are transposed first.
_PROBE_SIZE = 4096


class Chunk(NamedTuple):
    """Stored scores, labels and weights, with the samples on the last axis. 16-bit scores stay narrow."""

    scores: Array
    labels: Array
    weights: Array | None = None


class Batch:
    """Scores of shape ``(columns, n)``, with labels of that shape or, in a multiclass task, of shape ``(n,)``.

    Every label has a weight. `is_valid` marks those above 0, and is ``None`` if all are. `weights` is ``None`` if each
    valid label has weight 1, and counts are then int64. Statistics reduce over the samples only through `count`, `sum`
    and `histogram`, which apply the weights. `size` is the number of samples, including the ignored ones.

    Args:
        drops_invalid: Whether to remove or zero the scores of weight 0, which keeps them out of what is stored.
        owns_memory: Whether `data` is independent of the caller's memory.
        summary: The multiclass `summary`, if it stands for the scores, or which of its fields to compute.
    """

    segment_count = 1  # See `SegmentedBatch`.

    def __init__(
        self,
        task: Task,
        data: ValidatedBatch,
        drops_invalid: bool = True,
        owns_memory: bool = False,
        summary: ClassSummary | SummaryFields = TOP_CLASS_ONLY,
    ) -> None:
        scores, labels, weights = data[:3]
        self.task, self.data = task, data
        self.backend = backend = get_backend(labels)
        self.is_multiclass = task.kind == "multiclass"
        self.is_valid: Array | None = None
        self.distribution = None if data.distribution is None else data.distribution.T
        self.cache: dict[str, Array] = {}  # Intermediate results that several statistics need.
        self._owns_memory, self._summary = owns_memory, summary
        if task.kind == "plain":
            self._scores, self.labels = backend.moveaxis(scores, 0, -1), backend.moveaxis(labels, 0, -1)
            self.weights, self.size = weights, len(labels)
            return
        scores = scores.T if scores.ndim == 2 else scores[None]
        if not self.is_multiclass:
            labels = _widen_floats(labels.T if labels.ndim == 2 else labels[None])
            weights = None if weights is None else weights.T if weights.ndim == 2 else weights[None]
        is_ignored = mark_ignored(labels)
        if backend.may_be_true(is_ignored):
            if drops_invalid and backend.is_host and self.distribution is None:
                scores, labels, weights = drop_ignored_samples(Chunk(scores, labels, weights))
                is_ignored = mark_ignored(labels)
            if backend.may_be_true(is_ignored):
                self.is_valid = ~is_ignored
                # On an accelerator, `StoredScores.finalize` removes whole multiclass samples later.
                if drops_invalid and (backend.is_host or not self.is_multiclass):
                    scores = backend.where(is_ignored, 0, scores)
        if backend.is_host and 1 < len(scores) < _MIN_ROW_LENGTH and backend.is_column_major(scores):
            scores, labels = backend.contiguous(scores), backend.contiguous(labels)
        self._scores, self.labels, self.weights, self.size = scores, labels, weights, labels.shape[-1]

    @cached_property
    def scores(self) -> Array:
        """The scores, in at least 32 bits if they are floats."""
        return _widen_floats(self._scores)

    @property
    def has_indices(self) -> bool:
        """Whether the scores of a multiclass task are predicted class indices."""
        return self.is_multiclass and len(self._scores) == 1

    @cached_property
    def summary(self) -> ClassSummary:
        if isinstance(self._summary, ClassSummary):
            return self._summary
        backend, scores = self.backend, self._scores
        if self.has_indices:
            classes = backend.clip(backend.cast(scores[0], backend.int64), 0, self.task.column_count)
            return ClassSummary(classes, *[classes[:0]] * 6)
        return summarize_classes(scores, self.true_classes, self._summary)

    @cached_property
    def true_classes(self) -> Array:
        """The true class of each multiclass sample as int64, with 0 for the ignored ones."""
        labels = self.labels if self.is_valid is None else self.labels * self.is_valid
        return self.backend.cast(labels, self.backend.int64)

    @cached_property
    def is_nan(self) -> Array:
        """Whether each target has a NaN score, in the shape ``(targets, n)``."""
        is_nan = self.backend.isnan(self.summary.top_scores[None] if self.is_multiclass else self._scores)
        return is_nan if self.is_valid is None else is_nan & self.is_valid

    def find_logit_evidence(self) -> Array | np.bool:
        """Return whether a score of a valid target lies outside [0, 1]."""
        scores, half_dtype = self._scores, self.data.half_dtype
        if self.data.logit_evidence is not None:
            return self.data.logit_evidence
        if self.is_multiclass and len(self.summary.low_scores):
            scores = self.backend.stack([self.summary.low_scores, self.summary.top_scores])
        elif self.backend.is_host and self.is_valid is None:
            # Logits of many columns show in the first sample.
            if scores.size > _PROBE_SIZE and (evidence := is_outside_unit_interval(scores[:, 0], half_dtype).any()):
                return evidence
            return has_extreme_outside_unit_interval(scores, half_dtype)
        is_outside = is_outside_unit_interval(scores, half_dtype)
        return (is_outside if self.is_valid is None else is_outside & self.is_valid).any()

    @cached_property
    def is_positive(self) -> Array:
        """Whether each score belongs to a true class or label."""
        return expand_one_hot(self.labels, self.task.column_count) if self.is_multiclass else self.labels > 0

    @cached_property
    def sample_weights(self) -> Array | None:
        """The weight of each sample, which is the largest among its valid targets."""
        if self.weights is None or self.weights.ndim == 1:
            return self.weights
        return self.backend.amax(self.mask_invalid(self.weights), 0)

    @cached_property
    def chunk(self) -> Chunk:
        """The data to store: contiguous, independent of the caller, and no wider than it came."""
        backend, scores, labels, half_dtype = self.backend, self._scores, self.labels, self.data.half_dtype
        copy = backend.contiguous if self._owns_memory else backend.copy
        if half_dtype and self.task.kind != "plain" and backend.is_float(scores):
            scores = backend.to_half_bits(scores, half_dtype)
        elif scores.itemsize == 2 and self.is_multiclass:
            scores = backend.cast(scores, backend.int32)  # Class indices, which would be read back as bfloat16.
        return Chunk(copy(scores), copy(labels), None if self.weights is None else backend.contiguous(self.weights))

    def mask_invalid(self, values: Array, fill: float = 0) -> Array:
        """Return `values` with `fill` wherever the weight is 0."""
        return values if self.is_valid is None else self.backend.where(self.is_valid, values, fill)

    def count(self, mask: Array, per_sample: bool = False) -> Array:
        """Sum the weights where a ``(rows, n)`` `mask` is true, which must exclude the invalid labels."""
        weights = self.sample_weights if per_sample else self.weights
        return self.backend.count_true(mask) if weights is None else (mask * weights).sum(-1)

    def sum(self, values: Array) -> Array:
        """Return the weighted sum of `values` over their last axis."""
        values = self.mask_invalid(values)
        return values.sum(-1) if self.weights is None else self.backend.vecdot(values, self.weights)

    def histogram(self, index: Array, size: int, values: Array | None = None) -> Array:
        """Sum the weights, or the weighted `values`, by an `index` in ``[0, size]``. The index `size` is discarded."""
        backend = self.backend
        if self.weights is not None:
            values = backend.broadcast_to(self.weights, index.shape) if values is None else values * self.weights
        index = self.mask_invalid(index, size)
        if values is None and index.ndim == 2 and backend.is_column_major(index):
            index = index.T
        return backend.bincount(index.reshape(-1), size + 1, None if values is None else values.reshape(-1))[:-1]


def _widen_floats(array: Array) -> Array:
    backend = get_backend(array)
    return backend.cast(array, backend.float32) if array.itemsize == 2 and backend.is_float(array) else array


def widen_scores(scores: Array) -> Array:
    """Undo the narrowing of 16-bit scores in `Batch.chunk`."""
    return get_backend(scores).from_half_bits(scores) if scores.itemsize == 2 else scores


def mark_ignored(labels: Array) -> Array:
    backend = get_backend(labels)
    return backend.isnan(labels) if backend.is_float(labels) else labels < 0


def drop_ignored_samples(chunk: Chunk) -> Chunk:
    """Remove the samples that have no valid label. It waits for an accelerator."""
    backend, is_ignored = get_backend(chunk.labels), mark_ignored(chunk.labels)
    if is_ignored.ndim == 2:
        is_ignored = is_ignored[0] if len(is_ignored) == 1 else is_ignored.all(0)
    if not backend.to_scalar(is_ignored.any()):
        return chunk
    index = backend.nonzero(~is_ignored)
    return Chunk._make(None if array is None else backend.take(array, index) for array in chunk)


def expand_one_hot(labels: Array, class_count: int) -> Array:
    """Expand class indices to a ``(classes, n)`` mask."""
    backend = get_backend(labels)
    return backend.cast(backend.arange(class_count, labels), labels.dtype)[:, None] == labels


def split_into_blocks(data: ValidatedBatch, cost: float = 1) -> Iterator[ValidatedBatch]:
    """Split a large batch into blocks with at most two axes and small temporaries, of which a score needs `cost`."""
    scores = data.scores
    backend, cell_count = get_backend(scores), int(scores.nbytes // scores.itemsize * cost)
    if scores.ndim == 3 and backend.is_host:
        for index in range(len(scores)):
            yield from split_into_blocks(_select(data, index, index == 0), cost)
    elif cell_count > 2 * backend.block_size:
        step = max(1, backend.block_size * len(scores) // cell_count)
        for start in range(0, len(scores), step):
            yield join_planes(_select(data, slice(start, start + step), start == 0))
    else:
        yield join_planes(data)


def join_planes(data: ValidatedBatch) -> ValidatedBatch:
    """Return a batch with at most two axes."""
    if data.scores.ndim < 3:
        return data
    backend = get_backend(data.scores)

    def join(array: Array | None) -> Array | None:
        if array is None or array.ndim == 2:
            return None if array is None else array.reshape(-1)
        return backend.moveaxis(array, 1, 0).reshape(array.shape[1], -1).T

    joined: dict[str, Any] = {name: join(getattr(data, name)) for name in _PER_SAMPLE_FIELDS}
    return data._replace(**joined)


_PER_SAMPLE_FIELDS = ("scores", "labels", "weights", "distribution")


def _select(data: ValidatedBatch, index: int | slice, is_first: bool) -> ValidatedBatch:
    """Select some rows, or one sample's planes as rows."""
    arrays = {name: array for name in _PER_SAMPLE_FIELDS if (array := getattr(data, name)) is not None}
    selected = {name: array[index].T if isinstance(index, int) else array[index] for name, array in arrays.items()}
    return data._replace(**selected, invalid_count=data.invalid_count if is_first else None)
