"""Reads how far earlier processes have come at a destination."""

import threading
from collections.abc import Callable
from typing import NamedTuple

from trackmetrics.formats.ledger import BestValue
from trackmetrics.history.index import LedgerIndex
from trackmetrics.reporting.keys import join_key
from trackmetrics.reporting.summary import SummaryKeys
from trackmetrics.sinks.base import TrackerSink
from trackmetrics.sinks.sources import open_sink_ledger

READ_TIMEOUT_SECONDS = 5.0
RETRY_INTERVAL_SECONDS = 10.0
MAX_READ_ATTEMPTS = 100


class BackgroundRead[T]:
    """Calls `read` on a thread, and for a server again after a failure. `result` is `None` until it succeeds.

    Without `uses_thread`, the only call is made at once, on the caller's thread.
    """

    def __init__(self, read: Callable[[], T], is_remote: bool, uses_thread: bool = True) -> None:
        self.result: T | None = None
        self.error: Exception | None = None
        self._read: Callable[[], T] | None = read
        self._remaining_attempts = MAX_READ_ATTEMPTS if is_remote and uses_thread else 1
        self._is_running = True
        self._condition = threading.Condition()
        if uses_thread:
            threading.Thread(target=self._run, name="trackmetrics", daemon=True).start()
        else:
            self._run()

    def _run(self) -> None:
        while self._read:
            try:
                self.result = self._read()
            except Exception as error:
                self.error = error.with_traceback(None)
            with self._condition:
                self._remaining_attempts -= 1
                if self.result is not None or not self._remaining_attempts:
                    self._read = None  # It refers to the sink.
                self._is_running = False
                self._condition.notify_all()
                if self._read:
                    self._condition.wait_for(lambda: self._is_running, RETRY_INTERVAL_SECONDS)
                    self._is_running = True

    def wait(self, timeout: float | None) -> T | None:
        """Wait for the running attempt, or start the next one now and wait for that."""
        with self._condition:
            if self._read:
                self._is_running = True
                self._condition.notify_all()
                self._condition.wait_for(lambda: not self._is_running, timeout)
        return self.result


class PhaseProgress(NamedTuple):
    """How far the newest attempt at a destination has come.

    Attributes:
        closing_steps: The last step of each completed span, by writer and reset index.
        summary_keys: Those that any attempt has left in the summary.
    """

    step: int
    epoch: int
    best: dict[str, BestValue]
    closing_steps: dict[tuple[str, int], int]
    summary_keys: SummaryKeys


class Progress(NamedTuple):
    phases: dict[str | None, PhaseProgress]
    has_terms: bool


def read_progress(sink: TrackerSink) -> Progress:
    index = LedgerIndex(open_sink_ledger(sink))
    phases = {}
    for phase, attempts in index.attempts.items():
        attempt, summary_keys = attempts[-1], SummaryKeys()
        for entry in sorted((entry for one in attempts for entry in one.entries), key=lambda entry: entry.id):
            if entry.summary_keys is not None:
                summary_keys.replace(entry.writer, entry.summary_keys)
        best = attempt.collect_best_values()
        closings = (entry for entry in attempt.entries if entry.closes is not None)
        phases[phase] = PhaseProgress(
            max(entry.step for entry in attempt.entries),
            attempt.max_epoch,
            {key: value for key, value in best.items() if join_key(key, "best") in summary_keys.writer_ids},
            {(entry.writer, entry.reset_index): entry.step for entry in closings},
            summary_keys,
        )
    return Progress(phases, bool(phases) or sink.has_terms_without_ledger())
