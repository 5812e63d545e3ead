"""How far each destination has come: the state that a container keeps for logging, and that a checkpoint saves."""

import copy
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trackmetrics.delivery.lifecycle import mark_time
from trackmetrics.formats.ledger import BestValue
from trackmetrics.state.snapshot import Snapshot, TaskSnapshot
from trackmetrics.statistics.base import StatisticValues

ANY_DESTINATION = "*"  # Stands in on the ranks that do not write, so that their checkpoints can resume too.
MAX_IDLE_CURSORS = 128


class SeriesKey(NamedTuple):
    """`destination` is the `repr` of a sink's identity."""

    destination: str
    phase: str | None


class CursorKey(NamedTuple):
    """A task can be logged by itself and through its groups, each of which is another writer."""

    destination: str
    phase: str | None
    writer_id: str


class Position(NamedTuple):
    epoch_count: int = 0
    update_count: int = 0


@dataclass(slots=True)
class TaskCursor:
    """What one destination has received of one task, in one phase.

    Attributes:
        reset_index: The span that the other fields describe.
        written: The span's statistics that were delivered, or `None` before its first entry.
        pending: Those that were not. `total` is the sum of the two.
        entry_id, step, epoch: Of the last entry.
        update_count: The container's updates at the end of `total`, and `written_update_count` those at `written`.
        is_closed: The last entry completed the span.
        is_restored: It comes from a checkpoint, and nothing has been written since.
        is_late: The task joined a logged epoch after its last report, so its only entry is the closing one.
    """

    reset_index: int
    written: StatisticValues | None = None
    pending: StatisticValues = field(default_factory=dict)
    total: StatisticValues = field(default_factory=dict)
    entry_id: int | None = None
    step: int = 0
    epoch: int | None = None
    update_count: int = 0
    written_update_count: int = 0
    is_closed: bool = False
    is_restored: bool = False
    is_late: bool = False

    @property
    def owes_closing_entry(self) -> bool:
        if self.written is None:
            return self.is_late and bool(self.pending)
        return bool(self.pending) or not self.is_closed

    def mark_delivered(self, entry_id: int | None, step: int, epoch: int, closes: bool) -> None:
        self.written, self.pending, self.written_update_count = self.total, {}, self.update_count
        self.entry_id, self.step, self.epoch = entry_id, step, epoch
        self.is_closed, self.is_restored = closes, False

    def release_statistics(self) -> None:
        """Keep only the link to the last entry, once the span has ended and nothing is owed."""
        self.written, self.total = None, {}


@dataclass(eq=False)
class Series:
    """One container's step axis, epoch numbers and best values at one destination, in one phase.

    Attributes:
        step_offset, epoch_offset: Added to the phase's `Position` to give the default step and epoch.
        step, epoch: Of the last report. `step` is `None` before the first.
        first_epoch: That of the first report.
        term_keys, summary_keys: Of the last report that had any.
        has_explicit_steps: The last step was given by the user, so it need not count updates.
        is_monotonic: No step was below an earlier one.
        reset_index: The last epoch that was logged here.
        shares_epochs: Some epoch was also logged to another destination. This one then belongs to the same training
            run, and counts the epochs that it skips. Otherwise the container serves several runs in turn.
        is_restored: It comes from a checkpoint, and has logged at most the rest of the checkpoint's epoch since.
        save_time: Set in a checkpoint, until the next report. Its own reports are older, and all later ones are not.
        has_writer_clock: `save_time` is by the clock of the rank that writes.
        restart_time: The same boundary for the last report whose step was below the previous one.
        resumes: While it is not known whether steps restart, the `save_time` of each checkpoint that was resumed,
            with the lowest step since.
    """

    step_offset: int = 0
    epoch_offset: int = 0
    step: int | None = None
    epoch: int = 0
    best: dict[str, BestValue] = field(default_factory=dict)
    first_epoch: int | None = None
    term_keys: Collection[str] = ()
    summary_keys: Collection[str] = ()
    has_explicit_steps: bool = False
    is_monotonic: bool = True
    reset_index: int = -1
    shares_epochs: bool = False
    is_restored: bool = False
    save_time: int | None = None
    has_writer_clock: bool = False
    restart_time: int | None = None
    resumes: Sequence[tuple[int, int]] = ()

    def copy_for_storage(self, destination: str) -> Series:
        stored = copy.replace(self, best=dict(self.best), is_restored=True)
        if self.save_time is None:
            stored.save_time, stored.has_writer_clock = mark_time(destination), destination != ANY_DESTINATION
        return stored

    def is_restart(self, step: int, epoch: int) -> bool:
        """Whether a report starts the step axis again, as opposed to following on or repeating steps after a resume."""
        if self.step is None or step >= self.step:
            return False
        return not self.is_restored or (epoch > self.epoch and not self.has_global_steps)

    @property
    def has_global_steps(self) -> bool:
        """Whether the steps have gone on across the end of an epoch, and never restarted."""
        return self.is_monotonic and self.first_epoch is not None and self.epoch > self.first_epoch

    def record_resume(self) -> None:
        if self.is_monotonic and not self.has_global_steps and self.save_time and self.step is not None:
            self.resumes = [*self.resumes, (self.save_time, self.step)]
        else:
            self.resumes = ()

    def record_restart(self, destination: str) -> None:
        self.restart_time = mark_time(destination)

    def locate_call(self, position: Position, reset_index: int, step: int | None, epoch: int | None) -> tuple[int, int]:
        """Return the step and the epoch number of a call that gave `step` and `epoch`. Later defaults follow on."""
        self.reset_index = reset_index
        if epoch is not None:
            self.epoch_offset = epoch - position.epoch_count
        if step is None:
            step = position.update_count + self.step_offset
        self.step_offset = max(self.step_offset, step - position.update_count)
        return step, position.epoch_count + self.epoch_offset

    def record_report(
        self, step: int, epoch: int, term_keys: Collection[str] | None, is_explicit: bool, is_tail: bool = False
    ) -> None:
        if self.step is None:
            self.first_epoch = epoch if self.first_epoch is None else self.first_epoch
        elif step < self.step:
            self.is_monotonic &= not self.is_restart(step, epoch)
            self.resumes = [(time, min(lowest_step, step)) for time, lowest_step in self.resumes]
        self.step, self.epoch, self.has_explicit_steps, self.save_time = step, epoch, is_explicit, None
        self.term_keys, self.is_restored = term_keys or self.term_keys, is_tail and self.is_restored


@dataclass(eq=False)
class LogState:
    """The logging state of one node of a container: its task's cursors, and the series that it is the root of.

    Attributes:
        phase_totals: The epochs and updates that count towards each phase, up to `boundary`.
        boundary: The container's position at the end of the last logged epoch.
        open_phases: The phases that have logged the epoch with `reset_index`.
        active_cursors: Those of `cursors` whose epoch has not ended.
        imported_reports, imported_journals: A checkpoint's pending reports and journal ids by destination, until the
            checkpoint has been accepted.
        version_1_series: A checkpoint of version 1 has one series for all destinations and phases.
    """

    cursors: dict[CursorKey, TaskCursor] = field(default_factory=dict)
    active_cursors: dict[CursorKey, TaskCursor] = field(default_factory=dict)
    series: dict[SeriesKey, Series] = field(default_factory=dict)
    phase_totals: dict[str | None, Position] = field(default_factory=dict)
    boundary: Position = field(default_factory=Position)
    reset_index: int = 0
    open_phases: set[str | None] = field(default_factory=set)
    version_1_series: Series | None = None
    imported_reports: dict[str, bytes] = field(default_factory=dict)
    imported_journals: dict[str, str] = field(default_factory=dict)

    def __deepcopy__(self, memo: object) -> LogState:
        return LogState()  # A copy of a container is another writer.

    def __getstate__(self) -> dict[str, Any]:
        """A pickle is the same writer, resumed."""
        cursors = {key: copy.replace(cursor, is_restored=True) for key, cursor in self.cursors.items()}
        return vars(self) | {
            "cursors": cursors,
            "active_cursors": {key: cursors[key] for key in self.active_cursors},
            "series": {key: series.copy_for_storage(key.destination) for key, series in self.series.items()},
        }

    def add_data(self, task: TaskSnapshot) -> None:
        """Add the new data of a snapshot to every cursor in its epoch, and end the epoch that a reset has closed."""
        if not self.active_cursors:
            return
        merge, closed, total = task.plan.schema.merge, task.closed_epoch, task.total
        for key, cursor in list(self.active_cursors.items()):
            if cursor.reset_index == task.reset_index:
                unlogged, cursor.total, cursor.update_count = task.unlogged, total, task.update_count
            else:
                del self.active_cursors[key]
                if closed is None or closed.reset_index != cursor.reset_index:
                    continue
                unlogged, cursor.total, cursor.update_count = closed.unlogged, closed.total, closed.update_count
            if unlogged:
                cursor.pending = merge(cursor.pending, unlogged) if cursor.pending else unlogged
            if cursor.reset_index != task.reset_index and not cursor.owes_closing_entry:
                cursor.release_statistics()

    def add_late_cursors(self, task: TaskSnapshot, states: Sequence[LogState], writer_id: str) -> None:
        """Owe a closed epoch to its destinations if `task` joined it after its last report, on any rank.

        `states` are those of the whole container, with the root first.
        """
        if not (closed := task.closed_epoch) or not closed.total:
            return
        for series_key, series in states[0].series.items():
            key = CursorKey(*series_key, writer_id)
            if series.reset_index == closed.reset_index and series.step is not None and key not in self.cursors:
                sibling = next((state.cursors[key] for state in states if key in state.cursors), None)
                self.cursors[key] = TaskCursor(
                    closed.reset_index,
                    pending=closed.total,
                    total=closed.total,
                    step=series.step,
                    epoch=series.epoch,
                    update_count=closed.update_count,
                    written_update_count=sibling.written_update_count if sibling else closed.update_count,
                    is_late=True,
                )

    def open_cursor(self, key: CursorKey, task: TaskSnapshot) -> TaskCursor:
        """Return the cursor for the current epoch of `task`. A new one links to the last entry of the previous."""
        if (cursor := self.active_cursors.get(key)) is None:
            previous = self.cursors.pop(key, None)
            cursor = TaskCursor(task.reset_index, None, task.total, task.total, update_count=task.update_count)
            if previous:
                cursor.entry_id, cursor.is_restored = previous.entry_id, previous.is_restored
            self.cursors[key] = self.active_cursors[key] = cursor
            if len(self.cursors) > len(self.active_cursors) + MAX_IDLE_CURSORS:
                del self.cursors[next(other for other in self.cursors if other not in self.active_cursors)]
        return cursor

    def add_series(self, key: SeriesKey, series: Series) -> None:
        self.series[key] = series
        if len(self.series) > MAX_IDLE_CURSORS:
            older = (other for other in self.series if other != key)
            del self.series[min(older, key=lambda other: self.series[other].reset_index)]

    def discard_destinations(self, phase: str | None, is_discarded: Callable[[str], bool]) -> None:
        for mapping in (self.series, self.cursors, self.active_cursors):
            for key in [key for key in mapping if key.phase == phase and is_discarded(key.destination)]:
                del mapping[key]  # type: ignore[arg-type]

    def advance(self, snapshot: Snapshot, phase: str | None) -> Position:
        """Return the position of `phase`, which does not count the epochs that only other phases have logged."""
        root = snapshot.tasks[0]
        if root.reset_index != self.reset_index:
            self._close_epoch(snapshot)
            self.reset_index = root.reset_index
        self.open_phases.add(phase)
        total, boundary = self.phase_totals.get(phase) or Position(), self.boundary
        return Position(
            total.epoch_count + snapshot.epoch - boundary.epoch_count,
            total.update_count + snapshot.update_count - boundary.update_count,
        )

    def _close_epoch(self, snapshot: Snapshot) -> None:
        closed = [task.closed_epoch for task in snapshot.tasks if task.closed_epoch]
        if closed and self.open_phases:
            epoch_count = max(epoch.epoch for epoch in closed) + any(epoch.total for epoch in closed)
            end = Position(epoch_count, max(epoch.update_count for epoch in closed))
            for phase in self.open_phases:
                total = self.phase_totals.get(phase) or Position()
                self.phase_totals[phase] = Position(*(a + b - c for a, b, c in zip(total, end, self.boundary)))
            self._exclude_from_other_runs(end)
            self.boundary = end
        for phase in self.open_phases if snapshot.is_writer else ():
            # What another rank saved has been adopted by now, and must not reach a later run.
            self.series.pop(SeriesKey(ANY_DESTINATION, phase), None)
        self.open_phases = set()

    def _exclude_from_other_runs(self, end: Position) -> None:
        """Keep the epoch that ends at `end` from advancing the series of other training runs."""
        logged_counts = Counter(key.phase for key, one in self.series.items() if one.reset_index == self.reset_index)
        for key, series in self.series.items():
            if series.reset_index == self.reset_index:
                series.shares_epochs |= logged_counts[key.phase] > 1
            elif logged_counts[key.phase] and not series.shares_epochs:
                series.epoch_offset -= end.epoch_count - self.boundary.epoch_count
                series.step_offset -= end.update_count - self.boundary.update_count
