"""DistributedDataParallel with exact metrics and a checkpoint, on the CPU or on GPUs.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 integrations/torchrun_ddp.py --epochs 2

Run it again with more epochs, on any number of ranks, and it goes on from ``runs/ddp/checkpoint.pt``.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import trackmetrics as tm

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=2)
epochs = parser.parse_args().epochs
folder = Path("runs/ddp")
checkpoint = folder / "checkpoint.pt"

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
torch.manual_seed(0)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
images = images.float() / 16
train_set, valid_set = TensorDataset(images[:1400], labels[:1400]), TensorDataset(images[1400:], labels[1400:])
train_sampler, valid_sampler = DistributedSampler(train_set), DistributedSampler(valid_set, shuffle=False)
network = torch.nn.Linear(64, 10).to(device)
optimizer = torch.optim.Adam(network.parameters(), lr=0.02)

# 397 images do not divide among the ranks, so the sampler repeats some. With sampler=, each counts once.
train = tm.multiclass_metrics(10, mode="stream", sampler=train_sampler)
valid = tm.multiclass_metrics(10, sampler=valid_sampler)
parts = {"network": network, "optimizer": optimizer, "train": train, "valid": valid}
first_epoch = step = 0
if checkpoint.exists():
    state = torch.load(checkpoint, map_location="cpu", weights_only=True)
    first_epoch, step = state["epochs"], state["step"]
    for name, part in parts.items():
        part.load_state_dict(state[name])
model = torch.nn.parallel.DistributedDataParallel(network)

for epoch in range(first_epoch, epochs):
    train_sampler.set_epoch(epoch)
    for x, y in DataLoader(train_set, batch_size=50, sampler=train_sampler):
        logits, y = model(x.to(device)), y.to(device)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits, y).backward()
        optimizer.step()
        step += 1
        train.update(logits, y)
        train.log_to(folder, step=step, phase="train")  # Every rank calls it, and rank zero writes.
    train.log_to(folder, step=step, phase="train", epoch_end=True, figures=False)
    with torch.no_grad():
        for x, y in DataLoader(valid_set, batch_size=50, sampler=valid_sampler):
            valid.update(network(x.to(device)), y.to(device))
    valid.log_to(folder, step=step, phase="val", epoch_end=True)
    result, count = valid.avg, valid.count  # Read on every rank, print on one.

    train.reset().sync(), valid.reset().sync()  # After sync(), any rank's state is that of the whole job.
    if dist.get_rank() == 0:
        print(f"epoch {epoch}, {count} images: {result:.4f}")
        state = {name: part.state_dict() for name, part in parts.items()}
        torch.save({**state, "epochs": epoch + 1, "step": step}, checkpoint)

dist.destroy_process_group()
