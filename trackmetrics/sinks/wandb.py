"""Weights & Biases. Each row has its phase's step axis and the report's sequence number among its values."""

import io
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
lazy import PIL.Image
lazy import wandb

from trackmetrics.delivery.consumer import ALL_DURABLE, derive_log_directory, get_terms
from trackmetrics.delivery.journal import Term
from trackmetrics.delivery.lifecycle import flush_feeders, iterate_open_sinks, run_completion_hooks
from trackmetrics.delivery.sink import SinkError, warn_of_error, warn_once
from trackmetrics.formats.json_fields import decode_number, to_json_types
from trackmetrics.formats.ledger import MATCH_ALL, LedgerLine, LedgerReader, SearchFilter
from trackmetrics.records import Curves, Figure, Heatmap, Histogram, Image, Number, Table, TimestampedReport, add_terms
from trackmetrics.sinks import wandb_files
from trackmetrics.sinks.figure_queue import DrawingSink
from trackmetrics.sinks.names import KeySanitizer, get_series_key
from trackmetrics.sinks.rendering import convert_figures, render_png
from trackmetrics.sinks.tables import tabulate
from trackmetrics.sinks.wandb_files import Row
from trackmetrics.sinks.wandb_guard import LEDGER_PREFIX, MAX_ROW_CHARACTERS, RowGuard, install_guard

AXIS_PREFIX = "trackmetrics/step"
SEQUENCE_KEY = "trackmetrics/sequence"
FRAGMENT_KEY = "trackmetrics/fragment"
MAX_HISTOGRAM_BINS = 512
MAX_KEY_COUNT = 9_900  # W&B advises under 10,000, including those of the user.
API_TIMEOUT_SECONDS = 20

# W&B reads a star as a pattern and a dot in an axis as nesting, and reserves leading underscores.
sanitize_key = KeySanitizer(r"[*\\]", 250, ambiguous="^_").sanitize
_sanitize_axis = KeySanitizer(r"[*\\.]", 250).sanitize


class WandbSink(DrawingSink):
    """Logs to a W&B run.

    With ``own_rows=False``, values wait for your next ``run.log`` call and join its row. Each of your rows then carries
    our latest values, the sum of the terms since the previous row, and the ledger. The step counter advances only if
    the waiting ledger outgrows a row.
    """

    is_buffered = True

    def __init__(self, run: Any, *, own_rows: bool = True) -> None:
        self.owner = self.run = run
        self.own_rows, self.binding = own_rows, ("wandb", id(run))
        self._identity = get_identity(run.id, run.project)
        self.push_target = f"wandb:{self._identity[2]}/{run.id}"
        self.is_disabled: bool = run.disabled
        self.commits_in_background = not run.offline
        self._guard: RowGuard | None = None
        self._defined_keys: set[str] = set()
        self._withheld = _WithheldRow()
        self._has_server_history = run.resumed
        self._resumed_sequence = self._history_sequence = 0
        with suppress(Exception):  # A finished run has no service to ask, and accepts no rows anyway.
            self._resumed_sequence = run.summary.get(SEQUENCE_KEY, 0) if run.resumed else 0
        if not self.is_disabled:
            self._file = Path(run.settings.sync_file)
            if not isinstance(run._finish, partial):  # ``with run:`` bypasses the public `finish`.
                run._finish = partial(_finish_run, run, run._finish)
            with suppress(wandb.errors.UsageError):  # From now on, the user's rows record their ``step=``.
                install_guard(run)

    @property
    def identity(self) -> Hashable:
        return self._identity

    def __repr__(self) -> str:
        return f"the W&B run {self._identity[1]}"

    def copy_options(self, other: WandbSink) -> None:
        self.own_rows = other.own_rows

    def get_log_directory(self) -> Path:
        return derive_log_directory("wandb", self.identity)

    def requires_png(self, figure: Figure) -> bool:
        return isinstance(figure, Heatmap) or (isinstance(figure, Curves) and figure.kind == "scatter")

    def defers_figure(self, figure: Figure) -> bool:
        """A figure that has to join the user's row cannot wait, since that row would be closed by then."""
        return self.own_rows and self._guard is not None and self._guard.writes_own_rows

    def send(self, reports: Sequence[TimestampedReport]) -> None:
        (report,) = reports
        try:
            if not self.is_disabled:
                self._send_report(report)
        except wandb.errors.UsageError as error:
            raise SinkError(f"the run has finished or cannot be used ({error})") from None

    def _send_report(self, report: TimestampedReport) -> None:
        guard = self._guard or self._attach_guard()
        if report.sequence <= self._history_sequence:  # The server has the row, but its summary does not.
            self._update_summary(report.scalars | report.summary)
            return
        axis = get_axis(report.phase)
        visible: Row = {sanitize_key(key): value for key, value in report.scalars.items()}
        for media in convert_figures(self, report.figures, self._convert_figure) if report.figures else ():
            visible |= media
        terms = {sanitize_key(key): value for key, value in report.terms.items()}
        if not (self._defined_keys.issuperset(visible) and self._defined_keys.issuperset((axis, *terms))):
            if len(self._defined_keys.union(visible, terms)) > MAX_KEY_COUNT:
                visible, terms = self._omit_excess_keys(visible, terms)
            self._define_keys((axis, *terms), axis, hidden=True, summary="none")
            self._define_keys(visible, axis)
        if report.summary:
            self._update_summary(report.summary)
        visible[SEQUENCE_KEY] = report.sequence
        ledger_text = "\n".join(report.ledger)
        with guard.lock:
            if self.own_rows or self._withheld.character_count + len(ledger_text) > MAX_ROW_CHARACTERS:
                self._release_withheld()
            if self.own_rows or len(ledger_text) > MAX_ROW_CHARACTERS:
                self._write_row(guard, {axis: report.step}, visible, terms, ledger_text)
            else:
                self._withheld.add({axis: report.step}, visible, terms, ledger_text)

    def _update_summary(self, values: Mapping[str, Number]) -> None:
        """The summary would turn NaN and infinities into null, so they are the strings that `float` reads."""
        self.run.summary.update({sanitize_key(key): to_json_types(value) for key, value in values.items()})

    def _omit_excess_keys(self, visible: Row, terms: Row) -> tuple[Row, Row]:
        message = f"{self!r} is at W&B's limit of 10,000 keys, so new keys are omitted. The ledger has their values."
        warn_once(self, "key limit", message + " log_to(views=...) logs fewer keys.")
        new_keys = [key for key in (*visible, *terms) if key not in self._defined_keys]
        excess = set(new_keys[max(0, MAX_KEY_COUNT - len(self._defined_keys)) :])
        visible, terms = ({key: row[key] for key in row if key not in excess} for row in (visible, terms))
        return visible, terms

    def _attach_guard(self) -> RowGuard:
        self.run.define_metric(SEQUENCE_KEY, hidden=True)  # This raises if the run has finished.
        self.run.define_metric(FRAGMENT_KEY, hidden=True, summary="none")
        self._guard = install_guard(self.run)
        self._guard.set_user_row_callback(partial(self._release_withheld, only_if_fits=True))
        return self._guard

    def _define_keys(self, keys: Iterable[str], axis: str, **options: object) -> None:
        """Define each key by its exact name, since only that takes precedence over the patterns of trainers."""
        for key in keys:
            if key not in self._defined_keys:
                self.run.define_metric(key, step_metric=None if key == axis else axis, **options)
                self._defined_keys.add(key)

    def _write_row(self, guard: RowGuard, axes: Row, visible: Row, terms: Row, ledger_text: str) -> None:
        if len(ledger_text) > MAX_ROW_CHARACTERS:
            guard.commit_row()
            starts = range(0, len(ledger_text), MAX_ROW_CHARACTERS)
            for index, start in enumerate(starts):
                fragment = [str(index), str(len(starts)), ledger_text[start : start + MAX_ROW_CHARACTERS]]
                guard.write(axes, {FRAGMENT_KEY: ",".join(fragment)}, {}, "", keep_open=True)
                guard.commit_row()
            ledger_text = ""
        guard.write(axes, visible, terms, ledger_text, keep_open=not self.own_rows)

    def _release_withheld(self, only_if_fits: bool = False) -> None:
        row, guard = self._withheld, self._guard
        if guard and row.axes:
            with guard.lock:
                ledger_text = "\n".join(row.ledger)
                if not only_if_fits or guard.fits_open_row(row.axes, row.terms, ledger_text):
                    self._write_row(guard, row.axes, row.visible, row.terms, ledger_text)
                    self._withheld = _WithheldRow()

    def prepare_exit(self) -> None:
        try:
            self._release_withheld()
        except wandb.errors.UsageError as error:
            warn_of_error(self, error, "Reports")

    def has_finished(self) -> bool:
        return self.is_disabled or wandb_files.has_exit_record(self._file)

    def commit(self, reports: Iterable[TimestampedReport]) -> int:
        """A row is durable once it is in the run's file (offline) or on the server (online)."""
        if self.has_finished() and not self._withheld.axes:
            return ALL_DURABLE
        if self.run.offline:
            return wandb_files.read_last_value(self._file, SEQUENCE_KEY) or 0
        with suppress(Exception):  # W&B reports connection errors itself, and the rows stay in the log.
            sequence = int(self._fetch_api_run().summary_metrics[SEQUENCE_KEY])
            self._has_server_history = True
            return sequence
        return 0

    def _fetch_api_run(self) -> Any:
        settings = self.run.settings
        return wandb.Api({"base_url": settings.base_url}, API_TIMEOUT_SECONDS, settings.api_key).run(self.run.path)

    def load_stored_filter(self) -> Callable[[int, int], bool]:
        if self.run.offline:
            files = [file for file in wandb_files.find_run_files(self._file) if file != self._file]
            last_sequence = max((wandb_files.read_last_value(file, SEQUENCE_KEY) or 0 for file in files), default=0)
        else:
            last_sequence = self._resumed_sequence
            try:
                self._history_sequence = _read_last_sequence(self._fetch_api_run()) if self.run.resumed else 0
            except Exception as error:
                message = f"The history of {self!r} could not be read ({error}), so rows that its summary lacks repeat."
                warn_once(self, "history", message)
        return lambda sequence, time: sequence <= last_sequence

    def _read_rows(self, prefixes: tuple[str, ...], search: SearchFilter) -> Iterator[tuple[str, Row]]:
        if self.run.offline or (self.has_finished() and not self.run.resumed):
            return wandb_files.read_rows(wandb_files.find_run_files(self._file), prefixes, search)
        return scan_api_rows(self._fetch_api_run()) if self._has_server_history else iter(())

    def open_ledger(self) -> LedgerReader:
        return lambda search: extract_ledger(self._read_rows(_LEDGER_KEYS, _include_fragments(search)))

    def read_terms(self, phase: str | None, keys: Collection[str], pending: list[TimestampedReport]) -> Iterator[Term]:
        """Rows have no report time, so a pending report counts if its sequence number is past that of the last row."""
        axis, keys_by_name, last_sequence = get_axis(phase), {sanitize_key(key): key for key in keys}, 0
        for _, row in self._read_rows((axis, SEQUENCE_KEY, "terms/"), SearchFilter(((b"trackmetrics/",),))):
            sequence = row.get(SEQUENCE_KEY) or 0
            last_sequence = max(last_sequence, sequence)
            for name in row.keys() & keys_by_name.keys():
                if row[name] is not None:
                    yield Term(sequence, int(row[axis]), keys_by_name[name], decode_number(row[name]))
        unstored = (report for report in pending if report.sequence > last_sequence)
        yield from (term for term in get_terms(unstored) if term.key in keys)

    def _convert_figure(self, figure: Figure) -> Row:
        if isinstance(figure, Histogram):
            starts = np.arange(0, len(figure.edges) - 1, math.ceil((len(figure.edges) - 1) / MAX_HISTOGRAM_BINS))
            edges = figure.edges[[*starts, -1]].tolist()
            return {
                sanitize_key(get_series_key(figure.key, name)): wandb.Histogram(
                    np_histogram=(np.add.reduceat(counts, starts).tolist(), edges)
                )
                for name, counts in figure.series.items()
            }
        # The key becomes part of an artifact name of at most 128 characters, with the run id and a hash.
        key = _get_media_sanitizer(max(40, 84 - len(self._identity[1]))).sanitize(figure.key)
        if isinstance(figure, Image):
            return {key: _create_image(figure)}
        numbers = tabulate(figure)
        columns = ["series", "x", "y", *numbers.columns[3:]] if isinstance(figure, Curves) else list(numbers.columns)
        table = wandb.Table(columns=columns, data=numbers.rows, allow_mixed_types=True)
        if isinstance(figure, Table):
            return {key: table}
        if isinstance(figure, Heatmap) or self.requires_png(figure):
            return {key: _create_image(figure), f"{key}_table": table}
        fields = {"x": "x", "y": "y", "class": "series"}
        title = f"{figure.title} ({figure.caption})" if figure.caption else figure.title
        titles = {"title": title, "x-axis-title": figure.x_label, "y-axis-title": figure.y_label}
        return {key: wandb.plot_table("wandb/area-under-curve/v0", table, fields, titles)}


class _WithheldRow:
    """The merged reports that wait for the user's next row."""

    def __init__(self) -> None:
        self.axes: Row = {}
        self.visible: Row = {}
        self.terms: Row = {}
        self.ledger: list[str] = []
        self.character_count = 0

    def add(self, axes: Row, visible: Row, terms: Row, ledger_text: str) -> None:
        self.axes |= axes
        self.visible |= visible
        self.terms = add_terms(self.terms, terms)
        if ledger_text:
            self.ledger.append(ledger_text)
            self.character_count += len(ledger_text) + 1


def _finish_run(run: Any, finish: Callable[..., None], *arguments: object, **options: object) -> None:
    run_completion_hooks()
    flush_feeders()
    dispatchers = [
        dispatcher for sink, dispatcher in iterate_open_sinks() if isinstance(sink, WandbSink) and sink.run is run
    ]
    for dispatcher in dispatchers:
        dispatcher.flush(0)
        dispatcher.consumer.prepare_exit()
    finish(*arguments, **options)
    for dispatcher in dispatchers:
        dispatcher.commit_now()


def get_identity(run_id: str, project: str | None) -> tuple[str, str, str]:
    return "wandb", run_id, project or "uncategorized"


def get_axis(phase: str | None) -> str:
    return AXIS_PREFIX if phase is None else _sanitize_axis(f"{AXIS_PREFIX}/{phase}")


@lru_cache(maxsize=4)
def _get_media_sanitizer(max_length: int) -> KeySanitizer:
    return KeySanitizer(r"[^a-zA-Z0-9_-]", max_length, "^_")


def _create_image(figure: Heatmap | Curves | Image) -> Any:
    return wandb.Image(PIL.Image.open(io.BytesIO(render_png(figure))))


_LEDGER_KEYS = (LEDGER_PREFIX, FRAGMENT_KEY)


def _include_fragments(search: SearchFilter) -> SearchFilter:
    groups = (*search.escape().groups, (LEDGER_PREFIX.encode(),))
    return SearchFilter(tuple((*group, FRAGMENT_KEY.encode()) for group in groups))


def read_ledger(files: Iterable[Path], search: SearchFilter = MATCH_ALL) -> Iterator[LedgerLine]:
    return extract_ledger(wandb_files.read_rows(files, _LEDGER_KEYS, _include_fragments(search)))


def scan_api_rows(api_run: Any) -> Iterator[tuple[str, Row]]:
    return ((f"W&B run {api_run.id}, row {row.get('_step')}", row) for row in api_run.scan_history())


def _read_last_sequence(api_run: Any) -> int:
    """Return the highest sequence number in the history, or 0. It reads from the end."""
    end_step, window = api_run.lastHistoryStep + 1, 32
    while end_step > 0:
        rows = api_run.scan_history(min_step=max(0, end_step - window), max_step=end_step)
        if sequence := max((row.get(SEQUENCE_KEY) or 0 for row in rows), default=0):
            return int(sequence)
        end_step, window = end_step - window, 4 * window
    return 0


def extract_ledger(rows: Iterable[tuple[str, Row]]) -> Iterator[LedgerLine]:
    """Yield the entries in `rows`, joining the fragments ``INDEX,COUNT,TEXT`` of those that exceed one row."""
    fragments: list[str] = []
    for location, row in rows:
        texts = [value for key, value in row.items() if key.startswith(LEDGER_PREFIX) and isinstance(value, str)]
        if row.get(FRAGMENT_KEY):
            index, count, fragment = row[FRAGMENT_KEY].split(",", 2)
            fragments[int(index) :] = [fragment]
            if int(index) + 1 == len(fragments) == int(count):
                texts.append("".join(fragments))
        yield from (LedgerLine(entry, location) for text in texts for entry in text.split("\n"))
