"""What each rank holds after a logged step: the data of the whole job, and its own."""

from unittest import mock

import pytest
import torch
from sklearn import metrics as sk

import trackmetrics as tm
from tests.helpers import assert_close, compute_expected_defaults, generate_batch, make_metrics
from trackmetrics import functional as F
from trackmetrics.state import accumulator

CLASS_COUNT, STEP_COUNT = 70, 4
PREDICTED, TRUE = torch.randint(CLASS_COUNT, (2, 1200), generator=torch.Generator().manual_seed(0))


def compute_expected_matrix():
    return sk.confusion_matrix(TRUE, PREDICTED, labels=range(CLASS_COUNT)).tolist()


def make_count_metrics():
    return tm.multiclass_metrics(CLASS_COUNT, F.Accuracy(), F.F1(), mode="stream")


def log_steps(metrics, rank, size):
    """Only the first two ranks have data."""
    for rows in torch.arange(len(TRUE))[rank::2].chunk(STEP_COUNT):
        if rank < 2:
            metrics.update(PREDICTED[rows], TRUE[rows])
        metrics.log_to(None)
    return metrics


def read_after_logged_steps(rank, size):
    metrics = log_steps(make_count_metrics(), rank, size)
    return metrics.confmat.tolist(), metrics.state_dict()


def test_a_logged_step_completes_the_matrix_and_the_checkpoint(job):
    for matrix, state in job.run(read_after_logged_steps):
        (resumed := make_count_metrics()).load_state_dict(state)
        assert matrix == resumed.confmat.tolist() == compute_expected_matrix()


def read_own_data(rank, size, mode):
    metrics, (scores, labels) = make_metrics("multiclass", mode=mode), generate_batch("multiclass", 220, rank)
    with mock.patch.object(accumulator, "_MAX_OWN_PARTS", 4):
        for batch in zip(scores.chunk(11), labels.chunk(11)):
            metrics.update(*batch)
            metrics.log_to(None)
            assert len(metrics._node.state.accumulator.state.own_parts) <= 4
    state = metrics.state_dict(local=True)
    return state, make_metrics("multiclass", mode=mode, distributed=False).merge(metrics).avg


@pytest.mark.parametrize("mode", ["global", "stream"])
def test_a_rank_keeps_its_own_data_across_logged_steps(jobs, mode):
    for rank, (state, average) in enumerate(jobs(2).run(read_own_data, mode)):
        expected = compute_expected_defaults("multiclass", *generate_batch("multiclass", 220, rank))
        (share := make_metrics("multiclass", mode=mode)).load_state_dict(state)
        assert_close(average, expected)
        assert_close(share.avg, expected)
