"""One method for each kind of record, over any sink."""

import math
import os
from collections.abc import Mapping, Sequence
from enum import StrEnum
from numbers import Real
from typing import Any

from trackmetrics import sinks
from trackmetrics.distributed.transport import RankGroup
from trackmetrics.experiment.figures import create_heatmap, create_image, create_table
from trackmetrics.experiment.mapping import MetricMapping
from trackmetrics.functional.options import validate_option
from trackmetrics.records import Record, Report, Scalars, Summary
from trackmetrics.reporting.keys import join_key
from trackmetrics.reporting.request import resolve_sinks

_GLOBAL_RANKS = RankGroup(distributed=False)


class LogType(StrEnum):
    """How `ExperimentLogger.log_metric` logs a number: as a point of a ``LINE``, or as a ``VALUE`` of the summary.

    >>> LogType("value") is LogType.VALUE
    True
    """

    LINE = "line"
    VALUE = "value"


class ExperimentLogger:
    """Logs numbers, images and tables under ``phase/name``. Only global rank zero writes, and no rank waits.

    Every method takes a `step`. By default it is one past the last step of that name, starting from 0.

    Args:
        experiment: Any sink that `log_to` takes, or a list of them.
        metric_mapping: Replaces a framework's names with standard ones.

    >>> mapping = MetricMapping()
    >>> mapping.add_metric("val", MetricName("accuracy", "top1"))
    >>> logger = ExperimentLogger("runs/named", mapping)
    >>> logger.log_metric("top1", 0.9, phase="val")
    >>> logger.get_log_name("top1", "val")
    'val/accuracy'
    """

    def __init__(self, experiment: Any, metric_mapping: MetricMapping | None = None) -> None:
        if not isinstance(metric_mapping, MetricMapping | None):
            raise TypeError(f"metric_mapping must be a MetricMapping or None, got {metric_mapping!r}")
        self.experiment = experiment
        self.metric_mapping = MetricMapping() if metric_mapping is None else metric_mapping
        self._next_steps: dict[str, int] = {}
        for target in self._get_targets():
            sinks.check(target)

    def log_metric(
        self,
        name: str,
        value: Any,
        log_type: LogType = LogType.LINE,
        phase: str | None = None,
        step: int | None = None,
    ) -> None:
        """Log a number or a tensor of one element, unrounded. NaN and the infinities are left out, and zero is not."""
        if log_type not in tuple(LogType):
            raise ValueError(f"log_type must be LogType.LINE or LogType.VALUE, got {log_type!r}")
        key, number = self.get_log_name(name, phase), _convert_to_float(name, value)
        record = (Scalars if log_type == LogType.LINE else Summary)({key: number})
        self._send(key, [record] if math.isfinite(number) else [], phase, step)

    def log_value(
        self, name: str, value: Any, phase: str | None = None, precision: int = 4, step: int | None = None
    ) -> None:
        """Put a number in the run's summary, rounded to `precision` decimal places."""
        self.log_metric(name, round(_convert_to_float(name, value), precision), LogType.VALUE, phase, step)

    def log_image(
        self, name: str, image_path: str | os.PathLike[str], phase: str | None = None, step: int | None = None
    ) -> None:
        """Log an image file of any format that Pillow reads. Only rank zero needs to have the file."""
        key = self.get_log_name(name, phase)
        self._send(key, [create_image(key, image_path)] if _GLOBAL_RANKS.is_writer() else [], phase, step)

    def log_confusion_matrix(
        self,
        name: str,
        labelmap: Mapping[Any, str] | Sequence[str],
        matrix: Any,
        phase: str | None = None,
        step: int | None = None,
    ) -> None:
        """Log a square matrix with the true class in rows. ``labelmap[i]`` names row and column ``i``.

        Past 100 classes, a table of the most frequent confusions, ``name/confusions``, replaces the heatmap.
        """
        key = self.get_log_name(name, phase)
        self._send(key, [create_heatmap(key, labelmap, matrix)], phase, step)

    def log_table(self, name: str, data: Mapping[Any, Any], phase: str | None = None, step: int | None = None) -> None:
        """Log names and their values, or a matrix given as ``{"data": cells, "rows": names, "columns": names}``.

        A cell that is not finite is left empty, and one that is neither a number nor text becomes text.
        """
        key = self.get_log_name(name, phase)
        self._send(key, [create_table(key, data)], phase, step)

    def get_log_name(self, metric_name: str, phase: str | None = None) -> str:
        """``phase/name``, with the standard name if the phase has one. Without a phase, the name as it is."""
        if not (isinstance(metric_name, str) and metric_name and isinstance(phase, str | None)):
            raise TypeError(f"a name must be text and a phase text or None, got {metric_name!r} and {phase!r}")
        return join_key(phase, self.metric_mapping.get_mapping(phase).get(metric_name, metric_name))

    def _get_targets(self) -> Sequence[Any]:
        return self.experiment if isinstance(self.experiment, list | tuple) else [self.experiment]

    def _send(self, key: str, records: list[Record], phase: str | None, step: int | None) -> None:
        report_step = self._next_steps.get(key, 0) if step is None else validate_option("step", step)
        self._next_steps[key] = report_step + 1
        if records and _GLOBAL_RANKS.is_writer():
            for sink in resolve_sinks(self._get_targets()).values():
                sinks.deliver(sink, Report(report_step, phase, None, records))


def _convert_to_float(name: str, value: Any) -> float:
    number = value.item() if hasattr(value, "item") and math.prod(value.shape) == 1 else value
    if not isinstance(number, Real):
        got = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else repr(value)
        raise TypeError(f"the value of {name!r} must be one number, got {got}")
    return float(number)
