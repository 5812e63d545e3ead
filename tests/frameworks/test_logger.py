"""The named logger and its mappings."""

import math

import numpy as np
import PIL.Image
import pytest
import torch

import trackmetrics as tm
from tests.helpers import RecordingSink
from tests.trackers import NAMES, open_tracker
from trackmetrics.frameworks.ultralytics import UltralyticsClassificationLogger, attach


@pytest.mark.parametrize("name", NAMES)
def test_everything_arrives_under_standard_names(name, tmp_path):
    PIL.Image.new("CMYK", (8, 8)).save(tmp_path / "batch.jpg")
    with open_tracker(name, tmp_path) as tracker:
        logger = UltralyticsClassificationLogger(tracker.target)
        for value in (0.5, math.nan, torch.tensor(0.0)):
            logger.log_metric("train/loss", value, phase="train")
        logger.log_metric("lr/pg0", 0.25, step=7)
        logger.log_value("metrics/accuracy_top1", 2 / 3, "val")
        logger.log_value("tiny", 1e-9, precision=2)
        logger.log_metric("size", np.int64(3), tm.LogType.VALUE, "test")
        logger.log_image("train_batch0", tmp_path / "batch.jpg", "train")
        logger.log_confusion_matrix("confusion_matrix", {0: "a", 1: "b"}, np.eye(2, dtype=int), "val")
        logger.log_table("settings", {"lr": 0.1, "name": "=1+1"})
    assert tracker.read_scalars("train/loss") == [(0, 0.5), (2, 0)]
    assert tracker.read_scalars("lr/pg0") == [(7, 0.25)]
    assert [tracker.read_summary(key) for key in ("val/accuracy", "tiny", "test/size")] == [0.6667, 0, 3]
    assert tracker.list_artifacts() >= {"train/batch_0", "val/confusion_matrix", "settings"}


def test_mappings():
    mapping = tm.MetricMapping()
    mapping.add_metric("test", tm.MetricName("accuracy", "top1"))
    assert mapping.mappings == {"train": [], "val": [], "test": [tm.MetricName("accuracy", "top1")]}
    assert [mapping.get_mapping(phase) for phase in ("test", "val", "other", None)] == [
        {"top1": "accuracy"},
        {},
        {},
        {},
    ]
    name = tm.ExperimentLogger(None, mapping).get_log_name
    assert [name("top1", "test"), name("top5", "test"), name("top1")] == ["test/accuracy", "test/top5", "top1"]
    with pytest.raises(ValueError, match="'valid'"):
        mapping.add_metric("valid", tm.MetricName("a", "b"))


def test_heatmap_labels_follow_their_indices_and_cells_are_plain():
    logger = tm.ExperimentLogger(log := RecordingSink())
    logger.log_confusion_matrix("matrix", {1: "dog", 0: "cat"}, torch.tensor([[5, 1], [0, 2]]))
    logger.log_table("grid", {"data": np.array([[1, math.inf]]), "rows": ["r"], "columns": ["a", "b"]})
    logger.log_table("pairs", {"n": np.int32(2), "sizes": [1, 2]})
    matrix, grid, pairs = log.get_figures().values()
    assert (matrix.labels, matrix.counts.tolist()) == (["cat", "dog"], [[5, 1], [0, 2]])
    assert (grid.columns, grid.rows) == (["row", "a", "b"], [["r", 1, None]])
    assert pairs.rows == [["n", 2], ["sizes", "[1, 2]"]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda logger: logger.log_image("a", "missing.png"), "no image file"),
        (lambda logger: logger.log_image("a", __file__), "cannot be read as an image"),
        (lambda logger: logger.log_confusion_matrix("a", {0: "x"}, np.eye(2)), "each index from 0 to 1"),
        (lambda logger: logger.log_confusion_matrix("a", ["x"], np.ones((1, 2))), "square"),
        (lambda logger: logger.log_table("a", {"data": [[1]], "rows": ["r"], "columns": []}), "0 columns"),
        (lambda logger: logger.log_metric("a", torch.ones(2)), "one number"),
        (lambda logger: logger.log_metric("a", 1, "train"), "log_type"),
        (lambda logger: tm.ExperimentLogger(object()), "sink"),
        (lambda logger: attach(object(), "folder"), "classify"),
    ],
)
def test_bad_input_is_named_and_logs_nothing(call, message):
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        call(tm.ExperimentLogger(log := RecordingSink()))
    assert not log.reports


def _log(rank, size):
    tm.ExperimentLogger(log := RecordingSink()).log_metric("rank", rank)
    return log.get_points("rank")


def test_only_rank_zero_writes(jobs):
    assert jobs(2).run(_log) == [[(0, 0)], []]
