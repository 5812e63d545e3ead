"""Checks the values of an arranged batch. On the host a bad value raises; on an accelerator it voids its batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from trackmetrics.backends import NUMPY_BACKEND, Array, fused, get_backend
from trackmetrics.inputs.layout import DISTRIBUTION_TOLERANCE, ArrangedBatch
from trackmetrics.inputs.shapes import broadcast_to_target, squeeze_shape
from trackmetrics.inputs.task import Task

IGNORED_LABEL = -1
_ROUNDING_TOLERANCE = 1e-6


class ValidatedBatch(NamedTuple):
    """A batch that fits its task, in the layout of `ArrangedBatch`.

    Attributes:
        scores: May be a view of the caller's memory.
        labels: `IGNORED_LABEL`, or NaN in a regression, wherever the weight is 0: masked, ignored or padded.
        weights: Positive float64 weights in the shape of `labels`, or ``None`` if each is 1.
        half_dtype: The 16-bit type that the scores came in.
        invalid_count: The number of batches in this one that an accelerator found invalid, and so voided.
        has_raw_labels: Whether `labels` are still unchecked, for `BatchValidator.join` to check.
        distribution: The multiclass targets in the shape of `scores`, if they came as a distribution.
        logit_evidence: Nonzero if the scores were converted from pairs of logits.
    """

    scores: Array
    labels: Array
    weights: Array | None = None
    half_dtype: torch.dtype | None = None
    invalid_count: Array | None = None
    has_raw_labels: bool = False
    distribution: Array | None = None
    logit_evidence: Array | None = None


def is_outside_unit_interval(scores: Array, half_dtype: torch.dtype | None) -> Array:
    """Mark the `scores` that are not probabilities, allowing for rounding."""
    upper_tolerance = torch.finfo(half_dtype).eps if half_dtype else _ROUNDING_TOLERANCE
    return (scores < -_ROUNDING_TOLERANCE) | (scores > 1 + upper_tolerance)


def has_extreme_outside_unit_interval(scores: np.ndarray, half_dtype: torch.dtype | None) -> np.bool:
    """Reduce `is_outside_unit_interval` on the host, without temporaries."""
    low, high = np.fmin.reduce(scores, None), np.fmax.reduce(scores, None)
    return is_outside_unit_interval(low, half_dtype) | is_outside_unit_interval(high, half_dtype)  # type: ignore[return-value]


def void_invalid_batches(labels: Array, is_bad: Array, row_counts: Sequence[int]) -> tuple[Array, Array]:
    """Ignore all `labels` of each batch that has a bad one, among batches joined from `row_counts` rows. Count them."""
    backend = get_backend(labels)
    if len(row_counts) == 1:
        is_invalid = is_void = is_bad.reshape(1, -1).any(1)
    else:
        counts, is_bad_row = np.array(row_counts), is_bad.reshape(len(is_bad), -1).any(1)
        is_invalid = backend.sum_segments(is_bad_row, backend.from_host(counts.cumsum() - counts, is_bad)) > 0
        is_void = backend.repeat(is_invalid, counts).reshape(-1, *[1] * (labels.ndim - 1))
    return backend.where(is_void, IGNORED_LABEL, labels), backend.count_true(is_invalid[None])[0]


def is_unnormalized(sums: Array) -> Array:
    """Mark the `sums` over classes that no distribution has. A row of zeros predicts nothing, which is allowed."""
    return (abs(sums - 1) > DISTRIBUTION_TOLERANCE) & (sums != 0)


class _Violations:
    """Collects the checks of one batch."""

    def __init__(self) -> None:
        self.is_invalid: Array | None = None

    def check(self, is_bad: Array, values: Array, message: str) -> None:
        """Reject the batch if any of `is_bad` is true. `message` has a ``{}`` for the first such entry of `values`."""
        if not get_backend(is_bad).is_host:
            self.is_invalid = is_bad.any() if self.is_invalid is None else self.is_invalid | is_bad.any()  # type: ignore[assignment]
        elif is_bad.any():
            raise ValueError(message.format(repr(values[is_bad][0].item())))


@dataclass(frozen=True)
class BatchValidator:
    """Validates the batches of `task`.

    Attributes:
        logit_error: If scores must be probabilities, the reason and remedy for the error message.
        requires_normalization: Whether multiclass scores that must be probabilities must also sum to 1.
        defers_labels: Whether to leave the labels of a small batch on an accelerator to `join`, which checks many
            batches in as few kernels as one.
    """

    task: Task
    logit_error: str | None = None
    requires_normalization: bool = False
    defers_labels: bool = False

    @cached_property
    def _label_dtype_name(self) -> str:
        class_count = self.task.class_count
        return "int8" if class_count < 1 << 7 else "int16" if class_count < 1 << 15 else "int32"

    @cached_property
    def _clean_label_limit(self) -> int:
        return 0 if self.task.ignores_class else self.task.class_count

    def validate(self, batch: ArrangedBatch, half_dtype: torch.dtype | None, has_logit_pairs: bool) -> ValidatedBatch:
        """Check a batch whose scores came as `half_dtype`. `has_logit_pairs` is that of `LayoutHints`."""
        scores, target, mask, weights = batch
        kind, backend, violations = self.task.kind, get_backend(scores), _Violations()
        if kind == "plain":
            return _validate_plain(batch)
        if mask is not None or weights is not None:
            mask, weights = _validate_weights(mask, weights, violations)
        has_indices = kind == "multiclass" and scores.ndim == 1
        if not has_indices and not backend.is_float(scores):
            scores = _convert_to_float(scores)
        distribution = logit_evidence = None
        if kind == "regression":
            scores, labels = self._validate_real_targets(scores, target, mask)
        elif has_indices:
            scores = backend.cast(scores, backend.float32) if half_dtype else scores
            labels = self._validate_labels(target, mask, self.task.ignore_index, "target", violations)
            scores = self._validate_labels(scores, labels >= 0, None, "input, read as class indices,", violations)
        else:
            if kind == "multiclass" and target.ndim == scores.ndim:
                distribution = _validate_distribution(target, mask, violations)
                target = distribution.argmax(1)
            has_pairs = kind == "binary" and scores.ndim == 2
            is_plain = mask is None and distribution is None and not (has_pairs or self.logit_error)
            if is_plain and self.defers_labels and not backend.is_host:
                return ValidatedBatch(scores, target, None, half_dtype, None, True)
            labels = self._validate_labels(target, mask, self.task.ignore_index, "target", violations)
            if self.logit_error:
                self._require_probabilities(scores, labels, half_dtype, violations)
            if has_pairs:
                is_logits = has_logit_pairs or bool(self.task.from_logits)
                scores, logit_evidence = self._reduce_pairs(scores, labels, half_dtype, is_logits)
                half_dtype = None
        if violations.is_invalid is not None:
            labels = backend.where(violations.is_invalid, math.nan if kind == "regression" else IGNORED_LABEL, labels)
        return ValidatedBatch(
            scores, labels, weights, half_dtype, violations.is_invalid, False, distribution, logit_evidence
        )

    def join(self, batches: Sequence[ValidatedBatch]) -> ValidatedBatch:
        """Concatenate batches that have the same fields set, and finish their checks."""
        batch = batches[0]
        backend = get_backend(batch.labels)
        if len(batches) > 1:
            scores, labels, weights, _, invalid_counts, _, distributions, logit_evidence = zip(*batches)
            batch = ValidatedBatch(
                backend.concatenate(scores),
                backend.concatenate(labels),
                None if batch.weights is None else backend.concatenate(weights),
                batch.half_dtype,
                None if batch.invalid_count is None else backend.stack(invalid_counts).sum(),
                batch.has_raw_labels,
                None if batch.distribution is None else backend.concatenate(distributions),
                None if batch.logit_evidence is None else backend.stack(logit_evidence).sum(),
            )
        if not batch.has_raw_labels:
            return batch
        narrow, is_bad = self._narrow_labels(batch.labels, None, self.task.ignore_index)
        narrow, invalid_count = void_invalid_batches(narrow, is_bad, [len(part.labels) for part in batches])
        return batch._replace(labels=narrow, invalid_count=invalid_count, has_raw_labels=False)

    def count_stored_bytes(self, batch: ValidatedBatch) -> int:
        """Return the memory that storing the scores, labels and weights of `batch` takes."""
        scores, labels = batch.scores, batch.labels
        byte_count = scores.nbytes // scores.itemsize * 2 if batch.half_dtype else scores.nbytes
        if batch.has_raw_labels:
            return byte_count + labels.nbytes // labels.itemsize * np.dtype(self._label_dtype_name).itemsize
        return byte_count + labels.nbytes + (0 if batch.weights is None else batch.weights.nbytes)

    def convert_clean_targets(self, targets: np.ndarray) -> np.ndarray | None:
        """Return `targets` on the host as labels, or ``None`` if they need more than a check of range."""
        if self.task.kind == "regression":
            return targets if self.task.ignore_nan and targets.dtype.kind == "f" else None
        if not (targets.size and self._clean_label_limit):
            return None
        if targets.dtype is NUMPY_BACKEND.int64:
            unsigned = targets.view(np.uint64)  # Negative labels become huge, so one pass checks both limits.
            is_clean = unsigned.item(unsigned.argmax()) < self._clean_label_limit
        else:
            is_clean = targets.dtype.kind == "b"
        return targets.astype(self._label_dtype_name) if is_clean else None

    def _validate_labels(
        self, labels: Array, mask: Array | None, ignore_index: int | None, name: str, violations: _Violations
    ) -> Array:
        """Return a narrow copy of `labels`."""
        backend, class_count = get_backend(labels), self.task.class_count
        if backend.is_host and mask is None and (narrow := self.convert_clean_targets(labels)) is not None:
            return narrow
        narrow, is_bad = self._narrow_labels(labels, mask, ignore_index)
        if backend.may_be_true(is_bad):
            message = (
                f"{name} holds {{}}, but labels are whole numbers from 0 to {class_count - 1}; fix the labels, or "
                f"leave them out with mask= or ignore_index= (now {self.task.ignore_index})"
            )
            violations.check(is_bad, labels, message)
        return narrow

    @np.errstate(invalid="ignore")
    def _narrow_labels(self, labels: Array, mask: Array | None, ignore_index: int | None) -> tuple[Array, Array]:
        """Return `labels` in the narrowest type, with `IGNORED_LABEL` where they do not count, and the bad ones."""
        backend = get_backend(labels)
        is_float, dtype = backend.is_float(labels), getattr(backend, self._label_dtype_name)
        if fused.takes_labels(labels):
            codes = fused.encode_labels(labels, self.task.class_count, ignore_index, dtype)
            codes = codes if mask is None else backend.where(mask, codes, IGNORED_LABEL)
            return codes, codes < IGNORED_LABEL
        if not (backend.is_host or is_float):
            labels = backend.cast(labels, backend.int64)  # Torch wraps a scalar to the type that it is compared with.
        is_good = (labels >= 0) & (labels < self.task.class_count)
        if is_float:
            is_good &= labels == labels.round()
            if self.task.kind == "multilabel":
                mask = labels == labels if mask is None else mask & (labels == labels)
        if ignore_index is not None:
            mask = labels != ignore_index if mask is None else mask & (labels != ignore_index)
        is_valid, is_bad = (is_good, ~is_good) if mask is None else (mask & is_good, mask & ~is_good)
        # `IGNORED_LABEL` has all bits set, and this is several times faster than `where`.
        narrow = backend.cast(labels, dtype)
        return narrow | (backend.cast(is_valid, backend.int8) - 1), is_bad

    def _require_probabilities(
        self, scores: Array, labels: Array, half_dtype: torch.dtype | None, violations: _Violations
    ) -> None:
        is_valid = labels >= 0
        is_bad = is_outside_unit_interval(scores, half_dtype)
        is_bad &= is_valid if labels.ndim == scores.ndim else is_valid[:, None]
        violations.check(is_bad, scores, f"input holds {{}}, but {self.logit_error}")
        if self.requires_normalization and self.task.kind == "multiclass":
            sums = scores.sum(1)
            message = f"the probabilities of a sample sum to {{}}, not 1, but {self.logit_error}"
            violations.check(is_unnormalized(sums) & is_valid, sums, message)

    @np.errstate(all="ignore")
    def _reduce_pairs(
        self, pairs: Array, labels: Array, half_dtype: torch.dtype | None, is_logits: bool
    ) -> tuple[Array, Array]:
        """Return the positive class's score from ``(n, 2)`` binary scores, and whether they were logits."""
        backend = get_backend(pairs)
        wide = backend.cast(pairs, backend.float64)
        if is_logits or self.logit_error:
            evidence = backend.full((1,), is_logits, backend.int8, pairs)[0] > 0
        else:
            tolerance = 2 * torch.finfo(half_dtype).eps if half_dtype else 1e-3
            is_improper = is_outside_unit_interval(pairs, half_dtype).any(1) | (abs(wide.sum(1) - 1) > tolerance)
            evidence = (is_improper & (labels >= 0)).any()
        log_odds = backend.where(wide[:, 1] == wide[:, 0], 0.0, wide[:, 1] - wide[:, 0])
        probabilities = backend.where(backend.isnan(log_odds), math.nan, backend.clip(wide[:, 1], 0, 1))
        scores = backend.where(evidence, log_odds, probabilities)
        return scores if pairs.itemsize == 8 else backend.cast(scores, backend.float32), evidence

    def _validate_real_targets(self, scores: Array, target: Array, mask: Array | None) -> tuple[Array, Array]:
        backend = get_backend(scores)
        if not backend.is_float(target):
            target = _convert_to_float(target)
        if not self.task.ignore_nan:
            is_missing = backend.isnan(target)
            scores, target = backend.where(is_missing, math.nan, scores), backend.where(is_missing, 0.0, target)
        return scores, target if mask is None else backend.where(mask, target, math.nan)


def _validate_weights(mask: Array | None, weights: Array | None, violations: _Violations) -> tuple[Array, Array | None]:
    """Return a boolean mask that also excludes the weights of 0, and the other weights in float64."""
    if mask is not None and not get_backend(mask).is_bool(mask):
        message = (
            "mask holds {}, but it takes only true or 1 (count) and false or 0 (skip); weights go in sample_weight="
        )
        violations.check((mask != 0) & (mask != 1), mask, message)
        mask = mask != 0
    if weights is None:
        assert mask is not None
        return mask, None
    backend = get_backend(weights)
    is_bad = ~((weights >= 0) & (weights < math.inf))
    violations.check(
        is_bad if mask is None else is_bad & mask,
        weights,
        "sample_weight holds {}, but it must be finite and at least 0",
    )
    mask = weights > 0 if mask is None else mask & (weights > 0)
    return mask, backend.where(mask & ~is_bad, backend.cast(weights, backend.float64), 1.0)


def _validate_distribution(target: Array, mask: Array | None, violations: _Violations) -> Array:
    backend = get_backend(target)
    distribution = backend.copy(target) if backend.is_float(target) else backend.cast(target, backend.float32)
    sums = distribution.sum(1)
    is_bad = ~((abs(sums - 1) <= DISTRIBUTION_TOLERANCE) & (backend.amin(distribution, 1) >= 0))
    message = (
        "target has the shape of input, so it must be one-hot or a distribution over the classes, but a sample sums "
        "to {} or has a negative entry; leave it out with mask=, or use multilabel metrics"
    )
    violations.check(is_bad if mask is None else is_bad & mask, sums, message)
    return distribution


def _validate_plain(batch: ArrangedBatch) -> ValidatedBatch:
    """Check the tensors of a callable without a task. Masked rows are removed, which waits for an accelerator."""
    input, target = (array[None] if array.ndim == 0 else array for array in batch[:2])
    if input.ndim != target.ndim and squeeze_shape(input.shape) == squeeze_shape(target.shape):
        shape = min(input.shape, target.shape, key=len)
        input, target = input.reshape(shape), target.reshape(shape)
    if len(input) != len(target):
        raise ValueError(f"input has shape {tuple(input.shape)} and target {tuple(target.shape)}; axis 0 must match")
    per_target = {"mask": batch.mask, "sample_weight": batch.sample_weight}
    given = {name: array for name, array in per_target.items() if array is not None}
    if not given:
        return ValidatedBatch(input, target)
    for name, array in given.items():
        if not array.shape == input.shape[: array.ndim] == target.shape[: array.ndim]:
            raise ValueError(f"{name} has shape {tuple(array.shape)}, which does not lead input's {tuple(input.shape)}")
    shape = max((tuple(array.shape) for array in given.values()), key=len)
    given = {name: broadcast_to_target(array, name, shape) for name, array in given.items()}
    violations = _Violations()
    mask, weights = _validate_weights(given.get("mask"), given.get("sample_weight"), violations)
    if violations.is_invalid:
        raise ValueError("mask must hold only 0 and 1, and sample_weight must be finite and at least 0")
    return ValidatedBatch(input[mask], target[mask], None if weights is None else weights[mask])


def _convert_to_float(array: Array) -> Array:
    backend = get_backend(array)
    return backend.cast(array, backend.float64 if array.itemsize > 2 else backend.float32)
