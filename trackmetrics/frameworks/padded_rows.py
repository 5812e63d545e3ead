"""Find the rows of an update that come from a batch's padding, by tracing its target back to the batch's tensors."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trackmetrics.backends import list_dense_tensors
from trackmetrics.frameworks.padding import PADDING_ALTERNATIVES, PaddedBatch
from trackmetrics.inputs.sampler import count_rows

_TOKEN_SLICES = (slice(None), slice(1, None)), (slice(None), slice(None, -1))  # A language model's shifted labels.


class LoaderBatch(NamedTuple):
    """What one loader contributes to a step, and where its padding is, if it has any."""

    data: object
    padding: PaddedBatch | None


class _Source(NamedTuple):
    """A tensor of a batch, and a mask of its shape that marks the padding."""

    values: Tensor
    is_padding: Tensor


def select_unpadded_rows(batches: Sequence[LoaderBatch], target: Any) -> list[int]:
    """Return the indices of the rows of `target` that are not padding.

    The evidence is, in this order: shared memory, equal values, and a row count that is a multiple of a batch's size.

    Raises:
        ValueError: If none of those decides.
    """
    if all(batch.padding and batch.padding.sample_count == 1 for batch in batches):
        return []
    row_count, sample_masks, sources = count_rows(target), [], []
    if not row_count:
        return []
    for data, padding in batches:
        tensors = [tensor for tensor in list_dense_tensors(data) if tensor.ndim]
        sample_count = padding.sample_count if padding else len(tensors[0]) if tensors else 0
        sample_masks.append(torch.arange(sample_count, device="cpu") == (padding.sample_index if padding else -1))
        sources += [source for tensor in tensors if (source := _create_source(tensor, sample_masks[-1]))]
    is_padding = None
    if (tensors := list_dense_tensors(target)) and tensors[0] is target:
        is_padding = _trace_target(target, [source for source in sources if source.values.device == target.device])
    if is_padding is None:
        is_padding = _match_row_count(row_count, sample_masks)
    if is_padding is not None:
        rows = is_padding.reshape(row_count, -1)
        if torch.equal(rows.any(1), rows.all(1)):
            return (~rows.any(1)).nonzero().flatten().tolist()
    raise ValueError(
        f"cannot identify the sample that DistributedSampler repeats: update got {row_count} rows that cannot be "
        f"assigned to the {' + '.join(str(len(mask)) for mask in sample_masks)} samples of the batch. Call "
        "update(input, target, mask=...) once for each loader's batch, with its own target tensor and the samples on "
        f"axis 0; tokens need no flattening. {PADDING_ALTERNATIVES}"
    )


def _create_source(tensor: Tensor, sample_mask: Tensor) -> _Source | None:
    """The samples are on axis 0, or on axis 1 of a time-major tensor."""
    if len(sample_mask) not in tensor.shape[:2] or not tensor.numel():
        return None
    trailing_axes = (1,) * (tensor.ndim - 1 - tensor.shape.index(len(sample_mask)))
    return _Source(tensor, sample_mask.to(tensor.device).view(-1, *trailing_axes).expand(tensor.shape))


def _trace_target(target: Tensor, sources: Sequence[_Source]) -> Tensor | None:
    """Return which elements of `target` are padding, if it is a view or a recognizable copy of `sources`."""
    for values, is_padding in sources:
        start = target.storage_offset() - values.storage_offset()
        last = start + sum((size - 1) * stride for size, stride in zip(target.shape, target.stride()))
        shares_memory = target.untyped_storage().data_ptr() == values.untyped_storage().data_ptr()
        if shares_memory and values.is_contiguous() and 0 <= start <= last < values.numel():
            return is_padding.contiguous().as_strided(target.shape, target.stride(), start)
    flat = target.flatten()
    if (concatenated := _match_concatenation(flat, sources)) is not None:
        return concatenated
    matches: list[Tensor] = []
    for source in sources:  # Only a source's first match counts, since constant labels equal their transpose.
        variants = _iterate_variants(source, sources, flat)
        matches += itertools.islice((mask.flatten() for values, mask in variants if _is_equal(values, flat)), 1)
    return _get_consensus(matches)


def _match_concatenation(flat: Tensor, sources: Sequence[_Source]) -> Tensor | None:
    parts = []
    while len(flat):
        part = _get_consensus(mask.flatten() for values, mask in sources if _is_equal(values, flat[: values.numel()]))
        if part is None:
            return None
        parts.append(part)
        flat = flat[len(part) :]
    return torch.cat(parts) if parts else None


def _iterate_variants(source: _Source, sources: Sequence[_Source], flat: Tensor) -> Iterator[_Source]:
    """Yield `source` shifted, transposed, filtered by value, and filtered by each mask in the batch."""
    shape = source.values.shape
    masks = [one for one, _ in sources if one.shape == shape[: one.ndim] and not one.is_floating_point()]
    for index in [(), *_TOKEN_SLICES] if len(shape) > 1 else [()]:
        values, is_padding = source.values[index], source.is_padding[index]
        yield _Source(values, is_padding)
        if values.numel() == len(flat) and len(shape) > 1:
            yield _Source(values.transpose(0, 1), is_padding.transpose(0, 1))
        elif values.numel() > len(flat):
            selections = [mask[index].bool() for mask in masks if mask.ndim >= len(index)]
            if values.dtype == flat.dtype != torch.bool:
                selections.append(torch.isin(values, flat))
            yield from (_Source(values[selected], is_padding[selected]) for selected in selections)


def _match_row_count(row_count: int, sample_masks: Sequence[Tensor]) -> Tensor | None:
    """Take the rows as the samples of one batch or of all in turn, or else as equal runs of rows for each sample."""
    candidates = [mask for mask in sample_masks if len(mask) == row_count]
    if sum(map(len, sample_masks)) == row_count:
        candidates += [torch.cat(list(masks)) for masks in (sample_masks, reversed(sample_masks))]
    divisors = (mask for mask in sample_masks if len(mask) and row_count % len(mask) == 0)
    return _get_consensus(candidates or (mask.repeat_interleave(row_count // len(mask)) for mask in divisors))


def _is_equal(values: Tensor, flat: Tensor) -> bool:
    return values.numel() == len(flat) and bool((values.flatten() == flat).all())


def _get_consensus(masks: Iterable[Tensor]) -> Tensor | None:
    """Return the mask that all of `masks` equal, if there is one."""
    masks = list(masks)
    return masks[0] if masks and all(itertools.starmap(torch.equal, itertools.pairwise(masks))) else None
