"""Converts the `groups` argument, and finds the positions of a batch that each id and each sample covers."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from trackmetrics.backends import Array, get_backend, get_device, move_array
from trackmetrics.inputs.conversion import RaggedArray, convert_to_array, convert_to_dense, is_nested
from trackmetrics.inputs.parser import BatchParser
from trackmetrics.inputs.shapes import broadcast_to_target, remove_axis, squeeze_shape
from trackmetrics.inputs.validation import ValidatedBatch

MAX_ID_LENGTH = 256  # String ids share an array of fixed width, so the longest one sets the memory of all.
_MAX_EXACT_INTEGERS = frozendict({2: 1 << 8, 4: 1 << 24, 8: 1 << 53})  # By the item size of a float.


class Runs(NamedTuple):
    """Consecutive runs of positions, which are the samples on axis 0 unless there is an id for each position.

    Attributes:
        ids: The group of each run, if there are groups.
        lengths: The positions in each run, or ``None`` if that is always 1.
    """

    ids: Array | None
    lengths: np.ndarray | None
    are_samples: bool = True


def convert_group_ids(groups: Any) -> Array:
    """Return `groups` as a new array of int64, or on the host of strings."""
    is_list = isinstance(groups, list | tuple)
    if hasattr(first := groups[0] if is_list and groups else groups, "is_floating_point"):  # Tensors.
        item_size, array = first.itemsize, convert_to_dense(groups, "groups")
    else:
        array = np.array(groups, object) if is_list else np.asarray(groups)
        array = _convert_objects(array) if array.dtype.kind in "OT" else array
        item_size = array.itemsize
    backend = get_backend(array)
    if not backend.is_host:
        if backend.is_float(array):
            raise ValueError(f"groups must hold integers or strings, got {array.dtype}; pass groups.long()")
        return backend.copy(array) if array.dtype == backend.int64 else backend.cast(array, backend.int64)
    kind = array.dtype.kind
    if kind == "f":
        is_bad = ~(abs(array) <= _MAX_EXACT_INTEGERS.get(item_size, 0)) | (array != array.round())
        if is_bad.any():
            raise _create_id_error(array[is_bad][0].item())
    elif kind in "US" or (kind == "u" and array.max(initial=0) > np.iinfo(np.int64).max):
        array = np.strings.decode(array) if kind == "S" else array.astype(str)
        _check_id_length(length := int(np.strings.str_len(array).max(initial=1)))
        return array.astype(f"U{length}")
    elif kind not in "biu":
        raise ValueError(f"groups must hold integers or strings, got {array.dtype}; convert it with astype(str)")
    return array.astype(np.int64)


def _convert_objects(array: np.ndarray) -> np.ndarray:
    items = array.ravel().tolist()
    types = set(map(type, items))
    if all(issubclass(item_type, str) for item_type in types):
        _check_id_length(max(map(len, items), default=0))
        return np.array(items if types <= {str} else [str.__str__(item) for item in items], str).reshape(array.shape)
    if not types <= {int, bool}:
        items = [_convert_id(item) for item in items]
    try:
        if not any(issubclass(item_type, str | bytes) for item_type in types):
            return np.array(items, np.int64).reshape(array.shape)
    except OverflowError:
        pass  # Wider integers are kept as their digits.
    return _convert_objects(np.array([str(item) for item in items], object).reshape(array.shape))


def _convert_id(item: object) -> int | str:
    if isinstance(item, str | bytes):
        return item.decode() if isinstance(item, bytes) else str.__str__(item)
    if isinstance(item, int | np.integer | np.bool):
        return int(item)
    if isinstance(item, float | np.floating) and float(item).is_integer() and abs(float(item)) <= 1 << 53:
        return int(item)
    raise _create_id_error(item)


def _create_id_error(item: object) -> ValueError:
    return ValueError(
        f"groups holds {item!r:.80}, but an id is an integer or a string; give samples without a group an id such as "
        "'unknown'"
    )


def _check_id_length(length: int) -> None:
    if length > MAX_ID_LENGTH:
        raise ValueError(f"groups holds an id of {length} characters, but the limit is {MAX_ID_LENGTH}")


def factorize_ids(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct `ids`, and the index of each id among them."""
    if ids.dtype.kind == "i" and len(ids) and (low := int(ids.min())) + 4 * len(ids) > (high := int(ids.max())):
        offsets, is_present = ids - low if low else ids, np.zeros(high - low + 1, bool)
        is_present[offsets] = True
        distinct = is_present.nonzero()[0]
        return distinct + low, offsets if len(distinct) == len(is_present) else (is_present.cumsum() - 1).take(offsets)
    return np.unique(ids, return_inverse=True)


def find_runs(parser: BatchParser, arguments: Sequence[Any], batch: ValidatedBatch, ids: Array | None) -> Runs:
    """Match `ids`, or else the samples on axis 0, with the positions of the `batch` parsed from `arguments`."""
    task = parser.resolver.task
    position_count = len(batch.labels) * (
        batch.scores.shape[2] if task.kind != "plain" and batch.scores.ndim > 2 else 1
    )
    converted = [
        convert_to_array(value, "target", parser.class_indices) if _may_be_ragged(value) else value
        for value in arguments
    ]
    sample_index = None
    if ragged := next((array for array in converted if isinstance(array, RaggedArray)), None):
        # The parser repeats a number for each sample over that sample's positions, as it does weights.
        shape: tuple[int, ...] = (len(ragged),)
        sample_index = parser.convert(converted[0], converted[1], converted[2], np.arange(len(ragged)))[0].sample_weight
    else:
        shape = tuple(np.shape(converted[1])) or (1,)
        shape = (1, *shape) if task.kind != "plain" and position_count == 1 != shape[0] else shape
    if task.kind == "plain" and (arguments[2] is not None or arguments[3] is not None):
        sample_index = _select_kept_samples(parser, converted, sample_index)
    if sample_index is None:
        lengths = None if position_count == shape[0] else np.full(shape[0], position_count // max(1, shape[0]))
    else:
        lengths = np.bincount(move_array(sample_index, None), minlength=shape[0])
    if ids is None:
        return Runs(None, lengths)
    if get_device(ids) and get_device(ids) != get_device(batch.labels):
        ids = move_array(ids, get_device(batch.labels))
    given_shape = squeeze_shape(ids.shape)
    if not ids.ndim or given_shape == squeeze_shape(shape[:1]):
        return Runs(get_backend(ids).broadcast_to(ids.reshape(-1), shape[:1]), lengths)
    position_shapes = shape, *(remove_axis(shape, axis) for axis in range(1, len(shape)))
    is_per_position = math.prod(given_shape) == position_count and given_shape in map(squeeze_shape, position_shapes)
    if is_per_position and sample_index is None:
        return Runs(ids.reshape(-1), None, False)
    raise ValueError(
        f"groups has shape {tuple(ids.shape)}, but target has {shape}; pass one id for each of its {shape[0]} samples, "
        "or one for each position"
    )


def _may_be_ragged(value: object) -> bool:
    return isinstance(value, list | tuple) or is_nested(value)


def _select_kept_samples(parser: BatchParser, arguments: Sequence[Any], sample_index: Array | None) -> np.ndarray:
    """Return the sample of each row that a task without a kind keeps, which removes the rows of weight 0."""
    given = [move_array(array, None) for array in parser.convert(*arguments)[0][2:] if array is not None]
    shape = max((array.shape for array in given), key=len)
    index = np.arange(shape[0]) if sample_index is None else move_array(sample_index, None)
    is_kept = np.all([broadcast_to_target(array, "mask", shape) > 0 for array in given], 0)
    return broadcast_to_target(index, "groups", shape)[is_kept]
