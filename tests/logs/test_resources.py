"""Memory, file descriptors and work, as a log or a process grows. Work is counted in calls, not timed."""

import cProfile
import gc
import os
import pstats
import tracemalloc
import weakref

import pytest
from torch.utils.tensorboard import SummaryWriter

import trackmetrics as tm
from tests.helpers import RecordingSink
from tests.logs.test_runs import log_epoch, log_steps, make_accuracy
from tests.trackers import open_tracker
from trackmetrics.sinks import wandb as wandb_sink


def count_calls(function):
    with cProfile.Profile() as profile:
        function()
    return pstats.Stats(profile).total_calls


def test_containers_and_sinks_are_freed_with_their_last_reference(tmp_path):
    metrics, sinks = make_accuracy(), [RecordingSink(), tm.sinks.FolderSink(tmp_path / "a"), SummaryWriter(tmp_path)]
    log_epoch(metrics, sinks, 5)
    sinks[2].close()
    references = [weakref.ref(item) for item in (*sinks, metrics)]
    del sinks
    assert references[0]() is None
    gc.collect()
    assert [reference() is None for reference in references] == [True, True, True, False]
    del metrics
    assert references[3]() is None


@pytest.mark.parametrize("reuses_container", [False, True])
def test_memory_and_descriptors_stay_flat_over_a_thousand_trials(reuses_container, tmp_path):
    shared = make_accuracy()

    def run_trials(indices):
        for index in indices:
            targets = [f"{tmp_path}/{index}", RecordingSink(), f"{tmp_path}/shared"]
            log_epoch(shared if reuses_container else make_accuracy(), targets, 5)
        gc.collect()
        return len(gc.get_objects()), len(os.listdir("/dev/fd"))

    (early_objects, early_descriptors), (objects, descriptors) = run_trials(range(300)), run_trials(range(300, 1000))
    assert objects - early_objects < 350 and descriptors <= early_descriptors


def test_a_directory_for_each_epoch_costs_the_same_in_every_epoch(tmp_path):
    metrics = make_accuracy()
    counts = [count_calls(lambda epoch=epoch: log_epoch(metrics, tmp_path / str(epoch), 5)) for epoch in range(200)]
    assert sum(counts) < 13 * sum(counts[1:21])


def test_replay_of_a_fresh_container_for_each_epoch_is_linear(tmp_path):
    counts = []
    for epoch_count in (40, 400):
        for epoch in range(epoch_count):
            log_epoch(make_accuracy(), directory := tmp_path / str(epoch_count), 5, epoch=epoch)
        counts.append(count_calls(lambda: (tm.replay(directory), tm.replay(directory, steps=(0, 999)))))
    assert counts[1] < 13 * counts[0]


def test_reading_one_epoch_holds_no_other_in_memory(tmp_path):
    metrics, peaks = make_accuracy(), []
    for epoch_count in (2, 18):
        for _ in range(epoch_count):
            log_steps(metrics.reset(), tmp_path, [None] * 300, 5)
        tracemalloc.start()
        assert tm.replay(tmp_path, epoch=0).acc == 0.5
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_wandb_keys_past_the_limit_are_left_to_the_ledger(tmp_path, monkeypatch):
    monkeypatch.setattr(wandb_sink, "MAX_KEY_COUNT", 30)
    meters = tm.AverageMeters()
    meters.update({f"m{index}": float(index) for index in range(20)})
    with pytest.warns(tm.sinks.SinkWarning, match="10,000 keys"), open_tracker("wandb", tmp_path) as tracker:
        meters.log_to(tracker.target, epoch_end=True)
    assert len(tracker.list_keys()) <= 30 and tm.replay(tracker.source) == meters.avg
