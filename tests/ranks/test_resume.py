"""Checkpoints, in one process and across ranks."""

import copy
import io
import pickle

import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import trackmetrics as tm
from tests.helpers import (
    MODES,
    TASKS,
    RecordingSink,
    assert_close,
    compute_expected_defaults,
    generate_batch,
    make_metrics,
)
from trackmetrics.functional import binary_recall, log_loss


def serialize_state(state):
    file = io.BytesIO()
    torch.save(state, file)
    return file.getvalue()


def load_serialized_state(metrics, saved):
    metrics.load_state_dict(torch.load(io.BytesIO(saved), weights_only=True))
    return metrics


@pytest.mark.parametrize("size", [300, 80_000])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("task", TASKS)
def test_a_run_saved_in_mid_epoch_resumes_exactly(task, mode, size):
    input, target = generate_batch(task, size + 100)
    first = make_metrics(task, mode=mode)
    first.update(input[:size].bfloat16(), target[:size])
    copies = [
        load_serialized_state(make_metrics(task, mode=mode), serialize_state(first.state_dict())),
        pickle.loads(pickle.dumps(first)),
    ]
    copies.append(copy.deepcopy(first))
    assert all(other.val == first.val and other.bat == first.bat for other in copies)
    for metrics in (first, *copies):
        metrics.update(input[size:], target[size:])
    assert all(other.avg == first.avg for other in copies)
    expected = compute_expected_defaults(task, torch.cat([input[:size].bfloat16().float(), input[size:]]), target)
    assert_close(first.avg, expected, 1e-3 if mode == "stream" and size > 300 else 1e-6)


def make_all_kinds_of_task():
    own = tm.binary_metrics(log_loss(), mode="stream", mean=lambda x, y: x.mean(), tm=torchmetrics.AUROC("binary"))
    tasks = {task: make_metrics(task) for task in TASKS} | {
        "own": own,
        "loss": tm.AverageMeter(),
        "parts": tm.AverageMeters(),
    }
    return tm.MultiTaskMetrics(tasks, aggregate="micro")


def update_all_tasks(metrics, seed):
    batches = {task: generate_batch(task, 30, seed) for task in TASKS}
    metrics.update(batches, own=batches["binary"], loss=(seed / 3, 5), parts={f"p{seed}": torch.ones(2) * seed})


def test_every_kind_of_child_resumes_and_the_state_is_a_snapshot():
    first, second = make_all_kinds_of_task(), make_all_kinds_of_task()
    update_all_tasks(first, 1)
    update_all_tasks(second, 9)
    state = first.state_dict()
    update_all_tasks(first, 2)
    update_all_tasks(load_serialized_state(second, serialize_state(state)), 2)
    assert_close(second.avg, first.avg, 0)


def test_the_step_axis_the_epoch_and_the_best_values_carry_over():
    first, sink = tm.binary_metrics(), RecordingSink()
    for scores in ([0.9, 0.9], [0.9, 0.1], [0.1, 0.9]):
        first.update(scores, [1, 0])
        first.log_to(sink, epoch_end=True, figures=False)
        first.reset()
    second, sink = load_serialized_state(tm.binary_metrics(), serialize_state(first.state_dict())), RecordingSink()
    second.update([0.9, 0.9], [1, 0])
    second.log_to(sink, epoch_end=True, figures=False)
    assert (sink.reports[-1].step, sink.reports[-1].epoch) == (4, 3)
    assert [sink.get_summary()[f"acc/{key}"] for key in ("epoch", "best", "best_epoch")] == [0.5, 1, 1]


def test_the_class_axis_carries_over():
    first = tm.multiclass_metrics(3)
    first.update(torch.randn(2, 3, 5), torch.zeros(2, 5))
    second = load_serialized_state(tm.multiclass_metrics(3), serialize_state(first.state_dict())).reset()
    second.update(torch.tensor([[[1.0, 1, 1], [0, 0, 0], [0, 2, 0]]]), torch.tensor([[0, 2, 0]]))
    assert second.avg.acc == 1


@pytest.mark.parametrize(
    ("other", "expected_text"),
    [
        (lambda: tm.binary_metrics(binary_recall(0.9)), "threshold is 0.5 in the state and 0.9 here"),
        (lambda: tm.binary_metrics(binary_recall(), mode="stream"), "mode is"),
        (lambda: tm.binary_metrics(binary_recall(), ignore_index=-1), "ignore_index is"),
        (lambda: tm.binary_metrics(binary_recall(), from_logits=True), "from_logits is"),
        (tm.binary_metrics, "recall is only in the state"),
    ],
)
def test_another_configuration_raises_and_changes_nothing(other, expected_text):
    metrics = other()
    metrics.update([0.95, 0.2, 0.3], [1, 1, 0])
    before = metrics.avg
    for join in (lambda source: metrics.load_state_dict(source.state_dict()), metrics.merge):
        with pytest.raises(ValueError, match=expected_text if join != metrics.merge else "differ"):
            join(tm.binary_metrics(binary_recall()))
    assert (metrics.avg, metrics.count) == (before, 3)


def test_a_newer_foreign_or_damaged_state_raises_and_changes_nothing():
    metrics, source = make_all_kinds_of_task(), make_all_kinds_of_task()
    update_all_tasks(metrics, 1)
    before, damaged = metrics.avg, source.state_dict()
    del damaged["state"][0]["tasks"]['["loss"]']["synced"]
    incomplete = source.state_dict()
    del incomplete["state"][0]["tasks"]['["loss"]']
    for state, expected_text in [
        (source.state_dict() | {"version": 3}, "version 3"),
        (torch.nn.Linear(1, 1).state_dict(), "state_dict"),
        (damaged, "damaged"),
        (incomplete, "damaged"),
    ]:
        with pytest.raises(ValueError, match=expected_text):
            metrics.load_state_dict(state)
    assert_close(metrics.avg, before, 0)


def save_first_half(rank, size, task, mode, is_synced):
    input, target = generate_batch(task, 300)
    metrics = make_metrics(task, mode=mode)
    metrics.update(input[rank:60:size], target[rank:60:size])
    metrics.log_to(None)
    metrics.update(input[60 + rank : 120 : size], target[60 + rank : 120 : size])
    if is_synced:
        return serialize_state(metrics.sync().state_dict())
    with pytest.warns(RuntimeWarning, match="this rank's share"):
        metrics.state_dict()
    return serialize_state(metrics.state_dict(local=True))


def resume_second_half(rank, size, task, mode, states):
    input, target = generate_batch(task, 300)
    metrics = load_serialized_state(make_metrics(task, mode=mode), states[rank])
    metrics.update(input[120 + rank :: size], target[120 + rank :: size])
    return metrics.count, metrics.avg


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("task", TASKS)
def test_ranks_resume_from_a_file_each_or_from_any_one_after_a_sync(jobs, job, task, mode):
    expected = compute_expected_defaults(task, *generate_batch(task, 300))
    shares, synced_states = (job.run(save_first_half, task, mode, is_synced) for is_synced in (False, True))
    other = jobs(5 - job.size)
    for results in (
        job.run(resume_second_half, task, mode, shares),
        job.run(resume_second_half, task, mode, [synced_states[0]] * job.size),
        other.run(resume_second_half, task, mode, [synced_states[-1]] * other.size),
        [resume_second_half(0, 1, task, mode, synced_states)],
    ):
        assert sum(count for count, _ in results) == 300
        for _, avg in results:
            assert_close(avg, expected)
    merged = make_metrics(task, mode=mode)
    for share in shares:
        merged.merge(load_serialized_state(make_metrics(task, mode=mode), share))
    assert_close(merged.avg, compute_expected_defaults(task, *(tensor[:120] for tensor in generate_batch(task, 300))))


def load_share_of_other_rank(rank, size, state):
    with pytest.raises(ValueError, match="share of rank 0 of 2"):
        load_serialized_state(make_metrics("binary"), state)


def test_a_share_does_not_load_on_another_rank(jobs):
    jobs(3).run(load_share_of_other_rank, jobs(2).run(save_first_half, "binary", "global", False)[0])


def resume_with_sampler(rank, size, state, batches):
    dataset = TensorDataset(*generate_batch("binary", 23))
    sampler = DistributedSampler(dataset)
    metrics = make_metrics("binary", sampler=sampler)
    if state:
        load_serialized_state(metrics, state)
    for batch in list(DataLoader(dataset, 2, sampler=sampler))[batches]:
        metrics.update(*batch)
    return metrics.avg, serialize_state(metrics.state_dict())


def test_sampler_padding_is_still_left_out_after_a_resume_on_more_ranks(jobs):
    state = jobs(2).run(resume_with_sampler, None, slice(3))[0][1]
    for avg, _ in jobs(3).run(resume_with_sampler, state, slice(2, None)):
        assert_close(avg, compute_expected_defaults("binary", *generate_batch("binary", 23)))
