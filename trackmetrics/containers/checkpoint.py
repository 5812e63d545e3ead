"""Saves, loads and merges the state of a container."""

import warnings
from collections.abc import Mapping
from typing import Any

from trackmetrics.backends import find_device
from trackmetrics.containers.node import Node, get_configuration
from trackmetrics.formats.checkpoint import (
    TaskRecord,
    decode_checkpoint,
    decode_task,
    encode_checkpoint,
    encode_task,
    reporting_damage,
)
from trackmetrics.formats.validation import require
from trackmetrics.functional.specification import describe_differences
from trackmetrics.inputs.layout import LayoutHints
from trackmetrics.reporting.checkpoint import activate_log_state, decode_log_state, encode_log_state
from trackmetrics.reporting.cursors import LogState
from trackmetrics.state.accumulator import AccumulatorState, create_writer_id
from trackmetrics.state.batch_state import BatchState
from trackmetrics.state.buffers import Increment
from trackmetrics.statistics.samples import INVALID_BATCH_COUNT, get_count
from trackmetrics.statistics.scores import SCORES_KEY, count_chunk_bytes


def save_state(root: Node, is_local: bool) -> dict[str, Any]:
    nodes = root.drain(includes_last_batch=True)
    distributed = [node.state.accumulator.state for node in nodes.values() if node.ranks.get_world_size() > 1]
    # A task that has never met the other ranks cannot know that they have nothing.
    is_synced = all(state.is_synced for state in distributed)
    is_whole = is_synced and not is_local and all(state.sync_count or state.update_count for state in distributed)
    if not (is_local or is_synced):
        warnings.warn(
            "this state_dict holds only this rank's share of the data. Call sync() on every rank first to save "
            "the whole job, or pass local=True and keep one file per rank",
            RuntimeWarning,
            stacklevel=3,
        )
    records = {path: encode_task(_create_record(node, is_whole), node.plan.schema) for path, node in nodes.items()}
    return encode_checkpoint(get_configuration(nodes), records, root.ranks.is_writer())


def _create_record(node: Node, is_whole: bool) -> TaskRecord:
    state, world_size = node.state, node.ranks.get_world_size()
    return TaskRecord(
        state.accumulator.state,
        None if is_whole or world_size == 1 else (node.ranks.get_rank(), world_size),
        state.row_count,
        state.shard.dataset_size if isinstance(state, BatchState) and state.shard else None,
        state.hints if isinstance(state, BatchState) else LayoutHints(),
        {name: metric.save_state() for name, metric in node.plan.wrapped_metrics.items()},
        encode_log_state(node.log_state, node.plan.schema),
    )


def load_state(root: Node, stored: Mapping[str, Any]) -> None:
    """Replace the state of all tasks, or raise `ValueError` and change none."""
    checkpoint, nodes = decode_checkpoint(stored), root.walk()
    _require_same_metrics(checkpoint.configuration, get_configuration(nodes), "in the state", "here")
    loaded = {}
    with reporting_damage():
        missing = [path for path, node in nodes.items() if path not in checkpoint.tasks and not node.is_optional]
        require(not missing, f"it has no data for {missing}")
        for path, task in checkpoint.tasks.items():
            node = nodes.get(path) or root.find_parent(path).create_child(path[-1])
            record = decode_task(task, node.plan.schema, checkpoint.version)
            for name, metric in node.plan.wrapped_metrics.items():
                metric.check_saved_state(record.wrapped_states[name])
            loaded[path] = node, record, decode_log_state(record.log_state, node.plan.schema, checkpoint.version)
    states = {path: _adapt_to_rank(record, node) for path, (node, record, _) in loaded.items()}
    root.drain(includes_last_batch=False)
    for path in nodes.keys() - loaded.keys():
        del root.find_parent(path).children[path[-1]]
    for path, (node, record, log_state) in loaded.items():
        node = root.adopt(path) if path else node
        if isinstance(node.state, BatchState):
            node.state.restart(states[path], _count_consumed_rows(record, node.state), record.hints)
        else:
            node.state.restart(states[path])
        activate_log_state(log_state)
        node.set_log_state(log_state if states[path].writer_id == record.state.writer_id else LogState())
        for name, metric in node.plan.wrapped_metrics.items():
            metric.load_state(record.wrapped_states[name])


def _adapt_to_rank(record: TaskRecord, node: Node) -> AccumulatorState:
    state, rank, world_size = record.state, node.ranks.get_rank(), node.ranks.get_world_size()
    if record.shard is None:
        return state
    if world_size == 1:  # One process can read each rank's file, and merge them.
        own = state.get_own_values(node.plan.schema, record.shard[0])
        state = state._replace(synced=own, own=None, unlogged=None, closed_epoch=None, closed_tail={})
        return state._replace(writer_id=create_writer_id())
    if record.shard != (rank, world_size) and (state.local or state.synced):
        raise ValueError(
            f"the state holds the share of rank {record.shard[0]} of {record.shard[1]}, but this is rank {rank} of "
            f"{world_size}. Load each rank's own file, or call sync() before state_dict() to save the whole job"
        )
    return state


def _count_consumed_rows(record: TaskRecord, state: BatchState) -> int:
    if record.shard is not None:
        return record.row_count
    if state.shard is None or record.dataset_size not in (None, state.shard.dataset_size):
        return 0
    return state.shard.count_local_rows(record.state.global_row_count)


def merge_state(root: Node, other: Node) -> None:
    """Add the data that `other` has on this rank, or raise and add none."""
    _require_same_metrics(get_configuration(root.walk()), get_configuration(other.walk()), "here", "in the other")
    nodes, sources = root.drain(False), other.drain(False)
    added = {path: node.state.accumulator.get_own_values(node.ranks.get_rank()) for path, node in sources.items()}
    for path in added.keys() & nodes.keys():
        state = nodes[path].state
        state.check_value_shapes(added[path])
        if isinstance(state, BatchState):
            state.reserve_bytes(count_chunk_bytes(added[path].get(SCORES_KEY, ())))
    for path, values in added.items():
        node, source = nodes.get(path) or root.adopt(path), sources[path]
        for name, metric in node.plan.wrapped_metrics.items():
            metric.metric.merge_state(source.plan.wrapped_metrics[name].metric)
        accumulator = node.state.accumulator
        # Invalid batches that `other` has reported are not reported again.
        unreported = accumulator.state.invalid_batch_count + source.state.accumulator.state.invalid_batch_count
        accumulator.merge(Increment({find_device(values): values}, None, 0, None))
        if get_count(values, INVALID_BATCH_COUNT):
            accumulator.commit(accumulator.state._replace(invalid_batch_count=unreported))


def _require_same_metrics(left: Mapping[str, Any], right: Mapping[str, Any], left_name: str, right_name: str) -> None:
    if left != right:
        raise ValueError(f"the metrics differ: {describe_differences(left, right, left_name, right_name)}")
