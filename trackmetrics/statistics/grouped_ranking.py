"""The exact ranking of each group's scores, from one sort per column with the group in the key."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trackmetrics.backends import NUMPY_BACKEND
from trackmetrics.inputs.batch import Chunk
from trackmetrics.inputs.task import Task
from trackmetrics.statistics.correlation import RankSums, compute_midranks, stack_points
from trackmetrics.statistics.keys import compute_ascending_keys
from trackmetrics.statistics.ranking import Ranking, RankingOptions, Term
from trackmetrics.statistics.softmax import compute_ranking_keys
from trackmetrics.statistics.sweep import Sweep


class SegmentedScores(NamedTuple):
    """Stored scores on the host, and the index of each sample's group among `group_count`."""

    chunk: Chunk
    groups: np.ndarray
    group_count: int


class _Column(NamedTuple):
    """The valid cells of one ranking. `values` increase as the scores decrease."""

    values: np.ndarray
    is_positive: np.ndarray
    groups: np.ndarray
    weights: np.ndarray | None


class GroupedRanking(Ranking):
    """`positives` and `negatives` have the shape ``(groups, columns)``, which a sweep's columns index flatly."""

    def __init__(self, task: Task, scores: SegmentedScores, is_logits: bool, options: RankingOptions) -> None:
        self.task, self.is_logits, self._scores, self._options = task, is_logits, scores, options
        self._width = 1 if options.pooled_columns else task.column_count
        self.positives, self.negatives = np.zeros((2, scores.group_count, self._width))

    def sum_terms(self, terms: Sequence[Term], tie_fraction: float = 0.5) -> np.ndarray:
        """It also fills in `positives` and `negatives`, each column before its terms."""
        totals = np.zeros((len(terms), self.positives.size))
        for sweep in self.sweep_columns():
            totals[:, sweep.columns] = [sweep.sum_by_column(term(sweep)) for term in terms]
        return totals.reshape(len(terms), *self.positives.shape)

    def sweep_columns(self) -> Iterator[Sweep]:
        """Yield the sweep of each column that has positives, over all groups."""
        values, pooled_columns = self._scores.chunk.scores, self._options.pooled_columns
        if self.task.kind == "multiclass" and self.is_logits:
            values = -compute_ranking_keys(values.astype(np.float64))
        for index in range(self._width):
            parts = [self._select_column(values, column) for column in pooled_columns or (index,)]
            joined = (None if arrays[0] is None else np.concatenate(arrays) for arrays in zip(*parts))
            column = parts[0] if len(parts) == 1 else _Column._make(joined)
            if len(column.values) and (sweep := self._sweep(column, index)):
                yield sweep

    def _select_column(self, values: np.ndarray, index: int) -> _Column:
        (_, labels, weights), groups, _ = self._scores
        if self.task.kind == "multiclass":
            return _Column(-values[index], labels == index, groups, weights)
        is_positive = labels[index] == (not self._options.swaps_labels)
        column = _Column(-values[index], is_positive, groups, None if weights is None else weights[index])
        if (is_valid := labels[index] >= 0).all():
            return column
        return _Column._make(None if array is None else array[is_valid] for array in column)

    def _sweep(self, column: _Column, index: int) -> Sweep | None:
        """A key has the group, then the score as a signed 32-bit number, then the label."""
        keys = np.left_shift(column.groups, 32, dtype=np.int64)
        keys += compute_ascending_keys(column.values[None])[0]
        keys += keys
        keys |= column.is_positive
        if column.weights is None:
            keys.sort()
        else:
            keys, weights = (array[0] for array in NUMPY_BACKEND.sort_pairs(keys[None], column.weights[None]))
        bounds = keys.searchsorted((2 * np.arange(self._scores.group_count + 1) - 1) << 32)
        is_positive = (keys.astype(np.int8) & 1).view(bool)
        positions = is_positive.nonzero()[0]
        positive_bounds, positive_keys = positions.searchsorted(bounds), keys.take(positions)
        # Within a tie the negatives sort first, so it ends with its last positive.
        lasts = np.append(positive_keys[1:] != positive_keys[:-1], len(positions) > 0).nonzero()[0]
        ends, tie_keys, size = positions.take(lasts) + 1, positive_keys.take(lasts), np.diff(lasts, prepend=-1)
        first_positives = ends - size
        tie_starts, mixed = first_positives.copy(), (keys[first_positives - 1] == tie_keys - 1).nonzero()[0]
        tie_starts[mixed] = keys.searchsorted(tie_keys.take(mixed) - 1)
        starts = lasts.searchsorted(positive_bounds)
        if column.weights is None:
            positives = np.diff(positive_bounds)
            negatives, tied = np.diff(bounds) - positives, first_positives - tie_starts
            tp = lasts - (positive_bounds[:-1] - 1.0).repeat(np.diff(starts))
            fp = ends - tp
            fp -= bounds[:-1].repeat(np.diff(starts))
        else:
            positive_sums, positives = _accumulate_by_group(weights * is_positive, bounds)
            negative_sums, negatives = _accumulate_by_group(weights * ~is_positive, bounds)
            tp, fp = positive_sums.take(ends - 1), negative_sums.take(ends - 1)
            size = np.add.reduceat(weights.take(positions), lasts + 1 - size) if len(lasts) else tp
            tied = (fp - negative_sums.take(tie_starts) + weights.take(tie_starts)) * (tie_starts < first_positives)
        self.positives[:, index], self.negatives[:, index] = positives, negatives
        present = np.diff(starts).nonzero()[0]
        starts = np.append(starts.take(present), len(lasts))
        return Sweep(present * self._width + index, starts, size, tied, tp, tp, fp) if len(present) else None


def _accumulate_by_group(weights: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the running sums of `weights` within each group, and each group's total.

    The sum returns to zero after each group, so that earlier groups cost a light one no precision.
    """
    present = np.diff(bounds).nonzero()[0]
    starts, totals = bounds.take(present), np.zeros(len(bounds) - 1)
    totals[present] = np.add.reduceat(weights, starts)
    sums = np.insert(weights, starts, np.append(0, -totals.take(present[:-1]))).cumsum()
    resets = starts + np.arange(len(starts))
    return np.delete(sums, resets) - sums.take(resets).repeat(np.diff(starts, append=len(weights))), totals


def compute_grouped_rank_sums(task: Task, scores: SegmentedScores) -> RankSums:
    """Apply `compute_rank_sums` to each group. The results have the shape ``(groups, outputs)``."""
    (values, weights), (_, groups, group_count) = stack_points(scores.chunk), scores
    sums, width = np.zeros((3, group_count, task.column_count)), task.column_count
    for output in range(width):
        valid = weights[output].nonzero()[0]
        valid_groups, valid_weights = groups.take(valid).astype(np.int64), weights[output].take(valid)
        totals = np.bincount(valid_groups, valid_weights, group_count).take(valid_groups)
        # A power of two brings each group's total weight close to 1, without rounding.
        scaled = np.ldexp(valid_weights, -np.frexp(totals)[1])
        first, second = (
            _centre_ranks(values[row].take(valid), valid_groups, scaled, group_count)
            for row in (output, width + output)
        )
        products = first * second, first * first, second * second
        sums[..., output] = [np.bincount(valid_groups, scaled * product, group_count) for product in products]
    return RankSums(*sums)


def _centre_ranks(values: np.ndarray, groups: np.ndarray, weights: np.ndarray, group_count: int) -> np.ndarray:
    keys = (groups << 32) + compute_ascending_keys(values[None])
    midranks, ranks, pivots = compute_midranks(keys, weights[None]), np.empty(len(values)), np.zeros(group_count)
    ranks[midranks.order[0]] = midranks.doubled_ranks[0]
    pivots[groups] = ranks
    ranks -= pivots.take(groups)  # The ranks of a constant group become exactly zero.
    means = np.bincount(groups, ranks * weights, group_count) / np.bincount(groups, weights, group_count)
    return ranks - means.take(groups)
