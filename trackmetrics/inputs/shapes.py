"""Shape arithmetic shared by the layouts of dense and ragged batches."""

from collections.abc import Sequence

from trackmetrics.backends import Array, get_backend

type Shape = tuple[int | None, ...]  # None where the samples of a ragged batch differ.


def squeeze_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """Return `shape` without its axes of size 1."""
    return tuple(size for size in shape if size != 1)


def remove_axis(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return shape[:axis] + shape[axis + 1 :]


def broadcast_to_target(array: Array, name: str, shape: tuple[int, ...], class_axis: int | None = None) -> Array:
    """Broadcast the argument `name` to `shape`: over `class_axis`, or over the axes after its own."""
    shape, given_shape = tuple(shape), tuple(array.shape)
    if squeeze_shape(given_shape) == squeeze_shape(shape):
        return array.reshape(shape)
    if class_axis is not None and given_shape == remove_axis(shape, class_axis):
        array = array.reshape(*shape[:class_axis], 1, *shape[class_axis + 1 :])
    elif len(given_shape) <= len(shape) and all(size in (1, full) for size, full in zip(given_shape, shape)):
        array = array.reshape(given_shape + (1,) * (len(shape) - len(given_shape)))
    else:
        raise ValueError(
            f"{name} has shape {given_shape}, but it must have the shape of target {shape} or of its leading axes"
        )
    return get_backend(array).broadcast_to(array, shape)
