"""Each private attribute that docs/frameworks.md lists still behaves as the package assumes, and there is no other."""

import ast
import re
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import lightning
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from torch.distributed.device_mesh import init_device_mesh

from tests.trackers import open_tracker
from trackmetrics.distributed.transport import RankGroup

ROOT = Path(__file__).parents[2]
NAMED_TUPLE_API = {"_make", "_replace", "_fields", "_asdict"}


def test_the_list_is_complete_and_tested():
    table = (ROOT / "docs/frameworks.md").read_text().partition("## Private attributes")[2]
    listed = {name.rpartition(".")[2] for name in re.findall(r"^\| \w+ \| `([\w.]+)`", table, re.MULTILINE)}
    source = "\n".join(file.read_text() for file in (ROOT / "trackmetrics").rglob("*.py"))
    used, defined = set(), set(NAMED_TUPLE_API)
    for node in ast.walk(ast.parse(source)):
        match node:
            case (
                ast.Attribute(value=ast.Name("self" | "cls"), attr=name, ctx=ast.Store())
                | ast.Name(id=name, ctx=ast.Store())
                | ast.FunctionDef(name=name)
                | ast.ClassDef(name=name)
            ):
                defined.add(name)
            case ast.Attribute(attr=name) | ast.alias(name=name) if re.fullmatch(r"_[^_]\w*", name):
                used.add(name)
    assert used - defined <= listed
    for name in listed:
        assert name in source
        assert any(test.startswith("test_") and test.endswith(name.lower()) for test in globals()), name


def get_default_timeout(rank, size):
    return RankGroup.create(True, dist.new_group(timeout=timedelta(seconds=77)), None).timeout


def test_torch_timeout(jobs):
    assert jobs(2).run(get_default_timeout) == [77, 77]


def get_root_of_slice(rank, size):
    return init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))["dp"]._get_root_mesh().mesh.tolist()


def test_torch_get_root_mesh(jobs):
    assert jobs(2).run(get_root_of_slice) == [[[0, 1]]] * 2


def test_lightning_logged_outputs():
    class Model(lightning.LightningModule):
        def test_step(self, batch):
            pass

        def on_test_epoch_end(self):
            self.results = self.trainer.test_loop._logged_outputs

        def on_test_end(self):
            self.results[0]["added"] = 1

    trainer = lightning.Trainer(accelerator="cpu", barebones=True)
    assert trainer.test(Model(), [torch.ones(1)], verbose=False) == [{"added": 1}]


def test_lightning_dummyexperiment():
    assert type(lightning.pytorch.loggers.logger.DummyLogger().experiment).__name__ == "_DummyExperiment"


@pytest.fixture
def wandb_run(tmp_path):
    with open_tracker("wandb", tmp_path) as tracker:
        yield tracker.target


def test_wandb_log(wandb_run):
    earlier_reference = wandb_run.log
    with mock.patch.object(wandb_run, "_log") as private_log:
        earlier_reference({"loss": 1}, step=3)
    private_log.assert_called_once_with(data={"loss": 1}, step=3, commit=None)


def test_wandb_finish(wandb_run):
    with mock.patch.object(wandb_run, "_finish") as private_finish:
        with wandb_run:
            pass
        wandb_run.finish()
    assert private_finish.call_count == 2


def test_torchmetrics_update_count():
    metric = torchmetrics.SumMetric()
    metric._update_count = 3
    assert metric.update_count == 3


def test_torchmetrics_forward_cache():
    metric = torchmetrics.SumMetric()
    assert metric(2.0) is metric._forward_cache


def test_torchmetrics_apply():
    metric = torchmetrics.SumMetric()
    with mock.patch.object(torchmetrics.SumMetric, "_apply") as private_apply:
        torch.nn.Sequential(metric).to("meta")
    assert private_apply.call_args.args[0](torch.ones(1)).is_meta


def test_threading_register_atexit():
    program = """
import concurrent.futures, threading
pool = concurrent.futures.ThreadPoolExecutor()
threading._register_atexit(lambda: print(pool.submit(str, "flushed").result()))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60) == "flushed\n"
