"""The confidence intervals in the summary of an epoch."""

import warnings
from collections.abc import Sequence
from typing import Any

from trackmetrics.functional.results import Path, get_metric_path
from trackmetrics.inference.intervals import BootstrapOptions, compute_intervals, explain_missing_state
from trackmetrics.state.snapshot import TaskSnapshot
from trackmetrics.statistics.means import map_value
from trackmetrics.statistics.samples import SAMPLE_COUNTS_KEY


def compute_interval_ends(tasks: Sequence[TaskSnapshot]) -> dict[str, dict[Path, Any]]:
    """Return the values by path under ``"low"`` and ``"high"``.

    A metric without enough state gives a warning, since an error would lose the rest of the epoch's report.
    """
    intervals: dict[Path, Any] = {}
    for task in tasks:
        formulas = {}
        for name, formula in task.plan.formulas.items() if SAMPLE_COUNTS_KEY in task.avg.values else ():
            if reason := explain_missing_state(formula, task.avg):
                message = f"intervals=True leaves out {'/'.join(get_metric_path(task.path, name))!r}, which {reason}"
                warnings.warn(message, RuntimeWarning, skip_file_prefixes=(__file__.rpartition("reporting")[0],))
            else:
                formulas[name] = formula
        for name, interval in compute_intervals(formulas, task.avg, BootstrapOptions()).items():
            intervals[get_metric_path(task.path, name)] = interval
    return {
        "low": map_value(lambda interval: interval.low, intervals),
        "high": map_value(lambda interval: interval.high, intervals),
    }
