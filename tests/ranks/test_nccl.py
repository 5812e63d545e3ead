"""Ranks of an NCCL job, with their batches on GPUs. They can share one, since no NCCL collective is called."""

import io

import pytest
import torch

from tests.helpers import (
    MODES,
    TASKS,
    RecordingSink,
    assert_close,
    compute_expected_defaults,
    generate_batch,
    make_metrics,
)
from tests.ranks.job import Job

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(scope="module", params=[2, 3])
def nccl_job(request):
    job = Job(request.param, "nccl")
    yield job
    job.close()


def log_and_resume(rank, size, task, mode):
    device = torch.device("cuda", rank % torch.cuda.device_count())
    input, target = (tensor[rank::size].to(device) for tensor in generate_batch(task, 400))
    metrics, file = make_metrics(task, mode=mode), io.BytesIO()
    metrics.update(input[:50], target[:50])
    metrics.log_to(RecordingSink())
    metrics.update(input[50:70], target[50:70])
    torch.save(metrics.state_dict(local=True), file)
    file.seek(0)
    metrics = make_metrics(task, mode=mode)
    metrics.load_state_dict(torch.load(file, map_location=device, weights_only=True))
    metrics.update(input[70:], target[70:])
    return metrics.avg


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("task", TASKS)
def test_a_resumed_job_on_gpus_equals_one_process(nccl_job, task, mode):
    for avg in nccl_job.run(log_and_resume, task, mode):
        assert_close(avg, compute_expected_defaults(task, *generate_batch(task, 400)))
