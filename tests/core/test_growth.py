"""Memory limits, peak memory and growth of cost. Cost is counted in bytes, rows or executed lines, never in seconds."""

import re
import sys
import tracemalloc
import warnings
from pathlib import Path

import pytest

import trackmetrics as tm
from tests.helpers import (
    TASKS,
    RecordingSink,
    assert_close,
    compute_expected_defaults,
    generate_batch,
    make_metrics,
    save_and_load,
    update_in_batches,
)
from trackmetrics import functional as F

MEBIBYTE = 1 << 20


@pytest.mark.parametrize("task", TASKS)
def test_default_storage_limit_switches_to_sketch_with_one_warning(task, small_default_storage_limit, backend):
    scores, targets = generate_batch(task, 100_000 if task == "binary" else 30_000)
    metrics = make_metrics(task)
    with warnings.catch_warnings(record=True, action="always") as caught:
        update_in_batches(metrics, scores[:-1000], targets[:-1000], 3000).average()
        update_in_batches(metrics, scores[-1000:], targets[-1000:], 500).average()
    assert ["max_stored_bytes" in str(warning.message) for warning in caught] == [True]
    expected = compute_expected_defaults(task, scores, targets)
    with warnings.catch_warnings(action="ignore"):
        for container in (metrics, save_and_load(metrics, make_metrics(task)), make_metrics(task).merge(metrics)):
            assert container.count == len(targets)
            assert_close(container.avg, expected, 1e-3)
    if task != "regression":
        low, high = metrics.bounds.auroc
        assert low <= expected["auroc"] <= high and low < high
        assert_close(metrics.avg.f1, expected["f1"])
    metrics.reset().update(*(batch := generate_batch(task)))
    assert_close(metrics.avg, compute_expected_defaults(task, *batch))


def test_callable_that_needs_all_scores_raises_at_default_storage_limit(small_default_storage_limit):
    metrics = tm.binary_metrics(median=lambda preds, targets: preds.median())
    with pytest.raises(RuntimeError, match="max_stored_bytes"):
        update_in_batches(metrics, *generate_batch("binary", 100_000), 3000)


def read_memory_status(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak resident size from /proc")
@pytest.mark.parametrize("task", TASKS)
def test_epoch_end_adds_at_most_three_times_the_stored_bytes(task):
    metrics, sink = make_metrics(task), RecordingSink()
    bytes_per_sample = {"binary": 5, "multiclass": 17, "multilabel": 20, "regression": 32}[task]
    for seed in range(20):
        scores, targets = generate_batch(task, 5 * MEBIBYTE // bytes_per_sample, seed)
        metrics.update(scores, targets.float() if task == "regression" else targets)
    Path("/proc/self/clear_refs").write_text("5")
    initial_bytes = read_memory_status("VmRSS")
    metrics.log_to(sink, epoch_end=True)
    tm.flush()
    assert read_memory_status("VmHWM") - initial_bytes <= 300 * MEBIBYTE
    assert sink.get_figures().keys() & {"roc_curve", "residuals"}


def sum_temporary_bytes(function, call_count):
    """Return the sum over calls of the peak memory that each call of `function` allocates in NumPy and Python."""
    total = 0
    tracemalloc.start()
    try:
        for _ in range(call_count):
            tracemalloc.clear_traces()
            function()
            total += tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    return total


@pytest.mark.parametrize(("task", "in_multitask"), [("multiclass", False), ("regression", True)])
def test_formatting_at_every_step_costs_linear_memory_traffic(task, in_multitask):
    batch = generate_batch(task, 4096)

    def measure_steps(step_count):
        metrics = make_metrics(task)
        container = tm.MultiTaskMetrics(task=metrics) if in_multitask else metrics
        return sum_temporary_bytes(lambda: (metrics.update(*batch), f"{container:.3f}"), step_count)

    assert measure_steps(150) <= 13 * measure_steps(15)


def test_formatting_at_every_step_passes_linear_row_count_to_callables():
    row_counts, batch = [], generate_batch("binary", 4096)
    metrics = tm.binary_metrics(F.Accuracy(), rows=lambda preds, targets: row_counts.append(len(preds)) or 0.0)
    for _ in range(200):
        metrics.update(*batch)
        assert "acc" in f"{metrics}"
    assert 200 * 4096 <= sum(row_counts) <= 8 * 200 * 4096


def count_executed_lines(function):
    line_count = 0

    def trace(frame, event, argument):
        nonlocal line_count
        line_count += 1
        return trace

    previous_trace = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous_trace)
    return line_count


@pytest.mark.parametrize("aggregate", [None, "macro"])
def test_executed_lines_are_linear_in_task_count(aggregate):
    batch = generate_batch("binary", 16)

    def run_epoch(task_count):
        metrics, sink = tm.MultiTaskMetrics(aggregate=aggregate), RecordingSink()
        for index in range(task_count):
            metrics[f"task{index}"] = tm.binary_metrics(F.Accuracy(), F.F1())
        for epoch_end in (False, True):
            metrics.update(dict.fromkeys(metrics, batch))
            metrics.log_to(sink, epoch_end=epoch_end, figures=False)
        metrics.load_state_dict(metrics.state_dict())
        assert len(f"{metrics} {metrics.avg}") > task_count
        metrics.reset()

    run_epoch(2)  # Lazy imports run only once.
    assert count_executed_lines(lambda: run_epoch(400)) <= 10.5 * count_executed_lines(lambda: run_epoch(40))
