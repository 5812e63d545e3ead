"""Statistics in a checkpoint, as tensors in plain tuples. ``docs/checkpoints.md`` describes the format."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from trackmetrics.backends import copy_to_host, map_arrays, to_tensor
from trackmetrics.formats.groups import decode_table, validate_ids
from trackmetrics.formats.validation import require, validate_values
from trackmetrics.inputs.batch import Chunk
from trackmetrics.inputs.task import Task
from trackmetrics.statistics.base import ArrayStatistic, Statistic, StatisticValues
from trackmetrics.statistics.bins import MAX_ID, Bins, Histogram, Resolution
from trackmetrics.statistics.counts import Confusion, ConfusionCounts
from trackmetrics.statistics.grid import Grid, JointSketch
from trackmetrics.statistics.groups import (
    GROUP_SCORES_KEY,
    GROUPS_KEY,
    GroupedChunk,
    GroupedChunks,
    GroupScores,
    GroupStatistics,
    GroupTables,
)
from trackmetrics.statistics.means import WeightedSum, convert_to_value, require_same_shape
from trackmetrics.statistics.schema import Schema
from trackmetrics.statistics.scores import Chunks, StoredScores
from trackmetrics.statistics.sketches import RankingSketch, Sketch, SketchValue


def encode_tensors(values: StatisticValues, schema: Schema) -> dict[str, Any]:
    """Return `values` as data that ``torch.load(weights_only=True)`` reads, and that shares no memory with them."""
    encoded = {key: _encode(schema.entries[key].statistic, value) for key, value in copy_to_host(dict(values)).items()}
    return map_arrays(to_tensor, encoded)


def decode_tensors(encoded: Mapping[str, Any], schema: Schema, version: int) -> StatisticValues:
    """Read the statistics of a checkpoint of `version`. Damaged ones raise `ValueError`, `TypeError` or `KeyError`."""
    values = {key: _decode(schema.entries[key].statistic, stored, schema, version) for key, stored in encoded.items()}
    if GROUP_SCORES_KEY in values and (tables := values[GROUPS_KEY].tables):
        ids = np.concatenate([table.ids for table in tables])
        stored_ids = np.concatenate([ids[:0], *(chunk.ids for chunk in values[GROUP_SCORES_KEY].chunks)])
        require(np.isin(stored_ids, ids).all(), "group_scores has ids that groups does not")
    validate_values(values, schema)
    return values


def _encode(statistic: Statistic[Any], value: Any) -> Any:
    if isinstance(statistic, ArrayStatistic):
        return value
    if isinstance(statistic, StoredScores):
        return _encode_chunks(value)
    if isinstance(statistic, Confusion):
        return value.matrix, value.cells, value.weights
    if isinstance(statistic, Sketch):
        return _encode_chunks(value.pending), tuple(map(_encode_table, value.tables))
    if isinstance(statistic, GroupStatistics):
        return tuple((_encode_ids(ids), values) for ids, values in value.tables)
    if isinstance(statistic, GroupScores):
        return tuple((_encode_ids(ids), index, tuple(chunk)) for ids, index, chunk in value.chunks), value.byte_count
    return value.total, value.weight, value.only_value


def _encode_ids(ids: np.ndarray) -> np.ndarray:
    """Return integers as they are, and strings as rows of code points."""
    return ids.view(np.int32).reshape(len(ids), -1) if ids.dtype.kind == "U" else ids


def _decode_ids(stored: Any) -> np.ndarray:
    ids = _decode_array(stored, "groups")
    if ids.ndim == 2:
        require(ids.dtype == np.int32 and ((ids >= 0) & (ids <= sys.maxunicode)).all(), "groups has bad characters")
        ids = ids.view(f"U{ids.shape[1]}")[:, 0]
    return validate_ids(ids)


def _decode_grouped_chunk(stored: Any, task: Task) -> GroupedChunk:
    ids, (chunk,) = _decode_ids(stored[0]), _decode_chunks([stored[2]], task)
    index = _decode_array(stored[1], "group_scores", chunk.labels.shape[-1:])
    require(index.dtype.kind == "i" and ((index >= 0) & (index < len(ids))).all(), "group_scores has a bad index")
    return GroupedChunk(ids, index, chunk)


def _encode_chunks(chunks: Chunks) -> tuple[Any, ...]:
    return tuple((chunk.scores, chunk.labels, chunk.weights) for chunk in chunks)


def _encode_table(table: Histogram | Grid) -> tuple[Any, ...]:
    if isinstance(table, Grid):
        return table.means, table.weights, table.pairs
    bins, resolution = table.bins, table.resolution
    shifts = resolution.column_shifts, resolution.segments, resolution.segment_shifts
    return bins.ids, bins.totals, bins.positives, bins.lows, bins.highs, *shifts


def _decode(statistic: Statistic[Any], stored: Any, schema: Schema, version: int) -> Any:
    task, key = statistic.task, statistic.key
    if isinstance(statistic, GroupStatistics):
        return GroupTables(tuple(decode_table(_decode_ids(ids), table, schema, _decode_array) for ids, table in stored))
    if isinstance(statistic, GroupScores):
        return GroupedChunks(tuple(_decode_grouped_chunk(chunk, task) for chunk in stored[0]), int(stored[1]))
    if isinstance(statistic, ArrayStatistic):
        return _decode_array(stored, key, statistic.shape)
    if isinstance(statistic, StoredScores):
        return _decode_chunks(stored, task)
    if isinstance(statistic, Confusion):
        return _decode_confusion(stored, task.column_count)
    if isinstance(statistic, Sketch):
        pending, tables = stored
        if version == 1:
            tables = () if tables is None else (tables,)
        return SketchValue(
            _decode_chunks(pending, task), tuple(_decode_table(statistic, one, version) for one in tables)
        )
    total, weight, only_value = stored
    weight = weight if type(weight) is int else float(weight)
    total, only_value = (None if part is None else convert_to_value(_to_cpu(part), key) for part in (total, only_value))
    require(total is not None, f"{key} has no total")
    require_same_shape(total, total if only_value is None else only_value)  # type: ignore[arg-type]
    return WeightedSum(total, weight, only_value)  # type: ignore[arg-type]


def _to_cpu(value: Any) -> Any:
    return map_arrays(lambda tensor: _decode_array(tensor, "a mean"), value)


def _decode_array(stored: Any, name: str, shape: tuple[int | None, ...] | None = None) -> np.ndarray:
    """Copy a tensor to the host. ``None`` in `shape` is any length."""
    array = torch.Tensor.numpy(stored, force=True).copy()
    if shape is not None:
        fits = array.ndim == len(shape) and all(size in (None, actual) for size, actual in zip(shape, array.shape))
        require(fits, f"{name} has shape {array.shape}, expected {shape}")
    return array


def _decode_weights(stored: Any, name: str, shape: tuple[int, ...]) -> np.ndarray:
    weights = _decode_array(stored, name, shape)
    require(((weights >= 0) & (weights < np.inf)).all(), f"{name} has negative or infinite counts")
    return weights


def _decode_chunks(stored: Any, task: Task) -> Chunks:
    chunks = []
    for scores, labels, *rest in stored:  # Version 1 has no weights.
        scores = _decode_array(scores, "scores")
        if task.kind == "plain":
            labels = _decode_array(labels, "labels")
            require(scores.shape[-1:] == labels.shape[-1:], "scores and labels differ in length")
        else:
            has_indices = task.kind == "multiclass" and len(scores) == 1
            require(scores.ndim == 2 and (has_indices or len(scores) == task.column_count), "scores have another shape")
            labels = _decode_array(labels, "labels", scores.shape[task.kind == "multiclass" :])
        if task.kind not in ("plain", "regression"):
            lowest = 0 if task.kind == "multiclass" else -1
            require(labels.dtype.kind == "i" and ((labels >= lowest) & (labels < task.class_count)).all(), "bad labels")
        weights_shape = labels.shape[-1:] if task.kind == "plain" else labels.shape
        weights = _decode_weights(rest[0], "weights", weights_shape) if rest and rest[0] is not None else None
        chunks.append(Chunk(scores, labels, weights))
    return tuple(chunks)


def _decode_confusion(stored: Any, size: int) -> ConfusionCounts:
    matrix, cells, *rest = stored  # Version 1 has no weights.
    cells = _decode_array(cells, "confusion", (None,))
    require(cells.dtype.kind == "i" and ((cells >= 0) & (cells <= size * size)).all(), "confusion has bad cells")
    return ConfusionCounts(
        None if matrix is None else _decode_weights(matrix, "confusion", (size, size)),
        cells,
        _decode_weights(rest[0], "confusion", cells.shape) if rest and rest[0] is not None else None,
    )


def _decode_table(sketch: Sketch[Any], stored: Any, version: int) -> Histogram | Grid:
    column_count = sketch.task.column_count
    if isinstance(sketch, JointSketch):
        (means, weights, pairs), shape = stored, (2 * column_count, sketch.bin_count)
        weights = _decode_weights(weights, "grid", shape).astype(np.float64)
        pairs = _decode_weights(pairs, "grid", (column_count, sketch.bin_count, sketch.bin_count))
        return Grid(_decode_array(means, "grid", shape), weights, pairs)
    assert isinstance(sketch, RankingSketch)
    ids = _decode_array(stored[0], "bins", (None,))
    is_in_range = ((ids >= 0) & (ids >> sketch.binning.key_bits < column_count)).all()
    require(is_in_range and (ids[1:] > ids[:-1]).all(), "bins are out of order or range")
    totals, positives = (_decode_weights(part, "bins", ids.shape) for part in stored[1:3])
    require((positives <= totals * (1 + 1e-9)).all(), "bins have more positives than samples")
    bins = Bins(ids, totals, positives, *(_decode_array(part, "bins", ids.shape) for part in stored[3:5]))
    if version == 1:  # It has one shift for each column, a spare one, and none for segments.
        resolution = Resolution(
            _decode_array(stored[5], "bins", (column_count + 1,))[:-1], np.array([MAX_ID]), np.array([0])
        )
    else:
        segments = _decode_array(stored[6], "bins", (None,))
        require(segments[-1] == MAX_ID and (segments[1:] > segments[:-1]).all(), "segments are out of order")
        column_shifts = _decode_array(stored[5], "bins", (column_count,))
        resolution = Resolution(column_shifts, segments, _decode_array(stored[7], "bins", segments.shape))
    shifts = np.concatenate([resolution.column_shifts, resolution.segment_shifts])
    require(((shifts >= 0) & (shifts <= sketch.binning.key_bits)).all(), "bins have shifts out of range")
    return Histogram(bins, resolution)
