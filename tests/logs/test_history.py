"""`read_history`, the best epoch, and the commands ``compare`` and ``report``."""

import base64
import csv
import json
import math
import re
import statistics
from html.parser import HTMLParser

import numpy as np
import pytest
from sklearn import metrics as sk

import trackmetrics as tm
from tests.helpers import compute_expected_defaults, generate_batch
from tests.trackers import NAMES, open_tracker
from trackmetrics import functional as F
from trackmetrics.cli import main
from trackmetrics.history import index
from trackmetrics.html_report.charts import BOTTOM, LEFT, RIGHT, TOP, LineStyle, Series, create_chart

SWEEP = {
    "small/fold0": [5, 7, 6],
    "small/fold1": [4, 5, 8],
    "large/fold0": [9, 10, 7],
    "large/fold1": [8, 9, 9],
}


def log_accuracies(sink, correct_counts, phase="val", figures=False, **metrics):
    """Log an epoch of 10 samples for each of `correct_counts`."""
    container = tm.binary_metrics(F.Accuracy(), **metrics)
    for correct_count in correct_counts:
        container.reset().update([0.9] * 10, [1] * correct_count + [0] * (10 - correct_count))
        container.log_to(sink, phase=phase, epoch_end=True, figures=figures)
    return container


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sweep")
    for name, correct_counts in SWEEP.items():
        log_accuracies(directory / name, [1, 2, 3], "train")
        log_accuracies(directory / name, correct_counts, figures=name == "large/fold0")
    return directory


@pytest.mark.parametrize("name", NAMES)
def test_history_of_each_tracker_equals_scikit_learn(name, tmp_path):
    metrics, expected = tm.multiclass_metrics(4), []
    with open_tracker(name, tmp_path) as tracker:
        for epoch in range(2):
            metrics.reset().update(*(batch := generate_batch("multiclass", 50, epoch)))
            metrics.log_to(tracker.target, step=10 * epoch, phase="val", epoch_end=True, figures=False)
            values = compute_expected_defaults("multiclass", *batch)
            expected += [["val", "", key, epoch, 10 * epoch, pytest.approx(values[key])] for key in metrics.avg]
    history = tm.read_history(tracker.source)
    assert list(history) == ["run", "phase", "task", "metric", "epoch", "step", "value"]
    assert history.drop(columns="run").values.tolist() == expected
    assert set(history.run) == {f"mlflow:{tracker.run_id}" if name == "mlflow" else str(tracker.source)}


def test_runs_are_not_pooled_and_a_directory_of_runs_is_expanded(sweep):
    history = tm.read_history(sweep, phase="val")
    assert history.groupby("run").value.agg(list).to_dict() == {
        str(sweep / name): [count / 10 for count in counts] for name, counts in SWEEP.items()
    }
    assert tm.read_history(sweep.glob("*/fold0")).run.nunique() == 2
    assert set(tm.read_history({"baseline": sweep / "small/fold0"}).run) == {"baseline"}
    with pytest.raises(ValueError, match=r"no run has phase='test'.*'train', 'val'"):
        tm.read_history(sweep, phase="test")
    with pytest.raises(FileNotFoundError):
        tm.read_history(sweep / "absent")


def test_linked_runs_are_read_once(sweep, tmp_path):
    log_accuracies(tmp_path / "new", [1])
    (tmp_path / "latest").symlink_to("new")
    (tmp_path / "baseline").symlink_to(sweep / "small/fold0")
    assert tm.read_history(tmp_path).run.unique().tolist() == [str(tmp_path / name) for name in ("baseline", "new")]


@pytest.mark.parametrize("aggregate", [None, "micro"])
def test_tasks_meters_and_classes_equal_the_live_values(aggregate, tmp_path):
    tasks = {"a/b": tm.multiclass_metrics(4, F.F1(), iou=F.IoU(average=None)), "c": tm.binary_metrics(F.F1())}
    metrics = tm.MultiTaskMetrics(tasks | {"loss": tm.AverageMeter()}, aggregate=aggregate)
    metrics.update({"a/b": generate_batch("multiclass", 50), "c": generate_batch("binary", 20), "loss": 0.5})
    metrics.log_to(tmp_path, epoch_end=True, figures=False)
    result = metrics.avg
    values = tm.read_history(tmp_path).set_index(["phase", "task", "metric"]).value[""]
    assert (values["a/b", "f1"], values["a/b", "iou/2"]) == (result["a/b"].f1, result["a/b"].iou[2])
    assert (values["c", "f1"], values["", "loss"]) == (result.c.f1, 0.5)
    assert values.get(("aggregate", "f1")) == (aggregate and pytest.approx(result.aggregate.f1))


def test_unclosed_epoch_warns_and_is_never_best_or_last(tmp_path, capsys):
    metrics = log_accuracies(tmp_path, [5, 7, 6])
    metrics.reset().update([0.9], [1])
    metrics.log_to(tmp_path, phase="val")
    with pytest.warns(RuntimeWarning, match="run .*epoch 3 .*partial"):
        assert tm.read_history(tmp_path).value.tolist() == [0.5, 0.7, 0.6, 1]
    assert tm.replay(tmp_path, epoch="best").acc == 0.7
    assert main(["compare", str(tmp_path)]) == main(["compare", str(tmp_path), "--epoch", "-1"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert (lines[2].split()[1:], lines[5].split()[1:]) == (["2", "0.6"], ["3", "(partial)", "1"])


def test_entries_inside_closed_epochs_are_not_parsed(tmp_path, monkeypatch):
    metrics = tm.binary_metrics(F.F1())
    for step in range(200):
        metrics.update([0.9], [1])
        metrics.log_to(tmp_path, epoch_end=step == 199, figures=False)
    decoded, decode_entry = [], index.decode_entry
    monkeypatch.setattr(index, "decode_entry", lambda line: decoded.append(line) or decode_entry(line))
    assert tm.read_history(tmp_path).step.tolist() == [200]
    assert len(decoded) < 5


def test_best_epoch_follows_the_direction_of_each_metric(tmp_path):
    def compute_label_mean(preds, targets):
        return targets.float().mean()

    log_accuracies(tmp_path, [5, 8, 3, 8], nll=F.log_loss(), label_mean=compute_label_mean)
    assert tm.replay(tmp_path, epoch="best", by="acc") == tm.replay(tmp_path, epoch=1)
    assert tm.replay(tmp_path, epoch="best", by="nll").nll == pytest.approx(sk.log_loss([1] * 8 + [0] * 2, [0.9] * 10))
    assert tm.replay(tmp_path, epoch="best", by="acc", mode="min").acc == 0.3
    assert tm.replay(tmp_path, epoch="best", by="label_mean", mode="max").acc == 0.8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epoch": "best"}, r"needs by= to be a metric .*\['acc', 'count'\]; got None"),
        ({"epoch": "best", "by": "f1"}, "got 'f1'"),
        ({"epoch": "best", "by": "count"}, "pass mode="),
        ({"epoch": "best", "by": "acc", "mode": "high"}, "mode must be"),
        ({"epoch": "last"}, "an integer or 'best'"),
        ({"by": "acc"}, "apply only to epoch='best'"),
    ],
)
def test_invalid_selection_names_the_cause(options, message, tmp_path):
    log_accuracies(tmp_path, [5, 8], count=lambda preds, targets: targets.sum())
    with pytest.raises(ValueError, match=message):
        tm.replay(tmp_path, **options)


def test_replay_command_selects_the_best_epoch(sweep, capsys):
    assert main(["replay", str(sweep / "small/fold0"), "--phase", "val", "--epoch", "best", "--json"]) == 0
    assert [(row["epoch"], row["value"]) for row in json.loads(capsys.readouterr().out)] == [(1, 0.7)]


def test_compare_orders_runs_and_summarizes_folds(sweep, capsys):
    assert main(["compare", str(sweep), "--epoch", "best", "--by", "acc"]) == 0
    assert [line.split() for line in capsys.readouterr().out.splitlines() if line] == [
        ["phase", "val"],
        ["run", "epoch", "acc"],
        ["large/fold0", "1", "1"],
        ["large/fold1", "1", "0.9"],
        ["small/fold1", "2", "0.8"],
        ["small/fold0", "1", "0.7"],
        ["large/fold*", "mean", "of", "2", "0.95"],
        ["std", f"{statistics.stdev([1, 0.9]):.6g}"],
        ["small/fold*", "mean", "of", "2", "0.75"],
        ["std", f"{statistics.stdev([0.7, 0.8]):.6g}"],
    ]
    assert main(["compare", *(str(sweep / name) for name in SWEEP), "--folds", "--csv"]) == 0
    *_, total = csv.DictReader(capsys.readouterr().out.splitlines())
    last_values = [counts[-1] / 10 for counts in SWEEP.values()]
    expected = statistics.mean(last_values), statistics.stdev(last_values)
    assert (float(total["value"]), float(total["std"])) == pytest.approx(expected)


def test_compare_leaves_out_incomplete_runs_with_a_message(sweep, tmp_path, capsys):
    log_accuracies(tmp_path / "untested", [1], "train")
    (tmp_path / "empty").mkdir()
    assert main(["compare", str(sweep), str(tmp_path / "untested"), str(tmp_path / "empty"), "--json"]) == 0
    output = capsys.readouterr()
    assert len(json.loads(output.out)) == 6
    assert "empty is left out" in output.err and "untested' is left out: it has no phase 'val'" in output.err


@pytest.mark.parametrize("command", ["compare", "report"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--by", "f1"], "by='f1'"), (["--phase", "test"], "'test'"), (["--epoch", "9"], "no epoch 9"), (["x"], "exist")],
)
def test_invalid_arguments_fail_and_write_nothing(command, arguments, message, sweep, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main([command, str(sweep), *arguments]) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


class Page(HTMLParser):
    """The elements and texts of the report on `arguments`."""

    def __init__(self, output_directory, *arguments):
        super().__init__()
        assert main(["report", *map(str, arguments), "-o", str(output_directory / "report.html")]) == 0
        self.source, self.elements, self.texts = (output_directory / "report.html").read_text(), [], []
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts += filter(None, [data.strip()])

    def read_images(self):
        images = (attributes for tag, attributes in self.elements if tag == "img")
        return {image["alt"]: base64.b64decode(image["src"].partition(",")[2]) for image in images}


def test_report_has_the_values_curves_and_figures_of_the_selected_epochs(sweep, tmp_path):
    page = Page(tmp_path, sweep, "--epoch", "best", "--by", "acc")
    text = "|".join(page.texts)
    assert "large/fold*|0.9500|± 0.0707|2|" in text and "large/fold0|1|1.0000|large/fold1|1|0.9000" in text
    assert {f"{name}, {phase}" for name in SWEEP for phase in ("train", "val")} <= set(page.texts)
    tm.flush()
    _, expected_image, _ = sorted(sweep.glob("large/fold0/*/figures/val/confusion_matrix/*"))
    assert page.read_images() == {"val/confusion_matrix": expected_image.read_bytes()}
    assert "val/per_class" in page.texts and str(sweep) not in page.source


def test_report_names_the_runs_without_figures_for_the_compared_epoch(sweep, tmp_path):
    output_path = tmp_path / "report.html"
    assert main(["report", str(sweep), "-o", str(output_path)]) == 0
    (names,) = re.findall(r"no figures for the compared epoch of ([^<]*)", output_path.read_text())
    assert set(names.split(", ")) == SWEEP.keys() - {"large/fold0"}


def test_report_ignores_the_figures_of_an_earlier_attempt(tmp_path):
    log_accuracies(tmp_path / "run", [5], figures=True)
    metrics = tm.binary_metrics(F.Accuracy())
    metrics.update([0.9] * 10, [1] * 7 + [0] * 3)
    metrics.log_to(tmp_path / "run", phase="val", step=1, epoch=0, epoch_end=True, figures=False)
    page = Page(tmp_path, tmp_path / "run")
    assert "0.7000" in page.texts and not page.read_images()


def test_report_shows_the_intervals_of_the_selected_epoch(tmp_path):
    metrics, intervals = tm.binary_metrics(F.Accuracy()), []
    for epoch in range(2):
        metrics.reset().update(*generate_batch("binary", 50, epoch))
        metrics.log_to(tmp_path / "run", phase="val", epoch_end=True, figures=False, intervals=True)
        intervals.append("{:.4f} to {:.4f}".format(*metrics.compute_intervals().acc))
    texts = Page(tmp_path, tmp_path / "run", "--epoch", 0).texts
    assert intervals[0] in texts and intervals[1] not in texts


def test_report_shows_groups_and_history_has_only_the_metrics(tmp_path):
    metrics = tm.binary_metrics(F.Accuracy(), F.AUROC())
    metrics.update([0.9, 0.1, 0.2, 0.8], [1, 0, 1, 0], groups=["north", "north", "south", "south"])
    metrics.log_to(tmp_path / "run", epoch_end=True)
    assert "north|2|1.0000|1.0000|south|2|0.0000|0.0000" in "|".join(Page(tmp_path, tmp_path / "run").texts)
    assert tm.read_history(tmp_path / "run").metric.tolist() == ["acc", "auroc"]


def test_report_keeps_names_as_text_and_references_no_other_file(tmp_path):
    name = "<b id=x>\"'&amp;{{ 1 }}"
    metrics = tm.multiclass_metrics(4, class_names=[name, "b", "c", "d"], **{name: F.F1()})
    metrics.update(*generate_batch("multiclass"))
    metrics.log_to(tmp_path / name, phase=name, epoch_end=True)
    page = Page(tmp_path, tmp_path / name, "--title", name, "--by", name)
    assert page.texts.count(name) >= 5
    assert not {tag for tag, _ in page.elements} & {"b", "script", "link", "a"}
    assert all(attributes.get("src", "data:").startswith("data:") for _, attributes in page.elements)


def test_report_of_100_runs_is_small(tmp_path):
    for number in range(100):
        log_accuracies(tmp_path / "runs" / f"run{number}", [3, number % 11], figures=number in (0, 99))
    page = Page(tmp_path, tmp_path / "runs")
    assert [text for text in page.texts if re.fullmatch(r"run\d+", text)][:100] == [f"run{i}" for i in range(100)]
    assert "92 other runs" in page.texts and page.source.count("<img") == 1 and len(page.source) < 200_000


def create_line(values):
    series = Series("run", LineStyle("black"), np.arange(len(values), dtype=float), np.array(values, float), None)
    return create_chart("metric", [series]).lines[0]


@pytest.mark.filterwarnings("error")
def test_chart_maps_values_and_breaks_lines_at_undefined_ones():
    assert create_line([0, 1]).path == f"M{LEFT}.0 {BOTTOM}.0h0L{RIGHT}.0 {TOP}.0"
    assert create_line([0, math.nan, 1, math.inf, 1e300, 1]).path.count("M") == 3
    assert len(create_line([0]).markers) == 1
    spike = create_line(np.arange(10_000) == 1234).path
    assert spike.count("L") < 250 and f" {TOP}.0" in spike
