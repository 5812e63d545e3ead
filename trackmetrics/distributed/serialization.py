"""Encode nested values as a JSON description followed by raw array data. Decoding executes nothing."""

import json
from typing import Any

import numpy as np

_LENGTH_BYTES = 8
_MIN_NARROWED_INTEGERS, _MIN_NARROWED_FLOATS = 1 << 9, 1 << 13
_ARRAY_KEY = ""  # An object with a list under this key describes an array.


def encode_message(value: object) -> bytearray:
    """Encode what JSON can hold, and NumPy values anywhere inside it. Tuples decode as lists.

    The layout is: total length, description length, description, array data.
    """
    arrays: list[Any] = []

    def describe_array(node: Any) -> dict[str, Any]:
        if not isinstance(dtype := getattr(node, "dtype", None), np.dtype) or dtype.hasobject:
            raise TypeError(f"cannot send a value of type {type(node).__name__} to another rank: {node!r}")
        array = np.ascontiguousarray(node if node.size < _MIN_NARROWED_INTEGERS else _narrow_dtype(node))
        arrays.append(array)
        is_scalar = not node.ndim and np.isscalar(node)
        return {_ARRAY_KEY: (node.shape, array.dtype.str, None if is_scalar else dtype.str)}

    encoder = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=describe_array)
    description = encoder.encode(value).encode()
    message = bytearray().join([bytes(_LENGTH_BYTES), len(description).to_bytes(_LENGTH_BYTES), description, *arrays])
    message[:_LENGTH_BYTES] = len(message).to_bytes(_LENGTH_BYTES)
    return message


def _narrow_dtype(array: np.ndarray) -> np.ndarray:
    """Counts are int64 and a sketch's scores are float64, but a smaller dtype usually holds them exactly."""
    if array.dtype == np.int64 and array.min() >= 0:
        return array.astype(np.min_scalar_type(array.max()))
    if array.size >= _MIN_NARROWED_FLOATS and array.dtype == np.float64:
        with np.errstate(all="ignore"):
            narrowed = array.astype(np.float32)
        return narrowed if np.array_equal(narrowed, array) else array
    return array


def get_message_length(prefix: bytearray) -> int:
    """Return the total length of the message that starts with `prefix`."""
    return int.from_bytes(prefix[:_LENGTH_BYTES])


def decode_message(message: bytearray) -> Any:
    """Invert `encode_message`. Trailing padding is ignored, and the arrays do not alias `message`."""
    offset = 2 * _LENGTH_BYTES + int.from_bytes(message[_LENGTH_BYTES : 2 * _LENGTH_BYTES])

    def read_array(node: dict[str, Any]) -> Any:
        nonlocal offset
        if type(description := node.get(_ARRAY_KEY)) is not list:
            return node
        shape, wire_dtype, dtype = description
        array: np.ndarray = np.ndarray(shape, wire_dtype, message, offset)
        offset += array.nbytes
        return array.astype(dtype) if dtype else array[()]

    return json.JSONDecoder(object_hook=read_array).raw_decode(message[2 * _LENGTH_BYTES : offset].decode())[0]
