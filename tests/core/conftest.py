import pytest

from tests.helpers import MODES, treat_cpu_as_accelerator


@pytest.fixture(params=MODES)
def mode(request):
    return request.param


@pytest.fixture
def torch_backend():
    with treat_cpu_as_accelerator():
        yield


@pytest.fixture(params=["numpy", "torch"])
def backend(request, monkeypatch):
    monkeypatch.setattr("trackmetrics.statistics.scores.MIN_DEVICE_SCORES", 0)
    with treat_cpu_as_accelerator(request.param == "torch"):
        yield request.param


@pytest.fixture
def small_default_storage_limit(monkeypatch):
    monkeypatch.setattr("trackmetrics.containers.metrics.DEFAULT_MAX_STORED_BYTES", 200_000)
