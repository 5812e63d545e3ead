"""TensorBoard, through the SummaryWriter of torch or tensorboardX: one event for each report."""

import importlib
import os
import struct
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
lazy from tensorboard.plugins.hparams.summary_v2 import hparams_pb

from trackmetrics.delivery.consumer import ALL_DURABLE, derive_log_directory
from trackmetrics.delivery.journal import Term
from trackmetrics.delivery.sink import SinkError
from trackmetrics.formats.json_fields import to_json_types
from trackmetrics.formats.ledger import MATCH_ALL, LedgerLine, LedgerReader, SearchFilter
from trackmetrics.records import Curves, Figure, Heatmap, Histogram, Image, Number, Table, TimestampedReport
from trackmetrics.sinks.event_files import EventAppender, find_event_files, read_events
from trackmetrics.sinks.figure_queue import DrawingSink
from trackmetrics.sinks.names import KeySanitizer, get_series_key
from trackmetrics.sinks.overview import create_overview_scalars
from trackmetrics.sinks.rendering import convert_figures, render_png
from trackmetrics.sinks.tables import tabulate_summary, to_markdown

LEDGER_TAG = "trackmetrics/ledger"
_HPARAMS_TAG = "_hparams_/session_start_info"
PLUGIN_NAME = "trackmetrics"  # No dashboard shows the tensors of an unknown plugin.
FLOAT, DOUBLE, STRING, INT64 = 1, 2, 7, 9  # Values of TensorFlow's DataType.
TORCH_PROTOS = "tensorboard.compat.proto.event_pb2", "tensorboard.plugins.pr_curve.plugin_data_pb2"
TENSORBOARDX_PROTOS = "tensorboardX.proto.event_pb2", "tensorboardX.proto.plugin_pr_curve_pb2"

sanitize_key = KeySanitizer(r"\\", 1000).sanitize


class TensorBoardSink(DrawingSink):
    """Logs to the directory of a ``SummaryWriter``.

    A local directory is written through an `EventAppender`, which replaces the writer's queue and thread. A URL is
    written through the writer itself, behind a write-ahead log.

    With `hparams`, the run gets a row in TensorBoard's hparams table, and the summary becomes scalars, which are that
    table's columns. Values other than numbers, strings and booleans are stored as their `str`.
    """

    def __init__(self, writer: Any, *, hparams: Mapping[str, object] | None = None) -> None:
        self._hparams_summary = None if hparams is None else _serialize_hparams(hparams)
        self.owner = self.writer = writer
        self.binding = ("tensorboard", id(writer))
        is_tensorboardx = hasattr(writer, "logdir")
        log_dir = os.fspath(writer.logdir if is_tensorboardx else writer.log_dir)
        self.is_buffered = "://" in log_dir
        self.log_dir = log_dir if self.is_buffered else os.path.realpath(log_dir)
        self.push_target = f"tensorboard:{self.log_dir}"
        events, pr_curves = map(importlib.import_module, TENSORBOARDX_PROTOS if is_tensorboardx else TORCH_PROTOS)
        self._event_class, self._pr_metadata_class = events.Event, pr_curves.PrCurvePluginData
        self._file_writer: Any = None
        self._event_writer: Any = None
        self._described_tags: set[str] = set()
        self._summaries: dict[str, dict[str, Number]] = {}

    @property
    def identity(self) -> Hashable:
        return ("tensorboard", self.log_dir)

    def __repr__(self) -> str:
        return f"the TensorBoard directory {self.log_dir}"

    def get_log_directory(self) -> Path:
        return derive_log_directory("tensorboard", self.identity)

    def _attach(self) -> None:
        """Select the target of events. The writer has a new ``file_writer`` whenever it is used after `close`."""
        file_writer = self.writer.file_writer
        if file_writer is None:
            if self.is_buffered:
                raise SinkError("its SummaryWriter is closed")
            self._event_writer = self._event_writer or EventAppender(Path(self.log_dir), self._event_class)
        elif hasattr(file_writer, "event_writer"):  # tensorboardX has none with ``write_to_disk=False``.
            if not self.is_buffered and not isinstance(original := file_writer.event_writer, EventAppender):
                file_writer.event_writer = EventAppender(Path(self.log_dir), self._event_class, original)
            self._event_writer = file_writer.event_writer
            if isinstance(self._event_writer, EventAppender):
                self._event_writer.set_flush_hook(self.figure_queue.wait)
        self._file_writer, self._described_tags = file_writer, set()

    def requires_png(self, figure: Figure) -> bool:
        return isinstance(figure, Heatmap | Curves)

    def defers_figure(self, figure: Figure) -> bool:
        """Only an attached `EventAppender` makes the writer's `flush` and `close` wait for the queue."""
        is_attached = self._file_writer is not None and self.writer.file_writer is self._file_writer
        return is_attached and isinstance(self._event_writer, EventAppender) and self.requires_png(figure)

    def send(self, reports: Sequence[TimestampedReport]) -> None:
        (report,) = reports
        if self._event_writer is None or self.writer.file_writer is not self._file_writer:
            self._attach()
        event = self._event_class(wall_time=report.time / 1e6, step=report.step)
        add = event.summary.value.add
        scalars = create_overview_scalars(report) | report.scalars
        is_new_session = self._hparams_summary is not None and _HPARAMS_TAG not in self._described_tags
        if is_new_session:
            event.summary.MergeFromString(self._hparams_summary)
        if self._hparams_summary is not None:
            scalars = report.summary | scalars
        for key, number in scalars.items():
            add(tag=sanitize_key(key), simple_value=number)
        # Scalars are float32, so terms are tensors. Only the first value of a tag in a file needs metadata.
        hidden_values = []
        for key, number in report.terms.items():
            value = add(tag=sanitize_key(key))
            tensor = value.tensor
            if isinstance(number, int) and abs(number) < 1 << 63:
                tensor.dtype = INT64
                tensor.int64_val.append(number)
            else:
                tensor.dtype = DOUBLE
                tensor.double_val.append(number)
            hidden_values.append(value)
        if report.ledger:
            hidden_values.append(_set_text(add(tag=LEDGER_TAG), "\n".join(report.ledger)))
        new_values = [value for value in hidden_values if value.tag not in self._described_tags]
        for value in new_values:
            value.metadata.plugin_data.plugin_name = PLUGIN_NAME
        if report.summary:
            tag = sanitize_key("summary" if report.phase is None else f"{report.phase}/summary")
            self._summaries.setdefault(tag, {}).update(report.summary)
            _set_markdown(add(tag=tag), _format_table(tabulate_summary(self._summaries[tag])))
        for summary in convert_figures(self, report.figures, self._convert_figure) if report.figures else ():
            event.summary.MergeFrom(summary)
        if self._event_writer:
            self._event_writer.add_event(event)
        if is_new_session:
            self._described_tags.add(_HPARAMS_TAG)
        if new_values:
            self._described_tags.update(value.tag for value in new_values)

    def commit(self, reports: Iterable[TimestampedReport]) -> int:
        self.writer.flush()
        return ALL_DURABLE

    def _convert_figure(self, figure: Figure) -> Any:
        summary = self._event_class().summary
        add = summary.value.add
        if isinstance(figure, Table):
            _set_markdown(add(tag=sanitize_key(figure.key)), _format_table(figure))
        elif isinstance(figure, Histogram):
            for name, counts in figure.series.items():
                _set_histogram(add(tag=sanitize_key(get_series_key(figure.key, name))).histo, figure.edges, counts)
        else:
            _set_image(add(tag=sanitize_key(figure.key)).image, figure)
            for line in figure.lines if isinstance(figure, Curves) else ():
                if line.counts is not None:
                    value = add(tag=sanitize_key(f"{figure.key}/{line.name or 'curve'}"))
                    _set_pr_curve(value, line.counts, self._pr_metadata_class)
        return summary

    def _read_events(self, search: SearchFilter) -> Iterator[tuple[str, Any]]:
        return read_events(find_event_files(self.log_dir), search, self._event_class)

    def read_times(self) -> set[int]:
        return {round(event.wall_time * 1e6) for _, event in self._read_events(MATCH_ALL)}

    def open_ledger(self) -> LedgerReader:
        return partial(read_ledger, find_event_files(self.log_dir), event_class=self._event_class)

    def read_stored_terms(self, keys: Collection[str]) -> Iterator[Term]:
        keys_by_tag = {sanitize_key(key): key for key in keys}
        for _, event in self._read_events(SearchFilter(((b"terms/",),))):
            for value in event.summary.value:
                if key := keys_by_tag.get(value.tag):
                    for number in value.tensor.int64_val or value.tensor.double_val:
                        yield Term(round(event.wall_time * 1e6), event.step, key, number)


def read_ledger(
    files: Iterable[str | Path], search: SearchFilter = MATCH_ALL, event_class: Any = None
) -> Iterator[LedgerLine]:
    for location, event in read_events(files, SearchFilter((*search.groups, (LEDGER_TAG.encode(),))), event_class):
        for value in event.summary.value:
            if value.tag == LEDGER_TAG and value.tensor.string_val:
                texts = value.tensor.string_val[0].decode(errors="replace").split("\n")
                yield from (LedgerLine(text, location) for text in texts)


def _serialize_hparams(hparams: Mapping[str, object]) -> bytes:
    if not isinstance(hparams, Mapping):
        raise TypeError(f"hparams must be a mapping by name, such as vars(arguments); got {type(hparams).__name__}")
    values = {str(name): to_json_types(value) for name, value in hparams.items()}
    scalars = {name: value if isinstance(value, int | float | str) else str(value) for name, value in values.items()}
    return hparams_pb(scalars).SerializeToString()


def _format_table(table: Table) -> str:
    """Round floats, since long numbers make TensorBoard wrap every cell."""
    rows = [[f"{cell:.6g}" if isinstance(cell, float) else cell for cell in row] for row in table.rows]
    return to_markdown(table.columns, rows)


def _set_text(value: Any, text: str) -> Any:
    tensor = value.tensor
    tensor.dtype = STRING
    tensor.string_val.append(text.encode())
    return value


def _set_markdown(value: Any, text: str) -> None:
    _set_text(value, text).metadata.plugin_data.plugin_name = "text"


def _set_image(image: Any, figure: Heatmap | Curves | Image) -> None:
    png = image.encoded_image_string = render_png(figure)
    image.width, image.height = struct.unpack_from(">II", png, 16)
    image.colorspace = 3


def _set_histogram(histogram: Any, edges: np.ndarray, counts: np.ndarray) -> None:
    centers = (edges[:-1] + edges[1:]) / 2
    histogram.min, histogram.max = float(edges[0]), float(edges[-1])
    histogram.num = float(counts.sum())
    histogram.sum, histogram.sum_squares = float(counts @ centers), float(counts @ centers**2)
    histogram.bucket_limit.extend(edges[1:].tolist())
    histogram.bucket.extend(counts.tolist())


def _set_pr_curve(value: Any, counts: np.ndarray, metadata_class: Any) -> None:
    tp, fp, _, fn = counts
    rows = np.vstack([counts, tp / np.maximum(tp + fp, 1), tp / np.maximum(tp + fn, 1)])
    value.tensor.dtype = FLOAT
    value.tensor.float_val.extend(rows.ravel().tolist())
    for size in rows.shape:
        value.tensor.tensor_shape.dim.add(size=size)
    value.metadata.plugin_data.plugin_name = "pr_curves"
    value.metadata.plugin_data.content = metadata_class(num_thresholds=rows.shape[1]).SerializeToString()
