"""Removes the rows that a ``DistributedSampler`` repeats to give every rank the same number."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from trackmetrics.backends import is_array
from trackmetrics.inputs.conversion import is_nested


class SamplerShard(NamedTuple):
    """One rank's part of a pass over `dataset_size` samples. It receives `row_count` rows, padding included."""

    rank: int
    world_size: int
    dataset_size: int
    row_count: int

    @classmethod
    def from_sampler(cls, sampler: Any) -> Self | None:
        if sampler is None:
            return None
        if not all(hasattr(sampler, name) for name in ("rank", "num_replicas", "dataset")):
            raise TypeError(f"sampler must be the loader's DistributedSampler or None, got {type(sampler).__name__}")
        return cls(sampler.rank, sampler.num_replicas, len(sampler.dataset), len(sampler))

    def count_local_rows(self, global_row_count: int) -> int:
        """Count this rank's rows among the first of a pass. Rows are assigned round-robin, with the padding last."""
        return len(range(self.rank, global_row_count, self.world_size))

    def strip_padding(self, seen_row_count: int, target: Any, arguments: Sequence[Any]) -> tuple[int, Sequence[Any]]:
        """Return the number of rows in a batch that follows `seen_row_count` rows, and `arguments` without padding."""
        row_count = count_rows(target)
        if seen_row_count + row_count > self.row_count:
            raise ValueError(
                f"got {seen_row_count + row_count} rows since the last reset, but sampler gives this rank "
                f"{self.row_count}. Axis 0 must be the sampler's samples, so do not flatten them, and call reset() "
                "before each pass"
            )
        padding = min(row_count, seen_row_count + row_count - self.count_local_rows(self.dataset_size))
        return row_count, drop_last_rows(arguments, padding)


def count_rows(target: Any) -> int:
    return target.size(0) if getattr(target, "is_nested", False) else len(target)


def take_rows(arguments: Sequence[Any], indices: list[int], row_count: int) -> Sequence[Any]:
    """Keep the rows at the increasing `indices` of each argument, which has `row_count` rows or is ``None``."""
    if not indices or indices[-1] == len(indices) - 1:
        return drop_last_rows(arguments, row_count - len(indices))
    return [None if value is None else _take_rows(value, indices, row_count) for value in arguments]


def _take_rows(value: Any, indices: list[int], row_count: int) -> Any:
    if count_rows(value) != row_count:
        raise ValueError(f"target has {row_count} rows, but another argument has {count_rows(value)}")
    if is_array(value) and not is_nested(value):
        return value[indices]
    return value.iloc[indices] if hasattr(value, "iloc") else list(map(list(value).__getitem__, indices))


def drop_last_rows(arguments: Sequence[Any], count: int) -> Sequence[Any]:
    if count <= 0:
        return arguments
    return [None if value is None else (list(value) if is_nested(value) else value)[:-count] for value in arguments]
