"""A training loop that logs every step and every epoch to W&B, beside its own ``run.log`` calls.

The run is offline. Remove ``mode`` and ``settings`` to send it to your account.
"""

import os

import torch
import wandb
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset

import trackmetrics as tm

torch.manual_seed(0)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
images = images.float() / 16
loader = DataLoader(TensorDataset(images[:1400], labels[:1400]), batch_size=100, shuffle=True)
model = torch.nn.Linear(64, 10)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

train, valid = tm.multiclass_metrics(10, mode="stream"), tm.multiclass_metrics(10)
os.makedirs("runs", exist_ok=True)
os.environ["WANDB_ERROR_REPORTING"] = "false"
wandb_settings = wandb.Settings(x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True)
with wandb.init(project="digits", dir="runs", mode="offline", settings=wandb_settings) as run:
    step = 0
    for _ in range(2):
        train.reset(), valid.reset()
        for x, y in loader:
            logits = model(x)
            loss = torch.nn.functional.cross_entropy(logits, y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            train.update(logits, y)
            train.log_to(run, step=step, phase="train", extra={"loss": loss})
            run.log({"weight_norm": model.weight.norm().item()})
        train.log_to(run, step=step, phase="train", epoch_end=True, figures=False)
        valid.update(model(images[1400:]), labels[1400:])
        valid.log_to(run, step=step, phase="val", epoch_end=True)

print(f"{valid.avg:.4f}")
