"""What is logged of a real Ultralytics run equals its own results file. ``make ultralytics`` runs this."""

import csv
import json
import pickle
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.datasets import load_digits

from tests.trackers import open_stored_tracker
from trackmetrics import sinks
from trackmetrics.frameworks.ultralytics import attach

PROGRAM = Path(__file__).parents[2] / "integrations/ultralytics_classifier.py"
COLUMNS = {
    "train/loss": "train/loss",
    "val/loss": "val/loss",
    "val/accuracy": "metrics/accuracy_top1",
    "val/accuracy_top5": "metrics/accuracy_top5",
    "train/learning_rate": "lr/pg0",
}


def test_the_log_equals_the_results_file(tmp_path):
    subprocess.run([sys.executable, PROGRAM], cwd=tmp_path, check=True)
    rows = list(csv.DictReader(next(tmp_path.rglob("results.csv")).read_text().splitlines()))
    assert len(rows) == 3
    tracker = open_stored_tracker("tensorboard", tmp_path)
    for key, column in COLUMNS.items():
        assert dict(tracker.read_scalars(key)) == pytest.approx(
            {int(row["epoch"]): float(row[column]) for row in rows}, abs=2e-5
        )
    assert tracker.list_artifacts() >= {"val/confusion_matrix", "train/batch_0", "val/batch_0_preds"}

    reports = map(json.loads, next(tmp_path.rglob("records.jsonl")).read_text().splitlines()[1:])
    figures = [figure for report in reports for figure in report["figures"] if figure["type"] == "heatmap"]
    *figures, normalized = figures
    assert np.sum(normalized["counts"], 1) == pytest.approx(1)
    assert len(figures) == len(rows) + 1  # The best weights are validated once more.
    for figure, row in zip(figures, rows):
        counts = np.array(figure["counts"])
        assert counts.sum(1).tolist() == np.bincount(load_digits().target[1400:]).tolist()
        assert counts.trace() / counts.sum() == pytest.approx(float(row["metrics/accuracy_top1"]), abs=2e-5)


def test_callbacks_survive_the_pickling_of_multi_gpu_training_and_take_a_multi_label_validator(tmp_path, monkeypatch):
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    from ultralytics import YOLO
    from ultralytics.models.yolo.classify import ClassificationValidator

    attach(model := YOLO("yolo11n-cls.yaml"), tmp_path / "log")
    validator = ClassificationValidator(save_dir=tmp_path, _callbacks=pickle.loads(pickle.dumps(model.callbacks)))
    validator.data, validator.training = {"multi_label": True}, False
    validator.init_metrics(SimpleNamespace(names={0: "cat", 1: "dog"}))
    validator.metrics.map = 0.75
    validator.run_callbacks("on_val_end")
    sinks.flush()
    assert open_stored_tracker("folder", tmp_path).read_summary("val/mAP/final") == 0.75
