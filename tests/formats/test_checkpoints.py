"""Checkpoints of format version 1 load completely, and the run continues from them."""

import pytest
import torch
import torchmetrics

import trackmetrics as tm
from tests.formats import scenario
from tests.formats.expected import SAMPLES_DIRECTORY, compute_expected_result, load_checkpoint
from tests.helpers import TASKS, assert_close, compute_expected_defaults, make_metrics
from trackmetrics import functional as F

TOLERANCE = 1e-6


@pytest.mark.parametrize("mode", ["global", "stream"])
def test_checkpoint_restores_all_views_and_resumes(sample_directory, mode):
    metrics = load_checkpoint(scenario.make_container(mode), sample_directory, mode)
    assert_close(metrics.avg, compute_expected_result([0, 1]), TOLERANCE)
    for task in scenario.TASKS:
        expected = compute_expected_result([1])[task]
        for view in (metrics[task].val, metrics[task].bat):
            assert_close({key: view[key] for key in view if key != "kappa"}, expected, TOLERANCE, exclude={"kappa"})
    assert metrics.binary.count == metrics.multiclass.confmat.sum() == 2 * scenario.BATCH_SIZE
    scenario.update_container(metrics, 2)
    resaved = scenario.make_container(mode)
    resaved.load_state_dict(metrics.state_dict())
    for container in (metrics, resaved):
        assert_close(container.avg, compute_expected_result([0, 1, 2]), TOLERANCE)


def test_sketches_load_and_accept_more_data(sample_directory):
    metrics = load_checkpoint(scenario.make_container("stream"), sample_directory, "sketches")
    for steps in ([0, 1], [0, 1, 2]):
        expected = compute_expected_result(steps, scenario.SKETCH_BATCH_SIZE)
        assert_close(metrics.avg, expected, 1e-3)
        for task in scenario.TASKS[:3]:
            low, high = metrics[task].bounds.auroc
            assert low - TOLERANCE <= expected[task]["auroc"] <= high + TOLERANCE
            assert metrics[task].avg.f1 == pytest.approx(expected[task]["f1"], abs=1e-12)
        scenario.update_container(metrics, 2, scenario.SKETCH_BATCH_SIZE)


def load_rank_checkpoint(sample_directory, name):
    return load_checkpoint(scenario.make_container("global", with_wrapped=False), sample_directory, name)


def test_rank_shares_merge_in_one_process(sample_directory):
    synced, first, second = (load_rank_checkpoint(sample_directory, name) for name in ("synced", "rank-0", "rank-1"))
    assert_close(synced.avg, compute_expected_result([0, 1]), TOLERANCE, exclude={"kappa"})
    assert_close(first.merge(second).avg, compute_expected_result(range(4)), TOLERANCE, exclude={"kappa"})


def resume_on_ranks(rank, world_size, sample_directory):
    results = []
    for name in ("synced", f"rank-{rank}"):
        metrics = load_rank_checkpoint(sample_directory, name)
        scenario.update_container(metrics, 4 + rank)
        results.append(metrics.avg)
    return results


def test_rank_shares_resume_on_two_ranks(sample_directory, jobs):
    for from_synced, from_shares in jobs(2).run(resume_on_ranks, sample_directory):
        assert_close(from_synced, compute_expected_result([0, 1, 4, 5]), TOLERANCE, exclude={"kappa"})
        assert_close(from_shares, compute_expected_result(range(6)), TOLERANCE, exclude={"kappa"})


def test_unlogged_tail_of_past_epoch_is_delivered_after_load(sample_directory):
    """The checkpoint has the offset of a sink that received step 0 only, of an epoch with steps 0 and 1."""
    metrics = load_checkpoint(scenario.make_container("global"), sample_directory, "past-epochs")
    log_directory = sample_directory / "past-epochs"
    metrics.log_to(log_directory, phase="val", epoch_end=True, figures=False)
    past_epoch, expected = tm.replay(log_directory, phase="val", epoch=0), compute_expected_result([0, 1])
    assert_close([past_epoch.loss, past_epoch.multiclass.f1], [expected["loss"], expected["multiclass"]["f1"]])
    assert_close(tm.replay(log_directory, phase="val", epoch=2), compute_expected_result([3]), TOLERANCE)


def test_checkpoint_with_aggregate_and_stream_callable_loads():
    state = torch.load(SAMPLES_DIRECTORY / "state-version-1.pt", weights_only=True)
    extra_metrics = {"mean": lambda preds, targets: preds.mean(), "tm": torchmetrics.AUROC("binary")}
    metrics = tm.MultiTaskMetrics(
        {task: make_metrics(task) for task in TASKS},
        own=tm.binary_metrics(F.log_loss(), mode="stream", **extra_metrics),
        loss=tm.AverageMeter(),
        parts=tm.AverageMeters(),
        aggregate="micro",
    )
    metrics.load_state_dict(state)
    for task in TASKS:
        assert_close(metrics[task].avg, compute_expected_defaults(task, *state["inputs"][task]), TOLERANCE)
    logits, targets = state["inputs"]["own"]
    log_loss = torch.nn.functional.binary_cross_entropy_with_logits(logits.double(), targets.double())
    expected = {"log_loss": log_loss, "mean": logits.sigmoid().mean(), "tm": metrics.binary.avg.auroc}
    assert_close(metrics.own.avg, expected, TOLERANCE)
    assert (metrics.loss.avg, metrics.parts.p1.avg.tolist()) == (1 / 3, [1, 1])
