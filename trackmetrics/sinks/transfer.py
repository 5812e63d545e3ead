"""`push`: submits the reports of a directory or of a write-ahead log to a sink, each once.

A report is identified by its time. A directory and an event file store that time, so they can be asked what they hold.
For other destinations, a receipt file in the source directory lists the times that were submitted.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from trackmetrics.delivery.dispatcher import Dispatcher
from trackmetrics.delivery.lifecycle import FLUSH_TIMEOUT_SECONDS, flush_feeders, get_dispatcher, run_completion_hooks
from trackmetrics.delivery.sink import warn_once
from trackmetrics.delivery.wal import find_sessions, read_session
from trackmetrics.formats import directory as directory_format
from trackmetrics.formats import wal as wal_format
from trackmetrics.formats.ledger import DamagedLine
from trackmetrics.records import TimestampedReport
from trackmetrics.sinks.names import compute_digest
from trackmetrics.sinks.registry import resolve

MAX_QUEUED_BYTES = 8 << 20


def push(folder: str | os.PathLike[str], target: object, progress: Callable[[int, int], object] | None = None) -> int:
    """Deliver the reports in `folder` that `target` does not have yet, and return their number.

    `folder` is a directory that was logged to, or the write-ahead log that a warning named. `progress` is called with
    the number delivered and the total. Unlike logging, this raises if the target fails; a later call continues.
    """
    directory = Path(folder).expanduser().absolute()
    run_completion_hooks()
    sources = find_push_sources(directory)
    sink = resolve(target)
    if sink is None:
        raise TypeError(f"Cannot push to {target!r}, which disables logging. Pass a run, a writer or a directory.")
    progress = progress or (lambda done_count, total_count: None)
    pending_count = sum(1 for session in find_sessions(directory) for _ in read_session(session))
    dispatcher = get_dispatcher(sink)
    if directory.name == dispatcher.log.directory.name:  # It is this destination's own log, perhaps under another root.
        dispatcher.recover(directory=directory)
        sources = [source for source in sources if source.suffix == ".jsonl"]
    else:
        pending_count = 0
    receipt_name = f"pushed-{compute_digest(repr(sink.identity))}.txt"
    receipts = {source: (source if source.is_dir() else source.parent) / receipt_name for source in sources}
    _flush_or_raise(dispatcher)

    stored_times = dispatcher.consumer.read_times()
    if stored_times is None and dispatcher.recovered_times:  # A kill may have come between a report and its receipt.
        for source in sources:
            _append_receipt(receipts[source], _read_times(source) & dispatcher.recovered_times)
    missing_times = {
        source: _read_times(source) - (_read_receipt(receipts[source]) if stored_times is None else stored_times)
        for source in sources
    }
    done_count, total_count = pending_count, pending_count + sum(map(len, missing_times.values()))
    progress(done_count, total_count)
    for source in filter(missing_times.get, sources):
        for report in _read_reports(source, dispatcher):
            if report.time in missing_times[source]:
                _submit_report(dispatcher, report, receipts[source] if stored_times is None else None)
                dispatcher.raise_last_error()
                if dispatcher.log.size > MAX_QUEUED_BYTES:
                    _flush_or_raise(dispatcher)
                done_count += 1
                progress(done_count, total_count)
    _flush_or_raise(dispatcher)
    return done_count


def find_push_sources(directory: Path) -> list[Path]:
    """Return the records files and the write-ahead log sessions in `directory`. Raise if there are none."""
    if sources := [*directory_format.find_record_files(directory), *find_sessions(directory)]:
        return sources
    raise FileNotFoundError(f"{directory} holds no records. Pass the directory that was given to log_to.")


def _submit_report(dispatcher: Dispatcher, report: TimestampedReport, receipt: Path | None) -> None:
    """A report that has entered the log is delivered even after an interrupt, so it then gets its receipt too."""
    end_offset, is_submitted = dispatcher.log.end_offset, False
    if receipt and not receipt.exists():
        receipt.touch()  # A source that is not writable fails before anything is sent.
    try:
        dispatcher.submit(report)
        is_submitted = True
    finally:
        if receipt and (is_submitted or dispatcher.log.end_offset > end_offset):
            _append_receipt(receipt, [report.time])


def _append_receipt(receipt: Path, times: Iterable[int]) -> None:
    with receipt.open("ab") as stream:
        stream.writelines(b"\n%d" % time for time in times)


def _flush_or_raise(dispatcher: Dispatcher) -> None:
    flush_feeders()
    dispatcher.flush(4 * FLUSH_TIMEOUT_SECONDS)
    dispatcher.raise_last_error()


def _read_times(source: Path) -> set[int]:
    if source.is_dir():
        return {wal_format.decode_prefix(line)[1] for line in read_session(source)}
    return set(directory_format.read_times(source))


def _read_receipt(receipt: Path) -> set[int]:
    return set(map(int, receipt.read_bytes().split())) if receipt.exists() else set()


def _read_reports(source: Path, dispatcher: Dispatcher) -> Iterator[TimestampedReport]:
    if source.is_dir():
        yield from dispatcher.decode_lines(read_session(source))
        return
    damaged_lines = []
    for report in directory_format.read_reports(source):
        if isinstance(report, DamagedLine):
            damaged_lines.append(report)
        else:
            yield report
    if damaged_lines:
        warn_once(dispatcher.sink, source, f"push skipped {len(damaged_lines)} damaged lines: {damaged_lines[0]}")
