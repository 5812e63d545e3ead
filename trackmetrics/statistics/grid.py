"""The sketch of pairs of numbers that serves Spearman's correlation in stream mode.

Each axis is cut into bins of about equal weight, so no scale, skew or outlier can take the bins from the bulk of the
data. A bin stands at its mean, and is moved as a whole when the bins are cut again. So the result, unlike that of a
`Histogram`, depends slightly on how the data was ordered and merged. Reading changes nothing, which keeps ranks equal.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from trackmetrics.backends import Array, copy_to_host, get_backend
from trackmetrics.inputs.batch import Chunk
from trackmetrics.statistics import sketches
from trackmetrics.statistics.correlation import RankSums, compute_centred_ranks, compute_midranks, stack_points
from trackmetrics.statistics.scores import StoredScores, count_scores
from trackmetrics.statistics.sketches import Sketch, SketchValue


class Grid(NamedTuple):
    """The bins of each output's predictions, then of its targets, and for each output the weights of their `pairs`."""

    means: Array
    weights: Array
    pairs: Array


@dataclass(frozen=True)
class JointSketch(Sketch[Grid]):
    """A `Grid` of predictions against targets."""

    key = "grid"

    @property
    def bin_count(self) -> int:
        """The number of bins on each axis."""
        return max(4, min(512, math.isqrt(sketches.MAX_CELLS // self.task.column_count)))

    def get_pending_limit(self, has_table: bool, for_reading: bool) -> float:
        return math.inf if for_reading else sketches.MAX_EXACT_SCORES // (8 if has_table else 1)

    def add_to_table(self, table: Grid | None, chunk: Chunk) -> Grid:
        values, weights = _join_points(table, chunk)
        bins, means, bin_weights = _cut_into_bins(values, weights, self.bin_count)
        first_new, output_count = self.bin_count if table else 0, self.task.column_count
        new_bins = bins[:, first_new:]
        pairs = self._count_pairs(new_bins[:output_count], new_bins[output_count:], weights[:output_count, first_new:])
        return Grid(means, bin_weights, pairs + self._move_pairs(table, bins[:, :first_new]) if table else pairs)

    def merge_tables(self, left: Grid, right: Grid) -> Grid:
        values, weights = (get_backend(left.means).concatenate(arrays, 1) for arrays in zip(left[:2], right[:2]))
        bins, means, weights = _cut_into_bins(values, weights, size := self.bin_count)
        return Grid(means, weights, self._move_pairs(left, bins[:, :size]) + self._move_pairs(right, bins[:, size:]))

    def rebuild_table(self, table: Any) -> Grid:
        return Grid(*table)

    def compute_rank_sums(self, value: SketchValue[Grid]) -> RankSums:
        """Rank a value that has a table, with the values in each bin taken as tied."""
        pending, (grid,) = copy_to_host(value)
        output_count, size = self.task.column_count, self.bin_count
        values, weights = (
            _join_points(grid, StoredScores(self.task).join(pending)) if count_scores(pending) else grid[:2]
        )
        ranks = compute_centred_ranks(values, weights)
        first, second, squares = ranks[:output_count], ranks[output_count:], np.vecdot(weights * ranks, ranks)
        covariation = np.vecdot(first[:, :size], (grid.pairs @ second[:, :size, None])[..., 0])
        covariation += np.vecdot(first[:, size:] * weights[:output_count, size:], second[:, size:])
        return RankSums(covariation, squares[:output_count], squares[output_count:])

    def list_weighted_pairs(self, value: SketchValue[Grid], output: int) -> Chunk:
        """Return the occupied cells of one output of a value that has a table, as weighted samples."""
        pending, (grid,) = copy_to_host(value)
        if count_scores(pending):
            grid = self.add_to_table(grid, StoredScores(self.task).join(pending))
        rows, columns = grid.pairs[output].nonzero()
        predictions, targets = grid.means[output], grid.means[self.task.column_count + output]
        return Chunk(predictions[rows], targets[columns], grid.pairs[output, rows, columns])

    def _move_pairs(self, grid: Grid, bins: Array) -> Array:
        return self._count_pairs(bins[: len(grid.pairs), :, None], bins[len(grid.pairs) :, None, :], grid.pairs)

    def _count_pairs(self, rows: Array, columns: Array, weights: Array) -> Array:
        backend, output_count, size = get_backend(rows), self.task.column_count, self.bin_count
        outputs = backend.arange(output_count, rows).reshape(-1, *[1] * (rows.ndim - 1))
        cells = ((outputs * size + rows) * size + columns).reshape(-1)
        return backend.bincount(cells, output_count * size * size, weights.reshape(-1)).reshape(-1, size, size)


def _join_points(grid: Grid | None, chunk: Chunk) -> tuple[Array, Array]:
    """Return the values and weights of the bins of `grid`, if any, followed by those of single samples."""
    backend, (values, weights) = get_backend(chunk.scores), stack_points(chunk)
    if grid is None:
        return values, weights
    return backend.concatenate([grid.means, values], 1), backend.concatenate([grid.weights, weights], 1)


def _cut_into_bins(values: Array, weights: Array, bin_count: int) -> tuple[Array, Array, Array]:
    """Cut each row of weighted points into bins. Return each point's bin, and the bins' means and weights."""
    backend, row_count, flat_values = get_backend(values), len(values), values.reshape(-1)
    order, running_weights, doubled_ranks = compute_midranks(values, weights)
    totals = weights.sum(1)[:, None]
    ordered_bins = backend.cast(doubled_ranks * (bin_count / 2 / (totals + (totals == 0))), backend.int64)
    bins = backend.full(flat_values.shape, 0, backend.int64, values)
    backend.put(bins, order.reshape(-1), backend.clip(ordered_bins, 0, bin_count - 1).reshape(-1))
    bins = bins.reshape(values.shape)
    cells = (bins + backend.arange(row_count, bins)[:, None] * bin_count).reshape(-1)
    bin_weights = backend.bincount(cells, row_count * bin_count, weights.reshape(-1))
    middles = backend.searchsorted(running_weights.reshape(-1), bin_weights.cumsum(0) - bin_weights / 2)
    # The mean is taken around the median, so that a bin of equal values keeps exactly that value.
    medians = flat_values[order.reshape(-1)[backend.clip(middles, 0, len(flat_values) - 1)]]
    offsets = (flat_values - medians[cells]) * weights.reshape(-1)
    offset_sums = backend.bincount(cells, row_count * bin_count, backend.where(abs(offsets) < math.inf, offsets, 0))
    means = medians + offset_sums / (bin_weights + (bin_weights == 0))
    return bins, means.reshape(row_count, bin_count), bin_weights.reshape(row_count, bin_count)
