"""A regression whose MLflow run ends with each metric's last value, best value and best epoch.

mlflow ui --backend-store-uri sqlite:///runs/mlflow.db
"""

import os
from pathlib import Path

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # MLflow reads it on import.

import mlflow
import torch
from sklearn.datasets import load_diabetes

import trackmetrics as tm

torch.manual_seed(0)
features, progress = (torch.tensor(array).float() for array in load_diabetes(return_X_y=True))
features, progress = features / features.std(0), progress / 100
model = torch.nn.Linear(10, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

Path("runs").mkdir(exist_ok=True)
mlflow.set_tracking_uri("sqlite:///runs/mlflow.db")
if mlflow.get_experiment_by_name("diabetes") is None:
    mlflow.create_experiment("diabetes", artifact_location="runs/mlflow-artifacts")
mlflow.set_experiment("diabetes")

valid = tm.regression_metrics()
with mlflow.start_run() as run:
    for epoch in range(20):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(features[:350])[:, 0], progress[:350]).backward()
        optimizer.step()
        valid.reset().update(model(features[350:])[:, 0], progress[350:])
        valid.log_to(run, step=epoch, phase="val", epoch_end=True, figures=epoch == 19)
    tm.flush()

summary = mlflow.get_run(run.info.run_id).data.metrics
for key in ("val/rmse/epoch", "val/rmse/best", "val/rmse/best_epoch"):
    print(f"{key}: {summary[key]:.4g}")
