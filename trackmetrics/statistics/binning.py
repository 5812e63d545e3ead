"""A bounded histogram whose resolution adapts to the data.

Each score has an integer key that decreases as the score increases, taken from its floating-point bits. A bin holds
the keys that agree but for their last bits, and only occupied bins are kept. The scores of a column that share a sign
and an exponent form a segment. All segments of a column may have the same number of bins, the largest power of two that
keeps the column within its capacity, and each drops the fewest bits that this allows. So an outlier costs one bin, a
tight cluster far from the other scores gets fine bins, and the result depends on the scores alone, never on how they
were ordered, batched or merged.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from trackmetrics.backends import Array, get_backend
from trackmetrics.statistics.bins import (
    MAX_ID,
    Bins,
    Histogram,
    Resolution,
    drop_nan_bins,
    find_run_edges,
    insert_bins,
    look_up_shifts,
    take_coarser,
)

_KEY_OF_ONE_HALF = 0x3FE0_0000_0000_0000 >> 2
_SEGMENT_BITS = 13  # The leading bits of a key, which name its segment.
_MIN_STRIDE = 4
_MIN_BINS_PER_SLICE = 1000  # Coarsening this many bins takes longer than slicing out one segment.


@dataclass(frozen=True)
class Binning:
    """Builds and merges histograms. Bins shrink towards a score of 1 as towards 0, as probabilities need."""

    column_count: int
    capacity: int

    @cached_property
    def key_bits(self) -> int:
        """The number of bits in an id below those of its column."""
        return 62 - self.column_count.bit_length()

    @cached_property
    def _limits(self) -> np.ndarray:
        """The number of bins that each segment of a column may have, by the column's level. Level 0 has none."""
        return 1 << np.arange(self.capacity.bit_length() + 1) >> 1

    def add(self, histogram: Histogram | None, scores: Array, is_positive: Array, weights: Array | None) -> Histogram:
        """Count `scores` of shape ``(columns, n)``, leaving out those that are NaN."""
        backend, (bins, resolution) = get_backend(scores), histogram or self._create_empty(scores)
        columns = backend.arange(self.column_count + 1, scores)
        # Columns are independent, and a block of them stays in the cache.
        step = max(1, 2 * backend.segment_size // max(self.capacity, scores.shape[1]))
        if step >= self.column_count:
            return self._add_columns(Histogram(bins, resolution), columns[:-1], scores, is_positive, weights)
        starts, parts = backend.to_host(backend.searchsorted(bins.ids, columns << self.key_bits)), []
        for first in range(0, self.column_count, step):
            block = slice(first, stop := min(first + step, self.column_count))
            part = Histogram(Bins._make(array[starts[first] : starts[stop]] for array in bins), resolution)
            block_weights = None if weights is None else weights[block]
            added, resolution = self._add_columns(
                part, columns[block], scores[block], is_positive[block], block_weights
            )
            parts.append(added)
        return Histogram(Bins._make(map(backend.concatenate, zip(*parts))), resolution)

    def merge(self, left: Histogram, right: Histogram) -> Histogram:
        resolution = take_coarser(left.resolution, right.resolution)
        bins = insert_bins(self._coarsen(left.bins, resolution), self._coarsen(right.bins, resolution))
        return self._fit(Histogram(bins, resolution))

    def pool(self, histogram: Histogram, columns: tuple[int, ...]) -> Bins:
        """Return the bins of `columns` of a histogram on the host, as those of the first column."""
        bins, (column_shifts, segments, segment_shifts) = histogram
        is_pooled = np.isin(segments >> _SEGMENT_BITS, columns)
        by_segment = np.zeros(1 << _SEGMENT_BITS, np.int64)
        np.maximum.at(by_segment, segments[is_pooled] % len(by_segment), segment_shifts[is_pooled])
        selected = np.isin(bins.ids >> self.key_bits, columns).nonzero()[0]
        ids = bins.ids[selected] & ((1 << self.key_bits) - 1)
        ids &= -1 << np.maximum(by_segment[self._get_segments(ids)], column_shifts.take(columns).max())
        order = ids.argsort()
        starts, order = find_run_edges(ids[order])[:-1], selected[order]
        operations = np.add, np.add, np.minimum, np.maximum
        reduced = (operation.reduceat(array[order], starts) for operation, array in zip(operations, bins[1:]))
        return Bins(np.unique(ids), *reduced)

    def _create_empty(self, like: Array) -> Histogram:
        backend = get_backend(like)
        shifts, zero, counts = (backend.full((size,), 0, backend.int64, like) for size in (self.column_count, 1, 0))
        scores = backend.cast(counts, backend.float64)
        return Histogram(Bins(counts, counts, counts, scores, scores), Resolution(shifts, zero + MAX_ID, zero))

    def _add_columns(
        self, histogram: Histogram, columns: Array, scores: Array, is_positive: Array, weights: Array | None
    ) -> Histogram:
        """Apply `add` to the consecutive `columns`, outside of which `histogram` has no bins."""
        bins, resolution = histogram
        stride = math.isqrt(math.prod(scores.shape) // len(bins.ids)) if len(bins.ids) else 0
        if stride or not len(bins.ids):
            added = self._count_sorted(columns, scores, is_positive, weights, resolution, stride)
        else:
            added = self._list_scores(columns, scores, is_positive, weights, resolution)
        merged = Histogram(insert_bins(bins, added), resolution)
        return merged if len(merged.bins.ids) == len(bins.ids) else self._fit(merged)

    def _get_segments(self, ids: Array) -> Array:
        return ids >> (self.key_bits - _SEGMENT_BITS)

    def _truncate(self, ids: Array, resolution: Resolution) -> Array:
        """Return the ids of the bins that hold `ids`."""
        backend = get_backend(ids)
        shifts = look_up_shifts(resolution, self._get_segments(ids))
        if backend.may_be_true(resolution.column_shifts):
            shifts = backend.maximum(shifts, backend.take(resolution.column_shifts, ids >> self.key_bits))
        ids = ids >> shifts
        ids <<= shifts
        return ids

    def _compute_ids(self, scores: Array, columns: Array, resolution: Resolution) -> Array:
        """Return the flat bin ids of `scores` in `columns`, which broadcast. That of NaN is `MAX_ID`."""
        backend = get_backend(scores)
        scores = backend.cast(scores, backend.float64)
        keys = _compute_ordered_bits(scores)
        if backend.may_be_true(is_high := scores > 0.5):
            keys = backend.where(is_high, 2 * _KEY_OF_ONE_HALF - _compute_ordered_bits(1 - scores), keys)
        is_nan = backend.isnan(scores)
        has_nan = backend.may_be_true(is_nan)
        keys = (1 << 62) - (backend.where(is_nan, 0, keys) if has_nan else keys)
        keys >>= 63 - self.key_bits
        keys |= columns << self.key_bits
        ids = self._truncate(keys.reshape(-1), resolution)
        return backend.where(is_nan.reshape(-1), MAX_ID, ids) if has_nan else ids

    def _list_scores(
        self, columns: Array, scores: Array, is_positive: Array, weights: Array | None, resolution: Resolution
    ) -> Bins:
        """Return each score as a bin of its own, for `insert_bins`."""
        backend = get_backend(scores)
        ids = self._compute_ids(scores, columns[:, None], resolution)
        totals = backend.full(ids.shape, 1, backend.int64, ids) if weights is None else weights.reshape(-1)
        scores, is_positive = scores.reshape(-1), is_positive.reshape(-1)
        positives = is_positive if weights is None else totals * is_positive
        return drop_nan_bins(Bins(ids, totals, positives, scores, scores))

    def _count_sorted(
        self,
        columns: Array,
        scores: Array,
        is_positive: Array,
        weights: Array | None,
        resolution: Resolution,
        stride: int,
    ) -> Bins:
        """Bin `scores` by sorting them. Of `stride` neighbours, all are looked at only if a bin ends among them."""
        backend, row_length = get_backend(scores), scores.shape[1]
        negated = backend.contiguous(-scores)
        ordered, ordered_weights = (
            (backend.sort(negated), None) if weights is None else backend.sort_pairs(negated, weights)
        )
        ordered *= -1
        if _MIN_STRIDE <= stride < row_length:
            positions = self._find_bin_ends(ordered, columns, resolution, stride)
            ids = self._compute_ids_at(ordered, positions, columns, resolution)
            starts = backend.take(positions, runs := find_run_edges(ids)[:-1])
        else:
            ids = self._compute_ids(ordered, columns[:, None], resolution)
            starts = runs = find_run_edges(ids)[:-1]
        ids, ordered = backend.take(ids, runs), ordered.reshape(-1)
        stops = _append(starts[1:], len(ordered))
        totals = (
            stops - starts if ordered_weights is None else backend.sum_segments(ordered_weights.reshape(-1), starts)
        )
        lows, highs = (backend.take(ordered, index) for index in (stops - 1, starts))
        bins = drop_nan_bins(Bins(ids, totals, totals, lows, highs))

        cells = backend.nonzero(is_positive)
        positive_ids = self._compute_ids_at(backend.contiguous(scores), cells, columns, resolution)
        positive_weights = None if weights is None else backend.take(weights.reshape(-1), cells)
        positives = backend.bincount(backend.searchsorted(bins.ids, positive_ids), len(bins.ids) + 1, positive_weights)
        return bins._replace(positives=positives[:-1])

    def _compute_ids_at(self, scores: Array, positions: Array, columns: Array, resolution: Resolution) -> Array:
        """Apply `_compute_ids` at the flat `positions` of contiguous `scores`, whose rows are `columns`."""
        selected = get_backend(scores).take(scores.reshape(-1), positions)
        return self._compute_ids(selected, positions // scores.shape[1] + columns[:1], resolution)

    def _find_bin_ends(self, ordered: Array, columns: Array, resolution: Resolution, stride: int) -> Array:
        """Return the flat positions in all blocks of `stride` sorted scores in which a bin ends."""
        backend, row_length = get_backend(ordered), ordered.shape[1]
        # Blocks do not span rows, since equal ids at both ends could then hide a whole row.
        row_offsets = backend.arange(len(ordered), ordered)[:, None] * row_length
        grid = backend.arange(-(-(row_length - 1) // stride) + 1, ordered) * stride
        ends = (backend.clip(grid, 0, row_length - 1) + row_offsets).reshape(-1)
        end_ids = self._compute_ids_at(ordered, ends, columns, resolution)
        blocks = backend.nonzero(end_ids[1:] != end_ids[:-1])
        inner = ends[blocks][:, None] + backend.arange(stride + 1, ordered)[1:]
        return backend.concatenate([ends[:1], backend.minimum(inner, ends[blocks + 1][:, None]).reshape(-1)])

    def _coarsen(self, bins: Bins, resolution: Resolution) -> Bins:
        backend, ids = get_backend(bins.ids), self._truncate(bins.ids, resolution)
        edges = find_run_edges(ids)
        if len(starts := edges[:-1]) == len(ids):
            return bins._replace(ids=ids)
        totals, positives = backend.sum_segments(bins.totals, starts), backend.sum_segments(bins.positives, starts)
        lows, highs = backend.take(bins.lows, edges[1:] - 1), backend.take(bins.highs, starts)
        return Bins(backend.take(ids, starts), totals, positives, lows, highs)

    def _coarsen_segments(self, bins: Bins, starts: np.ndarray, sizes: np.ndarray, resolution: Resolution) -> Bins:
        """Apply `_coarsen` where only the segments with these `starts` and `sizes` change."""
        backend, edges = get_backend(bins.ids), [0, *np.array([starts, starts + sizes]).T.flat, len(bins.ids)]
        # The parts of each field alternate between unchanged runs and those segments.
        fields = [[array[start:stop] for start, stop in pairwise(edges)] for array in bins]
        coarse = self._coarsen(Bins._make([backend.concatenate(parts[1::2]) for parts in fields]), resolution)
        edges = backend.to_host(find_run_edges(self._get_segments(coarse.ids))).tolist()
        for parts, array in zip(fields, coarse):
            parts[1::2] = [array[start:stop] for start, stop in pairwise(edges)]
        return Bins._make(map(backend.concatenate, fields))

    def _fit(self, histogram: Histogram) -> Histogram:
        """Drop bits until every column is within its capacity."""
        bins, resolution = histogram
        backend = get_backend(bins.ids)
        if not len(bins.ids):
            return histogram
        segments = self._get_segments(bins.ids)
        edges = find_run_edges(segments)
        segments = backend.take(segments, edges[:-1])
        # The rule runs on the host, since there are few segments.
        segment_shifts, edges = backend.to_host(look_up_shifts(resolution, segments)), backend.to_host(edges)
        starts, columns = edges[:-1], backend.to_host(segments) >> _SEGMENT_BITS
        sizes, column_edges = edges[1:] - starts, find_run_edges(columns)
        first_segments = column_edges[:-1]
        # A segment that has dropped bits has more distinct keys than any limit that can still apply.
        demands = np.minimum(sizes + segment_shifts * self.capacity, self._limits[1:, None])
        levels = np.add.reduce(np.add.reduceat(demands, first_segments, 1) <= self.capacity)
        if np.count_nonzero(levels) < len(levels):
            # A column has more segments than bins, so its bins must span several segments.
            column_starts = starts[first_segments]
            column_sizes, crowded = np.add.reduceat(sizes, first_segments), levels == 0
            limits = np.full(crowded.sum(), self.capacity)
            shifts = np.zeros(self.column_count, np.int64)
            shifts[columns[first_segments][crowded]] = _find_shifts(
                bins.ids, column_starts[crowded], column_sizes[crowded], limits
            )
            column_shifts = backend.maximum(resolution.column_shifts, backend.from_host(shifts, bins.ids))
            resolution = resolution._replace(column_shifts=column_shifts)
            return self._fit(Histogram(self._coarsen(bins, resolution), resolution))
        limits = self._limits.take(levels).repeat(column_edges[1:] - first_segments)
        if not len(crowded := (sizes > limits).nonzero()[0]):
            return histogram
        shifts = _find_shifts(bins.ids, starts[crowded], sizes[crowded], limits[crowded])
        crowded_segments = _append(backend.take(segments, backend.from_host(crowded, segments)), MAX_ID)
        required = Resolution(
            resolution.column_shifts, crowded_segments, backend.from_host(np.append(shifts, 0), segments)
        )
        resolution = take_coarser(resolution, required)
        if _MIN_BINS_PER_SLICE * len(crowded) > len(bins.ids):
            return Histogram(self._coarsen(bins, resolution), resolution)
        return Histogram(self._coarsen_segments(bins, starts[crowded], sizes[crowded], resolution), resolution)


def _find_shifts(ids: Array, starts: np.ndarray, sizes: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Return the fewest bits to drop so that each range of `ids`, from `starts`, has at most `limits` distinct ones."""
    backend, gap_counts = get_backend(ids), sizes - 1
    ranges = backend.repeat(backend.arange(len(starts), ids), gap_counts)
    offsets = backend.from_host(starts - (gap_counts.cumsum() - gap_counts), ids)
    positions = backend.arange(len(ranges), ids) + backend.take(offsets, ranges)
    # Neighbours stay distinct until their highest differing bit is dropped.
    bit_lengths = _compute_bit_lengths(backend.take(ids, positions) ^ backend.take(ids, positions + 1))
    gaps = backend.to_host(backend.bincount(ranges * 64 + bit_lengths, len(starts) * 64)).reshape(-1, 64)
    return (gap_counts[:, None] - gaps.cumsum(1) >= limits[:, None]).sum(1)


def _append(array: Array, value: int) -> Array:
    backend = get_backend(array)
    return backend.concatenate([array, backend.from_host(np.array([value]), array)])


def _compute_ordered_bits(values: Array) -> Array:
    """Return integers below 2**61 in magnitude, in the order of float64 `values`."""
    backend = get_backend(values)
    bits = backend.bitcast(values + 0.0, backend.int64)
    flipped = bits >> 63
    flipped &= MAX_ID
    bits ^= flipped
    bits >>= 2
    return bits


def _compute_bit_lengths(values: Array) -> Array:
    backend = get_backend(values)
    # Without its second bit, no value rounds up to the next power of two on its way to float64.
    exponents = backend.bitcast(backend.cast(values & ~(values >> 1), backend.float64), backend.int64) >> 52
    return backend.clip(exponents - 1022, 0, 63)
