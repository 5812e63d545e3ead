"""What the dispatcher needs from a destination, and the adapter that provides it for a user's `Sink`."""

import dataclasses
import hashlib
import os
import re
import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from pathlib import Path

from trackmetrics.delivery.journal import Term, TermJournal
from trackmetrics.delivery.sink import Sink, SinkError, warn_of_error
from trackmetrics.delivery.wal import DEFAULT_ROOT_NAME
from trackmetrics.records import Ratios, TimestampedReport

ALL_DURABLE = sys.maxsize
MAX_ATTEMPTS_BEFORE_SPLIT = 3


class Consumer:
    """A destination, as a consumer of its write-ahead log.

    Attributes:
        is_buffered: A report is not durable when `send` returns, but only once `commit` says so.
        sends_in_background: `send` may block on a network, so a worker thread calls it.
        commits_in_background: The same for `commit`.
        send_batch_bytes: The approximate size of the reports that the worker passes to one `send`.
        reads_in_background: `read_terms` may be called on another thread.
        journal: Holds the terms that were sent, if the destination cannot be read back.
        push_target: The destination as an argument of ``trackmetrics push``, if it can be one.
    """

    is_buffered = False
    sends_in_background = False
    commits_in_background = False
    send_batch_bytes = 256 << 10
    reads_in_background = True
    journal: TermJournal | None = None
    push_target: str | None = None

    def get_log_directory(self) -> Path:
        raise NotImplementedError

    def get_downstream_sink(self) -> Sink | None:
        """Return the sink that `send` passes reports on to, if any. A flush then completes this consumer first."""
        return None

    def open(self) -> None:
        """Called once this process has a dispatcher for the destination, which has recovered its log."""

    def send(self, reports: Sequence[TimestampedReport]) -> None:
        """Pass `reports` to the destination, or raise. There is only one unless `sends_in_background` is set."""
        raise NotImplementedError

    def commit(self, reports: Iterable[TimestampedReport]) -> int:
        """Given the oldest uncommitted reports, return the sequence number up to which they are durable."""
        return ALL_DURABLE

    def prepare_exit(self) -> None:
        """Pass on any reports that `send` has withheld."""

    def has_finished(self) -> bool:
        """Whether the destination has been closed, after storing everything that was sent."""
        return False

    def load_stored_filter(self) -> Callable[[int, int], bool]:
        """Return a predicate of ``(sequence, time)`` that is true for the reports that must not be sent again."""
        times = self.read_times() or ()
        return lambda sequence, time: time in times

    def read_times(self) -> set[int] | None:
        """Return the times of all reports at the destination, or `None` if it does not store them."""
        return None

    def read_terms(self, phase: str | None, keys: Collection[str], pending: list[TimestampedReport]) -> Iterator[Term]:
        """Yield each point of `keys` once, whether it is at the destination, in `pending` or in both."""
        unseen = {(term.time // 1000, term.step, term.key, str(float(term.value))): term for term in get_terms(pending)}
        for term in self.read_stored_terms(keys):
            if unseen:
                unseen.pop((term.time // 1000, term.step, term.key, str(float(term.value))), None)
            yield term
        yield from (term for term in unseen.values() if term.key in keys)

    def read_stored_terms(self, keys: Collection[str]) -> Iterable[Term]:
        return self.journal.read_terms(keys) if self.journal else ()


def get_terms(reports: Iterable[TimestampedReport]) -> Iterator[Term]:
    return (Term(report.time, report.step, key, value) for report in reports for key, value in report.terms.items())


def get_log_root(override: str | os.PathLike[str] | None = None) -> Path:
    root = override or os.environ.get("TRACKMETRICS_SPILL_DIR") or DEFAULT_ROOT_NAME
    return Path(root).expanduser().absolute()


def derive_log_directory(kind: str, identity: Hashable) -> Path:
    """Return the directory of the write-ahead log for `identity`, which is the same in every process."""
    digest = hashlib.sha256(ascii(identity).encode()).hexdigest()[:16]
    return get_log_root() / f"{re.sub(r'[^A-Za-z0-9]', '', kind)[:40]}-{digest}"


class CustomSinkConsumer(Consumer):
    """Calls a user's `write`, `flush` and `read_reports`, on the caller's thread."""

    reads_in_background = False

    def __init__(self, get_sink: Callable[[], Sink]) -> None:
        self._get_sink = get_sink
        self.is_buffered = type(get_sink()).flush is not Sink.flush
        self._failure_count = 0
        self.journal = TermJournal() if type(get_sink()).read_reports is Sink.read_reports else None

    def get_log_directory(self) -> Path:
        return derive_log_directory(type(self._get_sink()).__name__, self._get_sink().identity)

    def send(self, reports: Sequence[TimestampedReport]) -> None:
        (report,), sink = reports, self._get_sink()
        try:
            sink.write(report.to_report())
        except OSError, SinkError:
            raise
        except Exception as error:
            self._failure_count += 1
            if not self._isolate_rejection(sink, report, error):
                raise
        self._failure_count = 0
        if self.journal:
            self.journal.append(report)

    def _isolate_rejection(self, sink: Sink, report: TimestampedReport, error: Exception) -> bool:
        """Keep a record that the sink always rejects, such as a NaN, from blocking the log. Return whether it did."""
        if report.figures and not (report.scalars or report.terms or report.summary or report.ledger):
            warn_of_error(sink, error, f"The figure {report.figures[0].key!r}")
            return True
        if self._failure_count < MAX_ATTEMPTS_BEFORE_SPLIT or not (report.terms or report.ledger):
            return False
        sink.write(dataclasses.replace(report, scalars={}, summary={}, figures=[]).to_report())
        remainder = dataclasses.replace(report, terms={}, ledger=[]).to_report()
        try:
            if remainder.records:
                sink.write(remainder)
        except Exception as rejection:
            warn_of_error(sink, SinkError(f"it rejects them with {type(rejection).__name__}"), "Some scalars")
        return True

    def commit(self, reports: Iterable[TimestampedReport]) -> int:
        self._get_sink().flush()
        return ALL_DURABLE

    def read_times(self) -> set[int] | None:
        return None if self.journal else {report.time for report in self._get_sink().read_reports()}

    def read_stored_terms(self, keys: Collection[str]) -> Iterable[Term]:
        if self.journal:
            return self.journal.read_terms(keys)
        return (
            Term(report.time, report.step, key, value)
            for report in self._get_sink().read_reports()
            for record in report.records
            if isinstance(record, Ratios)
            for key, value in record.values.items()
            if key in keys
        )
