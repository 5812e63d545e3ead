"""The primitives for data on the host."""

import itertools
import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, cast

import numpy as np
import torch
from numpy import ndarray

from trackmetrics.backends.protocol import DType

_BUCKET_TABLE_SIZE = 1 << 18
_MIN_RUN_LENGTH = 200  # Shorter runs are copied faster through a mask than as slices.
_RANGE = np.arange(4096)
_RANGE.flags.writeable = False
_REDUCTIONS: dict[str, np.ufunc] = {"sum": np.add, "amin": np.minimum, "amax": np.maximum}


class NumpyBackend:
    """See `Backend`. Where a primitive has several code paths, each is the fastest for its shapes."""

    is_host = True
    block_size = 1 << 19  # Temporaries of this many scores stay in the cache.
    segment_size = 1 << 16
    int8, int16, int32, int64 = np.dtype(np.int8), np.dtype(np.int16), np.dtype(np.int32), np.dtype(np.int64)
    boolean, float32, float64 = np.dtype(np.bool), np.dtype(np.float32), np.dtype(np.float64)

    copy = staticmethod(ndarray.copy)
    bitcast = staticmethod(ndarray.view)
    contiguous = staticmethod(np.ascontiguousarray)
    concatenate = staticmethod(np.concatenate)
    moveaxis = staticmethod(np.moveaxis)
    broadcast_to = staticmethod(np.broadcast_to)
    repeat = staticmethod(ndarray.repeat)
    put = staticmethod(operator.setitem)
    to_host = staticmethod(np.asarray)
    where = staticmethod(np.where)
    minimum, maximum, isnan, log, log1p, vecdot = np.minimum, np.maximum, np.isnan, np.log, np.log1p, np.vecdot
    amin = staticmethod(np.minimum.reduce)
    amax = staticmethod(np.maximum.reduce)
    argsort = staticmethod(ndarray.argsort)
    searchsorted = staticmethod(ndarray.searchsorted)
    sum_segments = staticmethod(np.add.reduceat)

    def is_float(self, array: ndarray) -> bool:
        return array.dtype.kind == "f"

    def is_bool(self, array: ndarray) -> bool:
        return array.dtype.kind == "b"

    def is_column_major(self, array: ndarray) -> bool:
        return array.strides[0] < array.strides[1]

    def cast(self, array: ndarray, dtype: DType) -> ndarray:
        return array.astype(dtype, copy=False)

    def from_host(self, array: ndarray, like: ndarray) -> ndarray:
        return array

    def full(self, shape: tuple[int, ...], value: float, dtype: DType, like: ndarray) -> ndarray:
        array = np.empty(shape, dtype)
        array.fill(value)
        return array

    def arange(self, size: int, like: ndarray) -> ndarray:
        return np.arange(size)

    def stack(self, arrays: Sequence[ndarray], axis: int = 0) -> ndarray:
        # On a short list, np.array is several times faster than np.stack.
        return np.array(arrays) if axis in (0, -1 - arrays[0].ndim) else np.stack(arrays, axis)

    def take(self, array: ndarray, index: ndarray, axis: int = -1) -> ndarray:
        if array.ndim == 2 and axis == -1 and self.is_column_major(array):
            return array.T.take(index, 0).T
        return array.take(index, axis)

    def clip(self, array: ndarray, low: float, high: float) -> ndarray:
        return array.clip(low, high) if array.size > 1024 else np.minimum(np.maximum(array, low), high)

    def exp_in_place(self, array: ndarray) -> ndarray:
        return np.exp(array, out=array)

    def to_half_bits(self, array: ndarray, dtype: torch.dtype) -> ndarray:
        narrow = torch.from_numpy(array).to(dtype)
        return (narrow.view(torch.int16) if dtype is torch.bfloat16 else narrow).numpy()

    def from_half_bits(self, array: ndarray) -> ndarray:
        narrow = torch.from_numpy(array)
        return (narrow.view(torch.bfloat16) if narrow.dtype is torch.int16 else narrow).float().numpy()

    def may_be_true(self, condition: ndarray) -> bool:
        return bool(np.count_nonzero(condition))

    def count_true(self, mask: ndarray) -> ndarray:
        if len(mask) == 1:
            return np.array([np.count_nonzero(mask)])
        ones, (row_count, size) = mask.view(np.uint8), mask.shape
        if size >= 1 << 16 and mask.flags.c_contiguous:
            return np.add.reduce(np.bitwise_count(np.packbits(mask, 1)), 1, np.int64)
        if size > 1024 and mask.flags.f_contiguous:
            # NumPy adds long runs of bytes far faster than it widens them, and 255 ones fit in a byte.
            aligned_size = size - size % 255
            partial = np.add.reduce(ones.T[:aligned_size].reshape(255, -1), 0, np.uint8).reshape(-1, row_count)
            return np.add.reduce(np.concatenate([partial, ones.T[aligned_size:]]), 0, np.int64)
        return np.add.reduce(ones, 1, np.uint16 if size < 1 << 16 else np.int64).astype(np.int64)

    def bincount(self, index: ndarray, size: int, weights: ndarray | None = None) -> ndarray:
        if weights is None:
            return np.bincount(index, minlength=size)
        totals = np.zeros(size, weights.dtype)
        np.add.at(totals, index, weights)
        return totals

    def scatter_reduce(self, array: ndarray, index: ndarray, values: ndarray, reduction: str) -> None:
        _REDUCTIONS[reduction].at(array, index, values)

    def insert(self, arrays: Sequence[ndarray], slots: ndarray, values: Sequence[ndarray | float]) -> list[ndarray]:
        # The arrays are the rows of one block, which is copied in few calls. Separate ones would also make the C
        # allocator return their memory to the kernel each time.
        size, old = len(arrays[0]) + len(slots), cast(ndarray, arrays[0].base)
        block = np.empty((len(arrays), size), np.int64)
        results = [row.view(array.dtype) for row, array in zip(block, arrays)]
        if _MIN_RUN_LENGTH * len(slots) < size:
            is_block = isinstance(old, ndarray) and old.dtype == block.dtype and old.shape[-1] == len(arrays[0])
            if not (is_block and len(old) == len(arrays) and all(array.base is old for array in arrays)):
                old = np.array([array.view(np.int64) for array in arrays])
            for shift, (low, high) in enumerate(itertools.pairwise([-1, *slots.tolist(), size])):
                block[:, low + 1 : high] = old[:, low + 1 - shift : high - shift]
        else:
            is_old = np.ones(size, np.bool)
            is_old[slots] = False
            # A mask copies whole runs, which is faster than an index only while they are long.
            old_slots = is_old if 64 * len(slots) < size else is_old.nonzero()[0]
            for result, array in zip(results, arrays):
                result[old_slots] = array
        for result, inserted in zip(results, values):
            result[slots] = inserted
        return results

    def bucketize(self, values: ndarray, edges: tuple[float, ...]) -> ndarray:
        rounded_edges, scale, table = _build_bucket_table(edges, values.dtype)
        if values.size < 1024:
            return rounded_edges.searchsorted(values, "right")
        flat = values.ravel()
        buckets = table.take(_find_table_cells(flat, scale), mode="clip")
        unresolved = np.flatnonzero(buckets < 0)
        buckets[unresolved] = rounded_edges.searchsorted(flat.take(unresolved), "right")
        return buckets.reshape(values.shape)

    def find_top_class(self, scores: ndarray) -> tuple[ndarray, ndarray]:
        class_count = len(scores)
        if self.is_column_major(scores) or scores.size < 4096:
            index = scores.T.argmax(1)
            return index, self.gather_classes(scores, index)
        # NumPy vectorises a maximum across rows, but not an argmax.
        top = np.maximum.reduce(scores, 0)
        if class_count > 128:
            matches, index = np.flatnonzero(scores == top), np.full(len(top), class_count - 1)
            np.minimum.at(index, matches % len(top), matches // len(top))
            return index, top
        reversed_index = np.arange(class_count - 1, -1, -1, dtype=np.uint8)[:, None]
        first_match = np.maximum.reduce((scores == top).view(np.uint8) * reversed_index, 0)
        return class_count - 1 - first_match.astype(np.int64), top

    def gather_classes(self, scores: ndarray, index: ndarray) -> ndarray:
        return scores[index, _get_range(len(index))]

    def scatter_classes(self, scores: ndarray, index: ndarray, values: ndarray | float) -> None:
        scores[index, _get_range(len(index))] = values

    def sort(self, array: ndarray) -> ndarray:
        array.sort()
        return array

    def sort_pairs(self, keys: ndarray, values: ndarray) -> tuple[ndarray, ndarray]:
        if keys.dtype != np.int32:
            order = keys.argsort()
            return np.take_along_axis(keys, order, -1), np.take_along_axis(values, order, -1)
        # NumPy sorts values several times faster than indices, so the index goes into the low half of a wider key.
        packed = np.empty((*keys.shape, 2), "<i4")
        packed[..., 1], narrow = keys, packed.view("<f4")[..., 0]
        with np.errstate(over="ignore"):
            narrow[...] = values
        # A value that float32 holds exactly goes there itself, which saves gathering it.
        if not (is_packed := np.array_equal(narrow, values)):
            packed[..., 0] = np.arange(keys.shape[1], dtype=np.int32)
        packed.view("<i8")[..., 0].sort()
        if is_packed:
            return packed[..., 1].copy(), narrow.astype(values.dtype)
        order = packed[..., 0]
        permuted = values[0].take(order) if len(keys) == 1 else np.take_along_axis(values, order, -1)
        return packed[..., 1].copy(), permuted

    def look_up(self, keys: ndarray, values: ndarray, queries: ndarray) -> ndarray:
        if len(queries) > 512 and (stop := int(queries.max()) + 1) - (start := int(queries.min())) < 64 * len(queries):
            table, selection = np.zeros(stop - start, np.int8), slice(*keys.searchsorted((start, stop)))
            table[keys[selection] - start] = values[selection]
            return table.take(queries - start).astype(values.dtype)
        index = keys.searchsorted(queries)
        return values.take(index) * (keys.take(index) == queries)

    def search_rows(self, ordered: ndarray, rows: ndarray, values: ndarray) -> ndarray:
        positions, starts = np.empty(len(values), np.int64), rows.searchsorted(np.arange(len(ordered) + 1))
        for row in np.flatnonzero(starts[1:] > starts[:-1]).tolist():
            selection = slice(starts[row], starts[row + 1])
            positions[selection] = ordered[row].searchsorted(values[selection])
        return positions

    def to_scalar(self, array: ndarray) -> Any:
        return array.item()

    def nonzero(self, mask: ndarray) -> ndarray:
        return mask.ravel().nonzero()[0]


def _get_range(size: int) -> ndarray:
    """Return a read-only ``arange(size)``."""
    return _RANGE[:size] if size <= len(_RANGE) else np.arange(size)


def _find_table_cells(values: ndarray, scale: float) -> ndarray:
    scaled = values * scale
    scaled += _BUCKET_TABLE_SIZE / 2
    return scaled.astype(np.int32)


@lru_cache(maxsize=32)
def _build_bucket_table(edges: tuple[float, ...], dtype: np.dtype) -> tuple[ndarray, float, ndarray]:
    """Build a fine grid whose cells hold their bucket, or -1 where an edge crosses them and at both ends."""
    rounded_edges = np.array(edges, dtype)
    finite_edges = rounded_edges[np.isfinite(rounded_edges)]
    scale = _BUCKET_TABLE_SIZE / (2.02 * float(np.abs(finite_edges).max(initial=1.0)))
    crossed_cells = _find_table_cells(finite_edges, scale)
    table = crossed_cells.searchsorted(np.arange(_BUCKET_TABLE_SIZE)) + np.isneginf(rounded_edges).sum()
    table[crossed_cells] = table[0] = table[-1] = -1
    return rounded_edges, scale, table.astype(np.int32)
