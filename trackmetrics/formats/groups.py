"""Checks the stored statistics of groups, for both the ledger and the checkpoint."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from trackmetrics.formats.validation import require
from trackmetrics.inputs.groups import MAX_ID_LENGTH
from trackmetrics.statistics.base import ArrayStatistic
from trackmetrics.statistics.groups import TOTAL_KEY, WEIGHT_KEY, GroupTable
from trackmetrics.statistics.samples import SAMPLE_COUNT, SAMPLE_COUNTS_KEY
from trackmetrics.statistics.schema import Schema

type ArrayDecoder = Callable[[Any, str, tuple[int, ...] | None], np.ndarray]


def validate_ids(ids: np.ndarray) -> np.ndarray:
    is_text = ids.dtype.kind == "U" and ids.itemsize <= 4 * MAX_ID_LENGTH
    require(ids.ndim == 1 and len(ids) and (is_text or ids.dtype == np.int64), "groups has bad ids")
    require((ids[1:] > ids[:-1]).all(), "groups has ids that repeat or are out of order")
    return ids


def decode_table(ids: np.ndarray, stored: Mapping[str, Any], schema: Schema, decode: ArrayDecoder) -> GroupTable:
    """Decode the arrays that `schema` has, and raise `ValueError` for shapes or counts that are impossible."""
    size = len(validate_ids(ids))
    if WEIGHT_KEY in stored and schema.task.kind == "plain":
        totals, weights = decode(stored.get(TOTAL_KEY), "groups", None), decode(stored[WEIGHT_KEY], "groups", (size,))
        require(totals.shape[:1] == (size,) and ((weights >= 0) & (weights < np.inf)).all(), "groups has bad weights")
        return GroupTable(ids, {TOTAL_KEY: totals, WEIGHT_KEY: weights})
    values = {}
    for key, (statistic, _) in schema.collected_entries.items():
        if key in stored and isinstance(statistic, ArrayStatistic):
            values[key] = array = decode(stored[key], f"{key} of groups", (size, *statistic.shape))
            require(not (statistic.is_count and (array < 0).any()), f"{key} of groups holds negative counts")
    require(SAMPLE_COUNTS_KEY in values and values[SAMPLE_COUNTS_KEY][:, SAMPLE_COUNT].all(), "a group has no samples")
    return GroupTable(ids, values)
