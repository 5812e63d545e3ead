"""The buffer of a task's grouped updates, which is apart from that of its other statistics."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from trackmetrics.backends import Array, count_bytes, get_device
from trackmetrics.functional.plan import Plan
from trackmetrics.inputs.groups import factorize_ids
from trackmetrics.state.buffers import DEVICE_BUFFER_BYTES, HOST_BUFFER_BYTES, Buffer, Increment
from trackmetrics.state.grouping import GroupedBatch, GroupReducer, copy_item, defer_call
from trackmetrics.statistics.base import StatisticValues
from trackmetrics.statistics.groups import MAX_GROUP_COLUMNS

_ITEMS_PER_BUFFER = 512
_MAX_PENDING_BATCHES, _MAX_PENDING_IDS = 64, 1 << 20


class GroupRegistry(NamedTuple):
    """The ids that this rank was given on the host in this epoch, so that an update past the limit can be refused.

    Attributes:
        known: Sorted arrays of decreasing size that share no id.
        pending: The ids of the latest updates, `pending_count` in all, which have not been looked up yet.
    """

    known: tuple[np.ndarray, ...] = ()
    pending: tuple[np.ndarray, ...] = ()
    pending_count: int = 0

    def add(self, ids: Array | None, plan: Plan) -> GroupRegistry:
        """Return the registry with `ids`, or raise `ValueError` if that passes the limit."""
        if ids is None or get_device(ids):
            return self
        limit, count = plan.schema.max_group_count, sum(map(len, self.known))
        known, pending, pending_count = list(self.known), (*self.pending, ids), self.pending_count + len(ids)
        if pending_count <= min(limit - count, _MAX_PENDING_IDS) and len(pending) < _MAX_PENDING_BATCHES:
            return GroupRegistry(self.known, pending, pending_count)
        new = factorize_ids(np.concatenate(pending))[0]
        for run in known:
            if new.dtype.kind == run.dtype.kind:
                new = new[run.take(run.searchsorted(new), mode="clip") != new]
        if count + len(new) > limit:
            raise ValueError(
                f"groups would have {count + len(new):,} distinct ids, but the limit for these metrics is {limit:,}: "
                f"groups times classes may be {MAX_GROUP_COLUMNS:,}, or less with many thresholds. Use coarser groups"
            )
        while known and len(known[-1]) <= 2 * len(new) and known[-1].dtype.kind == new.dtype.kind:
            new = np.sort(np.concatenate([known.pop(), new]), kind="stable")
        return GroupRegistry((*known, new) if len(new) else tuple(known))


class PreparedGroups(NamedTuple):
    """A small `GroupedBatch` in memory of its own, or the statistics of a large one."""

    data: GroupedBatch | StatisticValues
    device: torch.device | None
    registry: GroupRegistry


class GroupBuffer(Buffer[GroupedBatch]):
    """Like any buffer it never waits for an accelerator, whose work it defers to the next transfer."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.reducer, self._registry = GroupReducer(plan), GroupRegistry()
        self._byte_count = 0
        self._is_last_update = False

    def prepare(self, item: GroupedBatch, is_logits: bool, has_dropped_scores: bool) -> PreparedGroups:
        """Do all that can fail, without changing the data."""
        self.reducer.check_runs(item.runs)
        registry, device = self._registry.add(item.runs.ids, self.plan), get_device(item.batch.labels)
        data: GroupedBatch | StatisticValues
        if not len(item.batch.labels):
            data = {}
        elif item.batch.scores.nbytes < _get_capacity(device) // 4:
            data = copy_item(item)
        elif device is None:
            data = self.reducer.reduce_on_host([item], is_logits)
        elif self.reducer.is_cheaper_in_place(item, has_dropped_scores):
            data = self.reducer.reduce_in_place(item, is_logits)
        else:
            data = defer_call(self.reducer.reduce_on_host, [copy_item(item)], is_logits)
        return PreparedGroups(data, device, registry)

    def commit(self, prepared: PreparedGroups | None, is_logits: bool) -> None:
        """Add an update. ``None`` stands for one without groups."""
        self.is_logits, self._is_last_update = is_logits, prepared is not None
        if prepared is None:
            return
        data, device, self._registry = prepared
        if not isinstance(data, GroupedBatch):
            return self.add_values(data, device)
        if device != self.device or self._byte_count >= _get_capacity(device) or not self.items:
            self.flush()
            self.device, self._byte_count = device, 0
        self._follow_stream(device)
        self.items.append(data)
        self._byte_count += max(
            data.batch.scores.nbytes + count_bytes(data.runs), _get_capacity(device) // _ITEMS_PER_BUFFER
        )

    def reduce_items(self, items: Sequence[GroupedBatch]) -> StatisticValues:
        if self.device:
            return defer_call(self.reducer.reduce_on_host, items, self.is_logits)
        return self.reducer.reduce_on_host(items, self.is_logits)

    def detach_into(self, increment: Increment, includes_last_batch: bool) -> Increment:
        """Add everything that was collected to the `increment` of the task's other statistics."""
        own, values, last_batch = self.detach(includes_last_batch), dict(increment.values), increment.last_batch
        for device, part in own.values.items():
            values[device] = self.plan.schema.merge(values.get(device, {}), part)
        if last_batch and own.last_batch and self._is_last_update:
            last_batch = {**last_batch, **own.last_batch}
        return increment._replace(values=values, last_batch=last_batch)


def _get_capacity(device: torch.device | None) -> int:
    return DEVICE_BUFFER_BYTES if device else HOST_BUFFER_BYTES
