"""The logging state of one task in a checkpoint: versions 2 and 1. See docs/checkpoints.md."""

import re
from collections.abc import Mapping
from typing import Any

from trackmetrics.delivery.lifecycle import export_journals, export_pending, import_journal, import_pending
from trackmetrics.formats.json_fields import get_field, get_strings
from trackmetrics.formats.ledger import BestValue, decode_best_value
from trackmetrics.formats.tensors import decode_tensors, encode_tensors
from trackmetrics.reporting.cursors import CursorKey, LogState, Position, Series, SeriesKey, TaskCursor
from trackmetrics.sinks.figure_queue import get_queue_destination
from trackmetrics.statistics.schema import Schema


def encode_log_state(state: LogState, schema: Schema) -> dict[str, Any]:
    destinations = {key.destination for key in state.series}
    pending_reports = export_pending({*destinations, *map(get_queue_destination, destinations)})
    return {
        "resets": state.reset_index,
        "boundary": list(state.boundary),
        "open_phases": list(state.open_phases),
        "phases": [[phase, *position] for phase, position in state.phase_totals.items()],
        "cursors": [
            _encode_cursor(key, cursor, key in state.active_cursors, schema) for key, cursor in state.cursors.items()
        ],
        "series": [
            _encode_series(key, series.copy_for_storage(key.destination)) for key, series in state.series.items()
        ],
        "version_1_series": state.version_1_series and _encode_series(SeriesKey("", None), state.version_1_series),
        "pending_reports": {destination: data.decode() for destination, data in pending_reports.items()},
        "journals": export_journals(destinations),
    }


def _encode_cursor(key: CursorKey, cursor: TaskCursor, is_active: bool, schema: Schema) -> dict[str, Any]:
    return {
        "destination": key.destination,
        "phase": key.phase,
        "writer": key.writer_id,
        "active": is_active,
        "span": cursor.reset_index,
        "written": None if cursor.written is None else encode_tensors(cursor.written, schema),
        "pending": encode_tensors(cursor.pending, schema),
        "entry": cursor.entry_id,
        "step": cursor.step,
        "epoch": cursor.epoch,
        "updates": cursor.update_count,
        "written_updates": cursor.written_update_count,
        "closed": cursor.is_closed,
    }


def _encode_series(key: SeriesKey, series: Series) -> dict[str, Any]:
    return {
        "destination": key.destination,
        "phase": key.phase,
        "step_offset": series.step_offset,
        "epoch_offset": series.epoch_offset,
        "step": series.step,
        "epoch": series.epoch,
        "best": {name: list(best) for name, best in series.best.items()},
        "first_epoch": series.first_epoch,
        "term_keys": list(series.term_keys),
        "summary_keys": list(series.summary_keys),
        "save_time": series.save_time,
        "writer_clock": series.has_writer_clock,
        "restart_time": series.restart_time,
        "resumes": list(map(list, series.resumes)),
        "explicit_steps": series.has_explicit_steps,
        "monotonic": series.is_monotonic,
        "span": series.reset_index,
        "shares_epochs": series.shares_epochs,
    }


def decode_log_state(stored: Mapping[str, Any], schema: Schema, version: int) -> LogState:
    """Raise `ValueError` for invalid fields. Call `activate_log_state` once the whole checkpoint has been accepted."""
    fields = _migrate_version_1(stored) if version == 1 else stored
    cursors, active_cursors = {}, {}
    for item in fields["cursors"]:
        key = CursorKey(*_decode_series_key(item), get_field(item, "writer", str))
        cursors[key] = _decode_cursor(item, schema, version)
        if get_field(item, "active", bool):
            active_cursors[key] = cursors[key]
    reports, journals = get_field(fields, "pending_reports", dict), get_field(fields, "journals", dict)
    if not all(re.fullmatch("[0-9a-f]{32}", journal_id) for journal_id in journals.values()):
        raise ValueError(f"a journal id must be 32 hexadecimal digits, got {journals!r}")
    return LogState(
        cursors=cursors,
        active_cursors=active_cursors,
        series={_decode_series_key(item): _decode_series(item) for item in fields["series"]},
        phase_totals={phase: Position(*_decode_pair(position)) for phase, *position in fields["phases"]},
        boundary=Position(*_decode_pair(fields["boundary"])),
        reset_index=get_field(fields, "resets", int),
        open_phases=set(fields["open_phases"]),
        version_1_series=fields["version_1_series"] and _decode_series(fields["version_1_series"]),
        imported_reports={destination: get_field(reports, destination, str).encode() for destination in reports},
        imported_journals=dict(journals),
    )


def activate_log_state(state: LogState) -> None:
    """Hand the pending reports and journals of a decoded checkpoint to delivery."""
    while state.imported_journals:
        import_journal(*state.imported_journals.popitem())
    while state.imported_reports:
        import_pending(*state.imported_reports.popitem())


def _decode_pair(integers: object) -> tuple[int, int]:
    match integers:
        case [int(first), int(second)]:
            return first, second
    raise ValueError(f"expected a list of two integers, got {integers!r}")


def _decode_series_key(fields: Mapping[str, Any]) -> SeriesKey:
    return SeriesKey(get_field(fields, "destination", str), get_field(fields, "phase", str, None))


def _decode_cursor(fields: Mapping[str, Any], schema: Schema, version: int) -> TaskCursor:
    written = None if fields["written"] is None else decode_tensors(fields["written"], schema, version)
    pending = decode_tensors(fields["pending"], schema, version)
    return TaskCursor(
        reset_index=get_field(fields, "span", int),
        written=written,
        pending=pending,
        total=schema.merge(written or {}, pending),
        entry_id=get_field(fields, "entry", int, None),
        step=get_field(fields, "step", int),
        epoch=get_field(fields, "epoch", int, None),
        update_count=get_field(fields, "updates", int),
        written_update_count=get_field(fields, "written_updates", int),
        is_closed=get_field(fields, "closed", bool),
        is_restored=True,
    )


def _decode_series(fields: Mapping[str, Any]) -> Series:
    return Series(
        step_offset=get_field(fields, "step_offset", int),
        epoch_offset=get_field(fields, "epoch_offset", int),
        step=get_field(fields, "step", int, None),
        epoch=get_field(fields, "epoch", int),
        best={key: decode_best_value(best) for key, best in get_field(fields, "best", dict).items()},
        first_epoch=get_field(fields, "first_epoch", int, None),
        term_keys=get_strings(fields, "term_keys"),
        summary_keys=get_strings(fields, "summary_keys"),
        save_time=get_field(fields, "save_time", int, None),
        has_writer_clock=get_field(fields, "writer_clock", bool),
        restart_time=get_field(fields, "restart_time", int, None),
        resumes=list(map(_decode_pair, fields["resumes"])),
        has_explicit_steps=get_field(fields, "explicit_steps", bool),
        is_monotonic=get_field(fields, "monotonic", bool),
        reset_index=get_field(fields, "span", int),
        shares_epochs=get_field(fields, "shares_epochs", bool),
        is_restored=True,
    )


def _migrate_version_1(journal: Mapping[str, Any]) -> dict[str, Any]:
    """Version 1 has one step axis and one set of best values, and cursors without a phase."""
    past = {span["number"]: span for span in journal["past"]}
    cursors = []
    for (destination, writer, *_), cursor in journal["cursors"]:
        span = past.get(cursor["span"], {"phase": journal["phase"], "epoch": None, "clock": 0})
        cursors.append(
            cursor
            | {"destination": destination, "phase": span["phase"], "writer": writer, "active": True}
            | {"pending": cursor["owed"], "epoch": span["epoch"]}
            | {"updates": span["clock"], "written_updates": span["clock"]}
        )
    best = {key: BestValue(value, epoch, -1) for key, (value, epoch) in journal["best"].items()}
    series = Series(step_offset=journal["offset"], best=best, has_explicit_steps=True)
    return {
        "resets": 0,
        "boundary": [0, 0],
        "open_phases": [],
        "phases": [],
        "cursors": cursors,
        "series": [],
        "version_1_series": _encode_series(SeriesKey("", None), series),
        "pending_reports": {},
        "journals": {},
    }
