"""The bins of a ranking's histogram and their resolution, and the merging of each. `Binning` decides both."""

import math
from typing import NamedTuple

from trackmetrics.backends import Array, get_backend

MAX_ID = (1 << 63) - 1


class Resolution(NamedTuple):
    """The number of bits that bins drop: that of their column, or that of their segment if it is more.

    `segments` is sorted, lists only those that drop bits, and ends with `MAX_ID`.
    """

    column_shifts: Array
    segments: Array
    segment_shifts: Array


class Bins(NamedTuple):
    """Bins sorted by column and decreasing score, with their total and positive weights and their range of scores."""

    ids: Array
    totals: Array
    positives: Array
    lows: Array
    highs: Array


class Histogram(NamedTuple):
    bins: Bins
    resolution: Resolution


def look_up_shifts(resolution: Resolution, segments: Array) -> Array:
    return get_backend(segments).look_up(resolution.segments, resolution.segment_shifts, segments)


def take_coarser(left: Resolution, right: Resolution) -> Resolution:
    backend = get_backend(left.segments)
    segments = _sort_unique(backend.concatenate([left.segments, right.segments]))
    shifts = backend.maximum(look_up_shifts(left, segments), look_up_shifts(right, segments))
    return Resolution(backend.maximum(left.column_shifts, right.column_shifts), segments, shifts)


def drop_nan_bins(bins: Bins) -> Bins:
    backend = get_backend(bins.ids)
    if not backend.may_be_true(bins.ids == MAX_ID):
        return bins
    kept = backend.nonzero(bins.ids != MAX_ID)
    return Bins._make(backend.take(array, kept) for array in bins)


def insert_bins(bins: Bins, added: Bins) -> Bins:
    """Merge bins of one resolution. The `added` ones may be in any order, and may repeat."""
    backend, old_count = get_backend(bins.ids), len(bins.ids)
    slots, new_ids = backend.searchsorted(bins.ids, added.ids), added.ids
    if old_count:
        is_new = backend.take(bins.ids, backend.clip(slots, 0, old_count - 1)) != new_ids
        new_ids = backend.take(new_ids, backend.nonzero(is_new))
    new_ids = _sort_unique(new_ids if old_count else backend.copy(new_ids))
    slots += backend.searchsorted(new_ids, added.ids)
    new_slots = backend.searchsorted(bins.ids, new_ids) + backend.arange(len(new_ids), slots)
    if bins.totals.dtype != added.totals.dtype:
        totals, positives = (backend.cast(counts, backend.float64) for counts in (bins.totals, bins.positives))
        bins = bins._replace(totals=totals, positives=positives)
    merged = Bins._make(backend.insert(bins, new_slots, (new_ids, 0, 0, math.inf, -math.inf)))
    for array, values, reduction in zip(merged[1:], added[1:], ("sum", "sum", "amin", "amax")):
        backend.scatter_reduce(array, slots, backend.cast(values, array.dtype), reduction)
    return merged


def _sort_unique(values: Array) -> Array:
    """Return the distinct `values`, which it may overwrite."""
    backend = get_backend(values)
    ordered = backend.sort(values)
    return backend.take(ordered, find_run_edges(ordered)[:-1])


def find_run_edges(values: Array) -> Array:
    """Return the index of the first of each run of equal `values`, and then their number."""
    backend = get_backend(values)
    is_edge = backend.full((len(values) + 1,), True, backend.boolean, values)
    is_edge[1:-1] = values[1:] != values[:-1]
    return backend.nonzero(is_edge)
