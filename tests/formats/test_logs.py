"""Logs of ledger version 1 and folder version 1 replay, push and resume, from every sink."""

import json
import shutil
import sqlite3
from contextlib import ExitStack, closing

import pytest
from sklearn.metrics import confusion_matrix

import trackmetrics as tm
from tests.formats import scenario
from tests.formats.expected import SAMPLES_DIRECTORY, compute_expected_result, concatenate_steps, load_checkpoint
from tests.helpers import RecordingSink, assert_close
from trackmetrics.cli import main

TOLERANCE = 1e-6
EPOCH_STEPS = [range(3), range(3, 6), range(6, 9)]
parametrize_sinks = pytest.mark.parametrize("sink_name", ["folder", "tensorboard", "wandb", "mlflow"])


def open_source(sink_name, sample_directory):
    """Return the argument of `replay` for a stored log."""
    if sink_name != "mlflow":
        return sample_directory / sink_name
    from mlflow import MlflowClient

    database_file = sample_directory / "mlflow" / "mlflow.db"
    with closing(sqlite3.connect(database_file, autocommit=True)) as database:
        statement = "UPDATE runs SET artifact_uri = replace(artifact_uri, ?, ?) RETURNING run_uuid"
        ((run_id,),) = database.execute(statement, (scenario.DIRECTORY_PLACEHOLDER, str(sample_directory))).fetchall()
    return tm.sinks.MLflowSink(MlflowClient(f"sqlite:///{database_file}"), run_id)


def reopen_sink(sink_name, source, stack):
    """Return the argument of `log_to` that continues the stored run. `stack` closes it."""
    if sink_name == "tensorboard":
        from torch.utils.tensorboard import SummaryWriter

        return stack.enter_context(SummaryWriter(str(source)))
    if sink_name == "wandb":
        import wandb

        settings = wandb.Settings(console="off")
        return stack.enter_context(wandb.init(dir=source.parent, id=scenario.RUN_NAME, settings=settings))
    return source


@parametrize_sinks
def test_log_replays_and_continues_from_its_checkpoint(sink_name, sample_directory):
    source = open_source(sink_name, sample_directory)
    for epoch in (0, 1):
        assert_close(tm.replay(source, epoch=epoch), compute_expected_result(EPOCH_STEPS[epoch]), TOLERANCE)
    assert_close(tm.replay(source, steps=(2, 4)).multiclass.f1, compute_expected_result([2, 3, 4])["multiclass"]["f1"])
    with pytest.warns(RuntimeWarning, match="step 6"):
        assert_close(tm.replay(source, epoch=2).loss, compute_expected_result([6])["loss"])

    metrics = load_checkpoint(scenario.make_container("global"), sample_directory, "step-7")
    scenario.update_container(metrics, 8)
    with ExitStack() as stack:
        metrics.log_to(reopen_sink(sink_name, source, stack), step=8, phase="val", epoch_end=True, figures=False)
        tm.flush()
    for epoch, steps in enumerate(EPOCH_STEPS):
        assert_close(tm.replay(source, epoch=epoch), compute_expected_result(steps), TOLERANCE)


def test_resume_sends_only_undelivered_terms_and_keeps_best_values(sample_directory):
    metrics = load_checkpoint(scenario.make_container("global"), sample_directory, "step-7")
    scenario.update_container(metrics, 8)
    metrics.log_to(sample_directory / "folder", step=8, phase="val", epoch_end=True, figures=False)
    tm.sinks.push(sample_directory / "folder", sink := RecordingSink())
    denominators = sink.get_points("terms/val/binary/acc/den")
    assert sum(value for step, value in denominators if step > 6) == 2 * scenario.BATCH_SIZE
    results = [compute_expected_result(steps) for steps in EPOCH_STEPS]
    for task in scenario.TASKS[:3]:
        values, summary = [result[task]["f1"] for result in results], sink.get_summary()
        assert summary[f"val/{task}/f1/best"] == pytest.approx(max(values))
        assert summary[f"val/{task}/f1/best_epoch"] == values.index(max(values))


def test_folder_pushes_scalars_figures_and_ledger(sample_directory, tmp_path):
    sink = RecordingSink()
    for target in (sink, tmp_path / "copy"):
        assert tm.sinks.push(sample_directory / "folder", target) > 0
        assert tm.sinks.push(sample_directory / "folder", target) == 0
    assert_close(tm.replay(tmp_path / "copy", epoch=1), compute_expected_result(EPOCH_STEPS[1]), TOLERANCE)
    assert dict(sink.get_points("val/lr")) == {step: 0.5**step for step in range(7)}
    figures = sink.get_figures()
    shared_names = "per_class pr_curve roc_curve scores"
    names_by_task = {
        "binary": f"{shared_names} confusion_matrix reliability",
        "multiclass": f"{shared_names} confusion_matrix",
        "multilabel": shared_names,
        "regression": "residuals predicted_vs_true",
    }
    keys = {f"val/{task}/{name}" for task, names in names_by_task.items() for name in names.split()}
    assert figures.keys() == keys | {"val/image"}
    logits, classes = concatenate_steps("multiclass", EPOCH_STEPS[0])
    heatmap = figures["val/multiclass/confusion_matrix"]
    assert list(heatmap.labels) == scenario.CLASS_NAMES
    assert heatmap.counts.tolist() == confusion_matrix(classes, logits.argmax(1)).tolist()
    assert_close(figures["val/binary/roc_curve"].lines[0].area, compute_expected_result(range(3))["binary"]["auroc"])
    assert figures["val/image"].png.startswith(b"\x89PNG")


def test_ledger_with_aggregate_replays():
    directory = SAMPLES_DIRECTORY / "ledger-version-1"
    assert_close(tm.replay(directory), json.loads((directory / "avg.json").read_text()), 1e-12)


def test_ledger_of_unknown_version_is_rejected(tmp_path):
    shutil.copytree(SAMPLES_DIRECTORY / "ledger-version-1", tmp_path / "run")
    (file,) = (tmp_path / "run").glob("*/records.jsonl")
    file.write_text(file.read_text().replace('version\\":1', 'version\\":99'))
    with pytest.raises(ValueError, match="version 99"):
        tm.replay(tmp_path / "run")


def test_history_and_report_read_version_1(sample_directory, tmp_path):
    with pytest.warns(RuntimeWarning, match="epoch 2 .*partial"):
        history = tm.read_history(sample_directory / "folder").query("task == 'multiclass' and metric == 'f1'")
    expected = [compute_expected_result(steps)["multiclass"]["f1"] for steps in (*EPOCH_STEPS[:2], [6])]
    assert history.value.tolist() == pytest.approx(expected)
    assert main(["report", str(sample_directory / "folder"), "--epoch", "0", "-o", str(tmp_path / "report.html")]) == 0
    assert '<img alt="val/multiclass/confusion_matrix"' in (tmp_path / "report.html").read_text()


def test_mlflow_terms_without_the_prefix_are_found_for_a_resume(sample_directory):
    sinks = open_source("mlflow", sample_directory), tm.sinks.FolderSink(sample_directory / "folder")
    in_mlflow, in_directory = (
        sorted((term.step, term.value) for term in sink.read_stored_terms(["terms/val/binary/acc/den"]))
        for sink in sinks
    )
    assert in_mlflow == in_directory != []
