"""Accelerate. Its trackers are sinks as they are: ``metrics.log_to(accelerator.trackers)``."""

import math
import weakref
from collections.abc import Sized
from typing import Any

from torch.utils.data import DataLoader

from trackmetrics.frameworks.extras import require_extra

with require_extra("accelerate", "accelerate"):
    from accelerate import Accelerator
    from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher, IterableDatasetShard

__all__ = ["unpadded"]

# For each dataset without a length: the loader's iteration and the number of samples in it.
_sample_counts: weakref.WeakKeyDictionary[IterableDatasetShard, tuple[int, int]] = weakref.WeakKeyDictionary()


def unpadded(accelerator: Accelerator, *batches: Any, loader: Any = None) -> tuple[Any, ...]:
    """Return `batches` without the rows that a prepared loader repeats to fill its last batch on every process.

    Call it inside the loop over that loader, with the samples on axis 0. Tokens may be flattened, if each sample has
    the same number of consecutive rows. It replaces ``gather_for_metrics``, and sends nothing between processes.

    Args:
        loader: The loader of `batches`, for a loop over several at once. By default it is the one that started last.

    Raises:
        ValueError: If the repeated rows cannot be identified.

    >>> from accelerate import Accelerator
    >>> from trackmetrics.frameworks.accelerate import unpadded
    >>> metrics = binary_metrics()
    >>> metrics.update(*unpadded(Accelerator(), tensor([0.9, 0.2]), tensor([1, 1])))
    >>> metrics.avg.acc
    0.5
    """
    state = accelerator.gradient_state
    if accelerator.num_processes == 1:
        return batches
    if loader is None and not state.in_dataloader:
        raise RuntimeError("unpadded must be called inside the loop over a loader from accelerator.prepare")
    loader = state.active_dataloader if loader is None else loader
    if not hasattr(loader, "end_of_dataloader"):
        raise TypeError(f"loader must come from accelerator.prepare, got {type(loader).__name__}")
    if is_padded_stream(loader):
        _validate_worker_count(loader)
    if not loader.end_of_dataloader or not batches:
        return batches
    row_counts = sorted({len(batch) for batch in batches})
    if len(row_counts) > 1:
        raise ValueError(f"batches have {row_counts} rows. Axis 0 of each must be the loader's samples")
    if isinstance(loader.dataset, IterableDatasetShard):
        kept_count = _count_dataset_shard_rows(loader, row_counts[0])
    elif shard := _find_batch_sampler_shard(loader):
        kept_count = _count_sampler_shard_rows(shard, loader, row_counts[0])
    elif isinstance(loader, DataLoaderDispatcher):
        kept_count = _count_dispatched_rows(accelerator, loader.remainder, row_counts[0])
    else:  # The dataset shards itself, and nothing is repeated.
        return batches
    return tuple(batch[: max(0, kept_count)] for batch in batches)


def _find_batch_sampler_shard(loader: DataLoader) -> BatchSamplerShard | None:
    for sampler in (loader.batch_sampler, loader.sampler):
        while sampler is not None:  # skip_first_batches wraps it.
            if isinstance(sampler, BatchSamplerShard):
                return sampler
            sampler = getattr(sampler, "batch_sampler", None)
    return None


def _count_dispatched_rows(accelerator: Accelerator, last_sample_count: int, row_count: int) -> int:
    """The first process splits the last `last_sample_count` samples evenly, whatever the batch size."""
    if last_sample_count % accelerator.num_processes == 0:
        return row_count
    batch_size = math.ceil(last_sample_count / accelerator.num_processes)
    return _count_kept_rows(row_count, batch_size, last_sample_count - accelerator.process_index * batch_size)


def _count_sampler_shard_rows(shard: BatchSamplerShard, loader: DataLoader, row_count: int) -> int:
    if shard.drop_last or not shard.even_batches:
        return row_count
    if shard.batch_size is None:  # Batches of varying size are repeated whole.
        is_repeated = 0 < len(shard.batch_sampler) % shard.num_processes <= shard.process_index
        return 0 if is_repeated else row_count
    # Accelerate's own `remainder` assumes that the sampler yields the whole dataset.
    samples: Any = getattr(shard.batch_sampler, "sampler", loader.dataset)
    return _count_shard_rows(shard, len(samples), row_count)


def _count_dataset_shard_rows(loader: Any, row_count: int) -> int:
    if not is_padded_stream(loader):
        return row_count
    return _count_shard_rows(loader.dataset, count_stream_samples(loader), row_count)


def is_padded_stream(loader: Any) -> bool:
    """Return whether `loader` shards an iterable dataset, and fills its last batch."""
    return isinstance(shard := getattr(loader, "dataset", None), IterableDatasetShard) and not shard.drop_last


def count_stream_samples(loader: Any) -> int:
    """Accelerate does not record where an iterable dataset ended, so one without a length is iterated again."""
    _validate_worker_count(loader)
    shard = loader.dataset
    if isinstance(shard.dataset, Sized):
        return len(shard.dataset)
    if shard not in _sample_counts or _sample_counts[shard][0] != loader.iteration:
        _sample_counts[shard] = loader.iteration, sum(1 for _ in shard.dataset)
    if not _sample_counts[shard][1]:
        raise _create_stream_error("has no __len__ and can be iterated only once", "Give it a __len__")
    return _sample_counts[shard][1]


def _validate_worker_count(loader: Any) -> None:
    if loader.num_workers > 1:
        raise _create_stream_error(f"is padded by each of {loader.num_workers} workers", "Pass num_workers=1")


def _create_stream_error(cause: str, remedy: str) -> ValueError:
    return ValueError(
        f"cannot identify the repeated rows: with dispatch_batches=False, the IterableDataset {cause}. {remedy}, or "
        "use dispatch_batches=True"
    )


def _count_shard_rows(shard: BatchSamplerShard | IterableDatasetShard, sample_count: int, row_count: int) -> int:
    """The processes' last batches are consecutive slices of the remaining samples, followed by the padding."""
    batch_size = shard.batch_size // shard.num_processes if shard.split_batches else shard.batch_size
    remainder = sample_count % (batch_size * shard.num_processes)
    if not remainder:
        return row_count
    return _count_kept_rows(row_count, batch_size, remainder - shard.process_index * batch_size)


def _count_kept_rows(row_count: int, batch_size: int, kept_sample_count: int) -> int:
    if row_count % batch_size:
        raise ValueError(
            f"got {row_count} rows from a batch of {batch_size} samples. Axis 0 must be the loader's samples, so "
            "select or split rows after calling unpadded"
        )
    return row_count // batch_size * kept_sample_count
