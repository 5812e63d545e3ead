"""The bootstrap of stored samples. Equal seeds give equal replicates of equally many samples, which pairs them."""

import math
from collections.abc import Mapping
from functools import cache, cached_property
from typing import Any

import numpy as np

from trackmetrics.backends import copy_to_host
from trackmetrics.functional.custom import CallableFormula
from trackmetrics.functional.formula import Formula
from trackmetrics.functional.view import StatisticView
from trackmetrics.inference.batch import ReplicateBatch, convert_to_batch
from trackmetrics.inference.poisson import CellIndex, draw_sample_counts
from trackmetrics.inference.ranking import RankingCells, ReplicateRanking
from trackmetrics.inference.replicates import ReplicateView, evaluate_blocks, split_replicates
from trackmetrics.inputs.batch import Batch, Chunk
from trackmetrics.statistics.base import ArrayStatistic
from trackmetrics.statistics.correlation import RankSums
from trackmetrics.statistics.exact_ranking import ExactRanking
from trackmetrics.statistics.levels import ScoreLevels
from trackmetrics.statistics.losses import LogLossSum, SquaredErrorSum
from trackmetrics.statistics.moments import Moments
from trackmetrics.statistics.ranking import Ranking, RankingOptions
from trackmetrics.statistics.samples import WEIGHT_TOTALS_KEY, SampleCounts, WeightTotals
from trackmetrics.statistics.scores import StoredScores

_BLOCK_SIZE = 1 << 22  # The numbers in one block of replicates.


def get_samples(view: StatisticView) -> Chunk:
    """Return the stored samples of `view` on the host."""
    stored = StoredScores(view.task)
    return view.memoize("samples", lambda: stored.join(copy_to_host(view[stored])))


def reads_target_distribution(formula: Formula, view: StatisticView) -> bool:
    """Whether the metric was computed from target distributions, of which only the top class is stored."""
    statistic = formula.statistics[0]
    if view.task.kind != "multiclass" or not isinstance(statistic, LogLossSum | SquaredErrorSum):
        return False
    chunk = get_samples(view)
    batch = ReplicateBatch(view.task, chunk, np.ones((len(chunk.labels), 1)), [statistic])
    recomputed = statistic.reduce(batch, view.is_logits)
    return not np.allclose(recomputed, view[statistic], 1e-5, 0, equal_nan=True)


def resample_samples(formulas: Mapping[str, Formula], view: StatisticView, count: int, seed: int) -> dict[str, Any]:
    """Return `count` replicates of each formula."""
    callables = {name: formula for name, formula in formulas.items() if isinstance(formula, CallableFormula)}
    replicates = _call_on_replicates(callables, view, count, seed) if callables else {}
    if others := {name: formula for name, formula in formulas.items() if name not in callables}:
        resampler = _SampleResampler(list(others.values()), view, seed)
        blocks = split_replicates(count, resampler.replicate_size, _BLOCK_SIZE)
        replicates |= evaluate_blocks(others, blocks, resampler.create_view)
    return replicates


class _SampleResampler:
    """Makes views of replicates. Each ranking is sorted once for all of them."""

    def __init__(self, formulas: list[Formula], view: StatisticView, seed: int) -> None:
        self._formulas, self._view, self._chunk = formulas, view, get_samples(view)
        self._rng, self._sample_count = np.random.default_rng(seed), self._chunk.labels.shape[-1]
        declared = {statistic for formula in formulas for statistic in formula.statistics}
        self._statistics = [one for one in declared if isinstance(one, ArrayStatistic) and not one.is_optional]
        self.replicate_size = self._sample_count + sum(math.prod(one.shape) for one in self._statistics)
        self._counts = np.empty((self._sample_count, 0))
        self._get_ranking = cache(self._create_exact_ranking)
        self._get_cells = cache(self._index_ranking)

    def create_view(self, replicate_count: int) -> StatisticView:
        view = self._view
        self._counts = draw_sample_counts(self._rng, replicate_count, self._sample_count)
        batch = ReplicateBatch(view.task, self._chunk, self._counts, self._statistics)
        values = {
            statistic.get_key(view.is_logits): batch.compute_moments(view[statistic])
            if isinstance(statistic, Moments)
            else statistic.reduce(batch, view.is_logits and statistic.depends_on_score_type)
            for statistic in self._statistics
        }
        counts, weights = batch.count_targets()
        values[WEIGHT_TOTALS_KEY] = np.stack([counts, weights], -2)
        return ReplicateView(view, self._formulas, self, values, counts[:, 1:], counts[:, 0])

    def create_ranking(self, options: RankingOptions) -> Ranking:
        options = options._replace(is_precise=True)

        def resample(column: int) -> tuple[RankingCells, np.ndarray]:
            cells, index = self._get_cells(options, column)
            return cells, index.sum_cells(self._counts)

        return ReplicateRanking(self._get_ranking(options), self._counts.shape[1], resample)

    def compute_rank_sums(self) -> RankSums:
        sums = []
        for weights, *axes in self._tie_indices:
            ranks = []
            for ties, index in axes:
                totals = index.sum_cells(self._counts).T
                running = totals.cumsum(0)
                centred = 2 * running - totals - running[-1]
                ranks.append((centred * (abs(centred) > 1e-12 * running[-1]))[ties])
            (first, second), counts = ranks, self._counts * weights[:, None]
            pairs = (first, second), (first, first), (second, second)
            sums.append([np.einsum("nr,nr,nr->r", counts, *pair) for pair in pairs])
        return RankSums(*np.moveaxis(np.array(sums), 0, -1))

    @cached_property
    def _tie_indices(self) -> list[tuple[np.ndarray, Any, Any]]:
        """For each output: the weights, and for predictions and targets each sample's distinct value and its index."""
        predictions, targets, weights = self._chunk
        weights = (targets == targets) * (1.0 if weights is None else weights)

        def index_ties(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, CellIndex]:
            distinct, ties = np.unique(values, return_inverse=True)
            return ties, CellIndex(ties, len(distinct), self._sample_count, weights)

        return [(row, index_ties(x, row), index_ties(y, row)) for x, y, row in zip(predictions, targets, weights)]

    def _create_exact_ranking(self, options: RankingOptions) -> ExactRanking:
        return ExactRanking(self._view.task, (self._chunk,), self._view.is_logits, options)

    def _index_ranking(self, options: RankingOptions, column: int) -> tuple[RankingCells, CellIndex]:
        values, negatives, positives = samples = self._get_ranking(options).list_samples(column)
        cells = RankingCells(ScoreLevels.from_samples(samples))
        weights = None if self._chunk.weights is None else negatives + positives
        indices = cells.find_cells(values, negatives > 0, positives > 0)
        return cells, CellIndex(indices, len(cells.counts), self._sample_count, weights)


def _call_on_replicates(
    formulas: Mapping[str, CallableFormula], view: StatisticView, count: int, seed: int
) -> dict[str, Any]:
    """A callable takes no leading axis, so it gets the repeated rows of one replicate at a time."""
    task, chunk, rng = view.task, get_samples(view), np.random.default_rng(seed)
    sample_count, results = chunk.labels.shape[-1], list[Any]()
    statistics = {SampleCounts(task), WeightTotals(task)}.union(*(one.statistics for one in formulas.values()))
    while len(results) < count:
        rows = np.arange(sample_count).repeat(draw_sample_counts(rng, 1, sample_count)[:, 0].astype(np.int64))
        if not len(rows):
            results.append(dict.fromkeys(formulas, math.nan))
            continue
        resampled = Chunk._make(None if array is None else array.take(rows, -1) for array in chunk)
        batch = Batch(task, convert_to_batch(resampled))
        values = {
            statistic.get_key(view.is_logits): statistic.reduce(batch, view.is_logits) for statistic in statistics
        }
        replicate = StatisticView(task, {key: one for key, one in values.items() if one is not None}, view.is_logits)
        results.append({name: formula.evaluate(replicate) for name, formula in formulas.items()})
    return _stack_values(results)


def _stack_values(values: list[Any]) -> Any:
    """Stack numbers, arrays or dicts of those. A part that a replicate lacks is NaN."""
    if names := {name: None for value in values if isinstance(value, dict) for name in value}:
        parts = [value if isinstance(value, dict) else {} for value in values]
        return {name: _stack_values([part.get(name, math.nan) for part in parts]) for name in names}
    return np.array(np.broadcast_arrays(*values))
