"""Primitives that read a large tensor once, for the devices that run Triton kernels."""

import importlib.util
import math
import os
from collections.abc import Callable
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor

from trackmetrics.backends.protocol import Array
lazy from trackmetrics.backends import kernels

# The kernels are opt-in, since they have run only in Triton's interpreter.
KERNEL_DEVICE_TYPES = {"cuda"} if os.environ.get("TRACKMETRICS_TRITON") == "1" else set()
MAX_PAIR_CLASSES = 30  # The cost of a histogram in registers grows with its bins.
MAX_SUMMARY_CLASSES = 1 << 24  # A class index must be exact in float32.
_SCORE_DTYPES = {torch.float16, torch.bfloat16, torch.float32}
_LABEL_DTYPES = {torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64}
_MOMENT_BLOCK = 2048


def has_kernels(array: Any) -> bool:
    """Whether the device of `array` runs the kernels."""
    device = array.device
    return getattr(device, "type", None) in KERNEL_DEVICE_TYPES and _can_launch(device)


def takes_scores(scores: Any) -> bool:
    return scores.dtype in _SCORE_DTYPES and has_kernels(scores)


def takes_labels(labels: Any) -> bool:
    return labels.dtype in _LABEL_DTYPES and has_kernels(labels)


@cache
def _can_launch(device: torch.device) -> bool:
    if importlib.util.find_spec("triton") is None:
        return False
    try:
        encode_labels(cast(Array, torch.zeros(1, dtype=torch.int64, device=device)), 2, None, torch.int8)
    except Exception:  # Triton needs a C compiler and a recent GPU, and has no way to ask for either.
        return False
    return True


def _launch(kernel: Any, program_count: int, *arguments: Any, **options: Any) -> None:
    """Launch on the device of the first argument."""
    index = arguments[0].device.index
    if index is None or index == torch.cuda.current_device():
        kernel[(program_count,)](*arguments, **options)
    else:
        with torch.cuda.device(index):
            kernel[(program_count,)](*arguments, **options)


def _as_arrays(function: Callable[..., Tensor]) -> Callable[..., Array]:
    return cast(Callable[..., Array], function)


def _round_up(size: int) -> int:
    """Return the first power of two that is at least `size`."""
    return 1 << (size - 1).bit_length()


@_as_arrays
def encode_labels(labels: Tensor, class_count: int, ignore_index: int | None, dtype: torch.dtype) -> Tensor:
    """Return integer `labels` as `dtype`, with -1 for `ignore_index` and -2 for those out of range."""
    codes, size = torch.empty(labels.shape, dtype=dtype, device=labels.device), labels.numel()
    arguments = size, class_count, ignore_index or 0, ignore_index is not None, 2048
    _launch(kernels.encode_labels, math.ceil(size / 2048), labels.contiguous(), codes, *arguments)
    return codes


def _describe_planes(scores: Tensor) -> tuple[int, tuple[int, ...], int, int]:
    """Return the number of planes, the sizes and strides that the kernels take, and their tile."""
    if scores.ndim == 2:
        plane_count, (sample_count, class_count), plane_stride = 1, scores.shape, 0
        sample_stride, class_stride = scores.stride()
    else:
        plane_count, class_count, sample_count = scores.shape
        plane_stride, class_stride, sample_stride = scores.stride()
    # A tile runs along the axis that is contiguous in memory.
    classes = 1 if class_stride > sample_stride else min(_round_up(class_count), 1024)
    return plane_count, (sample_count, class_count, plane_stride, class_stride, sample_stride), 1024 // classes, classes


@_as_arrays
def summarize_classes(
    scores: Tensor, labels: Tensor, ignore_index: int | None, has_rank: bool, has_softmax: bool
) -> Tensor:
    """Return a float32 row for each sample of ``(n, classes)`` or ``(planes, classes, n)`` scores.

    It has the result of `encode_labels`, the top class and its score, which is NaN if any is. With `has_softmax` there
    follow the true class's score, the log-sum-exp less the top score, the lowest score and the sum of the scores. With
    `has_rank` the last is the number of classes that rank above the true one.
    """
    plane_count, geometry, samples, classes = _describe_planes(scores)
    field_count = 3 + 4 * has_softmax + has_rank
    records = torch.empty((plane_count * geometry[0], field_count), dtype=torch.float32, device=scores.device)
    arguments = *geometry, ignore_index or 0, ignore_index is not None, field_count, samples, classes
    program_count = plane_count * math.ceil(geometry[0] / samples)
    _launch(kernels.summarize_classes, program_count, scores, labels.contiguous(), records, *arguments)
    return records


@_as_arrays
def count_class_pairs(scores: Tensor, labels: Tensor, ignore_index: int | None) -> Tensor:
    """Count the samples by label and top class, into a row that starts with a ``(classes + 2, classes + 1)`` matrix.

    Its first row has the labels out of range, and its second the ignored ones and padding. The last column has the
    samples with a NaN score.
    """
    plane_count, geometry, samples, classes = _describe_planes(scores)
    bin_count, repeats = max(32, _round_up((geometry[1] + 2) * (geometry[1] + 1))), 2 * classes
    counts = torch.zeros((1, bin_count), dtype=torch.int64, device=scores.device)
    arguments = *geometry, ignore_index or 0, ignore_index is not None, bin_count, repeats, samples, classes
    program_count = plane_count * math.ceil(geometry[0] / (samples * repeats))
    _launch(kernels.count_class_pairs, program_count, scores, labels.contiguous(), counts, *arguments)
    return counts


@_as_arrays
def sum_moments(predictions: Tensor, targets: Tensor) -> Tensor:
    """Return a float64 row for each block of flat values, without those whose target is NaN.

    It has their count, the NaN predictions, both means, both sums of squared deviations, the sum of the products of
    deviations, and the squared and absolute errors.
    """
    size = len(predictions)
    records = torch.empty((math.ceil(size / _MOMENT_BLOCK), 9), dtype=torch.float64, device=predictions.device)
    arguments = predictions.contiguous(), targets.contiguous(), records, size, _MOMENT_BLOCK
    _launch(kernels.sum_moments, len(records), *arguments, num_warps=2)
    return records


def count_true(mask: Tensor) -> Tensor:
    """Count along the last axis of a ``(rows, n)`` mask, without widening it as torch does."""
    row_count, size = mask.shape
    rows = min(_round_up(row_count), 128) if mask.stride(0) < mask.stride(1) else 1
    block = 2048 // rows
    repeats = 16 if size >= 8 * block else 1
    counts = torch.zeros(row_count, dtype=torch.int64, device=mask.device)
    program_count = math.ceil(row_count / rows) * math.ceil(size / (block * repeats))
    arguments = row_count, size, *mask.stride(), repeats, rows, block
    _launch(kernels.count_true, program_count, mask.view(torch.uint8), counts, *arguments)
    return counts


@_as_arrays
def count_between_edges(keys: Tensor, edges: Tensor, starts: Tensor, max_edge_count: int) -> Tensor:
    """Count the even keys of each row by the first of the row's sorted odd `edges` above them.

    A row's edges run from one of `starts` to the next. The result has a row for each edge: the keys that are less
    than the edge by more than one, and those less by one.
    """
    counts = torch.zeros((len(edges), 2), dtype=torch.int32, device=keys.device)
    arguments = keys.contiguous(), edges, starts, counts, keys.shape[1], max_edge_count.bit_length(), 1024
    _launch(kernels.count_between_edges, len(keys) * math.ceil(keys.shape[1] / 1024), *arguments)
    return counts
