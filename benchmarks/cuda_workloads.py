"""The evaluation workloads of the CUDA benchmark. Peers get float32 copies where bfloat16 would change their values."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torchmetrics
from torchmetrics import classification

from benchmarks import handwritten
from benchmarks.peers import TorchEvalAdapter, TorchMetricsAdapter, torcheval_metrics

SEGMENTATION_CLASS_COUNT, VOCABULARY_SIZE, IMAGENET_CLASS_COUNT = 21, 150_000, 1000


@dataclass
class DeviceWorkload:
    """`make_batches` takes a `DataGenerator`, and `make_subject` the `trackmetrics` module to use.

    `peer_factories` make adapters, and `run_handwritten` takes the batches. Values must agree with ours within
    `tolerance`, except those of the peers in `approximate`.
    """

    name: str
    goal: float
    make_batches: Callable
    make_subject: Callable
    run_handwritten: Callable
    peer_factories: dict[str, Callable]
    tolerance: float = 1e-3
    approximate: tuple[str, ...] = ()


class DataGenerator:
    """Makes seeded lists of ``(scores, target)`` batches on `device`. `scale` multiplies the number of samples."""

    def __init__(self, device, dtype, scale):
        self.dtype, self.scale = dtype, scale
        self.options = {"device": device, "generator": torch.Generator(device).manual_seed(0)}

    def scale_count(self, count, minimum=1):
        return max(minimum, int(count * self.scale))

    def generate_multiclass(self, shape, class_count, margin=3.0):
        """Return logits with the classes on axis 1, and targets of `shape` with equally frequent classes."""
        target = (torch.randperm(torch.Size(shape).numel(), **self.options) % class_count).view(shape)
        logits = torch.randn(shape[0], class_count, *shape[1:], **self.options)
        logits.scatter_(1, target[:, None], logits.gather(1, target[:, None]) + margin)
        return logits.to(self.dtype), target

    def generate_binary(self, shape, positive_rate):
        target = (torch.rand(shape, **self.options) < positive_rate).long()
        return (torch.randn(shape, **self.options) + 1.5 * target - 1).sigmoid().to(self.dtype), target

    def make_segmentation_batches(self):
        shape = 16, self.scale_count(512, 4), 512
        return [self.generate_multiclass(shape, SEGMENTATION_CLASS_COUNT) for _ in range(2)] * 4

    def make_token_batches(self):
        return [self.generate_multiclass((self.scale_count(4096),), VOCABULARY_SIZE, 5.0) for _ in range(2)] * 4

    def make_depth_batches(self):
        target, noise = torch.randn(2, 20, self.scale_count(5_000_000), **self.options)
        return list(zip((3 + target + noise / 2).to(self.dtype), (3 + target).to(self.dtype)))

    def make_imagenet_batches(self):
        shape = (self.scale_count(50_000, IMAGENET_CLASS_COUNT),)
        return split_batches(self.generate_multiclass(shape, IMAGENET_CLASS_COUNT), 1024)

    def make_multilabel_batches(self):
        return split_batches(self.generate_binary((self.scale_count(100_000, 500), 500), 0.05), 1024)

    def make_click_batches(self):
        return split_batches(self.generate_binary((self.scale_count(40_000_000),), 0.05), 65_536)

    def make_pixel_batches(self):
        return split_batches(self.generate_binary((self.scale_count(100_000_000),), 0.02), 16 * 512 * 512)


def split_batches(tensors, batch_size):
    return list(zip(*(tensor.split(batch_size) for tensor in tensors)))


def cast_scores(scores, target):
    return scores.float(), target


def cast_both(predicted, target):
    return predicted.float(), target.float()


class LanguageModelPeer:
    """Joins a library's perplexity, which takes sequences, and its accuracy, which takes rows."""

    def __init__(self, perplexity, accuracy):
        self.perplexity, self.accuracy = perplexity, accuracy

    def to(self, device):
        return LanguageModelPeer(self.perplexity.to(device), self.accuracy.to(device))

    def update(self, logits, target):
        self.perplexity.update(logits[None].float(), target[None])
        self.accuracy.update(logits, target)

    @property
    def avg(self):
        return {"log_loss": self.perplexity.compute().log(), "acc": self.accuracy.compute()}


def make_torchmetrics_accuracy(class_count, k=1):
    return classification.MulticlassAccuracy(class_count, top_k=k, average="micro", validate_args=False)


def make_binned_torchmetrics():
    options = {"thresholds": 200, "validate_args": False}
    metrics = {
        "auroc": classification.BinaryAUROC(**options),
        "auprc": classification.BinaryAveragePrecision(**options),
        "specificity": classification.BinarySpecificityAtSensitivity(0.95, **options),
    }
    return TorchMetricsAdapter(
        metrics,
        prepare=cast_scores,
        finalize=lambda values: {"fpr_at_recall": 1 - values.pop("specificity")[0]} | values,
    )


def make_default_set_workload(name, goal, make_batches, task, column_count):
    peers = {"torchmetrics": partial(TorchMetricsAdapter.make_default_set, task, column_count, prepare=cast_scores)}
    if task != "multilabel":
        peers["torcheval"] = partial(TorchEvalAdapter.make_default_set, task, column_count)
    sizes = [] if task == "binary" else [column_count]
    run_handwritten = partial(handwritten.evaluate_default_set, task)
    return DeviceWorkload(name, goal, make_batches, lambda tm: tm.METRICS.build(task, *sizes), run_handwritten, peers)


WORKLOADS = [
    DeviceWorkload(
        "IoU, 8 batches of 16 x 21 x 512 x 512",
        2,
        DataGenerator.make_segmentation_batches,
        lambda tm: tm.multiclass_metrics(SEGMENTATION_CLASS_COUNT, tm.functional.IoU(), class_dim=1),
        handwritten.evaluate_segmentation,
        {
            "torchmetrics": lambda: TorchMetricsAdapter(
                {"iou": classification.MulticlassJaccardIndex(SEGMENTATION_CLASS_COUNT, validate_args=False)}
            ),
            "torcheval": lambda: TorchEvalAdapter(
                {"confusions": torcheval_metrics.MulticlassConfusionMatrix(SEGMENTATION_CLASS_COUNT)},
                lambda logits, target: (logits.argmax(1).flatten(), target.flatten()),
                lambda values: {"iou": handwritten.compute_mean_iou(values["confusions"])},
            ),
        },
    ),
    DeviceWorkload(
        "Log loss and accuracy, 8 batches of 4,096 x 150,000",
        4,
        DataGenerator.make_token_batches,
        lambda tm: tm.multiclass_metrics(VOCABULARY_SIZE, tm.functional.log_loss(), tm.functional.Accuracy()),
        handwritten.evaluate_language_model,
        {
            "torchmetrics": lambda: LanguageModelPeer(
                torchmetrics.text.Perplexity(), make_torchmetrics_accuracy(VOCABULARY_SIZE)
            ),
            "torcheval": lambda: LanguageModelPeer(
                torcheval_metrics.Perplexity(), torcheval_metrics.MulticlassAccuracy()
            ),
        },
        tolerance=2**-8,  # cross_entropy rounds each token's loss to bfloat16.
    ),
    DeviceWorkload(
        "RMSE, MAE and R2, 20 batches of 5M depths",
        2,
        DataGenerator.make_depth_batches,
        lambda tm: tm.regression_metrics(1, tm.functional.rmse(), tm.functional.mae(), tm.functional.r2_score()),
        handwritten.evaluate_depth,
        {
            "torchmetrics": lambda: TorchMetricsAdapter(
                {
                    "rmse": torchmetrics.MeanSquaredError(squared=False),
                    "mae": torchmetrics.MeanAbsoluteError(),
                    "r2": torchmetrics.R2Score(),
                },
                prepare=cast_both,
            ),
            "torcheval, no MAE": lambda: TorchEvalAdapter(
                {"mse": torcheval_metrics.MeanSquaredError(), "r2": torcheval_metrics.R2Score()},
                cast_both,
                lambda values: {"rmse": values["mse"].sqrt(), "r2": values["r2"]},
            ),
        },
    ),
    DeviceWorkload(
        "Top-1 and top-5, 50,000 x 1,000 in batches of 1,024",
        2,
        DataGenerator.make_imagenet_batches,
        lambda tm: tm.multiclass_metrics(
            IMAGENET_CLASS_COUNT, {f"top{k}": tm.functional.Accuracy(k=k) for k in (1, 5)}
        ),
        handwritten.evaluate_top_k,
        {
            "torchmetrics": lambda: TorchMetricsAdapter(
                {f"top{k}": make_torchmetrics_accuracy(IMAGENET_CLASS_COUNT, k) for k in (1, 5)}
            ),
            "torcheval": lambda: TorchEvalAdapter(
                {f"top{k}": torcheval_metrics.MulticlassAccuracy(k=k) for k in (1, 5)}
            ),
        },
        tolerance=1e-2,  # Each contender breaks bfloat16 ties in its own order.
    ),
    make_default_set_workload(
        "Default set, 50,000 x 1,000 classes", 10, DataGenerator.make_imagenet_batches, "multiclass", 1000
    ),
    make_default_set_workload(
        "Default set, 100,000 x 500 labels", 10, DataGenerator.make_multilabel_batches, "multilabel", 500
    ),
    make_default_set_workload(
        "Default set, 40M clicks in batches of 65,536", 3, DataGenerator.make_click_batches, "binary", 1
    ),
    DeviceWorkload(
        "Stream AUROC, AUPRC and FPR at 95% recall, 100M pixels",
        10,
        DataGenerator.make_pixel_batches,
        lambda tm: tm.binary_metrics(
            tm.functional.AUROC(), tm.functional.AUPRC(), tm.functional.fpr_at_recall(), mode="stream"
        ),
        handwritten.evaluate_ranking,
        {
            "torchmetrics, 200 bins": make_binned_torchmetrics,
            "torcheval, no FPR": lambda: TorchEvalAdapter(
                {"auroc": torcheval_metrics.BinaryAUROC(), "auprc": torcheval_metrics.BinaryAUPRC()}, cast_scores
            ),
        },
        tolerance=1e-4,
        approximate=("torchmetrics, 200 bins",),
    ),
]
