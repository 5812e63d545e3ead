"""A thread that waits for accelerators, so that the training thread does not have to."""

import os
from collections.abc import Callable, Collection
from concurrent import futures
from contextlib import ExitStack
from functools import cache

import torch


class BackgroundWorker:
    """Runs functions in the order of submission, each after the work that was queued on its devices before it."""

    def __init__(self) -> None:
        self._restart()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._restart)

    def _restart(self) -> None:
        self._executor = futures.ThreadPoolExecutor(1, "trackmetrics-background")
        self._last: futures.Future[None] | None = None

    @property
    def is_busy(self) -> bool:
        return self._last is not None and not self._last.done()

    def submit[T](self, function: Callable[[], T], devices: Collection[torch.device]) -> futures.Future[T]:
        """Run `function` on a side stream of each CUDA device, where it may wait without holding up other streams."""
        events = {device: _record_event(device) for device in devices if device.type == "cuda"}
        future = self._executor.submit(_run_after, events, function)
        self._last = self._executor.submit(lambda: None)  # Unlike `future`, it keeps no result alive.
        return future

    def wait(self) -> None:
        """Wait for all that was submitted. Each future keeps its own error."""
        if self._last is not None:
            self._last.result()


def _record_event(device: torch.device) -> torch.cuda.Event:
    return torch.cuda.current_stream(device).record_event(torch.cuda.Event(blocking=True))


@cache
def _get_side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


def _run_after[T](events: dict[torch.device, torch.cuda.Event], function: Callable[[], T]) -> T:
    with ExitStack() as stack:
        for device, event in events.items():
            event.synchronize()
            stack.enter_context(torch.cuda.stream(_get_side_stream(device)))
            # The inputs belong to other streams, which may reuse their memory as soon as they are released.
            stack.callback(lambda device=device: _record_event(device).synchronize())  # type: ignore[misc]
        return function()


BACKGROUND_WORKER = BackgroundWorker()
