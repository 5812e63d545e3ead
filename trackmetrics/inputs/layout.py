"""Finds the class axis of a batch, and reshapes the arguments of an update to rows or planes."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trackmetrics.backends import Array, get_backend, to_host
from trackmetrics.inputs.ragged import RaggedBatch
from trackmetrics.inputs.shapes import Shape, broadcast_to_target, remove_axis, squeeze_shape
from trackmetrics.inputs.task import SIZE_OPTIONS, Task

DISTRIBUTION_TOLERANCE = 0.05  # Allows for probabilities that were rounded to a few digits.
_MIN_PLANE_SIZE = 2048  # From this many positions per sample, class planes are read in place.
_MIN_SEQUENCE_SCORES = 1 << 20


class LayoutHints(NamedTuple):
    """What earlier batches have shown, which decides for a batch whose shapes are ambiguous.

    Attributes:
        class_axis: The class axis, which is -1 if it was the last.
        is_one_hot: For a multiclass input with the shape of its target, whether both had a class axis.
        has_logit_pairs: For binary scores of both classes, whether those of this epoch are logits.
    """

    class_axis: int | None = None
    is_one_hot: bool | None = None
    has_logit_pairs: bool | None = None


class ArrangedBatch(NamedTuple):
    """The arguments of an update in a standard layout.

    `input` has shape ``(n,)`` for one column or for class indices, and otherwise ``(n, columns)`` or, as planes,
    ``(samples, columns, n)``. `target`, `mask` and `sample_weight` have that shape, without the class axis in a
    multiclass task, but for a `target` that is a distribution over the classes.
    """

    input: Array
    target: Array
    mask: Array | None = None
    sample_weight: Array | None = None


@dataclass(frozen=True)
class LayoutResolver:
    """Arranges the batches of `task`. `score_metric` names a metric for which class indices are not enough."""

    task: Task
    class_dim: int | None = None
    score_metric: str | None = None

    def __post_init__(self) -> None:
        if self.class_dim == 0:
            raise ValueError("class_dim cannot be 0, which is the axis of the samples; transpose the input")

    def join_ragged(self, batch: RaggedBatch, hints: LayoutHints) -> tuple[ArrangedBatch, LayoutHints]:
        """Join a ragged batch into dense rows."""
        if not batch.samples["input"]:
            return ArrangedBatch(np.empty(0), np.empty(0)), hints
        shape, target_shape = batch.get_shape("input"), batch.get_shape("target")
        if self.task.kind == "plain":
            fixed_axes = [axis for axis in range(1, len(shape)) if shape[axis] and len(shape) > 2]
            return ArrangedBatch(**batch.join_rows(fixed_axes[-1] if fixed_axes else None, False)), hints
        candidates = [axis for axis in range(1, len(shape)) if shape[axis] == self.task.column_count]
        target_axis_count = len(target_shape) - (len(target_shape) > 2 and target_shape[-1] == 1)
        if self.task.kind == "binary" and len(shape) > target_axis_count and 2 in shape[2:]:
            return ArrangedBatch(**batch.join_rows(shape.index(2, 2), True)), hints
        has_no_extra_axis = self.task.kind == "multiclass" and len(shape) <= target_axis_count
        if self.task.column_count == 1 or (has_no_extra_axis and not (candidates and len(shape) > 2)):
            return ArrangedBatch(**batch.join_rows(None, True)), hints
        axis = self._choose_class_axis(candidates, shape, target_shape, hints)
        rows = batch.join_rows(axis, self.task.kind == "multiclass" and not has_no_extra_axis)
        return ArrangedBatch(**rows), _remember_axis(hints, axis, shape)

    def arrange(self, batch: ArrangedBatch, hints: LayoutHints) -> tuple[ArrangedBatch, LayoutHints]:
        """Reshape dense arguments, and return them with the hints for later batches."""
        input, target, mask, sample_weight = batch
        column_count, is_multiclass = self.task.column_count, self.task.kind == "multiclass"
        shape, target_shape = tuple(input.shape), tuple(target.shape)
        if 0 in shape and 0 in target_shape:
            empty_shape = (0, column_count) if column_count > 1 else (0,)
            return ArrangedBatch(input.reshape(empty_shape), target.reshape(0 if is_multiclass else empty_shape)), hints
        has_same_shape = squeeze_shape(shape) == squeeze_shape(target_shape)
        if has_same_shape and is_multiclass:
            axes = self._find_distribution_axes(input, target.reshape(shape), hints)
            hints = hints._replace(is_one_hot=bool(axes))
            if not axes:
                self._reject_class_indices(shape)
        else:
            axes = None
        if has_same_shape and (column_count == 1 or axes == []):
            per_target = _broadcast_all(mask, sample_weight, target_shape, None)
            flat = [None if array is None else array.reshape(-1) for array in per_target]
            return ArrangedBatch(input.reshape(-1), target.reshape(-1), *flat), hints
        if self.task.kind == "binary":  # Scores for both classes.
            column_count, is_multiclass = 2, True
        if shape == (column_count,) and (target.ndim == 0 if is_multiclass else has_same_shape):
            input, shape = input[None], (1, column_count)
        if axes is None:
            axes = [
                axis
                for axis in range(1, len(shape))
                if shape[axis] == column_count > 1
                and (
                    squeeze_shape(remove_axis(shape, axis)) == squeeze_shape(target_shape)
                    if is_multiclass
                    else has_same_shape
                )
            ]
        axis = self._choose_class_axis(axes, shape, target_shape, hints)
        if not is_multiclass:
            per_target = _broadcast_all(mask, sample_weight, shape, axis)
        else:
            per_target = _broadcast_all(
                mask, sample_weight, remove_axis(shape, axis) if has_same_shape else target_shape, None
            )
        outer_size, inner_size = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        keeps_planes = inner_size >= _MIN_PLANE_SIZE and self.task.kind != "binary"

        # Long sequences are often slices, as of shifted logits, which joining them into rows would copy.
        has_sequences = (
            axis == 2 == len(shape) - 1 and column_count > 2 and shape[1] * column_count >= _MIN_SEQUENCE_SCORES
        )

        def reshape(array: Array, width: int) -> Array:
            if has_sequences:
                sequences = get_backend(array).moveaxis(array.reshape(*shape[:2], width), 2, 1)
                return sequences[:, 0] if width == 1 else sequences
            planes: Array = array.reshape(outer_size, width, inner_size)
            if not keeps_planes:
                planes = get_backend(planes).moveaxis(planes, 1, 2).reshape(-1, width)
            return planes[:, 0] if width == 1 else planes

        target_count = self.task.target_count
        arranged = ArrangedBatch(
            reshape(input, column_count),
            reshape(target, column_count if has_same_shape else 1),
            *(None if array is None else reshape(array, target_count) for array in per_target),
        )
        return arranged, _remember_axis(hints, axis, shape)

    def _find_distribution_axes(self, input: Array, target: Array, hints: LayoutHints) -> list[int]:
        """Return the axes on which a target in the shape of `input` may be one-hot, or none for class indices."""
        shape, backend = tuple(input.shape), get_backend(input)
        axes = [axis for axis in range(1, len(shape)) if shape[axis] == self.task.column_count]
        if not axes or hints.is_one_hot:
            return axes
        if not backend.is_host:
            if hints.is_one_hot is False:
                return []
            if backend.is_float(input):
                return axes
            # Integers on both sides: the values of this one batch decide for all later ones.
            input, target = to_host(input), to_host(target)
        if input.dtype.kind == "f" and not np.array_equal(input, input.round(), equal_nan=True):
            return [axis for axis in axes if _is_distribution(target, axis)] or axes
        axes = [axis for axis in axes if _is_distribution(target, axis)]
        is_integer = input.dtype.kind in "iu" and target.dtype.kind in "iu"
        if self.score_metric or self.class_dim is not None or (hints.is_one_hot is None and not is_integer):
            return axes
        axes = [axis for axis in axes if _is_distribution(input, axis)]
        # A few short sequences of class indices can look one-hot by chance.
        if not axes or target.size >= (4 if self.task.column_count > 2 else 16) * self.task.column_count:
            return axes
        if hints.is_one_hot is None:
            raise ValueError(
                f"input and target {shape} could be one-hot rows or sequences of class indices; pass "
                f"class_dim={axes[-1]} for one-hot rows, or flatten the class indices"
            )
        return []

    def _reject_class_indices(self, shape: Shape) -> None:
        if self.score_metric:
            raise ValueError(
                f"input {shape} has the shape of target, as class indices do, but {self.score_metric} needs a score "
                f"for each of the {self.task.column_count} classes. Pass scores, with class indices or one-hot rows as "
                "the target, or choose metrics that only count"
            )

    def _choose_class_axis(self, candidates: list[int], shape: Shape, target_shape: Shape, hints: LayoutHints) -> int:
        if not candidates:
            raise ValueError(self._describe_mismatch(shape, target_shape))
        preferred = hints.class_axis if self.class_dim is None else self.class_dim
        if preferred is not None and len(shape) > 2:
            axis = preferred + len(shape) if preferred < 0 else preferred
            if axis in candidates:
                return axis
            if self.class_dim is not None:
                raise ValueError(
                    f"class_dim={preferred} does not fit input {shape} with target {target_shape}; "
                    f"the {shape[candidates[0]]} classes are on axis {candidates[0]}"
                )
        first, last = candidates[0], candidates[-1]
        if first != last:
            raise ValueError(
                f"input {shape} could have its {shape[first]} classes on axis {first} or {last}; "
                f"say which with class_dim={first} or class_dim={last}"
            )
        return first

    def _describe_mismatch(self, shape: Shape, target_shape: Shape) -> str:
        kind, column_count = self.task.kind, self.task.column_count
        if column_count == 1:
            option = SIZE_OPTIONS["regression" if kind == "regression" else "multiclass"]
            expected = f"one score for each target, in the same shape; for more columns of scores, set {option}"
        else:
            target = "that shape without it" if kind == "multiclass" else "the same shape"
            expected = (
                f"input with {SIZE_OPTIONS[kind]}={column_count} on an axis after the first, and target in {target}"
            )
        return f"input has shape {shape} and target {target_shape}, but {kind} metrics need {expected}"


def _remember_axis(hints: LayoutHints, axis: int, shape: Shape) -> LayoutHints:
    """Record a class axis in a form that holds for later batches, which may have more or fewer axes."""
    return hints if len(shape) == 2 else hints._replace(class_axis=-1 if axis == len(shape) - 1 else axis)


def _broadcast_all(
    mask: Array | None, sample_weight: Array | None, shape: tuple[int, ...], class_axis: int | None
) -> list[Array | None]:
    arguments = ("mask", mask), ("sample_weight", sample_weight)
    return [None if array is None else broadcast_to_target(array, name, shape, class_axis) for name, array in arguments]


def _is_distribution(array: np.ndarray, axis: int) -> bool:
    """Whether `array` sums to 1 along `axis`, apart from positions that are all zero, as masked ones may be."""
    sums = array.sum(axis)
    is_normalized = abs(sums - 1) <= DISTRIBUTION_TOLERANCE
    return bool(array.min() >= 0 and (is_normalized | (sums == 0)).all() and 2 * is_normalized.sum() > sums.size)
