"""The ledger entries and terms that bring a destination up to date."""

import os
import time
import uuid
from collections.abc import Mapping
from typing import Any, NamedTuple

from trackmetrics.formats.ledger import Entry, encode_entry
from trackmetrics.formats.values import encode_results, encode_statistics
from trackmetrics.functional.formula import Terms
from trackmetrics.functional.plan import Plan
from trackmetrics.functional.view import StatisticView
from trackmetrics.reporting.cursors import TaskCursor
from trackmetrics.reporting.summary import EpochSummary
from trackmetrics.state.snapshot import Snapshot, TaskSnapshot
from trackmetrics.statistics.base import StatisticValues
from trackmetrics.statistics.means import MetricValue
from trackmetrics.statistics.samples import has_logit_evidence

_PROCESS_TOKEN = uuid.uuid4().hex[:8]
_last_entry_id = 0


class EntryHeader(NamedTuple):
    """What the entries of one report have in common.

    Attributes:
        continues: The container is new, and continues the destination's attempt.
    """

    phase: str | None
    epoch: int
    step: int
    continues: bool = False


def create_entry(
    snapshot: Snapshot,
    task: TaskSnapshot,
    cursor: TaskCursor,
    header: EntryHeader,
    results: Mapping[str, MetricValue] | None,
    summary: EpochSummary | None = None,
) -> tuple[int, str]:
    """Return the id and text of the entry for `cursor.pending`. With `results`, even empty, it closes the span."""
    global _last_entry_id
    entry_id = _last_entry_id = max(time.time_ns() // 1000, _last_entry_id + 1, (cursor.entry_id or 0) + 1)
    opens, spec = cursor.written is None, None
    if opens or cursor.is_restored or cursor.epoch != header.epoch:
        process = f"{_PROCESS_TOKEN}-{os.getpid()}"
        spec = task.plan.spec | {"bare": snapshot.is_bare, "aggregate": snapshot.aggregation, "process": process}
    entry = Entry(
        entry_id,
        cursor.entry_id,
        snapshot.writer_id,
        task.path,
        cursor.reset_index,
        header.phase,
        header.epoch,
        header.step,
        encode_statistics(cursor.pending),
        opens,
        cursor.is_restored,
        header.continues and opens,
        # With the total, a resumed epoch is complete even if earlier entries were lost.
        encode_statistics(cursor.total) if cursor.is_restored and not opens else None,
        spec,
        None if results is None else encode_results(results),
        summary.best if summary else None,
        summary.keys if summary else None,
    )
    return entry_id, encode_entry(entry)


def compute_pending_terms(
    plan: Plan, cursor: TaskCursor, is_logits: bool, last_batch: StatisticView | None = None
) -> dict[str, Terms]:
    """`is_logits` is the score type of `cursor.total`. If `last_batch` is all that is pending, its cache is used."""
    if not (is_logits and cursor.written and not (plan.task.from_logits or has_logit_evidence(cursor.written))):
        if last_batch and last_batch.is_logits == is_logits and _is_subset(cursor.pending, last_batch.values):
            return plan.compute_terms(last_batch)
        return plan.compute_terms(plan.create_view(cursor.pending, is_logits))
    # The scores have turned out to be logits, so these terms also cancel those that read them as probabilities.
    earlier = plan.compute_terms(plan.create_view(cursor.written))
    return {
        name: (_subtract(terms[0], earlier[name][0]), _subtract(terms[1], earlier[name][1]))
        if name in earlier
        else terms
        for name, terms in plan.compute_terms(plan.create_view(cursor.total)).items()
    }


def _is_subset(part: StatisticValues, values: StatisticValues) -> bool:
    return bool(part) and all(value is values.get(key) for key, value in part.items())


def _subtract(left: Any, right: Any) -> Any:
    if isinstance(left, dict):
        return {name: _subtract(value, right[name]) for name, value in left.items()}
    return left - right
