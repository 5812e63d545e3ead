"""What belongs to a destination and a phase: best values, the step axis, epoch numbers, attempts and terms."""

import pickle
import signal
import warnings

import mlflow
import pytest
import torch
from mlflow import MlflowClient

import trackmetrics as tm
from tests import trackers
from tests.helpers import RecordingSink
from tests.processes import fork_and_wait, run_in_fork
from tests.trackers import NAMES, open_tracker
from trackmetrics import functional as F
from trackmetrics.records import Table
from trackmetrics.reporting import destinations
from trackmetrics.sinks import mlflow as mlflow_sink

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def make_accuracy():
    return tm.binary_metrics(F.Accuracy())


def update(metrics, correct_count, sample_count=10):
    metrics.update([0.9] * sample_count, [1] * correct_count + [0] * (sample_count - correct_count))


def log_epoch(metrics, target, correct_count, phase="val", **options):
    update(metrics.reset(), correct_count)
    metrics.log_to(target, phase=phase, epoch_end=True, figures=False, **options)


def load_copy(state):
    metrics = make_accuracy()
    metrics.load_state_dict(state)
    return metrics


def get_terms(tracker, key="val/acc"):
    return tracker.sum_terms(f"terms/{key}/num"), tracker.sum_terms(f"terms/{key}/den")


@pytest.fixture
def log(tmp_path):
    return open_tracker("folder", tmp_path)


def test_a_rollback_hides_no_epoch_that_is_not_repeated(log):
    metrics, states = make_accuracy(), []
    for epoch, correct_count in enumerate([1, 2, 3, 9, 5]):
        log_epoch(metrics, log.target, correct_count, step=10 * epoch)
        states.append(metrics.state_dict())
    metrics.load_state_dict(states[1])
    log_epoch(metrics, log.target, 7, "test")
    assert (tm.replay(log.source, phase="val").acc, tm.replay(log.source, phase="test", epoch=0).acc) == (0.5, 0.7)

    log_epoch(metrics, log.target, 6, step=100)
    assert [tm.replay(log.source, phase="val", epoch=epoch).acc for epoch in range(5)] == [0.1, 0.2, 0.6, 0.9, 0.5]
    assert tm.replay(log.source, phase="val", steps=(20, 20)).acc == 0.3
    assert get_terms(log) == (26, 60) and log.read_summary("val/acc/best") == 0.9


def test_a_best_value_does_not_survive_the_repeat_of_its_epoch(log):
    log_epoch(metrics := make_accuracy(), log.target, 5)
    state = metrics.state_dict()
    log_epoch(metrics, log.target, 9)
    log_epoch(load_copy(state), log.target, 4)
    assert (log.read_summary("val/acc/best"), log.read_summary("val/acc/best_epoch"), get_terms(log)) == (
        0.5,
        0,
        (9, 20),
    )


def log_in_new_process(directory, correct_counts, first_epoch):
    metrics = make_accuracy()
    for index, correct_count in enumerate(correct_counts):
        log_epoch(metrics, directory, correct_count, epoch=None if first_epoch is None else first_epoch + index)


def test_a_process_without_state_continues_a_log_from_a_later_epoch(log):
    run_in_fork(log_in_new_process, log.target, [1, 10, 2, 3], None)
    run_in_fork(log_in_new_process, log.target, [5, 4], 4)
    assert [step for step, _ in log.read_scalars("val/acc/epoch")] == [1, 2, 3, 4, 5, 6]
    assert (log.read_summary("val/acc/best"), log.read_summary("val/acc/best_epoch"), get_terms(log)) == (
        1,
        1,
        (25, 60),
    )
    assert [tm.replay(log.source, epoch=epoch).acc for epoch in (1, 5)] == [1, 0.4]


def test_a_process_without_state_or_epoch_is_a_new_attempt(log):
    run_in_fork(log_in_new_process, log.target, [1, 10], None)
    run_in_fork(log_in_new_process, log.target, [5, 4], None)
    with pytest.warns(RuntimeWarning, match="2 attempts"):
        assert tm.replay(log.source).acc == 0.4
    assert [tm.replay(log.source, attempt=attempt, steps=(1, 2)).acc for attempt in (0, 1)] == [0.55, 0.45]
    assert (log.read_summary("val/acc/best"), get_terms(log)) == (0.5, (9, 20))


def test_two_passes_under_one_epoch_number_are_reachable_by_their_steps(log):
    metrics = make_accuracy()
    for step, correct_count in [(5, 2), (10, 8)]:
        log_epoch(metrics, log.target, correct_count, step=step, epoch=0)
    assert [tm.replay(log.source, steps=(step, step)).acc for step in (5, 10)] == [0.2, 0.8]
    assert tm.replay(log.source, epoch=0).acc == 0.8


def test_an_unlogged_pass_is_not_given_a_phase(log):
    update(metrics := make_accuracy(), 100, 100)
    log_epoch(metrics, log.target, 5)
    assert get_terms(log) == (5, 10) and tm.replay(log.source, steps=(0, 9)).acc == 0.5


def test_each_phase_of_one_container_has_its_own_steps_epochs_and_tail(log):
    metrics = make_accuracy()
    for _ in range(2):
        update(metrics.reset(), 10)
        metrics.log_to(log.target, phase="train")
        update(metrics, 0)
        log_epoch(metrics, log.target, 3)
    assert log.read_terms("terms/train/acc/num") == [(1, 10), (2, 0), (3, 10), (4, 0)]
    assert log.read_terms("terms/val/acc/num") == [(1, 3), (2, 3)]
    assert [tm.replay(log.source, phase=phase, epoch=1).acc for phase in ("train", "val")] == [0.5, 0.3]


def log_nested_runs(uri, experiment_id):
    mlflow.set_tracking_uri(uri)
    metrics, results = make_accuracy(), []
    with mlflow.start_run(experiment_id=experiment_id):
        for correct_count in (10, 0):
            with mlflow.start_run(experiment_id=experiment_id, nested=True) as run:
                log_epoch(metrics, mlflow, correct_count)
            (best,) = MlflowClient().get_metric_history(run.info.run_id, "val/acc/best")
            results.append((best.value, best.step, tm.replay(run, epoch=0).acc))
    return results


def test_each_run_of_one_container_starts_afresh(tmp_path):
    experiment_id = open_tracker("mlflow", tmp_path).experiment
    assert run_in_fork(log_nested_runs, trackers.get_mlflow_uri(), experiment_id).value == [(1, 1, 1), (0, 1, 0)]


@pytest.mark.parametrize("reuses_container", [False, True])
def test_a_shared_directory_does_not_shift_the_steps_of_other_sinks(log, reuses_container):
    metrics = make_accuracy()
    for _ in range(2):
        metrics, sink = metrics.reset() if reuses_container else make_accuracy(), RecordingSink()
        for _ in range(3):
            update(metrics, 5)
            metrics.log_to(log.target, sink)
        assert [(report.epoch, report.step) for report in sink.reports] == [(0, 1), (0, 2), (0, 3)]
    assert [step for step, _ in log.read_scalars("acc/val")] == [1, 2, 3, 4, 5, 6]


def test_runs_that_one_container_serves_in_turn_are_independent():
    metrics, sinks = make_accuracy(), [RecordingSink(), RecordingSink()]
    for index in range(4):
        log_epoch(metrics, sinks[index % 2], index)
    assert sinks[1].get_points("terms/val/acc/num") == [(1, 1), (2, 3)]
    assert [report.epoch for report in sinks[1].reports] == [0, 1]


def test_a_sink_that_skips_epochs_keeps_the_numbers_of_its_run():
    metrics, every, sparse = make_accuracy(), RecordingSink(), RecordingSink()
    for epoch in range(7):
        log_epoch(metrics, [every, sparse if epoch % 3 == 0 else None], epoch)
    assert [(report.epoch, report.step) for report in sparse.reports] == [(0, 1), (3, 4), (6, 7)]


def log_steps(metrics, target, steps, correct_count):
    for step in steps:
        update(metrics, correct_count)
        metrics.log_to(target, step=step, phase="val")


@pytest.mark.parametrize("name", NAMES)
def test_terms_add_up_after_repeated_resumes(name, tmp_path):
    with open_tracker(name, tmp_path) as tracker:
        log_steps(metrics := make_accuracy(), tracker.target, range(10), 5)
        state = metrics.state_dict()
        log_steps(metrics, tracker.target, range(10, 19), 10)
        log_steps(metrics := load_copy(state), tracker.target, range(10, 13), 5)
        state = metrics.state_dict()
        log_steps(metrics, tracker.target, range(13, 15), 0)
        log_steps(metrics := load_copy(state), tracker.target, range(13, 20), 5)
        metrics.log_to(tracker.target, step=19, phase="val", epoch_end=True, figures=False)
    points = tracker.read_terms("terms/val/acc/num")
    assert [sum(value for other, value in points if other == step) for step in range(20)] == [5] * 20
    assert get_terms(tracker) == (100, 200)
    assert tm.replay(tracker.source).acc == tm.replay(tracker.source, steps=(12, 16)).acc == 0.5


@pytest.mark.parametrize("restore", [lambda saved: load_copy(saved[0]), lambda saved: pickle.loads(saved[1])])
@pytest.mark.parametrize("steps", [range(6), [0, 0, 0, 0, 1, 1], [0, 1, 2, 5, 6, 9]])
def test_terms_of_a_custom_sink_add_up_after_a_resume_in_the_same_process(restore, steps):
    log_steps(metrics := make_accuracy(), sink := RecordingSink(), steps[:3], 5)
    saved = metrics.state_dict(), pickle.dumps(metrics)
    log_steps(metrics, sink, steps[3:], 10)
    log_steps(restore(saved), sink, steps[3:], 5)
    assert (sink.sum_values("terms/val/acc/num"), sink.sum_values("terms/val/acc/den")) == (30, 60)


def test_steps_that_restart_in_each_epoch_are_not_repeats(log):
    metrics = make_accuracy()
    for _ in range(3):
        log_steps(metrics.reset(), log.target, range(4), 5)
        metrics = load_copy(metrics.state_dict())
    assert get_terms(log) == (60, 120)


def test_an_epoch_that_is_restarted_after_a_resume_counts_once(log):
    log_steps(metrics := make_accuracy(), log.target, range(4), 10)
    metrics = load_copy(metrics.state_dict()).reset()
    for step in range(6):
        update(metrics, 5)
        metrics.log_to(log.target, step=step, epoch=0, phase="val", epoch_end=step == 5, figures=False)
    assert get_terms(log) == (30, 60)
    assert tm.replay(log.source, epoch=0).acc == tm.replay(log.source, steps=(0, 5)).acc == 0.5


def test_terms_are_retracted_once_a_stalled_server_responds(tmp_path, monkeypatch, mlflow_server):
    monkeypatch.setattr(destinations, "READ_TIMEOUT_SECONDS", 0.1)
    tracker = mlflow_server.create_tracker(tmp_path)
    log_steps(metrics := make_accuracy(), tracker.target, range(3), 5)
    state = metrics.state_dict()
    log_steps(metrics, tracker.target, range(3, 6), 10)
    tm.flush()
    mlflow_server.signal(signal.SIGSTOP)
    try:
        log_steps(metrics := load_copy(state), tracker.target, range(3, 6), 5)
    finally:
        mlflow_server.signal(signal.SIGCONT)
    assert get_terms(tracker) == (30, 60)


def test_a_checkpoint_carries_the_reports_that_a_sink_has_not_stored(tmp_path, monkeypatch):
    (directory := tmp_path / "folder").write_text("a file in place of the directory")
    with warnings.catch_warnings(action="ignore"):
        state = run_in_fork(log_and_save, directory).value
    directory.unlink()
    monkeypatch.setenv("TRACKMETRICS_SPILL_DIR", str(tmp_path / "empty disk"))
    log_steps(load_copy(pickle.loads(state)), directory, [5], 5)
    assert trackers.Folder(directory).read_scalars("val/acc/val") == [(step, 0.5) for step in range(6)]


def log_and_save(directory):
    log_steps(metrics := make_accuracy(), directory, range(5), 5)
    return pickle.dumps(metrics.state_dict())


def test_a_failed_epoch_end_arrives_later(log):
    metrics = tm.binary_metrics()
    log_epoch(metrics, log.target, 1)
    (subdirectory,) = log.target.iterdir()
    moved = subdirectory.rename(log.target.with_name("moved"))
    subdirectory.write_text("a file in place of the directory")
    with pytest.warns(tm.sinks.SinkWarning):
        log_epoch(metrics, log.target, 2)
    assert "auroc" in tm.replay(log.source, epoch=1)  # From the write-ahead log.
    subdirectory.unlink()
    moved.rename(subdirectory)
    log_epoch(metrics, log.target, 3)
    assert log.read_scalars("val/acc/epoch") == [(1, 0.1), (2, 0.2), (3, 0.3)]


def test_a_merged_meter_logs_its_new_mean():
    first, second, sink = tm.AverageMeter("loss"), tm.AverageMeter("loss"), RecordingSink()
    first.update(1.0), second.update(3.0)
    first.log_to(sink)
    first.merge(second).log_to(sink)
    assert sink.get_points("loss/avg")[-1][1] == sink.compute_ratio("loss") == 2


def test_a_falsy_sink_gets_reports():
    class SizedSink(RecordingSink):
        def __len__(self):
            return len(self.reports)

    log_epoch(make_accuracy(), first := SizedSink(), 5)
    tm.ExperimentLogger(second := SizedSink()).log_metric("x", 1.0)
    assert len(first) == len(second) == 1


def test_the_window_covers_the_updates_since_the_previous_call():
    metrics, sink = (
        tm.MultiTaskMetrics(a=tm.binary_metrics(), loss=tm.AverageMeter(), aggregate="macro"),
        RecordingSink(),
    )
    for step in range(1, 8):
        metrics.update(a=([0.9] * step, [step % 2] * step), loss=(float(step), step))
        if step in (1, 3, 6, 7):
            metrics.log_to(sink)
    assert sink.get_points("a/acc/window") == [(3, 3 / 5), (6, 5 / 15)]
    assert sink.get_points("loss/window") == [(3, 13 / 5), (6, 77 / 15)]
    assert "aggregate/f1/window" in sink.get_keys() and not any("auroc/window" in key for key in sink.get_keys())


def test_views_select_the_scalars():
    update(metrics := make_accuracy(), 5)
    for views, expected in [("avg", {"acc/avg"}), (["val", "bat"], {"acc/val", "acc/bat"}), ((), set())]:
        metrics.log_to(sink := RecordingSink(), views=views)
        assert sink.get_keys() == expected | {"terms/acc/num", "terms/acc/den"}
    with pytest.raises(ValueError, match="views"):
        metrics.log_to(sink, views=["mean"])


@pytest.mark.parametrize("class_count", [20, 21])
def test_more_than_twenty_classes_go_to_a_table_and_the_ledger(class_count, tmp_path):
    metrics, sink = tm.multiclass_metrics(class_count, F.IoU(average=None), F.Accuracy()), RecordingSink()
    metrics.update(torch.randint(class_count, (500,)), torch.randint(class_count, (500,)))
    metrics.log_to(sink, tmp_path, epoch_end=True, figures=class_count > 20)
    per_class_keys = [key for key in (*sink.get_keys(), *sink.get_summary()) if "iou" in key]
    assert bool(per_class_keys) == (class_count == 20) and torch.equal(tm.replay(tmp_path).iou, metrics.avg.iou)
    if class_count > 20:
        (table,) = [table for table in sink.get_records(Table) if table.key == "iou/per_class"]
        assert [value for _, value in table.rows] == metrics.avg.iou.tolist()


def test_a_databricks_run_is_logged_less_often_and_stays_exact(tmp_path, monkeypatch):
    tracker = open_tracker("mlflow", tmp_path)
    monkeypatch.setattr(mlflow_sink, "UNTHINNED_POINT_COUNT", 50)
    monkeypatch.setattr(MlflowClient, "tracking_uri", "databricks")  # Its store is still the local database.
    log_steps(metrics := make_accuracy(), sink := tm.sinks.MLflowSink(tracker.client, tracker.run_id), range(300), 5)
    metrics.log_to(sink, step=299, phase="val", epoch_end=True, figures=False)
    assert len(tracker.read_scalars("val/acc/val")) < 60 and get_terms(tracker) == (1500, 3000)


def resume_from_alternating_ranks(rank, world_size, directory):
    metrics = make_accuracy()
    for index, saving_rank in enumerate([1, 0, 1, 1, 0]):
        log_steps(metrics, directory, [None] * 2, 5)
        states = [None] * world_size
        torch.distributed.all_gather_object(states, metrics.sync().state_dict())
        log_steps(metrics, directory, [None], 10)
        metrics = load_copy(states[saving_rank])
        if index == 2:
            metrics.log_to(directory, phase="val", epoch_end=True, figures=False)
            metrics.reset()
    log_steps(metrics, directory, [None], 5)
    metrics.log_to(directory, phase="val", epoch_end=True, figures=False)


def test_the_checkpoint_of_any_rank_resumes_the_log(log, jobs):
    jobs(2).run(resume_from_alternating_ranks, log.target)
    assert get_terms(log) == (110, 220) and log.read_scalars("val/acc/epoch") == [(6, 0.5), (11, 0.5)]
    assert [tm.replay(log.source, epoch=epoch).acc for epoch in (0, 1)] == [0.5, 0.5]
    assert tm.replay(log.source, steps=(1, 11)).acc == 0.5


def log_from_parent_and_fork(directory):
    log_epoch(make_accuracy(), directory, 5)
    return fork_and_wait(log_epoch, make_accuracy(), directory, 1).warnings


def test_a_forked_process_that_logs_to_its_parents_directory_gets_a_warning(log):
    (message,) = run_in_fork(log_from_parent_and_fork, log.target).value
    assert "fork" in message and get_terms(log) == (5, 10)
