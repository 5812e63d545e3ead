import os
import tempfile

import pytest
import torch

from tests.ranks.job import Job

# Set before any tracker is imported, and inherited by every process that a test starts.
TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory(prefix="trackmetrics-tests-", ignore_cleanup_errors=True)
os.environ.update(
    {f"WANDB_{name}": TEMPORARY_DIRECTORY.name for name in ("DIR", "DATA_DIR", "CACHE_DIR", "CONFIG_DIR")},
    WANDB_MODE="offline",
    WANDB_SILENT="true",
    WANDB_ERROR_REPORTING="false",
    WANDB_X_DISABLE_STATS="true",
    WANDB_X_DISABLE_META="true",
    WANDB_X_DISABLE_MACHINE_INFO="true",
    TRACKMETRICS_SPILL_DIR=f"{TEMPORARY_DIRECTORY.name}/undelivered",
    MLFLOW_DISABLE_TELEMETRY="true",
    DO_NOT_TRACK="true",
    HF_HUB_OFFLINE="1",
    YOLO_OFFLINE="1",
    OMP_NUM_THREADS="1",
)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def jobs():
    """Running jobs by their number of ranks. Starting one takes seconds, so the tests share them."""
    running = {}

    def get_job(size):
        if size not in running or running[size].closed:
            running[size] = Job(size)
        return running[size]

    yield get_job
    for job in running.values():
        job.close()


@pytest.fixture(params=[2, 3])
def job(request, jobs):
    return jobs(request.param)


@pytest.fixture(scope="session")
def mlflow_server(tmp_path_factory):
    """A test that stalls or stops it must leave it running."""
    from tests.servers import MLflowServer

    with MLflowServer(tmp_path_factory.mktemp("mlflow-server")) as server:
        yield server
