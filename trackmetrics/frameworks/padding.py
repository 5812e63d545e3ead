"""Locate, in a loader's batches, the sample that a ``DistributedSampler`` repeats. A rank has at most one."""

import copy
from collections import deque
from collections.abc import Iterator
from numbers import Integral
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

PADDING_ALTERNATIVES = (
    "Alternatively, make the dataset size a multiple of the world size, or pass remove_padding=False to count the "
    "repeated sample"
)


class PaddedBatch(NamedTuple):
    """The batch of a pass that has the padding, as sample `sample_index` of its `sample_count`."""

    batch_index: int
    sample_index: int
    sample_count: int


def has_padding(loader: object) -> bool:
    """Return whether `loader` repeats a sample on this rank."""
    if (sampler := _find_distributed_sampler(loader)) is None:
        return False
    return sampler.rank + (len(sampler) - 1) * sampler.num_replicas >= len(sampler.dataset)


def record_batches(loader: Any) -> Any:
    """Return `loader`, or if its batch sampler may reorder the padding, a copy that records where it goes."""
    # A loader that resumes does not start with its first batch, and may need the state of the sampler's iterator.
    if not isinstance(loader, DataLoader) or hasattr(loader, "load_state_dict"):
        return loader
    batch_sampler = _get_batch_sampler(loader)
    if not has_padding(loader) or _is_sequential(batch_sampler) or isinstance(batch_sampler, _BatchRecorder):
        return loader
    duplicate, name = copy.copy(loader), "sampler" if loader.batch_sampler is None else "batch_sampler"
    vars(duplicate)[name] = _BatchRecorder(batch_sampler, _find_distributed_sampler(loader))  # `setattr` refuses.
    return duplicate


def locate_padding(loader: object) -> PaddedBatch | None:
    """Return where the padding of `loader` is, or ``None`` if its batch sampler has not yielded it in this pass."""
    batch_sampler = _get_batch_sampler(loader)
    if isinstance(batch_sampler, _BatchRecorder):
        return batch_sampler.padded_batch
    if not _is_sequential(batch_sampler):
        raise _create_sampler_error(batch_sampler, f"the batches of a {type(loader).__name__} cannot be recorded")
    # With drop_last, an incomplete batch is never reached.
    batch_size = 1 if batch_sampler is None else batch_sampler.batch_size
    batch_index, sample_index = divmod(len(_find_distributed_sampler(loader)) - 1, batch_size)
    return PaddedBatch(batch_index, sample_index, sample_index + 1)


class _BatchRecorder:
    """A proxy of a batch sampler. Iterating the sampler a second time could give other batches."""

    padded_batch: PaddedBatch | None
    _batch_sampler: Any
    _distributed_sampler: Any

    def __init__(self, batch_sampler: Any, sampler: DistributedSampler[int]) -> None:
        vars(self).update(_batch_sampler=batch_sampler, _distributed_sampler=sampler, padded_batch=None)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_batch_sampler"), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._batch_sampler, name, value)

    def __len__(self) -> int:
        return len(self._batch_sampler)

    def __iter__(self) -> Iterator[Any]:
        vars(self)["padded_batch"] = padding = None
        for batch_index, batch in enumerate(self._batch_sampler):
            if self.padded_batch is None:
                indices = batch.tolist() if hasattr(batch, "tolist") else batch
                if not isinstance(indices, list | tuple | range) or not all(isinstance(i, Integral) for i in indices):
                    raise _create_sampler_error(self._batch_sampler, "its batches are not lists of integer indices")
                padding = _get_last_index(self._distributed_sampler) if padding is None else padding
                if padding in indices:
                    vars(self)["padded_batch"] = PaddedBatch(batch_index, indices.index(padding), len(indices))
            yield batch


def _get_last_index(sampler: Any) -> int:
    """Return the dataset index that `sampler` yields last in its current pass."""
    if any(base.__name__ == "DistributedSamplerWrapper" for base in type(sampler).__mro__):
        # Lightning's wrapper would draw again from the wrapped sampler. Its `dataset` holds the current draw.
        return sampler.dataset[deque(DistributedSampler.__iter__(sampler), 1)[0]]
    return deque(sampler, 1)[0]


def _create_sampler_error(batch_sampler: object, cause: str) -> ValueError:
    return ValueError(
        f"cannot locate the sample that DistributedSampler repeats: {type(batch_sampler).__name__} may reorder it, and "
        f"{cause}. Use a plain DataLoader whose batch_sampler yields lists of indices. {PADDING_ALTERNATIVES}"
    )


def _get_batch_sampler(loader: object) -> Any:
    """With ``batch_size=None``, a loader's `sampler` can be a batch sampler."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    if batch_sampler is not None or isinstance(sampler := getattr(loader, "sampler", None), DistributedSampler):
        return batch_sampler
    return sampler


def _is_sequential(batch_sampler: Any) -> bool:
    """Return whether the batches have the sampler's order and a fixed size, as with torch's and torchdata's class."""
    if not isinstance(batch_sampler, BatchSampler):
        return batch_sampler is None
    is_standard = type(batch_sampler).__iter__.__module__.partition(".")[0] in ("torch", "torchdata")
    return is_standard and isinstance(batch_sampler.sampler, DistributedSampler)


def _find_distributed_sampler(loader: object) -> Any:
    attributes = getattr(_get_batch_sampler(loader), "__dict__", {}).values()
    candidates = (*attributes, getattr(loader, "sampler", None))
    return next((sampler for sampler in candidates if isinstance(sampler, DistributedSampler)), None)
