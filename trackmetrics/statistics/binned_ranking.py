"""The approximate ranking of a histogram, with bounds on the exact one."""

from collections.abc import Iterator, Sequence

import numpy as np

from trackmetrics.backends import copy_to_host, get_device
from trackmetrics.inputs.task import Task
from trackmetrics.statistics.binning import Binning
from trackmetrics.statistics.bins import Histogram
from trackmetrics.statistics.levels import ScoreLevels
from trackmetrics.statistics.ranking import Ranking, RankingOptions, Term, WeightedProbabilities
from trackmetrics.statistics.sweep import Sweep

_EXPONENT_MASK = 0x7FF << 52
_MAX_FINE_SHIFT = 32  # With fewer bits dropped, a bin holds few enough float32 values for their ties to matter.


class BinnedRanking(Ranking):
    """A bin of equal scores is a true tie. In any other, the order of positives and negatives is unknown."""

    def __init__(
        self, task: Task, binning: Binning, histogram: Histogram, is_logits: bool, options: RankingOptions
    ) -> None:
        self.task, self.is_logits = task, is_logits
        histogram = copy_to_host(histogram) if get_device(histogram.bins.ids) else histogram
        self._bins = bins = (
            binning.pool(histogram, options.pooled_columns) if options.pooled_columns else histogram.bins
        )
        column_shifts, _, segment_shifts = histogram.resolution
        has_keys = is_logits and task.kind == "multiclass"  # They are float64.
        finest_shift = 63 if has_keys else max(column_shifts.min(), segment_shifts[:-1].min(initial=63))
        self._has_fine_bins = finest_shift < _MAX_FINE_SHIFT
        self._is_weighted = bins.totals.dtype.kind == "f"
        column_count = 1 if options.pooled_columns else task.column_count
        self._bin_starts = bins.ids.searchsorted(np.arange(column_count + 1) << binning.key_bits)
        negatives = bins.totals - bins.positives
        if self._is_weighted:  # The two sums are rounded differently.
            negatives[negatives < 1e-11 * bins.totals] = 0
        self._positives: np.ndarray
        self._negatives: np.ndarray
        self._positives, self._negatives = (
            (negatives, bins.positives) if options.swaps_labels else (bins.positives, negatives)
        )
        self._groups = groups = (self._positives > 0).nonzero()[0]
        self._group_starts = groups.searchsorted(self._bin_starts)
        self._group_sizes = self._positives.take(groups, mode="clip")
        # Running sums from the top of the first column down to each group, and down to each bin.
        self._positive_sums, self._negative_sums = _accumulate(self._group_sizes), _accumulate(self._negatives)
        before = self._positive_sums.take(self._group_starts), self._negative_sums.take(self._bin_starts)
        self._sums_before = np.array(before, np.float64)
        self.positives, self.negatives = self._sums_before[:, 1:] - self._sums_before[:, :-1]

    def sum_terms(self, terms: Sequence[Term], tie_fraction: float = 0.5) -> np.ndarray:
        totals = np.zeros((len(terms), len(self.positives)))
        if len(columns := self.positives.nonzero()[0]):
            sweep, untied_share = self._sweep(columns), self._compute_untied_share(is_estimate=0 < tie_fraction < 1)
            untied, fp = np.asarray(sweep.tied), sweep.fp  # This sweep is ours to change.
            tied = 0 if isinstance(untied_share, float) else untied * (1 - untied_share)
            untied *= untied_share * tie_fraction
            fp -= untied
            # At worst, each positive of a bin is the first: one sample, or with weights an arbitrarily small share.
            tp = sweep.size * (1 - 1e-9) if self._is_weighted else sweep.size - 1
            tp *= untied_share * (tie_fraction - 1)
            tp += sweep.found
            sweep = sweep._replace(tp=tp, tied=tied)
            totals[:, columns] = [sweep.sum_by_column(term(sweep)) for term in terms]
        return totals

    def sweep_column(self, column: int) -> Iterator[Sweep]:
        yield self._sweep(np.array([column]))

    def list_levels(self, column: int) -> ScoreLevels:
        bins = slice(*self._bin_starts[column : column + 2])
        return ScoreLevels(self._bins.lows[bins], self._bins.highs[bins], self._negatives[bins], self._positives[bins])

    def iterate_probabilities(self, column: int) -> Iterator[WeightedProbabilities]:
        bins = slice(*self._bin_starts[column : column + 2])
        probabilities = self.convert_to_probabilities(self._bins.lows[bins])
        yield WeightedProbabilities(probabilities, self._negatives[bins] * 1.0, self._positives[bins] * 1.0)

    def _compute_untied_share(self, is_estimate: bool) -> np.ndarray | float:
        """Return the share of each group's pairs that do not tie: 0 or 1, or an estimate from its float32 values."""
        (_, totals, _, lows, highs), groups = self._bins, self._groups
        if is_estimate and self._has_fine_bins and (lows.astype(np.float32) == lows).all():
            lows = lows.take(groups)
            spacings = (lows.view(np.int64) & _EXPONENT_MASK).view(np.float64) * 2.0**-23
            widths = highs.take(groups) - lows
            return np.fmax(1 - spacings / (widths + spacings), 0)
        is_tie = lows == highs
        # A bin of one sample has no pairs.
        return 1.0 - is_tie.take(groups) if self._is_weighted or (is_tie & (totals > 1)).any() else 1.0

    def _sweep(self, columns: np.ndarray) -> Sweep:
        """Sweep `columns`, between which no other has positives."""
        first, stop = columns.item(0), columns.item(-1) + 1
        edges = self._group_starts[first : stop + 1]
        selection, sizes = slice(edges.item(0), edges.item(-1)), edges[1:] - edges[:-1]
        groups = self._groups[selection]
        # Indices that are known to be in range are taken faster with clipping than with a check.
        tied, fp = (array.take(groups, mode="clip") for array in (self._negatives, self._negative_sums[1:]))
        size, tp = self._group_sizes[selection], self._positive_sums[1:][selection]
        size, tied, tp, fp = (array.astype(np.float64) for array in (size, tied, tp, fp))
        tp -= self._sums_before[0, first:stop].repeat(sizes)
        fp -= self._sums_before[1, first:stop].repeat(sizes)
        starts = edges if len(columns) == len(sizes) else np.append(self._group_starts[columns], selection.stop)
        return Sweep(columns, starts - selection.start, size, tied, tp, tp, fp)


def _accumulate(weights: np.ndarray) -> np.ndarray:
    """Return the sum of `weights` before each index, and after the last."""
    sums = np.empty(len(weights) + 1, weights.dtype)
    sums[0] = 0
    weights.cumsum(out=sums[1:])
    return sums
