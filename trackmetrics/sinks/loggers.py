"""Lightning loggers and Accelerate trackers for other services, whose common interface accepts only numbers."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from pathlib import Path

from trackmetrics.delivery.consumer import derive_log_directory
from trackmetrics.delivery.journal import Term, TermJournal
from trackmetrics.delivery.sink import warn_of_error, warn_once
from trackmetrics.formats.ledger import LedgerReader
from trackmetrics.records import TimestampedReport
from trackmetrics.sinks.base import TrackerSink
from trackmetrics.sinks.directory import FolderSink, is_url
from trackmetrics.sinks.names import KeySanitizer

SUBDIRECTORY = "trackmetrics"

sanitize_key = KeySanitizer(r"\\", 250).sanitize


class LoggerSink(TrackerSink):
    """Passes numbers to `log`. If the logger has a local `log_dir`, everything is also written to a directory there."""

    def __init__(self, logger: object, log: Callable[..., None], log_dir: str | None = None) -> None:
        self.owner, self.binding, self._log = logger, ("logger", id(logger)), log
        self.directory_sink = FolderSink(Path(log_dir, SUBDIRECTORY)) if log_dir and not is_url(log_dir) else None
        if not self.directory_sink:
            self.journal, self.reads_in_background = TermJournal(), False

    @property
    def identity(self) -> Hashable:
        return self.directory_sink.identity if self.directory_sink else super().identity

    def __repr__(self) -> str:
        return type(self.owner).__name__

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()  # A copy of the logger gets its own sink.

    def get_log_directory(self) -> Path:
        if self.directory_sink:
            return self.directory_sink.get_log_directory()
        return derive_log_directory("logger", self.identity)

    def open(self) -> None:
        if self.directory_sink:
            self.directory_sink.open()

    def send(self, reports: Sequence[TimestampedReport]) -> None:
        (report,) = reports
        if self.directory_sink:
            self.directory_sink.send(reports)
            try:
                self._log_numbers(report.summary | report.scalars, report.step)
            except Exception as error:  # The report is stored, and must not be sent again.
                warn_of_error(self, error, "Scalars")
            return
        self._log_numbers(report.summary | report.scalars | report.terms, report.step)
        if self.journal:
            self.journal.append(report)
        if report.figures or report.ledger:
            message = f"{self!r} accepts only numbers. For figures and replay, also log to a directory."
            warn_once(self, "numbers", message)

    def _log_numbers(self, values: dict[str, float], step: int) -> None:
        if values:
            self._log({sanitize_key(key): value for key, value in values.items()}, step=step)

    def read_times(self) -> set[int] | None:
        return self.directory_sink.read_times() if self.directory_sink else None

    def open_ledger(self) -> LedgerReader:
        return self.directory_sink.open_ledger() if self.directory_sink else super().open_ledger()

    def read_stored_terms(self, keys: Collection[str]) -> Iterable[Term]:
        return self.directory_sink.read_stored_terms(keys) if self.directory_sink else super().read_stored_terms(keys)
