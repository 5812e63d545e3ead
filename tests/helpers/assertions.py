"""Comparison of numbers, arrays and nested results."""

import math
from collections.abc import Mapping


def flatten_result(result, path=()):
    """Return each number in nested mappings, sequences and arrays, keyed by its path as a tuple."""
    if isinstance(result, Mapping):
        return {
            key: value for name, child in result.items() for key, value in flatten_result(child, (*path, name)).items()
        }
    if isinstance(result, list | tuple) or getattr(result, "ndim", 0):
        return flatten_result(dict(enumerate(result)), path)
    return {path: float(result)}


def assert_close(actual, expected, tolerance=1e-9, exclude=()):
    """Assert equal structure, and values within an absolute or relative `tolerance`. NaN equals NaN.

    Entries of `expected` with a name of `exclude` in their path must be absent from `actual`.
    """
    actual = flatten_result(actual)
    expected = {path: value for path, value in flatten_result(expected).items() if set(path).isdisjoint(exclude)}
    assert actual.keys() == expected.keys(), f"paths on one side only: {list(actual.keys() ^ expected.keys())[:8]}"
    mismatches = [
        (path, actual[path], value)
        for path, value in expected.items()
        if not math.isclose(actual[path], value, rel_tol=tolerance, abs_tol=tolerance)
        and not (math.isnan(actual[path]) and math.isnan(value))
    ]
    assert not mismatches, f"{len(mismatches)} mismatches of (path, actual, expected): {mismatches[:4]}"
