"""The keys that sort first on the dashboards of TensorBoard and MLflow."""

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG, parse_session_start_info_plugin_data

import trackmetrics as tm
from tests.trackers import open_tracker
from trackmetrics.records import TimestampedReport
from trackmetrics.sinks.overview import MAX_EPOCH_CHARTS, create_overview_scalars


def select_keys(keys, phase="train"):
    return create_overview_scalars(TimestampedReport(0, 0, phase, 0, {key: key for key in keys}))


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (["train/acc/val", "train/lr"], {}),
        (["train/log_loss/bat", "train/aux_loss", "train/loss"], {"1_loss/loss.train": "train/loss"}),
        (["train/loss/val", "train/loss/bat", "train/loss/avg"], {"1_loss/loss.train": "train/loss/bat"}),
        (["train/loss/bat", "train/loss/window"], {"1_loss/loss.train": "train/loss/window"}),
        (["train/loss/avg"], {"1_loss/loss.train": "train/loss/avg"}),
        (["train/loss/avg", "train/loss/epoch"], {"0_epoch/loss.train": "train/loss/epoch"}),
        (["train/epoch"], {}),
        (
            ["train/a/b/epoch", "train/a.b/epoch"],
            {"0_epoch/a.b.train": "train/a/b/epoch", "0_epoch/a..b.train": "train/a.b/epoch"},
        ),
    ],
)
def test_selected_keys(keys, expected):
    assert select_keys(keys) == expected


def test_many_tasks_give_few_charts_with_the_aggregate_among_them():
    selected = select_keys([f"{task}/f1/epoch" for task in [*range(500), "aggregate"]], None)
    assert len(selected) == MAX_EPOCH_CHARTS and "0_epoch/aggregate.f1" in selected


@pytest.mark.parametrize("name", ["tensorboard", "mlflow"])
def test_loss_and_epoch_values_sort_first_and_terms_last(name, tmp_path):
    with open_tracker(name, tmp_path) as tracker:
        for phase, labels in [("train", [1, 1]), ("val", [1, 0])]:
            metrics = tm.binary_metrics(tm.functional.Accuracy())
            metrics.update([0.9, 0.9], labels)
            extra = {"loss": 0.25} if phase == "train" else None
            metrics.log_to(tracker.target, phase=phase, epoch_end=True, figures=False, extra=extra)
    keys = sorted(tracker.list_keys())
    assert {key: tracker.read_last_value(key) for key in keys[:3]} == {
        "1_loss/loss.train": 0.25,
        "0_epoch/acc.train": 1,
        "0_epoch/acc.val": 0.5,
    }
    assert name == "tensorboard" or all("terms/" in key for key in keys[-4:])


@pytest.mark.parametrize("name", ["tensorboard", "tensorboardX"])
def test_hparams_and_summary_reach_the_same_run(name, tmp_path):
    with open_tracker(name, tmp_path) as tracker:
        sink = tm.sinks.TensorBoardSink(tracker.target, hparams={"lr": 0.5, "layers": [8, 4], "is_tied": True})
        meter = tm.AverageMeters()
        for loss in (2.0, 1.0, 3.0):
            meter.reset().update(loss=loss)
            meter.log_to(sink, phase="val", epoch_end=True)
    content = EventAccumulator(str(tracker.source)).Reload().PluginTagToContent("hparams")[SESSION_START_INFO_TAG]
    hparams = parse_session_start_info_plugin_data(content).hparams
    assert (hparams["lr"].number_value, hparams["layers"].string_value) == (0.5, "[8, 4]")
    assert hparams["is_tied"].bool_value and len(tracker.select_values(SESSION_START_INFO_TAG)) == 1
    assert (tracker.read_last_value("val/loss/best"), tracker.read_last_value("val/loss/best_epoch")) == (1, 1)
    assert tracker.read_summary("val/loss/epoch") == 3
