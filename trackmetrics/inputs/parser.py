"""The steps from the arguments of an update to a validated batch: convert, resolve the layout, validate."""

from dataclasses import dataclass
from typing import cast

import torch

from trackmetrics.backends import Array, get_device, move_array
from trackmetrics.inputs.conversion import ClassIndices, RaggedArray, convert_to_array, get_half_dtype, view_on_host
from trackmetrics.inputs.layout import ArrangedBatch, LayoutHints, LayoutResolver
from trackmetrics.inputs.ragged import RaggedBatch
from trackmetrics.inputs.validation import BatchValidator, ValidatedBatch

NO_HINTS = LayoutHints()


@dataclass(frozen=True)
class BatchParser:
    """Parses the batches of one task. It has no state.

    Attributes:
        class_indices: The index of each class name that a label may be.
    """

    resolver: LayoutResolver
    validator: BatchValidator
    class_indices: ClassIndices | None = None

    def parse(
        self,
        input: object,
        target: object,
        mask: object = None,
        sample_weight: object = None,
        hints: LayoutHints = NO_HINTS,
        device: torch.device | None = None,
    ) -> tuple[ValidatedBatch, LayoutHints]:
        """Return the batch on `device`, by default where `input` is, and the hints for later batches."""
        batch, hints = self.convert(input, target, mask, sample_weight, hints, device)
        is_arranged = mask is None and sample_weight is None and self.is_arranged(batch.input.shape, batch.target.shape)
        if self.resolver.task.kind != "plain" and not is_arranged:
            batch, hints = self.resolver.arrange(batch, hints)
        validated = self.validator.validate(batch, get_half_dtype(input), bool(hints.has_logit_pairs))
        if validated.logit_evidence is None or get_device(validated.scores) or not (validated.labels >= 0).any():
            return validated, hints
        if validated.logit_evidence and hints.has_logit_pairs is False:
            raise ValueError(
                "input has logits for both classes, but earlier batches of this epoch summed to 1 and were read as "
                "probabilities; pass from_logits=True"
            )
        return validated, hints._replace(has_logit_pairs=bool(validated.logit_evidence))

    def parse_clean(self, input: object, target: object) -> ValidatedBatch | None:
        """Apply `parse` to rows of floats on the host that need no more than a check of range, else return ``None``."""
        scores, targets = view_on_host(input), view_on_host(target)
        if scores is None or targets is None or scores.dtype.kind != "f" or not scores.size:
            return None
        if not self.is_arranged(scores.shape, targets.shape):
            return None
        labels = self.validator.convert_clean_targets(targets)
        if labels is None or self.validator.logit_error:
            return None
        return tuple.__new__(ValidatedBatch, (scores, labels, None, None, None, False, None, None))

    def is_arranged(self, input_shape: tuple[int, ...], target_shape: tuple[int, ...]) -> bool:
        """Whether arrays of these shapes are rows already, and so need no layout."""
        task = self.resolver.task
        if task.column_count == 1:
            return len(input_shape) == 1 and input_shape == target_shape
        expected_shape = input_shape[:1] if task.kind == "multiclass" else input_shape
        return len(input_shape) == 2 and input_shape[1] == task.column_count and target_shape == expected_shape

    def convert(
        self,
        input: object,
        target: object,
        mask: object = None,
        sample_weight: object = None,
        hints: LayoutHints = NO_HINTS,
        device: torch.device | None = None,
    ) -> tuple[ArrangedBatch, LayoutHints]:
        """Convert the arguments to dense arrays on one device."""
        kind = self.resolver.task.kind
        keeps_half = kind != "plain" and device is None  # On an accelerator, `Batch` widens them if it has to.
        arrays = (
            convert_to_array(input, "input", self.class_indices, keeps_half),
            convert_to_array(target, "target", self.class_indices, keeps_half and kind == "regression"),
            None if mask is None else convert_to_array(mask, "mask"),
            None if sample_weight is None else convert_to_array(sample_weight, "sample_weight"),
        )
        if RaggedArray in map(type, arrays):
            given = {name: array for name, array in zip(ArrangedBatch._fields, arrays) if array is not None}
            batch, hints = self.resolver.join_ragged(RaggedBatch(given), hints)
        else:
            batch = ArrangedBatch._make(arrays)
        if device is None and mask is None and sample_weight is None and batch.input.device == batch.target.device:
            return batch, hints
        device = device or get_device(batch.input)
        return ArrangedBatch._make(
            None if array is None else move_array(cast(Array, array), device) for array in batch
        ), hints
