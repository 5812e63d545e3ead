"""A model with two heads, a digit's class and its amount of ink, logged to W&B, MLflow and TensorBoard at once.

The lines that end in ``# trackmetrics`` are all that the metrics and their logging take.
"""

import os
import time
from pathlib import Path

os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", WANDB_ERROR_REPORTING="false")

import mlflow
import torch
import wandb
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.tensorboard import SummaryWriter

import trackmetrics as tm  # trackmetrics

torch.manual_seed(0)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
images = images.float() / 16
ink = images.sum(1) / 10
loaders = {
    "train": DataLoader(TensorDataset(images[:1400], labels[:1400], ink[:1400]), batch_size=50, shuffle=True),
    "val": DataLoader(TensorDataset(images[1400:], labels[1400:], ink[1400:]), batch_size=50),
}
model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 11))
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

Path("runs").mkdir(exist_ok=True)
mlflow.set_tracking_uri("sqlite:///runs/mlflow.db")
if mlflow.get_experiment_by_name("two-heads") is None:
    mlflow.create_experiment("two-heads", artifact_location="runs/mlflow-artifacts")
mlflow.set_experiment("two-heads")
wandb_settings = wandb.Settings(x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True)

train = tm.MultiTaskMetrics(digit=tm.multiclass_metrics(10), ink=tm.regression_metrics())  # trackmetrics
valid = tm.MultiTaskMetrics(digit=tm.multiclass_metrics(10), ink=tm.regression_metrics())  # trackmetrics
with (
    wandb.init(project="two-heads", dir="runs", mode="offline", settings=wandb_settings) as wandb_run,
    mlflow.start_run() as mlflow_run,
    SummaryWriter(time.strftime("runs/tensorboard/two-heads-%Y%m%d-%H%M%S")) as writer,
):
    sinks = [wandb_run, mlflow_run, writer]  # trackmetrics
    for _ in range(2):
        for phase, metrics in (("train", train), ("val", valid)):  # trackmetrics
            metrics.reset()  # trackmetrics
            for x, digit, amount in loaders[phase]:
                with torch.set_grad_enabled(phase == "train"):
                    logits, estimate = model(x).split([10, 1], dim=1)
                    loss = nn.functional.cross_entropy(logits, digit) + nn.functional.mse_loss(estimate[:, 0], amount)
                if phase == "train":
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
                metrics.update(digit=(logits, digit), ink=(estimate[:, 0], amount))  # trackmetrics
                metrics.log_to(sinks, phase=phase, extra={"loss": loss})  # trackmetrics
            metrics.log_to(sinks, phase=phase, epoch_end=True, figures=phase == "val")  # trackmetrics

print(f"{valid.avg:.4f}")  # trackmetrics
