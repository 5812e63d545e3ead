"""The ``trackmetrics`` command."""

import argparse
import csv
import json
import os
import pathlib
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

lazy import mlflow
lazy import wandb
lazy from torch.utils.tensorboard import SummaryWriter

from trackmetrics import sinks
from trackmetrics.analysis.comparison import Comparison, Query, compare_runs, list_phases, open_runs
from trackmetrics.analysis.epochs import find_best_epoch, flatten_by_key
from trackmetrics.formats.json_fields import to_json_types
from trackmetrics.history.evaluation import DecodedSegment, compute_batch_means, decode_segments, evaluate_sources
from trackmetrics.history.index import LedgerIndex
from trackmetrics.history.selection import NotLoggedError, PartialEpochWarning, Segment, Selector
from trackmetrics.html_report.page import render_report
from trackmetrics.sinks.names import escape_spreadsheet, escape_unprintable
from trackmetrics.sinks.sources import open_ledger
from trackmetrics.sinks.transfer import find_push_sources

Row = dict[str, Any]

_SOURCES = "a directory, a TensorBoard directory, an offline W&B directory or mlflow:RUN_ID"
_TARGETS = "mlflow:RUN_ID, tensorboard:PATH, directory:PATH or wandb:[ENTITY/]PROJECT/RUN_ID"


def main(arguments: Sequence[str] | None = None) -> int:
    options = _create_parser().parse_args(arguments)
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    try:
        _require_tracking_uri(options)
        if options.tracking_uri and "sources" in options:
            mlflow.set_tracking_uri(options.tracking_uri)
        return options.run(options)
    except Exception as error:  # Whatever a tracker's client raises is a message for the user here.
        _print_error(error)
        return 1


def _require_tracking_uri(options: argparse.Namespace) -> None:
    """Without one, MLflow would make an empty database here and find no run in it."""
    if any(address.startswith("mlflow:") for address in vars(options).get("sources") or [options.target]):
        is_set = options.tracking_uri or mlflow.is_tracking_uri_set()
        if not (is_set or os.path.exists("mlflow.db") or os.path.exists("mlruns")):
            raise ValueError("specify the MLflow server with --tracking-uri or MLFLOW_TRACKING_URI")


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="trackmetrics", description="Work with what log_to wrote.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    replay = commands.add_parser("replay", help="recompute the exact values of each phase and epoch from a log")
    replay.set_defaults(run=_run_replay)
    replay.add_argument(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help=f"{_SOURCES}; several are pooled into one result, so use compare for different models",
    )
    replay.add_argument("--phase", help="only this phase")
    replay.add_argument("--epoch", type=_parse_epoch, help="only this epoch; -1 is the newest, and best needs --by")
    replay.add_argument("--attempt", type=int, help="which of several runs in one log; by default the newest")
    replay.add_argument("--steps", type=int, nargs=2, metavar=("FIRST", "LAST"), help="a window of steps")
    replay.add_argument(
        "--batch-mean", action="store_true", help="also show the plain mean of the logged steps' values"
    )

    compare = commands.add_parser("compare", help="print a table of runs, with mean and deviation for folds")
    compare.set_defaults(run=_run_compare)
    report = commands.add_parser("report", help="write one self-contained HTML page about runs")
    report.set_defaults(run=_run_report)
    report.add_argument("-o", "--output", default="report.html", metavar="FILE", help="by default report.html")
    report.add_argument("--title", default="Training report", help="the heading of the page")
    for command in (compare, report):
        command.add_argument("sources", nargs="+", metavar="RUN", help=f"{_SOURCES}; or a directory of runs")
        command.add_argument("--phase", help="the phase to compare; by default validation")
        command.add_argument("--epoch", type=_parse_epoch, help="a number, or best; by default the last complete one")
        command.add_argument("--folds", action="store_true", help="average over all runs, whatever their names")
    for command in (replay, compare, report):
        command.add_argument("--by", metavar="METRIC", help="the metric that selects the best epoch and orders runs")
        command.add_argument("--mode", choices=("min", "max"), help="the direction of --by; by default its own")
    for command in (replay, compare):
        output_format = command.add_mutually_exclusive_group()
        output_format.add_argument("--json", action="store_true", help="print a list of rows")
        output_format.add_argument("--csv", action="store_true", help="print comma-separated values")

    push = commands.add_parser(
        "push", help="deliver the reports of a directory or write-ahead log to a tracker, each once"
    )
    push.set_defaults(run=_run_push)
    push.add_argument("directory", metavar="DIRECTORY")
    push.add_argument("target", metavar="TARGET", help=f"{_TARGETS}; the MLflow run must exist")

    for command in (replay, compare, report, push):
        command.add_argument("--tracking-uri", metavar="URI", help="of MLflow; by default MLFLOW_TRACKING_URI")
    return parser


def _parse_epoch(text: str) -> int | str:
    try:
        return text if text == "best" else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected an integer or best, got {text!r}") from None


def _run_replay(options: argparse.Namespace) -> int:
    if options.epoch != "best" and (options.by or options.mode):
        raise ValueError("--by and --mode apply only to --epoch best")
    indexes = [LedgerIndex(open_ledger(source)) for source in options.sources]
    rows: list[Row] = []
    has_failed = False
    for phase in [options.phase] if options.phase else list(indexes[0].attempts) or [None]:
        for epoch, select in _list_queries([Selector(index, phase, options.attempt) for index in indexes], options):
            try:
                with warnings.catch_warnings(record=True, action="always") as caught:
                    sources = [decode_segments(segments) for segments in select()]
            except ValueError as error:
                # A window or an epoch need not exist in every phase.
                has_failed = has_failed or bool(options.phase) or not isinstance(error, NotLoggedError)
                _print_error(error)
                continue
            for warning in caught:
                _print_error(warning.message)
            is_partial = any(warning.category is PartialEpochWarning for warning in caught)
            rows += _create_rows({"phase": phase, "epoch": epoch}, sources, options.batch_mean, is_partial)
    _print_rows(rows, options, lambda: _format_tables(rows))
    return int(has_failed or not rows)


def _print_rows(rows: Sequence[Row], options: argparse.Namespace, format_text: Callable[[], str]) -> None:
    if options.json:
        print(json.dumps(to_json_types(rows), indent=1))
    elif options.csv and rows:
        cells = [[escape_spreadsheet(cell) if isinstance(cell, str) else cell for cell in row.values()] for row in rows]
        csv.writer(sys.stdout, lineterminator="\n").writerows([list(rows[0]), *cells])
    elif rows:
        print(format_text())


def _list_queries(
    selectors: Sequence[Selector], options: argparse.Namespace
) -> Iterator[tuple[int | None, Callable[[], list[list[Segment]]]]]:
    """Yield the epoch number of each line of output, and a function that selects its segments in every source."""
    first, epochs = selectors[0], selectors[0].list_epochs()
    if options.epoch == "best":
        numbers = [find_best_epoch(selector, options.by, options.mode) for selector in selectors]
        number = numbers[0] if len(set(numbers)) == 1 else None
        yield number, lambda: [selector.select(best, options.steps) for selector, best in zip(selectors, numbers)]
        return
    if options.epoch is None and not options.steps and len(selectors) == 1 and epochs:
        with warnings.catch_warnings(record=True, action="always") as caught:
            passes = {epoch: first.find_passes(epoch) for epoch in sorted(epochs)}
        for warning in caught[:1]:
            _print_error(warning.message)
        loaded = first.index.load_spans({results.span for epoch_passes in passes.values() for results in epoch_passes})
        for epoch in passes:
            yield epoch, lambda epoch=epoch: [first.select_epoch(passes[epoch], loaded)]  # type: ignore[misc]
        return
    epoch = -1 if options.epoch is None else options.epoch
    is_one_epoch = len(selectors) == 1 and not (options.steps and epoch == -1) and -len(epochs) <= epoch
    number = epoch if epoch >= 0 else epochs[epoch] if is_one_epoch else None
    yield number, lambda: [selector.select(epoch, options.steps) for selector in selectors]


def _print_error(error: object) -> None:
    print(f"trackmetrics: {escape_unprintable(str(error) or repr(error))}", file=sys.stderr)


def _create_rows(
    labels: Row, sources: Sequence[Sequence[DecodedSegment]], with_means: bool, is_partial: bool
) -> Iterator[Row]:
    means = flatten_by_key(compute_batch_means([item for source in sources for item in source])) if with_means else {}
    for key, value in flatten_by_key(evaluate_sources(sources)[0]).items():
        mean = {"batch_mean": means.get(key)} if with_means else {}
        yield labels | {"metric": key, "value": value} | mean | {"partial": is_partial}


def _format_tables(rows: Sequence[Row]) -> str:
    """A table for each phase, with a line for each epoch."""
    phases: dict[str | None, dict[str, dict[str, str]]] = {}
    for row in rows:
        epoch = ("all" if row["epoch"] is None else str(row["epoch"])) + (" (partial)" if row["partial"] else "")
        mean = "" if row.get("batch_mean") is None else f" ({row['batch_mean']:.6g})"
        line = phases.setdefault(row["phase"], {}).setdefault(epoch, {"epoch": epoch})
        line[escape_unprintable(row["metric"]) + " "] = f"{row['value']:.6g}{mean}"
    tables = []
    for phase, lines in phases.items():
        names = list({name: None for line in lines.values() for name in line})
        cells = [names, *([line.get(name, "") for name in names] for line in lines.values())]
        tables.append(_format_table(phase, cells))
    return "\n\n".join(
        tables + (["In brackets: the plain mean of the logged steps."] if "batch_mean" in rows[0] else [])
    )


def _format_table(phase: str | None, cells: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*cells)]
    body = ["  ".join(map(str.ljust, line, widths, strict=False)).rstrip() for line in cells]
    return "\n".join([f"phase {escape_unprintable(phase)}", *body] if phase else body)


@contextmanager
def _print_warnings() -> Iterator[None]:
    with warnings.catch_warnings(record=True, action="always", category=RuntimeWarning) as caught:
        try:
            yield
        finally:
            for message in dict.fromkeys(str(warning.message) for warning in caught):
                _print_error(message)


def _create_query(options: argparse.Namespace) -> Query:
    return Query(options.epoch, options.by, options.mode, options.folds)


def _run_compare(options: argparse.Namespace) -> int:
    with _print_warnings():
        runs = open_runs(options.sources)
        comparison = compare_runs(runs, list_phases(runs, options.phase)[0], _create_query(options))
    rows = [
        (run.name, selected.epoch, key, value, None, selected.is_partial)
        for run, selected in comparison.rows
        for key, value in selected.values.items()
    ] + [
        (fold.name, None, key, mean, fold.deviation[key], fold.is_partial)
        for fold in comparison.folds
        for key, mean in fold.mean.items()
    ]
    columns = ("run", "epoch", "metric", "value", "std", "partial")
    labeled_rows = [{"phase": comparison.phase, **dict(zip(columns, row))} for row in rows]
    _print_rows(labeled_rows, options, lambda: _format_comparison(comparison))
    return 0


def _format_comparison(comparison: Comparison) -> str:
    def format_line(name: str, label: str, values: Mapping[str, float]) -> list[str]:
        numbers = (f"{values[key]:.6g}" if key in values else "" for key in comparison.modes)
        return [escape_unprintable(name), label, *numbers]

    cells = [["run", "epoch", *map(escape_unprintable, comparison.modes)]]
    cells += [format_line(row.run.name, row.epoch_label, row.selected.values) for row in comparison.rows]
    for fold in comparison.folds:
        cells += [format_line("", "", {}), format_line(fold.label, f"mean of {fold.run_count}", fold.mean)]
        cells.append(format_line("", "std", fold.deviation))
    return _format_table(comparison.phase, cells)


def _run_report(options: argparse.Namespace) -> int:
    with _print_warnings():
        page = render_report(open_runs(options.sources), options.phase, _create_query(options), options.title)
    output_path = pathlib.Path(options.output).expanduser()
    output_path.parent.mkdir(parents=True, exist_ok=True)
    output_path.write_text(page, encoding="utf-8")
    print(f"Wrote the report {escape_unprintable(options.output)}")
    return 0


def _run_push(options: argparse.Namespace) -> int:
    def show_progress(done: int, total: int) -> None:
        filled = 30 * done // total if total else 30
        if done in (0, total) or done % max(1, total // 100) == 0:
            print(f"\r[{'#' * filled:<30}] {done}/{total}", end="", file=sys.stderr, flush=True)

    find_push_sources(pathlib.Path(options.directory).expanduser())  # Raises before a run is opened.
    with _open_target(options) as target:
        try:
            count = sinks.push(options.directory, target, show_progress)
        finally:
            print(file=sys.stderr)
    print(f"Delivered {count} reports." if count else "Nothing new to deliver.")
    return 0


@contextmanager
def _open_target(options: argparse.Namespace) -> Iterator[Any]:
    kind, _, location = options.target.partition(":")
    if kind == "mlflow" and location:
        client = mlflow.MlflowClient(options.tracking_uri)
        client.get_run(location)
        yield sinks.MLflowSink(client, location)
    elif kind == "directory" and location:
        yield sinks.FolderSink(location)
    elif kind == "tensorboard" and location:
        with SummaryWriter(location) as writer:
            yield writer
    elif kind == "wandb" and location.count("/") in (1, 2):
        address = dict(zip(("id", "project", "entity"), reversed(location.split("/"))))
        with wandb.init(resume="allow", **address) as run:
            yield run
    else:
        raise ValueError(f"the target must be {_TARGETS}, got {options.target!r}")
