"""Sizes that training brings and the headline lacks: vocabularies, a thousand classes logged per step, many tasks."""

import itertools
import tempfile
import time
from functools import partial

import danling.metrics as danling_metrics
import torchmetrics
from danling.metrics import functional as danling_functional
from torch.utils.tensorboard import SummaryWriter

import trackmetrics as tm
from benchmarks import handwritten
from benchmarks.data import generate_arrays, make_data_factory, make_step_data_factory, split_batches
from benchmarks.default_sets import make_trackmetrics
from benchmarks.headline import (
    AUROC_FUNCTIONS,
    get_stream_step_factories,
    make_epoch_workload,
    make_one_shot_runners,
    make_stream_step_workload,
)
from benchmarks.measure import Workload
from benchmarks.peers import TorchEvalAdapter, TorchMetricsAdapter, make_epoch_runners, torcheval_metrics
from trackmetrics import functional as F

VOCABULARY_SIZE, TOP_K_CLASS_COUNT = 32_000, 800
_run_indices = itertools.count()


def make_trackmetrics_logger(class_count, mode, writer):
    metrics = make_trackmetrics("multiclass", class_count, mode=mode)
    return lambda batch, step: (metrics.update(*batch), metrics.log_to(writer, step=step, phase="train"))


def make_peer_logger(make_step, writer):
    run_step = make_step()

    def log_step(batch, step):
        for view, values in zip(("val", "avg"), run_step(batch)):
            for key, value in values.items():
                writer.add_scalar(f"train/{key}/{view}", float(value), step)

    return log_step


def time_logged_steps(make_logger, batches):
    with tempfile.TemporaryDirectory() as directory, SummaryWriter(directory) as writer:
        log_step, start = make_logger(writer), time.perf_counter()
        for step, batch in enumerate(batches):
            log_step(batch, step)
        seconds = time.perf_counter() - start
        tm.flush()
    return {"seconds": seconds}


def make_task_data_factory(task_count, step_count):
    """Return a function from a scale factor to `step_count` updates, each with its own batch for every task."""

    def make_updates(scale):
        names = [f"task{index}" for index in range(max(1, int(task_count * scale)))]
        batches = split_batches(*generate_arrays("binary", 128 * len(names) * step_count), 128)
        return [dict(zip(names, step_batches)) for step_batches in itertools.batched(batches, len(names), strict=True)]

    return make_updates


def time_logged_tasks(updates, epoch_end=False):
    """Time all steps, or with `epoch_end` only how long the closing call blocks the training loop."""
    metrics = tm.MultiTaskMetrics({name: tm.binary_metrics() for name in updates[0]})
    phase = f"run{next(_run_indices)}"  # Figures equal to an earlier run's would come from a cache.
    with tempfile.TemporaryDirectory() as directory:
        start = time.perf_counter()
        for update in updates:
            metrics.update(update)
            metrics.log_to(directory, phase=phase)
        if epoch_end:
            start = time.perf_counter()
            metrics.log_to(directory, phase=phase, epoch_end=True)
        seconds = time.perf_counter() - start
        tm.flush()
    return {"seconds": seconds}


WORKLOADS = [
    Workload(
        "Log loss and accuracy, 2,048 tokens x 32,000 classes",
        2,
        make_data_factory("multiclass", 2048, VOCABULARY_SIZE, batch_size=512, min_size=8),
        make_epoch_runners({"trackmetrics": lambda: tm.multiclass_metrics(VOCABULARY_SIZE, F.log_loss(), F.Accuracy())})
        | {"torch": handwritten.evaluate_language_model},
    ),
    Workload(
        "Top-5 accuracy, 800 classes, 25.6k",
        1,
        make_data_factory("multiclass", 25_600, TOP_K_CLASS_COUNT),
        make_epoch_runners(
            {
                "trackmetrics": lambda: tm.multiclass_metrics(TOP_K_CLASS_COUNT, F.Accuracy(k=5, name="top5")),
                "DanLing": lambda: danling_metrics.multiclass_metrics(
                    TOP_K_CLASS_COUNT, "macro", danling_functional.multiclass_accuracy(TOP_K_CLASS_COUNT, "micro", 5)
                ),
                "torchmetrics": lambda: TorchMetricsAdapter(
                    {
                        "top5": torchmetrics.Accuracy(
                            "multiclass", num_classes=TOP_K_CLASS_COUNT, top_k=5, validate_args=False
                        )
                    }
                ),
                "torcheval": lambda: TorchEvalAdapter({"top5": torcheval_metrics.MulticlassAccuracy(k=5)}),
            }
        )
        | {"torch": handwritten.evaluate_top_k},
    ),
    Workload(
        "200 one-shot AUROCs of 130 samples",
        1,
        lambda scale: split_batches(*generate_arrays("binary", 130))[0],
        make_one_shot_runners(
            AUROC_FUNCTIONS | {"torch": lambda *batch: handwritten.evaluate_ranking([batch])["auroc"]}, 200
        ),
    ),
    make_stream_step_workload("13 classes", 6, "multiclass", 13),
    make_stream_step_workload("binary", 3, "binary"),
    Workload(
        "400 stream steps logged to TensorBoard, 13 classes",
        10,
        make_step_data_factory(400, column_count=13),
        {
            name: partial(time_logged_steps, partial(make_peer_logger, make_step))
            for name, make_step in get_stream_step_factories(column_count=13).items()
        }
        | {"trackmetrics": partial(time_logged_steps, partial(make_trackmetrics_logger, 13, "stream"))},
    ),
    *(
        Workload(
            f"200 {mode} steps logged to TensorBoard, 1,000 classes, batch 128",
            4,
            make_step_data_factory(200, column_count=1000, batch_size=128),
            {"trackmetrics": partial(time_logged_steps, partial(make_trackmetrics_logger, 1000, mode))},
        )
        for mode in ("global", "stream")
    ),
    make_epoch_workload("900 classes, 23k", 40, "multiclass", 23_040, 900),
    Workload(
        "5 logged steps of 500 binary tasks", 1, make_task_data_factory(500, 5), {"trackmetrics": time_logged_tasks}
    ),
    Workload(
        "epoch_end with the figures of 20 binary tasks, until it returns",
        1,
        make_task_data_factory(20, 5),
        {"trackmetrics": partial(time_logged_tasks, epoch_end=True)},
    ),
]
