"""Helpers shared by all test directories: seeded data, containers, expected values, assertions and a sink."""

from tests.helpers.assertions import assert_close, flatten_result
from tests.helpers.containers import MODES, make_metrics, save_and_load, treat_cpu_as_accelerator, update_in_batches
from tests.helpers.data import CLASSIFICATION_TASKS, COLUMN_COUNT, TASKS, generate_batch, generate_weights
from tests.helpers.metric_table import (
    ORDER_BASED_METRICS,
    compute_expected_table,
    get_size_option,
    list_metric_specs,
    make_metric_table,
)
from tests.helpers.oracle import Oracle, compute_expected_defaults
from tests.helpers.sinks import RecordingSink

__all__ = [
    "CLASSIFICATION_TASKS",
    "COLUMN_COUNT",
    "MODES",
    "ORDER_BASED_METRICS",
    "TASKS",
    "Oracle",
    "RecordingSink",
    "assert_close",
    "compute_expected_defaults",
    "compute_expected_table",
    "flatten_result",
    "generate_batch",
    "generate_weights",
    "get_size_option",
    "list_metric_specs",
    "make_metric_table",
    "make_metrics",
    "save_and_load",
    "treat_cpu_as_accelerator",
    "update_in_batches",
]
