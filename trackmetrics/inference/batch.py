"""A batch whose sums have a leading axis of bootstrap replicates."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trackmetrics.backends import Array
from trackmetrics.inference.poisson import CellIndex
from trackmetrics.inputs.batch import Batch, Chunk
from trackmetrics.inputs.task import Task
from trackmetrics.inputs.validation import ValidatedBatch
from trackmetrics.statistics import moments
from trackmetrics.statistics.base import Statistic
from trackmetrics.statistics.losses import select_summary_fields


def convert_to_batch(chunk: Chunk) -> ValidatedBatch:
    """Undo the layout of `Batch.chunk`, for scores on the host of at least 32 bits."""
    scores, labels = (np.moveaxis(array, -1, 0) for array in chunk[:2])
    return ValidatedBatch(scores, labels, None if chunk.weights is None else chunk.weights.T)


class ReplicateBatch(Batch):
    """Samples that each replicate has as often as the ``(samples, replicates)`` `counts` say, for `statistics`."""

    def __init__(self, task: Task, chunk: Chunk, counts: np.ndarray, statistics: Sequence[Statistic[Any]]) -> None:
        super().__init__(task, convert_to_batch(chunk), summary=select_summary_fields(statistics))
        self.counts = counts

    def count(self, mask: Array, per_sample: bool = False) -> Array:
        return self._sum_replicates(mask, self.sample_weights if per_sample else self.weights)

    def sum(self, values: Array) -> Array:
        return self._sum_replicates(self.mask_invalid(values), self.weights)

    def histogram(self, index: Array, size: int, values: Array | None = None) -> Array:
        if self.weights is not None:
            values = self.weights if values is None else values * self.weights
        weights = None if values is None else np.broadcast_to(values, index.shape).ravel()
        return CellIndex(self.mask_invalid(index, size).ravel(), size, self.size, weights).sum_cells(self.counts)

    def count_targets(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the numbers and the weights of the samples, then of each column's targets, on the last axis."""
        is_valid = np.ones(self.labels.shape, bool) if self.is_valid is None else self.is_valid
        is_valid = is_valid.reshape(-1, self.size)
        counts = self._sum_replicates(np.concatenate([is_sample := is_valid.any(0)[None], is_valid]), None)
        if self.weights is None:
            return counts, counts
        return counts, np.concatenate([self.count(is_sample, per_sample=True), self.count(is_valid)], -1)

    def compute_moments(self, original: np.ndarray) -> np.ndarray:
        """Return the `Moments` of each replicate, from sums around the means of the `original` ones."""
        pair = np.array([self.scores, self.labels], np.float64)
        errors, centres = pair[0] - pair[1], original[moments.PIVOTS] + original[moments.MEANS]
        pair -= centres[..., None]
        result = np.zeros((self.counts.shape[1], *original.shape))
        result[:, moments.WEIGHT] = weights = self.sum(np.ones(errors.shape))
        result[:, moments.SQUARED_ERROR], result[:, moments.ABSOLUTE_ERROR] = self.sum(errors**2), self.sum(abs(errors))
        sums, squares = self.sum(pair), self.sum(pair * pair)
        result[:, moments.PIVOTS], result[:, moments.MEANS] = centres, (means := sums / weights[:, None])
        deviations = squares - sums * means
        # A constant must give exactly zero, despite rounding.
        result[:, moments.SQUARED_DEVIATIONS] = np.where(deviations > 1e-12 * squares, deviations, 0)
        covariation = self.sum(pair[0] * pair[1]) - sums[:, 0] * means[:, 1]
        result[:, moments.COVARIATION] = np.where(result[:, moments.SQUARED_DEVIATIONS].all(1), covariation, 0)
        return result

    def _sum_replicates(self, values: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
        weighted = np.asarray(values if weights is None else values * weights, np.float64)
        return np.moveaxis(weighted @ self.counts, -1, 0)
