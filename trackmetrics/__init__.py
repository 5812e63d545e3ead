"""PyTorch metrics that are exact over batches, ranks and restarts, logged to any tracker in one call."""

from trackmetrics import functional, records, sinks
from trackmetrics.analysis.replay import replay
from trackmetrics.analysis.runs import read_history
from trackmetrics.containers.comparison import compare_metrics
from trackmetrics.containers.counters import SumMeter, ThroughputMeter
from trackmetrics.containers.factories import (
    METRICS,
    binary_metrics,
    multiclass_metrics,
    multilabel_metrics,
    regression_metrics,
)
from trackmetrics.containers.meters import AverageMeter, AverageMeters
from trackmetrics.containers.metrics import GlobalMetrics, MetricMeter, Metrics, StreamMetrics
from trackmetrics.containers.multitask import MultiTaskMetrics
from trackmetrics.experiment import ExperimentLogger, LogType, MetricMapping, MetricName
from trackmetrics.functional import MetricFunc, MetricState
from trackmetrics.functional.results import Result
from trackmetrics.history.selection import LedgerGapError
from trackmetrics.sinks import flush

# Importing torchmetrics takes a second or more.
lazy from trackmetrics.containers.torchmetric import FPR95, FPRx, MultilabelBinnedAUPRC, as_torchmetric

__version__ = "0.2.0"
__all__ = [
    "FPR95",
    "METRICS",
    "AverageMeter",
    "AverageMeters",
    "ExperimentLogger",
    "FPRx",
    "GlobalMetrics",
    "LedgerGapError",
    "LogType",
    "MetricFunc",
    "MetricMapping",
    "MetricMeter",
    "MetricName",
    "MetricState",
    "Metrics",
    "MultiTaskMetrics",
    "MultilabelBinnedAUPRC",
    "Result",
    "StreamMetrics",
    "SumMeter",
    "ThroughputMeter",
    "as_torchmetric",
    "binary_metrics",
    "compare_metrics",
    "flush",
    "functional",
    "multiclass_metrics",
    "multilabel_metrics",
    "read_history",
    "records",
    "regression_metrics",
    "replay",
    "sinks",
]
