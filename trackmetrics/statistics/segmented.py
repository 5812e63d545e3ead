"""Reduces a `SegmentedBatch` to statistics with a leading axis."""

from typing import Any

from trackmetrics.backends import Array
from trackmetrics.inputs.segmented import SegmentedBatch
from trackmetrics.statistics import moments
from trackmetrics.statistics.base import Statistic
from trackmetrics.statistics.samples import FIRST_COLUMN, SAMPLE_COUNT, SampleCounts, WeightTotals


def reduce_segments(statistic: Statistic[Any], batch: SegmentedBatch, is_logits: bool) -> Array | None:
    """Apply `Statistic.reduce` to each segment. All but three statistics reduce only through the batch's methods."""
    match statistic:
        case SampleCounts():
            return _count_samples(statistic, batch)
        case WeightTotals():
            return _sum_weights(batch)
        case moments.Moments():
            return _compute_moments(statistic, batch)
    return statistic.reduce(batch, is_logits)


def _mark_valid_targets(batch: SegmentedBatch) -> Array:
    if batch.is_valid is not None:
        return batch.is_valid.reshape(-1, batch.size)
    return batch.backend.broadcast_to(batch.segments >= 0, (batch.task.target_count, batch.size))


def _count_samples(statistic: SampleCounts, batch: SegmentedBatch) -> Array:
    """The score type and the invalid batches belong to the whole task, so their entries stay 0."""
    backend, is_valid, width = batch.backend, _mark_valid_targets(batch), batch.task.target_count
    counts = backend.full((batch.segment_count, *statistic.shape), 0, backend.int64, batch.segments)
    counts[:, FIRST_COLUMN : FIRST_COLUMN + width] = target_counts = batch.count_unweighted(is_valid)
    counts[:, SAMPLE_COUNT] = (target_counts if width == 1 else batch.count_unweighted(is_valid.any(0)[None]))[:, 0]
    if batch.task.kind != "plain" and not batch.has_indices and backend.may_be_true(batch.is_nan):
        counts[:, FIRST_COLUMN + width :] = batch.count_unweighted(batch.is_nan)
    return counts


def _sum_weights(batch: SegmentedBatch) -> Array | None:
    if batch.weights is None:
        return None
    backend, is_valid = batch.backend, _mark_valid_targets(batch)
    is_sample = is_valid.any(0)[None]
    counts = batch.count_unweighted(backend.concatenate([is_sample, is_valid]))
    weights = backend.concatenate([batch.count(is_sample, per_sample=True), batch.count(is_valid)], -1)
    return backend.stack([backend.cast(counts, backend.float64), weights], -2)


def _compute_moments(statistic: moments.Moments, batch: SegmentedBatch) -> Array:
    backend, segments, count, width = batch.backend, batch.segments, batch.segment_count, batch.task.column_count
    pair = batch.mask_invalid(backend.stack([backend.cast(x, backend.float64) for x in (batch.scores, batch.labels)]))
    value = backend.full((count, *statistic.shape), 0, backend.float64, segments)
    errors = pair[0] - pair[1]
    value[:, moments.SQUARED_ERROR], value[:, moments.ABSOLUTE_ERROR] = map(batch.sum, (errors * errors, abs(errors)))
    value[:, moments.WEIGHT] = batch.count(_mark_valid_targets(batch))
    # Any valid value of a segment serves as its pivot. The invalid ones are written to a spare segment.
    rows = batch.mask_invalid(backend.broadcast_to(segments, errors.shape), count)
    cells = (rows * 2 + backend.arange(2, rows)[:, None, None]) * width + backend.arange(width, rows)[:, None]
    pivots = backend.full(((count + 1) * 2 * width,), 0, backend.float64, segments)
    backend.put(pivots, cells.reshape(-1), pair.reshape(-1))
    value[:, moments.PIVOTS] = pivots.reshape(-1, 2, width)[:-1]
    pair -= pivots[cells]
    weights = value[:, None, moments.WEIGHT]
    value[:, moments.MEANS] = means = batch.sum(pair) / (weights + (weights == 0))
    pair -= backend.moveaxis(means[segments], 0, -1)
    value[:, moments.SQUARED_DEVIATIONS] = batch.sum(pair * pair)
    value[:, moments.COVARIATION] = batch.sum(pair[0] * pair[1])
    return value
