"""Takes the snapshot for a `log_to` call: at once, or for data on an accelerator, once that is ready."""

import os
import threading
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future
from typing import NamedTuple

from trackmetrics.backends.background import BACKGROUND_WORKER
from trackmetrics.containers.node import Node, describe_members
from trackmetrics.delivery.lifecycle import register_completion_hook, register_exit_hooks
from trackmetrics.functional.diagnostics import raise_for_invalid_batches
from trackmetrics.functional.results import Path
from trackmetrics.reporting.reporter import publish
from trackmetrics.reporting.request import LogRequest
from trackmetrics.state.snapshot import Snapshot, evaluate_tasks, take_task_snapshot
from trackmetrics.state.task_state import merge_increments

MAX_DEFERRED_CALLS = 256  # Past this many, `log_to` waits for the oldest.


class _Outcome(NamedTuple):
    nodes: Mapping[Path, Node]
    snapshot: Snapshot
    invalid_batch_count: int


class _DeferredCall(NamedTuple):
    request: LogRequest
    outcome: Future[_Outcome]
    has_values: bool  # Tensors on the meta device have none, so their transfer never finishes.


class _CallQueue:
    """The deferred calls of this process, which are reported in order, on the threads of later callers."""

    def __init__(self) -> None:
        self.clear()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.clear)

    def clear(self) -> None:
        self.lock = threading.RLock()
        self.calls: deque[_DeferredCall] = deque()

    def complete(self, waits: bool = True) -> None:
        """Report the deferred calls: all of them if it `waits`, and otherwise those that are ready."""
        with self.lock:
            invalid_batch_count = 0
            while self.calls:
                request, future, has_values = self.calls[0]
                if not (waits or (future.done() and has_values) or len(self.calls) > MAX_DEFERRED_CALLS):
                    break
                future.exception()  # An interrupted wait leaves the call queued.
                self.calls.popleft()
                invalid_batch_count += _report(request, future.result())
        raise_for_invalid_batches(invalid_batch_count)


_QUEUE = _CallQueue()


def complete_deferred_calls() -> None:
    """Wait for the data of every deferred `log_to` call, and report it."""
    if _QUEUE.calls:
        _QUEUE.complete()


register_completion_hook(complete_deferred_calls)


def log_container(root: Node, request: LogRequest) -> None:
    """Collective: report the state of `root` as it is now. Only the end of an epoch waits for an accelerator."""
    with root.lock():
        nodes = root.walk()
        increments = [(node.state.accumulator, node.state.detach(True)) for node in nodes.values()]
        members = describe_members(nodes)
        devices = {device for _, increment in increments for device in increment.list_devices()}
        devices.update(request.devices)

        def take_snapshot() -> _Outcome:
            merge_increments(increments)
            root.synchronize(members, f"log_to(phase={request.phase!r}, epoch_end={request.epoch_end})", True)
            # Other ranks may have added meters, which belong to this call, unlike those that later updates added.
            synced = {
                path: node
                for path, node in (root.walk() if root.children else nodes).items()
                if path in nodes or node.state.accumulator.state.sync_count
            }
            return _take_snapshot(root, synced, request)

        def take_evaluated_snapshot() -> _Outcome:
            outcome = take_snapshot()
            if outcome.snapshot.is_writer:
                evaluate_tasks(outcome.snapshot.tasks, request.views)
            request.copy_to_host()
            return outcome

        # A user's code runs on the user's thread, and calls keep their order.
        must_wait = request.epoch_end or any(node.plan.external_formulas for node in nodes.values())
        if not must_wait and (devices or _QUEUE.calls or BACKGROUND_WORKER.is_busy):
            register_exit_hooks()
            future = BACKGROUND_WORKER.submit(take_evaluated_snapshot, devices)
            _QUEUE.calls.append(_DeferredCall(request, future, all(device.type != "meta" for device in devices)))
        else:
            for node in nodes.values():
                node.state.wait()
            outcome = take_snapshot()
            request.copy_to_host()
            if not _QUEUE.calls:
                with _QUEUE.lock:
                    return raise_for_invalid_batches(_report(request, outcome))
            future = Future()
            future.set_result(outcome)
            _QUEUE.calls.append(_DeferredCall(request, future, True))
    return _QUEUE.complete(waits=must_wait)


def _take_snapshot(root: Node, nodes: Mapping[Path, Node], request: LogRequest) -> _Outcome:
    tasks = [
        take_task_snapshot(
            path,
            node.state.accumulator,
            node.class_names,
            "job" if node.ranks.get_world_size() > 1 else "rank",
            request.epoch_end,
        )
        for path, node in nodes.items()
    ]
    writer_id = root.state.accumulator.state.writer_id
    snapshot = Snapshot(writer_id, root.ranks.is_writer(), root.is_bare, root.aggregation, tasks)
    return _Outcome(
        nodes, snapshot, sum([node.state.accumulator.take_invalid_batch_count() for node in nodes.values()])
    )


def _report(request: LogRequest, outcome: _Outcome) -> int:
    """Hand a snapshot to reporting, and return the number of invalid batches to raise for."""
    publish(request, outcome.snapshot, [node.log_state for node in outcome.nodes.values()])
    return outcome.invalid_batch_count
