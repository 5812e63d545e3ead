"""Selects the backend of an array, and moves arrays between backends."""

from typing import cast

import numpy as np
import torch
from torch import Tensor

from trackmetrics.backends.numpy_backend import NumpyBackend
from trackmetrics.backends.protocol import Array, Backend
from trackmetrics.backends.torch_backend import TorchBackend, upload_array

# Tensors on these devices are reduced by NumPy. Apple's GPUs have no float64.
HOST_DEVICE_TYPES = {"cpu", "mps"}

NUMPY_BACKEND: Backend[Array] = cast(Backend[Array], NumpyBackend())
_TORCH_BACKEND: Backend[Tensor] = TorchBackend()
_BACKENDS: dict[type, Backend[Array]] = {np.ndarray: NUMPY_BACKEND, Tensor: cast(Backend[Array], _TORCH_BACKEND)}


def get_backend(array: Array) -> Backend[Array]:
    """Return the primitives that serve `array`."""
    return _BACKENDS.get(type(array)) or _BACKENDS[Tensor if isinstance(array, Tensor) else np.ndarray]


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic | Tensor)


def get_device(array: Array) -> torch.device | None:
    """Return the accelerator that holds `array`, or ``None`` on the host."""
    return None if type(array) is np.ndarray or not isinstance(array, Tensor) else array.device


def is_host_device(device: torch.device) -> bool:
    return device.type in HOST_DEVICE_TYPES


def from_tensor(tensor: Tensor) -> Array:
    """View `tensor` as an array of its backend, without its autograd graph."""
    if ("cpu" if tensor.is_cpu else tensor.device.type) in HOST_DEVICE_TYPES:
        return tensor.numpy(force=True)
    return cast(Array, tensor.detach() if tensor.requires_grad else tensor)


def read_host_scalar(value: object) -> float | None:
    """Return the number in a tensor without axes on the host, or ``None`` for anything else."""
    if type(value) is Tensor and value.is_cpu and not value.ndim and "cpu" in HOST_DEVICE_TYPES:
        return float(value.item())
    return None


def to_tensor(array: Array | Tensor | float) -> Tensor:
    """Return a tensor that shares no memory with `array`."""
    return array.clone() if isinstance(array, Tensor) else torch.from_numpy(np.array(array, order="C"))


def to_host(array: Array) -> np.ndarray:
    return get_backend(array).to_host(array)


def move_array(array: Array, device: torch.device | None) -> Array:
    """Move `array` to `device`, where ``None`` is the host."""
    if device is None or is_host_device(device):
        is_half = isinstance(array, Tensor) and array.itemsize == 2 and array.is_floating_point()
        return to_host(array.float() if is_half else array)  # type: ignore[attr-defined]
    if isinstance(array, np.ndarray):
        return cast(Array, upload_array(array, device))
    return array.to(device, non_blocking=True)
