import csv
import json
import pickle
import signal
import socket

import mlflow
import pytest
from mlflow import MlflowClient

import trackmetrics as tm
from tests import trackers
from tests.processes import run_in_fork
from tests.sinks import samples
from trackmetrics import sinks
from trackmetrics.delivery import lifecycle
from trackmetrics.records import Report, Summary


def test_a_server_that_stalls_stops_and_restarts_loses_nothing(tmp_path, monkeypatch, mlflow_server):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    server, tracker = mlflow_server, mlflow_server.create_tracker(tmp_path)
    sink = sinks.resolve(tracker.target)
    log_directory = sink.get_log_directory()

    server.signal(signal.SIGSTOP)
    samples.log_steps(sink, range(500))
    sinks.deliver(sink, Report(500, "val", 0, [Summary({"best": 1, "early": 1}), *samples.make_figures()]))
    with pytest.warns(sinks.SinkWarning, match=f"trackmetrics push {log_directory} mlflow:{tracker.run_id}"):
        sinks.flush(0.2)
    assert len(list(sinks.read_ledger(log_directory))) == 500
    server.signal(signal.SIGCONT)
    sinks.flush(60)
    assert not log_directory.exists()

    server.kill()
    samples.log_steps(sink, range(500, 520))
    sinks.deliver(sink, Report(520, "val", 1, [Summary({"best": 2})]))
    with pytest.warns(sinks.SinkWarning, match="MlflowException"):
        sinks.flush(60)
    server.start()
    sinks.flush(60)

    assert sorted(tracker.read_terms("terms/train/acc/num")) == [(step, 3) for step in range(520)]
    assert sorted(tracker.read_ledger()) == sorted(map(samples.make_entry, range(520)))
    assert (tracker.read_summary("best"), tracker.read_summary("early")) == (2, 1)
    assert tracker.list_artifacts() == {figure.key for figure in samples.make_figures()}
    assert not log_directory.exists()


def log_to_silent_server(uri, spill):
    lifecycle.FLUSH_TIMEOUT_SECONDS = 0.2
    samples.log_steps(sinks.MLflowSink(MlflowClient(uri), "abc", spill=spill), [0])


def test_exit_is_bounded_while_the_server_is_silent(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert run_in_fork(log_to_silent_server, f"http://127.0.0.1:{silent.getsockname()[1]}", tmp_path).exit_code == 0
    assert list(sinks.read_ledger(tmp_path / "abc")) == [samples.make_entry(0)]


def test_reports_for_a_deleted_run_are_kept_until_it_is_restored(tmp_path):
    tracker = trackers.open_tracker("mlflow", tmp_path)
    tracker.client.delete_run(tracker.run_id)
    with pytest.warns(sinks.SinkWarning, match="deleted"):
        samples.log_steps(tracker.target, range(3))
        sinks.flush()
    tracker.client.restore_run(tracker.run_id)
    assert sinks.push(tracker.target.get_log_directory(), tracker.target) == 3
    assert tracker.sum_terms("terms/train/acc/num") == 9


def test_a_failing_artifact_store_does_not_delay_metrics(tmp_path):
    (tmp_path / "mlflow").write_text("a file in place of the artifact directory")
    tracker = trackers.open_tracker("mlflow", tmp_path)
    with pytest.warns(sinks.SinkWarning):
        for step in range(3):
            samples.log_steps(tracker.target, [step])
            assert tracker.sum_terms("terms/train/acc/num") == 3 * (step + 1)
    (tmp_path / "mlflow").unlink()
    assert len(tracker.read_ledger()) == 3


def log_in_fluent_run(uri, run_id):
    mlflow.set_tracking_uri(uri)
    with mlflow.start_run(run_id) as run:
        mlflow.log_dict({"user": "value"}, "summary.json")
        model = mlflow.set_active_model(name="model")
        sinks.deliver(sinks.resolve(run), Report(0, "val", 0, [Summary({"val/acc/epoch": 0.5})]))
    linked_keys = [metric.key for metric in mlflow.get_logged_model(model.model_id).metrics]
    return mlflow.get_run(run_id).data.metrics, linked_keys


def test_a_finished_run_is_complete_linked_to_the_model_and_keeps_user_files(tmp_path):
    tracker = trackers.open_tracker("mlflow", tmp_path)
    result = run_in_fork(log_in_fluent_run, trackers.get_mlflow_uri(), tracker.run_id)
    assert result.value == ({"val/acc/epoch": 0.5}, ["val/acc/epoch"])
    assert json.loads(tracker.read_files()["summary.json"]) == {"user": "value"}


def test_curves_are_unrounded_and_the_summary_is_logged_as_metrics(tmp_path):
    tracker = trackers.open_tracker("mlflow", tmp_path)
    assert pickle.loads(pickle.dumps(tracker.target)).identity == tracker.target.identity
    curves = samples.make_curves("roc")
    sinks.deliver(sinks.resolve(tracker.target), Report(5, "val", 0, [curves, Summary({"val/acc/best": 0.5})]))
    (table,) = [content for path, content in tracker.read_files().items() if path.endswith(".csv")]
    rows = list(csv.DictReader(table.decode().splitlines()))
    assert [float(row["Precision"]) for row in rows if row["series"] == "dog"] == curves.lines[1].y.tolist()
    assert tracker.client.get_run(tracker.run_id).data.metrics == {"val/acc/best": 0.5}


def test_a_thousand_epochs_of_tables_and_summaries(tmp_path):
    tracker = trackers.open_tracker("mlflow", tmp_path)
    for epoch in range(1000):
        report = Report(epoch, "val", epoch, [samples.make_table(), Summary({"val/acc/best_epoch": epoch})])
        sinks.deliver(sinks.resolve(tracker.target), report)
        if epoch % 250 == 0:
            sinks.flush()
    sinks.flush()
    assert len(tracker.client.list_artifacts(tracker.run_id, "val/per_class")) == 1000
    assert tracker.read_summary("val/acc/best_epoch") == 999


def test_state_dict_flushes_a_responsive_server(tmp_path):
    tracker, metrics = trackers.open_tracker("mlflow", tmp_path), tm.binary_metrics()
    metrics.update([0.9, 0.2], [1, 1])
    metrics.log_to(tracker.target)
    metrics.state_dict()
    assert tracker.client.get_run(tracker.run_id).data.metrics["z_terms/acc/den"] == 2
