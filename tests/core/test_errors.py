"""Misuse and invalid data raise an error that names the cause, in the epoch in which they occur."""

import warnings

import pytest
import torch

import trackmetrics as tm
from tests.helpers import (
    CLASSIFICATION_TASKS,
    TASKS,
    assert_close,
    compute_expected_defaults,
    generate_batch,
    make_metrics,
    save_and_load,
)
from trackmetrics import functional as F


def collect_messages(*functions):
    """Call each function, and return the text of all warnings and of each `ValueError`."""
    messages = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        for function in functions:
            try:
                function()
            except ValueError as error:
                messages.append(str(error))
    return "\n".join([*messages, *(str(warning.message) for warning in caught)])


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("threshold", 0.1),
        ("average", "micro"),
        ("ignore_index", 0),
        ("from_logits", True),
        ("num_labels", 9),
        ("class_names", list("abcd")),
        ("mode", "stream"),
        ("max_stored_bytes", 10),
    ],
)
def test_assigning_an_option_raises(option, value, mode):
    metrics = make_metrics("multilabel", mode=mode)
    for container in (metrics, tm.MetricMeter(F.multilabel_recall(4)), tm.MultiTaskMetrics(tags=metrics)):
        with pytest.raises((AttributeError, TypeError, ValueError), match=option):
            setattr(container, option, value)


def test_assigning_an_option_of_a_descriptor_in_use_raises():
    descriptor = F.Recall(threshold=0.5)
    tm.binary_metrics(descriptor)
    with pytest.raises(AttributeError, match="threshold"):
        descriptor.threshold = 0.1


@pytest.mark.parametrize(
    "call",
    [
        lambda: tm.binary_metrics(threshold=0.0, from_logits=True),
        lambda: tm.binary_metrics(F.Recall(threshold=0.0), from_logits=True, mode="stream"),
        lambda: tm.multilabel_metrics(3, threshold=0, from_logits=True),
        lambda: F.f1_score([-2.0, 3.0], [0, 1], threshold=0.0, from_logits=True),
    ],
)
def test_logit_threshold_of_zero_raises(call):
    with pytest.raises(ValueError, match=r"(?s)threshold.*probability"):
        call()


@pytest.mark.parametrize("from_logits", [None, False])
@pytest.mark.parametrize("descriptor", [F.log_loss, F.brier_score])
def test_unnormalized_multiclass_probabilities_raise(descriptor, from_logits, mode, backend):
    metrics = tm.multiclass_metrics(3, descriptor(), mode=mode, from_logits=from_logits)
    with pytest.raises(ValueError, match="sum"):
        metrics.update(torch.ones(2, 3), torch.tensor([0, 2]))
        metrics.average()


def test_unnormalized_rows_are_valid_once_the_epoch_shows_logits(mode, backend):
    logits, targets = torch.tensor([[1.0, 1.0, 1.0], [3.0, -1.0, 0.0]]), torch.tensor([0, 2])
    metrics = tm.multiclass_metrics(3, F.log_loss(), mode=mode)
    metrics.update(logits[:1], targets[:1]), metrics.update(logits[1:], targets[1:])
    assert_close(metrics.avg.log_loss, torch.nn.functional.cross_entropy(logits.double(), targets), 1e-6)


@pytest.mark.parametrize("convert", [torch.tensor, list])
@pytest.mark.parametrize("name", ["mse", "r2_score", "pearson", "mcc", "log_loss", "AUROC"])
def test_descriptor_class_called_with_data_names_the_remedy(name, convert):
    with pytest.raises(TypeError, match=rf"{name}\(\)"):
        getattr(F, name)(convert([0.9, 0.2]), convert([1, 0]))


@pytest.mark.parametrize(
    ("function", "descriptor_name"), [(F.precision, "Precision"), (F.f1_score, "F1"), (F.auroc, "AUROC")]
)
def test_one_shot_function_in_multiclass_container_names_the_descriptor(function, descriptor_name, mode):
    with pytest.raises((TypeError, ValueError), match=rf"{descriptor_name}\("):
        metrics = make_metrics("multiclass", function, mode=mode)
        metrics.update(*generate_batch("multiclass"))
        metrics.average()


def update_with_invalid_label(metrics, task):
    scores, targets = generate_batch(task, 20)
    targets.view(-1)[3] = 255
    metrics.update(scores, targets)


@pytest.mark.parametrize("task", CLASSIFICATION_TASKS)
def test_invalid_label_on_device_is_reported_by_reset_and_not_in_next_epoch(task, mode, torch_backend):
    metrics, batch = make_metrics(task, mode=mode), generate_batch(task)
    metrics.update(*generate_batch(task, seed=1))
    update_with_invalid_label(metrics, task)
    assert "label" in collect_messages(metrics.reset)
    metrics.update(*batch)
    assert collect_messages(metrics.average) == ""
    assert_close(metrics.avg, compute_expected_defaults(task, *batch))


@pytest.mark.parametrize("task", TASKS)
def test_fractional_mask_on_device_is_reported_and_its_batch_dropped(task, mode, torch_backend):
    metrics, batch = make_metrics(task, mode=mode), generate_batch(task)
    metrics.update(*batch)
    with pytest.raises(ValueError, match="mask"):
        metrics.update(*generate_batch(task, seed=1), mask=torch.full((240,), 0.5))
        metrics.average()
    assert_close(metrics.avg, compute_expected_defaults(task, *batch))


@pytest.mark.parametrize("task", CLASSIFICATION_TASKS)
def test_invalid_batch_on_device_is_reported_across_a_checkpoint(task, mode, torch_backend):
    metrics, resumed = make_metrics(task, mode=mode), make_metrics(task, mode=mode)
    metrics.update(*generate_batch(task))
    update_with_invalid_label(metrics, task)
    assert "label" in collect_messages(lambda: save_and_load(metrics, resumed), resumed.average)


@pytest.mark.parametrize("ends_with_reset", [False, True])
def test_epoch_with_dropped_batch_never_replays_as_complete(ends_with_reset, mode, torch_backend, tmp_path):
    metrics = tm.binary_metrics(mode=mode)
    metrics.update(*generate_batch("binary"))
    metrics.log_to(tmp_path)
    update_with_invalid_label(metrics, "binary")

    def end_epoch():
        metrics.log_to(tmp_path, epoch_end=True, figures=False)

    assert "label" in collect_messages(*([] if ends_with_reset else [end_epoch]), metrics.reset, tm.flush)
    metrics.reset().update(*(batch := generate_batch("binary", seed=1)))
    end_epoch()
    tm.flush()
    assert collect_messages(lambda: tm.replay(tmp_path, epoch=0))
    assert_close(tm.replay(tmp_path, epoch=1), compute_expected_defaults("binary", *batch))
