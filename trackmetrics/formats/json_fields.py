"""Strict JSON, and type checks for the fields of decoded objects."""

import json
import math
import reprlib
from typing import Any

JsonObject = dict[str, Any]


def _convert_array(value: object) -> object:
    if not hasattr(value, "tolist"):
        raise TypeError(f"a {type(value).__name__} cannot be encoded as JSON")
    return value.tolist()


_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False, default=_convert_array).encode


def encode_json(value: object) -> str:
    """Encode `value` as compact, strict JSON. It may contain NumPy values and non-finite floats."""
    try:
        return _encode(value)
    except ValueError:
        return _encode(to_json_types(value))


def to_json_types(value: object) -> Any:
    """Convert NumPy values to Python's, and non-finite floats to "NaN", "Infinity" and "-Infinity"."""
    if hasattr(value, "tolist"):
        return to_json_types(value.tolist())
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, dict):
        return {key: to_json_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_types(item) for item in value]
    return value


def get_field(fields: object, name: str, *types: type | None) -> Any:
    """Return ``fields[name]``, or raise `ValueError` unless it has one of `types`. `None` allows null or absence."""
    if type(fields) is not dict:
        raise ValueError(f"expected an object with the field {name!r}, got {reprlib.repr(fields)}")
    value = fields.get(name)
    if (None if value is None else type(value)) not in types:
        expected = " or ".join(kind.__name__ if kind else "null" for kind in types)
        raise ValueError(f"field {name!r} must be {expected}, got {reprlib.repr(value)}")
    return value


def get_strings(fields: object, name: str) -> list[str]:
    values = get_field(fields, name, list)
    if not all(type(value) is str for value in values):
        raise ValueError(f"field {name!r} must be a list of strings, got {reprlib.repr(values)}")
    return values


def decode_number(value: object) -> int | float:
    if isinstance(value, int | float):
        return value
    if value in ("NaN", "Infinity", "-Infinity"):
        return float(str(value))
    raise ValueError(f"expected a number, got {reprlib.repr(value)}")
