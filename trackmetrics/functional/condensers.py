"""Condenses a batch in one pass, so that the many small operations after it run once for many batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from trackmetrics.backends import Array, fused, get_backend
from trackmetrics.functional.plan import Plan
from trackmetrics.inputs.batch import Batch
from trackmetrics.inputs.summary import ClassSummary, summarize_classes
from trackmetrics.inputs.validation import IGNORED_LABEL, ValidatedBatch, void_invalid_batches
from trackmetrics.statistics.base import StatisticValues
from trackmetrics.statistics.counts import ClassCounts, Confusion, ConfusionCounts, count_matrix_classes
from trackmetrics.statistics.moments import Moments, pool_moments
from trackmetrics.statistics.samples import SAMPLE_COUNTS_KEY, stack_sample_counts

_MIN_PAIR_SAMPLES = 1 << 16
_MIN_HOST_CLASSES, _MAX_HOST_SAMPLES = 48, 2048


class CondensedBatch(NamedTuple):
    """The `records` that `condenser` made of a batch. They are independent of the caller's memory."""

    records: Array
    condenser: Condenser
    half_dtype: torch.dtype | None


@dataclass(frozen=True, eq=False)
class Condenser:
    """A way to condense the batches of `plan`."""

    plan: Plan

    def condense(self, batch: ValidatedBatch) -> Array | None:
        """Return the records of an unweighted batch, or ``None`` if this way does not apply to it."""
        raise NotImplementedError

    def reduce(self, batches: Sequence[CondensedBatch], is_logits: bool) -> StatisticValues:
        raise NotImplementedError


class _ClassSummaries(Condenser):
    """A `ClassSummary` and a label for each sample."""

    def condense(self, batch: ValidatedBatch) -> Array | None:
        scores, labels, fields = batch.scores, batch.labels, self.plan.summary_fields
        if batch.has_raw_labels and fused.takes_scores(scores) and fused.takes_labels(labels):
            ignore_index = self.plan.task.ignore_index
            return fused.summarize_classes(scores, labels, ignore_index, fields.max_k > 1, fields.has_softmax)
        backend = get_backend(scores)
        has_long_rows = backend.is_host and scores.ndim == 2 and scores.shape[1] >= _MIN_HOST_CLASSES
        # The softmax needs more fields until the scores are known to be logits, which only reducing them shows.
        if not has_long_rows or fields.has_softmax or len(scores) > _MAX_HOST_SAMPLES:
            return None
        summary = summarize_classes(scores.T, backend.clip(labels, 0, scores.shape[1] - 1), fields)
        columns = labels, summary.top_classes, summary.top_scores, summary.true_ranks
        return backend.stack(columns if fields.max_k > 1 else columns[:-1]).T

    def reduce(self, batches: Sequence[CondensedBatch], is_logits: bool) -> StatisticValues:
        records = _concatenate(batches)
        backend = get_backend(records)
        codes, row_counts = backend.cast(records[:, 0], backend.int32), [len(batch.records) for batch in batches]
        labels, invalid_count = void_invalid_batches(codes, codes < IGNORED_LABEL, row_counts)
        data = ValidatedBatch(records, labels, None, batches[0].half_dtype, invalid_count)
        batch = Batch(self.plan.task, data, False, summary=ClassSummary.from_records(records))
        return self.plan.reduce_block(batch, is_logits)


class _ClassPairs(Condenser):
    """The number of samples with each pair of a label and a top class."""

    def condense(self, batch: ValidatedBatch) -> Array | None:
        scores, labels = batch.scores, batch.labels
        is_large = batch.has_raw_labels and labels.nbytes >= _MIN_PAIR_SAMPLES * labels.itemsize
        if not (is_large and fused.takes_scores(scores) and fused.takes_labels(labels)):
            return None
        return fused.count_class_pairs(scores, labels, self.plan.task.ignore_index)

    def reduce(self, batches: Sequence[CondensedBatch], is_logits: bool) -> StatisticValues:
        task, size = self.plan.task, self.plan.task.column_count
        counts = _concatenate(batches)[:, : (size + 2) * (size + 1)].reshape(-1, size + 2, size + 1)
        backend, is_invalid = get_backend(counts), counts[:, 0].any(1)
        counts = (counts[:, 2:] * ~is_invalid[:, None, None]).sum(0)
        matrix, nan_counts = backend.contiguous(counts[:, :size]), counts[:, size]
        matrix[:, 0] += nan_counts  # They predict no class, and make all results NaN.
        return {
            SAMPLE_COUNTS_KEY: stack_sample_counts(counts.sum(), nan_counts.sum(), is_invalid.sum(), is_logits),
            ClassCounts(task, 1).key: count_matrix_classes(matrix),
            Confusion.key: ConfusionCounts(matrix, backend.arange(0, matrix)),
        }


class _MomentBlocks(Condenser):
    """The moments of each block of one output's values."""

    def condense(self, batch: ValidatedBatch) -> Array | None:
        if batch.invalid_count is None and fused.takes_scores(batch.scores) and fused.takes_scores(batch.labels):
            return fused.sum_moments(batch.scores, batch.labels)
        return None

    def reduce(self, batches: Sequence[CondensedBatch], is_logits: bool) -> StatisticValues:
        columns = _concatenate(batches).T
        backend = get_backend(columns)
        sample_count, nan_count = backend.cast(columns[:2].sum(1), backend.int64)
        return {
            SAMPLE_COUNTS_KEY: stack_sample_counts(sample_count, nan_count, 0 * nan_count, False),
            Moments.key: pool_moments(columns[0], columns[2:4], columns[4:]),
        }


def list_condensers(plan: Plan) -> list[Condenser]:
    """Return the condensers that give all statistics of `plan`, the preferred one first."""
    task, condensers = plan.task, list[Condenser]()
    if plan.requires_each_batch:
        return condensers
    if set(plan.statistics) == {Moments(task)} and task.column_count == 1:
        condensers.append(_MomentBlocks(plan))
    if set(plan.statistics) == {ClassCounts(task, 1), Confusion(task)} and task.column_count <= fused.MAX_PAIR_CLASSES:
        condensers.append(_ClassPairs(plan))
    if plan.reads_only_summary and task.column_count <= fused.MAX_SUMMARY_CLASSES:
        condensers.append(_ClassSummaries(plan))
    return condensers


def _concatenate(batches: Sequence[CondensedBatch]) -> Array:
    parts = [batch.records for batch in batches]
    return parts[0] if len(parts) == 1 else get_backend(parts[0]).concatenate(parts)
