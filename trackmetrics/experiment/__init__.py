"""Logging of values that are computed elsewhere, under standard names."""

from trackmetrics.experiment.logger import ExperimentLogger, LogType
from trackmetrics.experiment.mapping import MetricMapping, MetricName

__all__ = ["ExperimentLogger", "LogType", "MetricMapping", "MetricName"]
