"""A stream step with `log_to`, against a peer's step and one hand-written call per step (per scalar in TensorBoard).

The last workload compares the delivery of a finished report to W&B with a bare ``run.log`` of the same row.
"""

import os
import tempfile
import time
from contextlib import contextmanager

import trackmetrics as tm
from benchmarks.data import make_step_data_factory
from benchmarks.default_sets import make_trackmetrics
from benchmarks.headline import get_stream_step_factories
from benchmarks.measure import Workload
from trackmetrics.records import Ledger, Ratios, Scalars

STEP_COUNT = 400


@contextmanager
def _open_tensorboard(directory):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(directory) as writer:
        yield writer, lambda scalars, step: [writer.add_scalar(key, value, step) for key, value in scalars.items()]


@contextmanager
def _open_mlflow(directory):
    import mlflow

    mlflow.set_tracking_uri(f"sqlite:///{directory}/mlflow.db")
    with mlflow.start_run(experiment_id=mlflow.create_experiment("bench", f"{directory}/artifacts")) as run:
        yield run, lambda scalars, step: mlflow.log_metrics(scalars, step)


@contextmanager
def _open_wandb(directory):
    import wandb

    os.environ.update({f"WANDB_{name}": directory for name in ("DIR", "DATA_DIR", "CACHE_DIR", "CONFIG_DIR")})
    with wandb.init(settings=wandb.Settings(console="off")) as run:
        yield run, lambda scalars, step: run.log(scalars)
    wandb.teardown()


def _make_subject_step(data, target, log_manually):
    metrics = make_trackmetrics("multiclass", 10, mode="stream")
    return lambda batch, step: (metrics.update(*batch), metrics.log_to(target, step=step, phase="train"))


def _make_peer_step(data, target, log_manually):
    advance = get_stream_step_factories()["DanLing"]()

    def log_step(batch, step):
        views = zip(("val", "avg"), advance(batch))
        scalars = {f"train/{key}/{view}": float(value) for view, values in views for key, value in values.items()}
        log_manually(scalars, step)

    return log_step


class _ReportCollector(tm.sinks.Sink):
    def __init__(self, data):
        self.reports = []
        log_step = _make_subject_step(data, self, None)
        for step, batch in enumerate(data):
            log_step(batch, step)

    def write(self, report):
        self.reports.append(report)


def _make_delivery_step(data, target, log_manually):
    reports = _ReportCollector(data).reports
    tm.sinks.deliver(tm.sinks.resolve(target), reports[0])  # The first report opens the log and defines the keys.
    return lambda batch, step: tm.sinks.deliver(tm.sinks.resolve(target), reports[step])


def _make_bare_row_step(data, target, log_manually):
    rows = []
    for report in _ReportCollector(data).reports:
        rows.append({"trackmetrics/step/train": report.step, "trackmetrics/sequence": time.time_ns() // 1000})
        for record in report.records:
            if isinstance(record, Scalars | Ratios | Ledger):
                rows[-1] |= {"trackmetrics/ledger/0": record.text} if isinstance(record, Ledger) else record.values
    log_manually(rows[0], 0)
    return lambda batch, step: log_manually(rows[step], step)


def _make_contender(open_tracker, make_step):
    def run(data):
        with tempfile.TemporaryDirectory() as directory, open_tracker(directory) as (target, log_manually):
            os.environ["TRACKMETRICS_SPILL_DIR"] = directory
            log_step, start = make_step(data, target, log_manually), time.perf_counter()
            for step, batch in enumerate(data):
                log_step(batch, step)
            seconds = time.perf_counter() - start
            tm.flush()
        return {"seconds": seconds}

    return run


def _make_workload(name, goal, open_tracker, step_factories):
    contenders = {label: _make_contender(open_tracker, make_step) for label, make_step in step_factories.items()}
    return Workload(name, goal, make_step_data_factory(STEP_COUNT), contenders)


_STEP_FACTORIES = {"trackmetrics": _make_subject_step, "DanLing": _make_peer_step}
WORKLOADS = [
    _make_workload(f"{STEP_COUNT} stream steps logged to TensorBoard", 10, _open_tensorboard, _STEP_FACTORIES),
    _make_workload(f"{STEP_COUNT} stream steps logged to MLflow", 4, _open_mlflow, _STEP_FACTORIES),
    _make_workload(f"{STEP_COUNT} stream steps logged to W&B", None, _open_wandb, _STEP_FACTORIES),
    _make_workload(
        f"{STEP_COUNT} finished reports delivered to W&B",
        0.67,  # At most 1.5 times as long.
        _open_wandb,
        {"trackmetrics": _make_delivery_step, "run.log": _make_bare_row_step},
    ),
]
