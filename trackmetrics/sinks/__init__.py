"""Destinations for records: W&B, MLflow, TensorBoard, a directory, or a `Sink` of your own.

No tracker is imported until a sink for it is used.
"""

from trackmetrics.delivery.lifecycle import deliver, flush
from trackmetrics.delivery.sink import Sink, SinkError, SinkWarning
from trackmetrics.sinks.directory import FolderSink
from trackmetrics.sinks.mlflow import MLflowSink
from trackmetrics.sinks.registry import check, resolve
from trackmetrics.sinks.sources import read_ledger
from trackmetrics.sinks.tensorboard import TensorBoardSink
from trackmetrics.sinks.transfer import push
from trackmetrics.sinks.wandb import WandbSink

__all__ = [
    "FolderSink",
    "MLflowSink",
    "Sink",
    "SinkError",
    "SinkWarning",
    "TensorBoardSink",
    "WandbSink",
    "check",
    "deliver",
    "flush",
    "push",
    "read_ledger",
    "resolve",
]
