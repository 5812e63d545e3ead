"""The public base class of sinks, and how their failures are reported."""

import logging
import uuid
import warnings
import weakref
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager

from trackmetrics.records import Report

DISPATCHER_ATTRIBUTE = "_trackmetrics_dispatcher"


class SinkError(RuntimeError):
    """A destination cannot accept records. The message gives the reason."""


class SinkWarning(RuntimeWarning):
    """Something was not logged as requested, and training continued."""


class Sink:
    """A destination for reports. A subclass needs only `write`."""

    # The state of this class is created on demand in `vars`, so that subclasses need not call `super().__init__`.

    def write(self, report: Report) -> None:
        """Store `report`, or raise and store none of it, in which case it is delivered again later."""
        raise NotImplementedError

    def flush(self) -> None:
        """Return once every report that was written is durable."""

    def read_reports(self) -> Iterable[Report]:
        """Return the stored reports, each with at least its `time`, `step` and `Ratios`.

        Override this and `identity` to keep terms exact after any kill, even if the local disk is lost.
        """
        raise NotImplementedError

    @property
    def identity(self) -> Hashable:
        """Equal for sinks with the same destination. Unless overridden, each instance is a separate destination."""
        if "_identity" not in vars(self):
            vars(self)["_identity"] = type(self).__name__, uuid.uuid4().hex
        return vars(self)["_identity"]

    def __repr__(self) -> str:
        return type(self).__name__

    def _attach_dispatcher(self, dispatcher: object) -> None:
        vars(self)[DISPATCHER_ATTRIBUTE] = dispatcher

    def __del__(self) -> None:
        if dispatcher := vars(self).get(DISPATCHER_ATTRIBUTE):
            dispatcher.finalize(self)


class SinkReference:
    """A weak reference that also works in the sink's `__del__`, when the garbage collector may have cleared it."""

    def __init__(self, sink: Sink) -> None:
        self._reference, self._sink_id = weakref.ref(sink), id(sink)
        self._pinned: Sink | None = None

    def refers_to(self, sink: Sink) -> bool:
        return id(sink) == self._sink_id

    def get_sink(self) -> Sink:
        sink = self._reference() if self._pinned is None else self._pinned
        if sink is None:
            raise ReferenceError("the sink has been freed")
        return sink

    @contextmanager
    def pin(self, sink: Sink) -> Iterator[None]:
        self._pinned = sink
        try:
            yield
        finally:
            self._pinned = None


def warn_once(sink: Sink, cause: Hashable, message: str) -> None:
    """Issue a `SinkWarning`, unless one was issued for `sink` and `cause`."""
    reported_causes = vars(sink).setdefault("_trackmetrics_warnings", set())
    if cause in reported_causes:
        return
    reported_causes.add(cause)
    try:
        warnings.warn(message, SinkWarning, stacklevel=2)
    except SinkWarning:  # Under ``-W error``, a tracker's failure must still not end the training run.
        logging.getLogger("trackmetrics").warning(message)


def warn_of_error(sink: Sink, error: Exception, subject: str, advice: str = "") -> None:
    """Warn that `subject` could not be logged, once for each type of `error`."""
    root = error.__cause__ or error
    reason = str(error) if isinstance(error, SinkError) else f"{type(error).__name__}: {str(error)[:300]}"
    cause = reason if isinstance(root, SinkError) else f"{type(root).__name__} {getattr(root, 'errno', '')}"
    warn_once(sink, cause, f"{subject} could not be logged to {sink!r}: {reason}. {advice}".rstrip())
