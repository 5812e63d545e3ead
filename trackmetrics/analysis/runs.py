"""`read_history`: the epochs of several runs, side by side."""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

lazy import pandas as pd

from trackmetrics.analysis.epochs import PhaseHistory
from trackmetrics.history.index import LedgerIndex
from trackmetrics.history.selection import Selector
from trackmetrics.sinks.sources import find_run_directories, is_path_source, open_ledger

HISTORY_DTYPES = frozendict(
    run="str", phase="str", task="str", metric="str", epoch="int64", step="int64", value="float64"
)


class Run:
    """The log of one run. Each phase is read on demand, from its newest attempt."""

    def __init__(self, name: str, source: object) -> None:
        self.name, self.source = name, source
        self._index = LedgerIndex(open_ledger(source))
        self._histories: dict[str | None, PhaseHistory] = {}
        self.phases = [phase for phase, attempts in self._index.attempts.items() if any(a.epochs for a in attempts)]
        if damage := self._index.describe_damage():
            warnings.warn(f"run {name!r}:{damage}", RuntimeWarning, stacklevel=2)

    def read_phase(self, phase: str | None) -> PhaseHistory:
        if phase not in self._histories:
            with _name_run_in_warnings(self.name):
                self._histories[phase] = PhaseHistory(Selector(self._index, phase))
        return self._histories[phase]


@contextmanager
def _name_run_in_warnings(name: str) -> Iterator[None]:
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    for warning in caught:
        warnings.warn(f"run {name!r}: {warning.message}", warning.category, stacklevel=5)


def list_named_sources(sources: object) -> list[tuple[str, object]]:
    """Return the name and the source of each run. A directory of runs is replaced by them."""
    if isinstance(sources, Mapping):
        return [(str(name), source) for name, source in sources.items()]
    named: list[tuple[str, object]] = []
    for source in sources if isinstance(sources, list | tuple | set | Iterator) else [sources]:
        if is_path_source(source):
            named += [(os.fspath(directory), directory) for directory in find_run_directories(Path(source))]
        else:
            named.append((_describe_source(source), source))
    if len(dict(named)) < len(named):
        raise ValueError(f"each run needs a name of its own, got {[name for name, _ in named]}; pass a dict by name")
    return named


def _describe_source(source: Any) -> str:
    """Return the address of an MLflow run, the id of a W&B run or the directory of a writer, logger or sink."""
    holder = getattr(source, "info", source)
    if run_id := getattr(holder, "run_id", None):
        return f"mlflow:{run_id}"
    names = (getattr(source, attribute, None) for attribute in ("id", "log_dir", "logdir", "path"))
    return str(next(filter(None, names), source))


def read_history(sources: Any, *, phase: str | None = None) -> pd.DataFrame:
    """Return the value of every metric in every epoch, from logs alone. Unlike `replay`, it never pools runs.

    The columns are ``run``, ``phase``, ``task``, ``metric``, ``epoch``, ``step`` and ``value``. An absent phase or task
    is the empty string, and ``step`` is the last of its epoch. An epoch that was never closed gives a warning.

    Args:
        sources: Whatever `replay` reads, a directory of such runs, a list of these, or a dict of runs by name.
        phase: The only phase to read. By default all are read.

    >>> metrics = binary_metrics()
    >>> metrics.update([0.9, 0.2], [1, 0])
    >>> metrics.log_to("runs/baseline", phase="val", epoch_end=True)
    >>> read_history("runs/baseline").query("metric == 'acc'").values.tolist()
    [['runs/baseline', 'val', '', 'acc', 0, 1, 1.0]]
    """
    rows: list[tuple[object, ...]] = []
    known_phases: dict[str | None, None] = {}
    for name, source in list_named_sources(sources):
        run = Run(name, source)
        known_phases |= dict.fromkeys(run.phases)
        for history in (run.read_phase(one) for one in run.phases if phase in (None, one)):
            labels = {key: (name, history.phase or "", *history.split_key(key)) for key in history.list_metrics()}
            for epoch in history.epochs:
                position = epoch.epoch, epoch.step
                rows += [(*labels[key], *position, value) for key, value in epoch.values.items()]
    if phase is not None and phase not in known_phases:
        raise ValueError(f"no run has phase={phase!r}; the phases are {list(known_phases)}")
    return pd.DataFrame(rows, columns=list(HISTORY_DTYPES)).astype(dict(HISTORY_DTYPES))
