"""Operations on all arrays in nested dicts, lists and tuples."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor

from trackmetrics.backends.dispatch import get_device, is_array, move_array, to_host
from trackmetrics.backends.protocol import Array

_MAX_PACKED_BYTES = 1 << 22


def map_arrays[T](function: Callable[[Array], object], tree: T) -> T:
    """Rebuild `tree` with `function` applied to every array."""
    mapped: object = tree
    if isinstance(tree, dict):
        mapped = {key: map_arrays(function, value) for key, value in tree.items()}
    elif isinstance(tree, tuple | list):
        mapped = getattr(tree, "_make", type(tree))([map_arrays(function, value) for value in tree])
    elif is_array(tree):
        mapped = function(cast(Array, tree))
    return cast(T, mapped)


def iterate_arrays(tree: Any) -> Iterator[Array]:
    if isinstance(tree, dict | tuple | list):
        for value in tree.values() if isinstance(tree, dict) else tree:
            yield from iterate_arrays(value)
    elif is_array(tree):
        yield tree


def list_dense_tensors(batch: object) -> list[Tensor]:
    """Return the plain, strided tensors of a loader's `batch`, which may also nest mappings and dataclasses."""
    if type(batch) is Tensor:
        return [batch] if batch.layout == torch.strided and not batch.is_nested else []
    if dataclasses.is_dataclass(batch):
        batch = [getattr(batch, field.name) for field in dataclasses.fields(batch)]
    items = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, tuple | list) else ()
    return [tensor for item in items for tensor in list_dense_tensors(item)]


def count_bytes(tree: object) -> int:
    return sum(array.nbytes for array in iterate_arrays(tree))


def find_device(tree: object) -> torch.device | None:
    """Return the first accelerator that holds an array of `tree`."""
    return next(filter(None, map(get_device, iterate_arrays(tree))), None)


def move_arrays[T](tree: T, device: torch.device | None) -> T:
    """Move all arrays to `device`, where ``None`` is the host."""
    return copy_to_host(tree) if device is None else map_arrays(lambda array: move_array(array, device), tree)


def copy_to_host[T](tree: T) -> T:
    """Return `tree` with NumPy arrays in place of its tensors. The small ones of a device share one transfer."""
    tensors_by_device: dict[torch.device, dict[int, Tensor]] = {}
    for array in cast(Iterator[object], iterate_arrays(tree)):
        if isinstance(array, Tensor):
            tensors_by_device.setdefault(array.device, {})[id(array)] = array
    if not tensors_by_device:
        return tree
    copies: dict[int, Array] = {}
    for tensors in tensors_by_device.values():
        small = [tensor for tensor in tensors.values() if tensor.nbytes <= _MAX_PACKED_BYTES]
        if small:
            parts = [_view_bytes(tensor) for tensor in small]
            packed = torch.from_numpy(to_host(cast(Array, torch.cat(parts))))
            for tensor, part in zip(small, packed.split([len(part) for part in parts])):
                copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
                _view_bytes(copy).copy_(part)
                copies[id(tensor)] = copy.numpy()
    return map_arrays(lambda array: copies[id(array)] if id(array) in copies else to_host(array), tree)


def _view_bytes(tensor: Tensor) -> Tensor:
    # A tensor of one element counts as contiguous with any stride.
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
