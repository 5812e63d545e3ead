"""Brings the accumulators of a container up to date with all ranks, in one exchange for each process group."""

import json
import math
import operator
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from trackmetrics.backends import copy_to_host
from trackmetrics.distributed.reduction import ReductionError, Sums
from trackmetrics.distributed.transport import RankGroup
from trackmetrics.functional.plan import Plan
from trackmetrics.functional.results import Path
from trackmetrics.functional.specification import describe_differences
from trackmetrics.state.accumulator import Accumulator, SyncPayload
from trackmetrics.state.batch_state import create_limit_error
from trackmetrics.statistics.base import PROBABILITIES_SUFFIX, Reduction, StatisticValues
from trackmetrics.statistics.samples import has_logit_evidence
from trackmetrics.statistics.schema import Schema
from trackmetrics.statistics.scores import SCORES_KEY, count_chunk_bytes, count_scores
from trackmetrics.statistics.sketches import MAX_EXACT_SCORES, RankingSketch

# The tree costs a rank log2(world_size) times an array's size. Gloo's ring all-reduce costs twice its size, but takes
# a further 2 * world_size sequential hops, so it is used only for large arrays.
RING_MIN_BYTES = 1 << 16

_VALUE_FIELDS = ("values", "last_batch", "closed_tail")
_SAME_AS_VALUES: Any = "values"
_plan_digests: weakref.WeakKeyDictionary[Plan, int] = weakref.WeakKeyDictionary()


class SyncMember(NamedTuple):
    """One task of a container. One that `is_optional` is a meter that other ranks need not have yet."""

    accumulator: Accumulator
    ranks: RankGroup
    row_count: int
    is_optional: bool
    max_stored_bytes: float


class _TaskMessage(NamedTuple):
    """One task's part of a message, for one rank or several.

    Attributes:
        version: The reset count, the sync count and, after the first sync, the writer id. All ranks must agree on it.
        writer_id: That of the lowest rank.
        payload: A `SyncPayload`, which is a list once it has been sent.
    """

    path: Sequence[str]
    version: list[Any]
    writer_id: str
    max_stored_bytes: float
    payload: Sequence[Any]


type _Message = tuple[list[Any], Sequence[Sequence[Any]]]  # The call and configuration, and each `_TaskMessage`.


def synchronize(
    members: Mapping[Path, SyncMember],
    call: str,
    includes_last_batch: bool,
    adopt: Callable[[Path], Accumulator],
    get_meter_schema: Callable[[Path], Schema],
) -> None:
    """Collective. `call` must be the same on all ranks.

    For a meter that only other ranks have, `get_meter_schema` must change nothing, whereas `adopt` adds the meter.
    """
    groups: dict[tuple[int, ...], dict[Path, SyncMember]] = {}
    for path, member in members.items():
        if member.ranks.get_world_size() == 1:
            member.accumulator.apply_local_sync(member.row_count, includes_last_batch)
        else:
            groups.setdefault(member.ranks.members or (), {})[path] = member
    for key in sorted(groups):
        exchange = _Exchange(groups[key], call, get_meter_schema)
        rank = exchange.ranks.get_rank()
        for path, (writer_id, payload) in exchange.run(includes_last_batch).items():
            accumulator = members[path].accumulator if path in members else adopt(path)
            accumulator.apply_sync(payload, rank, writer_id)


class _Exchange:
    """One collective call for the `members` that share a process group. It changes none of them."""

    def __init__(
        self, members: Mapping[Path, SyncMember], call: str, get_meter_schema: Callable[[Path], Schema]
    ) -> None:
        self._members, self._call, self._get_meter_schema = members, call, get_meter_schema
        self.ranks = min([member.ranks for member in members.values()], key=lambda ranks: ranks.timeout or math.inf)
        self._schemas = {path: member.accumulator.plan.schema for path, member in members.items()}

    def run(self, includes_last_batch: bool) -> dict[Path, tuple[str, SyncPayload]]:
        """Return the writer id and the merged payload of each task that any rank has."""
        sums: dict[str, Any] = {}
        tasks, uses_ring = [], self.ranks.get_world_size() > 2
        for path, member in self._members.items():
            state, schema = member.accumulator.state, self._schemas[path]
            payload = _bin_pending_scores(
                member.accumulator.create_payload(member.row_count, includes_last_batch), schema
            )
            if uses_ring:
                payload = _extract_large_sums(payload, schema, path, sums)
            payload = _pack_payload(payload)
            if member.accumulator.may_have_device_values:
                payload = copy_to_host(payload)
            version = [state.reset_index, state.sync_count, state.writer_id if state.sync_count else None]
            tasks.append(_TaskMessage(path, version, state.writer_id, member.max_stored_bytes, payload))
        message: _Message = [self._call, self._compute_digest()], tasks
        try:
            totals, (_, merged_tasks) = self.ranks.all_reduce(sums, message, self._merge_messages)
        except ReductionError as error:
            raise RuntimeError(self._find_mismatch([task[:2] for task in tasks]) or str(error)) from None
        results = {}
        for task in map(_TaskMessage._make, merged_tasks):
            results[tuple(task.path)] = (
                task.writer_id,
                _unpack_payload(task.payload, self._get_schema(tuple(task.path))),
            )
        _restore_sums(results, totals)
        return results

    def _get_schema(self, path: Path) -> Schema:
        if path not in self._schemas:
            self._schemas[path] = self._get_meter_schema(path)
        return self._schemas[path]

    def _get_required_plans(self) -> dict[Path, Plan]:
        return {path: member.accumulator.plan for path, member in self._members.items() if not member.is_optional}

    def _compute_digest(self) -> int:
        digests = [(path, _get_plan_digest(plan)) for path, plan in self._get_required_plans().items()]
        return zlib.crc32(repr(sorted(digests)).encode())

    def _merge_messages(self, left: _Message, right: _Message) -> _Message:
        if left[0] != right[0]:
            raise ValueError("the ranks differ in their call or their metrics")
        tasks = {tuple(fields[0]): fields for fields in left[1]}
        for fields in right[1]:
            path = tuple(fields[0])
            tasks[path] = self._merge_tasks(path, tasks[path], fields) if path in tasks else fields
        return left[0], list(tasks.values())

    def _merge_tasks(self, path: Path, *parts: Sequence[Any]) -> _TaskMessage:
        (left, right), schema = map(_TaskMessage._make, parts), self._get_schema(path)
        if left.version != right.version:
            raise ValueError("the ranks differ in their sync state")
        payload = _unpack_payload(left.payload, schema).merge(_unpack_payload(right.payload, schema), schema)
        max_stored_bytes = min(left.max_stored_bytes, right.max_stored_bytes)
        if max_stored_bytes < math.inf:  # Checked at every level of the tree, so no rank receives much more than this.
            stored = self._members[path].accumulator.state.synced, payload.values
            byte_count = sum(count_chunk_bytes(values.get(SCORES_KEY, ())) for values in stored)
            if byte_count > max_stored_bytes:
                raise create_limit_error(byte_count, max_stored_bytes)
        return _TaskMessage(
            path, left.version, left.writer_id, max_stored_bytes, _pack_payload(_bin_pending_scores(payload, schema))
        )

    def _find_mismatch(self, versions: Sequence[tuple[Sequence[str], list[Any]]]) -> str | None:
        """Collective: gather what each rank is doing, which is affordable only after an error."""
        specs = json.dumps({"/".join(path): plan.spec for path, plan in self._get_required_plans().items()})
        _, gathered = self.ranks.all_reduce({}, [(self._call, specs, versions)], operator.add)
        calls, encoded_specs, versions_by_rank = zip(*gathered)
        ranks, all_specs = self.ranks.members or range(len(calls)), list(map(json.loads, encoded_specs))
        for rank, call in zip(ranks, calls):
            if call != calls[0]:
                return (
                    f"rank {ranks[0]} called {calls[0]} while rank {rank} called {call}; all must make the same calls"
                )
        for rank, rank_specs in zip(ranks, all_specs):
            if rank_specs != all_specs[0]:
                differences = describe_differences(all_specs[0], rank_specs, f"on rank {ranks[0]}", f"on rank {rank}")
                return f"the ranks hold different metrics: {differences}"
        first_seen: dict[Path, tuple[int, list[Any]]] = {}
        for rank, rank_versions in zip(ranks, versions_by_rank):
            for path, version in rank_versions:
                first_rank, first_version = first_seen.setdefault(tuple(path), (rank, version))
                if version != first_version:
                    return _describe_version_mismatch(path, {first_rank: first_version, rank: version})
        return None


def _describe_version_mismatch(path: Sequence[str], versions: Mapping[int, list[Any]]) -> str:
    subject = repr("/".join(path)) if path else "these metrics"
    if len({version[0] for version in versions.values()}) > 1:
        reset_counts = " and ".join(f"{version[0]} times on rank {rank}" for rank, version in versions.items())
        return f"the ranks have reset {subject} {reset_counts}; call reset() and load_state_dict() on every rank"
    states = " and ".join(f"{tuple(version[1:])} on rank {rank}" for rank, version in versions.items())
    return (
        f"sync state of {subject} differs across ranks: (sync_count, writer_id) is {states}. They are reading "
        "different containers, or only some loaded a checkpoint"
    )


def _get_plan_digest(plan: Plan) -> int:
    if plan not in _plan_digests:
        _plan_digests[plan] = zlib.crc32(json.dumps(plan.spec, sort_keys=True).encode())
    return _plan_digests[plan]


def _bin_pending_scores(payload: SyncPayload, schema: Schema) -> SyncPayload:
    """A ranking sketch buffers many scores for each bin, which would take more bytes to send than the bins."""
    for key in schema.ordering_keys:
        if key in payload.values and isinstance(sketch := schema.entries[key].statistic, RankingSketch):
            limit = max(2 * MAX_EXACT_SCORES, sketch.binning.column_count * sketch.binning.capacity)
            if count_scores((value := payload.values[key]).pending) > limit:
                payload = payload._replace(values={**payload.values, key: sketch.compact(value, for_reading=True)})
    return payload


def _pack_payload(payload: SyncPayload) -> SyncPayload:
    """After a single update, `last_batch` is `values`, which is sent once."""
    return payload.replace_last_batch(_SAME_AS_VALUES) if payload.last_batch is payload.values else payload


def _unpack_payload(fields: Sequence[Any], schema: Schema) -> SyncPayload:
    if isinstance(fields, SyncPayload):
        payload = fields
    else:
        payload = SyncPayload._make([schema.rebuild(field) if type(field) is dict else field for field in fields])
    return payload.replace_last_batch(payload.values) if payload.last_batch == _SAME_AS_VALUES else payload


def _extract_large_sums(payload: SyncPayload, schema: Schema, path: Path, sums: dict[str, Any]) -> SyncPayload:
    """Move the large statistics that add from `payload` into `sums`."""
    for name in _VALUE_FIELDS:
        values: StatisticValues = getattr(payload, name) or {}
        large_keys = [
            key
            for key, value in values.items()
            if schema.entries[key].statistic.reduction is Reduction.SUM and value.nbytes >= RING_MIN_BYTES
        ]
        if large_keys:
            sums |= {json.dumps([path, name, key]): values[key] for key in large_keys}
            remaining: Any = {key: value for key, value in values.items() if key not in large_keys}
            payload = payload._replace(**{name: remaining})
    return payload


def _restore_sums(results: dict[Path, tuple[str, SyncPayload]], totals: Sums) -> None:
    for sum_key, total in totals.items():
        path, name, key = json.loads(sum_key)
        writer_id, payload = results[path := tuple(path)]
        values = getattr(payload, name)
        # Ranks that have seen logits keep no value for probabilities, so such a total is incomplete.
        if not (key.endswith(PROBABILITIES_SUFFIX) and has_logit_evidence(values)):
            results[path] = writer_id, payload._replace(**{name: values | {key: total}})
