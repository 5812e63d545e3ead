"""A ``torchmetrics.Metric`` inside a container."""

import copy
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from trackmetrics.backends import copy_to_host
from trackmetrics.functional.custom import ExternalFormula, propagate_nan
from trackmetrics.functional.state import MetricState, build_metric_state
from trackmetrics.functional.view import StatisticView
from trackmetrics.statistics.base import Statistic
from trackmetrics.statistics.means import convert_to_value
from trackmetrics.statistics.scores import StoredScores

_UPDATE_COUNT = "_update_count"  # Torchmetrics has no public way to set it.
_wrapped_metrics: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class WrappedMetric(ExternalFormula, stored_name="WrappedMetric"):
    """The wrapped `metric` keeps its own state and does its own sync."""

    requires_full_pass = requires_each_batch = True

    def __init__(self, metric: Any, name: str) -> None:
        self.empty_metric = copy.deepcopy(metric)
        self.empty_metric.reset()
        # A second container gets a metric of its own, or each would count the other's data.
        self.metric = copy.deepcopy(self.empty_metric) if id(metric) in _wrapped_metrics else metric
        _wrapped_metrics[id(self.metric)] = self.metric
        self.name, self.higher_is_better = name, metric.higher_is_better
        self.skips_ignored_cells = getattr(metric, "ignore_index", None) is not None

    def declare_statistics(self) -> Sequence[Statistic[Any]]:
        return ()

    def declare_batch_statistics(self) -> Sequence[Statistic[Any]]:
        return [StoredScores(self.binding.task)]

    def describe(self) -> dict[str, Any]:
        return {"formula": None}

    @contextmanager
    def update_transactionally(self, state: MetricState) -> Iterator[None]:
        """Update the metric, and undo that if this or the body of the ``with`` statement raises."""
        saved = [
            (part, name, value, len(value) if isinstance(value, list) else copy.deepcopy(value))
            for part in _list_parts(self.metric).values()
            for name, value in _get_state(part).items()
        ]
        try:
            self._update(self.metric, state)
            yield
        except BaseException:
            for part, name, value, previous in saved:
                setattr(part, name, value[:previous] if isinstance(value, list) else previous)
            self.metric.to(self.metric.device)
            raise

    def evaluate(self, view: StatisticView) -> Any:
        if not view.sample_count:
            return super().evaluate(view)
        metric = self.metric
        if view.scope == "batch":
            metric = copy.deepcopy(self.empty_metric)
            chunks = view[StoredScores(view.task)]
            self._update(metric, build_metric_state(view.task, chunks, view.is_logits, view.device))
        with _configure_compute(metric, syncs=view.scope == "job"):
            return propagate_nan(view, copy_to_host(convert_to_value(metric.compute(), f"the result of {self.name}")))

    def save_state(self) -> dict[str, dict[str, Any]]:
        return copy.deepcopy({name: _get_state(part) for name, part in _list_parts(self.metric).items()})

    def check_saved_state(self, state: Mapping[str, Mapping[str, Any]]) -> None:
        expected = {name: set(_get_state(part)) for name, part in _list_parts(self.metric).items()}
        if {name: set(values) for name, values in state.items()} != expected:
            raise ValueError(f"the state of the torchmetrics metric {self.name!r} does not have the fields {expected}")

    def load_state(self, state: Mapping[str, Mapping[str, Any]]) -> None:
        self.metric.reset()
        for name, part in _list_parts(self.metric).items():
            for attribute, value in state[name].items():
                setattr(part, attribute, copy.deepcopy(value))
        self.metric.to(self.metric.device)

    def _update(self, metric: Any, state: MetricState) -> None:
        if metric.device != state.preds.device:
            metric.to(state.preds.device)
        metric.update(state.preds, state.targets)


def _list_parts(metric: Any) -> dict[str, Any]:
    return {name: module for name, module in metric.named_modules() if hasattr(module, "metric_state")}


def _get_state(part: Any) -> dict[str, Any]:
    return part.metric_state | {_UPDATE_COUNT: part.update_count}


@contextmanager
def _configure_compute(metric: Any, syncs: bool) -> Iterator[None]:
    """Turn off the cache of results, which does not tell a local result from a synced one, and maybe the sync."""
    saved = [(part, part.compute_with_cache, part.distributed_available_fn) for part in _list_parts(metric).values()]
    for part, _, is_distributed in saved:
        part.compute_with_cache, part.distributed_available_fn = False, is_distributed if syncs else bool
    try:
        yield
    finally:
        for part, uses_cache, is_distributed in saved:
            part.compute_with_cache, part.distributed_available_fn = uses_cache, is_distributed
