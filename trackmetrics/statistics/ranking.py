"""The order of each column's scores, as the order-based formulas see it."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from trackmetrics.backends import Array
from trackmetrics.inputs.task import Task
from trackmetrics.statistics.levels import ScoreLevels
from trackmetrics.statistics.softmax import compute_probabilities, invert_ranking_keys
from trackmetrics.statistics.sweep import Sweep

type Term = Callable[[Sweep], Array]


class RankingOptions(NamedTuple):
    """Which ranking to make of a task's scores.

    Attributes:
        pooled_columns: The columns whose scores form one ranking, or ``None`` for a ranking of each column.
        swaps_labels: Whether the negatives are called positive.
        is_precise: Whether each column must be as precise as their mean, which costs time.
    """

    pooled_columns: tuple[int, ...] | None = None
    swaps_labels: bool = False
    is_precise: bool = False


class WeightedProbabilities(NamedTuple):
    """Probabilities, with the weight of the negatives and of the positives at each."""

    probabilities: Array
    negatives: Array
    positives: Array


class Ranking:
    """The total weights of each column's `positives` and `negatives`, and sums over their order."""

    task: Task
    is_logits: bool
    positives: np.ndarray
    negatives: np.ndarray

    def sweep_column(self, column: int) -> Iterator[Sweep]:
        """Sweep one column, which must have positives."""
        raise NotImplementedError

    def sum_terms(self, terms: Sequence[Term], tie_fraction: float = 0.5) -> np.ndarray:
        """Sum each of `terms` over each column.

        Where the order is unknown, `tie_fraction` of the negatives rank below the positives: 0 is the worst case.
        """
        raise NotImplementedError

    def reduce_terms(self, terms: Sequence[Term], takes_maximum: Sequence[bool], tie_fraction: float) -> np.ndarray:
        """Apply `sum_terms`, but give each term that `takes_maximum` marks its largest value, from 0."""
        if not any(takes_maximum):
            return self.sum_terms(terms, tie_fraction)
        maxima = {index: np.zeros(self.positives.shape) for index, flag in enumerate(takes_maximum) if flag}

        def track_maximum(index: int, sweep: Sweep) -> Array:
            sweep.update_maxima(maxima[index], values := terms[index](sweep))
            return values

        tracked = [partial(track_maximum, index) if index in maxima else term for index, term in enumerate(terms)]
        totals = self.sum_terms(tracked, tie_fraction)
        for index, maximum in maxima.items():
            totals[index] = maximum
        return totals

    def list_levels(self, column: int) -> ScoreLevels:
        """Return the distinct scores of one column, on the host."""
        raise NotImplementedError

    def find_gaps(self, column: int, weights_above: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `ScoreLevels.get_gaps` for the cuts that have these total weights above them."""
        levels = self.list_levels(column)
        totals = np.cumulative_sum(levels.positives + levels.negatives, include_initial=True)
        cuts = totals.searchsorted(weights_above - 1e-11 * totals[-1])  # Weight sums are rounded.
        return levels.get_gaps(cuts.clip(max=len(totals) - 1))

    def iterate_probabilities(self, column: int) -> Iterator[WeightedProbabilities]:
        """Yield a column's probabilities in blocks."""
        raise NotImplementedError

    def convert_to_probabilities(self, ranked_values: Array) -> Array:
        """Convert scores, or for multiclass logits their negated ranking keys."""
        if not self.is_logits:
            return ranked_values
        if self.task.kind == "multiclass":
            return invert_ranking_keys(-ranked_values)
        return compute_probabilities(ranked_values, False)
