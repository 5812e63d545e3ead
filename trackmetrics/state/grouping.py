"""Reduces batches by group and by sample, and buffers them apart from the statistics of the whole task."""

import itertools
import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from trackmetrics.backends import Array, count_bytes, get_backend, get_device, move_array
from trackmetrics.functional.aggregates import per_group, per_sample
from trackmetrics.functional.grouping import GroupView, is_segmentable, requires_group_scores
from trackmetrics.functional.plan import Plan
from trackmetrics.functional.view import StatisticView
from trackmetrics.inputs.batch import Batch, Chunk, join_planes, mark_ignored, split_into_blocks
from trackmetrics.inputs.groups import Runs, factorize_ids
from trackmetrics.inputs.segmented import SegmentedBatch
from trackmetrics.inputs.validation import ValidatedBatch
from trackmetrics.statistics.base import PROBABILITIES_SUFFIX, StatisticValues
from trackmetrics.statistics.deferred import DEFERRED_KEY, DeferredCall
from trackmetrics.statistics.groups import (
    GROUP_SCORES_KEY,
    GROUPS_KEY,
    GroupedChunk,
    GroupedChunks,
    GroupTable,
    GroupTables,
    SampleSums,
    join_tables,
    merge_rows,
)
from trackmetrics.statistics.losses import select_summary_fields
from trackmetrics.statistics.samples import SAMPLE_COUNT, SAMPLE_COUNTS_KEY, SampleCounts, WeightTotals
from trackmetrics.statistics.schema import Schema
from trackmetrics.statistics.segmented import reduce_segments


class GroupedBatch(NamedTuple):
    """A batch whose checks are finished, with its runs. They are its samples if the plan has a `per_sample`."""

    batch: ValidatedBatch
    runs: Runs

    @property
    def run_count(self) -> int:
        ids, lengths, _ = self.runs
        return len(next(array for array in (lengths, ids, self.batch.labels) if array is not None))


def defer_call(function: Any, *arguments: object) -> StatisticValues:
    return {DEFERRED_KEY: (DeferredCall(function, arguments, count_bytes(arguments)),)}


class GroupReducer:
    """The reductions of one plan. A segment is a sample if the plan has a `per_sample`, and otherwise a group."""

    def __init__(self, plan: Plan) -> None:
        self.plan, task, formulas = plan, plan.task, list(plan.formulas.values())
        self.sample_formulas = [formula for formula in formulas if isinstance(formula, per_sample)]
        self._group_mean_name = next((name for name, one in plan.formulas.items() if isinstance(one, per_group)), None)
        sample_metrics = [formula.metric for formula in self.sample_formulas]
        self._keeps_scores = any(requires_group_scores(formula.group_formula) for formula in formulas)
        self._ranks_samples = any(map(requires_group_scores, sample_metrics))
        kept = [SampleCounts(task), WeightTotals(task)]
        kept += [one for formula in formulas for one in formula.statistics if is_segmentable(one)]
        self._group_keys = frozenset(Schema(task, kept).collected_entries)
        reduced = [one for one in kept if not isinstance(one, SampleSums)]
        reduced += [one for metric in sample_metrics for one in metric.statistics if is_segmentable(one)]
        self._entries = Schema(task, reduced).collected_entries
        self._row_bytes = 8 * sum(math.prod(one.shape) for one, _ in self._entries.values() if is_segmentable(one))
        self._summary_fields = select_summary_fields(reduced)

    def check_runs(self, runs: Runs) -> None:
        """Raise `ValueError` unless the groups of an update are what `per_group` and `per_sample` need."""
        if runs.ids is None and self._group_mean_name is not None:
            raise ValueError(f"the metric {self._group_mean_name!r} is a mean over groups, so pass groups= to update")
        if self.sample_formulas and not runs.are_samples:
            raise ValueError(
                f"groups has an id for each position, but {self.sample_formulas[0]!r} needs one per sample"
            )

    def is_cheaper_in_place(self, item: GroupedBatch, has_dropped_scores: bool) -> bool:
        """Whether an accelerator should reduce `item`, since the result is smaller than its scores."""
        if self._ranks_samples or (self._keeps_scores and item.runs.ids is not None and not has_dropped_scores):
            return False
        return len(self._assign_segments(item)[1]) * self._row_bytes < item.batch.scores.nbytes

    def reduce_in_place(self, item: GroupedBatch, is_logits: bool) -> StatisticValues:
        """Reduce a batch on its accelerator, and defer the rest."""
        ids, _, segments = self._assign_segments(item)
        tables = self._reduce_blocks(item, segments, is_logits)
        return defer_call(self._finish, tables, None, ids, is_logits)

    def reduce_on_host(self, items: Sequence[GroupedBatch], is_logits: bool) -> StatisticValues:
        joined = (_join_items(list(similar)) for _, similar in itertools.groupby(items, _describe_layout))
        return reduce(self.plan.schema.merge, (self._reduce_item(item, is_logits) for item in joined), {})

    def _assign_segments(self, item: GroupedBatch) -> tuple[Array | None, np.ndarray, np.ndarray]:
        """Return the id of each segment, the segments' indices, and the segment of each run."""
        ids = item.runs.ids
        if ids is None or self.sample_formulas or get_device(ids):
            return ids, (segments := np.arange(item.run_count)), segments
        ids, segments = factorize_ids(ids)
        return ids, np.arange(len(ids)), segments

    def _reduce_item(self, item: GroupedBatch, is_logits: bool) -> StatisticValues:
        ids, _, segments = self._assign_segments(item)
        if ids is not None and not self.sample_formulas and len(ids) > self.plan.schema.max_group_count:
            return {GROUPS_KEY: GroupTables(())}
        scores = None
        if self._ranks_samples or (self._keeps_scores and ids is not None):
            scores = self._store_scores(item, segments)
        return self._finish(self._reduce_blocks(item, segments, is_logits), scores, ids, is_logits)

    @np.errstate(all="ignore")
    def _reduce_blocks(self, item: GroupedBatch, segments: np.ndarray, is_logits: bool) -> list[GroupTable]:
        """Return a table for each block, whose ids are the indices of its segments."""
        task, backend, lengths = self.plan.task, get_backend(item.batch.labels), item.runs.lengths
        ends, stop, tables = None if lengths is None else lengths.cumsum(), 0, []
        entries = {key: one for key, one in self._entries.items() if not (is_logits and PROBABILITIES_SUFFIX in key)}
        for block in [item.batch] if task.kind == "plain" else split_into_blocks(item.batch):
            start, stop = stop, stop + len(block.labels)
            runs = (
                slice(start, stop) if ends is None else slice(ends.searchsorted(start + 1), ends.searchsorted(stop) + 1)
            )
            present, index = factorize_ids(segments[runs])
            index = backend.from_host(index, block.labels)
            if ends is not None:
                block_ends: np.ndarray = np.minimum(ends[runs], stop)
                index = backend.repeat(index, np.diff(block_ends, prepend=start))
            batch = SegmentedBatch(task, block, index, len(present), self._summary_fields)
            values = {key: reduce_segments(one, batch, as_logits) for key, (one, as_logits) in entries.items()}
            tables.append(GroupTable(present, {key: value for key, value in values.items() if value is not None}))
        return tables

    def _store_scores(self, item: GroupedBatch, segments: np.ndarray) -> GroupedChunk:
        task, lengths = self.plan.task, item.runs.lengths
        segments = segments if lengths is None else segments.repeat(lengths)
        chunk = Batch(task, item.batch if task.kind == "plain" else join_planes(item.batch), False).chunk
        if task.kind != "plain" and (is_ignored := mark_ignored(chunk.labels).reshape(-1, len(segments)).all(0)).any():
            kept = (~is_ignored).nonzero()[0]
            chunk, segments = Chunk._make(None if x is None else x.take(kept, -1) for x in chunk), segments.take(kept)
        present, index = factorize_ids(segments)
        return GroupedChunk(present, index.astype(np.int32), chunk)

    def _finish(
        self, tables: Sequence[GroupTable], scores: GroupedChunk | None, ids: np.ndarray | None, is_logits: bool
    ) -> StatisticValues:
        """Evaluate the samples, and replace the indices of segments with their `ids`."""
        table = join_tables(tables)
        table = table.select(table.values[SAMPLE_COUNTS_KEY][:, SAMPLE_COUNT].nonzero()[0])
        if not len(table.ids):
            return {}
        sums = self._evaluate_samples(table, scores, is_logits)
        values: dict[str, Any] = {key: rows.sum(0) for key, rows in sums.items()}
        if ids is None:
            return values
        kept = {key: rows for key, rows in (table.values | sums).items() if key in self._group_keys}
        table = merge_rows(ids.take(table.ids), kept)
        values[GROUPS_KEY] = GroupTables((table,) if len(table.ids) <= self.plan.schema.max_group_count else ())
        if scores and self._keeps_scores:
            distinct, index = factorize_ids(ids.take(scores.ids))
            is_same = len(distinct) == len(index) and not self.sample_formulas
            scores = GroupedChunk(
                distinct, scores.id_indices if is_same else index.astype(np.int32)[scores.id_indices], scores.chunk
            )
            values[GROUP_SCORES_KEY] = GroupedChunks((scores,), scores.count_bytes())
        return values

    @np.errstate(all="ignore")
    def _evaluate_samples(self, table: GroupTable, scores: GroupedChunk | None, is_logits: bool) -> dict[str, Any]:
        task, sums = self.plan.task, dict[str, np.ndarray]()
        metrics = [formula.metric for formula in self.sample_formulas]
        declared = False if task.kind == "regression" else task.from_logits
        score_types = (declared,) if declared is not None else (True,) if is_logits else (True, False)
        for as_logits in score_types if metrics else ():
            parent = StatisticView(task, {}, as_logits, formulas=metrics)
            samples = GroupView(parent, table, scores and GroupedChunks((scores,), 0))
            sums |= {one.statistics[0].get_key(as_logits): one.compute_sums(samples) for one in self.sample_formulas}
        return sums


def copy_item(item: GroupedBatch) -> GroupedBatch:
    """Return `item` in memory of its own, and in types that NumPy has."""
    backend = get_backend(item.batch.labels)

    def copy(array: Array) -> Array:
        is_half = array.itemsize == 2 and backend.is_float(array)
        return backend.cast(array, backend.float32) if is_half else backend.copy(array)

    scores, labels, distribution = item.batch.scores, item.batch.labels, item.batch.distribution
    distribution = None if distribution is None else copy(distribution)
    return item._replace(batch=item.batch._replace(scores=copy(scores), labels=copy(labels), distribution=distribution))


def _describe_layout(item: GroupedBatch) -> list[object]:
    arrays = *item.batch[:3], item.batch.distribution
    layouts = [None if array is None else (array.dtype, array.shape[1:]) for array in arrays]
    return [*layouts, item.batch.half_dtype, item.runs.ids is None, item.runs.lengths is None]


def _join_items(items: Sequence[GroupedBatch]) -> GroupedBatch:
    if len(items) == 1:
        return items[0]
    fields = [(*batch[:3], batch.distribution, *runs[:2]) for batch, runs in items]
    scores, labels, weights, distribution, ids, lengths = (
        None if arrays[0] is None else np.concatenate([move_array(array, None) for array in arrays])
        for arrays in zip(*fields)
    )
    assert scores is not None and labels is not None
    batch = ValidatedBatch(scores, labels, weights, items[0].batch.half_dtype, distribution=distribution)
    return GroupedBatch(batch, Runs(ids, lengths))
