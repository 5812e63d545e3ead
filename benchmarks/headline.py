"""The nine workloads whose geometric mean is the headline figure."""

from functools import partial

import danling.metrics as danling_metrics
import sklearn.metrics
import torch
import torchmetrics
from danling.metrics import functional as danling_functional

import trackmetrics as tm
from benchmarks.data import generate_arrays, generate_image_batches, make_data_factory, make_step_data_factory
from benchmarks.default_sets import (
    get_default_set_factories,
    make_danling,
    make_trackmetrics,
)
from benchmarks.measure import Workload
from benchmarks.peers import TorchEvalAdapter, TorchMetricsAdapter, make_epoch_runners, torcheval_metrics
from trackmetrics import functional as F

AUROC_FUNCTIONS = {
    "trackmetrics": F.auroc,
    "torchmetrics": partial(torchmetrics.functional.auroc, task="binary", validate_args=False),
    "torcheval": torcheval_metrics.functional.binary_auroc,
    "DanLing": danling_functional.auroc,
    "scikit-learn": lambda scores, target: sklearn.metrics.roc_auc_score(target.numpy(), scores.numpy()),
}


def make_epoch_workload(name, goal, task, size, column_count=1):
    make_data = make_data_factory(task, size, column_count, min_size=max(64, column_count))
    return Workload(name, goal, make_data, make_epoch_runners(get_default_set_factories(task, column_count)))


def make_one_shot_runners(functions, call_count=1):
    return {
        name: lambda batch, function=function: {"value": [function(*batch) for _ in range(call_count)][-1]}
        for name, function in functions.items()
    }


def get_stream_step_factories(task="multiclass", column_count=10):
    """Return by library a factory of step functions. A step takes a batch, updates, and returns `val` and `avg`."""

    def make_container_step(make_metrics):
        metrics = make_metrics(task, column_count, mode="stream")
        return lambda batch: (metrics.update(*batch), metrics.val, metrics.avg)[1:]

    def make_torchmetrics_step():
        collection = TorchMetricsAdapter.make_default_set(task, column_count, thresholds=200).collection
        return lambda batch: (collection(*batch), collection.compute())

    return {
        "trackmetrics": partial(make_container_step, make_trackmetrics),
        "DanLing": partial(make_container_step, make_danling),
        "torchmetrics": make_torchmetrics_step,
    }


def make_stream_step_workload(description, goal, task, column_count=1):
    def run_steps(make_step, batches):
        run_step = make_step()
        return [run_step(batch)[0] for batch in batches][-1]

    return Workload(
        f"Stream update, val and avg at each of 400 steps, {description}",
        goal,
        make_step_data_factory(400, task, column_count),
        {name: partial(run_steps, factory) for name, factory in get_stream_step_factories(task, column_count).items()},
        approximate=("torchmetrics",),
    )


WORKLOADS = [
    make_epoch_workload("Binary epoch, 1M samples", 8, "binary", 1_000_000),
    make_epoch_workload("10 classes, 205k", 8, "multiclass", 204_800, 10),
    make_epoch_workload("1,000 classes, 25.6k", 40, "multiclass", 25_600, 1000),
    make_epoch_workload("100 labels, 51k", 15, "multilabel", 51_200, 100),
    make_epoch_workload("Regression, 1M", 8, "regression", 1_000_000),
    Workload(
        "Segmentation IoU, 21 classes, 2M pixels",
        10,
        lambda scale: generate_image_batches(max(1, int(32 * scale))),
        make_epoch_runners(
            {
                "trackmetrics": lambda: tm.multiclass_metrics(21, F.multiclass_iou(21)),
                "torchmetrics": lambda: TorchMetricsAdapter(
                    {"iou": torchmetrics.JaccardIndex("multiclass", num_classes=21, validate_args=False)}
                ),
                "DanLing": lambda: danling_metrics.multiclass_metrics(
                    21, "macro", danling_functional.multiclass_iou(21)
                ),
            }
        ),
    ),
    Workload(
        "Binned AUPRC, 51k x 100, 100 thresholds",
        8,
        make_data_factory("multilabel", 51_200, 100),
        make_epoch_runners(
            {
                "trackmetrics": lambda: tm.multilabel_metrics(100, F.binned_auprc(name="auprc")),
                "torchmetrics": lambda: TorchMetricsAdapter(
                    {"auprc": torchmetrics.AveragePrecision("multilabel", 100, num_labels=100, validate_args=False)}
                ),
                "torcheval": lambda: TorchEvalAdapter(
                    {"auprc": torcheval_metrics.MultilabelBinnedAUPRC(num_labels=100, optimization="memory")}
                ),
            }
        ),
    ),
    Workload(
        "One-shot AUROC, 5M",
        5,
        lambda scale: tuple(map(torch.from_numpy, generate_arrays("binary", int(5_000_000 * scale)))),
        make_one_shot_runners(AUROC_FUNCTIONS),
    ),
    make_stream_step_workload("10 classes", 6, "multiclass", 10),
]
