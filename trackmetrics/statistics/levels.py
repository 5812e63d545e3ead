"""The distinct scores of one ranking, and the thresholds that separate them."""

from typing import NamedTuple, Self

import numpy as np

from trackmetrics.statistics.softmax import compute_probabilities

_LOGIT_RANGE = -700.0, 36.7  # Beyond these, the sigmoid is 0 or 1 in float64.


class RankedSamples(NamedTuple):
    """The ranked values of one column on the host, in the order of the samples.

    `negatives` and `positives` are masks, or weights if the data has any. Both are 0 for an ignored target.
    """

    values: np.ndarray
    negatives: np.ndarray
    positives: np.ndarray


class ScoreLevels(NamedTuple):
    """Disjoint ranges of ranked values from high to low, with the weight of the negatives and positives in each.

    A range is one value, except in a sketch. The weights may have leading axes.
    """

    lows: np.ndarray
    highs: np.ndarray
    negatives: np.ndarray
    positives: np.ndarray

    @classmethod
    def from_samples(cls, samples: RankedSamples) -> Self:
        values, negatives, positives = samples
        if not (is_valid := (negatives > 0) | (positives > 0)).all():
            values, negatives, positives = (array[is_valid] for array in samples)
        if positives.dtype == bool:  # Sorting values is several times faster than sorting indices.
            distinct, totals = np.unique(values, return_counts=True)
            positives = np.bincount(distinct.searchsorted(np.sort(values[positives])), minlength=len(distinct))
            negatives = totals - positives
        else:
            distinct, indices = np.unique(values, return_inverse=True)
            negatives, positives = (np.bincount(indices, weights) for weights in (negatives, positives))
        return cls(distinct[::-1], distinct[::-1], negatives[::-1], positives[::-1])

    def accumulate(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the true and the false positives at each cut. Cut ``i`` predicts the first ``i`` ranges positive."""
        tp, fp = (
            np.cumulative_sum(weights, axis=-1, dtype=np.float64, include_initial=True)
            for weights in (self.positives, self.negatives)
        )
        return tp, fp

    def get_gaps(self, cuts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the highest value below each of `cuts` and the lowest above it, which are infinite at the ends."""
        below = np.where(cuts < len(self.highs), self.highs[np.minimum(cuts, len(self.highs) - 1)], -np.inf)
        return below.astype(np.float64), np.where(cuts > 0, self.lows[cuts - 1], np.inf).astype(np.float64)


@np.errstate(all="ignore")
def find_thresholds(below: np.ndarray, above: np.ndarray, is_logits: bool, is_tight: bool = False) -> np.ndarray:
    """Return the probabilities that, given as ``threshold=``, separate the scores `below` from the scores `above`.

    Each lies midway, or just under `above` if `is_tight`. It is NaN where no probability separates the two.
    """
    low, high = (np.clip(ends, *(_LOGIT_RANGE if is_logits else (0, 1))) for ends in (below, above))
    if is_logits:
        high = np.where(above == np.inf, np.minimum(np.where(below == -np.inf, 0, low + 2), high), high)
        low = np.where(below == -np.inf, np.maximum(high - 2, low), low)
    candidates = [low + share * (high - low) for share in (0.5, 0.25, 0)]
    if is_tight:
        candidates.insert(0, high - np.maximum(abs(high) * 2.0**-23, 1e-12 if is_logits else 0))
    may_be_float32 = (below.astype(np.float32) == below) & (above.astype(np.float32) == above)
    thresholds = np.full(below.shape, np.nan)
    for candidate in candidates:
        probabilities = compute_probabilities(candidate, False) if is_logits else candidate
        compared = np.log(probabilities / (1 - probabilities)) if is_logits else probabilities
        rounded = np.where(may_be_float32, compared.astype(np.float32), compared)
        is_separating = (below <= np.minimum(compared, rounded)) & (np.maximum(compared, rounded) < above)
        thresholds = np.where(np.isnan(thresholds) & is_separating, probabilities, thresholds)
        if not np.isnan(thresholds).any():
            break
    return thresholds
