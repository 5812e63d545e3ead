"""Integer sort keys for floats, so that ranking is a sort of values, which is many times faster than one of indices."""

from collections.abc import Iterator

import numpy as np

from trackmetrics.backends import Array, get_backend


def convert_to_descending_keys(values: Array) -> Array:
    """Overwrite contiguous `values` with even integers that increase as they decrease, and tie where they tie.

    The largest even integer stays unused.
    """
    backend, bit_count = get_backend(values), 8 * values.itemsize
    bits, magnitude_mask = _view_bits(values), (1 << (bit_count - 1)) - 1
    if backend.to_scalar(bits.min()) >= 0:  # The sign bit is spare.
        bits -= (1 << (bit_count - 2)) - 2
        bits *= -2
        return bits
    # Real data leaves most exponents unused. Closing the gap around zero frees a bit.
    gap, highest = magnitude_mask - 1, 0
    for block in _iterate_blocks(bits):
        magnitudes = block & magnitude_mask
        highest = max(highest, backend.to_scalar(magnitudes.max()))
        magnitudes -= 1
        magnitudes &= magnitude_mask  # Zeros become the largest.
        gap = min(gap, backend.to_scalar(magnitudes.min()))
    if highest - gap >= (1 << (bit_count - 2)) - 4:
        flat = backend.where(values == values, values, 0).reshape(-1)
        return backend.searchsorted(backend.sort(backend.copy(flat)), flat).reshape(values.shape) * -2
    for block in _iterate_blocks(bits):
        magnitudes = block & magnitude_mask
        magnitudes -= gap
        magnitudes &= ~(magnitudes >> (bit_count - 1))  # Zeros stay zero.
        block >>= bit_count - 1
        magnitudes ^= block
        block -= magnitudes
        block += block
    return bits


def convert_magnitudes_to_keys(values: Array) -> Array:
    """Overwrite `values` with even integers in the order of their magnitudes. Doubling shifts the sign bit out."""
    bits = _view_bits(values)
    bits -= 1 << (8 * values.itemsize - 2)
    bits += bits
    return bits


def compute_ascending_keys(values: np.ndarray) -> np.ndarray:
    """Return new int32 keys that increase and tie with each row of `values` on the host."""
    if values.itemsize == 4:
        bits = values.view(np.int32)
        signs, keys = bits >> 31, bits & 0x7FFF_FFFF
        keys ^= signs
        keys -= signs
        return keys
    order = values.argsort(-1)
    ordered = np.take_along_axis(values, order, -1)
    is_increase = np.zeros(values.shape, np.int32)
    is_increase[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    ranks = np.empty_like(is_increase)
    np.put_along_axis(ranks, order, is_increase.cumsum(-1, out=is_increase), -1)
    return ranks


def _view_bits(values: Array) -> Array:
    backend = get_backend(values)
    return backend.bitcast(values, backend.int32 if values.itemsize == 4 else backend.int64)


def _iterate_blocks(array: Array) -> Iterator[Array]:
    flat, size = array.reshape(-1), get_backend(array).segment_size
    return (flat[start : start + size] for start in range(0, len(flat), size))
