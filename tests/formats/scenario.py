"""The containers and data of the stored samples, shared by `write_samples.py` and the tests.

The samples depend on every value here, so add to this file and change nothing in it. It imports no other test module,
because it also runs against the release that writes the samples.
"""

import numpy as np
import torch
import torchmetrics

import trackmetrics as tm
from trackmetrics import functional as F

TASKS = ("binary", "multiclass", "multilabel", "regression")
COLUMN_COUNT = 3
CLASS_NAMES = ["ash", "elm", "猫"]
BATCH_SIZE = 30
SKETCH_BATCH_SIZE = 17_000  # Two batches exceed the 32,768 scores that stream mode stores exactly.
DISTINCT_ROW_COUNT = 1000  # Larger batches repeat rows, so that the archive stays small.
DIRECTORY_PLACEHOLDER = "/SAMPLE_DIRECTORY"
RUN_NAME = "sample"


def generate_step(step, size=BATCH_SIZE):
    """Return ``(scores, targets)`` by task, and a loss. `RandomState`'s streams are the same in all NumPy versions."""
    rng = np.random.RandomState(step)
    rows = torch.arange(size) % DISTINCT_ROW_COUNT
    noise = torch.tensor(rng.standard_normal((4, DISTINCT_ROW_COUNT, COLUMN_COUNT)), dtype=torch.float32)[:, rows]
    labels = torch.tensor(rng.randint(2, size=(DISTINCT_ROW_COUNT, COLUMN_COUNT)))[rows]
    classes = torch.tensor(rng.randint(COLUMN_COUNT, size=DISTINCT_ROW_COUNT))[rows]
    return {
        "binary": ((noise[0] + labels - 0.5)[:, 0].bfloat16(), labels[:, 0]),
        "multiclass": (noise[1] + torch.eye(COLUMN_COUNT)[classes], classes),
        "multilabel": ((noise[2] + labels - 0.5).sigmoid(), labels),
        "regression": (noise[3, :, 0] + noise[3, :, 1], noise[3, :, 0]),
        "loss": (1 / (step + 1), size),
    }


def compute_mean_bias(preds, targets):
    return (preds - targets).mean()


def make_container(mode, with_wrapped=True):
    """Return a container that holds every statistic, both kinds of meter, a callable and a torchmetrics object."""
    wrapped = {"kappa": torchmetrics.CohenKappa("multiclass", num_classes=COLUMN_COUNT)} if with_wrapped else {}
    return tm.MultiTaskMetrics(
        binary=tm.binary_metrics(
            mode=mode, ece=F.expected_calibration_error(), binned_auprc=F.binned_auprc(11), brier=F.brier_score()
        ),
        multiclass=tm.multiclass_metrics(
            COLUMN_COUNT, mode=mode, class_names=CLASS_NAMES, top2=F.Accuracy(k=2), log_loss=F.log_loss(), **wrapped
        ),
        multilabel=tm.multilabel_metrics(COLUMN_COUNT, mode=mode, exact_match=F.multilabel_exact_match()),
        regression=tm.regression_metrics(mode=mode, mae=F.mae(), bias=compute_mean_bias),
        loss=tm.AverageMeter(),
        parts=tm.AverageMeters(),
    )


def update_container(metrics, step, size=BATCH_SIZE):
    metrics.update(generate_step(step, size), parts={"vector": torch.tensor([1.0, step])})


def replace_text(tree, old, new):
    """Return nested dicts, lists and tuples with `old` replaced by `new` in every string."""
    if type(tree) is dict:
        return {replace_text(key, old, new): replace_text(value, old, new) for key, value in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(replace_text(value, old, new) for value in tree)
    return tree.replace(old, new) if isinstance(tree, str) else tree
