"""Times each contender in a forked process of its own, and checks that their values agree."""

import ctypes
import importlib
import math
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from benchmarks.baseline import pop_modules

SUBJECT, BASELINE = "trackmetrics", "baseline"
SINGLE_RUN_SECONDS = 10.0  # A run that takes longer is not repeated.


@dataclass
class Workload:
    """`make_data` takes a factor for the input size. A contender takes the data and returns its values by name.

    It may return the key "seconds" if only a part of its run is to be timed. Values are not compared for the
    contenders in `approximate`. `goal` is the target speedup over the fastest peer, or over the baseline if no peer
    does this work.
    """

    name: str
    goal: float | None
    make_data: Callable
    contenders: dict[str, Callable]
    approximate: tuple[str, ...] = ()


class Measurement(NamedTuple):
    seconds: float
    peak_bytes: int
    values: dict[str, float]


def measure_workload(workload, scale, seconds, baseline=None, module_name=None, round_count=1):
    """Return a `Measurement` by contender, each repeated for `seconds` at scale 1 and at least three times.

    `baseline` runs the workload of the same name in `module_name`. The contenders take turns for `round_count` rounds.
    """
    arguments = workload.make_data(scale / 50), workload.make_data(scale), seconds * min(scale, 1)
    calls = {name: (_time_contender, run) for name, run in workload.contenders.items()}
    if baseline:
        calls[BASELINE] = _time_baseline, baseline, module_name, workload.name
    rounds = [[Measurement(*run_in_fork(*call, *arguments)) for call in calls.values()] for _ in range(round_count)]
    results = {name: _select_median(measurements) for name, measurements in zip(calls, zip(*rounds))}
    # The machine's speed drifts, so only times of one round are compared: each is scaled by its median ratio to ours.
    own_index = list(calls).index(SUBJECT)
    for index, name in enumerate(calls):
        ratio = statistics.median(one[index].seconds / one[own_index].seconds for one in rounds)
        results[name] = results[name]._replace(seconds=ratio * results[SUBJECT].seconds)
    expected = results[SUBJECT].values
    for name in results.keys() - workload.approximate:
        for key in results[name].values.keys() & expected.keys():
            if not math.isclose(value := results[name].values[key], expected[key], abs_tol=1e-3):
                raise AssertionError(f"{workload.name}: {key} is {value} in {name} and {expected[key]} in {SUBJECT}")
    return results


def _select_median(measurements):
    return sorted(measurements, key=lambda measurement: measurement.seconds)[len(measurements) // 2]


def run_in_fork(function, *arguments):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=lambda: sender.send(function(*arguments)))
    process.start()
    sender.close()
    try:
        return receiver.recv()
    finally:
        process.join()


def _time_baseline(baseline, module_name, workload_name, *arguments):
    pop_modules("benchmarks")  # They hold references to the current package.
    with baseline.activate():
        workloads = {workload.name: workload for workload in importlib.import_module(module_name).WORKLOADS}
        return _time_contender(workloads[workload_name].contenders[SUBJECT], *arguments)


def _time_contender(run, warmup_data, data, time_budget):
    """Return the best time of several runs, the peak memory that the first run adds, and the values."""
    run(warmup_data)
    ctypes.CDLL(None).malloc_trim(0)  # Freed memory that the allocator retains would hide part of the peak.
    Path("/proc/self/clear_refs").write_text("5")
    initial_bytes, peak_bytes = _read_memory_status("VmRSS"), None
    durations, deadline = [], time.perf_counter() + time_budget
    while len(durations) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        values = {name: convert_to_float(value) for name, value in run(data).items()}
        durations.append(values.pop("seconds", time.perf_counter() - start))
        peak_bytes = _read_memory_status("VmHWM") - initial_bytes if peak_bytes is None else peak_bytes
        if durations[0] > SINGLE_RUN_SECONDS:
            break
    return min(durations), peak_bytes, values


def convert_to_float(value):
    return float(value.mean() if getattr(value, "ndim", 0) else value)


def _read_memory_status(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])
