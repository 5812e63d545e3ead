"""The overhead of `update` and `log_to` at every step of ResNet-50 training."""

import importlib
import itertools
import statistics
import tempfile
import time
from contextlib import ExitStack, nullcontext
from functools import partial

import torch
import torchmetrics
import torchvision
from torch.utils.tensorboard import SummaryWriter

from benchmarks.measure import BASELINE, SUBJECT

CLASS_COUNT, BATCH_SIZE, IMAGE_SIZE = 1000, 128, 224
ROUND_COUNT, STEPS_PER_ROUND, WARMUP_STEP_COUNT = 6, 8, 3
GOALS = {"accuracy and F1": "1%", "defaults": "3%"}
NO_LOGGING = "no logging", ""


def make_training_step(device, scale):
    """Return a function that trains on one batch, and returns its logits, labels and loss."""
    torch.manual_seed(0)
    model = torchvision.models.resnet50().to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    batch_size, image_size = max(2, int(BATCH_SIZE * scale)), IMAGE_SIZE if scale >= 1 else 32
    images = torch.randn(batch_size, 3, image_size, image_size, device=device).to(memory_format=torch.channels_last)

    def train_step():
        labels = torch.randint(CLASS_COUNT, (batch_size,), device=device)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type != "cpu"):
            logits = model(images)
            loss = torch.nn.functional.cross_entropy(logits, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return logits.detach(), labels, loss.detach()

    return train_step


def make_trackmetrics_logger(metric_set, directory):
    tm = importlib.import_module("trackmetrics")
    descriptors = [] if metric_set == "defaults" else [tm.functional.Accuracy(), tm.functional.F1()]
    metrics = tm.multiclass_metrics(CLASS_COUNT, *descriptors)

    def log_step(logits, labels, loss):
        metrics.update(logits, labels)
        metrics.log_to(directory, phase="train", extra={"loss": loss})

    return log_step


def make_torchmetrics_logger(device, writer):
    options = {"task": "multiclass", "num_classes": CLASS_COUNT, "validate_args": False}
    metrics = {"acc": torchmetrics.Accuracy(**options), "f1": torchmetrics.F1Score(average="macro", **options)}
    collection, steps = torchmetrics.MetricCollection(metrics).to(device), itertools.count()

    def log_step(logits, labels, loss):
        step = next(steps)
        writer.add_scalar("loss", loss, step)
        for view, values in [("val", collection(logits, labels)), ("avg", collection.compute())]:
            for key, value in values.items():
                writer.add_scalar(f"{key}/{view}", value, step)

    return log_step


def measure_overheads(device, scale, baseline, synchronize):
    """Return the seconds per step of each round, or the exception raised, by ``(contender, metric_set)``.

    Each round runs every variant in turn, so that drift in the clock rate affects all alike.
    """
    train_step = make_training_step(device, scale)
    round_count, step_count = (ROUND_COUNT, STEPS_PER_ROUND) if scale >= 1 else (2, 1)

    def time_steps(log_step, count):
        synchronize()
        start = time.perf_counter()
        for _ in range(count):
            log_step(*train_step())
        synchronize()
        return (time.perf_counter() - start) / count

    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        contexts = {SUBJECT: nullcontext} | ({BASELINE: baseline.activate} if baseline else {})
        writer = stack.enter_context(SummaryWriter(f"{directory}/tensorboard"))
        factories = {NO_LOGGING: lambda: lambda *outputs: None}
        for variant in itertools.product(contexts, GOALS):
            factories[variant] = partial(make_trackmetrics_logger, variant[1], f"{directory}/{len(factories)}")
        factories["torchmetrics and TensorBoard", "accuracy and F1"] = partial(make_torchmetrics_logger, device, writer)
        loggers, durations, errors = {}, {variant: [] for variant in factories}, {}
        for round_index in range(round_count):
            for variant in reversed(factories) if round_index % 2 else factories:
                if variant in errors:
                    continue
                try:
                    with contexts.get(variant[0], nullcontext)():
                        if variant not in loggers:
                            loggers[variant] = factories[variant]()
                            time_steps(loggers[variant], min(WARMUP_STEP_COUNT, step_count))
                        durations[variant].append(time_steps(loggers[variant], step_count))
                except Exception as error:
                    errors[variant] = error
        for activate in contexts.values():
            with activate():
                importlib.import_module("trackmetrics").flush()
    return durations | errors


def print_overheads(results):
    """Print a table of `measure_overheads`'s results. An overhead compares two runs of the same round."""
    reference = results.pop(NO_LOGGING)
    if isinstance(reference, Exception):
        raise reference
    print(f"\nResNet-50 training without logging: {statistics.median(reference) * 1e3:.1f} ms a step.\n")
    print("| Logged at every step | Contender | Step, ms | Median overhead | Range over rounds | Goal |")
    print("|---|---|--:|--:|--:|--:|")
    for (contender, metric_set), durations in results.items():
        if isinstance(durations, Exception):
            print(f"| {metric_set} | {contender} | failed: {durations!r:.200} |")
            continue
        overheads = [logged / unlogged - 1 for logged, unlogged in zip(durations, reference)]
        print(
            f"| {metric_set} | {contender} | {statistics.median(durations) * 1e3:.1f} "
            f"| {statistics.median(overheads):.1%} | {min(overheads):.1%} to {max(overheads):.1%} "
            f"| {GOALS[metric_set] if contender == SUBJECT else ''} |",
            flush=True,
        )
