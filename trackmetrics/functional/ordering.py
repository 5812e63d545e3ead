"""The base of the metrics that are sums along a ranking."""

import math
from collections.abc import Hashable, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from trackmetrics.backends import Array
from trackmetrics.functional.averaging import ColumnFormula
from trackmetrics.functional.view import StatisticView
from trackmetrics.statistics.base import Statistic
from trackmetrics.statistics.binned_ranking import BinnedRanking
from trackmetrics.statistics.exact_ranking import ExactRanking
from trackmetrics.statistics.grouped_ranking import GroupedRanking
from trackmetrics.statistics.ranking import Ranking, RankingOptions
from trackmetrics.statistics.scores import SCORES_KEY, StoredScores
from trackmetrics.statistics.sketches import RankingSketch, get_ranking_sketch
from trackmetrics.statistics.sweep import Sweep

_BOUNDS_MARGIN = 1e-12  # For rounding.


class _ColumnSums(NamedTuple):
    term_totals: np.ndarray
    positives: np.ndarray
    negatives: np.ndarray


def create_ranking(view: StatisticView, options: RankingOptions) -> Ranking:
    """Return the ranking in the view's sketch, or else in its stored scores."""
    if view.resampler:
        return view.resampler.create_ranking(options)
    if scores := view.get_segmented_scores():
        return GroupedRanking(view.task, scores, view.is_logits, options)
    sketch = get_ranking_sketch(view.task)
    if (value := view.get(sketch)) is None:
        return ExactRanking(view.task, view.values[SCORES_KEY], view.is_logits, options)
    if value.tables:
        return BinnedRanking(view.task, sketch.binning, value.tables[0], view.is_logits, options)
    return ExactRanking(view.task, value.pending, view.is_logits, options, has_ranking_keys=True)


class OrderFormula(ColumnFormula, stored_name="OrderFormula"):
    """A formula over the ranking of each column, or of all columns pooled."""

    requires_full_pass = True

    def compute_columns(self, view: StatisticView, tie_fraction: float = 0.5) -> tuple[np.ndarray, np.ndarray]:
        """Return the value and the positives of each column."""
        raise NotImplementedError

    def declare_statistics(self) -> Sequence[Statistic[Any]]:
        return [(RankingSketch if self.binding.is_stream else StoredScores)(self.binding.task)]

    def compute(self, view: StatisticView, tie_fraction: float = 0.5) -> Any:
        is_all_nan = view.nan_count and view.task.target_count == 1 and not view.sample_counts.ndim
        if is_all_nan or self._get_pooled_columns(view) == ():
            return math.nan if self.result_columns is None else np.full(len(self.result_columns), math.nan)
        values, positives = self.compute_columns(view, tie_fraction)
        if self.average == "micro":
            return self.propagate_pooled_nan(view, values[..., 0])
        return self.combine(view, values, values == values, positives)

    def _get_pooled_columns(self, view: StatisticView) -> tuple[int, ...] | None:
        if self.average != "micro" or view.task.column_count == 1:
            return None
        columns, unused = sorted(self.classes or range(view.task.column_count)), view.unused_columns
        # A label that only some groups lack has no valid cells there, so it may stay.
        return tuple(column for column in columns if unused is None or unused.ndim > 1 or not unused[column])


class RankMetric(OrderFormula, stored_name="RankMetric"):
    """A subclass gives each group of tied scores a `term`, and makes a column's `value` from their sum.

    All such metrics of one container share one sort.
    """

    options: ClassVar[tuple[str, ...]] = ("average", "classes")
    higher_is_better = True
    pos_label, ranks_groups = 1, True
    takes_maximum = False  # Whether `value` gets the largest term, in place of the sum.

    def term(self, ranking: Ranking, s: Sweep) -> Array:
        raise NotImplementedError

    def value(self, total: np.ndarray, positives: np.ndarray, negatives: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def resolve_options(self) -> dict[str, Any]:
        if self.binding.task.kind == "multiclass" and self.pos_label != 1:
            raise ValueError(f"{self!r} has a pos_label, but in a multiclass task each class is positive in turn")
        return super().resolve_options()

    def compute_columns(
        self, view: StatisticView, tie_fraction: float = 0.5, peers: Sequence[RankMetric] = ()
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the value and the positives of each column. `peers` share the sort, beside the view's formulas."""
        ordering = self._get_pooled_columns(view), self.pos_label == 0
        sums: dict[Hashable, _ColumnSums] = view.memoize((ordering, tie_fraction), dict)
        if (term_key := self._get_term_key()) not in sums:
            by_term, is_precise = {}, False
            for peer in (*view.formulas, *peers, self):
                if not isinstance(peer, RankMetric):
                    continue
                is_precise = is_precise or bool(peer.average is None or peer.classes or peer.takes_maximum)
                shares_sort = peer is self or (peer._get_pooled_columns(view), peer.pos_label == 0) == ordering
                if shares_sort and (key := peer._get_term_key()) not in sums:
                    by_term[key] = peer
            ranking = create_ranking(view, RankingOptions(*ordering, is_precise))
            terms = [partial(peer.term, ranking) for peer in by_term.values()]
            totals = ranking.reduce_terms(terms, [peer.takes_maximum for peer in by_term.values()], tie_fraction)
            positives, negatives = np.asarray(ranking.positives, np.float64), np.asarray(ranking.negatives, np.float64)
            sums.update({key: _ColumnSums(total, positives, negatives) for key, total in zip(by_term, totals)})
        column_sums = sums[term_key]
        return self.value(*column_sums), column_sums.positives

    @np.errstate(all="ignore")
    def compute_bounds(self, view: StatisticView) -> tuple[Any, Any]:
        """Return the least and the most that the exact value can be."""
        sketch = view.get(get_ranking_sketch(view.task))
        if view.sample_count and sketch and sketch.tables:
            ends = self.compute(view, 0.0), self.compute(view, 1.0)
        else:
            ends = (self.evaluate(view),) * 2
        if sketch is None:
            return ends
        low, high = np.minimum(*ends), np.maximum(*ends)
        # The margin does not cross 0 or 1, which limit most of these metrics.
        return np.maximum(low - _BOUNDS_MARGIN, np.where(low < -_BOUNDS_MARGIN, -np.inf, 0)), np.minimum(
            high + _BOUNDS_MARGIN, np.where(high > 1 + _BOUNDS_MARGIN, np.inf, 1)
        )

    def _get_term_key(self) -> Hashable:
        """Return a key that is equal for formulas with equal terms. A user's class may read any attribute."""
        return self if "." in self.stored_name else self._builtin_term_key

    @cached_property
    def _builtin_term_key(self) -> Hashable:
        return type(self).term, *(getattr(self, name) for name in self.options if name not in RankMetric.options)
