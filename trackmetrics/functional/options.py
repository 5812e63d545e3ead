"""The options of descriptors and containers, each validated in one place."""

import math
import numbers
import operator
from collections.abc import Callable, Mapping
from typing import Any

from trackmetrics.inputs.task import CLASSIFICATION_KINDS

UNSET = sentinel("UNSET")  # The default of an option for which None is a value.

type _Converter = Callable[[Any], Any]


def _make_integer_converter(minimum: float = -math.inf, maximum: float = math.inf) -> Callable[[Any], int]:
    def convert(value: Any) -> int:
        value = value.item() if hasattr(value, "item") else value
        if isinstance(value, bool) or not minimum <= value <= maximum:
            raise ValueError
        return int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)

    return convert


def _make_range_converter(low: float, high: float) -> Callable[[Any], float]:
    def convert(value: Any) -> float:
        value = value.item() if hasattr(value, "item") else value
        if not isinstance(value, numbers.Real) or not low <= float(value) <= high:
            raise ValueError
        return float(value)

    return convert


def _make_choice_converter(*choices: object) -> _Converter:
    return lambda value: choices[choices.index(value)]


def _allow_none(convert: _Converter) -> _Converter:
    return lambda value: None if value is None else convert(value)


def _convert_average(value: object) -> str | None:
    return _make_choice_converter("macro", "micro", "weighted", None)(None if value == "none" else value)


def _convert_classes(value: Any) -> tuple[int | str, ...]:
    classes = tuple(str(item) if isinstance(item, str) else _make_integer_converter(0)(item) for item in value)
    if isinstance(value, str) or not classes or len(set(classes)) < len(classes):
        raise ValueError
    return classes


def _convert_zero_division(value: Any) -> float:
    number = float(value)
    return math.nan if math.isnan(number) else _make_choice_converter(0.0, 1.0)(number)


def _convert_threshold(value: Any) -> float | tuple[float, ...]:
    convert = _make_range_converter(0, 1)
    value = value.tolist() if hasattr(value, "tolist") else value
    thresholds = tuple(map(convert, value if isinstance(value, list | tuple) and value else [value]))
    return thresholds if len(thresholds) > 1 else thresholds[0]


def _convert_thresholds(value: Any) -> tuple[float, ...]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, int | float):
        count = _make_integer_converter(2)(value)
        return tuple(index / (count - 1) for index in range(count))
    thresholds = tuple(map(_make_range_converter(0, 1), value))
    if thresholds[:1] != (0,) or thresholds[-1] != 1 or sorted(thresholds) != list(thresholds):
        raise ValueError
    return thresholds


_POSITIVE_INTEGER = _make_integer_converter(1), "a whole number from 1"
_OPTIONAL_INDEX = _allow_none(_make_integer_converter(0)), "a whole number from 0"
_RULES: Mapping[str, tuple[_Converter, str]] = {
    "task": (
        _make_choice_converter(*CLASSIFICATION_KINDS, "regression"),
        "'binary', 'multiclass', 'multilabel' or 'regression'",
    ),
    "num_classes": (_make_integer_converter(2), "a whole number from 2 (for one score per sample, use binary metrics)"),
    "num_labels": _POSITIVE_INTEGER,
    "num_outputs": _POSITIVE_INTEGER,
    "ignore_index": (_allow_none(_make_integer_converter()), "a whole number or None"),
    "from_logits": (_make_choice_converter(None, False, True), "True, False or None"),
    "ignore_nan": (_make_choice_converter(False, True), "True or False"),
    "class_dim": (_allow_none(_make_integer_converter()), "an axis or None"),
    "threshold": (_convert_threshold, "a probability from 0 to 1, also for logits, or a list of one for each label"),
    "thresholds": (_convert_thresholds, "a count from 2, or a flat, sorted list that starts at 0 and ends at 1"),
    "average": (_convert_average, "'macro', 'micro', 'weighted', 'none' or None"),
    "classes": (_allow_none(_convert_classes), "a list of distinct class indices or names"),
    "zero_division": (_convert_zero_division, "0, 1 or NaN"),
    "k": _POSITIVE_INTEGER,
    "beta": (_make_range_converter(1e-100, 1e100), "a positive number"),
    "recall_level": (_make_range_converter(0, 1), "between 0 and 1"),
    "level": (_make_range_converter(0, 1), "between 0 and 1"),
    "store_scores": (_make_choice_converter(False, True), "True or False"),
    "resample_count": (_make_integer_converter(2, 10**6), "a whole number from 2 to 1,000,000"),
    "seed": (_make_integer_converter(0), "a whole number from 0"),
    "pos_label": (_make_choice_converter(0, 1), "0 or 1"),
    "bins": _POSITIVE_INTEGER,
    "optimization": (_make_choice_converter("vectorized", "memory"), "'vectorized' or 'memory'"),
    "multioutput": (
        _make_choice_converter("uniform_average", "raw_values", "variance_weighted"),
        "'uniform_average', 'raw_values' or 'variance_weighted'",
    ),
    "step": _OPTIONAL_INDEX,
    "epoch": _OPTIONAL_INDEX,
    "max_stored_bytes": (_allow_none(_make_range_converter(1, math.inf)), "a positive number"),
    "timeout": (_allow_none(_make_range_converter(1e-3, 1e9)), "a positive number of seconds"),
}
_UNSET_BY_NONE = ("task", "num_classes", "num_labels", "num_outputs", "threshold", "from_logits", "zero_division")


def validate_option(name: str, value: Any) -> Any:
    """Return the value of the option `name` as immutable plain data, or raise `ValueError`."""
    if name not in _RULES:  # An option of a user's formula.
        return value.tolist() if hasattr(value, "tolist") else value
    convert, expected = _RULES[name]
    try:
        return convert(value)
    except TypeError, ValueError, RuntimeError:
        raise ValueError(f"{name} must be {expected}, got {value!r}") from None


def validate_options(options: Mapping[str, object]) -> dict[str, Any]:
    """Validate `options`, and drop those that were left unset."""
    return {
        name: validate_option(name, value)
        for name, value in options.items()
        if value is not UNSET and not (value is None and name in _UNSET_BY_NONE)
    }
