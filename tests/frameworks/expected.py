"""What scikit-learn makes of a classifier's logits, and a check of a tracker's epoch values against that."""

import pytest
import torch
from sklearn import metrics as sk


def compute_expected_scores(logits, labels):
    logits, labels = logits.detach().flatten(0, -2).double(), labels.flatten()
    probabilities, labels = logits[labels >= 0].softmax(1), labels[labels >= 0]
    predicted, truth = probabilities.argmax(1), torch.eye(logits.shape[1])[labels]
    return {
        "auroc": sk.roc_auc_score(truth, probabilities),
        "auprc": sk.average_precision_score(truth, probabilities),
        "acc": sk.accuracy_score(labels, predicted),
        "f1": sk.f1_score(labels, predicted, average="macro"),
        "mcc": sk.matthews_corrcoef(labels, predicted),
    }


def assert_logged(tracker, prefix, logits, labels):
    expected = compute_expected_scores(logits, labels)
    assert {name: tracker.read_last_value(f"{prefix}/{name}/epoch") for name in expected} == pytest.approx(
        expected, abs=1e-6
    )
