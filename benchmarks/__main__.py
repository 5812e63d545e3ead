import argparse
import importlib
import logging
import os
import statistics
import subprocess
import sys
import warnings

import benchmarks
from benchmarks.baseline import BASELINE_HELP, Baseline
from benchmarks.measure import BASELINE, SUBJECT, measure_workload

DEFAULT_GROUPS = ("headline", "training", "inference", "groups", "trackers", "ranks")
GROUPS = (*DEFAULT_GROUPS, "breadth", "growth")
MULTITHREADED_GROUPS = ("headline", "training", "breadth")
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=benchmarks.__doc__)
    parser.add_argument("groups", nargs="*", choices=GROUPS, help=f"by default {', '.join(DEFAULT_GROUPS)}")
    parser.add_argument("--threads", type=int, help="by default, one and then all")
    parser.add_argument("--scale", type=float, default=1.0, help="a factor for the size of every input")
    parser.add_argument("--seconds", type=float, default=5.0, help="how long to repeat each contender")
    parser.add_argument("--rounds", type=int, default=1, help="how often the contenders of a workload take turns")
    parser.add_argument("--only", default="", help="run only the workloads whose name contains this")
    parser.add_argument("--baseline", help=BASELINE_HELP)
    parser.add_argument("--no-peers", action="store_true", help="time only trackmetrics and the baseline")
    parser.add_argument("--chart", help="an image file for the headline speedups on one thread")
    options = parser.parse_args()
    if options.threads is None:
        # Thread pools read their size once, so each setting needs a process of its own.
        for thread_count in sorted({1, os.process_cpu_count()}):
            subprocess.run([sys.executable, "-m", "benchmarks", *sys.argv[1:], f"--threads={thread_count}"], check=True)
        return
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(options.threads)), PYTHONWARNINGS="ignore")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    baseline = options.baseline and Baseline(options.baseline)
    for group in options.groups or DEFAULT_GROUPS:
        if options.threads == 1 or group in MULTITHREADED_GROUPS:
            print(f"\n## {group}, {options.threads} thread(s)\n", flush=True)
            run_group(group, options, baseline)


def run_group(group, options, baseline):
    module = importlib.import_module(f"benchmarks.{group}")
    if group == "growth":
        for line in module.generate_report(options.scale):
            print(line, flush=True)
        return
    columns = ["Workload", "Ours, ms", "Fastest peer, ms", "Speedup", "Goal"]
    columns += ["Baseline, ms", "Speedup over baseline"] if baseline else []
    columns += ["Our peak, MB", "Lowest peer peak, MB"] if group in MULTITHREADED_GROUPS else []
    print(f"| {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) - 1)}")
    speedups = {}
    for workload in module.WORKLOADS:
        if options.only not in workload.name:
            continue
        if options.no_peers:
            workload.contenders = {SUBJECT: workload.contenders[SUBJECT]}
        peers = measure_workload(workload, options.scale, options.seconds, baseline, module.__name__, options.rounds)
        subject, previous = peers.pop(SUBJECT), peers.pop(BASELINE, None)
        cells = {"Workload": workload.name, "Ours, ms": f"{subject.seconds * 1e3:.1f}", "Goal": f"{workload.goal}x"}
        cells["Goal"] = cells["Goal"] if workload.goal else ""
        cells["Our peak, MB"] = f"{subject.peak_bytes / 1e6:.0f}"
        if peers:
            seconds, fastest = min((peer.seconds, name) for name, peer in peers.items())
            peak_bytes, smallest = min((peer.peak_bytes, name) for name, peer in peers.items())
            speedups[workload.name] = seconds / subject.seconds, workload.goal
            cells["Fastest peer, ms"] = f"{fastest} {seconds * 1e3:.1f}"
            cells["Speedup"] = f"{seconds / subject.seconds:.1f}x"
            cells["Lowest peer peak, MB"] = f"{smallest} {peak_bytes / 1e6:.0f}"
        if previous:
            cells["Baseline, ms"] = f"{previous.seconds * 1e3:.1f}"
            cells["Speedup over baseline"] = f"{previous.seconds / subject.seconds:.2f}x"
        print(f"| {' | '.join(cells.get(column, '') for column in columns)} |", flush=True)
    if group == "headline" and speedups:
        print(f"\nGeometric mean: {statistics.geometric_mean(speedup for speedup, _ in speedups.values()):.1f}x")
        if options.chart and options.threads == 1:
            draw_chart(speedups, options.chart)


def draw_chart(speedups, path):
    from matplotlib.figure import Figure

    figure = Figure((8, 3.6), 110, layout="constrained")
    axes = figure.subplots()
    measured = [speedup for speedup, _ in speedups.values()]
    labels = [f"{speedup:.1f}x" for speedup in measured]
    axes.bar_label(axes.barh(list(speedups), measured, color="#4c78a8"), labels, padding=4)
    axes.set(xscale="log", xlim=(1, 2 * max(measured)), xlabel="Speedup over the fastest peer, one thread")
    axes.invert_yaxis()
    figure.savefig(path)


main()
