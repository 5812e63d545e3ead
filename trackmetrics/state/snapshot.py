"""What a container hands to reporting at one `log_to` call."""

from collections.abc import Sequence
from typing import NamedTuple

from trackmetrics.functional.plan import Plan
from trackmetrics.functional.results import Aggregation, Path, TaskResults
from trackmetrics.functional.stacking import Evaluation, precompute_results
from trackmetrics.functional.view import Scope, StatisticView
from trackmetrics.state.accumulator import Accumulator, ClosedEpoch, ViewName
from trackmetrics.statistics.base import StatisticValues
from trackmetrics.statistics.groups import GROUPS_KEY, limit_for_ledger
from trackmetrics.statistics.samples import INVALID_BATCH_COUNT, get_count

MAX_ALWAYS_EVALUATED_SCORES = 1 << 15  # Up to this many scores, the metrics that need a full pass are always shown,
FULL_PASS_GROWTH = 1.25  # and beyond that whenever the data has grown by this factor.


class TaskSnapshot(NamedTuple):
    """One task after a sync. It is immutable, and its metrics are evaluated on demand.

    Attributes:
        epoch: The number of resets that ended an epoch with data.
        update_count: The updates so far, across resets, on the busiest rank.
        val, bat, avg: The last update of this rank and of all ranks, and all data since the last reset.
        is_full_pass_due: Whether `avg` includes the metrics that need a full pass. All ranks agree on it.
        unlogged: The ledger statistics of this epoch since the previous snapshot.
        closed_epoch: The epoch of the previous snapshot, if a reset has ended it since.
    """

    path: Path
    plan: Plan
    class_names: Sequence[str]
    reset_index: int
    epoch: int
    update_count: int
    val: StatisticView
    bat: StatisticView
    avg: StatisticView
    is_full_pass_due: bool
    unlogged: StatisticValues
    closed_epoch: ClosedEpoch | None

    @property
    def total(self) -> StatisticValues:
        """The ledger statistics of this epoch."""
        return self.plan.schema.select_ledger(self.avg.values)

    @property
    def invalid_batch_count(self) -> int:
        """The batches of this epoch that an accelerator voided."""
        return get_count(self.avg.values, INVALID_BATCH_COUNT)

    def describe_evaluation(self, name: ViewName) -> Evaluation:
        return Evaluation(self.plan, getattr(self, name), name != "avg" or self.is_full_pass_due)

    def evaluate(self, name: ViewName) -> TaskResults:
        plan, view, includes_full_pass = self.describe_evaluation(name)
        return TaskResults(self.path, plan.evaluate(view, includes_full_pass), view)


class Snapshot(NamedTuple):
    """A container after a sync.

    Attributes:
        writer_id: Names the container, on all ranks and across checkpoints.
        is_writer: Whether this rank is the one that logs.
        is_bare: Whether the container's result is one value.
        tasks: The container itself, then its children. A group of containers is a task without metrics.
    """

    writer_id: str
    is_writer: bool
    is_bare: bool
    aggregation: Aggregation | None
    tasks: Sequence[TaskSnapshot]

    @property
    def update_count(self) -> int:
        return max(task.update_count for task in self.tasks)

    @property
    def epoch(self) -> int:
        return max(task.epoch for task in self.tasks)


def evaluate_tasks(tasks: Sequence[TaskSnapshot], names: Sequence[ViewName]) -> list[list[TaskResults]]:
    """Return the results of `tasks` for each of the views `names`. Tasks with equal formulas are evaluated together."""
    repeats_val = "val" in names and all(task.bat is task.val for task in tasks)  # So it does in a single process.
    distinct_names = [name for name in names if not (repeats_val and name == "bat")]
    if len(tasks) > 1:
        precompute_results([task.describe_evaluation(name) for name in distinct_names for task in tasks])
    results = {name: [task.evaluate(name) for task in tasks] for name in distinct_names}
    return [results[name if name in results else "val"] for name in names]


def is_full_pass_due(score_count: int, previous_score_count: int) -> bool:
    """Whether to evaluate the metrics that need a full pass, at a cadence that keeps an epoch's cost linear."""
    return (
        score_count <= MAX_ALWAYS_EVALUATED_SCORES
        or score_count == previous_score_count
        or score_count >= FULL_PASS_GROWTH * previous_score_count
    )


def take_task_snapshot(
    path: Path, accumulator: Accumulator, class_names: Sequence[str], scope: Scope, ends_epoch: bool
) -> TaskSnapshot:
    """Take the snapshot of a synced accumulator, which from then on counts its data as logged."""
    plan, state = accumulator.plan, accumulator.state
    score_count = get_count(state.synced) * plan.task.column_count
    is_due = ends_epoch or is_full_pass_due(score_count, state.full_pass_size)
    unlogged = plan.schema.select_ledger(state.synced) if state.unlogged is None else state.unlogged
    if GROUPS_KEY in unlogged and not (groups := limit_for_ledger(state.synced[GROUPS_KEY])).tables:
        unlogged = {**unlogged, GROUPS_KEY: groups}  # The epoch has more groups than the ledger takes.
    snapshot = TaskSnapshot(
        path,
        plan,
        class_names,
        state.reset_index,
        state.epoch,
        state.update_count,
        accumulator.get_last_batch_view(is_synced=False),
        accumulator.get_last_batch_view(is_synced=True),
        accumulator.get_synced_view(scope, is_due),
        is_due,
        unlogged,
        state.closed_epoch,
    )
    if is_due and plan.wrapped_metrics:  # They sync as they compute, so every rank must, and they are not immutable.
        snapshot.evaluate("avg")
    full_pass_size = score_count if is_due else state.full_pass_size
    accumulator.commit(accumulator.state._replace(unlogged={}, closed_epoch=None, full_pass_size=full_pass_size))
    return snapshot
