"""FSDP2 with exact metrics and ``torch.distributed.checkpoint``, on the CPU or on GPUs.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 integrations/fsdp2_checkpoint.py --steps 10

Run it again with more steps, on any number of ranks. It resumes in the middle of the epoch from ``runs/fsdp2``, and the
training metrics still cover each sample of that epoch once.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from sklearn.datasets import load_digits
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import trackmetrics as tm

STEPS_PER_EPOCH, GLOBAL_BATCH_SIZE = 14, 100

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=2 * STEPS_PER_EPOCH)
step_count = parser.parse_args().steps
output_directory = Path("runs/fsdp2")

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
mesh = init_device_mesh(device.type, (int(os.environ["WORLD_SIZE"]),), mesh_dim_names=("dp",))
rank, world_size = mesh.get_local_rank(), mesh.size()
torch.manual_seed(0)
images, labels = (torch.tensor(array, device=device) for array in load_digits(return_X_y=True))
images = images.float() / 16
model = fully_shard(torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10)), mesh=mesh)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
# With tensor parallelism, pass the data-parallel dimension of the mesh, so that the copies count once.
train = tm.multiclass_metrics(10, process_group=mesh["dp"])
valid = tm.multiclass_metrics(10, process_group=mesh["dp"])


def collect_state(step):
    """A container is a ``Stateful``. After sync(), any rank's state is that of the whole job."""
    model_state, optimizer_state = get_state_dict(model, optimizer)
    return {
        "model": model_state,
        "optimizer": optimizer_state,
        "step": step,
        "train": train.sync(),
        "valid": valid.sync(),
    }


step, checkpoints = 0, sorted(output_directory.glob("checkpoint-*/.metadata"))
if checkpoints:
    state = collect_state(step)
    dcp.load(state, checkpoint_id=checkpoints[-1].parent)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    step = state["step"]

first_step, predictions = step, []
while step < step_count:
    start = step % STEPS_PER_EPOCH * GLOBAL_BATCH_SIZE
    rows = slice(start + rank, start + GLOBAL_BATCH_SIZE, world_size)
    logits = model(images[rows])
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(logits, labels[rows]).backward()
    gradient_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # A DTensor.
    optimizer.step()
    step += 1
    is_epoch_end = step % STEPS_PER_EPOCH == 0
    train.update(logits, labels[rows])
    extra = {"gradient_norm": gradient_norm}
    train.log_to(output_directory / "log", step=step, phase="train", extra=extra, epoch_end=is_epoch_end, figures=False)
    predictions.append((logits.detach().cpu(), labels[rows].cpu()))
    if is_epoch_end:
        rows = slice(STEPS_PER_EPOCH * GLOBAL_BATCH_SIZE + rank, None, world_size)
        with torch.no_grad():
            valid.update(model(images[rows]), labels[rows])
        model.reshard()
        valid.log_to(output_directory / "log", step=step, phase="val", epoch_end=True, figures=False)
        summary = f"step {step}\ntrain {train.avg:.4f}\nval   {valid.avg:.4f}"  # Read on every rank, print on one.
        if rank == 0:
            print(summary)
        train.reset()
        valid.reset()

if step > first_step:
    dcp.save(collect_state(step), checkpoint_id=output_directory / f"checkpoint-{step:06}")
    torch.save(predictions, output_directory / f"predictions-{step:06}-rank{rank}.pt")  # To check the log against.
dist.destroy_process_group()
