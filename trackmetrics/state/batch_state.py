"""The steps of an update of one task's metrics: first all that can fail, then the one that changes state."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from trackmetrics.backends import Array, get_backend, get_device
from trackmetrics.functional.aggregates import AggregateFormula
from trackmetrics.functional.plan import Plan
from trackmetrics.functional.state import build_metric_state
from trackmetrics.inputs.batch import join_planes, mark_ignored
from trackmetrics.inputs.groups import convert_group_ids, find_runs
from trackmetrics.inputs.layout import LayoutHints
from trackmetrics.inputs.sampler import SamplerShard, count_rows, take_rows
from trackmetrics.inputs.validation import ValidatedBatch
from trackmetrics.state.accumulator import AccumulatorState
from trackmetrics.state.buffers import BatchBuffer, BufferData, Increment
from trackmetrics.state.group_buffer import GroupBuffer, PreparedGroups
from trackmetrics.state.grouping import GroupedBatch
from trackmetrics.state.task_state import TaskState
from trackmetrics.statistics.base import StatisticValues
from trackmetrics.statistics.groups import GROUP_SCORES_KEY
from trackmetrics.statistics.samples import has_logit_evidence
from trackmetrics.statistics.scores import SCORES_KEY, StoredScores, count_chunk_bytes, count_scores

type Preprocess = Callable[[Any, Any], tuple[Any, Any]]
type RowFilter = Callable[[Any], list[int]]


class PreparedBatch(NamedTuple):
    """An item to buffer, or the statistics of a large batch, which are on `device`."""

    data: BufferData
    device: torch.device | None
    hints: LayoutHints
    row_count: int
    groups: PreparedGroups | None


class BatchState(TaskState[BatchBuffer]):
    """The state of a task that takes batches of inputs and targets. Storing more than `max_stored_bytes` raises."""

    def __init__(self, plan: Plan, class_dim: int | None = None, max_stored_bytes: float = math.inf) -> None:
        self.parser = plan.create_parser(class_dim, defers_labels=True)
        super().__init__(BatchBuffer(plan, self.parser.validator))
        self.max_stored_bytes = max_stored_bytes if plan.stores_scores else math.inf
        self.hints = LayoutHints()
        self.shard: SamplerShard | None = None
        self._row_filter: RowFilter | None = None
        self._row_count = 0
        self._has_aggregates = any(isinstance(formula, AggregateFormula) for formula in plan.formulas.values())
        has_checks = plan.external_formulas or plan.requires_each_batch or self.max_stored_bytes < math.inf
        self._accepts_clean_batches = not (has_checks or self._has_aggregates)
        self._group_buffer: GroupBuffer | None = None
        self._free_bytes = 0.0  # A lower bound on what is left of `max_stored_bytes`.
        self._free_bytes_state: AccumulatorState | None = None

    @property
    def row_count(self) -> int:
        return self._row_count

    def set_shard(self, shard: SamplerShard | None) -> None:
        self.shard = shard

    def set_row_filter(self, row_filter: RowFilter | None) -> None:
        """Keep only the rows ``row_filter(target)`` of each update. A `shard` takes precedence."""
        self._row_filter = row_filter

    def add_clean_batch(self, input: object, target: object) -> bool:
        """Buffer a batch on the host that needs no conversion, in half the time of `prepare` and `commit`.

        It returns ``False``, with nothing changed, for any other batch.
        """
        if not self._accepts_clean_batches or self.shard or self._row_filter or self._group_buffer:
            return False
        batch = self.parser.parse_clean(input, target)
        if batch is None:
            return False
        self.buffer.add_host_batch(batch)
        if len(self.buffer.items) < 2:
            self.limit_buffered_scores()
        return True

    def prepare(
        self,
        input: Any,
        target: Any,
        mask: Any,
        sample_weight: Any,
        preprocess: Preprocess | None,
        device: torch.device | None,
        groups: Any = None,
    ) -> PreparedBatch:
        """Do all that can fail, without changing the data."""
        row_count, ids = 0, None if groups is None else convert_group_ids(groups)
        if self.shard is not None or self._row_filter is not None:
            if preprocess is not None and any(isinstance(value, Mapping | tuple) for value in (input, target)):
                (input, target), preprocess = preprocess(input, target), None  # A model's outputs have no rows to cut.
            arguments = input, target, mask, sample_weight, ids if ids is not None and ids.ndim else None
            row_count, (input, target, mask, sample_weight, kept_ids) = self._strip_padding(target, arguments)
            ids = ids if kept_ids is None else kept_ids
        if preprocess is not None:
            input, target = preprocess(input, target)
        batch, hints = self.parser.parse(input, target, mask, sample_weight, self.hints, device)
        if self.plan.external_formulas:
            self._check_external_formulas(batch, mask is not None)
        if self.max_stored_bytes < math.inf:
            self.reserve_bytes(self.parser.validator.count_stored_bytes(batch))
        grouped = None
        if ids is not None or self._has_aggregates:
            grouped = self._prepare_groups((input, target, mask, sample_weight), batch, ids)
        data = self.buffer.prepare(batch)
        if not isinstance(data, tuple):
            self.check_value_shapes(data)
            device = get_device(batch.labels)
        return tuple.__new__(PreparedBatch, (data, device, hints, row_count, grouped))

    def _prepare_groups(self, arguments: tuple[Any, ...], batch: ValidatedBatch, ids: Array | None) -> PreparedGroups:
        buffer = self._group_buffer = self._group_buffer or GroupBuffer(self.plan)
        item = GroupedBatch(self.parser.validator.join([batch]), find_runs(self.parser, arguments, batch, ids))
        state = self.accumulator.state
        scores = [values[GROUP_SCORES_KEY] for values in (state.local, state.synced) if GROUP_SCORES_KEY in values]
        return buffer.prepare(item, self.buffer.is_logits, not all(value.chunks for value in scores))

    def update_wrapped_metrics(self, prepared: PreparedBatch, stack: ExitStack) -> None:
        """Update the wrapped torchmetrics, in a way that `stack` undoes if it ends with an error."""
        task, values = self.plan.task, prepared.data
        if (
            values
            and not isinstance(values, tuple)
            and count_scores(chunks := StoredScores(task).finalize(values[SCORES_KEY]))
        ):
            is_logits = self.plan.task.from_logits is not False and (
                self.buffer.is_logits or has_logit_evidence(values)
            )
            state = build_metric_state(task, chunks, is_logits)
            for metric in self.plan.wrapped_metrics.values():
                stack.enter_context(metric.update_transactionally(state))
            if is_logits:
                stack.push(lambda error, *_: None if error else self.buffer.note_logits())

    def commit(self, prepared: PreparedBatch) -> None:
        data, device, self.hints, row_count, grouped = prepared
        self.buffer.add(data, device)
        self._row_count += row_count
        if self._group_buffer is not None:
            self._group_buffer.commit(grouped, self.buffer.is_logits)
            self.limit_deferred_calls(self._group_buffer)
        self.limit_buffered_scores()

    def detach(self, includes_last_batch: bool) -> Increment:
        increment = super().detach(includes_last_batch)
        return self._group_buffer.detach_into(increment, includes_last_batch) if self._group_buffer else increment

    def reserve_bytes(self, byte_count: int) -> None:
        """Raise `RuntimeError` unless `byte_count` more bytes of scores can be stored."""
        if byte_count > self._free_bytes or self._free_bytes_state is not self.accumulator.state:
            self.buffer.flush()
            state = self._free_bytes_state = self.accumulator.state
            stored = self._count_stored_bytes((*self.buffer.values.values(), state.local, state.synced))
            self._free_bytes = self.max_stored_bytes - stored
            if byte_count > self._free_bytes:
                raise create_limit_error(stored + byte_count, self.max_stored_bytes)
        self._free_bytes -= byte_count

    def restart(self, state: AccumulatorState, row_count: int = 0, hints: LayoutHints | None = None) -> None:
        super().restart(state)
        self._group_buffer = None
        self._row_count, self.hints = row_count, hints or self.hints._replace(has_logit_pairs=None)

    def _strip_padding(self, target: Any, arguments: Sequence[Any]) -> tuple[int, Sequence[Any]]:
        if self.shard is not None:
            return self.shard.strip_padding(self._row_count, target, arguments)
        assert self._row_filter is not None
        return 0, take_rows(arguments, self._row_filter(target), count_rows(target))

    @staticmethod
    def _count_stored_bytes(parts: Iterable[StatisticValues]) -> int:
        return sum(count_chunk_bytes(values.get(SCORES_KEY, ())) for values in parts)

    def _check_external_formulas(self, batch: ValidatedBatch, has_mask: bool) -> None:
        has_ignored_cells, task = False, self.plan.task
        # A regression's missing target is NaN, as the caller gave it, unless a mask made it so.
        if task.column_count > 1 and (task.kind == "multilabel" or (task.kind == "regression" and has_mask)):
            is_ignored = mark_ignored(join_planes(batch).labels)
            has_ignored_cells = get_backend(is_ignored).to_scalar((is_ignored.any(1) & ~is_ignored.all(1)).any())
        for formula in self.plan.external_formulas:
            formula.check_input(batch.weights is not None, has_ignored_cells)


def create_limit_error(byte_count: int, max_stored_bytes: float) -> RuntimeError:
    return RuntimeError(
        f"{byte_count:,} bytes of scores are more than max_stored_bytes={max_stored_bytes:,.0f}. Use "
        'mode="stream", whose memory is bounded, call reset() between epochs, or raise the limit'
    )
