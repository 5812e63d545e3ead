"""The entry points of delivery: writing a report, and completing the logs for a flush, a checkpoint or the exit."""

import atexit
import concurrent.futures.thread  # noqa: F401  (its exit hook must be older than ours)
import os
import threading
import time
import weakref
from collections.abc import Callable, Container, Hashable, Iterator
from contextlib import suppress

from trackmetrics.delivery.consumer import Consumer
from trackmetrics.delivery.dispatcher import Dispatcher
from trackmetrics.delivery.sink import DISPATCHER_ATTRIBUTE, Sink, SinkError, warn_of_error
from trackmetrics.formats.wal import decode_prefix
from trackmetrics.records import Figure, Report, TimestampedReport

FLUSH_TIMEOUT_SECONDS = 15.0
BRIEF_TIMEOUT_SECONDS = 5.0
MAX_CHECKPOINT_BYTES = 64 << 20  # Of pending reports for one sink.
_FORK_REASON = "this process is a fork of the one that logs there, such as a data loader worker"

_open_sinks: weakref.WeakValueDictionary[int, Sink] = weakref.WeakValueDictionary()
_imported_lines: dict[str, set[bytes]] = {}
_imported_journal_ids: dict[str, str] = {}
_completion_hooks: list[Callable[[], None]] = []
_exit_hook_process_ids: set[int] = set()
_fork_sinks: dict[tuple[int, int], Sink] = {}


class _ForkSink(Sink):
    """Keeps a fork's reports in a log of their own. They may repeat its parent's data, so only `push` delivers them."""

    def __init__(self, description: str) -> None:
        self._description = description

    def __repr__(self) -> str:
        return self._description

    def write(self, report: Report) -> None:
        raise SinkError(_FORK_REASON)


class BuiltinSink(Sink, Consumer):
    """A sink that is its own consumer. Instances with an equal `binding` resolve to one sink.

    `owner` is the tracker's object, if any, that the sink lives as long as.
    """

    binding: Hashable
    owner: object = None

    def write(self, report: Report) -> None:
        dispatcher = get_dispatcher(self)
        dispatcher.submit(self.annotate(dispatcher.add_timestamp(report)))

    def annotate(self, report: TimestampedReport) -> TimestampedReport:
        """Add what can be known only on the caller's thread."""
        return report

    def flush(self, timeout: float = FLUSH_TIMEOUT_SECONDS) -> None:
        run_completion_hooks()
        if dispatcher := find_dispatcher(self):
            dispatcher.flush(timeout)


def find_dispatcher(sink: Sink) -> Dispatcher | None:
    """Return the dispatcher of `sink`, if this process has written to it."""
    dispatcher = vars(sink).get(DISPATCHER_ATTRIBUTE)
    return dispatcher if dispatcher and dispatcher.is_owned_by(sink) and dispatcher.process_id == os.getpid() else None


def get_dispatcher(sink: Sink) -> Dispatcher:
    """Return the dispatcher of `sink`. A new one first recovers what checkpoints and killed processes left."""
    dispatcher = vars(sink).get(DISPATCHER_ATTRIBUTE)
    if dispatcher is None or not dispatcher.is_owned_by(sink):
        sink._attach_dispatcher(dispatcher := Dispatcher(sink))
        _open_sinks[id(sink)] = sink
        register_exit_hooks()
        _recover(sink, dispatcher)
        dispatcher.consumer.open()
    elif dispatcher.process_id != os.getpid():
        raise SinkError(_FORK_REASON)
    return dispatcher


def _recover(sink: Sink, dispatcher: Dispatcher) -> None:
    try:
        if (journal_id := _imported_journal_ids.pop(repr(sink.identity), None)) and dispatcher.consumer.journal:
            dispatcher.consumer.journal.persist(dispatcher.log.directory, journal_id)
        dispatcher.recover(sorted(_imported_lines.pop(repr(sink.identity), ()), key=decode_prefix))
    except Exception as error:
        warn_of_error(sink, error, f"The reports of an earlier process in {dispatcher.log.directory}")


def export_pending(identities: Container[str]) -> dict[str, bytes]:
    """Return the reports that are not yet durable, for a checkpoint, by the `repr` of their sink's identity."""
    lines = {identity: set(imported) for identity, imported in _imported_lines.items() if identity in identities}
    for sink, dispatcher in iterate_open_sinks():
        if dispatcher.log.size and (identity := repr(sink.identity)) in identities:
            lines.setdefault(identity, set()).update(dispatcher.get_pending_lines(MAX_CHECKPOINT_BYTES))
    return {
        identity: b"".join(sorted((line for line in pending if any(decode_prefix(line))), key=decode_prefix))
        for identity, pending in lines.items()
    }


def import_pending(identity: str, data: bytes) -> None:
    """Queue a value of `export_pending`, for when this process first writes to that sink, or now if it has."""
    _imported_lines.setdefault(identity, set()).update(data.splitlines(keepends=True))
    for sink, dispatcher in _find_open_sinks({identity}):
        _recover(sink, dispatcher)


def export_journals(identities: Container[str]) -> dict[str, str]:
    """Make the term journals of `identities` outlive this process, and return their ids, for a checkpoint."""
    journal_ids = {identity: value for identity, value in _imported_journal_ids.items() if identity in identities}
    for sink, dispatcher in _find_open_sinks(identities):
        # With the default identity, no later process has the same destination.
        if (journal := dispatcher.consumer.journal) and "_identity" not in vars(sink):
            journal_ids[repr(sink.identity)] = journal.persist(dispatcher.log.directory)
    return journal_ids


def import_journal(identity: str, journal_id: str) -> None:
    """Continue a journal of `export_journals` when this process first writes to that sink, or now if it has."""
    _imported_journal_ids[identity] = journal_id
    for sink, dispatcher in _find_open_sinks({identity}):
        _recover(sink, dispatcher)


def mark_time(identity: str) -> int:
    """Return a time that separates this process's earlier reports to `identity` from its later ones."""
    times = (dispatcher.mark_time() for _, dispatcher in _find_open_sinks({identity}))
    return max(times, default=time.time_ns() // 1000)


def _find_open_sinks(identities: Container[str]) -> Iterator[tuple[Sink, Dispatcher]]:
    return ((sink, dispatcher) for sink, dispatcher in iterate_open_sinks() if repr(sink.identity) in identities)


def deliver(sink: Sink, report: Report) -> bool:
    """Write `report` to `sink`, now or after a failure has passed. Never raise, but warn once for each cause.

    The numbers go first, together, and then each figure as a separate report. Return false if the numbers were
    neither stored nor queued, in which case the caller still owes their terms and ledger.
    """
    numbers = [record for record in report.records if not isinstance(record, Figure)]
    if len(numbers) == len(report.records):
        return not numbers or _write(sink, report, "Metrics")
    is_accepted = not numbers or _write(sink, Report(report.step, report.phase, report.epoch, numbers), "Metrics")
    for record in report.records:
        if isinstance(record, Figure):
            _write(sink, Report(report.step, report.phase, report.epoch, [record]), f"The figure {record.key!r}")
    return is_accepted


def _write(sink: Sink, report: Report, subject: str) -> bool:
    inherited = vars(sink).get(DISPATCHER_ATTRIBUTE)
    if inherited and inherited.process_id != os.getpid() and inherited.is_owned_by(sink):
        sink = _fork_sinks.setdefault((os.getpid(), id(sink)), _ForkSink(repr(sink)))
    try:
        if isinstance(sink, BuiltinSink):
            sink.write(report)
        else:
            dispatcher = get_dispatcher(sink)
            dispatcher.submit(dispatcher.add_timestamp(report))
    except Exception as error:
        warn_of_error(sink, error, subject)
        return False
    return True


def register_completion_hook(hook: Callable[[], None]) -> None:
    """Have `hook` called, on the caller's thread, before any flush, exit, end of a run or replay.

    It completes the `log_to` calls that were deferred. It must do nothing if it is called again while it runs.
    """
    _completion_hooks.append(hook)


def run_completion_hooks() -> None:
    for hook in _completion_hooks:
        hook()


def iterate_open_sinks() -> Iterator[tuple[Sink, Dispatcher]]:
    for sink in list(_open_sinks.values()):
        if dispatcher := find_dispatcher(sink):
            yield sink, dispatcher


def is_unawaited_worker() -> bool:
    """Whether the current thread is a dispatcher's worker, and no flush is waiting for it."""
    return any(dispatcher.is_unawaited_worker() for _, dispatcher in iterate_open_sinks())


def flush_feeders(timeout: float = FLUSH_TIMEOUT_SECONDS) -> None:
    """Wait for the consumers that pass their reports on to other sinks."""
    for _, dispatcher in iterate_open_sinks():
        if dispatcher.consumer.get_downstream_sink():
            dispatcher.flush(max(timeout, FLUSH_TIMEOUT_SECONDS))


def flush(timeout: float = FLUSH_TIMEOUT_SECONDS) -> None:
    """Wait until every sink has stored its reports. A normal exit does this too.

    If a server accepts nothing for `timeout` seconds, the rest stays in the write-ahead log, which a warning names.
    """
    run_completion_hooks()
    flush_feeders(timeout)
    for _, dispatcher in iterate_open_sinks():
        dispatcher.flush(timeout)
    run_completion_hooks()  # One that skipped a stalled server can complete now.
    for _, dispatcher in iterate_open_sinks():
        if dispatcher.has_untried_reports():
            dispatcher.flush(timeout)


def flush_briefly() -> None:
    """`flush` for a checkpoint: it waits at most `BRIEF_TIMEOUT_SECONDS` for a server, and once while it is stalled."""
    run_completion_hooks()
    for _, dispatcher in iterate_open_sinks():
        if not dispatcher.consumer.get_downstream_sink():  # The checkpoint carries the figures not yet drawn.
            dispatcher.flush(BRIEF_TIMEOUT_SECONDS, brief=True)


def register_exit_hooks() -> None:
    """Flush at the exit of this process. Call it when the process first has something to log."""
    if os.getpid() not in _exit_hook_process_ids:
        _exit_hook_process_ids.add(os.getpid())
        # `atexit` is too late: the thread pools of MLflow's artifact stores have shut down, and W&B may have too.
        with suppress(RuntimeError):  # The exit has already begun.
            threading._register_atexit(_flush_before_exit, os.getpid())  # type: ignore[attr-defined]


def _flush_before_exit(process_id: int) -> None:
    if process_id == os.getpid():  # A forked process inherits the hook of its parent.
        flush(FLUSH_TIMEOUT_SECONDS)
        for _, dispatcher in iterate_open_sinks():
            dispatcher.consumer.prepare_exit()


@atexit.register
def _flush_after_exit_hooks() -> None:
    """Runs after the hooks that were registered later: a user's, which may log, and W&B's, which finishes its runs."""
    run_completion_hooks()
    flush_feeders()
    flush_briefly()
    for _, dispatcher in iterate_open_sinks():
        if dispatcher.log.size and dispatcher.consumer.has_finished():
            dispatcher.commit_now()
