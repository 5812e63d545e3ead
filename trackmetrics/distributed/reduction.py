"""An all-reduce of arbitrary mergeable values, in which a rank receives log2(world_size) messages."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from trackmetrics.distributed.connection import Connection

type Sums = Mapping[str, np.ndarray]
type _Layouts = dict[str, tuple[list[int], str]]  # The shape and dtype of each sum.
type _PartialResult[Payload] = tuple[_Layouts, Payload] | str  # A string is an error message.


class ReductionError(RuntimeError):
    """The ranks' values could not be merged. It is raised on every rank, and the connection remains usable."""


def all_reduce[Payload](
    connection: Connection, sums: Sums, payload: Payload, merge: Callable[[Payload, Payload], Payload]
) -> tuple[Sums, Payload] | ReductionError:
    """See `RankGroup.all_reduce`. A `ReductionError` is returned, since an exception would close the connection."""

    def merge_partial_results(left: _PartialResult[Payload], right: _PartialResult[Payload]) -> _PartialResult[Payload]:
        if isinstance(left, str) or isinstance(right, str):
            return left if isinstance(left, str) else right
        try:
            merged_payload = merge(left[1], right[1])
            return _merge_layouts(left[0], right[0]), merged_payload
        except Exception as error:  # Other ranks are waiting for this partial result, so the error replaces it.
            return str(error) or repr(error)

    local_layouts = {key: (list(array.shape), array.dtype.str) for key, array in sums.items()}
    result = _reduce_over_tree(connection, (local_layouts, payload), merge_partial_results)
    if isinstance(result, str):
        return ReductionError(result)
    layouts, merged_payload = result
    return _add_over_ring(connection, sums, layouts) if layouts else {}, merged_payload


def _reduce_over_tree(connection: Connection, value: Any, merge: Callable[[Any, Any], Any]) -> Any:
    """Recursive doubling. Both ranks of a pair evaluate the same ``merge(lower, higher)``, so results are identical.

    If the world size exceeds a power of two by k, the first k even ranks delegate to their successors.
    """
    rank = connection.rank
    level_count = connection.world_size.bit_length() - 1
    delegate_count = connection.world_size - (1 << level_count)
    is_paired = rank < 2 * delegate_count
    if is_paired and rank % 2 == 0:
        connection.send(rank + 1, value)
        return connection.receive(rank + 1)
    if is_paired:
        value = merge(connection.receive(rank - 1), value)
    index = rank // 2 if is_paired else rank - delegate_count
    for level in range(level_count):
        peer_index = index ^ (1 << level)
        peer = 2 * peer_index + 1 if peer_index < delegate_count else peer_index + delegate_count
        received = connection.exchange(peer, value)
        value = merge(value, received) if rank < peer else merge(received, value)
    if is_paired:
        connection.send(rank - 1, value)
    return value


def _merge_layouts(left: _Layouts, right: _Layouts) -> _Layouts:
    """Gloo aborts the process if the sizes in an all-reduce differ, so the ranks agree on them first."""
    layouts = dict(left)
    for key, (shape, dtype) in right.items():
        other_shape, other_dtype = layouts.get(key, (shape, dtype))
        if shape != other_shape:
            raise ValueError(f"statistic {key!r} has shape {other_shape} on one rank and {shape} on another")
        layouts[key] = shape, np.promote_types(dtype, other_dtype).str
    return layouts


def _add_over_ring(connection: Connection, sums: Sums, layouts: _Layouts) -> Sums:
    """Run one all-reduce per dtype. A rank that lacks a key contributes zeros."""
    totals: dict[str, np.ndarray] = {}
    for dtype in sorted({dtype for _, dtype in layouts.values()}):
        shapes = {key: shape for key, (shape, key_dtype) in layouts.items() if key_dtype == dtype}
        addends = [sums[key] if key in sums else np.zeros(shape, dtype) for key, shape in shapes.items()]
        buffer = np.concatenate(addends, axis=None, dtype=dtype)
        connection.all_reduce(buffer)
        segments = np.split(buffer, np.cumsum([addend.size for addend in addends[:-1]], dtype=int))
        totals |= {key: segment.reshape(shape) for (key, shape), segment in zip(shapes.items(), segments)}
    return totals
