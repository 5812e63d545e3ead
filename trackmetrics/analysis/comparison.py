"""A table of runs: one epoch of each, and the mean and standard deviation over folds."""

import math
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from trackmetrics.analysis.epochs import EpochValues, Mode, validate_mode
from trackmetrics.analysis.runs import Run, list_named_sources
from trackmetrics.sinks.sources import NoLogError, is_path_source

_PREFERRED_PHASES = ("val", "valid", "validation", "eval", "dev", "test")
_FOLD_NUMBER = re.compile(r"(?<![a-z])((?:fold|seed|split)[-_= ]?)\d+", re.IGNORECASE)


class Query(NamedTuple):
    """Which epoch of each run to compare.

    Attributes:
        epoch: A number, negative from the last; ``"best"``; or ``None`` for the last that is complete.
        by, mode: The metric that selects the best epoch and orders the runs, and its direction.
        are_folds: Whether all runs are folds of one experiment, whatever their names.
    """

    epoch: int | Literal["best"] | None = None
    by: str | None = None
    mode: Mode | None = None
    are_folds: bool = False


class RunRow(NamedTuple):
    run: Run
    selected: EpochValues

    @property
    def epoch_label(self) -> str:
        return f"{self.selected.epoch}{' (partial)' * self.selected.is_partial}"


class FoldRow(NamedTuple):
    """`deviation` is the sample standard deviation. A metric that one of the runs lacks is NaN."""

    name: str
    run_count: int
    mean: dict[str, float]
    deviation: dict[str, float]
    is_partial: bool

    @property
    def label(self) -> str:
        return f"{self.name}{' (partial)' * self.is_partial}"


class Comparison(NamedTuple):
    phase: str | None
    modes: dict[str, Mode | None]  # By metric, in the order of the columns.
    rows: list[RunRow]
    folds: list[FoldRow]


def open_runs(sources: Sequence[str]) -> list[Run]:
    """Open the runs, named without their common parent directory. One that logged nothing gives a warning."""
    named = list_named_sources(sources)
    paths = {name: Path(name).expanduser().absolute() for name, source in named if is_path_source(source)}
    paths = {name: Path(os.path.normpath(path)) for name, path in paths.items()}
    root = os.path.commonpath([path.parent for path in paths.values()]) if paths else ""
    runs = []
    for name, source in named:
        try:
            runs.append(Run(paths[name].relative_to(root).as_posix() if name in paths else name, source))
        except NoLogError:
            warnings.warn(f"{name} is left out, since it holds no log", RuntimeWarning, stacklevel=2)
    if not any(run.phases for run in runs):
        raise ValueError(f"no metrics were logged to {list(sources)}")
    return runs


def list_phases(runs: Sequence[Run], first: str | None = None) -> list[str | None]:
    """Return the phases, starting with `first`, or by default with validation."""
    phases = list({phase: None for run in runs for phase in run.phases})
    if first is not None and first not in phases:
        raise ValueError(f"no run has the phase {first!r}; the phases are {phases}")
    preferred = [phase for phase in (first, *_PREFERRED_PHASES) if phase is not None and phase in phases]
    return list(dict.fromkeys(preferred + sorted(phases, key=lambda phase: phase == "train")))


def compare_runs(runs: Sequence[Run], phase: str | None, query: Query) -> Comparison:
    """A run that lacks the phase or the epoch is left out with a warning, unless all do, which raises."""
    validate_mode(query.mode)
    rows, errors = [], []
    for run in runs:
        try:
            rows.append(RunRow(run, _select_epoch(run, phase, query)))
        except ValueError as error:
            errors.append((run.name, error))
    if not rows:
        raise ValueError(f"no run can be compared; for {errors[0][0]!r}, {errors[0][1]}")
    for name, reason in errors:
        warnings.warn(f"run {name!r} is left out: {reason}", RuntimeWarning, stacklevel=2)
    modes: dict[str, Mode | None] = {}
    for run, selected in rows:
        for key in selected.values:
            modes[key] = modes.get(key) or run.read_phase(phase).find_mode(key)
    folds = _summarize_folds(rows, list(modes), query.are_folds)
    if (by := query.by) is not None:
        if by not in modes:
            raise ValueError(f"by={by!r} is not among the metrics of phase {phase!r}, {list(modes)[:30]}")
        modes = {by: query.mode or modes[by]} | {key: mode for key, mode in modes.items() if key != by}
        rows.sort(key=lambda row: _get_sort_key(row.selected.values.get(by, math.nan), modes[by]))
        folds.sort(key=lambda fold: _get_sort_key(fold.mean[by], modes[by]))
    return Comparison(phase, modes, rows, folds)


def _get_sort_key(value: float, mode: Mode | None) -> float:
    return math.inf if math.isnan(value) else value if mode == "min" else -value


def _select_epoch(run: Run, phase: str | None, query: Query) -> EpochValues:
    if phase not in run.phases:
        raise ValueError(f"it has no phase {phase!r}")
    history = run.read_phase(phase)
    if query.epoch == "best":
        return history.find_best_epoch(query.by, query.mode)
    if query.epoch is None:
        candidates = [epoch for epoch in history.epochs if not epoch.is_partial] or history.epochs
    elif query.epoch < 0:
        candidates = history.epochs[: query.epoch + 1 or None]
    else:
        candidates = [epoch for epoch in history.epochs if epoch.epoch == query.epoch]
    if not candidates:
        raise ValueError(
            f"phase {phase!r} has no {'readable epoch' if query.epoch is None else f'epoch {query.epoch}'}"
        )
    return candidates[-1]


def _summarize_folds(rows: Sequence[RunRow], metrics: Sequence[str], are_folds: bool) -> list[FoldRow]:
    groups: dict[str, list[RunRow]] = {}
    for row in rows:
        groups.setdefault("*" if are_folds else _FOLD_NUMBER.sub(r"\1*", row.run.name), []).append(row)
    folds = []
    for name, group in groups.items():
        if len(group) > 1:
            values = np.array([[row.selected.values.get(key, math.nan) for key in metrics] for row in group])
            with np.errstate(all="ignore"):
                mean, deviation = (dict(zip(metrics, one.tolist())) for one in (values.mean(0), values.std(0, ddof=1)))
            folds.append(FoldRow(name, len(group), mean, deviation, any(row.selected.is_partial for row in group)))
    return folds
