"""Terms add up, at each step and in total, whenever steps are logged again."""

import json
import os
import pickle
import random
import shutil
import signal
from collections import Counter

import pytest
import torch

import trackmetrics as tm
from tests.helpers import RecordingSink
from tests.logs.test_runs import get_terms, load_copy, log_steps, make_accuracy, update
from tests.processes import run_in_fork
from tests.trackers import NAMES, open_tracker
from trackmetrics.delivery import journal
from trackmetrics.records import Ratios, Report

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

EPOCH_LENGTH, EPOCH_COUNT = 4, 4
# The ``step=`` of a call, from its index in the run.
STEP_FUNCTIONS = {
    "default": lambda index: None,
    "global": lambda index: 10 * index,
    "batch index": lambda index: index % EPOCH_LENGTH,
    "epoch": lambda index: index // EPOCH_LENGTH,
    "constant": lambda index: 0,
}


def sum_by_step(points):
    sums = Counter()
    for step, value in points:
        sums[step] += value
    return sums


def train_with_resumes(targets, get_step, seed, closes_epochs=True):
    """Abandon up to 9 calls after each checkpoint. Return the correct counts of the calls that remain."""
    rng, metrics, history, call_count = random.Random(seed), make_accuracy(), [], EPOCH_LENGTH * EPOCH_COUNT

    def log_calls(count):
        for index in range(len(history), min(len(history) + count, call_count)):
            history.append(rng.randrange(11))
            update(metrics if index % EPOCH_LENGTH else metrics.reset(), history[-1])
            is_epoch_end = closes_epochs and (index + 1) % EPOCH_LENGTH == 0
            metrics.log_to(targets, step=get_step(index), phase="val", epoch_end=is_epoch_end, figures=False)

    while len(history) < call_count:
        log_calls(rng.randint(1, 3))
        state, pickled, saved_count = metrics.state_dict(), pickle.dumps(metrics), len(history)
        for _ in range(rng.randrange(3)):
            log_calls(rng.randrange(10))
            metrics, history = load_copy(state) if rng.random() < 0.7 else pickle.loads(pickled), history[:saved_count]
    return history


def assert_terms(read_terms, get_step, history):
    steps = [index + 1 if get_step(index) is None else get_step(index) for index in range(len(history))]
    assert sum_by_step(read_terms("terms/val/acc/num")) == sum_by_step(zip(steps, history))
    assert sum_by_step(read_terms("terms/val/acc/den")) == sum_by_step((step, 10) for step in steps)
    return steps


@pytest.mark.parametrize("closes_epochs", [True, False])
@pytest.mark.parametrize("kind", STEP_FUNCTIONS)
def test_terms_windows_and_best_values_match_the_surviving_calls(kind, closes_epochs, tmp_path):
    for seed in range(int(os.environ.get("SEED_COUNT", "4"))):
        log, sink = open_tracker("folder", tmp_path / str(seed)), RecordingSink()
        history = train_with_resumes([log.target, sink], STEP_FUNCTIONS[kind], seed, closes_epochs)
        assert_terms(sink.get_points, STEP_FUNCTIONS[kind], history)
        steps = assert_terms(log.read_terms, STEP_FUNCTIONS[kind], history)
        for first, last in [(0, 1000), (steps[5], steps[6])]:
            counts = [count for step, count in zip(steps, history) if first <= step <= last]
            assert tm.replay(log.source, steps=(first, last)).acc == sum(counts) / (10 * len(counts)), seed
        epochs = (torch.tensor(history).view(EPOCH_COUNT, -1).sum(1).double() / (10 * EPOCH_LENGTH)).tolist()
        assert [tm.replay(log.source, epoch=epoch, steps=(0, 1000)).acc for epoch in range(EPOCH_COUNT)] == epochs
        if closes_epochs:
            assert log.read_summary("val/acc/best") == sink.get_summary()["val/acc/best"] == max(epochs), seed


@pytest.mark.parametrize("name", NAMES[1:])
def test_each_tracker_is_exact_when_steps_restart_in_each_epoch(name, tmp_path):
    with open_tracker(name, tmp_path) as tracker:
        history = train_with_resumes(tracker.target, STEP_FUNCTIONS["batch index"], seed=1)
    assert_terms(tracker.read_terms, STEP_FUNCTIONS["batch index"], history)


def test_a_rollback_with_restarting_steps_leaves_later_epochs_readable(tmp_path):
    log, metrics, states = open_tracker("folder", tmp_path), make_accuracy(), []
    for correct_count in (1, 2, 3, 4):
        log_steps(metrics.reset(), log.target, range(3), correct_count)
        states.append(metrics.state_dict())
    log_steps(load_copy(states[1]).reset(), log.target, range(3), 9)
    assert [tm.replay(log.source, epoch=epoch, steps=(0, 2)).acc for epoch in range(4)] == [0.1, 0.2, 0.9, 0.4]
    assert get_terms(log) == (36, 90) and tm.replay(log.source, steps=(0, 2)).acc == 0.4


@pytest.mark.parametrize(("steps_restart", "passes_epoch"), [(True, True), (False, True), (False, False)])
@pytest.mark.parametrize("logged_count", [2, 3])
def test_an_epoch_that_the_loader_starts_again_counts_once(steps_restart, passes_epoch, logged_count, tmp_path):
    log, metrics = open_tracker("folder", tmp_path), make_accuracy()

    def log_calls(epoch, call_count, correct_count):
        for index in range(call_count):
            update(metrics if index else metrics.reset(), correct_count)
            step = index if steps_restart else 4 * epoch + index
            metrics.log_to(log.target, step=step, phase="val", epoch=epoch if passes_epoch else None)

    log_calls(0, 4, 5)
    log_calls(1, logged_count, 10)
    update(metrics, 10)
    metrics = load_copy(metrics.state_dict())
    log_calls(1, 4, 5)
    state = metrics.state_dict()
    log_calls(2, 2, 10)
    metrics = load_copy(state)
    log_calls(2, 4, 5)
    assert get_terms(log) == (60, 120) and tm.replay(log.source, steps=(0, 99)).acc == 0.5


@pytest.mark.parametrize("name", NAMES)
def test_a_fresh_container_that_repeats_steps_supersedes_their_terms(name, tmp_path):
    with open_tracker(name, tmp_path) as tracker:
        for correct_count in (10, 0, 5):
            log_steps(make_accuracy(), [tracker.target, tmp_path / "other"], range(4), correct_count)
    assert sum_by_step(tracker.read_terms("terms/val/acc/num")) == dict.fromkeys(range(4), 5)
    assert get_terms(tracker) == (20, 40)


@pytest.mark.parametrize("steps_restart", [True, False])
def test_a_second_run_with_a_fresh_container_for_each_epoch_counts_alone(steps_restart, monkeypatch):
    monkeypatch.setattr(journal, "MAX_REPORTS_IN_MEMORY", 5)
    sink = RecordingSink()
    for correct_count in (10, 5):
        for epoch in range(3):
            metrics = make_accuracy()
            for step in range(4) if steps_restart else range(4 * epoch, 4 * epoch + 4):
                update(metrics, correct_count)
                metrics.log_to(sink, step=step, epoch=epoch)
                metrics = load_copy(metrics.state_dict()) if (epoch, step % 4) == (2, 1) else metrics
        assert (sink.sum_values("terms/acc/num"), sink.sum_values("terms/acc/den")) == (12 * correct_count, 120)


class FileSink(tm.sinks.Sink):
    def __init__(self, path):
        self.path = path

    @property
    def identity(self):
        return "file", str(self.path)

    def write(self, report):
        with self.path.open("a") as file:
            for record in report.records:
                if isinstance(record, Ratios):
                    print(json.dumps([report.time, report.step, record.values]), file=file)

    def load_lines(self):
        return list(map(json.loads, self.path.read_text().splitlines())) if self.path.exists() else []

    def get_points(self, key):
        return [(step, values[key]) for _, step, values in self.load_lines() if key in values]


class ReadableSink(FileSink):
    def read_reports(self):
        return [Report(step, None, None, [Ratios(values)], time) for time, step, values in self.load_lines()]

    def flush(self):
        """With this method, the reports since its last call stay in the write-ahead log."""


def log_until_killed(sink, kind, first_index, save_index, end_index, correct_count):
    file = sink.path.with_suffix(".pt")
    metrics = load_copy(torch.load(file)) if first_index else make_accuracy()
    for index in range(first_index, end_index):
        if index == save_index:
            torch.save(metrics.state_dict(), file)
        update(metrics if index % EPOCH_LENGTH else metrics.reset(), 5 if index < save_index else correct_count)
        metrics.log_to(sink, step=STEP_FUNCTIONS[kind](index), phase="val")
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("kind", ["global", "batch index"])
@pytest.mark.parametrize(("sink_class", "keeps_disk"), [(FileSink, True), (ReadableSink, True), (ReadableSink, False)])
def test_a_custom_sink_is_exact_across_processes(sink_class, keeps_disk, kind, tmp_path, monkeypatch):
    monkeypatch.setenv("TRACKMETRICS_SPILL_DIR", str(log_root := tmp_path / "wal"))
    sink = sink_class(tmp_path / "terms.jsonl")
    for indices in [(0, 1, 10), (1, 2, 3), (2, 6, 9), (6, 12, 12)]:
        assert run_in_fork(log_until_killed, sink, kind, *indices, 10).exit_code == -signal.SIGKILL
        if not keeps_disk:
            shutil.rmtree(log_root)
    assert_terms(sink.get_points, STEP_FUNCTIONS[kind], [5] * 12)


def test_a_custom_sink_leaves_a_journal_only_for_a_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setenv("TRACKMETRICS_SPILL_DIR", str(log_root := tmp_path / "wal"))
    sinks = [FileSink(tmp_path / "terms.jsonl"), RecordingSink()]
    log_steps(metrics := make_accuracy(), sinks, range(3), 5)
    assert not log_root.exists()
    state = metrics.state_dict()
    assert len(list(log_root.glob("*/*"))) == 1
    state["writer_logs"][0]["[]"][1]["journals"] = {"sink": "../other"}
    with pytest.raises(ValueError, match="journal id"):
        load_copy(state)
