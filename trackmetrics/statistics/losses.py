"""Sums that score predicted probabilities."""

import math
import sys
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from trackmetrics.backends import Array
from trackmetrics.inputs.batch import Batch
from trackmetrics.inputs.summary import SummaryFields
from trackmetrics.inputs.validation import is_unnormalized
from trackmetrics.statistics.base import ArrayStatistic, Statistic, is_at_most, is_equal
from trackmetrics.statistics.counts import ClassCounts
from trackmetrics.statistics.softmax import compute_probabilities

_EPSILON = sys.float_info.epsilon  # Keeps the log of a probability of zero finite, as scikit-learn does.


@dataclass(frozen=True)
class _ProbabilityStatistic(ArrayStatistic):
    depends_on_score_type = True
    is_count = False

    @property
    def shape(self) -> tuple[int, ...]:
        return (1,)


@dataclass(frozen=True)
class LogLossSum(_ProbabilityStatistic):
    """The sum of the negative log-probabilities of the targets."""

    key = "log_loss"

    def reduce(self, batch: Batch, is_logits: bool) -> Array:
        backend, distribution = batch.backend, batch.distribution
        is_indexed = batch.is_multiclass and distribution is None
        scores = backend.cast(batch.summary.true_scores if is_indexed else batch.scores, backend.float64)
        if not is_logits:
            probabilities = scores if batch.is_multiclass else backend.where(batch.is_positive, scores, 1 - scores)
            losses = -backend.log(backend.clip(probabilities, _EPSILON, 1 - _EPSILON))
        elif batch.is_multiclass:
            top_scores = backend.cast(batch.summary.top_scores, backend.float64)
            losses = backend.where(scores == top_scores, 0, top_scores - scores) + batch.summary.log_sums
        else:
            margins = backend.where(batch.is_positive, -scores, scores)
            losses = backend.clip(margins, 0, math.inf) + backend.log1p(backend.exp_in_place(-abs(margins)))
        if distribution is not None:
            losses = backend.where(distribution > 0, losses * distribution, 0)
        return batch.sum(losses.reshape(-1, batch.size)).sum(-1)[..., None]


@dataclass(frozen=True)
class SquaredErrorSum(_ProbabilityStatistic):
    """The sum of squared distances between the probabilities and the targets."""

    key = "brier"

    def reduce(self, batch: Batch, is_logits: bool) -> Array:
        targets = batch.is_positive if batch.distribution is None else batch.distribution
        errors = _compute_probabilities(batch, is_logits) - batch.backend.cast(targets, batch.backend.float64)
        return batch.sum(errors * errors).sum(-1)[..., None]


@dataclass(frozen=True)
class UnnormalizedCount(_ProbabilityStatistic):
    """The multiclass samples whose scores, read as probabilities, do not sum to 1."""

    key = "unnormalized"
    is_optional = True

    def reduce(self, batch: Batch, is_logits: bool) -> Array | None:
        if is_logits:
            return None
        is_bad = is_unnormalized(batch.summary.sums if len(batch.summary.sums) else batch.scores.sum(0))
        is_bad = is_bad if batch.is_valid is None else is_bad & batch.is_valid
        return batch.count(is_bad[None]) if batch.backend.may_be_true(is_bad) else None


@dataclass(frozen=True)
class ReliabilityBins(_ProbabilityStatistic):
    """The predictions, correct predictions and summed confidence in equal bins of confidence."""

    bin_count: int

    @cached_property
    def key(self) -> str:
        return f"reliability({self.bin_count})"

    @property
    def shape(self) -> tuple[int, ...]:
        return 3, self.bin_count

    def reduce(self, batch: Batch, is_logits: bool) -> Array:
        backend, confidence = batch.backend, _compute_probabilities(batch, is_logits)
        if batch.is_multiclass:
            confidence, is_correct = backend.amax(confidence, 0), batch.summary.top_classes == batch.true_classes
        else:
            is_correct = batch.is_positive
        # Probabilities meet the edges in the precision that they came in, as they meet thresholds.
        compared = confidence if is_logits else backend.cast(confidence, batch.scores.dtype)
        index = backend.bucketize(compared, tuple(edge / self.bin_count for edge in range(1, self.bin_count)))
        summands = None, backend.cast(is_correct, backend.float64), confidence
        sums = [backend.cast(batch.histogram(index, self.bin_count, values), backend.float64) for values in summands]
        return backend.stack(sums, -2)

    def is_plausible(self, value: np.ndarray, target_weights: np.ndarray) -> bool:
        is_bounded = not (value < 0).any() and is_at_most(value[1], value[0])
        return is_bounded and is_equal(value[0].sum(), target_weights.sum())


def _compute_probabilities(batch: Batch, is_logits: bool) -> Array:
    if is_logits:
        return compute_probabilities(batch.scores, batch.is_multiclass)
    return batch.backend.clip(batch.backend.cast(batch.scores, batch.backend.float64), 0, 1)


def select_summary_fields(statistics: Collection[Statistic[Any]]) -> SummaryFields:
    """Return the parts of a `ClassSummary` that `statistics` read."""
    max_k = max((statistic.k for statistic in statistics if isinstance(statistic, ClassCounts)), default=1)
    return SummaryFields(max_k, any(isinstance(statistic, LogLossSum) for statistic in statistics))
