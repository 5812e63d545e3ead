"""The bootstrap of unweighted counts, which needs no stored samples.

The samples of one cell, such as the false positives, are interchangeable, so one Poisson draw stands for all of them.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from trackmetrics.functional.counting import Accuracy, BalancedAccuracy, Recall, multilabel_exact_match
from trackmetrics.functional.decisions import CountMetric
from trackmetrics.functional.formula import Formula
from trackmetrics.functional.ordering import OrderFormula, create_ranking
from trackmetrics.functional.ranking import binned_auprc
from trackmetrics.functional.view import StatisticView
from trackmetrics.inference.batch import ReplicateBatch
from trackmetrics.inference.poisson import draw_cell_counts
from trackmetrics.inference.ranking import RankingCells, ReplicateRanking
from trackmetrics.inference.replicates import ReplicateView, evaluate_blocks, split_replicates
from trackmetrics.inputs.batch import Chunk
from trackmetrics.statistics.correlation import RankSums
from trackmetrics.statistics.counts import Confusion
from trackmetrics.statistics.ranking import Ranking, RankingOptions
from trackmetrics.statistics.samples import WEIGHT_TOTALS_KEY

_BLOCK_SIZE = 1 << 17  # The numbers in one block of replicates, which then stays in the cache.


def can_resample_cells(formula: Formula, view: StatisticView) -> bool:
    """Whether the cells are disjoint sets of samples that determine the metric. The columns of a sample are not."""
    if WEIGHT_TOTALS_KEY in view.values:
        return False
    if isinstance(formula, CountMetric) and formula.multiclass:
        return _uses_confusion(formula, view) or isinstance(formula, Accuracy | Recall | BalancedAccuracy)
    if isinstance(formula, CountMetric | OrderFormula | binned_auprc):
        return view.task.column_count == 1 or formula.result_columns is not None
    return isinstance(formula, multilabel_exact_match)


def resample_cells(formulas: Mapping[str, Formula], view: StatisticView, count: int, seed: int) -> dict[str, Any]:
    """Return `count` replicates of each formula. Those with equal statistics share their draws."""
    batches: dict[object, dict[str, Formula]] = {}
    for name, formula in formulas.items():
        batches.setdefault((formula.statistics, _uses_confusion(formula, view)), {})[name] = formula
    replicates: dict[str, Any] = {}
    for batch in batches.values():
        resampler = _CellResampler(list(batch.values()), view, seed)
        blocks = split_replicates(count, resampler.cell_count, _BLOCK_SIZE)
        replicates |= evaluate_blocks(batch, blocks, resampler.create_view)
    return replicates


def _uses_confusion(formula: Formula, view: StatisticView) -> bool:
    return isinstance(formula, CountMetric) and formula.k == 1 and Confusion.key in view.values


class _CellResampler:
    """Makes views of replicates for formulas that have the same statistics."""

    def __init__(self, formulas: list[Formula], view: StatisticView, seed: int) -> None:
        self._formulas, self._formula, self._view = formulas, formulas[0], view
        self._rng = np.random.default_rng(seed)
        self._replicate_count = 0
        self._get_ranking = cache(lambda options: create_ranking(view, options._replace(is_precise=True)))
        self._get_cells = cache(lambda options, column: RankingCells(self._get_ranking(options).list_levels(column)))
        self._matrix: np.ndarray | None = None
        if isinstance(self._formula, OrderFormula):
            self.cell_count = min(view.sample_count, _BLOCK_SIZE) // 2
        elif _uses_confusion(self._formula, view):
            self._matrix = Confusion(view.task).to_matrix(view[Confusion(view.task)])
            self._cells = self._matrix.nonzero()
            self.cell_count = (len(self._cells[0]) + view.task.column_count) // 16
        else:
            self.cell_count = view[self._formula.statistics[0]].size

    def create_view(self, replicate_count: int) -> StatisticView:
        self._replicate_count = replicate_count
        formula, view, sample_counts = self._formula, self._view, None
        target_counts, values = np.tile(view.target_counts, (replicate_count, 1)), []
        if self._matrix is not None:
            true, predicted = self._cells
            counts = self._draw(self._matrix[self._cells])
            batch = ReplicateBatch(view.task, Chunk(predicted[None], true), counts.T.copy(), formula.statistics)
            values = [statistic.reduce(batch, view.is_logits) for statistic in formula.statistics]
            target_counts = counts.sum(1, keepdims=True)
        elif isinstance(formula, CountMetric):
            tp, fp, fn, tn = self._draw(formula.get_counts(view)).swapaxes(0, 1)
            values = [np.stack([tp, tp + fp, tp + fn], -2)]
            target_counts = (tp + fn).sum(1, keepdims=True) if formula.multiclass else tp + fp + fn + tn
        elif isinstance(formula, multilabel_exact_match):
            match_count = view[formula.statistics[0]][0]
            counts = self._draw(np.array([match_count, view.sample_count - match_count]))
            values, sample_counts = [counts[:, :1]], counts.sum(1)
        elif isinstance(formula, binned_auprc):
            values = [self._draw(view[formula.statistics[0]])]
        keys = [statistic.get_key(view.is_logits) for statistic in formula.statistics]
        return ReplicateView(view, self._formulas, self, dict(zip(keys, values)), target_counts, sample_counts)

    def create_ranking(self, options: RankingOptions) -> Ranking:
        def resample(column: int) -> tuple[RankingCells, np.ndarray]:
            cells = self._get_cells(options, column)
            return cells, self._draw(cells.counts)

        return ReplicateRanking(self._get_ranking(options), self._replicate_count, resample)

    def compute_rank_sums(self) -> RankSums:
        raise NotImplementedError("rank correlations have no cells")

    def _draw(self, counts: np.ndarray) -> np.ndarray:
        return draw_cell_counts(self._rng, self._replicate_count, counts)
