"""State is not shared or corrupted across metrics, threads, tasks, processes or compiled code."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torchmetrics

import trackmetrics as tm
from tests.helpers import (
    TASKS,
    RecordingSink,
    assert_close,
    compute_expected_defaults,
    generate_batch,
    get_size_option,
    make_metrics,
)
from trackmetrics import functional as F

THREAD_COUNT, UPDATES_PER_THREAD = 4, 150


class Gini(F.AUROC):
    name = "gini"

    def value(self, *arguments):
        return 2 * super().value(*arguments) - 1


class MissRate(F.Recall):
    name = "miss_rate"

    def ratio(self, c):
        return c.fn, c.tp + c.fn


@pytest.mark.parametrize("subclass_first", [True, False])
@pytest.mark.parametrize("task", TASKS[:3])
def test_subclass_does_not_change_value_of_its_base(task, subclass_first, mode):
    descriptors = [Gini(), MissRate(), F.AUROC(), F.Recall()]
    metrics = make_metrics(task, *descriptors[:: 1 if subclass_first else -1], mode=mode)
    metrics.update(*(batch := generate_batch(task)))
    auroc, recall = compute_expected_defaults(task, *batch)["auroc"], F.recall(*batch, **get_size_option(task))
    expected = {"gini": 2 * auroc - 1, "miss_rate": 1 - recall, "auroc": auroc, "recall": recall}
    assert_close([metrics.val, metrics.avg], [expected, expected])


@pytest.mark.parametrize("make_threshold", [torch.tensor, np.array])
def test_one_shot_function_reads_current_value_of_mutable_threshold(make_threshold):
    threshold = make_threshold(0.3)
    assert F.recall([0.5, 0.6], [1, 1], threshold=threshold) == 1
    threshold[...] = 0.9
    assert F.recall([0.5, 0.6], [1, 1], threshold=threshold) == 0


def test_one_shot_function_reads_current_value_of_mutable_classes():
    classes = torch.tensor([0])
    assert F.recall([0, 0], [0, 1], num_classes=2, classes=classes) == 1
    assert F.recall([0, 0], [0, 1], num_classes=2, classes=classes.fill_(1)) == 0


def test_container_copies_mutable_threshold_at_construction():
    threshold = torch.tensor(0.3)
    metrics = tm.binary_metrics(F.Recall(), threshold=threshold)
    threshold.fill_(0.9)
    metrics.update([0.5, 0.6], [1, 1])
    assert metrics.avg.recall == 1


@pytest.fixture
def run_in_threads():
    """A function that runs each argument in a thread, with frequent thread switches, and raises their errors."""

    def run(*functions):
        with ThreadPoolExecutor(len(functions)) as pool:
            for future in [pool.submit(function) for function in functions]:
                future.result()

    default_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield run
    sys.setswitchinterval(default_interval)


def repeat_call(function, *arguments, count=UPDATES_PER_THREAD, **options):
    return lambda: [function(*arguments, **options) for _ in range(count)]


@pytest.mark.parametrize("task", TASKS)
def test_concurrent_updates_are_counted_once(task, mode, backend, run_in_threads):
    batch, metrics = generate_batch(task, 1000), make_metrics(task, mode=mode)
    run_in_threads(*[repeat_call(metrics.update, *batch, count=60)] * THREAD_COUNT)
    assert metrics.count == THREAD_COUNT * 60 * 1000
    assert_close(metrics.avg, compute_expected_defaults(task, *batch), 1e-3 if mode == "stream" else 1e-6)


def test_concurrent_updates_of_meters_and_tasks_are_counted_once(run_in_threads):
    meter, meters = tm.AverageMeter(), tm.AverageMeters()
    tasks = tm.MultiTaskMetrics(click=tm.binary_metrics(), loss=tm.AverageMeter())

    def update_all():
        for _ in range(20):
            meter.update(1.0, 2), meters.update(loss=1.0)
        tasks.update(click=([0.9, 0.2], [1, 0]), loss=(1.0, 2))
        tasks.click.update([0.9], [1])

    run_in_threads(*[repeat_call(update_all)] * THREAD_COUNT, repeat_call(lambda: (meter.avg, meters.avg, tasks.avg)))
    calls = THREAD_COUNT * UPDATES_PER_THREAD
    assert (meter.count, meters.loss.count) == (40 * calls, 20 * calls)
    assert (tasks.click.count, tasks.loss.count) == (3 * calls, 2 * calls)


def test_updates_concurrent_with_logging_and_reads_are_logged_once(mode, backend, run_in_threads):
    batch, metrics, sink = generate_batch("binary"), tm.binary_metrics(mode=mode), RecordingSink()
    run_in_threads(
        repeat_call(metrics.update, *batch, count=1000),
        repeat_call(metrics.log_to, sink, count=40),
        repeat_call(lambda: (metrics.val, metrics.avg, f"{metrics}", metrics.state_dict()), count=10),
    )
    metrics.log_to(sink, epoch_end=True, figures=False)
    tm.flush()
    assert metrics.count == sink.sum_values("terms/acc/den") == 240_000
    assert_close(sink.compute_ratio("acc"), compute_expected_defaults("binary", *batch)["acc"])


class PositiveCount(torchmetrics.Metric):
    """Counts positive targets, and raises after counting if `limit` is exceeded in one batch."""

    def __init__(self, limit):
        super().__init__()
        self.limit = limit
        self.add_state("total", torch.tensor(0), "sum")

    def update(self, preds, targets):
        self.total += targets.sum()
        if targets.sum() > self.limit:
            raise RuntimeError("too many positives")

    def compute(self):
        return self.total


@pytest.mark.parametrize("failing_task", ["first", "second"])
def test_raising_torchmetric_leaves_all_tasks_unchanged(failing_task, mode):
    tasks = {
        name: tm.binary_metrics(mode=mode, any=PositiveCount(9), few=PositiveCount(2)) for name in ("first", "second")
    }
    metrics, batch = tm.MultiTaskMetrics(tasks, loss=tm.AverageMeter()), ([0.9, 0.2], [1, 0])
    update = {"loss": (1.0, 2), "first": batch, "second": batch}
    metrics.update(update)
    with pytest.raises(RuntimeError, match="too many positives"):
        metrics.update(update | {failing_task: ([0.9] * 3, [1] * 3)})
    assert metrics.first.count == metrics.second.count == metrics.loss.count == 2
    metrics.update(update)
    assert [metrics.avg[name][key] for name in tasks for key in ("any", "few")] == [2] * 4


def test_raising_callable_or_exceeded_limit_leaves_all_tasks_unchanged():
    metrics = tm.MultiTaskMetrics(
        plain=tm.binary_metrics(),
        limited=tm.binary_metrics(max_stored_bytes=100),
        inverse=tm.regression_metrics(mode="stream", inverse=lambda preds, targets: 1 / preds[0].item()),
    )
    with pytest.raises(ZeroDivisionError):
        metrics.update(plain=([0.9], [1]), inverse=([0.0], [1.0]))
    with pytest.raises(RuntimeError, match="max_stored_bytes"):
        metrics.update(plain=([0.9], [1]), limited=generate_batch("binary"))
    assert [metrics[name].count for name in metrics] == [0, 0, 0]


SPAWN_PROGRAM = """
import multiprocessing, torch, trackmetrics as tm

class NegativePredictiveValue(tm.functional.CountMetric):
    name = "npv"
    def ratio(self, c):
        return c.tn, c.tn + c.fn

def compute_mean_score(preds, targets):
    return preds.mean()

def make_metrics():
    return tm.binary_metrics(NegativePredictiveValue(), compute_mean_score, mode="stream")

def train():
    metrics = make_metrics()
    metrics.update([0.125, 0.25, 0.75, 0.875], [0, 1, 0, 1])
    metrics.log_to("run", step=0, epoch_end=True, figures=False)
    torch.save(metrics.state_dict(), "state.pt")

if __name__ == "__main__":
    process = multiprocessing.get_context("spawn").Process(target=train)
    process.start()
    process.join()
    metrics = make_metrics()
    metrics.load_state_dict(torch.load("state.pt", weights_only=True))
    print(metrics.avg.npv, metrics.avg.compute_mean_score, tm.replay("run", steps=(0, 0)).npv)
"""


def test_formula_defined_in_main_module_loads_and_replays_across_spawn(tmp_path):
    (tmp_path / "train.py").write_text(SPAWN_PROGRAM)
    output = subprocess.check_output([sys.executable, "train.py"], cwd=tmp_path, text=True, timeout=200)
    assert output.split() == ["0.5"] * 3
    assert not any("__mp_main__" in file.read_text() for file in tmp_path.rglob("*.jsonl"))


def test_compiled_step_runs_without_tracing_library_code(mode):
    metrics = tm.MultiTaskMetrics({task: make_metrics(task, mode=mode) for task in TASKS[1:]})
    binary, loss, sink = tm.binary_metrics(mode=mode), tm.AverageMeter(), RecordingSink()
    batches, stack_traces = {task: generate_batch(task, 1000) for task in TASKS}, []

    def record_graph(graph_module, example_inputs):
        stack_traces.extend(node.meta.get("stack_trace") or "" for node in graph_module.graph.nodes)
        return graph_module.forward

    @torch.compile(backend=record_graph)
    def run_step(logits, labels):
        logits = logits * 1
        binary.update(logits, labels)
        metrics.update({task: batches[task] for task in TASKS[1:]})
        loss.update(logits.mean())
        loss.log_to(sink)
        return binary.val, F.accuracy(logits, labels)

    torch.compiler.reset()
    for _ in range(45):  # Enough for stream mode to start its sketches.
        run_step(*batches["binary"])
    assert any(stack_traces)
    assert [trace for trace in stack_traces if f"{Path(tm.__file__).parent}/" in trace] == []
    expected = {task: compute_expected_defaults(task, *batch) for task, batch in batches.items()}
    assert_close({"binary": binary.avg, **metrics.avg}, expected, 1e-3)
    assert loss.count == 45


@pytest.mark.parametrize("convert", [torch.Tensor.clone, torch.Tensor.numpy], ids=["tensors", "arrays"])
@pytest.mark.parametrize("task", TASKS)
def test_repeated_small_batches_are_copied_and_validated(task, convert):
    metrics, reference = make_metrics(task), make_metrics(task)
    batches = [generate_batch(task, size, seed) for seed, size in enumerate([20, 20, 7, 20])]
    for index, batch in enumerate(batches):
        scores, targets = (convert(tensor.clone()) for tensor in batch)
        if index == 2 and task != "regression":
            with pytest.raises(ValueError, match="target holds"):
                metrics.update(scores, targets + 50)
        metrics.update(scores, targets)
        scores[:], targets[:] = 0, 0
    reference.update(*map(torch.cat, zip(*batches)))
    assert_close(metrics.avg, reference.avg)
