"""A meter's update with one value for each sample, and the groups of those samples."""

import math
from typing import Any

import numpy as np
import torch

from trackmetrics.backends import Array, find_device, get_backend, get_device, is_array, move_arrays
from trackmetrics.state.grouping import defer_call
from trackmetrics.statistics.base import StatisticValues
from trackmetrics.statistics.groups import GROUPS_KEY, TOTAL_KEY, WEIGHT_KEY, GroupTables, merge_rows
from trackmetrics.statistics.means import WeightedSum, convert_to_value


@np.errstate(invalid="ignore")
def reduce_grouped_values(
    value: object, n: object, ids: Array, is_total: bool, device: torch.device | None
) -> tuple[WeightedSum, torch.device | None, StatisticValues]:
    """Return the sum of an update whose `value` starts with the axes of `ids`, its device, and its groups."""
    values: Any = convert_to_value(value, "value")
    weights: Any = convert_to_value(1.0 if n is None else n, "n")
    if isinstance(values, dict) or isinstance(weights, dict):
        raise ValueError("groups takes a value that is a number or a tensor, got a mapping; use AverageMeters")
    values, weights = (part if is_array(part) else np.array(part) for part in (values, weights))
    shape = tuple(ids.shape)
    if tuple(values.shape[: len(shape)]) != shape:
        raise ValueError(
            f"groups has shape {shape}, but value has {tuple(values.shape)}; pass one value for each id, such as a "
            'loss with reduction="none", or a single id for the whole update'
        )
    if tuple(weights.shape) not in ((), shape):
        raise ValueError(f"n has shape {tuple(weights.shape)}, but it must be a number or have that of groups {shape}")
    if not get_device(weights) and not ((weights >= 0) & (weights < math.inf)).all():
        raise ValueError(f"n must hold numbers of samples, or weights, from 0; got {n!r}")
    if device := device or find_device((values, weights, ids)):
        values, weights = move_arrays((values, weights), device)
    backend, ids, value_shape = get_backend(values), ids.reshape(-1), values.shape[len(shape) :]
    weights = backend.broadcast_to(weights.reshape(-1), (len(ids),))
    values, factors = values.reshape(len(ids), *value_shape), weights.reshape(-1, *[1] * len(value_shape))
    # A sum over no samples may still be a number, but not NaN.
    is_counted = (factors > 0) | (abs(values) < math.inf) if is_total else factors > 0
    totals = backend.where(is_counted, values if is_total else values * factors, 0.0)
    total, weight = totals.sum(0), weights.sum(0)
    if device:
        return WeightedSum(total, weight), device, defer_call(_create_table, ids, totals, weights + 0)
    weighted_sum = WeightedSum(total if value_shape else float(total), float(weight))
    return weighted_sum, None, _create_table(ids, totals, weights)


def _create_table(ids: np.ndarray, totals: np.ndarray, weights: np.ndarray) -> StatisticValues:
    kept = ((weights > 0) | (totals != 0).any(tuple(range(1, totals.ndim)))).nonzero()[0]
    table = merge_rows(ids.take(kept), {TOTAL_KEY: totals.take(kept, 0), WEIGHT_KEY: weights.take(kept)})
    return {GROUPS_KEY: GroupTables((table,))} if len(kept) else {}
