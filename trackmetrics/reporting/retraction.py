"""Cancels the stored terms of the steps that a resume or a new attempt logs again.

A retraction is logged at the step of the terms that it cancels. So the sum of a key's points at one step is always what
currently counts there, and after any number of kills the destination alone says what is left to retract.

While steps increase, each is cancelled when it is logged again. If they restart in each epoch, a step does not identify
a point, so all points that are newer than the checkpoint are cancelled at once.
"""

import math
import weakref
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress

import numpy as np

from trackmetrics.delivery.journal import Term
from trackmetrics.delivery.lifecycle import deliver, find_dispatcher, get_dispatcher, register_completion_hook
from trackmetrics.delivery.sink import Sink, SinkError, warn_once
from trackmetrics.formats.ledger import BestValue
from trackmetrics.records import Number, Ratios, Report
from trackmetrics.reporting.cursors import Series
from trackmetrics.reporting.resumption import READ_TIMEOUT_SECONDS, BackgroundRead

MAX_CLOCK_SKEW_MICROSECONDS = 2_000_000


class RepeatedSteps:
    """Selects the stored points that the steps logged so far supersede.

    `checkpoint` is the series that is continued, if any. While steps increase, these are the points from the first step
    that is logged up to the current one, and those of the rest of the checkpoint's epoch, up to `epoch_end_step`.

    Attributes:
        save_time: That of the checkpoint.
        repeats_epoch: The first step goes back into the checkpoint's own history.
        revision: Changes whenever the selection grows other than by an increase of `last_step`.
    """

    def __init__(self, checkpoint: Series | None = None, epoch_end_step: float = -math.inf) -> None:
        self._checkpoint, self._epoch_end_step = checkpoint or Series(), epoch_end_step
        self._checkpoint_step = -math.inf if self._checkpoint.step is None else self._checkpoint.step
        self._first_step, self._current_step, self._current_epoch = math.inf, -math.inf, 0
        self._has_restarts = not self._checkpoint.is_monotonic
        self.repeats_epoch = self._has_tail = False
        self.save_time, self.revision = self._checkpoint.save_time, 0

    @property
    def last_step(self) -> float:
        """No point past this step is selected."""
        return math.inf if self._has_restarts else self._current_step

    @property
    def has_started(self) -> bool:
        return self._first_step != math.inf

    def advance(self, step: int, epoch: int, is_tail: bool, is_restart: bool) -> None:
        """`is_tail` marks the rest of the checkpoint's epoch, which a reset has ended."""
        if is_restart and not self._has_restarts:
            self._has_restarts = True
            self.revision += 1
        if not (self.has_started or is_tail):
            is_same_pass = self._has_tail and step == self._checkpoint_step and epoch <= self._checkpoint.epoch
            self._first_step, self.repeats_epoch = (
                step,
                (step < self._checkpoint_step and not is_restart) or is_same_pass,
            )
            self.revision += 1
        self._has_tail |= is_tail
        self._current_step, self._current_epoch = max(self._current_step, step), epoch

    def select(self, times: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Return the mask of the points that are superseded."""
        checkpoint, checkpoint_step = self._checkpoint, self._checkpoint_step
        is_newer = self._mark_newer(times, steps, self.save_time or math.inf, checkpoint_step)
        is_repeated = (steps >= self._first_step) & self.repeats_epoch
        if not checkpoint.is_monotonic:
            return is_newer | (is_repeated & (times >= (checkpoint.restart_time or math.inf)))
        # The clock of a rank that does not write cannot order the points at the checkpoint's own step.
        is_repeated |= (steps == checkpoint_step) & is_newer & checkpoint.has_writer_clock
        if not self._has_restarts:
            is_in_range = (steps <= self._epoch_end_step) | (steps >= self._first_step)
            return (is_repeated | ((steps > checkpoint_step) & is_in_range)) & (steps <= self._current_step)
        # Earlier resumes did not know that steps restart, and left the points below their first step.
        for time, step in checkpoint.resumes:
            is_repeated |= (steps < step) & self._mark_newer(times, steps, time, step)
        return is_repeated | (steps > checkpoint_step)

    def _mark_newer(self, times: np.ndarray, steps: np.ndarray, save_time: float, save_step: float) -> np.ndarray:
        """Return the mask of the points that follow a checkpoint of `save_time`, whose last step is `save_step`."""
        if not self._checkpoint.has_writer_clock:
            # Another rank's clock is only close to the writer's, so the checkpoint's own last point is the boundary.
            candidates = times[(steps == save_step) & (abs(times - save_time) < MAX_CLOCK_SKEW_MICROSECONDS)]
            if len(candidates):
                return times > candidates[abs(candidates - save_time).argmin()]
        return times >= save_time

    def supersedes(self, best: BestValue) -> bool:
        """Whether the epoch of `best`, which is stored at the destination, has been logged again."""
        if self._has_restarts:
            return best.epoch <= self._current_epoch
        return bool(self.select(np.array([np.iinfo(np.int64).max]), np.array([best.step]))[0])


class _StoredTerms:
    """The points of one key in ascending order of step. Those that have been cancelled are zero."""

    def __init__(self, times: array[int], steps: array[int], values: array[float]) -> None:
        order = np.argsort(steps, kind="stable")
        self._times, self._steps, self._values = (np.asarray(column)[order] for column in (times, steps, values))
        self._position = self._revision = 0
        self.last_step, self.last_time = int(self._steps[-1]), int(self._times.max())

    def pop_superseded(self, repeated_steps: RepeatedSteps) -> Iterable[tuple[int, float]]:
        """Return the net value at each step of the points that `repeated_steps` has selected since the last call."""
        start = self._position if self._revision == repeated_steps.revision else 0
        self._position = int(self._steps.searchsorted(repeated_steps.last_step, "right"))
        self._revision = repeated_steps.revision
        if start >= self._position:
            return ()
        window = slice(start, self._position)
        indices = start + repeated_steps.select(self._times[window], self._steps[window]).nonzero()[0]
        steps, inverse = np.unique(self._steps[indices], return_inverse=True)
        values, self._values[indices] = self._values[indices], 0
        sums = np.bincount(inverse, values)
        # What remains of terms and their retraction is rounding error.
        is_due = np.abs(sums) > 1e-14 * np.bincount(inverse, np.abs(values))
        return zip(steps[is_due].tolist(), sums[is_due].tolist())


class _Retractor:
    """Reads the stored terms of `keys`, and cancels those that `repeated_steps` selects."""

    def __init__(
        self, sink: Sink, phase: str | None, keys: Collection[str], repeated_steps: RepeatedSteps, timeout: float
    ) -> None:
        self._phase, self._repeated_steps = phase, repeated_steps
        self._waiting_sink: Sink | None = None
        dispatcher = get_dispatcher(sink)
        pending = list(dispatcher.decode_lines(dispatcher.get_pending_lines()))
        self._cutoff_time, start_time = math.inf, dispatcher.mark_time(repeated_steps.save_time or 0)

        def read() -> dict[str, _StoredTerms]:
            return self._group_by_key(get_dispatcher(sink).consumer.read_terms(phase, keys, pending))

        consumer = dispatcher.consumer
        self._read = BackgroundRead(read, consumer.commits_in_background, consumer.reads_in_background)
        if (stored := self._read.wait(timeout)) is None:
            # Logging goes on meanwhile, and the read must ignore the new terms.
            self._cutoff_time, self._waiting_sink = start_time, sink
            _waiting_retractors.add(self)
        else:  # The clock of an earlier process may have been ahead of this one.
            dispatcher.mark_time(max((terms.last_time for terms in stored.values()), default=0))

    def _group_by_key(self, terms: Iterator[Term]) -> dict[str, _StoredTerms]:
        columns: dict[str, tuple[array[int], array[int], array[float]]]
        columns = defaultdict(lambda: (array("q"), array("q"), array("d")))
        for term in terms:
            if term.time < self._cutoff_time and math.isfinite(term.value):
                times, steps, values = columns[term.key]
                times.append(term.time)
                steps.append(term.step)
                values.append(term.value)
        return {key: _StoredTerms(*column) for key, column in columns.items()}

    def retract(self, sink: Sink) -> bool:
        """Log the retractions that are due. Return whether there may be more later."""
        stored = self._read.result
        if stored is None:
            return True
        self._waiting_sink = None
        retractions: dict[int, dict[str, Number]] = {}
        for key, terms in stored.items():
            for step, value in terms.pop_superseded(self._repeated_steps):
                retractions.setdefault(step, {})[key] = -int(value) if value.is_integer() else -value
        for step in sorted(retractions):
            deliver(sink, Report(step, self._phase, None, [Ratios(retractions[step])]))
        return any(terms.last_step > self._repeated_steps.last_step for terms in stored.values())

    def complete(self) -> None:
        """Wait for a read that was late, and log what is due."""
        if (sink := self._waiting_sink) is None:
            return
        self._waiting_sink = None
        dispatcher = find_dispatcher(sink)
        if self._read.wait(READ_TIMEOUT_SECONDS if dispatcher and not dispatcher.is_stalled else 0) is None:
            self._waiting_sink = sink
            reason = self._read.error or "no response"
            message = f"The earlier terms of {sink!r} could not be read yet ({reason}), so a sum over repeated steps"
            warn_once(sink, "retraction", f"{message} may count both attempts. replay is not affected.")
        else:
            self.retract(sink)


class Retraction:
    """What one attempt or resume has to cancel in one phase. Each key is read before its first new point is logged."""

    def __init__(self, phase: str | None, repeated_steps: RepeatedSteps, keys: Iterable[str] = ()) -> None:
        self._phase, self.repeated_steps = phase, repeated_steps
        self._unread_keys, self._read_keys = set(keys), set[str]()
        self._retractors: list[_Retractor] = []
        self._dormant_retractors: list[_Retractor] = []
        self._revision, self._accepts_keys = 0, True
        self._tail: Report | None = None

    def close_keys(self) -> None:
        """Read no further keys, whose points may be those of another container in this attempt."""
        self._accepts_keys = False

    def retract(self, sink: Sink, terms: Mapping[str, Number], timeout: float, tail_step: int | None) -> None:
        """Log the retractions that are due before a report with `terms`. `tail_step` is set if that ends an epoch."""
        if tail_step is not None and terms and not self.repeated_steps.has_started:
            self._tail = Report(tail_step, self._phase, None, [Ratios({key: -value for key, value in terms.items()})])
        if self._accepts_keys and (self._unread_keys or not self._read_keys.issuperset(terms)):
            keys, self._unread_keys = self._unread_keys.union(terms) - self._read_keys, set()
            self._read_keys |= keys
            with suppress(SinkError):  # A forked process, whose report is refused too.
                self._retractors.append(_Retractor(sink, self._phase, keys, self.repeated_steps, timeout))
        if self._revision != self.repeated_steps.revision:
            if self._tail and self.repeated_steps.repeats_epoch:  # No read has seen the tail, which is repeated too.
                deliver(sink, self._tail)
                self._tail = None
            self._revision = self.repeated_steps.revision
            self._retractors, self._dormant_retractors = self._retractors + self._dormant_retractors, []
        if self._retractors:
            retractors, self._retractors = self._retractors, []
            for retractor in retractors:
                (self._retractors if retractor.retract(sink) else self._dormant_retractors).append(retractor)


_waiting_retractors: weakref.WeakSet[_Retractor] = weakref.WeakSet()


@register_completion_hook
def _complete_retractions() -> None:
    for retractor in list(_waiting_retractors):
        retractor.complete()
