"""Locates the ledger of whatever was logged to, including the entries that are still in a write-ahead log."""

import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeGuard

from trackmetrics.delivery.consumer import derive_log_directory
from trackmetrics.delivery.lifecycle import iterate_open_sinks, run_completion_hooks
from trackmetrics.delivery.wal import find_sessions, read_session
from trackmetrics.formats import directory as directory_format
from trackmetrics.formats import wal as wal_format
from trackmetrics.formats.ledger import MATCH_ALL, DamagedLine, LedgerLine, LedgerReader, SearchFilter
from trackmetrics.sinks import tensorboard, wandb, wandb_files
from trackmetrics.sinks.base import TrackerSink
from trackmetrics.sinks.directory import FolderSink
from trackmetrics.sinks.event_files import EVENT_FILE_PATTERN
from trackmetrics.sinks.loggers import LoggerSink
from trackmetrics.sinks.registry import MLFLOW_PREFIX, is_wandb_api_run, resolve

ACCEPTED_SOURCES = (
    "a directory that was logged to, a TensorBoard directory or writer, an MLflow run, MLflowSink or 'mlflow:RUN_ID', "
    "or a W&B run, its directory or a run from wandb.Api()"
)
MAX_DEPTH = 2
MAX_SWEEP_DEPTH = 4
_RESTART_PREFIXES = ("version_", "run-", "offline-run-")  # Lightning and W&B create one for each start of a run.


class NoLogError(ValueError):
    """A path exists, but holds no log."""


def is_path_source(source: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(source, os.PathLike) or (isinstance(source, str) and not source.startswith(MLFLOW_PREFIX))


def read_ledger(source: object) -> Iterator[str]:
    """Yield the text of every ledger entry in `source`, in no particular order and possibly with duplicates."""
    return (line.text for line in open_ledger(source)(MATCH_ALL) if isinstance(line, LedgerLine))


def open_ledger(source: object) -> LedgerReader:
    run_completion_hooks()
    if is_path_source(source):
        return _open_path(Path(source).expanduser())
    if is_wandb_api_run(type(source)):
        return lambda search: wandb.extract_ledger(wandb.scan_api_rows(source))
    sink = None
    with suppress(TypeError):
        sink = resolve(source)
    if isinstance(sink, LoggerSink):
        sink = sink.directory_sink
    if isinstance(sink, FolderSink):
        return _open_path(sink.path)
    if not isinstance(sink, TrackerSink):
        raise TypeError(f"Cannot read a ledger from a {type(source).__name__}. A source is {ACCEPTED_SOURCES}.")
    sink.flush()
    return open_sink_ledger(sink)


def open_sink_ledger(sink: TrackerSink) -> LedgerReader:
    # The pending lines are read first, so that none is missed while it moves to the destination.
    pending_lines = _read_pending_lines([sink.get_log_directory()])
    return partial(_append_pending, sink.open_ledger(), pending_lines)


def _read_pending_lines(log_directories: Iterable[Path]) -> list[bytes]:
    lines: dict[bytes, None] = {}
    for directory in log_directories:
        for session in find_sessions(directory):
            lines |= dict.fromkeys(read_session(session))
        for _, dispatcher in iterate_open_sinks():
            if dispatcher.log.directory == directory and dispatcher.log.disk_error:
                lines |= dict.fromkeys(dispatcher.get_pending_lines())
    return list(lines)


def _append_pending(read: LedgerReader, lines: list[bytes], search: SearchFilter) -> Iterator[LedgerLine | DamagedLine]:
    pending = {}
    for index, line in search.escape().select(enumerate(lines, 1)):
        with suppress(ValueError):  # The link from the next entry reveals the gap.
            for text in wal_format.decode_line(line).ledger:
                pending[text] = LedgerLine(text, f"the write-ahead log, pending report {index}")
    for stored in read(search):
        if pending:
            pending.pop(stored[0], None)
        yield stored
    yield from pending.values()


def _get_directory_log(file: Path) -> Path:
    return derive_log_directory("directory", ("folder", str(file.parents[1])))


def _get_tensorboard_log(file: Path) -> Path:
    return derive_log_directory("tensorboard", ("tensorboard", str(file.parent)))


def _get_wandb_log(file: Path) -> Path:
    run_id = file.stem.removeprefix("run-")
    return derive_log_directory("wandb", wandb.get_identity(run_id, wandb_files.read_project(file)))


type _FileReader = Callable[[list[Path], SearchFilter], Iterator[LedgerLine | DamagedLine]]

# The glob pattern of each kind of file, its reader, and the directory of the write-ahead log that belongs to it.
_FILE_KINDS: tuple[tuple[str, _FileReader, Callable[[Path], Path]], ...] = (
    (f"*/{directory_format.RECORDS_FILE}", directory_format.read_ledger, _get_directory_log),
    (directory_format.RECORDS_FILE, directory_format.read_ledger, _get_directory_log),
    (EVENT_FILE_PATTERN, tensorboard.read_ledger, _get_tensorboard_log),
    (wandb_files.RUN_FILE_PATTERN, wandb.read_ledger, _get_wandb_log),
)


def find_run_directories(path: Path) -> list[Path]:
    """Return the runs below `path` in natural order, or `path` alone unless it is a directory of runs."""

    def search(directory: Path, depth: int) -> list[Path]:
        patterns = [pattern for pattern, _, _ in _FILE_KINDS]
        patterns += [f"version_*/{pattern}" for pattern in patterns]
        if any(any(directory.expanduser().glob(pattern)) for pattern in patterns):
            return [directory]
        parent = directory.expanduser().resolve()
        # A link such as ``latest`` repeats a run that is found anyway.
        children = [child for child in parent.glob("*/") if depth and not _is_link_within(child, parent)]
        names = sorted((child.name for child in children), key=_get_natural_sort_key)
        return [run for name in names for run in search(directory / name, depth - 1)]

    return search(path, MAX_SWEEP_DEPTH) or [path]


def _is_link_within(path: Path, directory: Path) -> bool:
    return path.is_symlink() and path.resolve().is_relative_to(directory)


def _get_natural_sort_key(name: str) -> str:
    return re.sub(r"\d+", lambda match: match[0].zfill(20), name)


def _open_path(path: Path) -> LedgerReader:
    """Open the kind of log that is nearest to `path`, such as the event files in Lightning's ``version_*``."""
    for depth in range(MAX_DEPTH + 1):
        for pattern, read, get_log_directory in _FILE_KINDS:
            matches = path.glob("*/" * depth + pattern) if path.is_dir() else [path] * path.match(pattern)
            if files := sorted({file.resolve() for file in matches if file.is_file()}):
                runs = {file.parents[pattern.count("/")].name for file in files}
                if depth and len(runs) > 1 and not all(name.startswith(_RESTART_PREFIXES) for name in runs):
                    message = f"{path} holds the runs {sorted(runs)}, of which the newest is read; name one of them"
                    warnings.warn(message, RuntimeWarning, stacklevel=2)
                pending_lines = _read_pending_lines({get_log_directory(file) for file in files})
                return partial(_append_pending, partial(read, files), pending_lines)
    if pending_lines := _read_pending_lines([path.absolute(), FolderSink(path).get_log_directory()]):
        return partial(_append_pending, lambda search: iter(()), pending_lines)
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. A source is {ACCEPTED_SOURCES}.")
    raise NoLogError(f"{path} holds no log. A source is {ACCEPTED_SOURCES}.")
