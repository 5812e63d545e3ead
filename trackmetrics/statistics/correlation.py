"""Sums of centred ranks, from which Spearman's correlation follows as Pearson's does from moments."""

from typing import NamedTuple

import numpy as np

from trackmetrics.backends import Array, get_backend
from trackmetrics.inputs.batch import Chunk, widen_scores
from trackmetrics.inputs.task import Task
from trackmetrics.statistics.keys import compute_ascending_keys
from trackmetrics.statistics.scores import Chunks, StoredScores, count_scores, prepare_for_sorting

_MISSING_KEY = np.iinfo(np.int32).max
_BLOCK_SIZE = 1 << 15  # The number of ranks that are widened to float64 at a time.


class RankSums(NamedTuple):
    """For each output, the weighted sums of the products and of the squares of centred ranks."""

    covariation: np.ndarray
    prediction_squares: np.ndarray
    target_squares: np.ndarray


class Midranks(NamedTuple):
    """Sorted rows of weighted values.

    Attributes:
        order: The flat indices that sort each row.
        running_weights: In that order, the weight up to and with each value, over all rows.
        doubled_ranks: In that order, twice the weight below the middle of each value's tie.
    """

    order: Array
    running_weights: Array
    doubled_ranks: Array


def compute_rank_sums(task: Task, chunks: Chunks) -> RankSums:
    """Rank stored scores exactly, with ties at their mean rank and NaN targets left out."""
    chunks = prepare_for_sorting(chunks)
    backend = get_backend(chunks[0].scores)
    if backend.is_host and chunks[0].weights is None:
        return _compute_unweighted_rank_sums(task, chunks)
    values, weights = stack_points(StoredScores(task).join(chunks))
    ranks, count = compute_centred_ranks(values, weights), task.column_count
    covariation, squares = (
        backend.vecdot((weights * ranks)[:count], ranks[count:]),
        backend.vecdot(weights * ranks, ranks),
    )
    return RankSums(*map(backend.to_host, (covariation, squares[:count], squares[count:])))


def stack_points(chunk: Chunk) -> tuple[Array, Array]:
    """Return the rows of predictions, then those of targets, and their weights, which are 0 for a missing target."""
    backend = get_backend(chunk.scores)
    values = backend.concatenate([backend.cast(array, backend.float64) for array in chunk[:2]])
    weights = backend.cast(chunk.labels == chunk.labels, backend.float64)
    return values, backend.concatenate([weights if chunk.weights is None else weights * chunk.weights] * 2)


def compute_midranks(values: Array, weights: Array) -> Midranks:
    backend, (row_count, size) = get_backend(values), values.shape
    order = backend.argsort(values) + backend.arange(row_count, values)[:, None] * size
    ordered, weights = values.reshape(-1)[order], weights.reshape(-1)[order]
    running = weights.reshape(-1).cumsum(0).reshape(row_count, size)
    doubled = 2 * running - weights
    is_start = order >= 0
    is_start[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    if backend.may_be_true(~is_start):
        ties = is_start.reshape(-1).cumsum(0) - 1
        tie_weights = backend.bincount(ties, row_count * size, weights.reshape(-1))
        doubled = (2 * tie_weights.cumsum(0) - tie_weights)[ties].reshape(row_count, size)
    return Midranks(order, running, doubled - 2 * (running[:, :1] - weights[:, :1]))


def compute_centred_ranks(values: Array, weights: Array) -> Array:
    """Return twice the distance of each value's midrank from the middle of its row."""
    backend, midranks, totals = get_backend(values), compute_midranks(values, weights), weights.sum(1)[:, None]
    centred = midranks.doubled_ranks - totals
    centred *= abs(centred) > 1e-12 * totals  # A constant row must give exactly zero, despite rounded weights.
    ranks = backend.full((len(values) * values.shape[1],), 0, backend.float64, values)
    backend.put(ranks, midranks.order.reshape(-1), centred.reshape(-1))
    return ranks.reshape(values.shape)


def _compute_unweighted_rank_sums(task: Task, chunks: Chunks) -> RankSums:
    """Rank on the host by sorting 64-bit pairs, which orders their upper half and carries the lower half along."""
    if any(array.itemsize > 4 for chunk in chunks for array in chunk[:2]):
        chunks = (StoredScores(task).join(chunks),)  # The keys of wide values are ranks, which need all of them.
    pairs = np.empty((task.column_count, count_scores(chunks) // task.column_count), "<i8")
    halves = pairs.view("<i4").reshape(*pairs.shape, 2)
    lower, upper = halves[..., 0], halves[..., 1]
    missing_counts, start = np.zeros(len(pairs), np.int64), 0
    for predictions, targets, _ in chunks:
        part, is_missing = halves[:, start : (start := start + targets.shape[1])], np.isnan(targets)
        part[..., 1], part[..., 0] = compute_ascending_keys(widen_scores(predictions)), compute_ascending_keys(targets)
        if is_missing.any():
            part[is_missing] = _MISSING_KEY
            missing_counts += np.count_nonzero(is_missing, 1)
    valid_counts = pairs.shape[1] - missing_counts[:, None] if missing_counts.any() else None
    pairs.sort()
    ranks = _rank_sorted_keys(upper, valid_counts)
    upper[...] = lower
    lower[...] = ranks
    del ranks
    pairs.sort()
    upper[...] = _rank_sorted_keys(upper, valid_counts)
    sums, step = np.zeros((3, len(pairs))), max(1, _BLOCK_SIZE // len(pairs))
    for start in range(0, pairs.shape[1], step):
        first, second = (half[:, start : start + step].astype(np.float64) for half in (lower, upper))
        sums += np.vecdot(first, second), np.vecdot(first, first), np.vecdot(second, second)
    return RankSums(*sums)


def _rank_sorted_keys(keys: np.ndarray, valid_counts: np.ndarray | None) -> np.ndarray:
    """Return twice the distance from the middle rank, for sorted rows of which the first `valid_counts` count."""
    row_count, size = keys.shape
    ranks = np.tile(np.arange(1 - size, size, 2, dtype=np.int32), (row_count, 1))
    equals_next = np.zeros(keys.shape, bool)
    np.equal(keys[:, 1:], keys[:, :-1], out=equals_next[:, :-1])
    if len(tied := equals_next.ravel().nonzero()[0]):
        flat = ranks.ravel()
        run_ends = np.append((np.diff(tied) > 1).nonzero()[0], len(tied) - 1)
        run_lengths, last_positions = np.diff(run_ends, prepend=-1), tied.take(run_ends) + 1
        flat[last_positions] = midranks = flat.take(last_positions) - run_lengths
        flat[tied] = midranks.repeat(run_lengths)
    return ranks if valid_counts is None else (ranks + (size - valid_counts)) * (np.arange(size) < valid_counts)
