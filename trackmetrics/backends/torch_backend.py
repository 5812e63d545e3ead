"""The primitives for tensors on an accelerator."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trackmetrics.backends import fused


class TorchBackend:
    """See `Backend`."""

    is_host = False
    block_size, segment_size = 1 << 24, 1 << 26
    int8, int16, int32, int64 = torch.int8, torch.int16, torch.int32, torch.int64
    boolean, float32, float64 = torch.bool, torch.float32, torch.float64

    is_float = staticmethod(Tensor.is_floating_point)
    cast = staticmethod(Tensor.to)
    bitcast = staticmethod(Tensor.view)
    contiguous = staticmethod(Tensor.contiguous)
    moveaxis = staticmethod(torch.moveaxis)
    broadcast_to = staticmethod(torch.broadcast_to)
    minimum = staticmethod(torch.minimum)
    maximum = staticmethod(torch.maximum)
    isnan = staticmethod(torch.isnan)
    exp_in_place = staticmethod(Tensor.exp_)
    log = staticmethod(torch.log)
    log1p = staticmethod(torch.log1p)
    amin = staticmethod(torch.amin)
    amax = staticmethod(torch.amax)

    def is_bool(self, array: Tensor) -> bool:
        return array.dtype is torch.bool

    def is_column_major(self, array: Tensor) -> bool:
        return array.stride(0) < array.stride(1)

    def copy(self, array: Tensor) -> Tensor:
        return array.clone(memory_format=torch.contiguous_format)

    def from_host(self, array: np.ndarray, like: Tensor) -> Tensor:
        return upload_array(array, like.device)

    def full(self, shape: tuple[int, ...], value: float, dtype: torch.dtype, like: Tensor) -> Tensor:
        return torch.full(shape, value, dtype=dtype, device=like.device)

    def arange(self, size: int, like: Tensor) -> Tensor:
        return torch.arange(size, device=like.device)

    def stack(self, arrays: Sequence[Tensor], axis: int = 0) -> Tensor:
        return torch.stack(tuple(arrays), axis)

    def concatenate(self, arrays: Sequence[Tensor], axis: int = 0) -> Tensor:
        return torch.cat(tuple(arrays), axis)

    def repeat(self, array: Tensor, counts: np.ndarray) -> Tensor:
        return array.repeat_interleave(self.from_host(counts, array), output_size=int(counts.sum()))

    def take(self, array: Tensor, index: Tensor, axis: int = -1) -> Tensor:
        return array.index_select(axis, index)

    def put(self, array: Tensor, index: Tensor, values: Tensor | float) -> None:
        array.scatter_(0, index, values)

    def where(self, condition: Tensor, chosen: Tensor | float, otherwise: Tensor | float) -> Tensor:
        return torch.where(condition, chosen, otherwise)

    def clip(self, array: Tensor, low: float, high: float) -> Tensor:
        return array.clip(low, high)

    def vecdot(self, left: Tensor, right: Tensor) -> Tensor:
        return (left * right).sum(-1)

    def to_half_bits(self, array: Tensor, dtype: torch.dtype) -> Tensor:
        narrow = array.to(dtype)
        return narrow.view(torch.int16) if dtype is torch.bfloat16 else narrow

    def from_half_bits(self, array: Tensor) -> Tensor:
        return (array.view(torch.bfloat16) if array.dtype is torch.int16 else array).float()

    def may_be_true(self, condition: Tensor) -> bool:
        return True

    def count_true(self, mask: Tensor) -> Tensor:
        return fused.count_true(mask) if mask.numel() > 1 << 18 and fused.has_kernels(mask) else mask.sum(1)

    def bincount(self, index: Tensor, size: int, weights: Tensor | None = None) -> Tensor:
        # torch.bincount waits for the device to learn the largest index.
        if weights is None:
            weights = index.new_ones(1, dtype=torch.int64).expand(len(index))
        return weights.new_zeros(size).index_add_(0, index if index.itemsize >= 4 else index.int(), weights)

    def scatter_reduce(self, array: Tensor, index: Tensor, values: Tensor, reduction: str) -> None:
        array.scatter_reduce_(0, index, values, reduction)

    def insert(self, arrays: Sequence[Tensor], slots: Tensor, values: Sequence[Tensor | float]) -> list[Tensor]:
        size = len(arrays[0]) + len(slots)
        old_slots = self.nonzero(slots.new_ones(size, dtype=torch.bool).scatter_(0, slots, False))
        return [
            array.new_empty(size).scatter_(0, old_slots, array).scatter_(0, slots, inserted)
            for array, inserted in zip(arrays, values)
        ]

    def bucketize(self, values: Tensor, edges: tuple[float, ...]) -> Tensor:
        return torch.bucketize(values.contiguous(), _upload_edges(edges, values.dtype, values.device), right=True)

    def find_top_class(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        top, index = scores.max(0)
        return index, top

    def gather_classes(self, scores: Tensor, index: Tensor) -> Tensor:
        return scores.gather(0, index[None].long())[0]

    def scatter_classes(self, scores: Tensor, index: Tensor, values: Tensor | float) -> None:
        self.put(scores, index[None], values[None] if isinstance(values, Tensor) else values)

    def sort(self, array: Tensor) -> Tensor:
        return array.sort().values

    def argsort(self, array: Tensor) -> Tensor:
        return array.argsort()

    def sort_pairs(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        ordered, order = keys.sort()
        return ordered, values.gather(-1, order)

    def searchsorted(self, ordered: Tensor, values: Tensor) -> Tensor:
        return torch.searchsorted(ordered.contiguous(), values.contiguous())

    def look_up(self, keys: Tensor, values: Tensor, queries: Tensor) -> Tensor:
        index = self.searchsorted(keys, queries)
        return values[index] * (keys[index] == queries)

    def search_rows(self, ordered: Tensor, rows: Tensor, values: Tensor) -> Tensor:
        if len(ordered) == 1:
            return self.searchsorted(ordered[0], values)
        size, flat = ordered.shape[1], ordered.reshape(-1)
        offsets, positions = rows * size - 1, torch.zeros_like(rows)
        for bit in reversed(range(size.bit_length())):  # A binary search of all rows at once.
            candidates = (positions + (1 << bit)).clamp_(max=size)
            positions = torch.where(flat[offsets + candidates] < values, candidates, positions)
        return positions

    def sum_segments(self, values: Tensor, starts: Tensor) -> Tensor:
        if len(starts) == 1:
            return values.sum()[None]
        if values.is_floating_point():  # Differences of a running sum would lose the small segments' precision.
            offsets = torch.cat([starts, starts.new_full((1,), len(values))])
            return torch.segment_reduce(values, "sum", offsets=offsets, unsafe=True)
        running = torch.cat([starts.new_zeros(1), values.cumsum(0)])
        return running[starts].diff(append=running[-1:])

    def to_host(self, array: Tensor) -> np.ndarray:
        if not array.is_cuda or array.nbytes > 1 << 26:  # Pinned memory is never returned to the operating system.
            return array.cpu().numpy()
        # Waiting for an event holds up only this thread, and only until its own stream gets there.
        pinned = array.to("cpu", non_blocking=True)
        torch.cuda.current_stream(array.device).record_event().synchronize()
        return pinned.numpy().copy()

    def to_scalar(self, array: Any) -> Any:
        return self.to_host(array).item()

    def nonzero(self, mask: Tensor) -> Tensor:
        flat = mask.reshape(-1)
        if not flat.is_cuda:
            return flat.nonzero()[:, 0]
        return torch.nonzero_static(flat, size=self.to_scalar(flat.count_nonzero()))[:, 0]


def upload_array(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy `array` to `device` without waiting. The caller may overwrite it at once."""
    tensor = torch.from_numpy(array.copy())
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


@lru_cache(maxsize=32)
def _upload_edges(edges: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return upload_array(torch.tensor(edges, dtype=dtype, device="cpu").numpy(), device)
