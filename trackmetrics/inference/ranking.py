"""The rankings of bootstrap replicates, which reweight one sort of the data."""

from collections.abc import Callable, Sequence

import numpy as np

from trackmetrics.backends import Array
from trackmetrics.statistics.levels import ScoreLevels
from trackmetrics.statistics.ranking import Ranking, Term
from trackmetrics.statistics.sweep import Sweep


class RankingCells:
    """The sets of samples that no metric of one ranking tells apart.

    They are the positives of each score, then the negatives of each such score and of each run between two of them.

    Attributes:
        levels: The ranking, with each run of negatives as one level.
        counts: The weight of each cell.
    """

    def __init__(self, levels: ScoreLevels) -> None:
        has_positives = levels.positives > 0
        is_first, is_last = has_positives.copy(), has_positives.copy()
        is_first[1:] |= has_positives[:-1]
        is_last[:-1] |= has_positives[1:]
        is_first[:1] = is_last[-1:] = True
        starts = np.flatnonzero(is_first)
        self.levels = levels = ScoreLevels(
            levels.lows[is_last],
            levels.highs[starts],
            *(np.add.reduceat(weights, starts) for weights in (levels.negatives, levels.positives)),
        )
        self._positive_levels, self._negative_levels = (
            np.flatnonzero(levels.positives),
            np.flatnonzero(levels.negatives),
        )
        self.counts = np.append(levels.positives[self._positive_levels], levels.negatives[self._negative_levels])
        self._negative_ends = self._negative_levels.searchsorted(self._positive_levels, "right")
        self._tied_groups = np.flatnonzero(levels.negatives[self._positive_levels])

    def find_cells(self, values: np.ndarray, is_negative: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
        """Return the cell of each sample, or the number of cells for an ignored one."""
        level_count, group_count = len(self.levels.lows), len(self._positive_levels)
        levels = (level_count - 1 - self.levels.highs[::-1].searchsorted(values)).clip(0)
        cells = np.full(len(values), len(self.counts))
        cells[is_positive] = np.cumulative_sum(self.levels.positives > 0, dtype=int)[levels[is_positive]] - 1
        cells[is_negative] = (
            np.cumulative_sum(self.levels.negatives > 0, dtype=int)[levels[is_negative]] + group_count - 1
        )
        return cells

    def split(self, totals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the positive and the negative cells of ``(replicates, cells)`` `totals`."""
        return totals[:, : len(self._positive_levels)], totals[:, len(self._positive_levels) :]

    def create_sweep(self, column: int, totals: np.ndarray) -> Sweep:
        size, negatives = self.split(totals)
        tp = size.cumsum(1)
        fp = np.cumulative_sum(negatives, axis=1, include_initial=True).take(self._negative_ends, 1)
        tied: Array | int = 0
        if len(self._tied_groups):
            tied = np.zeros(size.shape)
            tied[:, self._tied_groups] = negatives[:, self._negative_ends[self._tied_groups] - 1]
        return _ReplicateSweep(np.array([column]), np.array([0, size.shape[1]]), size, tied, tp, tp, fp)

    def create_levels(self, totals: np.ndarray) -> ScoreLevels:
        positives, negatives = np.zeros((2, len(totals), len(self.levels.lows)))
        positives[:, self._positive_levels], negatives[:, self._negative_levels] = self.split(totals)
        return self.levels._replace(negatives=negatives, positives=positives)


class _ReplicateSweep(Sweep):
    """One column's sweep with the replicates on a first axis. A replicate may have no positive in a group."""

    def sum_by_column(self, values: Array) -> np.ndarray:
        sums = values.sum(1)
        if len(undefined := np.flatnonzero(np.isnan(sums))):  # An empty group at the top has a precision of 0/0.
            sums[undefined] = np.nansum(values[undefined], 1)
        return sums

    def update_maxima(self, maxima: np.ndarray, values: Array) -> None:
        maxima[:, self.columns[0]] = np.fmax.reduce(values, 1, initial=0)

    def broadcast(self, values: np.ndarray) -> Array:
        return values[:, self.columns]


class ReplicateRanking(Ranking):
    """The replicates of `ranking` on a first axis. A column's `positives` and `negatives` are set as it is read.

    Args:
        resample: Returns the cells of a column, and their ``(replicates, cells)`` weights.
    """

    def __init__(
        self, ranking: Ranking, replicate_count: int, resample: Callable[[int], tuple[RankingCells, np.ndarray]]
    ) -> None:
        self.task, self.is_logits, self._resample = ranking.task, ranking.is_logits, resample
        self._columns = np.flatnonzero(ranking.positives).tolist()
        self.positives, self.negatives = np.zeros((2, replicate_count, len(ranking.positives)))

    def sum_terms(self, terms: Sequence[Term], tie_fraction: float = 0.5) -> np.ndarray:
        totals = np.zeros((len(terms), *self.positives.shape))
        for column in self._columns:
            cells, weights = self._read_column(column)
            sweep = cells.create_sweep(column, weights)
            totals[..., column] = [sweep.sum_by_column(term(sweep)) for term in terms]
        return totals

    def list_levels(self, column: int) -> ScoreLevels:
        cells, weights = self._read_column(column)
        return cells.create_levels(weights)

    def _read_column(self, column: int) -> tuple[RankingCells, np.ndarray]:
        cells, weights = self._resample(column)
        self.positives[:, column], self.negatives[:, column] = (part.sum(1) for part in cells.split(weights))
        return cells, weights
