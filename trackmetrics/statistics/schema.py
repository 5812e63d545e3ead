"""Operations on the values of all statistics of one task."""

from collections.abc import Iterable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from trackmetrics.backends import copy_to_host, get_device
from trackmetrics.inputs.task import Task
from trackmetrics.statistics.base import PROBABILITIES_SUFFIX, Statistic, StatisticValues
from trackmetrics.statistics.deferred import DEFERRED_KEY, DeferredCalls
from trackmetrics.statistics.groups import (
    DEFAULT_MAX_SCORE_BYTES,
    GROUPS_KEY,
    GroupScores,
    GroupStatistics,
    compute_max_group_count,
    limit_for_ledger,
)
from trackmetrics.statistics.samples import SAMPLE_COUNTS_KEY, has_logit_evidence
from trackmetrics.statistics.scores import SCORES_KEY, StoredScores, count_chunk_bytes
from trackmetrics.statistics.sketches import Sketch


class SchemaEntry(NamedTuple):
    statistic: Statistic[Any]
    is_logits: bool


class ScoreOverflow(NamedTuple):
    """Stored scores of more than `max_bytes` are replaced by `sketch`."""

    sketch: Sketch[Any]
    max_bytes: float


class Schema:
    """The statistics of one task, by the key of each value that `StatisticValues` may hold."""

    def __init__(
        self,
        task: Task,
        statistics: Iterable[Statistic[Any]],
        overflow: ScoreOverflow | None = None,
        max_group_score_bytes: float | None = None,
    ) -> None:
        self.task, self.overflow = task, overflow
        self.collected_entries = _build_entries(task, statistics)
        self.overflow_entries = _build_entries(task, [overflow.sketch] if overflow else [])
        self.max_group_count = compute_max_group_count(task, [one for one, _ in self.collected_entries.values()])
        group_scores = GroupScores(task, max_group_score_bytes or DEFAULT_MAX_SCORE_BYTES)
        group_statistics = GroupStatistics(task, self.max_group_count), group_scores, DeferredCalls(task)
        self.entries = self.collected_entries | self.overflow_entries | _build_entries(task, group_statistics)
        self.ledger_keys = frozenset(key for key, entry in self.entries.items() if entry.statistic.in_ledger)
        self.ordering_keys = tuple(
            key for key, entry in self.entries.items() if isinstance(entry.statistic, Sketch | StoredScores)
        )

    def merge(self, left: StatisticValues, right: StatisticValues) -> StatisticValues:
        """Return the values of both, without waiting for an accelerator."""
        if not left or not right:
            return left or right
        merged = {**left, **right}
        with np.errstate(all="ignore"):
            for key in left.keys() & right.keys():
                merged[key] = self.entries[key].statistic.merge(left[key], right[key])
        if not len(left) == len(right) == len(merged) and _is_known_logits(merged):
            return _drop_probability_values(merged)
        return merged

    def compact(self, values: StatisticValues, for_reading: bool = False) -> StatisticValues:
        """Bound the size of finalized `values`. It returns the same object if there is nothing to do."""
        if self.overflow and SCORES_KEY in values:
            chunks = values[SCORES_KEY]
            if self.has_overflowed(values) or count_chunk_bytes(chunks) > self.overflow.max_bytes:
                is_logits = has_logit_evidence(values)
                sketches = {
                    key: self.overflow.sketch.summarize(chunks, entry.is_logits)
                    for key, entry in self.overflow_entries.items()
                    if not (is_logits and key.endswith(PROBABILITIES_SUFFIX))
                }
                values = self.merge({key: value for key, value in values.items() if key != SCORES_KEY}, sketches)
        for key in self.ordering_keys:
            if key in values:
                compacted = self.entries[key].statistic.compact(values[key], for_reading)
                values = values if compacted is values[key] else {**values, key: compacted}
        return values

    def has_overflowed(self, values: StatisticValues) -> bool:
        """Whether a sketch has replaced the stored scores in `values`."""
        return any(key in values for key in self.overflow_entries)

    def select_transferred(self, values: StatisticValues) -> StatisticValues:
        """Return the values that formulas need on the host. Stored scores and sketches stay where they are."""
        return {key: value for key, value in values.items() if key not in self.ordering_keys}

    def finalize(self, values: StatisticValues, transferred: StatisticValues | None = None) -> StatisticValues:
        """Apply `Statistic.finalize` to each value. `transferred` is `select_transferred`, if already on the host."""
        values = {**values, **(copy_to_host(self.select_transferred(values)) if transferred is None else transferred)}
        calls = values.pop(DEFERRED_KEY, ())
        values = {key: self.entries[key].statistic.finalize(value) for key, value in values.items()}
        values = reduce(self.merge, (call.function(*call.arguments) for call in calls), values)
        return _drop_probability_values(values) if has_logit_evidence(values) else values

    def rebuild(self, values: StatisticValues) -> StatisticValues:
        """Apply `Statistic.rebuild` to each value."""
        return {key: self.entries[key].statistic.rebuild(value) for key, value in values.items()}

    def select_ledger(self, values: StatisticValues) -> StatisticValues:
        selected = {key: value for key, value in values.items() if key in self.ledger_keys}
        if GROUPS_KEY in selected:
            selected[GROUPS_KEY] = limit_for_ledger(selected[GROUPS_KEY])
        return selected


def _build_entries(task: Task, statistics: Iterable[Statistic[Any]]) -> dict[str, SchemaEntry]:
    score_types = (True, False) if task.from_logits is None else (task.from_logits,)
    return {
        statistic.get_key(is_logits): SchemaEntry(statistic, is_logits)
        for statistic in statistics
        for is_logits in (score_types if statistic.depends_on_score_type else (False,))
    }


def _is_known_logits(values: StatisticValues) -> bool:
    return SAMPLE_COUNTS_KEY in values and not get_device(values[SAMPLE_COUNTS_KEY]) and has_logit_evidence(values)


def _drop_probability_values(values: StatisticValues) -> dict[str, Any]:
    return {key: value for key, value in values.items() if not key.endswith(PROBABILITIES_SUFFIX)}
