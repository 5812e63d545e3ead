"""The second half of `log_to`: from a request and a snapshot to one report for each sink."""

import copy
import weakref
from collections.abc import Sequence

from trackmetrics.delivery.lifecycle import deliver
from trackmetrics.delivery.sink import Sink, warn_once
from trackmetrics.functional.results import get_metric_path
from trackmetrics.records import Ledger, Number, Ratios, Record, Report, Scalars, Summary
from trackmetrics.reporting.builder import ReportBuilder
from trackmetrics.reporting.cursors import (
    ANY_DESTINATION,
    CursorKey,
    LogState,
    Position,
    Series,
    SeriesKey,
    TaskCursor,
)
from trackmetrics.reporting.destinations import Session
from trackmetrics.reporting.entries import EntryHeader, compute_pending_terms, create_entry
from trackmetrics.reporting.figures import prefix_captions
from trackmetrics.reporting.keys import flatten_value
from trackmetrics.reporting.request import LogRequest
from trackmetrics.reporting.summary import EpochSummary
from trackmetrics.sinks.base import TrackerSink
from trackmetrics.sinks.wandb import WandbSink
from trackmetrics.state.snapshot import Snapshot, TaskSnapshot

MAX_INSTANCES_PER_EPOCH = 3


class _DiscardingSink(Sink):
    """The destination on a rank that does not write."""


_DISCARDING_SINK = _DiscardingSink()
# Outside `LogState`, since a pickle or a checkpoint must not include them.
_sessions: weakref.WeakKeyDictionary[Series, Session] = weakref.WeakKeyDictionary()


def publish(request: LogRequest, snapshot: Snapshot, states: Sequence[LogState]) -> None:
    """Report `snapshot` to the sinks of `request`. `states` has one item for each of the snapshot's tasks."""
    for state, task in zip(states, snapshot.tasks):
        state.add_data(task)
        state.add_late_cursors(task, states, snapshot.writer_id)
    position = states[0].advance(snapshot, request.phase)
    builder = ReportBuilder(snapshot, request.phase, request.views)
    task_states = [state for state, task in zip(states, snapshot.tasks) if task.plan.formulas]
    for destination, sink in request.sinks.items() if snapshot.is_writer else [(ANY_DESTINATION, _DISCARDING_SINK)]:
        _Publication(request, builder, states[0], task_states, destination, sink).run(position)


class _Publication:
    """One call at one destination. A cursor advances only once its report has been accepted."""

    def __init__(
        self,
        request: LogRequest,
        builder: ReportBuilder,
        root: LogState,
        states: Sequence[LogState],
        destination: str,
        sink: Sink,
    ) -> None:
        self._request, self._builder, self._snapshot = request, builder, builder.snapshot
        self._root, self._states, self._destination, self._sink = root, states, destination, sink

    def run(self, position: Position) -> None:
        request = self._request
        key = CursorKey(self._destination, request.phase, self._snapshot.writer_id)
        series, session = self._open_series(key)
        session.check_ownership()
        step, epoch = series.locate_call(position, self._root.reset_index, request.step, request.epoch)
        is_in_epoch = all(key in state.active_cursors for state in self._states)
        if not is_in_epoch and not self._close_ended_epochs(step):
            return
        if is_in_epoch and self._exceeds_quota(series, session, step):
            return
        cursors = [state.open_cursor(key, task) for state, task in zip(self._states, self._builder.tasks)]
        header = EntryHeader(request.phase, epoch, step, session.continues)
        self._send_step(series, session, cursors, header)

    def _exceeds_quota(self, series: Series, session: Session, step: int) -> bool:
        sink = self._sink
        if self._request.epoch_end or series.step is None or not isinstance(sink, TrackerSink):
            return False
        return 0 < step - series.step < sink.get_min_step_distance(step, session.point_count)

    def _open_series(self, key: CursorKey) -> tuple[Series, Session]:
        root, series_key = self._root, SeriesKey(key.destination, key.phase)
        series = root.series.get(series_key)
        if series and (session := _sessions.get(series)):
            return series, session
        if key.destination == ANY_DESTINATION:
            series = self._adopt_writer_series(key) or series
        series = series or self._adopt_series(key) or self._adopt_earlier_instance(key)
        tasks = self._builder.tasks
        paths = [get_metric_path(task.path, name) for task in tasks for name in task.plan.formulas]
        # The ranks that do not write share no destination.
        identity = key.writer_id if key.destination == ANY_DESTINATION else key.destination
        session = Session(identity, key.phase, key.writer_id, paths)
        if series:
            cursors = [state.cursors[key] for state in self._states if key in state.cursors]
            if series.step is None and cursors:
                series = copy.replace(series, step=max(cursor.step for cursor in cursors))
            open_cursor = next((cursor for cursor in cursors if cursor.owes_closing_entry), None)
            session.resume(self._sink, series, open_cursor.reset_index if open_cursor else None)
        else:
            self._warn_of_new_instances()
            origin = root.phase_totals.get(key.phase) or Position()
            series = session.start(self._sink, origin, self._request.step, self._request.epoch)
            if not session.continues and (running := self._find_running_series(key.phase)):
                series = copy.replace(series, epoch_offset=running.epoch_offset)
        _sessions[series] = session
        root.add_series(series_key, series)
        return series, session

    def _find_running_series(self, phase: str | None) -> Series | None:
        """Return the series that an explicit `step` continues. A new destination then shares its epoch numbers."""
        candidates = [series for key, series in self._root.series.items() if key.phase == phase]
        latest, step = max(candidates, key=lambda series: series.reset_index, default=None), self._request.step
        if latest is None or step is None or latest.step is None or not latest.is_monotonic:
            return None
        has_this_call = step == latest.step and latest.reset_index == self._root.reset_index
        return latest if step > latest.step or has_this_call else None

    def _adopt_series(self, key: CursorKey) -> Series | None:
        """Take over what a checkpoint holds under another name: that of a rank that did not write, or of version 1."""
        root, identity, names = self._root, self._sink.identity, [ANY_DESTINATION]
        if isinstance(self._sink, WandbSink) and isinstance(identity, tuple):
            names.append(repr(identity[:2]))  # In version 1, the identity of a W&B run had no project.
        template = root.series.get(SeriesKey(ANY_DESTINATION, key.phase))
        if template is None and key.phase not in root.phase_totals:
            template = root.version_1_series
        for name in names if template else ():
            self._copy_cursors(key._replace(destination=name), key)
        return template and template.copy_for_storage(ANY_DESTINATION)

    def _adopt_writer_series(self, key: CursorKey) -> Series | None:
        """On a rank that does not write, replace the destinations of a checkpoint, which it could not keep current."""
        own = (other for other in reversed(self._root.series) if other.phase == key.phase)
        if (source := next((other for other in own if other.destination != ANY_DESTINATION), None)) is None:
            return None
        series = self._root.series[source]
        for state in (self._root, *self._states):
            state.discard_destinations(key.phase, ANY_DESTINATION.__eq__)
        self._copy_cursors(key._replace(destination=source.destination), key)
        for state in (self._root, *self._states):
            state.discard_destinations(key.phase, ANY_DESTINATION.__ne__)
        return series

    def _copy_cursors(self, source: CursorKey, target: CursorKey) -> None:
        for state in self._states:
            if source in state.cursors and target not in state.cursors:
                state.cursors[target] = copy.copy(state.cursors[source])
                if source in state.active_cursors:
                    state.active_cursors[target] = state.cursors[target]

    def _get_instance_prefix(self) -> str | None:
        """Return what the identities of all instances of the sink's class start with, if it has the default one."""
        return f"({type(self._sink).__name__!r}, " if type(self._sink).identity is Sink.identity else None

    def _adopt_earlier_instance(self, key: CursorKey) -> Series | None:
        """No instance outlives its process, so the first new one of a class takes over the series in a checkpoint."""
        if prefix := self._get_instance_prefix():
            for other, series in reversed(self._root.series.items()):
                if series.is_restored and other.phase == key.phase and other.destination.startswith(prefix):
                    return self._root.series.pop(other)
        return None

    def _warn_of_new_instances(self) -> None:
        if self._states and (prefix := self._get_instance_prefix()):
            instances = {
                key.destination for key in self._states[0].active_cursors if key.destination.startswith(prefix)
            }
            if len(instances - {self._destination}) == MAX_INSTANCES_PER_EPOCH:
                message = f"Each new {self._sink!r} gets the epoch's terms again from the start."
                warn_once(self._sink, "instances", f"{message} Keep one instance, or give its class an identity.")

    def _close_ended_epochs(self, step: int) -> bool:
        """Deliver the rest of each epoch that a reset has ended, under its own phase. Return whether all succeeded."""
        owed: dict[CursorKey, list[tuple[TaskSnapshot, TaskCursor]]] = {}
        for state, task in zip(self._states, self._builder.tasks):
            for key, cursor in state.cursors.items():
                is_own = key.destination == self._destination and key.writer_id == self._snapshot.writer_id
                if is_own and cursor.reset_index != task.reset_index and cursor.owes_closing_entry:
                    owed.setdefault(key, []).append((task, cursor))
        return all([self._send_tail(key, items, step) for key, items in owed.items()])  # noqa: C419

    def _send_tail(self, key: CursorKey, items: list[tuple[TaskSnapshot, TaskCursor]], current_step: int) -> bool:
        series, session = self._open_series(key)
        cursors = [cursor for _, cursor in items]
        step, end_count = max(cursor.step for cursor in cursors), max(cursor.update_count for cursor in cursors)
        if not series.has_explicit_steps:
            step += end_count - max(cursor.written_update_count for cursor in cursors)
        elif key.phase == self._request.phase and any(cursor.pending for cursor in cursors):
            step = max(step, current_step - (self._snapshot.update_count - end_count))
        header = EntryHeader(key.phase, max(cursor.epoch or 0 for cursor in cursors), step)
        terms: dict[str, Number] = {}
        entries = []
        if self._snapshot.is_writer:
            for task, cursor in items:
                is_logits = task.plan.create_view(cursor.total).is_logits
                self._builder.add_terms(terms, key.phase, task, compute_pending_terms(task.plan, cursor, is_logits))
                entries.append(create_entry(self._snapshot, task, cursor, header, {}))
            session.prepare_report(self._sink, series, step, header.epoch, terms, is_tail=True)
            if not self._deliver(header, {}, terms, entries):
                return False
        for index, cursor in enumerate(cursors):
            cursor.mark_delivered(entries[index][0] if entries else None, step, header.epoch, closes=True)
            cursor.release_statistics()
        series.record_report(step, header.epoch, terms if entries else None, series.has_explicit_steps, is_tail=True)
        session.record_report(step, header.epoch, 0)
        return True

    def _send_step(self, series: Series, session: Session, cursors: list[TaskCursor], header: EntryHeader) -> None:
        builder, tasks = self._builder, self._builder.tasks
        # An epoch from which an accelerator voided batches is never shown as complete.
        closes = self._request.epoch_end and not any(task.invalid_batch_count for task in tasks)
        if not self._snapshot.is_writer:
            if closes:
                session.update_best(series, builder.epoch_values, header.step, header.epoch)
            for cursor in cursors:
                cursor.mark_delivered(None, header.step, header.epoch, closes)
            series.record_report(header.step, header.epoch, None, self._request.step is not None)
            return
        scalars = self._collect_scalars(series, session, cursors, header.step, closes)
        terms: dict[str, Number] = {}
        for task, cursor in zip(tasks, cursors):
            if cursor.pending:
                pending_terms = compute_pending_terms(task.plan, cursor, task.avg.is_logits, task.bat)
                builder.add_terms(terms, header.phase, task, pending_terms)
        session.prepare_report(self._sink, series, header.step, header.epoch, terms, is_tail=False)
        summary = session.summarize(series, builder, self._request.intervals, header) if closes else None
        advanced, entries = [], list[tuple[int, str]]()
        if any(cursor.total for cursor in cursors):
            for task, cursor in zip(tasks, cursors):
                if closes or cursor.pending or cursor.written is None:
                    results = builder.get_closing_values(task) if closes else None
                    entries.append(
                        create_entry(self._snapshot, task, cursor, header, results, None if entries else summary)
                    )
                    advanced.append(cursor)
        closing_records = self._create_closing_records(summary, header) if summary else []
        if self._deliver(header, scalars, terms, entries, closing_records):
            for cursor, (entry_id, _) in zip(advanced, entries):
                cursor.mark_delivered(entry_id, header.step, header.epoch, closes)
            series.record_report(header.step, header.epoch, terms, self._request.step is not None)
            session.record_report(header.step, header.epoch, len(scalars) + len(terms))
            if summary:
                session.record_summary(series, summary)

    def _collect_scalars(
        self, series: Series, session: Session, cursors: list[TaskCursor], step: int, closes: bool
    ) -> dict[str, float]:
        request, update_count = self._request, self._snapshot.update_count
        scalars = self._builder.get_scalars()
        logged_count = max([self._root.boundary.update_count, *(cursor.written_update_count for cursor in cursors)])
        has_new_data = any(cursor.pending for cursor in cursors)
        if request.has_window and update_count - logged_count > 1 and has_new_data:
            scalars = scalars | self._builder.create_window_scalars([cursor.pending for cursor in cursors])
        if closes:
            scalars = scalars | self._builder.epoch_scalars
        scalars = session.select_new_scalars(scalars, step == series.step and not has_new_data, update_count)
        if request.extra:
            flatten_value(scalars, request.phase or "", "", request.extra)
        return scalars

    def _create_closing_records(self, summary: EpochSummary, header: EntryHeader) -> list[Record]:
        figures = self._builder.figures if self._request.figures else ()
        return [*prefix_captions(figures, header.phase, f"epoch {header.epoch}"), Summary(summary.values)]

    def _deliver(
        self,
        header: EntryHeader,
        scalars: dict[str, float],
        terms: dict[str, Number],
        entries: Sequence[tuple[int, str]],
        closing_records: Sequence[Record] = (),
    ) -> bool:
        records: list[Record] = [Scalars(scalars)] if scalars else []
        if terms:
            records.append(Ratios(terms))
        records += [Ledger(text) for _, text in entries]
        records += closing_records
        return deliver(self._sink, Report(header.step, header.phase, header.epoch, records))
