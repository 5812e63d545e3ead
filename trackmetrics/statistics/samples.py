"""The amount of data, which every task keeps."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from trackmetrics.backends import Array, get_backend
from trackmetrics.inputs.batch import Batch
from trackmetrics.statistics.base import ArrayStatistic, StatisticValues, is_at_most

SAMPLE_COUNTS_KEY, WEIGHT_TOTALS_KEY = "seen", "weights"
SAMPLE_COUNT, LOGIT_EVIDENCE, INVALID_BATCH_COUNT, FIRST_COLUMN = range(4)


@dataclass(frozen=True)
class SampleCounts(ArrayStatistic):
    """`SAMPLE_COUNT`, `LOGIT_EVIDENCE`, `INVALID_BATCH_COUNT`, then valid targets and NaN scores per target column.

    `LOGIT_EVIDENCE` is positive once a score has lain outside [0, 1], which makes all scores logits. It is looked for
    only if `detects_logits`.
    """

    detects_logits: bool = False
    key = SAMPLE_COUNTS_KEY

    @property
    def shape(self) -> tuple[int, ...]:
        return (FIRST_COLUMN + 2 * self.task.target_count,)

    def reduce(self, batch: Batch, is_logits: bool) -> Array:
        backend, is_valid, width = batch.backend, batch.is_valid, self.task.target_count
        has_scores = self.task.kind != "plain" and not batch.has_indices
        if is_valid is None:
            fields = np.array((batch.size, is_logits and has_scores, 0, batch.size, 0))
            counts = backend.from_host(fields if width == 1 else fields.repeat((1, 1, 1, width, width)), batch.labels)
        else:
            counts = backend.full(self.shape, 0, backend.int64, batch.labels)
            counts[FIRST_COLUMN : FIRST_COLUMN + width] = backend.count_true(is_valid.reshape(width, -1))
            counts[SAMPLE_COUNT] = counts[FIRST_COLUMN] if width == 1 else is_valid.any(0).sum()
            if is_logits and has_scores:
                counts[LOGIT_EVIDENCE:INVALID_BATCH_COUNT] += 1
        if batch.data.invalid_count is not None:
            counts[INVALID_BATCH_COUNT] = batch.data.invalid_count
        if not has_scores:
            return counts
        if backend.may_be_true(batch.is_nan):
            counts[FIRST_COLUMN + width :] = backend.count_true(batch.is_nan)
        if self.detects_logits and not is_logits:
            counts[LOGIT_EVIDENCE] = batch.find_logit_evidence()
        return counts

    def is_plausible(self, value: np.ndarray, target_weights: np.ndarray) -> bool:
        target_counts, nan_counts = value[FIRST_COLUMN:].reshape(2, -1)
        is_ordered = is_at_most(nan_counts, target_counts) and is_at_most(target_counts, value[SAMPLE_COUNT])
        is_complete = is_at_most(value[SAMPLE_COUNT], target_counts.sum())
        return value.dtype.kind == "i" and value.min() >= 0 and is_ordered and is_complete


@dataclass(frozen=True)
class WeightTotals(ArrayStatistic):
    """The samples, then the targets of each column, that came with weights: a row of counts and a row of weights."""

    key = WEIGHT_TOTALS_KEY
    is_optional = True

    @property
    def shape(self) -> tuple[int, ...]:
        return 2, 1 + self.task.target_count

    def reduce(self, batch: Batch, is_logits: bool) -> Array | None:
        if batch.weights is None:
            return None
        backend = batch.backend
        is_valid = (batch.weights > 0 if batch.is_valid is None else batch.is_valid).reshape(-1, batch.size)
        is_sample = is_valid.any(0)[None]
        counts = backend.concatenate([backend.count_true(is_sample), backend.count_true(is_valid)])
        weights = backend.concatenate([batch.count(is_sample, per_sample=True), batch.count(is_valid)], -1)
        return backend.stack([backend.cast(counts, backend.float64), weights], -2)


def stack_sample_counts(sample_count: Any, nan_count: Any, invalid_batch_count: Any, is_logits: bool) -> Array:
    """Return the `SampleCounts` of a task with one target, from arrays without axes."""
    counts = [sample_count, 0 * sample_count + is_logits, invalid_batch_count, sample_count, nan_count]
    return get_backend(sample_count).stack(counts)


def get_count(values: StatisticValues, index: int = SAMPLE_COUNT) -> int:
    """Return one entry of the `SampleCounts` in `values` on the host."""
    return values[SAMPLE_COUNTS_KEY].item(index) if SAMPLE_COUNTS_KEY in values else 0


def has_logit_evidence(values: StatisticValues) -> bool:
    """Whether `values` on the host have seen a score that is not a probability."""
    return get_count(values, LOGIT_EVIDENCE) > 0


def compute_total_weights(values: StatisticValues, target_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the total weight of the samples, and that of each target column. They are counts without weights."""
    counts = values[SAMPLE_COUNTS_KEY]
    samples, targets = counts[..., SAMPLE_COUNT], counts[..., FIRST_COLUMN : FIRST_COLUMN + target_count]
    if WEIGHT_TOTALS_KEY not in values:
        return samples, targets
    weighted_counts, weights = np.moveaxis(values[WEIGHT_TOTALS_KEY], -2, 0)
    return samples - weighted_counts[..., 0] + weights[..., 0], targets - weighted_counts[..., 1:] + weights[..., 1:]
