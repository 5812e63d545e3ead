"""Centred moments of predictions and targets."""

from dataclasses import dataclass

import numpy as np

from trackmetrics.backends import Array, get_backend
from trackmetrics.inputs.batch import Batch
from trackmetrics.statistics.base import ArrayStatistic, Reduction, is_equal

# Rows of the value. Each pair has the entry of the predictions, then that of the targets.
WEIGHT, COVARIATION, SQUARED_ERROR, ABSOLUTE_ERROR = 0, 7, 8, 9
PIVOTS, MEANS, SQUARED_DEVIATIONS = slice(1, 3), slice(3, 5), slice(5, 7)


def pool_moments(counts: Array, means: Array, sums: Array) -> Array:
    """Return the `Moments` of one output from those of its blocks, which are on the last axis.

    `means` has two rows, and `sums` the five from `SQUARED_DEVIATIONS` on.
    """
    backend, total = get_backend(counts), counts.sum(0)[None]
    pivots = backend.take(means, counts.argmax(0)[None])
    deviations = means - pivots
    pooled_means = backend.vecdot(deviations, counts) / backend.clip(total, 1, np.inf)
    deviations -= pooled_means[:, None]
    weighted, sums = deviations * counts, sums.sum(1)
    sums[:2] += backend.vecdot(weighted, deviations)
    sums[2] += backend.vecdot(weighted[0], deviations[1])
    return backend.concatenate([total, pivots[:, 0], pooled_means, sums])[:, None]


@dataclass(frozen=True)
class Moments(ArrayStatistic):
    """Sums of each output in float64.

    Means are kept relative to a pivot, which is one of the data's own values. A large offset then costs no precision,
    and the squared deviations of a constant sum to exactly zero.
    """

    key = "moments"
    reduction = Reduction.MERGE
    is_count = False

    @property
    def shape(self) -> tuple[int, ...]:
        return 10, self.task.column_count

    def reduce(self, batch: Batch, is_logits: bool) -> Array:
        backend, is_valid = batch.backend, batch.is_valid
        moments = backend.full(self.shape, 0, backend.float64, batch.scores)
        pair = backend.full((2, *batch.scores.shape), 0, backend.float64, batch.scores)
        pair[0], pair[1] = batch.scores, batch.mask_invalid(batch.labels)
        errors = pair[0] - pair[1]
        moments[SQUARED_ERROR], moments[ABSOLUTE_ERROR] = batch.sum(errors * errors), batch.sum(abs(errors))
        if is_valid is None:
            moments[PIVOTS] = pair[:, :, 0]
            moments[WEIGHT] += batch.size if batch.weights is None else batch.weights.sum(-1)
        else:
            first_valid = backend.cast(is_valid, backend.int8).argmax(1)
            moments[PIVOTS] = pair[:, backend.arange(len(first_valid), first_valid), first_valid]
            moments[WEIGHT] = batch.count(is_valid)
        pair -= moments[PIVOTS][..., None]
        moments[MEANS] = batch.sum(pair) / (moments[WEIGHT] + (moments[WEIGHT] == 0))
        pair -= moments[MEANS][..., None]
        pair = batch.mask_invalid(pair)
        weighted = pair if batch.weights is None else pair * batch.weights
        moments[SQUARED_DEVIATIONS] = backend.vecdot(weighted, pair)
        moments[COVARIATION] = backend.vecdot(weighted[0], pair[1])
        return moments

    def merge(self, left: Array, right: Array) -> Array:
        """Apply the pairwise update of Chan, Golub and LeVeque."""
        backend, merged = get_backend(left), left + right
        result, left, right = (array.swapaxes(0, -2) for array in (merged, left, right))
        result[PIVOTS] = pivots = backend.where(left[WEIGHT] > 0, left[PIVOTS], right[PIVOTS])
        difference = (right[PIVOTS] - pivots) + (right[MEANS] - left[MEANS])
        step = difference * (right[WEIGHT] / (result[WEIGHT] + (result[WEIGHT] == 0)))
        result[MEANS] = left[MEANS] + step
        step *= left[WEIGHT]
        result[SQUARED_DEVIATIONS] += step * difference
        result[COVARIATION] += step[0] * difference[1]
        return merged

    def is_plausible(self, value: np.ndarray, target_weights: np.ndarray) -> bool:
        has_negative_sum = (value[SQUARED_DEVIATIONS] < 0).any() or (value[SQUARED_ERROR:] < 0).any()
        return not has_negative_sum and is_equal(value[WEIGHT], target_weights)
