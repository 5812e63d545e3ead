"""Batches with long rows of classes, which the host condenses to a few numbers a sample."""

import gc

import numpy as np
import pytest
import torch
from scipy import special
from sklearn import metrics as sk

import trackmetrics as tm
from tests.helpers import assert_close
from trackmetrics import functional as F
from trackmetrics.statistics import exact_ranking

CLASS_COUNT, SAMPLE_COUNT = 300, 1500


def generate_logits(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    targets = torch.arange(SAMPLE_COUNT) % CLASS_COUNT
    logits = torch.randn(SAMPLE_COUNT, CLASS_COUNT, generator=generator, dtype=dtype)
    logits[torch.arange(SAMPLE_COUNT), targets] += 2
    return logits, targets


@pytest.mark.parametrize("batch_size", [50, 500])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_top_k_breaks_ties_by_index_and_skips_ignored_rows(dtype, batch_size, backend):
    logits, targets = generate_logits(dtype)
    logits = logits.round()
    logits[::7], targets[::7] = torch.nan, -100
    metrics = tm.multiclass_metrics(CLASS_COUNT, {f"top{k}": F.Accuracy(k=k) for k in (1, 3, 20)})
    for batch in zip(logits.split(batch_size), targets.split(batch_size)):
        metrics.update(*batch)
    order, true = np.argsort(-logits[targets >= 0].numpy(), stable=True), targets[targets >= 0].numpy()
    assert_close(metrics.avg, {f"top{k}": (order[:, :k] == true[:, None]).any(1).mean() for k in (1, 3, 20)})
    assert metrics.confmat.tolist() == sk.confusion_matrix(true, order[:, 0], labels=range(CLASS_COUNT)).tolist()


def test_nan_score_in_a_condensed_batch_is_reported():
    logits, targets = generate_logits()
    logits[3, 5] = torch.nan
    metrics = tm.multiclass_metrics(CLASS_COUNT, F.Accuracy(k=5, name="top5"))
    metrics.update(logits, targets)
    with pytest.warns(RuntimeWarning, match="1 of the predictions are NaN"):
        assert np.isnan(metrics.avg.top5)


def test_softmax_terms_serve_later_reads_and_are_freed_with_the_scores():
    logits, targets = generate_logits()
    gc.collect()
    initial_count = len(exact_ranking._cached_softmax_terms)
    metrics = tm.multiclass_metrics(CLASS_COUNT, F.AUROC())
    for stop in 500, 1000, 1500:
        metrics.update(logits[stop - 500 : stop], targets[stop - 500 : stop])
        probabilities = special.softmax(logits[:stop].double().numpy(), 1)
        expected = sk.roc_auc_score(targets[:stop], probabilities, multi_class="ovr")
        assert metrics.avg.auroc == pytest.approx(expected, abs=1e-6)
    assert len(exact_ranking._cached_softmax_terms) == initial_count + 3
    metrics.reset()
    assert len(exact_ranking._cached_softmax_terms) == initial_count
