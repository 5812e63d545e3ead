"""The values of every epoch of a phase, and the best of them."""

import math
import warnings
from collections.abc import Sequence
from typing import Literal, NamedTuple

from trackmetrics.formats.ledger import Entry
from trackmetrics.formats.specification import find_formula_class
from trackmetrics.formats.values import decode_results
from trackmetrics.functional.results import AGGREGATE_KEY, Path, get_metric_path
from trackmetrics.history.evaluation import decode_at, decode_segments, evaluate_sources
from trackmetrics.history.index import Pass
from trackmetrics.history.selection import PartialEpochWarning, Selector
from trackmetrics.reporting.keys import flatten_value, join_key
from trackmetrics.statistics.groups import CLOSING_GROUPS_KEY

type Mode = Literal["min", "max"]


class EpochValues(NamedTuple):
    """One epoch of one phase.

    Attributes:
        last_entries: The last ledger entry of each task.
        values: By ``task/metric``, followed by the class index for a per-class result.
        is_partial: It has no closing entry, or lacks batches.
    """

    epoch: int
    last_entries: Sequence[Entry]
    values: dict[str, float]
    is_partial: bool

    @property
    def step(self) -> int:
        return max(entry.step for entry in self.last_entries)


class PhaseHistory:
    """The epochs of the attempt that `selector` selects, in increasing order.

    A closed epoch is read from its closing entries, so its cost does not depend on the number of steps. One that
    cannot be read is left out, with a warning.
    """

    def __init__(self, selector: Selector) -> None:
        self._selector, self._index, self.phase = selector, selector.index, selector.phase
        self._task_paths: set[Path] = {(AGGREGATE_KEY,)}
        self._formula_names: dict[str, str | None] = {}
        with warnings.catch_warnings(record=True, action="always") as caught:
            passes = {epoch: selector.find_passes(epoch) for epoch in sorted(selector.list_epochs())}
            self.epochs = self._read_epochs(passes)
        for warning in {str(warning.message): warning for warning in caught}.values():
            warnings.warn(warning.message, stacklevel=2)

    def _read_epochs(self, passes: dict[int, list[Pass]]) -> list[EpochValues]:
        last_entries = {
            epoch: [self._index.task_entries[found.span[:2]][found.last_id] for found in epoch_passes]
            for epoch, epoch_passes in passes.items()
        }
        unclosed = {epoch for epoch, entries in last_entries.items() if not all(map(self._has_all_values, entries))}
        spans = {found.span for epoch in unclosed for found in passes[epoch]}
        loaded = self._index.load_spans(spans) if spans else {}
        epochs = []
        for epoch, entries in last_entries.items():
            self._register_metrics(entries)
            try:
                with warnings.catch_warnings(record=True, action="always") as caught:
                    if epoch in unclosed:
                        segments = self._selector.select_epoch(passes[epoch], loaded)
                        entries = [segment.entries[-1] for segment in segments]
                        results = evaluate_sources([decode_segments(segments)])[0]
                    else:
                        results = {
                            get_metric_path(entry.path, name): value
                            for entry in entries
                            for name, value in decode_at(entry, decode_results, entry.closes).items()
                            if name != CLOSING_GROUPS_KEY
                        }
            except ValueError as error:
                warnings.warn(f"epoch {epoch} of phase {self.phase!r} is left out: {error}", RuntimeWarning, 2)
                continue
            for warning in caught:
                warnings.warn(warning.message, stacklevel=2)
            is_partial = any(warning.category is PartialEpochWarning for warning in caught)
            epochs.append(EpochValues(epoch, entries, flatten_by_key(results), is_partial))
        return epochs

    def _has_all_values(self, entry: Entry) -> bool:
        """An aggregate over tasks is not stored, and needs their statistics."""
        spec = self._index.specs.get((entry.writer, entry.path))
        return bool(entry.closes and spec and not spec["aggregate"])

    def _register_metrics(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            metrics = self._index.specs.get((entry.writer, entry.path), {}).get("metrics", {})
            # A meter's name is that of its metric, and not of a task.
            self._task_paths.add(entry.path[:-1] if "" in metrics else entry.path)
            for name, metric in metrics.items():
                path = get_metric_path(entry.path, name)
                formula_name = metric.get("formula") if isinstance(metric, dict) else None
                self._formula_names[join_key(*path) or "value"] = formula_name
                self._formula_names.setdefault(join_key(AGGREGATE_KEY, *path[1:]), formula_name)

    def list_metrics(self) -> list[str]:
        return list({key: None for epoch in self.epochs for key in epoch.values})

    def split_key(self, key: str) -> tuple[str, str]:
        """Return the task, which is empty for a container of one, and the rest of `key`."""
        parts = tuple(key.split("/"))
        tasks = (join_key(*parts[:length]) for length in range(len(parts) - 1, 0, -1))
        task = next((task for task in tasks if {(task,), tuple(task.split("/"))} & self._task_paths), "")
        return task, key.removeprefix(f"{task}/") if task else key

    def find_mode(self, key: str) -> Mode | None:
        """Return whether the metric is maximized or minimized, if the log or its formula tells."""
        if stored := self._selector.get_attempt().collect_best_values().get(join_key(self.phase, key)):
            values = [epoch.values.get(key, math.nan) for epoch in self.epochs if not epoch.is_partial]
            has_lower, has_higher = any(v < stored.value for v in values), any(v > stored.value for v in values)
            if has_lower != has_higher:
                return "max" if has_lower else "min"
        formula_name = self._formula_names.get(key) or self._formula_names.get(key.rpartition("/")[0])
        higher_is_better = getattr(find_formula_class(formula_name), "higher_is_better", None)
        if isinstance(higher_is_better, bool):
            return "max" if higher_is_better else "min"
        return "min" if "loss" in key.rpartition("/")[2].lower() else None

    def find_best_epoch(self, by: str | None, mode: Mode | None = None) -> EpochValues:
        """Return the first complete epoch with the best value of the metric `by`."""
        validate_mode(mode)
        metrics = self.list_metrics()
        by = metrics[0] if by is None and len(metrics) == 1 else by
        if by not in metrics:
            raise ValueError(
                f"epoch='best' needs by= to be a metric of phase {self.phase!r}, {metrics[:30]}; got {by!r}"
            )
        values = [(epoch.values.get(by, math.nan), epoch) for epoch in self.epochs if not epoch.is_partial]
        values = [(value, epoch) for value, epoch in values if not math.isnan(value)]
        if not values:
            raise ValueError(f"phase {self.phase!r} has no complete epoch in which {by!r} is defined")
        mode = mode or self.find_mode(by)
        if mode is None and len({value for value, _ in values}) > 1:
            raise ValueError(f"the log does not say whether a higher {by!r} is better; pass mode='max' or mode='min'")
        return (min if mode == "min" else max)(values, key=lambda item: item[0])[1]


def find_best_epoch(selector: Selector, by: str | None, mode: Mode | None) -> int:
    """Return the number of the best epoch. The partial epochs that it skips give no warning."""
    with warnings.catch_warnings(action="ignore", category=PartialEpochWarning):
        return PhaseHistory(selector).find_best_epoch(by, mode).epoch


def validate_mode(mode: object) -> None:
    if mode not in (None, "min", "max"):
        raise ValueError(f"mode must be 'min' or 'max', got {mode!r}")


def flatten_by_key(results: dict[Path, object]) -> dict[str, float]:
    values: dict[str, float] = {}
    for path, value in results.items():
        flatten_value(values, join_key(*path) or "value", "", value)
    return values
