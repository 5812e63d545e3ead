"""A container's state as plain data and tensors. ``docs/checkpoints.md`` describes the format."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from trackmetrics.formats.specification import normalize_spec
from trackmetrics.formats.tensors import decode_tensors, encode_tensors
from trackmetrics.formats.validation import require
from trackmetrics.functional.results import Path
from trackmetrics.inputs.layout import LayoutHints
from trackmetrics.state.accumulator import AccumulatorState, ClosedEpoch
from trackmetrics.statistics.base import StatisticValues
from trackmetrics.statistics.schema import Schema

VERSION = 2


class Checkpoint(NamedTuple):
    """The specification of each task by its joined path, and each task's encoded record."""

    version: int
    configuration: Mapping[str, Any]
    tasks: Mapping[Path, Mapping[str, Any]]


class TaskRecord(NamedTuple):
    """What a checkpoint holds of one task.

    Attributes:
        shard: The rank and the world size, if it holds only that rank's part of the data.
        row_count, dataset_size: The rows that this rank has taken from its sampler, and the size of its dataset.
        wrapped_states: The states of wrapped torchmetrics, by name.
        log_state: What reporting has encoded.
    """

    state: AccumulatorState
    shard: tuple[int, int] | None
    row_count: int
    dataset_size: int | None
    hints: LayoutHints
    wrapped_states: Mapping[str, Any]
    log_state: Any


def encode_checkpoint(
    configuration: Mapping[str, Any], tasks: Mapping[Path, Mapping[str, Any]], is_writer: bool
) -> dict[str, Any]:
    """``torch.distributed.checkpoint`` restores only the keys that an empty container has, but a tuple whole.

    Of a key that several ranks have, it saves any one rank's value. So the writer's logs have a key of their own.
    """
    records = {json.dumps(path): task for path, task in tasks.items()}
    writer_logs = {}
    if is_writer:
        writer_logs["writer_logs"] = ({path: (task["writer"], task["log"]) for path, task in records.items()},)
        records = {path: {**task, "log": task["log"] | {"pending_reports": {}}} for path, task in records.items()}
    body = {"configuration": json.loads(json.dumps(configuration)), "tasks": records}
    return {"version": VERSION, "state": (body,), **writer_logs}


def decode_checkpoint(stored: object) -> Checkpoint:
    if not isinstance(stored, Mapping) or "version" not in stored or not stored.keys() & {"state", "stores"}:
        found = list(stored)[:8] if isinstance(stored, Mapping) else type(stored).__name__
        raise ValueError(f"load_state_dict takes what state_dict() returned, got {found}")
    if (version := stored["version"]) not in (1, VERSION):
        raise ValueError(
            f"the state has version {version!r}, and this release reads up to {VERSION}; upgrade trackmetrics"
        )
    with reporting_damage():
        body = stored if version == 1 else stored["state"][0]
        configuration = {name: normalize_spec(spec) for name, spec in body["configuration"].items()}
        tasks = {tuple(json.loads(path)): task for path, task in body["stores" if version == 1 else "tasks"].items()}
        for name, (writer_id, log) in stored.get("writer_logs", ({},))[0].items():
            # After a partial load of a checkpoint that lacks the key, it still holds the new container's own logs.
            if (task := tasks.get(path := tuple(json.loads(name)))) and task["writer"] == writer_id:
                tasks[path] = {**task, "log": log}
        return Checkpoint(version, configuration, tasks)


@contextmanager
def reporting_damage() -> Iterator[None]:
    """Turn the errors of reading malformed data into one `ValueError`."""
    try:
        yield
    except (ValueError, KeyError, TypeError, IndexError, AttributeError) as error:
        raise ValueError(f"the state is damaged: {error if type(error) is ValueError else repr(error)}") from error


def encode_task(record: TaskRecord, schema: Schema) -> dict[str, Any]:
    def encode(values: StatisticValues | None) -> dict[str, Any] | None:
        return None if values is None else encode_tensors(values, schema)

    state, closed = record.state, record.state.closed_epoch
    encoded = {
        "writer": state.writer_id,
        "resets": state.reset_index,
        "epoch": state.epoch,
        "syncs": state.sync_count,
        "updates": state.update_count,
        "global_rows": state.global_row_count,
        "invalid_batches": state.invalid_batch_count,
        "full_pass_size": state.full_pass_size,
        "synced": encode(state.synced),
        "unlogged": encode(state.unlogged),
        "last_batch": encode(state.last_batch),
        "synced_last_batch": encode(state.synced_last_batch),
        "closed_epoch": closed
        and (closed.reset_index, closed.epoch, closed.update_count, encode(closed.total), encode(closed.unlogged)),
        "dataset_size": record.dataset_size,
        "hints": (record.hints.class_axis, record.hints.is_one_hot, record.hints.has_logit_pairs),
        "wrapped": dict(record.wrapped_states),
        "log": record.log_state,
        "shard": record.shard,
    }
    if record.shard is None:
        return encoded
    return encoded | {
        "local": encode(state.local),
        "own": encode(state.merge_own_parts(schema).own),
        "closed_tail": encode(state.closed_tail),
        "local_updates": state.local_update_count,
        "rows": record.row_count,
        "has_new_batch": state.has_new_batch,
    }


def decode_task(stored: Mapping[str, Any], schema: Schema, version: int) -> TaskRecord:
    """Read one task's record, inside `reporting_damage`."""
    stored = _migrate_version_1(stored) if version == 1 else stored

    def decode(encoded: Mapping[str, Any]) -> StatisticValues:
        return decode_tensors(encoded, schema, version)

    closed, shard = stored["closed_epoch"], stored["shard"] and tuple(map(_decode_count, stored["shard"]))
    require(isinstance(stored["writer"], str), "writer is not a string")
    state = AccumulatorState(
        writer_id=stored["writer"],
        reset_index=_decode_count(stored["resets"]),
        epoch=_decode_count(stored["epoch"]),
        sync_count=_decode_count(stored["syncs"]),
        update_count=_decode_count(stored["updates"]),
        global_row_count=_decode_count(stored["global_rows"]),
        invalid_batch_count=_decode_count(stored["invalid_batches"]),
        full_pass_size=_decode_count(stored["full_pass_size"]),
        synced=decode(stored["synced"]),
        unlogged=None if stored["unlogged"] is None else decode(stored["unlogged"]),
        last_batch=decode(stored["last_batch"]),
        synced_last_batch=decode(stored["synced_last_batch"]),
        closed_epoch=closed and ClosedEpoch._make([*map(_decode_count, closed[:3]), *map(decode, closed[3:])]),
    )
    if shard:
        require(len(shard) == 2 and shard[0] < shard[1], f"the shard is {shard}")
        state = state._replace(
            local=decode(stored["local"]),
            own=None if stored["own"] is None else decode(stored["own"]),
            closed_tail=decode(stored["closed_tail"]) if closed else {},
            local_update_count=_decode_count(stored["local_updates"]),
            has_new_batch=bool(stored["has_new_batch"]),
        )
    hints, dataset_size = LayoutHints(*stored["hints"]), stored["dataset_size"]
    require(all(isinstance(value, int | None) for value in (*hints, dataset_size)), "hints are not integers")
    row_count = _decode_count(stored["rows"]) if shard else 0
    return TaskRecord(state, shard or None, row_count, dataset_size, hints, stored["wrapped"], stored["log"])


def _decode_count(stored: object) -> int:
    if type(stored) is not int or stored < 0:
        raise ValueError(f"{stored!r} is not a count")
    return stored


def _migrate_version_1(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Rename the fields of version 1. Its ``journal`` has merged all synced data, and reporting migrates that."""
    journal = stored["journal"]
    migrated = {
        "writer": journal["writer"],
        "resets": stored["span"],
        "epoch": stored["epoch"],
        "syncs": stored["syncs"],
        "updates": stored["clock"],
        "global_rows": stored["all_rows"],
        "invalid_batches": 0,
        "full_pass_size": journal["costly_at"],
        "synced": stored["shared"],
        "unlogged": {} if journal["logged"] else None,
        "last_batch": stored["last"],
        "synced_last_batch": stored["joint_last"],
        "closed_epoch": None,
        "dataset_size": stored["dataset"],
        "hints": (stored["class_axis"],),
        "wrapped": stored["wrapped"],
        "log": journal,
        "shard": stored["share"],
    }
    if not stored["share"]:
        return migrated
    migrated |= {"local": stored["delta"], "own": stored["mine"], "closed_tail": {}, "local_updates": stored["ticks"]}
    migrated |= {"rows": stored["rows"], "has_new_batch": stored["fresh"]}
    # Every rank has the same logged epochs, but only some may have data of the last one that was not synced.
    if (span := next((span for span in reversed(journal["past"]) if span["logged"]), None)) and not journal["logged"]:
        migrated["closed_epoch"] = span["number"], span["epoch"], span["clock"], span["total"], {}
        migrated["closed_tail"] = stored["closed"].get(span["number"], (0, {}))[1]
    return migrated
