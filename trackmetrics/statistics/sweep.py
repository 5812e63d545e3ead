"""The pass down a sorted ranking that areas, curves and operating points all read."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trackmetrics.backends import Array, get_backend
from trackmetrics.statistics.search_sweep import can_search, count_groups


class Sweep(NamedTuple):
    """Groups of tied scores, from high to low, for some columns in turn. Groups without positives may be missing.

    All quantities are total weights, which are counts for unweighted data.

    Attributes:
        columns: The columns, on the host.
        starts: The index of each column's first group, then the number of groups, on the host.
        size: The positives in each group.
        tied: The negatives in each group.
        found: The positives in and before each group.
        tp: The positives scored at least as high as the group's. It differs from `found` only in a sketch's estimate.
        fp: The negatives scored at least as high.
    """

    columns: np.ndarray
    starts: np.ndarray
    size: Array | int
    tied: Array | int
    found: Array
    tp: Array
    fp: Array

    def sum_by_column(self, values: Array) -> np.ndarray:
        """Sum one value per group over each column."""
        backend = get_backend(values)
        return backend.to_host(backend.sum_segments(values, backend.from_host(self.starts[:-1], values)))

    def update_maxima(self, maxima: np.ndarray, values: Array) -> None:
        """Raise the `maxima` of the task's columns to the largest of one value per group, leaving out NaN."""
        largest = np.fmax.reduceat(get_backend(values).to_host(values), self.starts[:-1])
        maxima.flat[self.columns] = np.fmax(maxima.flat[self.columns], largest)

    def broadcast(self, values: np.ndarray) -> Array:
        """Repeat one value per column of the task for each of its groups."""
        return repeat_per_group(values.take(self.columns) * 1.0, self.starts, self.tp)


def repeat_per_group(values: np.ndarray, starts: np.ndarray, like: Array) -> Array:
    backend = get_backend(like)
    values = backend.from_host(values, like)
    return values if len(values) == 1 else backend.repeat(values, starts[1:] - starts[:-1])


def sweep_keys(keys: Array, weights: Array | None, columns: np.ndarray) -> Iterator[Sweep]:
    """Sort the rows of `keys`, which increase as scores decrease and whose last bit marks a positive, and sweep them.

    Every row must have a positive. A single long row is swept in segments whose temporaries are small.
    """
    backend = get_backend(keys)
    if weights is None and can_search(keys):
        yield _sweep_by_search(keys, columns)
        return
    if weights is None:
        keys = backend.sort(keys)
    else:
        keys, weights = backend.sort_pairs(keys, weights)
    row, segment_size = keys[0], backend.segment_size
    if len(keys) > 1 or len(row) <= segment_size:
        yield _sweep_sorted(keys, weights, _find_positives(keys), columns, 0.0, 0.0)
        return
    cuts = backend.to_host(backend.searchsorted(row, row[::segment_size] >> 1 << 1))
    positives_before = total_before = 0.0
    for start, stop in itertools.pairwise(np.unique(np.append(cuts, len(row))).tolist()):
        segment, segment_weights = keys[:, start:stop], None if weights is None else weights[:, start:stop]
        if len(positions := _find_positives(segment)):
            negatives_before = max(0.0, total_before - positives_before)
            sweep = _sweep_sorted(segment, segment_weights, positions, columns, positives_before, negatives_before)
            positives_before = backend.to_scalar(sweep.found[-1])
            yield sweep
        total_before += stop - start if segment_weights is None else backend.to_scalar(segment_weights.sum())


def _find_positives(keys: Array) -> Array:
    backend = get_backend(keys)
    return backend.nonzero(backend.bitcast(backend.cast(keys, backend.int8) & 1, backend.boolean))


def _sweep_by_search(keys: Array, columns: np.ndarray) -> Sweep:
    backend = get_backend(keys)
    starts, size, tied, between = count_groups(keys, _find_positives(keys))
    tp, fp = (backend.cast(counts.cumsum(0), backend.float64) for counts in (size, tied + between))
    if len(keys) > 1:
        first_groups = backend.from_host(starts[:-1], keys)
        for sums, counts in (tp, size), (fp, tied + between):
            sums -= backend.repeat(backend.take(sums - counts, first_groups), np.diff(starts))
    return Sweep(columns, starts, size, backend.cast(tied, backend.float64), tp, tp, fp)


def _sweep_sorted(
    keys: Array,
    weights: Array | None,
    positions: Array,
    columns: np.ndarray,
    positives_before: float,
    negatives_before: float,
) -> Sweep:
    """Sweep sorted `keys`, whose positives are at the flat `positions`."""
    backend, flat, row_length = get_backend(keys), keys.reshape(-1), keys.shape[1]
    positive_keys = backend.take(flat, positions)
    # Within a tie the negatives sort first, so a group ends with its last positive.
    is_last = positive_keys == positive_keys
    is_last[:-1] = positive_keys[1:] != positive_keys[:-1]
    if len(keys) == 1:
        first_positives = np.array([0, len(positions)])
    else:
        row_offsets = np.arange(0, len(flat) + 1, row_length)
        first_positives = backend.to_host(backend.searchsorted(positions, backend.from_host(row_offsets, keys)))
        backend.put(is_last, backend.from_host(first_positives[1:] - 1, keys), True)
    last_positives, starts, all_positions = backend.nonzero(is_last), first_positives, positions
    size: Array | int = 1
    if len(last_positives) < len(positions):
        size = last_positives + 1
        size[1:] = last_positives[1:] - last_positives[:-1]
        positions, positive_keys = backend.take(positions, last_positives), backend.take(positive_keys, last_positives)
        starts = backend.to_host(backend.searchsorted(last_positives, backend.from_host(first_positives, keys)))

    last_negatives = positions - size  # It is -1 before the first key, which then reads the last.
    tied_groups = backend.nonzero(flat[last_negatives] == positive_keys - 1)
    if weights is None:
        tp, fp = (backend.cast(index, backend.float64) for index in (last_positives, positions))
        if len(keys) > 1:
            sizes, offsets = starts[1:] - starts[:-1], np.array([first_positives[:-1], row_offsets[:-1]], np.float64)
            tp -= backend.repeat(backend.from_host(offsets[0], keys), sizes)
            fp -= backend.repeat(backend.from_host(offsets[1], keys), sizes)
        fp -= tp
        tp += positives_before + 1
        if negatives_before:
            fp += negatives_before
    else:
        positive_weights = backend.take(weights.reshape(-1), all_positions)
        negative_sums = (weights * (~keys & 1)).cumsum(1).reshape(-1)
        group_starts = last_positives + 1 - size
        size = positive_weights if isinstance(size, int) else backend.sum_segments(positive_weights, group_starts)
        tp = size.cumsum(0)
        column_offsets = backend.to_host(backend.take(tp - size, backend.from_host(starts[:-1], keys)))
        tp -= repeat_per_group(column_offsets - positives_before, starts, keys)
        fp = backend.take(negative_sums, positions) + negatives_before

    tied: Array | int = 0
    if len(tied_groups):
        tied = backend.full(tp.shape, 0, backend.float64, keys)
        rows, tie_ends = backend.take(positions, tied_groups) // row_length, backend.take(last_negatives, tied_groups)
        tie_starts = backend.search_rows(keys, rows, backend.take(positive_keys, tied_groups) - 1) + rows * row_length
        if weights is None:
            tie_sizes = backend.cast(tie_ends + 1 - tie_starts, backend.float64)
        else:
            tie_sizes = negative_sums[tie_ends] - negative_sums[tie_starts] + weights.reshape(-1)[tie_starts]
            tie_sizes *= tie_ends >= tie_starts  # Otherwise the matching key was in another row.
        backend.put(tied, tied_groups, backend.clip(tie_sizes, 0, np.inf))
    return Sweep(columns, starts, size, tied, tp, tp, fp)
