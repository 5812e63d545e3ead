"""The buffer and the accumulator of one task, and the transfer from the one to the other."""

import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from trackmetrics.backends import copy_to_host, count_bytes
from trackmetrics.backends.background import BACKGROUND_WORKER
from trackmetrics.state.accumulator import Accumulator, AccumulatorState
from trackmetrics.state.buffers import Buffer, Increment
from trackmetrics.statistics.base import StatisticValues
from trackmetrics.statistics.deferred import DEFERRED_KEY
from trackmetrics.statistics.means import Mean, require_same_shape
from trackmetrics.statistics.samples import has_logit_evidence

MAX_BUFFERED_DEVICE_BYTES = 1 << 28  # Of scores to store or to sketch. More go to the background worker.
_MAX_TRANSFERS_IN_FLIGHT = 4
_MAX_DEFERRED_CALLS = 128


class TaskState[B: Buffer[Any]]:
    """Updates go into `buffer`, and reads move them to `accumulator`. Callers hold `lock`.

    The background worker may change `accumulator` without the lock, so callers use it only after `wait`.
    """

    def __init__(self, buffer: B) -> None:
        self.plan, self.buffer, self.accumulator = buffer.plan, buffer, Accumulator(buffer.plan)
        self.lock = threading.RLock()
        self._transfers: list[Future[None]] = []

    def __getstate__(self) -> dict[str, Any]:
        BACKGROUND_WORKER.wait()
        return {name: value for name, value in vars(self).items() if name not in ("lock", "_transfers")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, lock=threading.RLock(), _transfers=[])

    @property
    def row_count(self) -> int:
        """The rows that this rank has taken from its sampler since the last reset."""
        return 0

    def check_value_shapes(self, values: StatisticValues) -> None:
        """Raise `ValueError` for means whose shape differs from that of earlier ones."""
        state = self.accumulator.state
        for key, value in values.items():
            if isinstance(self.plan.schema.entries[key].statistic, Mean):
                for earlier in (*self.buffer.values.values(), state.local, state.synced):
                    if key in earlier:
                        require_same_shape(earlier[key].total, value.total)

    def detach(self, includes_last_batch: bool) -> Increment:
        increment = self.buffer.detach(includes_last_batch)
        if not self.buffer.is_logits and has_logit_evidence(self.accumulator.state.synced):
            self.buffer.note_logits()
        return increment

    def limit_buffered_scores(self) -> None:
        """Pass buffered scores on to the accumulator, which bounds their size, without waiting for an accelerator."""
        buffer = self.buffer
        if (
            len(buffer.items) > 1
            or not (values := buffer.values.get(buffer.device))
            or not self.plan.schema.ordering_keys
        ):
            return
        if len(buffer.values) == 1 and buffer.device is None and not BACKGROUND_WORKER.is_busy:
            self.accumulator.merge(self.detach(False))
        elif count_bytes([values.get(key) for key in self.plan.schema.ordering_keys]) > MAX_BUFFERED_DEVICE_BYTES:
            self._start_transfer()

    def limit_deferred_calls(self, buffer: Buffer[Any]) -> None:
        """Have the background worker make the calls that `buffer` has deferred, once they are many or large."""
        calls = buffer.values.get(buffer.device, {}).get(DEFERRED_KEY, ())
        if len(calls) >= _MAX_DEFERRED_CALLS or sum(call.byte_count for call in calls) > MAX_BUFFERED_DEVICE_BYTES:
            self._start_transfer()

    def _start_transfer(self) -> None:
        self._transfers = [transfer for transfer in self._transfers if not transfer.done() or transfer.exception()]
        if len(self._transfers) >= _MAX_TRANSFERS_IN_FLIGHT:
            self._transfers[-_MAX_TRANSFERS_IN_FLIGHT].exception()  # Waits, which bounds the memory.
        increment = self.detach(False)
        transfer = partial(merge_increments, [(self.accumulator, increment)])
        self._transfers.append(BACKGROUND_WORKER.submit(transfer, increment.list_devices()))

    def wait(self) -> None:
        """Wait for the background worker, and raise the error of a transfer that failed."""
        BACKGROUND_WORKER.wait()
        transfers, self._transfers = self._transfers, []
        for transfer in transfers:
            transfer.result()

    def restart(self, state: AccumulatorState) -> None:
        """Replace the state of a drained task, for a new epoch or a loaded one."""
        self.buffer.restart(has_logit_evidence(state.synced) or has_logit_evidence(state.local))
        self.accumulator.commit(state)


class LockSet:
    """Holds the locks of several tasks, taken in one order everywhere."""

    def __init__(self, states: Iterable[TaskState[Any]]) -> None:
        self._locks = sorted([state.lock for state in states], key=id)

    def __enter__(self) -> None:
        for index, lock in enumerate(self._locks):
            try:
                lock.acquire()
            except BaseException:
                self._locks = self._locks[:index]
                self.__exit__()
                raise

    def __exit__(self, *error: object) -> None:
        for lock in self._locks:
            lock.release()


def drain_buffers(states: Sequence[TaskState[Any]], includes_last_batch: bool) -> None:
    """Move all updates to the accumulators. It waits for accelerators."""
    for state in states:
        state.wait()
    merge_increments([(state.accumulator, state.detach(includes_last_batch)) for state in states])


def merge_increments(increments: Sequence[tuple[Accumulator, Increment]]) -> None:
    """Merge each increment into its accumulator, with one transfer from each accelerator for all of them."""
    on_devices = [
        (accumulator.plan.schema, values)
        for accumulator, increment in increments
        for device, values in (*increment.values.items(), (increment.device, increment.last_batch))
        if device and values
    ]
    finalized: dict[int, StatisticValues] = {}
    if on_devices:
        transferred = copy_to_host([schema.select_transferred(values) for schema, values in on_devices])
        finalized = {
            id(values): schema.finalize(values, part) for (schema, values), part in zip(on_devices, transferred)
        }
    for accumulator, increment in increments:
        if finalized:
            values = {device: finalized.get(id(part), part) for device, part in increment.values.items()}
            last_batch = finalized.get(id(increment.last_batch), increment.last_batch)
            increment = increment._replace(values=values, last_batch=last_batch)
        if increment.update_count or increment.values or increment.last_batch is not None:
            accumulator.merge(increment)
