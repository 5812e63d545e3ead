"""Loading of the stored samples, and their expected values from scikit-learn."""

from pathlib import Path

import torch
from sklearn.metrics import cohen_kappa_score

from tests.formats import scenario
from tests.helpers import Oracle, compute_expected_defaults

SAMPLES_DIRECTORY = Path(__file__).parent / "samples"


def load_checkpoint(metrics, sample_directory, name):
    """Load the checkpoint `name` into `metrics` as if it had been written in `sample_directory`."""
    state = torch.load(sample_directory / "checkpoints" / f"{name}.pt", weights_only=True)
    metrics.load_state_dict(scenario.replace_text(state, scenario.DIRECTORY_PLACEHOLDER, str(sample_directory)))
    return metrics


def concatenate_steps(task, steps, size=scenario.BATCH_SIZE):
    return map(torch.cat, zip(*(scenario.generate_step(step, size)[task] for step in steps)))


def compute_expected_result(steps, size=scenario.BATCH_SIZE):
    """Return the expected `avg` of `scenario.make_container` after the updates of `steps`."""
    batches = {task: tuple(concatenate_steps(task, steps, size)) for task in scenario.TASKS}
    result = {task: compute_expected_defaults(task, *batch) for task, batch in batches.items()}
    compute = {task: Oracle(task, *batch).compute_metric for task, batch in batches.items()}
    result["binary"] |= {key: compute["binary"](key) for key in ("ece", "brier")}
    result["binary"]["binned_auprc"] = compute["binary"]("binned_auprc", threshold=11)
    logits, classes = batches["multiclass"]
    result["multiclass"] |= {
        "top2": compute["multiclass"]("acc", k=2),
        "log_loss": compute["multiclass"]("log_loss"),
        "kappa": cohen_kappa_score(classes, logits.argmax(1)),
    }
    result["multilabel"]["exact_match"] = compute["multilabel"]("exact_match")
    predictions, targets = batches["regression"]
    result["regression"] |= {"mae": compute["regression"]("mae"), "bias": (predictions.double() - targets).mean()}
    result["loss"] = sum(1 / (step + 1) for step in steps) / len(steps)
    result["parts"] = {"vector": [1, sum(steps) / len(steps)]}
    return result
