"""Accepted and rejected forms of a batch."""

import math

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import trackmetrics as tm
from tests.helpers import TASKS, assert_close, compute_expected_table, generate_batch, make_metric_table, make_metrics
from trackmetrics import functional as F

pytestmark = pytest.mark.filterwarnings("error")
LENGTHS = [100, 0, 3, 137]


def split_ragged(tensor):
    return list(tensor.split(LENGTHS))


def pad_ragged(tensor, value=7):
    return pad_sequence(split_ragged(tensor), batch_first=True, padding_value=value)


def make_padding_mask():
    return torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]


def make_read_only(tensor):
    array = tensor.numpy()[::-1]
    array.flags.writeable = False
    return array


FORMS = {
    "arrays": lambda x, y: (x.numpy(), y.numpy()),
    "read-only, reversed arrays": lambda x, y: (make_read_only(x), make_read_only(y)),
    "big-endian arrays": lambda x, y: (x.numpy().astype(">f4"), y.numpy().astype(">f8")),
    "lists": lambda x, y: (x.tolist(), y.tolist()),
    "lists of tensors": lambda x, y: (list(x), list(y)),
    "a tensor and a list": lambda x, y: (x, y.tolist()),
    "a trailing axis on target": lambda x, y: (x, y[..., None]),
    "a trailing axis on input": lambda x, y: (x[..., None], y),
    "sequences": lambda x, y: (x.unflatten(0, (8, 30)), y.unflatten(0, (8, 30))),
    "classes on axis 1": lambda x, y: [t.unflatten(0, (8, 5, 6)).movedim(-1, 1 if t.ndim == 2 else -1) for t in (x, y)],
    "ragged tensors": lambda x, y: (split_ragged(x), split_ragged(y)),
    "ragged lists": lambda x, y: [[part.tolist() for part in split_ragged(t)] for t in (x, y)],
    "nested": lambda x, y: [torch.nested.nested_tensor(split_ragged(t), layout=torch.jagged) for t in (x, y)],
    "padded input, ragged target": lambda x, y: (pad_ragged(x), split_ragged(y)),
    "ragged input, padded target": lambda x, y: (split_ragged(x), pad_ragged(y)),
    "mask": lambda x, y: (pad_ragged(x, math.nan), pad_ragged(y), make_padding_mask()),
    "attention mask": lambda x, y: (pad_ragged(x), pad_ragged(y), make_padding_mask().long()),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("task", TASKS)
def test_all_input_forms_match_oracle(task, form, backend):
    input, target, *mask = FORMS[form](*generate_batch(task))
    metrics = make_metrics(
        task, make_metric_table(task, defaults_only=True), class_dim=-1 if "ragged" in form or "mask" in form else None
    )
    metrics.update(input, target, mask=mask[0] if mask else None)
    assert_close(metrics.avg, compute_expected_table(task, defaults_only=True))
    assert metrics.count == 240


def test_single_samples(mode):
    binary, classes = tm.binary_metrics(mode=mode), tm.multiclass_metrics(3, mode=mode)
    binary.update(0.9, 1), binary.update(torch.tensor(0.8), torch.tensor(0))
    classes.update([0.1, 0.7, 0.2], 1), classes.update(torch.tensor([[0.1, 0.7, 0.2]]), torch.tensor([0]))
    assert binary.avg.acc == classes.avg.acc == 0.5


def test_ambiguous_class_axis_raises_until_resolved():
    targets = torch.randint(3, (5, 3), generator=torch.Generator().manual_seed(0))
    scores = torch.eye(3)[targets].movedim(-1, 1)
    explicit, inferred = tm.multiclass_metrics(3, class_dim=1), tm.multiclass_metrics(3)
    with pytest.raises(ValueError, match="class_dim"):
        inferred.update(scores, targets)
    inferred.update(scores[..., :2], targets[:, :2])
    for metrics in (explicit, inferred.reset()):
        metrics.update(scores, targets)
        assert metrics.avg.acc == 1
    assert F.accuracy(scores, targets, num_classes=3, class_dim=1) == 1


INVALID_BATCHES = [
    ("binary", [0.1, 0.9], [0, 2], "target holds 2.*ignore_index"),
    ("binary", [0.1, 0.9], [0, -1], "target holds -1"),
    ("binary", [0.1, 0.9], [0.0, 0.7], "target holds 0.7"),
    ("binary", [0.1, 0.9], [0.0, math.nan], "target holds nan"),
    ("binary", [0.1, 0.9], [0, 257], "target holds 257"),
    ("binary", [0.1, 0.9], [0, 1, 1], r"\(2,\) and target \(3,\)"),
    ("binary", [[0.1, 0.6, 0.3], [0.2, 0.7, 0.1]], [0, 1], "num_classes"),
    ("binary", ["a", "b"], [0, 1], "input must be"),
    ("binary", [0.1, 0.9], None, "target must be"),
    ("binary", {"logits": [0.1]}, [0], "preprocess="),
    ("binary", torch.zeros(2, dtype=torch.cfloat), [0, 1], "real numbers"),
    ("binary", [[0.1], [0.9, 0.3]], [[0, 1], [1]], "lengths"),
    ("multiclass", torch.zeros(2, 4), [0, 4], "target holds 4"),
    ("multiclass", torch.zeros(2, 5), [0, 1], "num_classes=4"),
    ("multiclass", torch.zeros(4, 2), [0, 1], "after the first"),
    ("multiclass", torch.zeros(2, 4), torch.ones(2, 4), "one-hot"),
    ("multiclass", [0, 1], [0, 1], "class indices"),
    ("multilabel", torch.zeros(2, 4), [0, 1], "same shape"),
    ("multilabel", torch.zeros(2, 4), torch.full((2, 4), 2), "target holds 2"),
    ("regression", torch.zeros(2, 4), torch.zeros(4), "num_outputs=4"),
    ("regression", torch.zeros(2, 4), torch.zeros(4, 2), "same shape"),
]


@pytest.mark.parametrize(("task", "input", "target", "message"), INVALID_BATCHES)
def test_invalid_batch_raises_and_leaves_state_unchanged(task, input, target, message, mode):
    metrics = make_metrics(task, make_metric_table(task, defaults_only=True), mode=mode)
    metrics.update(*generate_batch(task))
    with pytest.raises(ValueError, match=message):
        metrics.update(input, target)
    assert_close(metrics.avg, compute_expected_table(task, defaults_only=True))
    assert_close(metrics.val, compute_expected_table(task, defaults_only=True))


@pytest.mark.parametrize(("mask", "message"), [([1, 0, 1], "mask has shape"), ([0.0, -1e4], "mask holds")])
def test_invalid_mask_raises(mask, message):
    with pytest.raises(ValueError, match=message):
        tm.binary_metrics().update([0.1, 0.9], [0, 1], mask=mask)


def test_from_logits_false_rejects_scores_outside_unit_interval():
    with pytest.raises(ValueError, match="from_logits=True"):
        tm.binary_metrics(from_logits=False).update([0.1, 1.5], [0, 1])
    assert F.accuracy([0.1, 0.4], [1, 1], from_logits=True) == 1


@pytest.mark.parametrize(
    ("make_container", "message"),
    [
        (lambda: tm.binary_metrics(mode="fast"), "mode must be"),
        (lambda: tm.binary_metrics(treshold=0.3), "treshold"),
        (lambda: tm.binary_metrics(threshold=2), "probability"),
        (lambda: tm.binary_metrics(F.binary_recall), "call it"),
        (lambda: tm.binary_metrics(F.mse()), "task"),
        (lambda: tm.multiclass_metrics(1), "use binary"),
        (lambda: tm.multiclass_metrics(3, F.multiclass_f1_score(4)), "num_classes=4"),
        (lambda: tm.multiclass_metrics(3, F.Accuracy(), F.Accuracy(k=2)), "two metrics are named 'acc'"),
        (lambda: tm.multiclass_metrics(3, F.Accuracy(k=4)), "at least k classes"),
        (lambda: tm.multiclass_metrics(3, average="mean"), "average must be"),
        (lambda: tm.multiclass_metrics(3, class_names=["a"]), "3 names"),
        (lambda: tm.multiclass_metrics(3, F.F1(classes=[3])), "names a class"),
        (lambda: tm.multiclass_metrics(3, F.multiclass_balanced_accuracy(3, "micro")), "only for"),
        (lambda: F.binary_f1(k=2), "no option 'k'"),
        (lambda: F.binned_auprc([0.1, 1]), "starts at 0"),
        (lambda: tm.FPRx(1.5), "between 0 and 1"),
        (lambda: tm.GlobalMetrics(), "at least one"),
    ],
)
def test_invalid_configuration_raises_at_construction(make_container, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make_container()


@pytest.mark.parametrize("form", [torch.Tensor.numpy, list, lambda scores: list(scores.split([2, 1]))])
def test_half_precision_probabilities_may_exceed_one_by_rounding(form):
    metrics = tm.binary_metrics()
    metrics.update(form(torch.tensor([1.001, 0.2, 0.1]).half()), form(torch.tensor([1, 0, 0])))
    assert metrics.avg.acc == 1


def test_one_hot_predictions_are_not_read_as_class_indices():
    assert F.accuracy(torch.eye(3)[[0, 1, 2, 2]], torch.eye(3)[[0, 1, 1, 1]], num_classes=3) == 0.5
