"""Converts tensors, arrays, tables, lists and class names to arrays, which may be views of the caller's memory."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from trackmetrics.backends import Array, from_tensor, get_backend, is_host_device
from trackmetrics.backends.dispatch import HOST_DEVICE_TYPES

type ClassIndices = Mapping[str, int]

_NUMPY_FLOATS = (np.dtype(np.float32), np.dtype(np.float64))
_HALF_DTYPES = {torch.float16: torch.float16, torch.bfloat16: torch.bfloat16, np.dtype(np.float16): torch.float16}
_NATIVE_DTYPES = {torch.float32, torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool}
_NATIVE_NUMPY_DTYPES = {*_NUMPY_FLOATS, *map(np.dtype, ("int64", "int32", "uint8", "bool"))}
_UNSIGNED_DTYPES = {torch.uint16, torch.uint32, torch.uint64}  # Torch has few operators for these.


class RaggedArray(list[Array]):
    """The samples of a batch, which differ in shape."""


def convert_to_array(
    value: Any, name: str, class_indices: ClassIndices | None = None, keep_half: bool = False
) -> Array | RaggedArray:
    """Convert the argument `name`, without its autograd graph.

    Strings are looked up in `class_indices`. Floats are widened to at least 32 bits, except that `keep_half` exempts a
    16-bit tensor on an accelerator.
    """
    if type(value) is torch.Tensor and not value.is_nested:
        return from_tensor(value if value.dtype in _NATIVE_DTYPES else _convert_dtype(value, name, keep_half))
    if is_nested(value):
        return RaggedArray(convert_to_dense(sample, name) for sample in value)
    if isinstance(value, torch.Tensor):
        return convert_to_array(_unwrap_tensor(value, name), name, None, keep_half)
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int | float | str | None):
        return _convert_samples(value, name, class_indices)
    if isinstance(value, np.ndarray) and hasattr(value, "mask") and value.mask.any():
        raise ValueError(f"{name} is a masked array; pass its data, with mask=~{name}.mask")
    array = np.asarray(value.toarray() if hasattr(value, "toarray") else value)
    if array.dtype.kind not in "biuf":
        array = _convert_objects(value, array, name, class_indices)
    if array.dtype.kind == "f" and array.dtype not in _NUMPY_FLOATS:
        return array.astype(np.float32 if array.itemsize <= 4 else np.float64)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def view_on_host(value: object) -> Array | None:
    """Return a view of an array or tensor on the host that needs no conversion, and otherwise ``None``."""
    if type(value) is torch.Tensor:
        is_native = value.dtype in _NATIVE_DTYPES and value.is_cpu and not value.is_nested
        return value.numpy(force=True) if is_native and "cpu" in HOST_DEVICE_TYPES else None
    return value if type(value) is np.ndarray and value.dtype in _NATIVE_NUMPY_DTYPES else None


def convert_to_dense(value: object, name: str) -> Array:
    """Convert an argument that must have one shape."""
    array = convert_to_array(value, name)
    if isinstance(array, RaggedArray):
        raise ValueError(f"{name} must have one shape, got parts of shapes {[tuple(part.shape) for part in array]}")
    return array


def get_half_dtype(value: Any) -> torch.dtype | None:
    """Return the 16-bit float type that all of `value` has, if any."""
    if type(value) in (list, tuple) and value and not isinstance(value[0], int | float):
        dtypes = set(map(get_half_dtype, value))
        return dtypes.pop() if len(dtypes) == 1 else None
    return _HALF_DTYPES.get(getattr(value, "dtype", None))


def is_nested(value: object) -> bool:
    """Whether `value` is a ``torch.nested`` tensor, or another library's container of the same name."""
    return (isinstance(value, torch.Tensor) and value.is_nested) or type(value).__name__ == "NestedTensor"


def _convert_dtype(tensor: torch.Tensor, name: str, keep_half: bool) -> torch.Tensor:
    if tensor.is_complex():
        raise ValueError(f"{name} must hold real numbers, got {tensor.dtype}")
    if not tensor.is_floating_point():
        return tensor.long() if tensor.dtype in _UNSIGNED_DTYPES else tensor
    if keep_half and tensor.dtype in _HALF_DTYPES and not is_host_device(tensor.device):
        return tensor
    return tensor.detach().float()


def _unwrap_tensor(tensor: Any, name: str) -> torch.Tensor:
    """Return the plain tensor in a subclass, such as a parameter or a ``DTensor``."""
    if not hasattr(tensor, "placements"):
        return tensor.detach().as_subclass(torch.Tensor)
    mesh = tensor.device_mesh
    if not all(mesh.size(axis) == 1 or placement.is_replicate() for axis, placement in enumerate(tensor.placements)):
        # Gathering it here would be a collective call, and `update` is local.
        raise ValueError(
            f"{name} is a DTensor with placements {tensor.placements}, so this rank holds only part of it. Pass "
            f"{name}.full_tensor() on every rank, or {name}.to_local() if it is sharded by samples"
        )
    return tensor.to_local().detach() + 0  # The addition completes a pending asynchronous collective.


def _convert_samples(samples: Sequence[object], name: str, class_indices: ClassIndices | None) -> Array | RaggedArray:
    arrays = []
    for sample in samples:
        if isinstance(array := convert_to_array(sample, name, class_indices), RaggedArray):
            raise ValueError(f"{name} is ragged within a sample; pad the sample and pass mask=, or flatten it")
        arrays.append(array)
    return get_backend(arrays[0]).stack(arrays) if len({array.shape for array in arrays}) == 1 else RaggedArray(arrays)


def _convert_objects(value: Any, array: np.ndarray, name: str, class_indices: ClassIndices | None) -> np.ndarray:
    """Convert class names, or a table whose columns differ in type."""
    items = array.ravel().tolist()
    has_strings = any(isinstance(item, str) for item in items)
    if has_strings and class_indices is not None:
        if unknown := [item for item in items if item not in class_indices]:
            raise ValueError(
                f"{name} holds {unknown[0]!r}, which is not a unique entry of class_names={list(class_indices)[:12]}; "
                "pass class_names= with every label, or class indices"
            )
        return np.array([class_indices[item] for item in items]).reshape(array.shape)
    if not has_strings and array.dtype.kind == "O" and array.ndim:
        try:
            return (np.where(value.isna(), math.nan, array) if hasattr(value, "isna") else array).astype(np.float64)
        except TypeError, ValueError:
            pass
    remedy = "class_names= if these are class names" if has_strings else "preprocess= to convert it"
    raise ValueError(
        f"{name} must be a tensor, an array or a list of real numbers, got {type(value).__name__} of {array.dtype}; "
        f"pass {remedy}"
    )
