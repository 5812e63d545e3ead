"""Runs the live formulas over the statistics in selected ledger entries."""

import json
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, reduce
from typing import Any, NamedTuple

from trackmetrics.formats.ledger import Entry
from trackmetrics.formats.specification import decode_plan, find_formula_class
from trackmetrics.formats.values import decode_results, decode_statistics
from trackmetrics.functional.group_results import GroupResults, TaskGroups
from trackmetrics.functional.grouping import get_group_view, has_too_many_groups
from trackmetrics.functional.plan import Plan
from trackmetrics.functional.results import Aggregation, Path, TaskResults, flatten_results, get_metric_path
from trackmetrics.functional.specification import describe_differences
from trackmetrics.history.selection import PartialEpochWarning, Segment
from trackmetrics.statistics.base import LOGITS_SUFFIX, PROBABILITIES_SUFFIX, StatisticValues
from trackmetrics.statistics.counts import BinnedCounts
from trackmetrics.statistics.groups import CLOSING_GROUPS_KEY, GROUPS_KEY, MAX_LEDGER_GROUPS, GroupTables
from trackmetrics.statistics.means import MetricValue
from trackmetrics.statistics.samples import INVALID_BATCH_COUNT, get_count, has_logit_evidence


class DecodedSegment(NamedTuple):
    """`closing_values` holds the values that `epoch_end` logged, if the segment is a whole epoch."""

    segment: Segment
    plan: Plan
    total: StatisticValues
    is_logits: bool
    closing_values: dict[str, MetricValue]


def decode_at[T](entry: Entry, decode: Callable[..., T], *arguments: object) -> T:
    try:
        return decode(*arguments)
    except ValueError as error:
        raise ValueError(f"{entry.location}: damaged ledger entry: {error}") from None


def _iterate_statistics(segment: Segment, plan: Plan) -> Iterator[StatisticValues]:
    for entry in segment.entries:
        if stored := entry.total if segment.is_whole and entry.total is not None else entry.data:
            yield decode_at(entry, decode_statistics, stored, plan.schema)


def decode_segments(segments: Sequence[Segment]) -> list[DecodedSegment]:
    """Raise `ValueError`, with the file and line, for statistics that no data could have produced."""
    load_plan = lru_cache(lambda text: decode_plan(json.loads(text)))
    decoded = []
    for segment in segments:
        plan = decode_at(segment.entries[0], load_plan, json.dumps(segment.spec))
        total: StatisticValues = reduce(plan.schema.merge, _iterate_statistics(segment, plan), {})
        is_logits = has_logit_evidence(total) or any(
            has_logit_evidence(decode_at(entry, decode_statistics, entry.total or entry.data, plan.schema))
            for entry in segment.context
        )
        last = segment.entries[-1]
        closing_values = decode_at(last, decode_results, last.closes or {}) if segment.is_whole else {}
        if invalid_count := get_count(total, INVALID_BATCH_COUNT):
            message = f"epoch {last.epoch} is partial: it lacks {invalid_count} batches that had invalid input"
            warnings.warn(message, PartialEpochWarning, stacklevel=3)
        decoded.append(DecodedSegment(segment, plan, total, is_logits, closing_values))
    return decoded


def _pool_segments(sources: Sequence[Sequence[DecodedSegment]]) -> list[list[DecodedSegment]]:
    """Return the segments of each task, from all sources."""
    groups: dict[tuple[Path, frozenset[str]], list[DecodedSegment]] = {}
    for source in sources:
        keys = [(item.segment.span.path, frozenset(item.segment.spec["metrics"])) for item in source]
        if groups and (unshared := groups.keys() ^ set(keys)):
            names = sorted({"/".join(get_metric_path(path, name)) for path, names in unshared for name in names})
            raise ValueError(f"the sources cannot be pooled, since they differ in their metrics among {names}")
        for key, item in zip(keys, source):
            groups.setdefault(key, []).append(item)
    return list(groups.values())


def evaluate_groups(sources: Sequence[Sequence[DecodedSegment]]) -> GroupResults:
    """Return the results of each group, from all sources' segments together."""
    tasks, pools = [], _pool_segments(sources)
    for pool in pools:
        (path, values, view), first = _evaluate_task(pool), pool[0]
        if has_too_many_groups(view.values):
            raise ValueError(
                f"the epoch had more than {MAX_LEDGER_GROUPS:,} groups, so the log has no statistics of them"
            )
        if groups := get_group_view(view):
            stored = first.closing_values.get(CLOSING_GROUPS_KEY) if len(pool) == 1 else None
            metrics: dict[str, Any] = {**stored} if isinstance(stored, dict) else {}
            metrics = {name: by_id for name, by_id in metrics.items() if isinstance(by_id, dict)}
            metrics |= {name: formula.group_formula for name, formula in first.plan.formulas.items() if name in values}
            names = (name for name in first.segment.spec["metrics"] if name in metrics)
            tasks.append(TaskGroups(path, groups, {name: metrics[name] for name in names}))
    if len({pool[-1].segment.span.writer for pool in pools}) != 1:
        return GroupResults(
            [task if task.path or "" not in task.metrics else task._replace(path=("value",)) for task in tasks],
            None,
            False,
        )
    spec = pools[0][-1].segment.spec
    return GroupResults(tasks, spec["aggregate"] and Aggregation(*spec["aggregate"]), spec["bare"])


def evaluate_sources(sources: Sequence[Sequence[DecodedSegment]]) -> tuple[dict[Path, Any], bool]:
    """Return the values of all sources' segments together, by path, and whether they are one bare value."""
    results_by_writer: dict[str, tuple[Segment, list[TaskResults]]] = {}
    for group in _pool_segments(sources):
        segment = group[-1].segment
        results_by_writer.setdefault(segment.span.writer, (segment, []))[1].append(_evaluate_task(group))
    values: dict[Path, Any] = {}
    for segment, results in results_by_writer.values():
        aggregate = segment.spec["aggregate"]
        values |= flatten_results(results, aggregate and Aggregation(*aggregate))
    if len(results_by_writer) > 1:
        return {path or ("value",): value for path, value in values.items()}, False
    return values, bool(values) and sources[0][0].segment.spec["bare"]


def _evaluate_task(group: Sequence[DecodedSegment]) -> TaskResults:
    first, plan = group[0], group[0].plan
    for item in group[1:]:
        if item.plan.spec != plan.spec:
            differences = describe_differences(plan.spec, item.plan.spec, "in one", "in another")
            raise ValueError(f"the logs cannot be joined, since their metrics differ: {differences}")
    views = [plan.create_view(item.total, item.is_logits) for item in group]
    is_mixed = len({view.is_logits for view in views if view.sample_count}) > 1
    totals = [_rekey_as_logits(view.values) if is_mixed and not view.is_logits else view.values for view in views]
    view = plan.create_view(reduce(plan.schema.merge, totals), any(view.is_logits for view in views))
    # A mean over groups is the only metric here that needs a full pass.
    values = plan.evaluate(view, includes_full_pass=not has_too_many_groups(view.values))
    if is_mixed and plan.task.kind != "multiclass":  # One histogram of thresholds cannot be read both ways at once.
        values = {
            name: values[name] for name in values if not isinstance(plan.formulas[name].statistics[0], BinnedCounts)
        }
    values = (first.closing_values if len(group) == 1 else {}) | values
    metrics = first.segment.spec["metrics"]
    absent = (metric["formula"] for name, metric in metrics.items() if name not in values)
    if undefined := [formula for formula in absent if formula and not find_formula_class(formula)]:
        warnings.warn(f"{undefined} cannot be replayed in a program that has not defined them", RuntimeWarning, 4)
    return TaskResults(first.segment.span.path, {name: values[name] for name in metrics if name in values}, view)


def _rekey_as_logits(values: StatisticValues) -> StatisticValues:
    """Move the statistics of probabilities to the keys that an epoch of logits uses, so that the two add up."""
    rekeyed = {
        key.replace(PROBABILITIES_SUFFIX, LOGITS_SUFFIX): value
        for key, value in values.items()
        if not key.endswith(LOGITS_SUFFIX)
    }
    if GROUPS_KEY in values:
        tables = (table._replace(values=_rekey_as_logits(table.values)) for table in values[GROUPS_KEY].tables)
        rekeyed[GROUPS_KEY] = GroupTables(tuple(tables))
    return rekeyed


def compute_batch_means(segments: Sequence[DecodedSegment]) -> dict[Path, Any]:
    """Return the plain mean of the logged steps' values, which is what averaging a chart gives."""
    values: dict[Path, list[Any]] = {}
    for segment, plan, _, is_logits, _ in segments:
        for statistics in _iterate_statistics(segment, plan):
            view = plan.create_view(statistics, is_logits)
            for path, value in flatten_results([TaskResults(segment.span.path, plan.evaluate(view), view)]).items():
                if not (isinstance(value, float) and math.isnan(value)):
                    values.setdefault(path, []).append(value)
    return {path: sum(items) / len(items) for path, items in values.items()}
