"""A batch whose reductions keep its segments, such as groups or images, apart."""

import math

from trackmetrics.backends import Array
from trackmetrics.inputs.batch import Batch
from trackmetrics.inputs.summary import SummaryFields
from trackmetrics.inputs.task import Task
from trackmetrics.inputs.validation import ValidatedBatch


class SegmentedBatch(Batch):
    """`count`, `sum` and `histogram` get a leading axis of `segment_count`. `segments` indexes it by sample."""

    def __init__(
        self, task: Task, data: ValidatedBatch, segments: Array, segment_count: int, fields: SummaryFields
    ) -> None:
        super().__init__(task, data, False, False, fields)
        self.segments, self.segment_count = segments, segment_count

    def count(self, mask: Array, per_sample: bool = False) -> Array:
        weights = self.sample_weights if per_sample else self.weights
        return self.count_unweighted(mask) if weights is None else self.sum_unweighted(mask * weights)

    def sum(self, values: Array) -> Array:
        values = self.mask_invalid(self.backend.cast(values, self.backend.float64))
        return self.sum_unweighted(values if self.weights is None else values * self.weights)

    def histogram(self, index: Array, size: int, values: Array | None = None) -> Array:
        sums = super().histogram(index + self.segments * (size + 1), self.segment_count * (size + 1), values)
        return sums.reshape(self.segment_count, size + 1)[:, :-1]

    def count_unweighted(self, mask: Array) -> Array:
        """Count where a ``(rows, n)`` `mask` is true, in the shape ``(segments, rows)``."""
        cells = self._compute_cells(len(mask)) * 2
        cells += mask
        counts = self.backend.bincount(cells.reshape(-1), 2 * self.segment_count * len(mask))
        return counts[1::2].reshape(self.segment_count, len(mask))

    def sum_unweighted(self, values: Array) -> Array:
        """Sum `values` over their last axis, with the segments on a new first axis."""
        row_count = math.prod(values.shape[:-1])
        cells = self._compute_cells(row_count).reshape(-1)
        sums = self.backend.bincount(cells, self.segment_count * row_count, values.reshape(-1))
        return sums.reshape(self.segment_count, *values.shape[:-1])

    def _compute_cells(self, row_count: int) -> Array:
        if row_count == 1:
            return self.segments[None]
        return self.segments * row_count + self.backend.arange(row_count, self.segments)[:, None]
