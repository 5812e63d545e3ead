"""A directory of JSON Lines and PNG files, which needs no tracker."""

import os
import time
import uuid
from collections.abc import Collection, Hashable, Iterator, Sequence
from functools import partial
from pathlib import Path

from trackmetrics.delivery.consumer import derive_log_directory
from trackmetrics.delivery.files import AppendFile
from trackmetrics.delivery.journal import Term
from trackmetrics.formats import directory as directory_format
from trackmetrics.formats.json_fields import JsonObject, decode_number, get_field
from trackmetrics.formats.ledger import DamagedLine, LedgerReader
from trackmetrics.formats.report import encode_figure
from trackmetrics.records import Figure, Table, TimestampedReport
from trackmetrics.sinks.figure_queue import DrawingSink, is_deferrable
from trackmetrics.sinks.names import get_figure_path
from trackmetrics.sinks.rendering import convert_figures, render_png

PARTIAL_SUFFIX = ".part"


class FolderSink(DrawingSink):
    """Writes into a new subdirectory of `path`, so that no earlier run is modified."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if is_url(path):
            raise TypeError(f"path must be a local directory, got the URL {os.fspath(path)!r}")
        self.path = Path(path).expanduser().resolve()
        self.binding = ("folder", str(self.path))
        self.push_target = f"directory:{self.path}"
        self._subdirectory = self.path / f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{uuid.uuid4().hex[:8]}"
        self._file = AppendFile(self._subdirectory / directory_format.RECORDS_FILE, directory_format.HEADER)

    @property
    def identity(self) -> Hashable:
        return self.binding

    def __repr__(self) -> str:
        return f"the directory {self.path}"

    def __reduce__(self) -> tuple[type[FolderSink], tuple[Path]]:
        return FolderSink, (self.path,)

    def get_log_directory(self) -> Path:
        return derive_log_directory("directory", self.binding)

    def send(self, reports: Sequence[TimestampedReport]) -> None:
        (report,) = reports
        figures = list(convert_figures(self, report.figures, partial(self._save, report))) if report.figures else []
        self._file.append(directory_format.encode_line(report, figures))
        self._file.close()  # Nothing tells a directory that its run has ended, so it holds no descriptor.

    def _save(self, report: TimestampedReport, figure: Figure) -> JsonObject:
        if isinstance(figure, Table):
            return encode_figure(figure, None)
        file = self._subdirectory / (name := f"{_get_file_stem(report, figure)}.png")
        file.parent.mkdir(parents=True, exist_ok=True)
        if is_deferrable(figure):  # Its data is stored now, and only its picture is deferred.
            file.with_suffix(PARTIAL_SUFFIX).touch()
            self.figure_queue.submit(TimestampedReport(report.time, report.step, None, None, figures=[figure]))
        else:
            file.write_bytes(render_png(figure))
        return encode_figure(figure, name)

    def send_deferred(self, report: TimestampedReport) -> None:
        """Fill the partial file, which may be an earlier process's. There is none if it is filled or deleted."""
        (figure,) = report.figures
        assert not isinstance(figure, Table)
        for file in list(self.path.glob(f"*/{_get_file_stem(report, figure)}{PARTIAL_SUFFIX}")):
            for png in convert_figures(self, [figure], render_png):
                file.write_bytes(png)
                file.replace(file.with_suffix(".png"))
            file.unlink(missing_ok=True)

    def read_deferred_times(self) -> Collection[int]:
        return ()

    def read_times(self) -> set[int]:
        files = directory_format.find_record_files(self.path)
        return {time for file in files for time in directory_format.read_times(file)}

    def open_ledger(self) -> LedgerReader:
        return partial(directory_format.read_ledger, directory_format.find_record_files(self.path))

    def read_stored_terms(self, keys: Collection[str]) -> Iterator[Term]:
        def decode_terms(fields: JsonObject) -> list[Term]:
            time, step = get_field(fields, "time", int), get_field(fields, "step", int)
            terms = get_field(fields, "terms", dict)
            return [Term(time, step, key, decode_number(terms[key])) for key in terms if key in keys]

        for file in directory_format.find_record_files(self.path):
            for _, terms in directory_format.read_lines(file, decode_terms):
                if not isinstance(terms, DamagedLine):
                    yield from terms


def _get_file_stem(report: TimestampedReport, figure: Figure) -> str:
    return f"figures/{get_figure_path(figure.key, report.step, report.time)}"


def is_url(path: str | os.PathLike[str]) -> bool:
    """`Path` collapses the ``//`` of a URL, so a scheme is also recognized before one slash. A drive letter is not."""
    scheme, separator, _ = os.fspath(path).partition(":/")
    return "://" in os.fspath(path) or (bool(separator) and len(scheme) > 1 and "/" not in scheme)
