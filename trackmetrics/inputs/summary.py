"""What counts and log loss need of each multiclass sample's scores, from one pass over them."""

import math
from typing import NamedTuple, Self

from trackmetrics.backends import Array, fused, get_backend

MIN_FLOAT32_SOFTMAX_CLASSES = 1024  # With fewer, the exponentials of the host are taken in float64.


class SummaryFields(NamedTuple):
    """Which optional parts of a `ClassSummary` are needed. `max_k` is the largest k of a top-k count."""

    max_k: int = 1
    has_softmax: bool = False
    has_range: bool = False


TOP_CLASS_ONLY = SummaryFields()


class ClassSummary(NamedTuple):
    """Values of shape ``(n,)``. Those that `SummaryFields` did not ask for are empty.

    Attributes:
        top_classes, top_scores: The first class with the highest score, and that score, which is NaN if any is.
        true_scores, log_sums: With `has_softmax`, the true class's score, and the log-sum-exp less the top score.
        low_scores, sums: With `has_range`, the lowest score and the sum of all.
        true_ranks: With a `max_k` above 1, the number of classes above the true one, which is exact below `max_k`.
            Among ties the lower index is above.
    """

    top_classes: Array
    top_scores: Array
    true_scores: Array
    log_sums: Array
    low_scores: Array
    sums: Array
    true_ranks: Array

    @classmethod
    def from_records(cls, records: Array) -> Self:
        """Read the result of `fused.summarize_classes`."""
        backend, columns = get_backend(records), records.T
        softmax_columns = columns[3:7] if len(columns) >= 7 else [columns[0][:0]] * 4
        return cls._make([backend.cast(columns[1], backend.int64), columns[2], *softmax_columns, columns[-1]])


def summarize_classes(scores: Array, true_classes: Array, fields: SummaryFields) -> ClassSummary:
    """Summarize ``(classes, n)`` scores, in blocks that stay in the cache."""
    backend, (class_count, sample_count) = get_backend(scores), scores.shape
    if fused.takes_scores(scores) and class_count <= fused.MAX_SUMMARY_CLASSES:
        has_softmax = fields.has_softmax or fields.has_range
        return ClassSummary.from_records(
            fused.summarize_classes(scores.T, true_classes, None, fields.max_k > 1, has_softmax)
        )
    step = max(1, backend.block_size // 4 // class_count)
    if fields == TOP_CLASS_ONLY or sample_count <= 2 * step or not backend.is_column_major(scores):
        return _summarize_block(scores, true_classes, fields)
    blocks = [
        _summarize_block(scores[:, start : start + step], true_classes[start : start + step], fields)
        for start in range(0, sample_count, step)
    ]
    return ClassSummary._make(map(backend.concatenate, zip(*blocks)))


def _summarize_block(scores: Array, true_classes: Array, fields: SummaryFields) -> ClassSummary:
    backend = get_backend(scores)
    top_classes, top_scores = backend.find_top_class(scores)
    true_scores = log_sums = low_scores = sums = true_ranks = top_scores[:0]
    if fields.max_k > 1 or fields.has_softmax:
        true_scores = backend.gather_classes(scores, true_classes)
    if fields.max_k > 1:
        true_ranks = backend.count_true((scores > true_scores).T)
        # A tie can only lower a class, so the host looks for ties only where that could change a count.
        is_close = (true_ranks < fields.max_k) & (top_classes != true_classes)
        close = backend.nonzero(is_close) if backend.is_host else slice(None)
        is_tied = scores.T[close] == true_scores[close, None]
        if not backend.is_host or backend.may_be_true(backend.count_true(is_tied) > 1):
            is_tied &= backend.arange(len(scores), true_classes) < true_classes[close, None]
            true_ranks[close] += backend.count_true(is_tied)
    if fields.has_softmax or fields.has_range:
        is_narrow = scores.itemsize <= 4 and len(scores) >= MIN_FLOAT32_SOFTMAX_CLASSES
        scores = backend.cast(scores, backend.float32 if is_narrow else backend.float64)
    if fields.has_softmax:
        gaps = scores - top_scores
        if backend.may_be_true(abs(top_scores) == math.inf):
            gaps = backend.where(scores == top_scores, 0, gaps)
        log_sums = backend.log(backend.cast(backend.exp_in_place(gaps).sum(0), backend.float64))
    if fields.has_range:
        low_scores, sums = backend.amin(scores, 0), scores.sum(0)
    return ClassSummary(top_classes, top_scores, true_scores, log_sums, low_scores, sums, true_ranks)
