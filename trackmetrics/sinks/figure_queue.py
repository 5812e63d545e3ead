"""Defers the drawing of figures, which takes a tenth of a second each, to a worker thread.

A deferred figure is in a write-ahead log of its own, so it has the retry, flush and recovery of any report, and the
reports that follow do not wait for it.
"""

import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TypeGuard

import numpy as np

from trackmetrics.delivery.lifecycle import (
    FLUSH_TIMEOUT_SECONDS,
    BuiltinSink,
    find_dispatcher,
    get_dispatcher,
    run_completion_hooks,
)
from trackmetrics.records import Curves, Figure, Heatmap, Histogram, Plot, Record, Report, Table, TimestampedReport
from trackmetrics.sinks.base import TrackerSink
from trackmetrics.sinks.rendering import render_png


class DrawingSink(TrackerSink):
    """A sink whose `send` runs on the caller's thread, and that therefore has a `FigureQueue`."""

    @cached_property
    def figure_queue(self) -> FigureQueue:
        return FigureQueue(self)

    def defers_figure(self, figure: Figure) -> bool:
        """Whether a report of only `figure` goes to the queue instead of `send`."""
        return False

    def requires_png(self, figure: Figure) -> bool:
        return isinstance(figure, Plot)

    def send_deferred(self, report: TimestampedReport) -> None:
        """Store a report from the queue, on its worker thread. `render_png` has cached its picture."""
        get_dispatcher(self).submit(report)

    def read_deferred_times(self) -> Collection[int]:
        """Return the times of the reports that `send_deferred` must not receive again."""
        return self.read_times() or ()

    def open(self) -> None:
        get_dispatcher(self.figure_queue).start_worker()

    def write(self, report: Report) -> None:
        match report.records:
            case [figure] if is_deferrable(figure) and self.defers_figure(figure):
                self.figure_queue.submit(get_dispatcher(self).add_timestamp(report))
            case _:
                super().write(report)

    def flush(self, timeout: float = FLUSH_TIMEOUT_SECONDS) -> None:
        run_completion_hooks()
        self.figure_queue.wait()
        super().flush(timeout)


class FigureQueue(BuiltinSink):
    """It refers to its sink weakly, since the sink owns it."""

    sends_in_background = commits_in_background = True
    send_batch_bytes = 1

    def __init__(self, sink: DrawingSink) -> None:
        self._sink_reference, self.push_target = weakref.ref(sink), sink.push_target
        self._sink_identity, self._description = sink.identity, repr(sink)

    def get_downstream_sink(self) -> DrawingSink | None:
        return self._sink_reference()

    @property
    def _sink(self) -> DrawingSink:
        if (sink := self._sink_reference()) is None:
            raise ReferenceError("the sink has been freed")
        return sink

    @property
    def identity(self) -> Hashable:
        return "figures", self._sink_identity

    def __repr__(self) -> str:
        return self._description

    def get_log_directory(self) -> Path:
        directory = self._sink.get_log_directory()
        return directory.with_name(f"{directory.name}-figures")

    def submit(self, report: TimestampedReport) -> None:
        get_dispatcher(self).submit(report)

    def wait(self) -> None:
        """Return once the sink has every queued figure, or storing one has failed."""
        if dispatcher := find_dispatcher(self):
            dispatcher.flush(FLUSH_TIMEOUT_SECONDS)

    def send(self, reports: Sequence[TimestampedReport]) -> None:
        (report,) = reports
        for figure in report.figures:
            if isinstance(figure, Plot) and self._sink.requires_png(figure):
                with suppress(Exception):  # The sink warns of it. Here, the caller's `log_to` waits for no lock.
                    render_png(figure)
        self._sink.send_deferred(report)

    def load_stored_filter(self) -> Callable[[int, int], bool]:
        times = self._sink.read_deferred_times()
        return lambda sequence, time: time in times


def is_deferrable(figure: Record) -> TypeGuard[Plot | Table]:
    """An image needs no drawing. A figure whose shapes do not match could not be read from a log, so it fails now."""
    match figure:
        case Heatmap():
            return np.shape(figure.counts) == (len(figure.labels),) * 2
        case Curves():
            return all(np.shape(line.x) == np.shape(line.y) for line in figure.lines)
        case Histogram():
            return all(len(counts) == len(figure.edges) - 1 for counts in figure.series.values())
    return isinstance(figure, Table)


def get_queue_destination(destination: str) -> str:
    """Return the `repr` of a queue's identity, given that of its sink's."""
    return f"('figures', {destination})"
