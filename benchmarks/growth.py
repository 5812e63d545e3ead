"""The cost of ten times the work, and of `replay`, which no peer has."""

import tempfile
import time
from functools import partial

import trackmetrics as tm
from benchmarks.data import generate_arrays, make_data_factory, split_batches
from benchmarks.default_sets import make_trackmetrics
from benchmarks.measure import SUBJECT, Workload, measure_workload, run_in_fork
from benchmarks.peers import make_epoch_runner


def run_logged_steps(make_metrics, batches):
    with tempfile.TemporaryDirectory() as directory:
        metrics = make_metrics()
        for batch in batches:
            metrics.update(*batch)
            metrics.log_to(directory)
        tm.flush()
    return {}


def generate_report(scale):
    yield "| Workload | Mode | Time, ms | Ten times the work, ms | Growth | Peak, MB |\n|---|---|--:|--:|--:|--:|"
    for task, size, column_count in [
        ("binary", 1_000_000, 1),
        ("multiclass", 204_800, 10),
        ("regression", 1_000_000, 1),
    ]:
        for mode in ("global", "stream"):
            make_metrics = partial(make_trackmetrics, task, column_count, mode=mode)
            for name, sample_count, run in [
                (f"{task} epoch of {size:,}", size, make_epoch_runner(make_metrics)),
                (f"{task}, 200 steps with `log_to`", 200 * 256, partial(run_logged_steps, make_metrics)),
            ]:
                workload = Workload(name, None, make_data_factory(task, sample_count, column_count), {SUBJECT: run})
                small, large = (measure_workload(workload, factor * scale, 5.0)[SUBJECT] for factor in (1, 10))
                yield (
                    f"| {name} | {mode} | {small.seconds * 1e3:.0f} | {large.seconds * 1e3:.0f} "
                    f"| {large.seconds / small.seconds:.1f}x "
                    f"| {small.peak_bytes / 1e6:.0f}, then {large.peak_bytes / 1e6:.0f} |"
                )
    step_count = int(100_000 * scale)
    seconds = run_in_fork(time_replay, step_count)
    yield f"\nReplaying {step_count:,} logged steps of the 10-class default set from a directory: {seconds:.1f} s."


def time_replay(step_count):
    batches = split_batches(*generate_arrays("multiclass", 32 * 100, 10), 32)
    metrics = make_trackmetrics("multiclass", 10, mode="stream")
    with tempfile.TemporaryDirectory() as directory:
        for step in range(step_count):
            metrics.update(*batches[step % 100])
            metrics.log_to(directory, epoch_end=step == step_count - 1, figures=False)
        tm.flush()
        start = time.perf_counter()
        assert tm.replay(directory) == metrics.avg
        return time.perf_counter() - start
