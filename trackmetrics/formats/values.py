"""Statistics and metric values in ledger entries, as plain JSON data. ``docs/ledger.md`` describes the format."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from trackmetrics.formats.groups import decode_table
from trackmetrics.formats.validation import require, validate_values
from trackmetrics.inputs.groups import MAX_ID_LENGTH
from trackmetrics.statistics.base import ArrayStatistic, StatisticValues
from trackmetrics.statistics.groups import GROUPS_KEY, MAX_LEDGER_GROUPS, GroupTables, limit_for_ledger
from trackmetrics.statistics.means import MetricValue, WeightedSum
from trackmetrics.statistics.schema import Schema

_MIN_SPARSE_SIZE = 64
_MAX_CELLS = 1 << 26  # In an array whose shape no statistic fixes.
_NON_FINITE = ("nan", "inf", "-inf")


def encode_statistics(values: StatisticValues) -> dict[str, Any]:
    """Encode the statistics that belong in a ledger."""
    return {
        key: [_encode(value.total), _encode(value.weight)] if isinstance(value, WeightedSum) else _encode(value)
        for key, value in values.items()
    }


def decode_statistics(encoded: Mapping[str, Any], schema: Schema) -> StatisticValues:
    """Decode the statistics that `schema` has, and raise `ValueError` for any that no data could have given."""
    require(isinstance(encoded, dict), "the statistics are not an object")
    values: dict[str, Any] = {}
    for key in encoded.keys() & schema.ledger_keys:
        statistic, stored = schema.entries[key].statistic, encoded[key]
        if isinstance(statistic, ArrayStatistic):
            values[key] = _decode_array(stored, key, statistic.shape)
        elif key == GROUPS_KEY:
            values[key] = _decode_groups(stored, schema)
        else:
            require(isinstance(stored, list) and len(stored) == 2, f"{key} is not a total and a weight")
            values[key] = WeightedSum(_decode(stored[0], key), _decode_number(stored[1], key))
    validate_values(values, schema)
    return values


def _decode_groups(stored: Any, schema: Schema) -> GroupTables:
    match stored:
        case None:
            return GroupTables(())
        case {"ids": list(ids), "values": dict(values)} if len(ids) <= MAX_LEDGER_GROUPS:
            is_text = all(type(one) is str and len(one) <= MAX_ID_LENGTH for one in ids)
            require(is_text or all(type(one) is int for one in ids), "groups has bad ids")
            return GroupTables((decode_table(np.array(ids), values, schema, _decode_array),))
    raise ValueError(f"groups is not a table of at most {MAX_LEDGER_GROUPS} ids")


def encode_results(results: Mapping[str, MetricValue]) -> dict[str, Any]:
    """Encode the values of metrics."""
    return {name: _encode(value) for name, value in results.items()}


def decode_results(encoded: Mapping[str, Any]) -> dict[str, MetricValue]:
    require(isinstance(encoded, dict), "the values of the metrics are not an object")
    return {name: _decode(value, name) for name, value in encoded.items()}


def _encode(value: Any) -> Any:
    if isinstance(value, GroupTables):
        tables = limit_for_ledger(value).tables
        return {"ids": tables[0].ids.tolist(), "values": encode_results(tables[0].values)} if tables else None
    if isinstance(value, dict):
        return {"parts": encode_results(value)}
    if not getattr(value, "ndim", 0):
        return _encode_number(value if type(value) is int else float(value))
    flat, encoded = value.ravel(), {"shape": value.shape}
    if len(flat) >= _MIN_SPARSE_SIZE and 3 * np.count_nonzero(flat) < len(flat):
        indices = flat.nonzero()[0]
        flat, encoded["at"] = flat.take(indices), indices.tolist()
    numbers = flat.tolist()
    if flat.dtype.kind == "i":
        encoded["int"] = numbers
    else:
        encoded["float"] = numbers if math.isfinite(sum(numbers)) else list(map(_encode_number, numbers))
    return encoded


def _encode_number(number: float) -> float | str:
    return number if math.isfinite(number) else str(number)


def _decode(stored: Any, name: str) -> Any:
    if not isinstance(stored, dict):
        return _decode_number(stored, name)
    return decode_results(stored["parts"]) if "parts" in stored else _decode_array(stored, name)


def _decode_number(stored: Any, name: str) -> float:
    require(type(stored) in (int, float) or stored in _NON_FINITE, f"{name} holds a {type(stored).__name__}")
    return float(stored) if isinstance(stored, str) else stored


def _decode_array(stored: Any, name: str, expected_shape: tuple[int, ...] | None = None) -> np.ndarray:
    try:
        shape = tuple(stored["shape"])
        is_integer = "int" in stored
        flat = np.array(stored["int"]) if is_integer else np.array(stored["float"], np.float64)
        indices = np.array(stored["at"]) if "at" in stored else None
        size = math.prod(shape) if all(type(length) is int and length >= 0 for length in shape) else -1
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{name} is not an array: {error!r}") from None
    if size < 0 or (size > _MAX_CELLS if expected_shape is None else shape != expected_shape):
        raise ValueError(
            f"{name} has shape {list(shape)[:8]}, expected {expected_shape or f'at most {_MAX_CELLS} cells'}"
        )
    require(flat.ndim == 1 and (not is_integer or flat.dtype.kind == "i" or not len(flat)), f"{name} has bad numbers")
    if indices is None:
        require(len(flat) == size, f"{name} has {len(flat)} numbers for its {size} cells")
        return flat.reshape(shape)
    array = np.zeros(size, np.int64 if is_integer else np.float64)
    require(indices.shape == flat.shape, f"{name} has not one index for each number")
    if len(indices):
        is_increasing = indices.dtype.kind == "i" and not (indices[1:] <= indices[:-1]).any()
        require(is_increasing and 0 <= indices[0] <= indices[-1] < size, f"{name} has indices out of order or range")
        array[indices] = flat
    return array.reshape(shape)
