import numpy as np
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.pr_curve.metadata import parse_plugin_metadata
from tensorboard.util.tensor_util import make_ndarray
from torch.utils.tensorboard import SummaryWriter

from tests.sinks import samples
from tests.trackers import open_tracker
from trackmetrics import sinks
from trackmetrics.records import Report, Summary
from trackmetrics.sinks.event_files import read_events


@pytest.fixture(params=["tensorboard", "tensorboardX"])
def tracker(request, tmp_path):
    with open_tracker(request.param, tmp_path) as tracker:
        yield tracker


def test_each_record_reaches_its_dashboard(tracker):
    sink = sinks.resolve(tracker.target)
    sinks.deliver(sink, samples.make_step_report(0))
    sinks.deliver(sink, Report(0, "val", 0, [Summary({"val/acc/best": 1.0}), *samples.make_figures()]))
    sinks.flush()
    viewer = EventAccumulator(str(tracker.source)).Reload()
    plugins = {plugin: set(viewer.PluginTagToContent(plugin)) for plugin in viewer.ActivePlugins()}
    assert plugins == {
        "scalars": {"train/acc/avg"},
        "trackmetrics": {"terms/train/acc/num", "terms/train/acc/den", "trackmetrics/ledger"},
        "images": {"val/confusion_matrix", "val/pr_curve", "val/roc_curve", "val/scatter_curve", "val/sample"},
        "pr_curves": {"val/pr_curve/cat", "val/pr_curve/dog"},
        "histograms": {"val/scores/negative", "val/scores/positive"},
        "text": {"val/summary", "val/per_class"},
    }
    curve = make_ndarray(viewer.Tensors("val/pr_curve/cat")[0].tensor_proto)
    np.testing.assert_allclose(curve[4:], [[0.4, 0.75, 1], [1, 0.75, 0.25]])
    assert parse_plugin_metadata(viewer.PluginTagToContent("pr_curves")["val/pr_curve/cat"]).num_thresholds == 3
    assert make_ndarray(viewer.Tensors("val/scores/negative")[0].tensor_proto)[:, 2].sum() == sum(range(20))


def test_a_step_is_one_event_and_can_be_read_while_the_writer_is_open(tracker):
    for step in range(100):
        sinks.deliver(sinks.resolve(tracker.target), samples.make_step_report(step))
    for source in (tracker.source, tracker.target, tracker.source.parent):
        assert list(sinks.read_ledger(source)) == list(map(samples.make_entry, range(100)))
    assert sum(bool(event.summary.value) for _, event in read_events(tracker.source.iterdir())) == 100


@pytest.mark.filterwarnings("error::trackmetrics.sinks.SinkWarning")
def test_logging_continues_after_the_writer_is_closed(tracker):
    tracker.close()
    samples.log_steps(tracker.target, range(3))
    assert tracker.sum_terms("terms/train/acc/num") == 9


def test_a_reader_that_follows_the_last_file_sees_both_writers(tracker):
    viewer = EventAccumulator(str(tracker.source))
    for step in range(3):
        samples.log_steps(tracker.target, [step])
        tracker.target.add_scalar("user", step, step)
        tracker.target.flush()
        viewer.Reload()
    assert [len(viewer.Tensors(tag)) for tag in ("user", "train/acc/avg")] == [3, 3]


def test_a_writer_on_a_url_is_pushed_to_once_and_read_back(tmp_path):
    samples.log_steps(tmp_path / "source", range(2))
    with SummaryWriter(f"file://{tmp_path}/events") as writer:
        assert [sinks.push(tmp_path / "source", writer) for _ in range(2)] == [2, 0]
        assert list(sinks.read_ledger(writer)) == [samples.make_entry(0), samples.make_entry(1)]
