"""Updates that have not reached the accumulator: small batches, and statistics that are still on their device."""

from collections.abc import Sequence
from itertools import starmap
from operator import itemgetter, mul
from typing import Any, NamedTuple

import torch

from trackmetrics.backends import Array, get_backend, get_device
from trackmetrics.backends.streams import StreamTracker
from trackmetrics.functional.condensers import CondensedBatch, list_condensers
from trackmetrics.functional.plan import Plan
from trackmetrics.inputs.task import Task
from trackmetrics.inputs.validation import BatchValidator, ValidatedBatch
from trackmetrics.statistics.base import StatisticValues
from trackmetrics.statistics.means import Mean, WeightedSum
from trackmetrics.statistics.samples import has_logit_evidence

type BufferData = ValidatedBatch | CondensedBatch | StatisticValues

METER_KEY = Mean(Task("plain")).key
HOST_BUFFER_BYTES, DEVICE_BUFFER_BYTES = 1 << 20, 1 << 26
_MAX_BUFFERED_NUMBERS = 4096
_BYTES_PER_HOST_ITEM, _BYTES_PER_DEVICE_ITEM = 256, 1 << 14  # They bound the number of tiny batches.
_CONDENSED_COST = 16  # Records count this many times their size, for the temporaries of reducing them.


class Increment(NamedTuple):
    """What a buffer has collected since it was last detached.

    Attributes:
        values: The statistics by the device that they are on, where ``None`` is the host.
        last_batch: The statistics of the last update, if they are new and were asked for.
        device: Where the last update was.
    """

    values: dict[torch.device | None, StatisticValues]
    last_batch: StatisticValues | None
    update_count: int
    device: torch.device | None

    def list_devices(self) -> list[torch.device]:
        return list(filter(None, {*self.values, self.device if self.last_batch else None}))


class Buffer[Item]:
    """Collects updates without ever waiting for an accelerator.

    Attributes:
        items: Small updates, which are cheaper to reduce together. They are all on `device`.
        is_logits: Whether the epoch is known to have logits, which saves reducing them as probabilities too.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.items: list[Item] = []
        self.values: dict[torch.device | None, StatisticValues] = {}
        self.device: torch.device | None = None
        self.is_logits = bool(plan.task.from_logits)
        self._last_item: Item | None = None
        self._last_batch: StatisticValues | None = None
        self._update_count = 0
        self._streams = StreamTracker()

    def reduce_items(self, items: Sequence[Item]) -> StatisticValues:
        raise NotImplementedError

    def add_values(self, values: StatisticValues, device: torch.device | None) -> None:
        """Add an update that is already reduced."""
        self.flush()
        self.device = device
        self._follow_stream(device)
        batch_only_keys = self.plan.batch_only_keys
        # If both are one object, ranks exchange it once.
        self._merge({key: values[key] for key in values if key not in batch_only_keys} if batch_only_keys else values)
        self._last_item, self._last_batch = None, values
        self._update_count += 1

    def flush(self) -> None:
        """Reduce the items. Another thread may append to them meanwhile."""
        if items := self.items[:]:
            self._follow_stream(self.device)
            values = self.reduce_items(items)
            self._merge(values)
            del self.items[: len(items)]
            self._last_item, self._last_batch = (None, values) if len(items) == 1 else (items[-1], None)
            self._update_count += len(items)

    def detach(self, includes_last_batch: bool) -> Increment:
        """Hand over everything that was collected."""
        self.flush()
        for device in filter(None, {*self.values, self.device}):
            self._follow_stream(device)
        last_batch = None
        if includes_last_batch:
            last_batch = self._last_batch if self._last_item is None else self.reduce_items([self._last_item])
            self._last_item = self._last_batch = None
        increment = Increment(self.values, last_batch, self._update_count, self.device)
        self.values, self._update_count = {}, 0
        return increment

    def restart(self, is_logits: bool = False) -> None:
        """Forget the last update, for a new epoch or a loaded one."""
        self._last_item = self._last_batch = None
        self.is_logits = is_logits or bool(self.plan.task.from_logits)

    def note_logits(self) -> None:
        self.is_logits = self.plan.task.from_logits is not False

    def _follow_stream(self, device: torch.device | None) -> None:
        if device:
            self._streams.follow(device, self.items, self.values, self._last_item, self._last_batch)

    def _merge(self, values: StatisticValues) -> None:
        if values:
            self.values[self.device] = self.plan.schema.merge(self.values.get(self.device, {}), values)
            self.is_logits = self.is_logits or (self.device is None and has_logit_evidence(values))


class BatchBuffer(Buffer[ValidatedBatch | CondensedBatch]):
    """Buffers small or condensed batches, since the cost of each NumPy call or kernel launch would dwarf their work."""

    def __init__(self, plan: Plan, validator: BatchValidator) -> None:
        super().__init__(plan)
        self._validator, self._condensers = validator, list_condensers(plan)
        self._remaining_bytes = 0
        self._signature: tuple[object, ...] = ()

    def reduce_items(self, items: Sequence[Any]) -> StatisticValues:
        if isinstance(items[0], CondensedBatch):
            return items[0].condenser.reduce(items, self.is_logits)
        return self.plan.reduce(self._validator.join(items), self.is_logits, owns_memory=True)

    def prepare(self, batch: ValidatedBatch) -> BufferData:
        """Return an item for `append`, or the statistics of a large batch for `add_values`."""
        scores, capacity = batch.scores, HOST_BUFFER_BYTES
        byte_count = scores.nbytes
        if device := get_device(scores):
            self._follow_stream(device)
            capacity, byte_count = DEVICE_BUFFER_BYTES, byte_count + batch.labels.nbytes
        is_small = 0 < byte_count < capacity // 4 and scores.ndim < 3 and not self.plan.requires_each_batch
        if (device or not is_small) and batch.weights is None and scores.nbytes:
            for condenser in self._condensers:
                if (records := condenser.condense(batch)) is not None:
                    return CondensedBatch(records, condenser, batch.half_dtype)
        if is_small:
            return batch
        return self.plan.reduce(self._validator.join([batch]), self.is_logits)

    def add(self, data: BufferData, device: torch.device | None) -> None:
        """Add a result of `prepare`."""
        if isinstance(data, tuple):
            self.append(data)
        else:
            self.add_values(data, device)

    def add_host_batch(self, batch: ValidatedBatch) -> None:
        """Prepare and add rows on the host, for a plan that does not require each batch."""
        if batch.scores.nbytes < HOST_BUFFER_BYTES // 4:
            self.append(batch)
        else:
            self.add(self.prepare(batch), None)

    def append(self, item: ValidatedBatch | CondensedBatch) -> None:
        if isinstance(item, CondensedBatch):
            self._make_room(item.records, (item.records.device, *item[1:]), _CONDENSED_COST * item.records.nbytes)
            self.items.append(item)
            return
        scores, labels, weights, half_dtype, invalid_count, has_raw_labels, distribution, logit_evidence = item
        absent_fields = weights is None, invalid_count is None, distribution is None, logit_evidence is None
        signature = scores.device, scores.dtype, scores.ndim, labels.dtype, half_dtype, has_raw_labels, absent_fields
        self._make_room(scores, signature, scores.nbytes + labels.nbytes)
        copy = get_backend(scores).copy
        labels = copy(labels) if has_raw_labels or self.plan.task.kind == "regression" else labels
        self.items.append(tuple.__new__(ValidatedBatch, (copy(scores), labels, *item[2:])))

    def _make_room(self, array: Array, signature: tuple[object, ...], byte_count: int) -> None:
        """Reduce the items if they fill the buffer, or cannot be joined with one of `signature`."""
        if self._remaining_bytes <= 0 or not self.items or signature != self._signature:
            self.flush()
            self.device, self._signature = get_device(array), signature
            self._remaining_bytes = DEVICE_BUFFER_BYTES if self.device else HOST_BUFFER_BYTES
        self._remaining_bytes -= byte_count + (_BYTES_PER_DEVICE_ITEM if self.device else _BYTES_PER_HOST_ITEM)


class NumberBuffer(Buffer[tuple[float, int]]):
    """Buffers a meter's Python numbers with their weights.

    Attributes:
        number_limit: How many `items` there may be. It is 0 until this epoch has shown that its values are numbers.
    """

    number_limit = 0

    def add_sum(self, weighted_sum: WeightedSum, device: torch.device | None, groups: StatisticValues) -> None:
        self.add_values({METER_KEY: weighted_sum, **groups}, device)
        self.number_limit = _MAX_BUFFERED_NUMBERS if device is None and type(weighted_sum.total) is float else 0

    def restart(self, is_logits: bool = False) -> None:
        super().restart()
        self.number_limit = 0

    def reduce_items(self, items: Sequence[tuple[float, int]]) -> StatisticValues:
        if len(items) == 1:
            return {METER_KEY: WeightedSum.from_mean(*items[0])}
        return {METER_KEY: WeightedSum(sum(starmap(mul, items)), sum(map(itemgetter(1), items)))}


class CounterBuffer(Buffer[None]):
    """Counts the updates of a group of containers, which has no data of its own."""
