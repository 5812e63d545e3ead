"""Updates never synchronize with an accelerator, and a read makes one host transfer."""

import warnings
from contextlib import contextmanager, nullcontext

import pytest
import torch

import trackmetrics as tm
from tests.helpers import (
    CLASSIFICATION_TASKS,
    TASKS,
    assert_close,
    compute_expected_table,
    generate_batch,
    make_metric_table,
    make_metrics,
    update_in_batches,
)
from trackmetrics import functional as F

pytestmark = pytest.mark.filterwarnings("error")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.mark.parametrize("task", TASKS)
def test_update_accepts_meta_tensors(task, mode):
    scores, targets = (tensor.to("meta") for tensor in generate_batch(task))
    metrics = make_metrics(task, make_metric_table(task, defaults_only=True), mode=mode)
    update_in_batches(metrics, scores.bfloat16(), targets, 100)
    metrics.update(scores, targets, mask=targets > 0)
    metrics.update(*(tensor.new_empty(2_000_000, *tensor.shape[1:]) for tensor in (scores, targets)))
    with pytest.raises(NotImplementedError, match="meta"):
        metrics.value()


def update_groups_of_images(task, device):
    """Take each path of a grouped update: buffered, reduced in place by group or by sample, and copied whole."""
    scores, targets = (x.reshape(6, 40, *x.shape[1:]).movedim(1, -1).to(device) for x in generate_batch(task))
    ids, weights = torch.arange(6, device=device) % 2, torch.ones(6, device=device)
    large_batch = [tensor.repeat_interleave(5000, -1) for tensor in (scores, targets)]
    metric = F.mse if task == "regression" else F.Dice
    containers = [make_metrics(task, metric()), make_metrics(task, F.per_sample(metric())), make_metrics(task)]
    meter = tm.AverageMeter()
    with forbid_synchronization() if device == "cuda" else nullcontext():
        for groups in (ids, list("ababab")):
            meter.update(weights, n=weights, groups=groups)
            for metrics in containers:
                metrics.update(scores, targets, groups=groups)
                metrics.update(*large_batch, groups=groups, sample_weight=weights)
    return [*containers, meter]


@pytest.mark.parametrize("task", TASKS)
def test_grouped_update_accepts_meta_tensors(task):
    for metrics in update_groups_of_images(task, "meta"):
        with pytest.raises(NotImplementedError, match="meta"):
            _ = metrics.by_group


@needs_cuda
@pytest.mark.parametrize("task", TASKS)
def test_cuda_groups_match_host_without_synchronizing(task):
    actual, expected = ([one.by_group for one in update_groups_of_images(task, device)] for device in ("cuda", "cpu"))
    assert_close(actual, expected, 1e-6)


def test_meters_accept_meta_tensors():
    meters, loss = tm.AverageMeters(), torch.empty((), device="meta")
    for _ in range(3):
        meters.update(loss=loss, n=loss.long())
    with pytest.raises(NotImplementedError, match="meta"):
        meters.average()


@pytest.mark.parametrize("read", ["value", "batch", "average"])
def test_read_of_counts_and_moments_makes_one_host_transfer(read, mode, torch_backend, monkeypatch):
    metrics = tm.MultiTaskMetrics(
        {task: make_metrics(task, F.mse() if task == "regression" else F.F1(), mode=mode) for task in TASKS},
        loss=tm.AverageMeter(),
    )
    for seed in range(3):
        metrics.update({task: generate_batch(task, seed=seed) for task in TASKS}, loss=torch.tensor(1.0))
    transfers = []
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: transfers.append(tensor) or tensor)
    assert getattr(metrics, read)().loss == 1
    assert len(transfers) == 1


@pytest.mark.parametrize("task", CLASSIFICATION_TASKS)
def test_invalid_label_is_reported_once_at_next_read(task, mode, torch_backend):
    scores, targets = generate_batch(task)
    metrics = make_metrics(task, make_metric_table(task, defaults_only=True), mode=mode)
    metrics.update(scores[:9], targets[:9] + 3)
    metrics.update(scores, targets)
    with pytest.raises(ValueError, match="label out of range"):
        metrics.average()
    assert_close(metrics.avg, compute_expected_table(task, defaults_only=True))
    with pytest.raises(ValueError, match="label out of range"):
        F.accuracy(torch.zeros(1), torch.tensor([2]))


@pytest.mark.parametrize("task", CLASSIFICATION_TASKS)
def test_only_invalid_buffered_batches_are_dropped(task, mode, torch_backend):
    scores, targets = generate_batch(task)
    metrics, buffer = (
        make_metrics(task, make_metric_table(task, defaults_only=True), mode=mode),
        torch.empty_like(targets),
    )
    for start, stop, invalid_label in [(0, 50, 256), (50, 51, -1), (51, 170, 0.5), (170, 240, 4)]:
        valid = buffer[: stop - start].copy_(targets[start:stop])
        metrics.update(scores[start:stop], valid)
        invalid = valid.to(torch.tensor(invalid_label).dtype)
        invalid.view(-1)[-1] = invalid_label
        metrics.update(scores[start:stop], invalid)
    with pytest.raises(ValueError, match=r"4 batch.* label out of range"):
        metrics.average()
    assert_close(metrics.avg, compute_expected_table(task, defaults_only=True))


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_half_precision_top_k_needs_no_float32_copy(half, mode, torch_backend, monkeypatch):
    scores, targets = generate_batch("multiclass", variant=half)
    scores[:40] = scores[:40].round()
    metrics, wide = (make_metrics("multiclass", F.Accuracy(k=2), F.F1(), mode=mode) for _ in range(2))
    expected = update_in_batches(wide, scores.float(), targets, 70).avg
    monkeypatch.setattr(torch.Tensor, "float", None)
    assert_close(update_in_batches(metrics, scores, targets, 70).avg, dict(expected))


@contextmanager
def forbid_synchronization():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_cuda
@pytest.mark.parametrize("variant", ["logits", "tied probabilities", "missing", "bfloat16"])
@pytest.mark.parametrize("task", TASKS)
def test_cuda_matches_oracle_without_synchronizing(task, variant, mode):
    scores, targets = (tensor.cuda() for tensor in generate_batch(task, variant=variant))
    metrics = make_metrics(task, make_metric_table(task, defaults_only=True), mode=mode)
    with forbid_synchronization():
        update_in_batches(metrics, scores, targets, 70)
    assert_close(metrics.avg, compute_expected_table(task, variant, defaults_only=True))


@needs_cuda
def test_cuda_accuracy_over_vocabulary_has_bounded_peak_memory(mode):
    scores = torch.randn(4, 500, 50_000, device="cuda", dtype=torch.bfloat16)
    targets = torch.where(torch.arange(500, device="cuda") % 2 > 0, scores.argmax(-1), scores.argmin(-1))
    metrics = tm.multiclass_metrics(50_000, F.Accuracy(average="micro"), mode=mode)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    metrics.update(scores, targets)
    assert torch.cuda.max_memory_allocated() - before < scores.nbytes / 10
    assert metrics.avg.acc == 0.5


@needs_cuda
@pytest.mark.parametrize("batch", [5000, 300_000])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("task", TASKS)
def test_cuda_matches_cpu_over_many_batches(task, masked, batch, mode):
    """The batches fill the buffer between reads. Stream Spearman's bins depend on the batch boundaries."""
    data = (*generate_batch(task, size=1_200_000), torch.arange(1_200_000) % 7 > 0)
    on_gpu, actual = [tensor.cuda() for tensor in data], []
    for tensors in (data, on_gpu):
        metrics, loss = make_metrics(task, mode=mode), tm.AverageMeter()
        with forbid_synchronization():
            for scores, targets, mask in zip(*(tensor.split(batch) for tensor in tensors)):
                metrics.update(scores, targets, mask=mask if masked else None)
                loss.update(scores.max(), mask.sum())
        actual.append({"loss": loss.avg, **metrics.avg})
    assert_close(*actual, 1e-4 if (task, mode) == ("regression", "stream") else 1e-6)
