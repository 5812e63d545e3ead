"""Joins the samples of a ragged batch into rows."""

from collections.abc import Mapping

from trackmetrics.backends import Array, get_backend
from trackmetrics.inputs.conversion import RaggedArray
from trackmetrics.inputs.shapes import Shape, squeeze_shape


class RaggedBatch:
    """The arguments of an update by name, of which at least one is ragged. The padded ones are cropped to match.

    Attributes:
        samples: The samples of each argument, without the empty ones.
    """

    def __init__(self, arguments: Mapping[str, Array | RaggedArray]) -> None:
        self._ragged_names = [name for name, argument in arguments.items() if isinstance(argument, RaggedArray)]
        sample_count = len(arguments[self._ragged_names[0]])
        for name, argument in arguments.items():
            shape = (len(argument),) if isinstance(argument, RaggedArray) else tuple(argument.shape)
            if shape[:1] != (sample_count,):
                raise ValueError(f"{name} has shape {shape}, but the ragged batch has {sample_count} sequences")
        nonempty = [
            index
            for index in range(sample_count)
            if any(0 not in arguments[name][index].shape for name in self._ragged_names)
        ]
        self.samples = {name: [argument[index] for index in nonempty] for name, argument in arguments.items()}
        for name in self._ragged_names:
            if len({sample.ndim for sample in self.samples[name]}) > 1:
                shapes = sorted({tuple(sample.shape) for sample in self.samples[name]})
                raise ValueError(f"the samples of {name} must have the same number of axes, got shapes {shapes}")

    def get_shape(self, name: str) -> Shape:
        """Return the shape of an argument, with ``None`` for the sizes that vary."""
        sizes_by_axis = zip(*{tuple(sample.shape) for sample in self.samples[name]})
        return len(self.samples[name]), *(sizes[0] if len(set(sizes)) == 1 else None for sizes in sizes_by_axis)

    def join_rows(self, class_axis: int | None, has_index_targets: bool) -> dict[str, Array]:
        """Return each argument with a row for each position, and a column for each entry of `class_axis`.

        Only ``input`` has that axis if `has_index_targets`. Otherwise, each argument with as many axes has it.
        """
        axis_count = self.samples["input"][0].ndim
        arranged: dict[str, tuple[list[Array], int]] = {}
        for name, samples in self.samples.items():
            has_class_axis = name == "input" or (samples[0].ndim == axis_count and not has_index_targets)
            if class_axis not in (None, axis_count) and has_class_axis:
                samples = [get_backend(sample).moveaxis(sample, class_axis - 1, -1) for sample in samples]
            arranged[name] = samples, samples[0].ndim - (has_class_axis and class_axis is not None)
        reference_name = self._ragged_names[0]
        reference_samples, reference_axis_count = arranged[reference_name]
        expected_lengths = [tuple(sample.shape[:reference_axis_count]) for sample in reference_samples]
        joined = {}
        for name, (samples, position_axis_count) in arranged.items():
            if name not in self._ragged_names:
                samples = _fit_padded_samples(samples, expected_lengths, position_axis_count)
            for sample, expected in zip(samples, expected_lengths):
                lengths = tuple(sample.shape[: position_axis_count or len(expected)])
                if lengths != expected and squeeze_shape(lengths) != squeeze_shape(expected):
                    raise ValueError(
                        f"{name} has a sequence of lengths {lengths} where {reference_name} has {expected}"
                    )
            if position_axis_count != 1:
                trailing_shape = samples[0].shape[position_axis_count:] if position_axis_count else ()
                samples = [sample.reshape(-1, *trailing_shape) for sample in samples]
            joined[name] = get_backend(samples[0]).concatenate(samples)
        return joined


def _fit_padded_samples(samples: list[Array], lengths: list[tuple[int, ...]], axis_count: int) -> list[Array]:
    """Crop each sample to its `lengths`, or repeat it if it is one number for its whole sequence."""
    if not axis_count:
        return [get_backend(sample).broadcast_to(sample, shape) for sample, shape in zip(samples, lengths)]
    return [sample[tuple(slice(length) for length in shape[:axis_count])] for sample, shape in zip(samples, lengths)]
