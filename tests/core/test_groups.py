"""`groups=` and `by_group`: values against the oracle, and the law that a group equals its own container."""

import copy
import math
import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
import torchmetrics

import trackmetrics as tm
from tests.helpers import (
    COLUMN_COUNT,
    MODES,
    TASKS,
    Oracle,
    assert_close,
    generate_batch,
    generate_weights,
    list_metric_specs,
    make_metric_table,
    make_metrics,
    save_and_load,
    treat_cpu_as_accelerator,
    update_in_batches,
)
from trackmetrics import functional as F
from trackmetrics.state import group_buffer, grouping, task_state
from trackmetrics.statistics import groups as group_statistics

SIZE = 240


def generate_ids(size=SIZE, group_count=3, seed=0):
    return torch.from_numpy(np.random.default_rng([seed, 2]).integers(group_count, size=size) * 7 - 7)


def evaluate_separately(create, scores, targets, ids, **per_sample_options):
    """Return the `avg` of a container of its own for each group that has valid samples."""
    results = {}
    for group_id in np.unique(ids).tolist():
        rows, metrics = torch.from_numpy(np.asarray(ids) == group_id), create()
        metrics.update(scores[rows], targets[rows], **{name: x[rows] for name, x in per_sample_options.items()})
        if metrics.count:
            results[group_id] = metrics.avg
    return results


@cache
def compute_expected_groups(task, is_weighted):
    (scores, targets), ids = generate_batch(task), generate_ids(group_count=2)
    weights, specs = generate_weights(SIZE), list_metric_specs(task, defaults_only=is_weighted)
    expected = {}
    for group_id in ids.unique().tolist():
        rows = ids == group_id
        options = {"sample_weight": weights[rows]} if is_weighted else {}
        expected[group_id] = Oracle(task, scores[rows], targets[rows], **options).compute_table(specs)
    return expected


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("task", TASKS)
def test_every_metric_matches_oracle_in_each_group(task, is_weighted, mode):
    metrics = make_metrics(task, make_metric_table(task, defaults_only=is_weighted), mode=mode)
    options = {"sample_weight": generate_weights(SIZE)} if is_weighted else {}
    update_in_batches(metrics, *generate_batch(task), 50, groups=generate_ids(group_count=2), **options)
    assert_close(metrics.by_group, compute_expected_groups(task, is_weighted), 1e-7)


@pytest.mark.parametrize(
    ("variant", "is_weighted", "is_on_accelerator"),
    [
        ("ties", False, False),
        ("ties", True, True),
        ("missing", True, False),
        ("missing", False, True),
        ("tied probabilities", True, False),
        ("infinities", False, False),
        ("float64", True, False),
        ("bfloat16", False, True),
    ],
)
@pytest.mark.parametrize("task", TASKS)
def test_group_equals_its_own_container(task, variant, is_weighted, is_on_accelerator):
    """The groups have from one sample to most, so that many values are undefined."""
    scores, targets = generate_batch(task, variant=variant)
    ids = torch.from_numpy(np.random.default_rng(0).zipf(2, SIZE).clip(max=9))
    options = {"sample_weight": generate_weights(SIZE) * 1.1 * 100.0**-ids} if is_weighted else {}
    settings = {} if task == "regression" else {"from_logits": "probabilities" not in variant}

    def create():
        return make_metrics(task, make_metric_table(task), **settings)

    with treat_cpu_as_accelerator(is_on_accelerator):
        metrics = update_in_batches(create(), scores, targets, 70, groups=ids, **options)
        actual = metrics.by_group
    assert_close(actual, evaluate_separately(create, scores, targets, ids, **options), 1e-8)


@pytest.mark.parametrize("ids_type", ["tensor", "strings"])
@pytest.mark.parametrize("has_scores", [False, True])
@pytest.mark.parametrize("is_on_accelerator", [False, True])
@pytest.mark.parametrize("task", TASKS)
def test_large_batches_of_images_are_split_into_blocks(task, is_on_accelerator, has_scores, ids_type, monkeypatch):
    scores, targets = (
        array.reshape(6, 2100, *array.shape[1:]).movedim(1, -1)
        for array in generate_batch(task, 12_600, variant="missing")
    )
    ids = torch.tensor([5, 2, 5, 9, 2, 5])
    ids = ids if ids_type == "tensor" else ids.numpy().astype(str)
    table = make_metric_table(task, defaults_only=True)
    table = {name: one for name, one in table.items() if has_scores or not one.requires_full_pass}
    table = {name: one for name, one in table.items() if "binned" not in name}
    expected = evaluate_separately(lambda: make_metrics(task, table), scores, targets, ids)
    monkeypatch.setattr(group_buffer, "_get_capacity", lambda device: 1000)
    with treat_cpu_as_accelerator(is_on_accelerator):
        monkeypatch.setattr(type(tm.backends.get_backend(tm.backends.from_tensor(scores))), "block_size", 1500)
        metrics = make_metrics(task, table)
        metrics.update(scores, targets, groups=ids)
        assert_close(metrics.by_group, expected, 1e-6)


def test_grouping_leaves_overall_results_unchanged():
    (scores, targets), ids = generate_batch("multiclass"), generate_ids()
    plain = update_in_batches(make_metrics("multiclass"), scores, targets, 100)
    grouped = update_in_batches(make_metrics("multiclass"), scores, targets, 100, groups=ids)
    grouped.update(scores[:9], targets[:9])
    plain.update(scores[:9], targets[:9])
    assert_close(grouped.avg, plain.avg)
    assert_close(grouped.val, plain.val)
    assert grouped.by_group.counts == {group_id: int((ids == group_id).sum()) for group_id in (-7, 0, 7)}
    assert grouped.reset().by_group == plain.by_group == {}


def test_score_type_is_decided_over_all_groups():
    metrics = tm.GlobalMetrics(F.binary_accuracy())
    metrics.update([0.2, 0.4], [1, 1], groups="unit")
    assert metrics.by_group["unit"].acc == 0
    metrics.update([-3.0], [0], groups="wide")
    assert metrics.by_group == {"unit": {"acc": 1.0}, "wide": {"acc": 1.0}}


@pytest.mark.parametrize("task", TASKS)
def test_nan_score_affects_only_its_group(task):
    (scores, targets), ids = generate_batch(task), generate_ids()
    scores.view(SIZE, -1)[3, 0] = math.nan

    def create():
        return make_metrics(task, make_metric_table(task))

    with pytest.warns(RuntimeWarning, match="NaN"):
        actual = update_in_batches(create(), scores, targets, 100, groups=ids).by_group
        assert_close(actual, evaluate_separately(create, scores, targets, ids))


@pytest.mark.parametrize(
    ("groups", "expected_ids"),
    [
        ([10**12, 3, 10**12], [3, 10**12]),
        (["é", "a/b", "é"], ["a/b", "é"]),
        (np.array([[7], [3], [7]], np.uint8), [3, 7]),
        (np.array([b"y", b"x", b"y"]), ["x", "y"]),
        (torch.tensor([True, False, True]), [0, 1]),
        ([torch.tensor(7), torch.tensor(3), torch.tensor(7)], [3, 7]),
        (pd.Series([7.0, 3.0, 7.0]), [3, 7]),
        (pd.Series(["y", "x", "y"], [5, 4, 3], dtype="category"), ["x", "y"]),
        (pd.Series(["y", "x", "y"], dtype="string"), ["x", "y"]),
        (["y", 3, "y"], ["3", "y"]),
        (np.array([2**64 - 1, 1, 2**64 - 1], np.uint64), ["1", str(2**64 - 1)]),
    ],
)
def test_ids_are_accepted_as_users_hold_them(groups, expected_ids):
    metrics = tm.MetricMeter(F.binary_accuracy())
    metrics.update([0.9, 0.9, 0.9], [1, 0, 0], groups=groups)
    assert dict(save_and_load(metrics, tm.MetricMeter(F.binary_accuracy())).by_group) == dict(
        zip(expected_ids, (0, 0.5))
    )


def test_integer_ids_become_strings_once_any_id_is_one():
    metrics = tm.binary_metrics()
    metrics.update([0.9, 0.1, 0.3], [1, 0, 1], groups=[10, 9, 9])
    assert metrics.by_group[np.int64(9)] == metrics.by_group[torch.tensor(9)] == metrics.by_group["9"]
    metrics.update([0.95, 0.2], [0, 1], groups=["10", "other"])
    assert metrics.by_group.counts == {"10": 2, "9": 2, "other": 1}
    assert (metrics.by_group[10].auroc, metrics.by_group[9].auroc) == (0, 1)
    with pytest.raises(KeyError, match="no group 11"):
        metrics.by_group[11]


def test_ids_are_copied():
    metrics, ids = tm.MetricMeter(F.binary_accuracy()), torch.tensor([0, 1])
    metrics.update(torch.tensor([0.9, 0.9]), torch.tensor([1, 0]), groups=ids)
    ids += 5
    assert metrics.by_group == {0: 1, 1: 0}


@pytest.mark.parametrize(
    "groups",
    [
        [1, 2],
        [],
        [[1, 2]] * 3,
        [1, None, 2],
        [1.5, 1, 1],
        np.array([1, math.nan, 2]),
        ["a", math.nan, "b"],
        ["a" * 300] * 3,
        [[1], [1, 2], [3]],
        {"a": 1},
    ],
)
def test_bad_groups_raise_and_add_nothing(groups):
    metrics = tm.binary_metrics()
    with pytest.raises(ValueError, match="groups"):
        metrics.update([0.9, 0.2, 0.4], [1, 0, 1], groups=groups)
    assert (metrics.count, len(metrics.by_group)) == (0, 0)


def test_sequences_take_ids_per_sample_per_position_or_ragged():
    scores, targets = generate_batch("multiclass", 24)
    lengths, ids = [3, 0, 12, 9], torch.tensor([1, 7, 2, 1])
    expected = evaluate_separately(
        lambda: make_metrics("multiclass"), scores, targets, ids.repeat_interleave(torch.tensor(lengths))
    )
    padded = [torch.nn.utils.rnn.pad_sequence(x.split(lengths), True, -100) for x in (scores, targets)]
    for arguments, groups in [
        ((scores.split(lengths), targets.split(lengths)), ids),
        (padded, ids),
        (padded, ids[:, None].expand(4, 12).masked_fill(padded[1] < 0, -1)),
    ]:
        metrics = make_metrics("multiclass", class_dim=-1)
        metrics.update(*arguments, groups=groups)
        assert_close(metrics.by_group, expected)


def test_sampler_padding_belongs_to_no_group():
    sampler = torch.utils.data.DistributedSampler(range(5), num_replicas=2, rank=1, shuffle=False)
    metrics = tm.binary_metrics(sampler=sampler)
    metrics.update([0.9, 0.2, 0.4], [1, 0, 1], groups=["a", "b", "padding"])
    assert metrics.by_group.counts == {"a": 1, "b": 1}


class ConfusionTrace(F.MetricFunc):
    def __call__(self, state):
        return state.confmat.trace()


class ScalarRecall(F.CountMetric):
    average = "micro"

    def value(self, c):
        return c.tp / (c.tp + c.fn) if c.tp else 0.0


@pytest.mark.parametrize("mode", MODES)
def test_custom_metrics_see_one_group_at_a_time(mode):
    (scores, targets), ids = generate_batch("multiclass"), generate_ids()

    def create(mode="global"):
        return make_metrics(
            "multiclass",
            ConfusionTrace(confmat=True),
            ScalarRecall(),
            torchmetrics.classification.MulticlassAccuracy(COLUMN_COUNT),
            parts=lambda preds, targets: {"top": preds.max(), "means": preds.mean(0)},
            mode=mode,
        )

    metrics = update_in_batches(create(mode), scores, targets, 100, groups=ids)
    assert_close(metrics.by_group, evaluate_separately(create, scores, targets, ids), 1e-6)


def test_callable_without_task_takes_groups_and_mask():
    meter = tm.MetricMeter(lambda preds, targets: (preds - targets).abs().max())
    mask = torch.tensor([[True, False], [True, True], [False, True]])
    meter.update(
        torch.tensor([[1.0, 9.0], [2.0, 3.0], [9.0, 4.0]]), torch.zeros(3, 2), mask=mask, groups=["a", "b", "a"]
    )
    assert meter.by_group == {"a": 4, "b": 3}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("task", TASKS)
def test_groups_survive_checkpoints_copies_and_merges(task, mode):
    (scores, targets), ids = generate_batch(task), generate_ids(group_count=5).numpy().astype(str)
    weights = torch.cat([torch.ones(100), generate_weights(SIZE - 100)])
    expected = evaluate_separately(lambda: make_metrics(task), scores, targets, ids, sample_weight=weights)
    first, second = make_metrics(task, mode=mode), make_metrics(task, mode=mode)
    first.update(scores[:100], targets[:100], groups=ids[:100])
    second.update(scores[100:], targets[100:], groups=ids[100:], sample_weight=weights[100:])
    merged = save_and_load(first, make_metrics(task, mode=mode)).merge(pickle.loads(pickle.dumps(second)))
    assert_close(copy.deepcopy(merged).by_group, expected)


@pytest.mark.parametrize(
    "damage",
    [
        lambda synced: synced["groups"][0][0].fill_(1),
        lambda synced: synced["groups"][0][1]["seen"].fill_(-1),
        lambda synced: synced["groups"][0][1].update(seen=torch.ones(7, 5, dtype=torch.int64)),
        lambda synced: synced["group_scores"][0][0][1].fill_(2),
        lambda synced: synced["group_scores"][0][0][0].add_(5),
    ],
)
def test_damaged_groups_in_checkpoint_are_refused(damage):
    metrics = tm.binary_metrics()
    metrics.update([0.9, 0.2], [1, 0], groups=[1, 2])
    state = metrics.state_dict()
    damage(state["state"][0]["tasks"]["[]"]["synced"])
    with pytest.raises(ValueError, match=r"damaged.*group"):
        tm.binary_metrics().load_state_dict(state)


@pytest.mark.parametrize("is_on_accelerator", [False, True])
def test_meters_average_by_group(is_on_accelerator, monkeypatch):
    monkeypatch.setattr(task_state, "_MAX_DEFERRED_CALLS", 2)
    with treat_cpu_as_accelerator(is_on_accelerator):
        meters = tm.AverageMeters(tokens=tm.SumMeter())
        token_counts = torch.tensor([1, 3, 2, 0])
        losses = torch.tensor([1.0, 5.0, 2.0, math.nan])
        meters.update(loss=losses, tokens=token_counts, n=token_counts, groups=["code", "code", "web", "empty"])
        meters.loss.update(torch.tensor(6.0), n=2, groups="web")
        meters.loss.update_total(torch.tensor([8.0]), torch.tensor([4]), groups=torch.tensor([7]))
        meters.loss.update(10.0, n=4)
        by_group = save_and_load(meters, tm.AverageMeters(tokens=tm.SumMeter())).by_group
    assert meters.avg == {"tokens": 6, "loss": 5}
    expected = {"7": (0, 2), "code": (4, 4), "empty": (0, math.nan), "web": (2, 4)}
    assert_close(by_group, {name: {"tokens": tokens, "loss": loss} for name, (tokens, loss) in expected.items()})


def test_meter_averages_vectors_by_group_and_refuses_bad_shapes():
    meter = tm.AverageMeter()
    meter.update([[1.0, 2.0], [3.0, 4.0], [5.0, 8.0]], groups=[0, 1, 0])
    for arguments, name in [
        ((0.5,), "groups"),
        (([[1, 1]] * 2, [1, -1]), "n must"),
        (([[1, 1]] * 2, [1] * 3), "n has"),
    ]:
        with pytest.raises(ValueError, match=name):
            meter.update(*arguments, groups=[0, 1])
    assert_close(meter.by_group, {0: [3, 5], 1: [3, 4]})


def test_multitask_results_are_by_group_then_task():
    def create_task():
        return tm.GlobalMetrics(F.binary_accuracy())

    metrics = tm.MultiTaskMetrics(
        a=create_task(), b=create_task(), c=create_task(), loss=tm.AverageMeter(), aggregate="micro"
    )
    metrics.update(
        a={"input": [0.9, 0.9, 0.9], "target": [1, 1, 0], "groups": [1, 1, 2]},
        b={"input": [0.9], "target": [0], "groups": [1]},
        c=([0.9], [1]),
        loss={"value": [1.0, 3.0], "groups": [1, 2]},
    )
    assert_close(metrics.by_group[1], {"a": {"acc": 1}, "b": {"acc": 0}, "loss": 1, "aggregate": {"acc": 2 / 3}})
    assert_close(metrics.by_group[2], {"a": {"acc": 0}, "b": {"acc": math.nan}, "loss": 3, "aggregate": {"acc": 0}})


def test_update_past_group_limit_is_refused_and_adds_nothing(monkeypatch):
    assert tm.binary_metrics()._state.plan.schema.max_group_count > 10_000_000
    monkeypatch.setattr(group_statistics, "MAX_GROUP_COLUMNS", 64)
    metrics = tm.GlobalMetrics(F.multiclass_accuracy(4))
    labels = torch.zeros(17, dtype=torch.int64)
    metrics.update(labels[:10], labels[:10], groups=range(10))
    metrics.update(labels[:10], labels[:10], groups=range(10))
    with pytest.raises(ValueError, match="groups would have 17 distinct ids, but the limit for these metrics is 16"):
        metrics.update(labels[:7], labels[:7], groups=range(10, 17))
    assert metrics.count == 20


def test_group_limit_passed_on_accelerator_is_reported_by_by_group(monkeypatch):
    monkeypatch.setattr(group_statistics, "MAX_GROUP_COLUMNS", 2)
    with treat_cpu_as_accelerator():
        metrics = tm.binary_metrics()
        metrics.update(torch.tensor([0.9, 0.2, 0.8]), torch.tensor([1, 0, 1]), groups=torch.arange(3))
        with pytest.raises(ValueError, match="more than 2 distinct ids"):
            _ = metrics.by_group
    assert metrics.avg.acc == 1


def test_scores_past_limit_give_nan_and_keep_counts_exact():
    metrics = tm.binary_metrics(mode="stream", max_stored_bytes=1000)
    (scores, targets), ids = generate_batch("binary"), generate_ids()
    for rows in torch.arange(SIZE).split(60):
        metrics.update(scores[rows], targets[rows], groups=ids[rows])
        metrics.sync()
    with pytest.warns(RuntimeWarning, match="max_stored_bytes"):
        result = metrics.by_group[0]
    assert math.isnan(result.auroc)
    assert result.acc == F.accuracy(scores[ids == 0], targets[ids == 0])


def test_merged_rows_grow_as_groups_times_their_logarithm(monkeypatch):
    row_counts, merge_rows = [], group_statistics.merge_rows

    def count_rows(ids, values):
        row_counts.append(len(ids))
        return merge_rows(ids, values)

    for module in (group_statistics, grouping):
        monkeypatch.setattr(module, "merge_rows", count_rows)
    metrics = tm.GlobalMetrics(F.binary_accuracy())
    for ids in np.arange(256 * 8).reshape(256, 8):
        metrics.update(np.full(8, 0.9), np.ones(8), groups=ids)
        assert metrics.avg.acc == 1
    assert len(metrics.by_group) == 2048
    assert sum(row_counts) < 2048 * 16  # Joining all at each step would take 2048 * 128.
