"""The array primitives that statistics are written over."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch

# A NumPy array on the host, or a tensor on an accelerator. Outside this package only the operators and methods that
# both types share are used, and NumPy's type stands for both.
type Array = np.ndarray[Any, Any]
type DType = Any  # A data type of the backend that it is passed to.


class Backend[A](Protocol):
    """Primitives over arrays of type `A`. Those up to `to_host` never wait for an accelerator."""

    is_host: bool
    block_size: int  # The number of scores to process at a time.
    segment_size: int  # The number of keys that a sequence of elementwise operations runs on at a time.
    int8: DType
    int16: DType
    int32: DType
    int64: DType
    boolean: DType
    float32: DType
    float64: DType

    def is_float(self, array: A, /) -> bool: ...
    def is_bool(self, array: A, /) -> bool: ...
    def is_column_major(self, array: A, /) -> bool: ...
    def cast(self, array: A, dtype: DType, /) -> A: ...
    def bitcast(self, array: A, dtype: DType, /) -> A: ...
    def copy(self, array: A, /) -> A: ...
    def contiguous(self, array: A, /) -> A: ...
    def from_host(self, array: np.ndarray, like: A, /) -> A: ...
    def full(self, shape: tuple[int, ...], value: float, dtype: DType, like: A, /) -> A: ...
    def arange(self, size: int, like: A, /) -> A: ...
    def stack(self, arrays: Sequence[A], axis: int = 0, /) -> A: ...
    def concatenate(self, arrays: Sequence[A], axis: int = 0, /) -> A: ...
    def moveaxis(self, array: A, source: int, destination: int, /) -> A: ...
    def broadcast_to(self, array: A, shape: tuple[int, ...], /) -> A: ...
    def repeat(self, array: A, counts: np.ndarray, /) -> A: ...
    def take(self, array: A, index: A, axis: int = -1, /) -> A: ...
    def put(self, array: A, index: A, values: A | float, /) -> None: ...
    def where(self, condition: A, chosen: A | float, otherwise: A | float, /) -> A: ...
    def clip(self, array: A, low: float, high: float, /) -> A: ...
    def minimum(self, left: A, right: A, /) -> A: ...
    def maximum(self, left: A, right: A, /) -> A: ...
    def isnan(self, array: A, /) -> A: ...
    def exp_in_place(self, array: A, /) -> A: ...
    def log(self, array: A, /) -> A: ...
    def log1p(self, array: A, /) -> A: ...
    def amin(self, array: A, axis: int, /) -> A: ...
    def amax(self, array: A, axis: int, /) -> A: ...
    def vecdot(self, left: A, right: A, /) -> A: ...

    def to_half_bits(self, array: A, dtype: torch.dtype, /) -> A:
        """Narrow floats to `dtype`. NumPy has no bfloat16, so that type is stored as its bits, in int16."""

    def from_half_bits(self, array: A, /) -> A:
        """Widen the result of `to_half_bits` to float32."""

    def may_be_true(self, condition: A, /) -> bool:
        """Whether any of `condition` is true. An accelerator answers ``True`` without looking."""

    def count_true(self, mask: A, /) -> A:
        """Count along the last axis of a ``(rows, n)`` mask."""

    def bincount(self, index: A, size: int, weights: A | None = None, /) -> A:
        """Count, or sum `weights`, by a flat `index` in ``[0, size)``."""

    def scatter_reduce(self, array: A, index: A, values: A, reduction: str, /) -> None:
        """Combine `values` into the flat `array` at `index`, which may repeat, by "sum", "amin" or "amax"."""

    def insert(self, arrays: Sequence[A], slots: A, values: Sequence[A | float], /) -> list[A]:
        """Insert each of `values` into a copy of its flat 64-bit array. The sorted `slots` index the copies."""

    def bucketize(self, values: A, edges: tuple[float, ...], /) -> A:
        """Count the sorted `edges`, rounded to the precision of `values`, that lie at or below each value."""

    def find_top_class(self, scores: A, /) -> tuple[A, A]:
        """Return the index and value of the first maximum in each column of ``(classes, n)``. NaN propagates."""

    def gather_classes(self, scores: A, index: A, /) -> A:
        """Return ``scores[index[i], i]`` for every ``i``."""

    def scatter_classes(self, scores: A, index: A, values: A | float, /) -> None:
        """Set ``scores[index[i], i]`` for every ``i``."""

    def sort(self, array: A, /) -> A:
        """Sort along the last axis. It may overwrite `array`."""

    def argsort(self, array: A, /) -> A: ...

    def sort_pairs(self, keys: A, values: A, /) -> tuple[A, A]:
        """Sort ``(rows, n)`` `keys` along the last axis, and permute `values` of that shape alike."""

    def searchsorted(self, ordered: A, values: A, /) -> A:
        """Count the entries of the flat array `ordered` that are less than each of `values`."""

    def look_up(self, keys: A, values: A, queries: A, /) -> A:
        """Return the value of each query, or 0. `values` fit in int8, and no query is above the sorted `keys`."""

    def search_rows(self, ordered: A, rows: A, values: A, /) -> A:
        """Apply `searchsorted` to ``ordered[rows[i]]`` and ``values[i]`` for every ``i``. `rows` is sorted."""

    def sum_segments(self, values: A, starts: A, /) -> A:
        """Sum `values` from each of the strictly increasing `starts` to the next, or to the end."""

    def to_host(self, array: A, /) -> np.ndarray:
        """Return the values as a NumPy array. It waits for an accelerator."""

    def to_scalar(self, array: A | np.generic, /) -> Any:
        """Return the one value of `array` as a Python number. It waits for an accelerator."""

    def nonzero(self, mask: A, /) -> A:
        """Return the flat indices where `mask` is true. It waits for an accelerator."""
