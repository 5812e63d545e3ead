"""A synced step on two Gloo ranks. Rank 0 logs `val`, `bat` and `avg`, or those of them that a peer has."""

import time

from torch.utils.tensorboard import SummaryWriter

import trackmetrics as tm
from benchmarks.data import make_step_data_factory
from benchmarks.default_sets import make_danling, make_trackmetrics
from benchmarks.launch import run_on_ranks
from benchmarks.measure import Workload
from benchmarks.peers import TorchMetricsAdapter


def make_trackmetrics_step(writer):
    metrics = make_trackmetrics("multiclass", 10, mode="stream")

    def run_step(batch, step):
        metrics.update(*batch)
        metrics.log_to(writer, step=step)

    return run_step


def make_danling_step(writer):
    metrics = make_danling("multiclass", 10, mode="stream")

    def run_step(batch, step):
        metrics.update(*batch)
        write_scalars(writer, step, val=metrics.val, bat=metrics.bat, avg=metrics.avg)

    return run_step


def make_torchmetrics_step(writer):
    collection = TorchMetricsAdapter.make_default_set("multiclass", 10, thresholds=200).collection
    return lambda batch, step: write_scalars(writer, step, val=collection(*batch), avg=collection.compute())


def write_scalars(writer, step, **views):
    for view, values in views.items() if writer else ():
        for key, value in values.items():
            writer.add_scalar(f"{key}/{view}", float(value), step)


def make_contender(make_step):
    def run_contender(batches):
        def time_rank(rank, barrier, output_directory):
            writer = SummaryWriter(output_directory) if rank == 0 else None
            run_step = make_step(writer)
            run_step(batches[rank], 0)  # Connections are made at the first step.
            start_time = time.perf_counter()
            for step, batch in enumerate(batches[rank::2], 1):
                run_step(batch, step)
            tm.sinks.flush()  # Work that was left to a background thread counts too.
            if writer:
                writer.close()
            return time.perf_counter() - start_time

        return {"seconds": run_on_ranks(time_rank, 2)[0]}

    return run_contender


STEP_FACTORIES = {
    "trackmetrics": make_trackmetrics_step,
    "DanLing": make_danling_step,
    "torchmetrics": make_torchmetrics_step,
}
WORKLOADS = [
    Workload(
        "400 synced, logged steps on 2 ranks",
        8,
        make_step_data_factory(800),
        {name: make_contender(make_step) for name, make_step in STEP_FACTORIES.items()},
    )
]
