"""Times trackmetrics on a GPU beside torchmetrics, torcheval and hand-written torch, in one process.

Each time covers construction, all updates and one read. The exit status is 1 if trackmetrics fails or a value differs.
"""

import argparse
import gc
import importlib
import math
import sys
import time
import traceback
from contextlib import nullcontext
from functools import partial

import torch

from benchmarks.baseline import BASELINE_HELP, Baseline
from benchmarks.cuda_workloads import WORKLOADS, DataGenerator
from benchmarks.measure import BASELINE, SUBJECT, Measurement, convert_to_float
from benchmarks.peers import make_epoch_runner

DTYPES = ("bfloat16", "float32")
RESNET_NAME = "ResNet-50"
TIME_BUDGET = 0.3  # Seconds for which a contender is repeated after its first run.
SINGLE_RUN_SECONDS = 1.5  # A first run that takes longer is not repeated, except ours, which may compile kernels.


class DeviceTimer:
    def __init__(self, device):
        self.device, self.is_cuda = device, device.type == "cuda"

    def synchronize(self):
        if self.is_cuda:
            torch.cuda.synchronize(self.device)

    def time_run(self, run):
        """Return a `Measurement` of one call. Its peak is the device memory beyond what was allocated before."""
        self.synchronize()
        if self.is_cuda:
            torch.cuda.reset_peak_memory_stats(self.device)
            initial_bytes = torch.cuda.memory_allocated(self.device)
        start = time.perf_counter()
        values = {name: convert_to_float(value) for name, value in run().items()}
        self.synchronize()
        seconds = time.perf_counter() - start
        peak_bytes = torch.cuda.max_memory_allocated(self.device) - initial_bytes if self.is_cuda else math.nan
        return Measurement(seconds, peak_bytes, values)

    def repeat_run(self, run, always_repeat=False):
        """Return the fastest `Measurement`, and the number of runs."""
        gc.collect(1)  # Frees the previous contender's state if it is in a reference cycle.
        measurements = [self.time_run(run)]
        if always_repeat or measurements[0].seconds < SINGLE_RUN_SECONDS:
            deadline = time.perf_counter() + TIME_BUDGET
            while len(measurements) < 2 or time.perf_counter() < deadline:
                measurements.append(self.time_run(run))
        return min(measurements, key=lambda measurement: measurement.seconds), len(measurements)

    def measure_bandwidth(self, scale):
        """Return the bytes per second at which a sum reads a tensor of 4 GiB times `scale`."""
        values = torch.ones(int(2**30 * min(scale, 1)), device=self.device)
        return values.nbytes / self.repeat_run(lambda: {"sum": values.sum()})[0].seconds


def get_contenders(workload, device, baseline, with_peers):
    """Return ``(run, context)`` by contender, ours first."""
    run_subject = make_epoch_runner(lambda: workload.make_subject(importlib.import_module("trackmetrics")))
    contenders = {SUBJECT: (run_subject, nullcontext), "torch": (workload.run_handwritten, nullcontext)}
    for name, factory in workload.peer_factories.items() if with_peers else ():
        contenders[name] = make_epoch_runner(lambda factory=factory: factory().to(device)), nullcontext
    return contenders | ({BASELINE: (run_subject, baseline.activate)} if baseline else {})


def compute_difference(values, expected):
    """Return the largest difference over the common keys, relative for values above 1. NaN counts as infinite."""
    differences = [abs(values[key] - expected[key]) / max(1, abs(expected[key])) for key in values.keys() & expected]
    return max((math.inf if math.isnan(difference) else difference for difference in differences), default=math.inf)


def run_workload(workload, dtype_name, timer, bandwidth, baseline, options):
    """Print a line for each contender. Return the summary line, and whether ours ran and all values agree."""
    batches = workload.make_batches(DataGenerator(timer.device, getattr(torch, dtype_name), options.scale))
    read_seconds = sum(tensor.nbytes for batch in batches for tensor in batch) / bandwidth
    label, results, is_valid = f"| {workload.name} | {dtype_name}", {}, True
    for name, (run, context) in get_contenders(workload, timer.device, baseline, not options.no_peers).items():
        try:
            with context():
                result, run_count = timer.repeat_run(partial(run, batches), always_repeat=name == SUBJECT)
        except Exception as error:
            print(f"{label} | {name} | failed: {error!r:.200} |", flush=True)
            if name == SUBJECT:
                traceback.print_exc(limit=-6)
            continue
        results[name] = result
        difference = compute_difference(result.values, next(iter(results.values())).values)
        agrees = difference <= workload.tolerance or name in (*workload.approximate, BASELINE)
        is_valid &= agrees
        print(
            f"{label} | {name} | {result.seconds * 1e3:.2f} | {run_count} | {result.seconds / read_seconds:.1f}x "
            f"| {result.peak_bytes / 1e6:.0f} | {difference:.0e}{'' if agrees else ' MISMATCH'} |",
            flush=True,
        )
    subject, previous = results.pop(SUBJECT, None), results.pop(BASELINE, None)
    if subject is None or not results:
        return f"{label} | failed |", False
    seconds, fastest = min((result.seconds, name) for name, result in results.items())
    summary = (
        f"{label} | {subject.seconds * 1e3:.2f} | {fastest} {seconds * 1e3:.2f} | {seconds / subject.seconds:.1f}x "
        f"| {workload.goal}x | {read_seconds * 1e3:.2f} | {subject.peak_bytes / 1e6:.0f} "
        f"| {f'{previous.seconds / subject.seconds:.1f}x' if previous else ''} |"
    )
    return summary, is_valid


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cuda", description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda", help="cpu checks the script, at a small --scale")
    parser.add_argument("--scale", type=float, default=1.0, help="a factor for the number of samples")
    parser.add_argument("--only", nargs="+", default=[""], help="run only the workloads whose name has one of these")
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--baseline", help=BASELINE_HELP)
    parser.add_argument("--no-peers", action="store_true", help="skip torchmetrics' and torcheval's evaluation rows")
    options = parser.parse_args()
    if options.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("no CUDA device is available; --device cpu --scale 0.002 checks the script")
    return options


def main():
    options, start = parse_options(), time.perf_counter()
    timer, baseline = DeviceTimer(options.device), options.baseline and Baseline(options.baseline)
    bandwidth = timer.measure_bandwidth(options.scale)
    device_name = torch.cuda.get_device_name(options.device) if timer.is_cuda else options.device
    print(f"{device_name}, torch {torch.__version__}, read bandwidth {bandwidth / 1e9:.0f} GB/s\n")
    print("| Workload | dtype | Contender | ms | Runs | Over one read | Peak beyond inputs, MB | Difference |")
    print("|---|---|---|--:|--:|--:|--:|--:|", flush=True)
    outcomes = [
        run_workload(workload, dtype_name, timer, bandwidth, baseline, options)
        for workload in WORKLOADS
        if any(text in workload.name for text in options.only)
        for dtype_name in options.dtype
    ]
    print("\n| Workload | dtype | Ours, ms | Fastest peer, ms | Speedup | Goal | One read, ms | Our peak, MB ", end="")
    print("| Speedup over baseline |\n|---|---|--:|--:|--:|--:|--:|--:|--:|")
    print(*(summary for summary, _ in outcomes), sep="\n", flush=True)
    is_valid = all(is_valid for _, is_valid in outcomes)
    if any(text in RESNET_NAME for text in options.only):
        from benchmarks import resnet  # Importing torchvision takes seconds.

        results = resnet.measure_overheads(options.device, options.scale, baseline, timer.synchronize)
        is_valid &= not any(name == SUBJECT and isinstance(result, Exception) for (name, _), result in results.items())
        resnet.print_overheads(results)
    print(f"\nFinished in {time.perf_counter() - start:.0f} s.")
    return 0 if is_valid else 1


if __name__ == "__main__":
    sys.exit(main())
