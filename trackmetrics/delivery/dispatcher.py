"""The one loop that moves reports from a write-ahead log to a sink: for first delivery, retry, recovery and `push`."""

import heapq
import math
import os
import shlex
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from trackmetrics.delivery.consumer import ALL_DURABLE, Consumer, CustomSinkConsumer
from trackmetrics.delivery.sink import Sink, SinkError, SinkReference, warn_of_error, warn_once
from trackmetrics.delivery.wal import WriteAheadLog, claim_orphans, read_session
from trackmetrics.formats import wal as wal_format
from trackmetrics.records import Report, TimestampedReport

SEND_INTERVAL_SECONDS = 5.0
COMMIT_INTERVAL_SECONDS = 30.0
COMMIT_BATCH_BYTES = 4 << 20
MAX_IDLE_ROUNDS = 10  # After this many without progress, the worker stops until the next report or flush.


class Dispatcher:
    """Delivers reports to one sink, in order. The sink owns its dispatcher, which refers to it weakly.

    The log holds two ranges: reports that were sent but are not yet durable, up to `_sent_offset`, and then the unsent.
    A destination that is durable when `send` returns is its own log, so a report bypasses the log unless a send fails.
    """

    def __init__(self, sink: Sink) -> None:
        self._sink_reference = SinkReference(sink)
        self._adapter = None if isinstance(sink, Consumer) else CustomSinkConsumer(self._sink_reference.get_sink)
        self.process_id = os.getpid()
        self.log = WriteAheadLog(self.consumer.get_log_directory())
        self._condition = threading.Condition()
        self._sent_offset = self._commit_attempt_offset = 0
        self._last_time = self._last_sequence = 0
        self._last_steps: dict[str | None, int] = {}
        self._first_sequence = time.time_ns() // 1000
        self._recovered_sequences: set[int] = set()
        self.recovered_times: set[int] = set()
        self._is_delivering = self._has_worker = self.is_stalled = False
        self._requested_flush_count = self._completed_flush_count = self._progress_count = 0
        self._last_error: Exception | None = None
        self._worker_id: int | None = None

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()  # A copy of the sink creates its own dispatcher.

    def is_owned_by(self, sink: Sink) -> bool:
        return self._sink_reference.refers_to(sink)

    @property
    def sink(self) -> Sink:
        return self._sink_reference.get_sink()

    @property
    def consumer(self) -> Consumer:
        return self._adapter or self.sink  # type: ignore[return-value]

    def add_timestamp(self, report: Report) -> TimestampedReport:
        step = int(report.step)
        with self._condition:
            # MLflow merges equal values at one step within one millisecond, so a step never repeats that soon.
            is_repeat = step <= self._last_steps.get(report.phase, step - 1)
            self._last_time = max(time.time_ns() // 1000, self._last_time + (1000 if is_repeat else 1))
            self._last_steps[report.phase] = step
            timestamped = TimestampedReport(self._last_time, step, report.phase, report.epoch)
        for record in report.records:
            timestamped.add_record(record)
        return timestamped

    def mark_time(self, after: int = 0) -> int:
        """Return a time above `after` and the time and sequence number of each earlier report, but of no later one."""
        with self._condition:
            latest = max(time.time_ns() // 1000, self._last_time, self._last_sequence, after)
            boundary = (latest // 1000 + 1) * 1000  # MLflow stores milliseconds.
            self._last_time = self._last_sequence = boundary - 1
        return boundary

    def submit(self, report: TimestampedReport) -> None:
        """Deliver `report` now or later. Raise `SinkError` only if it can be neither delivered nor logged."""
        consumer = self.consumer
        with self._condition:
            self._last_sequence = max(time.time_ns() // 1000, self._last_sequence + 1)
            report.assign_sequence(self._last_sequence)
            if consumer.sends_in_background:
                self._append(report)
            elif self._sent_offset < self.log.end_offset or self._is_delivering:
                try:
                    self._append(report)
                finally:
                    self._deliver_in_foreground(commit=False)
            else:
                self._send_directly(consumer, report)
            if consumer.commits_in_background:
                self.start_worker()
            elif self._sent_offset - self._commit_attempt_offset >= COMMIT_BATCH_BYTES:
                self._deliver_in_foreground(commit=True)

    def _send_directly(self, consumer: Consumer, report: TimestampedReport) -> None:
        if consumer.is_buffered:
            self._append(report)
        end_offset, self._is_delivering = self.log.end_offset, True
        try:
            consumer.send((report,))
            self._sent_offset = end_offset
        except Exception as error:
            if not consumer.is_buffered:
                self._append(report)
            self._report_failure(error)
        finally:
            self._is_delivering = False

    def _append(self, report: TimestampedReport) -> None:
        if not self.log.has_capacity() and self._sent_offset > self.log.start_offset:
            message = f"The write-ahead log of {self.sink!r} is full, so reports are discarded before they are durable."
            warn_once(self.sink, "log full", message)
            self.log.truncate(self._sent_offset)
        if not self.log.has_capacity():
            raise SinkError(f"its write-ahead log in {self.log.directory} is full")
        self.log.append(wal_format.encode_line(report))
        if self.log.disk_error:
            warn_once(
                self.sink,
                "log unwritable",
                f"The write-ahead log of {self.sink!r} cannot be written in {self.log.directory} "
                f"({self.log.disk_error}). Reports are delivered from memory, so a kill would lose the pending ones. "
                "TRACKMETRICS_SPILL_DIR selects another directory.",
            )

    def recover(self, checkpoint_lines: Iterable[bytes] = (), directory: Path | None = None) -> None:
        """Take over the orphaned sessions in `directory`, by default the log's own, and a checkpoint's lines."""
        with self._condition, claim_orphans(directory or self.log.directory) as sessions:
            # Newer lines of a checkpoint were submitted to this dispatcher.
            older = (line for line in checkpoint_lines if wal_format.decode_prefix(line)[0] < self._first_sequence)
            is_stored = None
            for line in heapq.merge(older, *map(read_session, sessions), key=wal_format.decode_prefix):
                sequence, report_time = wal_format.decode_prefix(line)
                is_stored = is_stored or self.consumer.load_stored_filter()
                if sequence not in self._recovered_sequences and not is_stored(sequence, report_time):
                    self.log.append(line)
                self._recovered_sequences.add(sequence)
                self.recovered_times.add(report_time)
                self._last_sequence = max(self._last_sequence, sequence)
            if self.log.disk_error:
                sessions.clear()  # They remain the only copy on disk.

    def get_pending_lines(self, max_bytes: float = math.inf) -> list[bytes]:
        """Return the lines of the reports that are not known to be durable, or the newest `max_bytes` of them."""
        with self._condition:
            # An offset inside a line yields its remainder, which is skipped.
            offset = int(max(self.log.start_offset, self.log.end_offset - max_bytes))
            return list(self.log.iterate(offset))[offset > self.log.start_offset :]

    def decode_lines(self, lines: Iterable[bytes]) -> Iterator[TimestampedReport]:
        for line in lines:
            try:
                yield wal_format.decode_line(line)
            except ValueError as error:
                warn_once(self.sink, "damaged", f"Skipped a damaged line in {self.log.directory}: {error}")

    def _deliver(self, send: bool, commit: bool) -> None:
        """Send the unsent reports, then commit the sent ones. Record a failure instead of raising it."""
        consumer = self.consumer
        try:
            if send:
                self._send_pending(consumer)
            if commit:
                self._commit_sent(consumer)
            self._last_error = None
        except Exception as error:
            self._report_failure(error)

    def _send_pending(self, consumer: Consumer) -> None:
        end_offset = self.log.end_offset
        while self._sent_offset < end_offset:
            with self._condition:
                max_bytes = consumer.send_batch_bytes if consumer.sends_in_background else 1
                lines = self.log.read(self._sent_offset, max_bytes)
            if reports := list(self.decode_lines(lines)):
                consumer.send(reports)
            with self._condition:
                self._sent_offset += sum(map(len, lines))
                self._record_progress(self.log.start_offset if consumer.is_buffered else self._sent_offset)

    def _commit_sent(self, consumer: Consumer) -> None:
        end_offset = self._commit_attempt_offset = self._sent_offset
        durable_sequence = 0
        while True:
            with self._condition:
                if (offset := self.log.start_offset) >= end_offset:
                    return
                lines = self.log.read(offset, min(COMMIT_BATCH_BYTES, max(1, end_offset - offset - 1)))
            if durable_sequence != ALL_DURABLE and wal_format.decode_prefix(lines[-1])[0] > durable_sequence:
                durable_sequence = consumer.commit(self.decode_lines(lines))
            durable_count = next(
                (index for index, line in enumerate(lines) if wal_format.decode_prefix(line)[0] > durable_sequence),
                len(lines),
            )
            if durable_count:
                self._record_progress(offset + sum(map(len, lines[:durable_count])))
            if durable_count < len(lines):
                return

    def _record_progress(self, durable_offset: int) -> None:
        with self._condition:
            self.log.truncate(durable_offset)
            self._progress_count += 1
            self.is_stalled = False
            self._condition.notify_all()

    def _deliver_in_foreground(self, commit: bool) -> None:
        if not self._is_delivering:  # A sink's `write` or a signal handler may call back into this dispatcher.
            self._is_delivering = True
            try:
                self._deliver(True, commit)
            finally:
                self._is_delivering = False

    def _report_failure(self, error: Exception) -> None:
        self._last_error = SinkError(f"{self.sink!r} failed with {type(error).__name__}: {error}")
        advice = f"They are kept in {self.log.directory} and retried."
        if target := self.consumer.push_target:
            command = shlex.join(["trackmetrics", "push", str(self.log.directory), target])
            advice += f" If any remain after this process, deliver them with: {command}"
        warn_of_error(self.sink, error, "Reports", advice)

    def start_worker(self) -> None:
        with self._condition:
            if not self._has_worker and self.log.size:
                sinks = self.sink, self.consumer.get_downstream_sink()
                worker = threading.Thread(target=self._run_worker, args=sinks, name="trackmetrics", daemon=True)
                worker.start()
                self._has_worker, self._worker_id = True, worker.ident

    def is_unawaited_worker(self) -> bool:
        return self._has_worker and self._worker_id == threading.get_ident() and not self._is_flush_requested()

    def _run_worker(self, *sinks: Sink | None) -> None:
        """`sinks` are arguments so that they stay alive while the worker runs."""
        commit_time, idle_round_count = time.monotonic() + COMMIT_INTERVAL_SECONDS, 0
        while True:
            with self._condition:
                delay = SEND_INTERVAL_SECONDS * (1 + idle_round_count)
                is_flush = self._condition.wait_for(self._is_flush_requested, delay)
                flush_count, progress_count = self._requested_flush_count, self._progress_count
            commit = is_flush or time.monotonic() >= commit_time
            self._deliver(self.consumer.sends_in_background, commit)
            with self._condition:
                if commit:
                    commit_time = time.monotonic() + COMMIT_INTERVAL_SECONDS
                is_idle = progress_count == self._progress_count and (commit or self._last_error)
                idle_round_count = idle_round_count + 1 if is_idle else 0
                self._completed_flush_count = flush_count
                self._condition.notify_all()
                if not self._is_flush_requested() and (not self.log.size or idle_round_count >= MAX_IDLE_ROUNDS):
                    self._has_worker = False
                    return

    def _is_flush_requested(self) -> bool:
        return self._requested_flush_count > self._completed_flush_count

    def flush(self, timeout: float, *, brief: bool = False) -> None:
        """Try once to make every report durable. Wait for the worker until it makes no progress for `timeout` seconds.

        With `brief`, `timeout` limits the whole wait, and there is none if the previous one timed out without progress.
        """
        consumer = self.consumer
        with self._condition:
            if not consumer.sends_in_background:
                self._deliver_in_foreground(commit=not consumer.commits_in_background)
            elif self.log.size and not (brief and self.is_stalled):
                self._requested_flush_count += 1
                self.start_worker()
                self._condition.notify_all()
                self._wait_for_worker(timeout, brief)
            self.log.persist()

    def _wait_for_worker(self, timeout: float, brief: bool) -> None:
        flush_count, deadline = self._requested_flush_count, time.monotonic() + timeout
        while self._completed_flush_count < flush_count:
            progress_count = self._progress_count
            self._condition.wait(max(0.0, deadline - time.monotonic()))
            if progress_count != self._progress_count and not brief:
                deadline = time.monotonic() + timeout
            elif time.monotonic() >= deadline and self._completed_flush_count < flush_count:
                self.is_stalled = True
                if not brief:
                    self._report_failure(TimeoutError(f"no response in {timeout:g} s"))
                return

    def has_untried_reports(self) -> bool:
        return self._last_error is None and self._sent_offset < self.log.end_offset

    def raise_last_error(self) -> None:
        """Raise `SinkError` if reports are pending because the latest attempt failed."""
        if self._last_error and self.log.size:
            raise self._last_error

    def commit_now(self) -> None:
        """Commit on this thread, for a destination that has finished and so no longer blocks."""
        with self._condition:
            self._deliver_in_foreground(commit=True)
            self._requested_flush_count += self._has_worker  # The worker wakes up, and stops if the log is empty.
            self._condition.notify_all()

    def finalize(self, sink: Sink) -> None:
        """Flush `sink`, which is being freed, and release its log."""
        if self.process_id == os.getpid() and self.log.size and self.is_owned_by(sink):
            # The interpreter may be shutting down. After any error, the log stays on disk.
            with suppress(Exception), self._sink_reference.pin(sink):
                if self.consumer.is_buffered and not self.consumer.commits_in_background:
                    self.flush(0)
                self.log.close()
