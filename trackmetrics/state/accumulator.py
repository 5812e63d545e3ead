"""The statistics of one task since its last reset."""

import copy
import uuid
import warnings
from functools import reduce
from typing import Any, Literal, NamedTuple, Self

import torch

from trackmetrics.backends import count_bytes
from trackmetrics.functional.diagnostics import warn_of_nan_scores
from trackmetrics.functional.plan import Plan
from trackmetrics.functional.view import Scope, StatisticView
from trackmetrics.state.buffers import Increment
from trackmetrics.statistics.base import StatisticValues
from trackmetrics.statistics.samples import INVALID_BATCH_COUNT, get_count, has_logit_evidence
from trackmetrics.statistics.schema import Schema

type ViewName = Literal["val", "bat", "avg"]

_NO_VALUES: StatisticValues = frozendict()
# A rank's own data is rarely read, so it is merged and sketched only then, or once it passes one of these limits.
_MAX_OWN_PARTS, _MAX_OWN_PART_BYTES = 1 << 10, 1 << 24


class ClosedEpoch(NamedTuple):
    """A logged epoch that a reset has ended, with the statistics that belong in the ledger.

    Attributes:
        update_count: The updates up to its end.
        total: Its data.
        unlogged: The part of `total` that no snapshot has had.
    """

    reset_index: int
    epoch: int
    update_count: int
    total: StatisticValues
    unlogged: StatisticValues


class SyncPayload(NamedTuple):
    """What one rank, or several merged, contribute to a sync."""

    update_count: int
    epoch: int
    row_count: int
    invalid_batch_count: int
    values: StatisticValues
    closed_tail: StatisticValues
    last_batch: StatisticValues | None

    def replace_last_batch(self, last_batch: StatisticValues) -> Self:
        return tuple.__new__(type(self), (*self[:-1], last_batch))

    def merge(self, other: Self, schema: Schema) -> Self:
        """Merge with the payload of higher ranks."""
        values = schema.merge(self.values, other.values)
        if self.last_batch is None or other.last_batch is None:
            last_batch = other.last_batch if self.last_batch is None else self.last_batch
        elif self.last_batch is self.values and other.last_batch is other.values:
            last_batch = values
        else:
            last_batch = schema.merge(self.last_batch, other.last_batch)
        return type(self)(
            max(self.update_count, other.update_count),
            max(self.epoch, other.epoch),
            self.row_count + other.row_count,
            self.invalid_batch_count + other.invalid_batch_count,
            schema.compact(values),
            schema.merge(self.closed_tail, other.closed_tail),
            last_batch,
        )


class AccumulatorState(NamedTuple):
    """Everything that an accumulator knows.

    Attributes:
        writer_id: Names the container. All ranks take that of the first at their first sync.
        reset_index, epoch: The number of resets so far, and of those that ended an epoch with data.
        sync_count, update_count: The syncs with other ranks, and the updates up to the last, on the busiest rank.
        local_update_count: This rank's updates since then.
        global_row_count: The rows that all ranks had taken from their sampler at the last sync.
        invalid_batch_count: The batches that an accelerator voided, and that no error has reported yet.
        local: This rank's data that no other rank knows of.
        synced: The data of all ranks up to the last sync, which is the same on each.
        own: This rank's part of `synced`, or ``None`` if all of that belongs to the first rank.
        own_parts, own_part_bytes: What has yet to be merged into `own`, and its size.
        unlogged: The ledger statistics in `synced` that no snapshot has had, or ``None`` before this epoch's first.
        last_batch, synced_last_batch: The last update of this rank, and of all ranks at the last sync.
        has_new_batch: Whether `last_batch` has yet to be synced.
        closed_epoch: The epoch before the last reset, until a snapshot takes it.
        closed_tail: This rank's data of that epoch that no other rank knows of.
        full_pass_size: The number of scores when the metrics that need a full pass were last logged.
    """

    writer_id: str
    reset_index: int = 0
    epoch: int = 0
    sync_count: int = 0
    update_count: int = 0
    local_update_count: int = 0
    global_row_count: int = 0
    invalid_batch_count: int = 0
    local: StatisticValues = _NO_VALUES
    synced: StatisticValues = _NO_VALUES
    own: StatisticValues | None = None
    own_parts: tuple[StatisticValues, ...] = ()
    own_part_bytes: int = 0
    unlogged: StatisticValues | None = None
    last_batch: StatisticValues = _NO_VALUES
    synced_last_batch: StatisticValues = _NO_VALUES
    has_new_batch: bool = False
    closed_epoch: ClosedEpoch | None = None
    closed_tail: StatisticValues = _NO_VALUES
    full_pass_size: int = 0

    @property
    def is_synced(self) -> bool:
        """Whether this rank has added nothing since the last sync."""
        return not (self.local_update_count or self.local or self.closed_tail)

    def merge_own_parts(self, schema: Schema) -> Self:
        """Return the equivalent state whose `own` is complete."""
        if not self.own_parts:
            return self
        own = schema.compact(reduce(schema.merge, self.own_parts, self.own or _NO_VALUES))
        return self._replace(own=own, own_parts=(), own_part_bytes=0)

    def get_own_values(self, schema: Schema, rank: int) -> StatisticValues:
        """Return all data that this rank had been given at the last sync."""
        own = self.merge_own_parts(schema).own
        return own if own is not None else self.synced if rank == 0 else _NO_VALUES

    def start_next_epoch(self, schema: Schema, has_data: bool, was_logged: bool) -> Self:
        """Return the state after a reset. The unlogged data is kept for the log only if the epoch `was_logged`."""
        update_count = self.update_count + self.local_update_count
        closed_epoch, closed_tail = self.closed_epoch, self.closed_tail
        if was_logged:
            total, closed_tail = schema.select_ledger(self.synced), schema.select_ledger(self.local)
            unlogged = total if self.unlogged is None else self.unlogged
            closed_epoch = ClosedEpoch(self.reset_index, self.epoch, update_count, total, unlogged)
        counters = self.reset_index + 1, self.epoch + has_data, self.sync_count, self.update_count
        return type(self)(
            self.writer_id, *counters, self.local_update_count, closed_epoch=closed_epoch, closed_tail=closed_tail
        )


def create_writer_id() -> str:
    return uuid.uuid4().hex[:12]


class Accumulator:
    """Holds one immutable `state`. Each operation computes the next one whole, and then replaces it in `commit`."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.state = AccumulatorState(create_writer_id())
        self._device: torch.device | None = None
        self.may_have_device_values = False
        self._views: dict[Scope, StatisticView] = {}
        self._nan_warning_index = -1
        self._has_overflow_warning = False

    def __deepcopy__(self, memo: dict[int, Any]) -> Accumulator:
        """A copy is another writer, whereas a pickle or a checkpoint is the same one."""
        duplicate = Accumulator(copy.deepcopy(self.plan, memo))
        duplicate.may_have_device_values = self.may_have_device_values
        duplicate.commit(
            self.state._replace(writer_id=create_writer_id(), sync_count=0, unlogged=None, closed_epoch=None)
        )
        return duplicate

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_views": {}}

    def commit(self, state: AccumulatorState) -> None:
        if state.reset_index != self.state.reset_index:
            self._views = {}
        self.state, schema = state, self.plan.schema
        if (
            schema.overflow
            and not self._has_overflow_warning
            and any(map(schema.has_overflowed, (state.local, state.synced)))
        ):
            self._has_overflow_warning = True
            warnings.warn(
                f"the stored scores have passed {schema.overflow.max_bytes:,.0f} bytes, so order-based metrics go on "
                "from a bounded sketch, within metrics.bounds. Pass a larger max_stored_bytes= to keep them exact, or "
                'mode="stream"',
                RuntimeWarning,
                stacklevel=2,
            )

    def merge(self, increment: Increment) -> None:
        """Add this rank's updates, whose values must be finalized."""
        state, schema = self.state, self.plan.schema
        local, invalid_batch_count = state.local, state.invalid_batch_count
        for values in increment.values.values():
            local = schema.merge(local, values)
            invalid_batch_count += get_count(values, INVALID_BATCH_COUNT)
        is_new = increment.last_batch is not None
        self._device = increment.device
        self.may_have_device_values |= bool(increment.device) or any(increment.values)
        self.commit(
            state._replace(
                local=schema.compact(local),
                local_update_count=state.local_update_count + increment.update_count,
                invalid_batch_count=invalid_batch_count,
                last_batch=state.last_batch if increment.last_batch is None else increment.last_batch,
                has_new_batch=state.has_new_batch or is_new,
            )
        )

    def create_payload(self, row_count: int, includes_last_batch: bool) -> SyncPayload:
        state = self.state
        last_batch = state.last_batch if includes_last_batch and state.has_new_batch else None
        counters = state.local_update_count, state.epoch, row_count, state.invalid_batch_count
        return SyncPayload(*counters, state.local, state.closed_tail, last_batch)

    def apply_local_sync(self, row_count: int, includes_last_batch: bool) -> None:
        """Sync without other ranks."""
        state = self.state
        if not state.is_synced or state.global_row_count != row_count or (includes_last_batch and state.has_new_batch):
            self.apply_sync(self.create_payload(row_count, includes_last_batch))

    def apply_sync(self, merged: SyncPayload, rank: int | None = None, writer_id: str | None = None) -> None:
        """Take in the `merged` payloads of all ranks. `rank` is ``None`` if there are no others."""
        state, schema = self.state, self.plan.schema
        if len(state.own_parts) >= _MAX_OWN_PARTS or state.own_part_bytes >= _MAX_OWN_PART_BYTES:
            state = state.merge_own_parts(schema)
        own, own_parts, own_part_bytes = state.own, state.own_parts, state.own_part_bytes
        if own is None and rank is not None:
            own = state.get_own_values(schema, rank)
        if own is not None and state.local:
            own_parts, own_part_bytes = (*own_parts, state.local), own_part_bytes + count_bytes(state.local)
        unlogged, closed_epoch = state.unlogged, state.closed_epoch
        if unlogged is not None and merged.values:
            unlogged = schema.merge(unlogged, schema.select_ledger(merged.values))
        if closed_epoch and merged.closed_tail:
            total, tail = (
                schema.merge(part, merged.closed_tail) for part in (closed_epoch.total, closed_epoch.unlogged)
            )
            closed_epoch = closed_epoch._replace(total=total, unlogged=tail)
        self.commit(
            AccumulatorState(
                writer_id=writer_id or state.writer_id,
                reset_index=state.reset_index,
                epoch=merged.epoch,
                sync_count=state.sync_count + (rank is not None),
                update_count=state.update_count + merged.update_count,
                global_row_count=merged.row_count,
                invalid_batch_count=merged.invalid_batch_count,
                synced=schema.compact(schema.merge(state.synced, merged.values)) if merged.values else state.synced,
                own=own,
                own_parts=own_parts,
                own_part_bytes=own_part_bytes,
                unlogged=unlogged,
                last_batch=state.last_batch,
                synced_last_batch=state.synced_last_batch if merged.last_batch is None else merged.last_batch,
                has_new_batch=state.has_new_batch and merged.last_batch is None,
                closed_epoch=closed_epoch,
                full_pass_size=state.full_pass_size,
            )
        )

    def take_invalid_batch_count(self) -> int:
        """Return the voided batches that have not been reported, which the caller now does."""
        if count := self.state.invalid_batch_count:
            self.commit(self.state._replace(invalid_batch_count=0))
        return count

    def get_own_values(self, rank: int) -> StatisticValues:
        """Return all data that this rank was given."""
        schema = self.plan.schema
        self.commit(state := self.state.merge_own_parts(schema))
        return schema.compact(schema.merge(state.get_own_values(schema, rank), state.local))

    def get_last_batch_view(self, is_synced: bool) -> StatisticView:
        """View the last update of this rank, or of all ranks."""
        state = self.state
        is_logits = has_logit_evidence(state.synced) or has_logit_evidence(state.local)
        return self._get_view(state.synced_last_batch if is_synced else state.last_batch, is_logits, "batch")

    def get_synced_view(self, scope: Scope, for_full_pass: bool = True) -> StatisticView:
        """View the data of all ranks. Bringing the sketches up to date `for_full_pass` changes no result."""
        synced = self.state.synced
        if for_full_pass and (compacted := self.plan.schema.compact(synced, for_reading=True)) is not synced:
            self.commit(self.state._replace(synced=compacted))
        return self._get_view(self.state.synced, False, scope)

    def get_known_view(self, rank: int, for_full_pass: bool = False) -> StatisticView:
        """View the data of all ranks between a sync and the next update, and otherwise that of this rank."""
        if self.state.is_synced:
            return self.get_synced_view("rank", for_full_pass)
        return self._get_view(self.plan.schema.compact(self.get_own_values(rank), for_full_pass), False, "rank")

    def _get_view(self, values: StatisticValues, is_logits: bool, scope: Scope) -> StatisticView:
        view = self._views.get(scope)
        if view is None or view.values is not values or (is_logits and not view.is_logits):
            view = self._views[scope] = self.plan.create_view(values, is_logits, scope, self._device)
        if view.nan_count and self._nan_warning_index != self.state.reset_index:
            self._nan_warning_index = self.state.reset_index
            warn_of_nan_scores(view)
        return view
