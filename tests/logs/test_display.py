"""Tables and figures for notebooks."""

import io
from pathlib import Path
from xml.etree import ElementTree

import nbclient
import nbformat
import PIL.Image
import pytest
from sklearn import metrics as sk

import trackmetrics as tm
from tests.helpers import generate_batch
from trackmetrics import functional as F

NOTEBOOK_PATH = Path(__file__).parents[2] / "integrations/notebook.ipynb"


def parse_table(value):
    return [[cell.text or "" for cell in row] for row in ElementTree.fromstring(value._repr_html_()).iter("tr")]


def test_container_shows_val_and_avg_with_names_as_text():
    metrics = tm.MultiTaskMetrics({"<b>&": tm.binary_metrics(F.Accuracy()), "loss": tm.AverageMeter()})
    assert parse_table(metrics)[1] == ["<b>&/acc", "nan", "nan"]
    metrics.update({"<b>&": ([0.9, 0.9, 0.9], [1, 1, 0]), "loss": 1.0})
    metrics.update({"<b>&": ([0.9], [1]), "loss": 2.0})
    assert parse_table(metrics) == [["metric", "val", "avg"], ["<b>&/acc", "1", "0.75"], ["loss", "2", "1.5"]]
    assert parse_table(metrics["loss"])[1:] == [["value", "2", "1.5"]]
    assert parse_table(metrics.avg)[1:] == [["<b>&/acc", "0.75"], ["loss", "1.5"]]


def test_results_with_a_common_structure_are_grids():
    nested = tm.Result(a=tm.Result(acc=0.5, f1=0.25), b=tm.Result(acc=1.0, f1=0.0))
    assert parse_table(nested) == [["", "acc", "f1"], ["a", "0.5", "0.25"], ["b", "1", "0"]]
    metrics = tm.multiclass_metrics(3, F.Recall(), F.Precision(), average=None, class_names=["ash", "elm", "oak"])
    metrics.update([0, 1, 1, 2], [0, 1, 2, 2])
    assert parse_table(metrics.avg)[::2] == [["", "recall", "precision"], ["elm", "1", "0.5"]]
    assert parse_table(tm.Result()) == [["metric", "value"]]


def test_groups_intervals_and_comparisons_are_tables():
    metrics = tm.binary_metrics(F.Accuracy(), store_scores=True)
    metrics.update([0.9, 0.9, 0.9], [1, 1, 0], groups=["north", "south", "south"])
    assert parse_table(metrics.by_group) == [["", "acc"], ["north", "1"], ["south", "0.5"]]
    metrics.reset().update([0.9] * 50, [1] * 50)
    assert parse_table(metrics.compute_intervals())[1] == ["acc", "1", "1"]
    assert parse_table(tm.compare_metrics(metrics, metrics))[0] == ["", "difference", "low", "high", "p_value"]


def test_long_results_are_truncated():
    metrics = tm.binary_metrics()
    metrics.update(*generate_batch("binary", 1000))
    header, *rows, note = parse_table(metrics.compute_curve("roc"))
    assert (header, len(rows), note) == (["", "threshold", "fpr", "tpr"], 200, ["Only the first 200 rows are shown."])


def test_plot_returns_matplotlib_figures_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    metrics = tm.MultiTaskMetrics({"species": tm.multiclass_metrics(4), "loss": tm.AverageMeter()})
    assert metrics.plot() == {}
    logits, labels = generate_batch("multiclass")
    metrics.update({"species": (logits, labels), "loss": 1.0})
    figures = metrics.plot()
    assert set(figures) == {f"species/{name}" for name in ("confusion_matrix", "pr_curve", "roc_curve", "scores")}
    axes = figures["species/confusion_matrix"].axes[0]
    assert axes.get_title().endswith("\n240 samples")
    assert axes.images[0].get_array().data == pytest.approx(
        sk.confusion_matrix(labels, logits.argmax(1), normalize="true")
    )
    figures["species/scores"].savefig(png := io.BytesIO())
    assert PIL.Image.open(png).format == "PNG" and not list(tmp_path.iterdir())


def show_on_first_rank(rank, size):
    metrics = tm.binary_metrics(F.Accuracy(), timeout=20)
    metrics.update([0.9], [rank == 0])
    text = metrics._repr_html_() if rank == 0 else ""
    return text, metrics.plot()["confusion_matrix"].axes[0].get_title()


def test_table_is_local_and_plot_is_collective(jobs):
    (text, title), (_, other_title) = jobs(2).run(show_on_first_rank)
    assert "rank 0 of 2" in text and "<td>1</td><td>1</td>" in text
    assert title == other_title == "confusion_matrix\n2 samples"


def test_notebook_runs_in_a_kernel(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    notebook = nbclient.execute(nbformat.read(NOTEBOOK_PATH, 4), cwd=str(tmp_path), timeout=200)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    container, result, figures, figure, history = (output.data for output in outputs if "data" in output)
    assert "<th>auroc</th>" in container["text/html"] and "<th>seven</th>" in result["text/html"]
    assert figures["text/html"].count("<img") == 4 and figure["image/png"]
    assert "<th>train</th>" in history["text/html"]
