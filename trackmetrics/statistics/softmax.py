"""Logits of shape ``(classes, n)`` as probabilities, and as keys that rank like them without saturating."""

import math
from typing import NamedTuple, Self

from trackmetrics.backends import Array, get_backend

MAX_LOGITS = frozendict({4: 1e37, 8: 1e300})  # By item size. They replace infinities, whose differences would be NaN.


class Softmax(NamedTuple):
    """What all classes of a sample share: the top class, and its logit, log-odds and negative log-probability."""

    top_class: Array
    top_logit: Array
    top_log_odds: Array
    top_loss: Array

    @classmethod
    def compute(cls, logits: Array, top_class: Array | None = None) -> Self:
        backend, limit = get_backend(logits), MAX_LOGITS[logits.itemsize]
        others = backend.clip(logits, -limit, limit)
        if top_class is None:
            top_class, top_logit = backend.find_top_class(others)
        else:
            top_logit = backend.gather_classes(others, top_class)
        backend.scatter_classes(others, top_class, -math.inf)
        second_logit = backend.amax(others, 0)
        others -= second_logit
        backend.exp_in_place(others)
        if others.itemsize == 8:
            # Terms on one grid add up without rounding, so samples that tie do so in any batch and class order.
            grid = 1 << len(others).bit_length()
            others += grid
            others -= grid
        total = backend.cast(others.sum(0), backend.float64)
        log_odds = backend.cast(top_logit, backend.float64) - second_logit - backend.log(total)
        return cls(top_class, top_logit, log_odds, backend.log1p(backend.exp_in_place(-log_odds)))

    @property
    def top_ranking_key(self) -> Array:
        """The entry of `compute_ranking_keys` for the top class."""
        log_odds = self.top_log_odds
        return get_backend(log_odds).where(log_odds > 0, math.log(2) / (1 + log_odds), self.top_loss)

    def compute_losses(self, logits: Array) -> Array:
        """Return the negative log-probabilities of the classes that have these `logits`."""
        backend = get_backend(logits)
        losses = self.top_logit - logits
        if backend.may_be_true(abs(self.top_logit) >= MAX_LOGITS[8]):
            losses = backend.where(self.top_logit <= -MAX_LOGITS[8], 0, backend.clip(losses, 0, math.inf))
        losses += self.top_loss
        return losses


def compute_ranking_keys(logits: Array, top_class: Array | None = None) -> Array:
    """Return a positive number that decreases as a class's one-vs-rest log-odds increase.

    It is the negative log-probability up to a probability of one half. Beyond, where that would underflow, it is
    ``log 2 / (1 + log-odds)``.
    """
    softmax = Softmax.compute(logits, top_class)
    keys = softmax.compute_losses(logits)
    get_backend(logits).scatter_classes(keys, softmax.top_class, softmax.top_ranking_key)
    return keys


def invert_ranking_keys(keys: Array) -> Array:
    """Return the probabilities that have these results of `compute_ranking_keys`."""
    backend = get_backend(keys)
    confident = compute_probabilities(math.log(2) / keys - 1, False)
    return backend.where(keys < math.log(2), confident, backend.exp_in_place(-backend.cast(keys, backend.float64)))


def compute_probabilities(logits: Array, is_multiclass: bool) -> Array:
    """Return the softmax across classes, or the sigmoid, in float64."""
    backend = get_backend(logits)
    logits = backend.cast(logits, backend.float64)
    if not is_multiclass:
        return 1 / (1 + backend.exp_in_place(-logits))
    logits = backend.clip(logits, -MAX_LOGITS[8], MAX_LOGITS[8])
    powers = backend.exp_in_place(logits - backend.amax(logits, 0))
    return powers / powers.sum(0)


def compute_logit(probability: float) -> float:
    """Return the logit whose sigmoid is `probability`."""
    if 0 < probability < 1:
        return math.log(probability / (1 - probability))
    return math.inf if probability else -math.inf
