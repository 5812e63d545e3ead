"""Every other interface. The goal is to be slower than no peer."""

import compileall
import io
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import danling.metrics as danling_metrics
import matplotlib.pyplot as plt
import numpy as np
import torch
import torchmetrics

import trackmetrics as tm
from benchmarks.data import generate_arrays, generate_token_arrays, make_data_factory, split_batches
from benchmarks.default_sets import get_default_set_factories, make_danling, make_trackmetrics
from benchmarks.headline import make_one_shot_runners
from benchmarks.measure import Workload
from benchmarks.peers import TorchEvalAdapter, TorchMetricsAdapter, make_epoch_runners, torcheval_metrics
from trackmetrics import functional as F


def make_transformed_epoch_workload(
    name, task, size, column_count=1, batch_size=256, transform=lambda input: input, approximate=()
):
    def make_data(scale):
        input, target = generate_arrays(task, max(2, int(size * scale)), column_count)
        return split_batches(transform(input), target, batch_size)

    return Workload(name, 1, make_data, make_epoch_runners(get_default_set_factories(task, column_count)), approximate)


def make_bfloat16_runner(run):
    def run_converted(data):
        data = [(input.bfloat16(), target) for input, target in data]
        start = time.perf_counter()
        return dict(run(data)) | {"seconds": time.perf_counter() - start}

    return run_converted


def make_step_reader(make_metrics, task):
    def run(data):
        metrics = make_metrics(task, 1, mode="stream")
        return [(metrics.update(*batch), metrics.val, metrics.avg) for batch in data][-1][1]

    return run


def generate_ragged_batches(scale):
    input, target = generate_token_arrays(max(32, int(2048 * scale)), 9)
    lengths = (target >= 0).sum(1)
    rows = [[torch.from_numpy(row[:length]) for row, length in zip(array, lengths)] for array in (input, target)]
    return [(rows[0][start : start + 32], rows[1][start : start + 32]) for start in range(0, len(target), 32)]


def flatten_tokens(input, target):
    if isinstance(input, list):
        input, target = torch.cat(input), torch.cat(target)
    return input.flatten(0, -2), target.flatten()


TAGGING_FACTORIES = {
    "trackmetrics": lambda: make_trackmetrics("multiclass", 9),
    "DanLing": lambda: make_danling("multiclass", 9),
    "torchmetrics": lambda: TorchMetricsAdapter.make_default_set(
        "multiclass", 9, ignore_index=-100, prepare=flatten_tokens
    ),
}


def make_multitask_runner(library, make_metrics):
    def run(data):
        metrics = library.MultiTaskMetrics(**{f"t{index}": make_metrics("binary", 1) for index in range(50)})
        for batch in data:
            metrics.update({f"t{index}": batch for index in range(50)})
        return metrics.avg["t49"]

    return run


def make_meter_runner(make_metrics, read):
    def run(values):
        meter = make_metrics()
        for value in values:
            meter.update(value)
        return {"mean": read(meter)}

    return run


METER_RUNNERS = {
    "trackmetrics": make_meter_runner(tm.AverageMeter, lambda meter: meter.avg),
    "DanLing": make_meter_runner(danling_metrics.AverageMeter, lambda meter: meter.avg),
    "torchmetrics": make_meter_runner(torchmetrics.MeanMetric, lambda meter: meter.compute()),
    "torcheval": make_meter_runner(torcheval_metrics.Mean, lambda meter: meter.compute()),
}


def make_action_timer(make_metrics, action):
    def run(data):
        metrics = make_metrics()
        for batch in data:
            metrics.update(*batch)
        start = time.perf_counter()
        action(metrics)
        return {"seconds": time.perf_counter() - start}

    return run


def save_state(state):
    torch.save(state, io.BytesIO())


def make_persistent_torchmetrics():
    metrics = TorchMetricsAdapter.make_default_set("multiclass", 10)
    metrics.collection.persistent(True)
    return metrics


def log_figures(metrics):
    with tempfile.TemporaryDirectory() as directory:
        metrics.log_to(directory, phase=f"{time.time():.3f}", epoch_end=True)  # Equal figures are cached.
        tm.flush()


def plot_torchmetrics_figures(metrics):
    for metric in metrics.collection.values():
        figure, _ = metric.plot()
        figure.savefig(io.BytesIO())
        plt.close(figure)


def make_plottable_torchmetrics():
    metric_classes = torchmetrics.ConfusionMatrix, torchmetrics.ROC, torchmetrics.PrecisionRecallCurve
    return TorchMetricsAdapter(
        [metric_class("multiclass", num_classes=10, validate_args=False) for metric_class in metric_classes]
    )


def compile_package(scale):
    """An installer compiles a package, but not an editable one."""
    compileall.compile_dir(tm.__path__[0], quiet=1)


def make_import_timer(module, setup="pass"):
    program = (
        f"import time, torch; {setup}; start = time.perf_counter(); import {module}; print(time.perf_counter() - start)"
    )
    return lambda data: {
        "seconds": subprocess.check_output([sys.executable, "-c", program], cwd=Path(tm.__file__).parents[1])
    }


def generate_ten_class_batches(scale):
    return split_batches(*generate_arrays("multiclass", max(64, int(51_200 * scale)), 10))


VOCABULARY_SIZE = 50_000
VOCABULARY_OPTIONS = {"task": "multiclass", "num_classes": VOCABULARY_SIZE, "validate_args": False}

WORKLOADS = [
    make_transformed_epoch_workload("Batches of 1, binary, 5k", "binary", 5000, batch_size=1),
    make_transformed_epoch_workload("Batches of 1, 10 classes, 5k", "multiclass", 5000, 10, batch_size=1),
    make_transformed_epoch_workload("Batches of 100,000, binary, 2M", "binary", 2_000_000, batch_size=100_000),
    make_transformed_epoch_workload(
        "Batches of 100,000, 10 classes, 300k", "multiclass", 300_000, 10, batch_size=100_000
    ),
    make_transformed_epoch_workload("float64, binary, 500k", "binary", 500_000, transform=np.float64),
    make_transformed_epoch_workload("float64, regression, 500k", "regression", 500_000, transform=np.float64),
    Workload(
        "bfloat16, 10 classes, 51k",
        1,
        generate_ten_class_batches,
        {
            name: make_bfloat16_runner(run)
            for name, run in make_epoch_runners(get_default_set_factories("multiclass", 10)).items()
        },
        approximate=("torchmetrics", "torcheval"),  # They round probabilities to 16 bits.
    ),
    make_transformed_epoch_workload(
        "Heavy ties, binary, 500k", "binary", 500_000, transform=lambda input: (input * 16).round() / 17
    ),
    # The peers' sums of tied ranks overflow.
    make_transformed_epoch_workload(
        "Heavy ties, regression, 500k",
        "regression",
        500_000,
        transform=np.round,
        approximate=("torchmetrics", "DanLing"),
    ),
    make_transformed_epoch_workload("8 outputs, regression, 100k", "regression", 100_000, 8),
    Workload(
        "Stream epoch, 10 classes, 205k",
        1,
        lambda scale: generate_ten_class_batches(4 * scale),
        make_epoch_runners(
            {
                "trackmetrics": lambda: make_trackmetrics("multiclass", 10, mode="stream"),
                "DanLing": lambda: make_danling("multiclass", 10, mode="stream"),
                "torchmetrics": lambda: TorchMetricsAdapter.make_default_set("multiclass", 10, thresholds=200),
            }
        ),
        approximate=("DanLing", "torchmetrics"),
    ),
    *(
        Workload(
            f"Stream epoch, {task}, {size // 1000}k x {column_count}",
            1,
            make_data_factory(task, size, column_count),
            make_epoch_runners(
                {
                    name: lambda make_metrics=make_metrics, task=task, column_count=column_count: make_metrics(
                        task, column_count, mode="stream"
                    )
                    for name, make_metrics in [("trackmetrics", make_trackmetrics), ("DanLing", make_danling)]
                }
            ),
            approximate=("DanLing",),
        )
        for task, size, column_count in [
            ("binary", 500_000, 1),
            ("regression", 500_000, 1),
            ("multiclass", 12_800, 1000),
        ]
    ),
    Workload(
        "Stream update, val and avg at each of 400 steps, regression",
        1,
        make_data_factory("regression", 102_400),
        {
            "trackmetrics": make_step_reader(make_trackmetrics, "regression"),
            "DanLing": make_step_reader(make_danling, "regression"),
        },
    ),
    Workload(
        "Padded tokens, 9 tags, 262k",
        1,
        lambda scale: split_batches(*generate_token_arrays(max(32, int(2048 * scale)), 9), 32),
        make_epoch_runners(TAGGING_FACTORIES),
    ),
    Workload("Ragged lists, 9 tags, 2k sequences", 1, generate_ragged_batches, make_epoch_runners(TAGGING_FACTORIES)),
    Workload(
        "Accuracy and F1, 50,000 words, 4k tokens",
        1,
        lambda scale: split_batches(*generate_arrays("multiclass", max(2, int(4096 * scale)), VOCABULARY_SIZE)),
        make_epoch_runners(
            {
                "trackmetrics": lambda: tm.multiclass_metrics(VOCABULARY_SIZE, F.Accuracy(), F.F1()),
                "torchmetrics": lambda: TorchMetricsAdapter({"acc": torchmetrics.Accuracy(**VOCABULARY_OPTIONS)}),
                "torcheval": lambda: TorchEvalAdapter(
                    {
                        "acc": torcheval_metrics.MulticlassAccuracy(),
                        "f1": torcheval_metrics.MulticlassF1Score(num_classes=VOCABULARY_SIZE, average="macro"),
                    }
                ),
            }
        ),
    ),
    Workload(
        "50 tasks, binary, 10k each",
        1,
        lambda scale: split_batches(*generate_arrays("binary", max(64, int(10_240 * scale)))),
        {
            "trackmetrics": make_multitask_runner(tm, make_trackmetrics),
            "DanLing": make_multitask_runner(danling_metrics, make_danling),
        },
    ),
    Workload(
        "AverageMeter, 20k floats",
        1,
        lambda scale: np.linspace(0, 1, int(20_000 * scale)).tolist(),
        {name: run for name, run in METER_RUNNERS.items() if name != "torcheval"},
    ),
    Workload(
        "AverageMeter, 20k tensors",
        1,
        lambda scale: [torch.from_numpy(np.array(value)) for value in np.linspace(0, 1, int(20_000 * scale))],
        METER_RUNNERS,
    ),
    Workload(
        "200 one-shot accuracies of 100 samples",
        1,
        lambda scale: split_batches(*generate_arrays("multiclass", 100, 10))[0],
        make_one_shot_runners(
            {
                "trackmetrics": partial(F.accuracy, num_classes=10),
                "torchmetrics": partial(
                    torchmetrics.functional.accuracy, task="multiclass", num_classes=10, validate_args=False
                ),
                "torcheval": torcheval_metrics.functional.multiclass_accuracy,
            },
            200,
        ),
    ),
    Workload(
        "Epoch figures as PNG, 10 classes, 51k",
        1,
        generate_ten_class_batches,
        {
            "trackmetrics": make_action_timer(lambda: make_trackmetrics("multiclass", 10), log_figures),
            "torchmetrics": make_action_timer(make_plottable_torchmetrics, plot_torchmetrics_figures),
        },
    ),
    Workload(
        "Saving state_dict, 10 classes, 51k",
        1,
        generate_ten_class_batches,
        {
            "trackmetrics": make_action_timer(
                lambda: make_trackmetrics("multiclass", 10), lambda metrics: save_state(metrics.state_dict())
            ),
            "DanLing": make_action_timer(
                lambda: make_danling("multiclass", 10), lambda metrics: save_state(metrics.state_dict())
            ),
            "torchmetrics": make_action_timer(
                make_persistent_torchmetrics, lambda metrics: save_state(metrics.collection.state_dict())
            ),
        },
    ),
    Workload(
        "Import, after torch",
        1,
        compile_package,
        {
            "trackmetrics": make_import_timer("trackmetrics"),
            "torchmetrics": make_import_timer("torchmetrics"),
            "torcheval": make_import_timer("torcheval.metrics", "torch.jit.script = lambda function: function"),
            "DanLing": make_import_timer("danling.metrics"),
        },
    ),
]
