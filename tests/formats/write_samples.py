"""Write an archive of checkpoints and logs with the `trackmetrics` that is on the path. See README.md."""

import argparse
import json
import lzma
import multiprocessing
import os
import re
import socket
import sqlite3
import struct
import sys
import tarfile
import tempfile
import zlib
from contextlib import closing, contextmanager
from pathlib import Path

os.environ.update(
    {f"WANDB_X_DISABLE_{name}": "true" for name in ("STATS", "META", "MACHINE_INFO")},
    WANDB_MODE="offline",
    WANDB_SILENT="true",
    WANDB_ERROR_REPORTING="false",
    MLFLOW_DISABLE_TELEMETRY="true",
    GLOO_SOCKET_IFNAME="lo",
)

import mlflow
import PIL.Image
import scenario
import torch
import torch.distributed as dist
import wandb
from google.protobuf.json_format import MessageToDict, ParseDict
from torch.utils.tensorboard import SummaryWriter
from wandb.proto.wandb_internal_pb2 import Record

import trackmetrics as tm
from trackmetrics.sinks.wandb import read_records

WANDB_BLOCK_SIZE = 32_768


def save_state(state, name):
    torch.save(scenario.replace_text(state, os.getcwd(), scenario.DIRECTORY_PLACEHOLDER), f"checkpoints/{name}.pt")


def load_state(name):
    state = torch.load(f"checkpoints/{name}.pt", weights_only=True)
    return scenario.replace_text(state, scenario.DIRECTORY_PLACEHOLDER, os.getcwd())


def write_checkpoints():
    for name, mode, size in [
        ("global", "global", scenario.BATCH_SIZE),
        ("stream", "stream", scenario.BATCH_SIZE),
        ("sketches", "stream", scenario.SKETCH_BATCH_SIZE),
    ]:
        metrics = scenario.make_container(mode)
        for step in range(2):
            scenario.update_container(metrics, step, size)
        save_state(metrics.state_dict(), name)

    metrics = scenario.make_container("global")
    scenario.update_container(metrics, 0)
    metrics.log_to("past-epochs", phase="val")
    for step in range(1, 4):
        scenario.update_container(metrics, step)
        if step < 3:
            metrics.reset()
    save_state(metrics.state_dict(), "past-epochs")


def write_rank_checkpoints(rank):
    dist.init_process_group("gloo", Path("store").absolute().as_uri(), rank=rank, world_size=2)
    metrics = scenario.make_container("global", with_wrapped=False)
    scenario.update_container(metrics, rank)
    state = metrics.sync().state_dict()
    if rank == 0:
        save_state(state, "synced")
    scenario.update_container(metrics, 2 + rank)
    save_state(metrics.state_dict(local=True), f"rank-{rank}")
    dist.destroy_process_group()


@contextmanager
def open_sinks():
    client = mlflow.MlflowClient("sqlite:///mlflow/mlflow.db")
    if client.get_experiment_by_name(scenario.RUN_NAME) is None:
        client.create_run(client.create_experiment(scenario.RUN_NAME, Path("mlflow").absolute().as_uri()))
    (run,) = client.search_runs([client.get_experiment_by_name(scenario.RUN_NAME).experiment_id])
    settings = wandb.Settings(console="off", host=scenario.RUN_NAME, disable_git=True)
    with (
        wandb.init(dir=".", project=scenario.RUN_NAME, id=scenario.RUN_NAME, settings=settings) as wandb_run,
        SummaryWriter("tensorboard") as writer,
    ):
        yield ["folder", writer, wandb_run, tm.sinks.MLflowSink(client, run.info.run_id)]
        tm.flush()
    wandb.teardown()


def log_step(metrics, sinks, step, data_step=None, **options):
    scenario.update_container(metrics, step if data_step is None else data_step)
    metrics.log_to(sinks, step=step, phase="val", extra={"lr": 0.5**step}, **options)


def write_first_attempt():
    metrics = scenario.make_container("global")
    with open_sinks() as sinks:
        for step in range(3):
            log_step(metrics, sinks, step, epoch_end=step == 2)
        PIL.Image.new("RGB", (2, 2), "red").save("image.png")
        tm.ExperimentLogger(sinks).log_image("image", "image.png", phase="val", step=2)
        log_step(metrics.reset(), sinks, 3)
        save_state(metrics.state_dict(), "step-3")
        log_step(metrics, sinks, 4, data_step=99)  # Superseded by the resumed attempt.


def write_resumed_attempt():
    metrics = scenario.make_container("global")
    metrics.load_state_dict(load_state("step-3"))
    with open_sinks() as sinks:
        for step in (4, 5):
            log_step(metrics, sinks, step, epoch_end=step == 5, figures=False)
        log_step(metrics.reset(), sinks, 6)
        scenario.update_container(metrics, 7)
        save_state(metrics.state_dict(), "step-7")


def run_processes(*calls):
    processes = [multiprocessing.get_context("spawn").Process(target=call[0], args=call[1:]) for call in calls]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert not any(process.exitcode for process in processes)


def anonymize_wandb_file(file):
    """Rewrite a run's LevelDB-format log with `DIRECTORY_PLACEHOLDER` in place of the working directory."""
    content = bytearray(file.read_bytes()[:7])
    for record in read_records([file]):
        fields = scenario.replace_text(MessageToDict(record), os.getcwd(), scenario.DIRECTORY_PLACEHOLDER)
        payload, is_first = ParseDict(fields, Record()).SerializeToString(), True
        while payload:
            if (free_bytes := WANDB_BLOCK_SIZE - len(content) % WANDB_BLOCK_SIZE) < 7:
                content += bytes(free_bytes)
                continue
            chunk, payload = payload[: free_bytes - 7], payload[free_bytes - 7 :]
            chunk_type = (2 if payload else 1) if is_first else (3 if payload else 4)  # First, full; middle, last.
            content += struct.pack("<IHB", zlib.crc32(bytes([chunk_type]) + chunk), len(chunk), chunk_type) + chunk
            is_first = False
    file.write_bytes(content)


def anonymize_logs():
    for index, file in enumerate(sorted(Path("tensorboard").iterdir())):
        file.rename(file.with_name(f"events.out.tfevents.{file.name.split('.')[3]}.{scenario.RUN_NAME}.0.{index}"))
    for file in Path("wandb").glob("offline-run-*/*.wandb"):
        anonymize_wandb_file(file)
    with closing(sqlite3.connect("mlflow/mlflow.db", autocommit=True)) as database:
        for table, column in [("experiments", "artifact_location"), ("runs", "artifact_uri")]:
            statement = f"UPDATE {table} SET {column} = replace({column}, ?, ?)"
            database.execute(statement, (os.getcwd(), scenario.DIRECTORY_PLACEHOLDER))
        database.execute("VACUUM")


def write_archive(output_file):
    patterns = ["checkpoints/*", "past-epochs/**", "folder/**", "tensorboard/*", "mlflow/**", "manifest.json"]
    patterns += ["wandb/offline-run-*/*.wandb", "wandb/offline-run-*/files/media/**"]
    private_texts = [os.getcwd(), str(Path.home()) + "/", socket.gethostname(), sys.prefix, tm.__path__[0]]
    private_pattern = re.compile(
        "|".join(rf"(?<!\w){re.escape(text)}" for text in private_texts if len(text) > 4).encode()
    )
    with tarfile.open(output_file, "w:xz", preset=9 | lzma.PRESET_EXTREME) as archive:
        for file in sorted(file for pattern in patterns for file in Path().glob(pattern) if file.is_file()):
            assert not (match := private_pattern.search(bytes(file) + b" " + file.read_bytes())), (file, match)
            entry = tarfile.TarInfo(file.as_posix())
            entry.size = file.stat().st_size
            with file.open("rb") as stream:
                archive.addfile(entry, stream)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_file", type=Path)
    output_file = parser.parse_args().output_file.absolute()
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        os.environ.update({f"WANDB_{name}_DIR": f"{directory}/cache" for name in ("DATA", "CACHE", "CONFIG")})
        Path("checkpoints").mkdir(), Path("mlflow").mkdir()
        write_checkpoints()
        run_processes((write_rank_checkpoints, 0), (write_rank_checkpoints, 1))
        run_processes((write_first_attempt,))
        run_processes((write_resumed_attempt,))
        anonymize_logs()
        versions = {module.__name__: module.__version__ for module in (tm, torch, wandb, mlflow)}
        Path("manifest.json").write_text(json.dumps(versions))
        write_archive(output_file)


if __name__ == "__main__":
    main()
