"""The first screens of the real TensorBoard, of MLflow and of the report. ``make browser`` saves screenshots."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from mlflow import MlflowClient
from playwright.sync_api import expect, sync_playwright
from torch.utils.tensorboard import SummaryWriter

import trackmetrics as tm
from tests.helpers import generate_batch
from tests.servers import MLflowServer, TensorBoardServer
from trackmetrics.cli import main

SCREENSHOT_DIRECTORY = Path("runs/browser")
# Without WebGL, TensorBoard draws its lines as SVG paths, which a test can find.
CHROMIUM_FLAGS = [
    f"--disable-{name}" for name in ("gpu", "3d-apis", "quic", "background-networking", "component-update")
]
CLASS_NAMES = ["ash", "elm", "oak", "yew"]
expect.set_options(timeout=60_000)


@pytest.fixture
def page():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert chromium, "Chromium must be on the PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)
        page = browser.new_page(viewport={"width": 1600, "height": 900})
        page.route(lambda url: not url.startswith(("http://127.0.0.1:", "file:")), lambda route: route.abort())
        yield page
        browser.close()


def generate_improving_batch(size, step, seed):
    logits, labels = generate_batch("multiclass", size, 1000 * seed + step)
    return logits + torch.eye(4)[labels] * step / 60, labels


def log_example_run(sink, has_epochs=True, seed=0):
    """Log with default settings, and return the result of the last validation."""
    train, valid = tm.multiclass_metrics(4, mode="stream"), tm.multiclass_metrics(4, class_names=CLASS_NAMES)
    final_result = None
    for step in range(1, 61):
        train.update(*generate_improving_batch(64, step, seed))
        ends_epoch = has_epochs and step % 15 == 0
        train.log_to(sink, step=step, phase="train", extra={"loss": 1 / step}, epoch_end=ends_epoch, figures=False)
        if ends_epoch:
            valid.update(*generate_improving_batch(1000, step - 5, seed))
            valid.log_to(sink, step=step, phase="val", epoch_end=True)
            final_result = valid.avg
            train.reset(), valid.reset()
    tm.flush(timeout=120)
    return final_result


def save_screenshot(page, name, *expected_locators):
    for locator in expected_locators:
        expect(locator.filter(visible=True).first).to_be_visible()
    page.wait_for_timeout(2000)  # Charts are drawn after their cards appear.
    page.screenshot(path=SCREENSHOT_DIRECTORY / f"{name}.png")


def open_page(page, url):
    page.goto("about:blank")  # A change of only the fragment would keep the application's state.
    page.goto(url)


def assert_side_by_side(page, left_text, right_text):
    left, right = (page.get_by_text(text).filter(visible=True).first for text in (left_text, right_text))
    expect(left).to_be_in_viewport()
    expect(right).to_be_in_viewport()
    assert left.bounding_box()["y"] == right.bounding_box()["y"]
    assert left.bounding_box()["x"] < right.bounding_box()["x"]


def assert_no_terms_in_viewport(page):
    boxes = (locator.bounding_box() for locator in page.get_by_text("terms/").all())
    assert all(box["y"] > page.viewport_size["height"] for box in boxes if box)


def test_tensorboard(page, tmp_path):
    with SummaryWriter(tmp_path / "run") as writer:
        final_result = log_example_run(writer)
    with TensorBoardServer(tmp_path) as server:
        page.goto(server.uri)
        save_screenshot(page, "tensorboard-first", page.get_by_text("acc.val"), page.locator("line-chart path"))
        assert_side_by_side(page, "acc.train", "acc.val")
        assert not page.get_by_text(re.compile("terms/|ledger")).count()
        for tab, text in [
            ("images", "val/confusion_matrix"),
            ("pr_curves", "val/pr_curve/ash"),
            ("histograms", "val/scores"),
            ("text", f"{final_result.acc:.6g}"),
        ]:
            open_page(page, f"{server.uri}/#{tab}")
            save_screenshot(page, f"tensorboard-{tab}", page.get_by_text(text))
            assert not page.get_by_text(re.compile("terms/|ledger")).count()


def test_tensorboard_without_epochs(page, tmp_path):
    with SummaryWriter(tmp_path / "run") as writer:
        log_example_run(writer, has_epochs=False)
    with TensorBoardServer(tmp_path) as server:
        page.goto(server.uri)
        save_screenshot(page, "tensorboard-no-epochs", page.locator("line-chart path"))
        expect(page.locator("scalar-card").first).to_contain_text("loss.train")


def test_tensorboard_hparams(page, tmp_path):
    for seed, learning_rate in enumerate([0.125, 0.375]):
        with SummaryWriter(tmp_path / f"run{seed}") as writer:
            final_result = log_example_run(tm.sinks.TensorBoardSink(writer, hparams={"lr": learning_rate}), seed=seed)
    with TensorBoardServer(tmp_path) as server:
        page.goto(f"{server.uri}/#hparams")
        expected_texts = ["0.12500", "0.37500", f"{final_result.acc:.5f}", "val/acc/best"]
        save_screenshot(page, "tensorboard-hparams", *map(page.get_by_text, expected_texts))


def test_mlflow(page, tmp_path):
    with MLflowServer(tmp_path) as server:
        client = MlflowClient(server.uri)
        experiment = client.create_experiment("trees")
        run_id, stepwise_id = (client.create_run(experiment).info.run_id for _ in range(2))
        final_result = log_example_run(tm.sinks.MLflowSink(client, run_id))
        log_example_run(tm.sinks.MLflowSink(client, stepwise_id), has_epochs=False)
        runs = f"{server.uri}/#/experiments/{experiment}/runs"

        page.goto(f"{runs}/{run_id}")
        save_screenshot(page, "mlflow-overview", page.get_by_text("0_epoch/acc.val"))
        assert_no_terms_in_viewport(page)
        open_page(page, f"{runs}/{run_id}/model-metrics")
        save_screenshot(page, "mlflow-charts", page.get_by_text("acc.val"), page.locator(".js-plotly-plot"))
        assert_side_by_side(page, "acc.train", "acc.val")
        assert_no_terms_in_viewport(page)

        open_page(page, f"{runs}/{stepwise_id}/model-metrics")
        save_screenshot(page, "mlflow-no-epochs", page.get_by_text("loss.train"), page.locator(".js-plotly-plot"))
        expect(page.get_by_text("loss.train").first).to_be_in_viewport()
        assert_no_terms_in_viewport(page)

        open_page(page, f"{runs}/{run_id}/artifacts/trackmetrics/summary.json")
        expected_texts = ["val/acc/best_epoch", str(final_result.acc)]
        save_screenshot(page, "mlflow-summary", *map(page.get_by_text, expected_texts))
        image_path = max(file.path for file in client.list_artifacts(run_id, "val/confusion_matrix"))
        open_page(page, f"{runs}/{run_id}/artifacts/{image_path}")
        save_screenshot(page, "mlflow-heatmap", page.locator("img[alt*=confusion_matrix]"))


def test_report(page, tmp_path):
    markup_name = '<b id="markup">R&D {{ 1 }}'
    names = [f"{model}-fold{fold}" for model in ("small", "large") for fold in range(2)] + [markup_name]
    results = [log_example_run(tmp_path / "runs" / name, seed=seed) for seed, name in enumerate(names)]
    assert main(["report", str(tmp_path / "runs"), "--by", "acc", "-o", str(tmp_path / "report.html")]) == 0
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    for device, width, height in [("desktop", 1400, 1000), ("phone", 390, 844)]:
        page.set_viewport_size({"width": width, "height": height})
        page.goto((tmp_path / "report.html").as_uri())
        save_screenshot(page, f"report-{device}")
        page.screenshot(path=SCREENSHOT_DIRECTORY / f"report-{device}-full.png", full_page=True)
        best_cell = page.locator("table.runs td.best").first
        expect(best_cell).to_contain_text(f"{max(result.acc for result in results):.4f}")
        expect(best_cell).to_be_in_viewport(ratio=0.99)
        expect(page.get_by_text("large-fold*").first).to_be_in_viewport()
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.get_by_text(markup_name).count() and not page.locator("#markup").count()
    assert page.locator("figure.chart").first.locator("g").count() == 2 * len(names)
    assert page.evaluate("document.images.length && [...document.images].every(image => image.naturalWidth > 400)")
    assert all(url.startswith("data:") or url.endswith("report.html") for url in requested_urls)
