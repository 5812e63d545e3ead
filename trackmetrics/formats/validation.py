"""Checks that stored statistics could have come from real data."""

import math

from trackmetrics.statistics.base import ArrayStatistic, StatisticValues
from trackmetrics.statistics.means import WeightedSum
from trackmetrics.statistics.samples import SAMPLE_COUNTS_KEY, compute_total_weights
from trackmetrics.statistics.schema import Schema


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def validate_values(values: StatisticValues, schema: Schema) -> None:
    """Raise `ValueError` for impossible counts or weights. The shapes must have been checked."""
    arrays = {key: value for key, value in values.items() if isinstance(schema.entries[key].statistic, ArrayStatistic)}
    if arrays:
        require(SAMPLE_COUNTS_KEY in values, f"{SAMPLE_COUNTS_KEY} is missing")
        target_weights = compute_total_weights(values, schema.task.target_count)[1]
    for key, value in values.items():
        statistic = schema.entries[key].statistic
        if isinstance(statistic, ArrayStatistic):
            require(statistic.is_plausible(value, target_weights), f"{key} holds counts or sums that are impossible")
        elif isinstance(value, WeightedSum):
            require(0 <= value.weight < math.inf, f"{key} has the weight {value.weight}")
