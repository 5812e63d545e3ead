"""The log alone gives the live numbers."""

import json
import os
import random
import signal

import pytest
import torch

import trackmetrics as tm
from tests.helpers import (
    MODES,
    ORDER_BASED_METRICS,
    TASKS,
    assert_close,
    compute_expected_defaults,
    flatten_result,
    generate_batch,
    make_metrics,
)
from tests.processes import run_in_fork
from tests.trackers import NAMES, open_tracker
from trackmetrics import functional as F
from trackmetrics.functional.formula import FORMULA_REGISTRY

COUNT_METRICS = {"acc", "f1", "mcc", "iou", "binned_auprc", "top2", "exact_match"}


def make_multitask_metrics(mode):
    more = {"iou": F.IoU(average=None), "binned_auprc": F.binned_auprc(11), "ece": F.expected_calibration_error()}
    return tm.MultiTaskMetrics(
        binary=make_metrics("binary", mode=mode, log_loss=F.log_loss(), **more | {"iou": F.IoU(threshold=0.3)}),
        multiclass=make_metrics("multiclass", mode=mode, top2=F.Accuracy(k=2), **more),
        multilabel=make_metrics("multilabel", mode=mode, exact_match=F.multilabel_exact_match(), **more),
        regression=make_metrics("regression", mode="stream", bias=lambda x, y: (x - y).mean(0)),
        loss=tm.AverageMeter(),
        aggregate="micro",
    )


def generate_multitask_batch(seed, in_unit_interval):
    """With `in_unit_interval`, the logits look like probabilities."""
    size = random.Random(seed).choice([0, 1, 3, 17, 40])
    batches = {task: generate_batch(task, size, seed) for task in TASKS}
    return {task: (x.sigmoid() if in_unit_interval else x, y) for task, (x, y) in batches.items()} | {
        "loss": (seed / 7, size)
    }


def train_with_resumes(seed, targets, phase):
    """Three epochs, logged to each target at its own interval, with resumes from older checkpoints."""
    rng, mode = random.Random(seed), MODES[seed % 2]
    length, intervals = rng.randint(4, 9), [rng.choice([1, 2, 3, 4]) for _ in targets]
    closes, in_unit_interval = rng.random() < 0.6, rng.randint(0, length + 1)
    crashes = set(rng.sample(range(2, 3 * length), rng.randint(0, 3)))
    metrics, step, live = make_multitask_metrics(mode), 0, {}
    saved = 0, metrics.state_dict()
    while step < 3 * length:
        metrics.update(generate_multitask_batch(rng.randrange(10**6), step % length < in_unit_interval))
        step += 1
        metrics.log_to([target for target, rate in zip(targets, intervals) if step % rate == 0], step=step, phase=phase)
        if step % length == 0:
            live[step // length - 1] = metrics.avg
            if closes:
                metrics.log_to(targets, step=step, phase=phase, epoch_end=True, figures=False)
            metrics.reset()
        if step in crashes:
            crashes.remove(step)
            step, metrics = saved[0], make_multitask_metrics(mode)
            metrics.load_state_dict(saved[1])
        elif rng.random() < 0.25:
            saved = step, metrics.state_dict()
    metrics.log_to(targets, step=step, phase=phase)
    return live, closes


def assert_replays(source, phase, live, closes):
    for epoch, expected in live.items():
        found = tm.replay(source, phase=phase, epoch=epoch)
        assert_close(found, expected, 1e-12, exclude=() if closes else ORDER_BASED_METRICS)
        exact = {
            key: value for key, value in flatten_result(expected).items() if {*key} & COUNT_METRICS and value == value
        }
        assert exact.items() <= flatten_result(found).items()


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("seed", range(4, 24))
def test_random_batches_intervals_and_resumes(seed, tmp_path):
    directories = [tmp_path / "a", tmp_path / "b"]
    outcome = train_with_resumes(seed, directories, "train")
    for directory in directories:
        assert_replays(directory, "train", *outcome)


def test_all_four_sources_give_the_live_values(tmp_path):
    trackers = [open_tracker(name, tmp_path) for name in NAMES]
    outcomes = {
        f"run{seed}": train_with_resumes(seed, [tracker.target for tracker in trackers], f"run{seed}")
        for seed in range(3)
    }
    for tracker in trackers:
        tracker.close()
        for phase, outcome in outcomes.items():
            assert_replays(tracker.source, phase, *outcome)


def log_epochs(directory, task="multiclass", steps=range(12), length=6, seed=0, phase="train", **options):
    metrics = make_metrics(task, **options)
    for step in steps:
        metrics.update(*generate_batch(task, 25, seed + step))
        metrics.log_to(directory, step=step, phase=phase, epoch_end=step % length == length - 1, figures=False)
        if step % length == length - 1:
            metrics.reset()
    return metrics


def compute_expected(steps, task="multiclass"):
    return compute_expected_defaults(task, *map(torch.cat, zip(*(generate_batch(task, 25, step) for step in steps))))


@pytest.mark.parametrize("task", TASKS)
def test_epochs_windows_and_pools(task, tmp_path):
    log_epochs(tmp_path / "a", task)
    log_epochs(tmp_path / "b", task, seed=100, mode="stream")
    assert_close(tm.replay(tmp_path / "a"), compute_expected(range(6, 12), task))
    assert_close(tm.replay(tmp_path / "a", epoch=-2), compute_expected(range(6), task))
    assert_close(
        tm.replay(tmp_path / "a", steps=(3, 8)), compute_expected(range(3, 9), task), exclude=ORDER_BASED_METRICS
    )
    assert_close(
        tm.replay(tmp_path / "a", steps=(3, 8), epoch=0),
        compute_expected(range(3, 6), task),
        exclude=ORDER_BASED_METRICS,
    )
    pooled = tm.replay([tmp_path / "a", tmp_path / "b"], epoch=0)
    assert_close(pooled, compute_expected([*range(6), *range(100, 106)], task), exclude=ORDER_BASED_METRICS)


def test_a_pool_reads_each_run_as_logits_or_probabilities(tmp_path):
    input, target = generate_batch("binary", 100)
    for name, batch in [("a", (input[:50], target[:50])), ("b", (input[50:].sigmoid(), target[50:]))]:
        metrics = make_metrics("binary")
        metrics.update(*batch)
        metrics.log_to(tmp_path / name, epoch_end=True, figures=False)
    assert_close(
        tm.replay([tmp_path / "a", tmp_path / "b"]),
        compute_expected_defaults("binary", input, target),
        exclude=ORDER_BASED_METRICS,
    )


def test_a_window_reads_logits_that_showed_only_later(tmp_path):
    metrics = make_metrics("binary")
    for batch in [([0.2, 0.4], [1, 1]), ([-3.0, 2.0], [0, 1])]:
        metrics.update(*batch)
        metrics.log_to(tmp_path)
    assert tm.replay(tmp_path, steps=(1, 1)).acc == 1


def test_errors_name_what_is_absent(tmp_path):
    log_epochs(tmp_path / "a")
    log_epochs(tmp_path / "a", "binary", phase="val")
    log_epochs(tmp_path / "b", "binary")
    log_epochs(tmp_path / "c", "binary", threshold=0.2)
    for source, options, words in [
        ("a", {}, r"its phases are \['train', 'val'\]"),
        ("a", {"phase": "val", "epoch": 2}, "epochs 0 to 1"),
        ("a", {"phase": "val", "steps": (50, 60)}, "nothing was logged"),
        ("ab", {"phase": "train"}, "kind is 'multiclass' in one and 'binary' in another"),
        ("bc", {}, "threshold"),
    ]:
        with pytest.raises(ValueError, match=words):
            tm.replay([tmp_path / name for name in source], **options)


def test_the_newest_attempt_is_read_and_the_others_are_reachable(tmp_path):
    log_epochs(tmp_path, steps=range(18))
    log_epochs(tmp_path, steps=range(6), seed=50)
    with pytest.warns(RuntimeWarning, match="2 attempts, and attempt 1 is read"):
        assert_close(tm.replay(tmp_path), compute_expected(range(50, 56)))
    with pytest.warns(RuntimeWarning, match="attempt 0 is read"):
        assert_close(tm.replay(tmp_path, epoch=1), compute_expected(range(6, 12)))
    assert_close(tm.replay(tmp_path, epoch=0, attempt=0), compute_expected(range(6)))
    with pytest.raises(ValueError, match="no epoch 1"):
        tm.replay(tmp_path, epoch=1, attempt=-1)


def test_fresh_containers_and_a_meter_beside_them(tmp_path):
    loss = tm.AverageMeter("loss")
    for epoch in range(3):
        metrics = make_metrics("multiclass")
        metrics.update(*generate_batch("multiclass", 25, epoch))
        loss.reset().update(epoch / 2)
        for container in (metrics, loss):
            container.log_to(tmp_path, phase="val", epoch=epoch, epoch_end=True, figures=False)
    loss.log_to(tmp_path / "alone", epoch_end=True)
    for epoch in range(3):
        assert_close(tm.replay(tmp_path, epoch=epoch), compute_expected([epoch]) | {"loss": epoch / 2})
    assert tm.replay(tmp_path / "alone") == loss.avg == 1


def delete_steps(directory, steps):
    (file,) = directory.glob("*/records.jsonl")
    lines = file.read_text().splitlines(keepends=True)
    file.write_text("".join(line for line in lines if json.loads(line).get("step") not in steps))


@pytest.mark.parametrize("lost", [{2}, {0}, {5}, {1, 2, 3}, {5, 6}, {0, 1, 2, 3, 4, 5}])
def test_missing_entries_raise_a_gap_error(lost, tmp_path):
    log_epochs(tmp_path, steps=range(18))
    delete_steps(tmp_path, lost)
    with pytest.raises(ValueError, match=r"missing|no epoch 0"):
        tm.replay(tmp_path, epoch=0)
    with pytest.raises(tm.LedgerGapError, match="missing"):
        tm.replay(tmp_path, steps=(0, 17))
    assert_close(tm.replay(tmp_path, epoch=2), compute_expected(range(12, 18)))
    assert_close(
        tm.replay(tmp_path, steps=(max(lost) + 1, 9)),
        compute_expected(range(max(lost) + 1, 10)),
        exclude=ORDER_BASED_METRICS,
    )


def test_a_resumed_epoch_is_whole_even_if_the_last_entries_before_the_kill_were_lost(tmp_path):
    resumed = make_metrics("multiclass")
    resumed.load_state_dict(log_epochs(tmp_path, steps=range(4)).state_dict())
    resumed.update(*generate_batch("multiclass", 25, 4))
    resumed.log_to(tmp_path, step=4, phase="train", epoch_end=True, figures=False)
    delete_steps(tmp_path, {2, 3})
    assert_close(tm.replay(tmp_path), compute_expected(range(5)))


def log_losses_and_kill(directory):
    meter = tm.AverageMeter("loss")
    for step in range(9):
        meter.update(float(step))
        meter.log_to(directory, step=step, phase="train")
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.filterwarnings("ignore:.*2 attempts")
def test_after_a_kill_it_reads_all_that_was_written_and_warns(tmp_path):
    log_epochs(tmp_path)  # An older run of other metrics, in another process.
    assert run_in_fork(log_losses_and_kill, tmp_path).exit_code == -signal.SIGKILL
    with pytest.warns(RuntimeWarning, match="may be partial; the log reaches step 8"):
        assert tm.replay(tmp_path) == 4


class Cost(F.CountMetric):
    name = "cost"

    def __init__(self, weight=1.0, **options):
        super().__init__(**options)
        self.weight = weight

    def ratio(self, c):
        return self.weight * c.fn + c.fp, sum(c)


def test_a_formula_is_not_rebuilt_without_its_parameters(tmp_path):
    metrics = tm.binary_metrics(Cost(5.0))
    metrics.update([0.1, 0.9, 0.2, 0.8], [1, 0, 0, 1])
    metrics.log_to(tmp_path, epoch_end=True, figures=False)
    assert tm.replay(tmp_path).cost == 1.5
    assert "cost" not in tm.replay(tmp_path, steps=(0, 9))
    with pytest.raises(ValueError, match="weight"):
        tm.binary_metrics(Cost(2.0)).load_state_dict(metrics.state_dict())


def test_a_formula_that_is_not_defined_is_named(tmp_path, monkeypatch):
    class Misses(F.Recall):
        name = "misses"

    metrics = tm.binary_metrics(Misses(), F.Accuracy())
    metrics.update([0.9], [1])
    metrics.log_to(tmp_path)
    monkeypatch.delitem(FORMULA_REGISTRY, Misses.stored_name)
    with pytest.warns(RuntimeWarning, match="Misses"):
        assert tm.replay(tmp_path, steps=(0, 9)) == {"acc": 1}


def test_a_parent_of_separate_runs_names_them(tmp_path):
    for name in "ab":
        metrics = tm.binary_metrics(F.Accuracy())
        metrics.update([0.9], [name == "b"])
        metrics.log_to(tmp_path / name, epoch_end=True, figures=False)
    with pytest.warns(RuntimeWarning, match=r"\['a', 'b'\]"):
        assert tm.replay(tmp_path).acc == 1


def edit_line(directory, step, edit):
    """Replace the line of `step` with ``edit(line)``, and return its number."""
    (file,) = directory.glob("*/records.jsonl")
    lines = file.read_text().splitlines()
    index = next(index for index, line in enumerate(lines) if json.loads(line).get("step") == step)
    lines[index] = edit(lines[index])
    file.write_text("\n".join(lines) + "\n")
    return index + 1


def replace_in_entry(**fields):
    def edit(line):
        report = json.loads(line)
        entry = json.loads(report["ledger"][0])
        entry |= {name: entry[name] | value if isinstance(value, dict) else value for name, value in fields.items()}
        return json.dumps(report | {"ledger": [json.dumps(entry)]})

    return edit


@pytest.mark.parametrize(
    "edit",
    [
        replace_in_entry(data={"top(1)": {"shape": [3, 1], "int": [2, 2, 2]}}),
        replace_in_entry(data={"top(1)": {"shape": [20_000_000_000, 1, 3], "at": [0], "int": [1]}}),
        replace_in_entry(data={"top(1)": {"shape": [3, 4], "int": [500] * 12}}),
        replace_in_entry(step="two"),
        replace_in_entry(previous=2**62),
        lambda line: line[:-150] + "\0" * 100 + line[-50:],
    ],
)
def test_a_damaged_line_fails_its_epoch_with_its_location_and_no_other(edit, tmp_path):
    log_epochs(tmp_path)
    line_number = edit_line(tmp_path, 2, edit)
    with pytest.raises(ValueError, match=rf"records\.jsonl, line {line_number}: "):
        tm.replay(tmp_path, epoch=0)
    assert_close(tm.replay(tmp_path, epoch=1), compute_expected(range(6, 12)))


def test_a_reformatted_log_replays(tmp_path):
    log_epochs(tmp_path)
    (file,) = tmp_path.glob("*/records.jsonl")
    header, *reports = map(json.loads, file.read_text().splitlines())
    for report in reports:
        report["ledger"] = [json.dumps(json.loads(text), sort_keys=True) for text in report["ledger"]]
    file.write_text("\n".join(json.dumps(line, sort_keys=True) for line in (header, *reports)))
    for epoch in (0, 1):
        assert_close(tm.replay(tmp_path, epoch=epoch), compute_expected(range(6 * epoch, 6 * epoch + 6)))
