"""Each library's default set of metrics."""

from functools import partial

import danling.metrics as danling_metrics
from danling.metrics import functional as danling_functional

import trackmetrics as tm
from benchmarks.peers import TorchEvalAdapter, TorchMetricsAdapter


def make_trackmetrics(task, column_count, **options):
    return tm.METRICS.build(task, *([] if task == "binary" else [column_count]), **options)


def make_danling(task, column_count, **options):
    if task == "multiclass":  # DanLing's default accuracy is the mean recall.
        options["acc"] = danling_functional.multiclass_accuracy(column_count, average="micro")
    return getattr(danling_metrics, f"{task}_metrics")(*([] if task == "binary" else [column_count]), **options)


def get_default_set_factories(task, column_count):
    factories = {
        "trackmetrics": make_trackmetrics,
        "torchmetrics": TorchMetricsAdapter.make_default_set,
        "DanLing": make_danling,
    }
    if task in ("binary", "multiclass"):
        factories["torcheval"] = TorchEvalAdapter.make_default_set
    return {name: partial(factory, task, column_count) for name, factory in factories.items()}
