"""The programs in ``integrations/`` run, and what their trackers stored equals scikit-learn."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from sklearn import metrics as sk
from sklearn.datasets import load_digits

import trackmetrics as tm
from tests.frameworks.expected import assert_logged, compute_expected_scores
from tests.trackers import NAMES, Folder, open_stored_tracker

PROGRAMS = Path(__file__).parents[2] / "integrations"
FIGURES = {"val/confusion_matrix", "val/roc_curve", "val/per_class"}


@pytest.fixture
def run(tmp_path):
    """Runs a program, and returns the value that an expression has at its end."""

    def run(name, expression="None"):
        program = f"names = runpy.run_path({str(PROGRAMS / name)!r}, run_name='__main__')"
        ending = f"torch.save(eval({expression!r}, names), 'result.pt')"
        # This process's W&B service would resolve relative paths against its own working directory.
        environment = {key: value for key, value in os.environ.items() if key != "WANDB_SERVICE"}
        command = [sys.executable, "-c", f"import runpy, torch; {program}; {ending}"]
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)
        return torch.load(tmp_path / "result.pt")

    return run


def test_the_demo(run, tmp_path, capfd):
    run("digits_demo.py")
    report_path = capfd.readouterr().out.splitlines()[-1].removeprefix("Wrote the report ")
    assert "val/confusion_matrix" in (tmp_path / report_path).read_text()
    predictions = torch.load(next(tmp_path.rglob("predictions.pt")))
    expected = compute_expected_scores(**predictions)
    for name in NAMES:
        tracker = open_stored_tracker(name, tmp_path / "runs")
        assert_logged(tracker, "val", **predictions)
        assert tm.replay(tracker.source, phase="val") == pytest.approx(expected, abs=1e-6)
        assert tracker.read_summary("val/acc/best") >= expected["acc"] > 0.9
        assert tracker.sum_terms("terms/train/acc/den") == 5 * (1797 - len(predictions["labels"]))
        assert tracker.list_artifacts() >= FIGURES


def test_two_heads_take_ten_lines(run, tmp_path):
    output, digits, ink = run("two_heads.py", "model(images[1400:]).detach(), labels[1400:], ink[1400:]")
    for name in ("wandb", "mlflow", "tensorboard"):
        tracker = open_stored_tracker(name, tmp_path / "runs")
        assert_logged(tracker, "val/digit", output[:, :10], digits)
        assert tracker.read_last_value("val/ink/r2/epoch") == pytest.approx(sk.r2_score(ink, output[:, 10]), abs=1e-5)
        assert len(tracker.read_scalars("train/ink/mse/epoch")) == 2
    assert (PROGRAMS / "two_heads.py").read_text().count("  # trackmetrics") <= 10


def test_segmentation_logs_dice_per_image_and_scanner(run, tmp_path):
    predictions, masks, scanners = run("segmentation.py", "model(images) > 0, masks, scanners")
    pairs = zip(masks.flatten(1), predictions.flatten(1))
    dice = torch.tensor([sk.f1_score(*pair, zero_division=torch.nan) for pair in pairs], dtype=torch.float64)
    is_portable = torch.tensor([scanner == "portable" for scanner in scanners])
    assert dice.isnan().any()
    assert tm.replay(tmp_path / "runs/segmentation").dice == pytest.approx(dice.nanmean().item(), abs=1e-3)
    by_scanner = tm.replay(tmp_path / "runs/segmentation", by_group=True)
    assert by_scanner["portable"].dice == pytest.approx(dice[is_portable].nanmean().item(), abs=1e-3)
    assert 0.3 < by_scanner["portable"].dice < by_scanner["fixed"].dice


def test_wandb(run, tmp_path):
    predictions = run("wandb_training_loop.py", "model(images[1400:]), labels[1400:]")
    tracker = open_stored_tracker("wandb", tmp_path / "runs")
    assert_logged(tracker, "val", *predictions)
    assert len(tracker.read_scalars("train/loss")) == sum("weight_norm" in row for row in tracker.rows) == 28


def test_mlflow(run, tmp_path):
    true, predicted = run("mlflow_run_summary.py", "progress[350:], model(features[350:]).detach()")
    tracker = open_stored_tracker("mlflow", tmp_path / "runs")
    history = [value for _, value in tracker.read_scalars("val/rmse/epoch")]
    assert tracker.read_summary("val/rmse/epoch") == pytest.approx(sk.root_mean_squared_error(true, predicted))
    assert (
        tracker.read_summary("val/rmse/best")
        == min(history)
        == history[int(tracker.read_summary("val/rmse/best_epoch"))]
    )


def test_tensorboard(run, tmp_path):
    true, scores = run("tensorboard_curves.py", "labels[400:], model(features[400:]).detach()")
    tracker = open_stored_tracker("tensorboard", tmp_path / "runs")
    assert tracker.read_last_value("val/auroc/epoch") == pytest.approx(sk.roc_auc_score(true, scores))
    assert tracker.list_artifacts() >= FIGURES | {"val/scores"}


@pytest.mark.parametrize(
    ("name", "prefix", "predictions"),
    [
        ("lightning_callback.py", "val", "model.network(images[1400:]), labels[1400:]"),
        ("accelerate_loop.py", "val", "model(images[1400:]), labels[1400:]"),
        ("huggingface_trainer.py", "eval", "trainer.model.eval()(tokens[240:], present[240:]).logits, tags[240:]"),
    ],
)
def test_frameworks(name, prefix, predictions, run, tmp_path):
    predictions = run(name, predictions)
    tracker = open_stored_tracker("tensorboard", tmp_path)
    assert_logged(tracker, prefix, *predictions)
    assert f"{prefix}/confusion_matrix" in tracker.list_artifacts()


def run_torchrun(name, world_size, argument, working_directory):
    launch = f"-m torch.distributed.run --nproc-per-node {world_size} --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = [sys.executable, *launch.split(), "--local-addr", "127.0.0.1", PROGRAMS / name, argument]
    subprocess.run(command, cwd=working_directory, check=True, timeout=150)


def test_torchrun_resumes_on_another_number_of_ranks(tmp_path):
    for epochs, ranks in [(1, 2), (2, 1)]:
        run_torchrun("torchrun_ddp.py", ranks, f"--epochs={epochs}", tmp_path)
        network = torch.nn.Linear(64, 10)
        network.load_state_dict(torch.load(tmp_path / "runs/ddp/checkpoint.pt", map_location="cpu")["network"])
        images, labels = (torch.tensor(array[1400:]) for array in load_digits(return_X_y=True))
        expected = compute_expected_scores(network(images.float() / 16), labels)
        assert tm.replay(tmp_path / "runs/ddp", phase="val", epoch=epochs - 1) == pytest.approx(expected, abs=1e-6)


def test_fsdp2_resumes_within_an_epoch_on_another_number_of_ranks(tmp_path):
    run_torchrun("fsdp2_checkpoint.py", 2, "--steps=9", tmp_path)
    run_torchrun("fsdp2_checkpoint.py", 3, "--steps=14", tmp_path)
    output_directory = tmp_path / "runs/fsdp2"
    batches = [batch for file in output_directory.glob("predictions-*") for batch in torch.load(file)]
    logits, labels = map(torch.cat, zip(*batches))
    assert len(labels) == 1400
    tracker = Folder(output_directory / "log")
    assert_logged(tracker, "train", logits, labels)
    assert tracker.sum_terms("terms/train/acc/den") == 1400
    assert len(tracker.read_scalars("train/gradient_norm")) == 14


def test_imbalanced_classifier(run, tmp_path):
    expression = (
        "splits, {name: [model(splits[phase][0]).detach() for phase in splits] for name, model in models.items()}"
    )
    splits, logits, threshold, comparison = run(
        "imbalanced_classifier.py", f"{expression}, thresholds['network'], tuple(comparison.auprc)"
    )
    (_, labels, weights, _), scores = splits["val"], logits["network"][1].double().sigmoid()
    _, fp, fn, tp, _ = sk.confusion_matrix_at_thresholds(labels.numpy(), scores.numpy(), sample_weight=weights.numpy())
    best_f1 = (2 * tp / (2 * tp + fp + fn)).max()
    assert sk.f1_score(labels, scores > threshold, sample_weight=weights) == pytest.approx(best_f1)

    (_, labels, weights, segments), scores = splits["test"], logits["network"][2].double().sigmoid()
    tracker = Folder(tmp_path / "runs/imbalanced/network")
    precision = sk.precision_score(labels, scores > threshold, sample_weight=weights)
    assert tracker.read_summary("test/precision/epoch") == pytest.approx(precision)
    assert tracker.read_summary("test/precision/low") < precision < tracker.read_summary("test/precision/high")
    areas = [sk.average_precision_score(labels, values[2], sample_weight=weights) for values in logits.values()]
    assert comparison[0] == pytest.approx(areas[1] - areas[0], abs=1e-6) and comparison[3] < 0.01
    rows = torch.tensor([segment == "business" for segment in segments])
    recall = sk.recall_score(labels[rows], scores[rows] > threshold)
    assert tracker.read_last_value("test/recall/group/business/epoch") == pytest.approx(recall)


def test_language_model(run, tmp_path):
    logits, targets, domains, step_token_count = run(
        "language_model.py", "model(inputs).detach(), targets, domains, sum(token_counts).item()"
    )
    tracker = Folder(tmp_path / "runs/language-model")
    losses = torch.nn.functional.cross_entropy(logits.double().mT, targets, reduction="none")
    assert tracker.read_last_value("val/perplexity/epoch") == pytest.approx(losses[targets >= 0].mean().exp().item())
    is_date = torch.tensor([domain == "dates" for domain in domains])[:, None]
    assert tracker.read_last_value("val/loss/group/dates/epoch") == pytest.approx(
        losses[(targets >= 0) & is_date].mean().item()
    )
    step_losses = [value for _, value in tracker.read_scalars("train/text/loss/window")]
    assert len(step_losses) == 30 and step_losses[-1] < step_losses[0] / 2
    assert tracker.read_last_value("train/tokens/window") == step_token_count
    assert tracker.read_last_value("train/tokens/epoch") == tracker.sum_terms("terms/train/text/loss/den")
    assert tracker.read_last_value("train/tokens_per_second/epoch") > 0
