"""Train a small network on handwritten digits, and log it to W&B, MLflow, TensorBoard and a folder.

Everything stays under ``runs/``: no account, server or network is used. ``make demo`` runs this.
"""

import os
import sys
import time
from pathlib import Path

RUNS_DIRECTORY = Path("runs").resolve()
EPOCH_COUNT = 5
CLASS_NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]

# The trackers read these when they are imported.
os.environ.update(
    {f"WANDB_{name}_DIR": str(RUNS_DIRECTORY / "wandb" / name.lower()) for name in ("DATA", "CACHE", "CONFIG")},
    WANDB_ERROR_REPORTING="false",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_LOGGING_LEVEL="WARNING",
)

import mlflow  # noqa: E402
import torch  # noqa: E402
import wandb  # noqa: E402
from sklearn.datasets import load_digits  # noqa: E402
from torch import nn  # noqa: E402
from torch.utils.data import DataLoader, TensorDataset, random_split  # noqa: E402
from torch.utils.tensorboard import SummaryWriter  # noqa: E402
from tqdm import tqdm  # noqa: E402

import trackmetrics as tm  # noqa: E402
from trackmetrics import cli  # noqa: E402


def train_model(sinks):
    """Train, and return the last validation's metrics with the logits and labels that they came from."""
    torch.manual_seed(0)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    train_set, valid_set = random_split(TensorDataset(images.float() / 16, labels), [0.8, 0.2])
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    train = tm.multiclass_metrics(10, mode="stream", class_names=CLASS_NAMES)
    valid = tm.multiclass_metrics(10, class_names=CLASS_NAMES)
    step = 0
    for epoch in range(EPOCH_COUNT):
        train.reset(), valid.reset()
        bar = tqdm(DataLoader(train_set, batch_size=64, shuffle=True), desc=f"epoch {epoch}")
        for x, y in bar:
            logits = model(x)
            loss = nn.functional.cross_entropy(logits, y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            train.update(logits, y)
            train.log_to(sinks, step=step, phase="train", extra={"loss": loss})
            bar.set_postfix(loss=f"{loss:.3f}", acc=f"{train.avg.acc:.3f}", refresh=False)
        train.log_to(sinks, step=step, phase="train", epoch_end=True, figures=False)

        with torch.no_grad():
            batches = [(model(x), y) for x, y in DataLoader(valid_set, batch_size=64)]
        for logits, y in batches:
            valid.update(logits, y)
        valid.log_to(sinks, step=step, phase="val", epoch_end=True)
    return valid.avg, *map(torch.cat, zip(*batches))


def main():
    name, database = time.strftime("digits-%Y%m%d-%H%M%S"), f"sqlite:///{RUNS_DIRECTORY / 'mlflow.db'}"
    log_directory = RUNS_DIRECTORY / "folder" / name
    RUNS_DIRECTORY.mkdir(exist_ok=True)
    mlflow.set_tracking_uri(database)
    if mlflow.get_experiment_by_name("digits") is None:
        mlflow.create_experiment("digits", artifact_location=(RUNS_DIRECTORY / "mlflow-artifacts").as_uri())
    mlflow.set_experiment("digits")
    wandb_settings = wandb.Settings(
        x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True, console="off", silent=True
    )
    with (
        wandb.init(
            project="digits", name=name, dir=RUNS_DIRECTORY, mode="offline", settings=wandb_settings
        ) as wandb_run,
        mlflow.start_run(run_name=name) as mlflow_run,
        SummaryWriter(RUNS_DIRECTORY / "tensorboard" / name) as writer,
    ):
        result, logits, labels = train_model([wandb_run, mlflow_run, writer, log_directory])
        tm.flush()
    torch.save({"logits": logits, "labels": labels}, log_directory / "predictions.pt")

    bin_directory = os.path.relpath(Path(sys.executable).parent)
    print(f"\nValidation, {len(labels)} images: {result:.4f}\n")
    print(f"TensorBoard  {bin_directory}/tensorboard --logdir runs/tensorboard")
    print(f"MLflow       {bin_directory}/mlflow ui --backend-store-uri {database}")
    wandb_directory = os.path.relpath(Path(wandb_run.dir).parent)
    print(f"W&B          {bin_directory}/wandb sync {wandb_directory}  (uploads to your account)")
    print(f"Folder       {os.path.relpath(log_directory)}  (JSON Lines, PNG figures and the predictions)\n")
    report_path = os.path.relpath(RUNS_DIRECTORY / f"{name}.html")
    if cli.main(["report", str(log_directory), "--title", "Handwritten digits", "--output", report_path]):
        sys.exit(1)


if __name__ == "__main__":
    main()
