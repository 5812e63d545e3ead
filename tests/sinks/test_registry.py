import csv
import subprocess
import sys
from pathlib import Path

import mlflow
import pytest
from accelerate import PartialState, tracking
from lightning.fabric.loggers.logger import _DummyExperiment
from lightning.pytorch import loggers

from tests import trackers
from tests.sinks import samples
from trackmetrics import sinks


def log_steps(target, steps=(0, 1)):
    sinks.check(target)
    assert sinks.resolve(target) is sinks.resolve(target)
    assert all(sinks.deliver(sinks.resolve(target), samples.make_step_report(step)) for step in steps)


def assert_logged(tracker):
    assert tracker.read_scalars("train/acc/avg") == [(0, 0), (1, 0.125)]
    assert sorted(tracker.read_ledger()) == [samples.make_entry(0), samples.make_entry(1)]


@pytest.fixture
def fluent_mlflow(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", trackers.get_mlflow_uri())
    yield
    mlflow.set_tracking_uri(None)


def test_importing_loads_no_tracker_and_drawing_no_pyplot():
    code = """
import sys
import trackmetrics.sinks
assert not {"wandb", "mlflow", "tensorboard", "tensorboardX", "matplotlib", "lightning"} & set(sys.modules)
from tests.sinks import samples
trackmetrics.sinks.rendering.render_png(samples.make_heatmap(2))
assert "matplotlib.pyplot" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    "target", [3, [], {"a": 1}, csv, sinks.Sink, "", "s3://bucket/logs", Path("memory://bucket"), b"logs"]
)
def test_other_objects_are_refused(target):
    with pytest.raises(TypeError, match=r"Cannot log to .*SummaryWriter"):
        sinks.check(target)


def test_other_sources_are_refused(tmp_path):
    for source, error in [(3, TypeError), (None, TypeError), (tmp_path, ValueError), (tmp_path / "x", OSError)]:
        with pytest.raises(error, match="A source is"):
            sinks.read_ledger(source)


def test_a_missing_tracker_names_its_extra():
    code = "import sys; sys.modules['mlflow'] = None; import trackmetrics as tm; tm.sinks.resolve('mlflow:abc')"
    assert "trackmetrics[mlflow]" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


def test_check_creates_no_files(tmp_path):
    for target in (tmp_path / "a", loggers.TensorBoardLogger(tmp_path), loggers.WandbLogger(save_dir=tmp_path)):
        sinks.check(target)
    assert not list(tmp_path.iterdir())


def test_placeholders_on_other_ranks_resolve_to_none():
    for target in (None, _DummyExperiment(), loggers.logger.DummyLogger(), tracking.GeneralTracker(_blank=True)):
        assert sinks.resolve(target) is None


def test_the_mlflow_module_its_run_and_its_id(tmp_path, fluent_mlflow):
    tracker = trackers.open_tracker("mlflow", tmp_path)
    with mlflow.start_run(tracker.run_id) as run:
        log_steps(mlflow, [0])
        log_steps(run, [1])
    forms = (run, tracker.run, tracker.target, f"mlflow:{tracker.run_id}")
    assert len({id(sinks.resolve(form)) for form in forms}) == 1
    assert [len(list(sinks.read_ledger(form))) for form in forms] == [2] * 4
    assert_logged(tracker)
    with pytest.warns(sinks.SinkWarning, match="no active run"):
        sinks.deliver(sinks.resolve(mlflow), samples.make_step_report(2))
    assert mlflow.active_run() is None


def test_lightning_wandb(tmp_path):
    logger = loggers.WandbLogger(save_dir=tmp_path, offline=True)
    log_steps(logger)
    assert_logged(trackers.Wandb(tmp_path, logger.experiment))


def test_lightning_mlflow(tmp_path, fluent_mlflow):
    logger = loggers.MLFlowLogger(
        tmp_path.name, tracking_uri=trackers.get_mlflow_uri(), artifact_location=str(tmp_path)
    )
    log_steps(logger)
    assert_logged(trackers.MLflow(tmp_path, logger.experiment, logger.run_id))


def test_lightning_tensorboard_continues_after_finalize(tmp_path, recwarn):
    logger = loggers.TensorBoardLogger(tmp_path)
    log_steps(logger, [0])
    logger.finalize("success")
    log_steps(logger, [1])
    assert_logged(trackers.TensorBoard(logger.log_dir, logger.experiment))
    assert not [warning for warning in recwarn if warning.category is sinks.SinkWarning]


def test_lightning_csv_gets_scalars_and_a_directory(tmp_path):
    logger = loggers.CSVLogger(tmp_path)
    log_steps(logger)
    logger.finalize("success")
    with open(f"{logger.log_dir}/metrics.csv") as file:
        assert [(row["step"], row["train/acc/avg"]) for row in csv.DictReader(file)] == [("0", "0.0"), ("1", "0.125")]
    for source in (logger, logger.log_dir, logger.root_dir):
        assert len(list(sinks.read_ledger(source))) == 2


def test_accelerate_tensorboard(tmp_path):
    PartialState(cpu=True)
    tracker = tracking.TensorBoardTracker("run", tmp_path)
    tracker.start()
    log_steps(tracker)
    assert_logged(trackers.TensorBoard(tmp_path / "run", tracker.tracker))


def test_a_tracker_for_numbers_gets_them_and_a_warning():
    rows = []

    class Rows(tracking.GeneralTracker):
        name, requires_logging_directory, tracker = "rows", False, None

        def log(self, values, step):
            rows.append((step, values))

    with pytest.warns(sinks.SinkWarning, match="only numbers"):
        log_steps(Rows(), [8])
    assert rows == [(8, {"train/acc/avg": 1, "terms/train/acc/num": 3, "terms/train/acc/den": 4})]
