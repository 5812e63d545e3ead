"""torchmetrics and torcheval behind the interface of a trackmetrics container: `update`, then `avg`."""

import torch
import torchmetrics

from benchmarks.handwritten import compute_mcc

if not hasattr(torch.jit, "script"):
    torch.jit.script = lambda function: function  # torcheval 0.0.7 decorates with it on import.

import torcheval.metrics as torcheval_metrics


class PeerAdapter:
    """`prepare` maps the arguments of `update` to the library's. `finalize` maps the library's values to ours."""

    def __init__(self, metrics, prepare=lambda *batch: batch, finalize=dict):
        self.metrics, self.prepare, self.finalize = metrics, prepare, finalize

    def to(self, device):
        for metric in self.metrics.values():
            metric.to(device)
        return self


class TorchMetricsAdapter(PeerAdapter):
    """Holds its metrics in a ``MetricCollection``, which shares equal states."""

    def __init__(self, metrics, **options):
        self.collection = torchmetrics.MetricCollection(metrics)
        super().__init__(self.collection, **options)

    @classmethod
    def make_default_set(cls, task, column_count, thresholds=None, ignore_index=None, **adapter_options):
        """Input validation is off."""
        if task == "regression":
            metrics = {
                "pearson": torchmetrics.PearsonCorrCoef(num_outputs=column_count),
                "spearman": torchmetrics.SpearmanCorrCoef(num_outputs=column_count),
                "r2": torchmetrics.R2Score(),
                "mse": torchmetrics.MeanSquaredError(),
                "rmse": torchmetrics.MeanSquaredError(squared=False, num_outputs=column_count),
            }
            return cls(metrics, **adapter_options)
        options = {"task": task, "num_classes": column_count, "num_labels": column_count}
        options |= {"ignore_index": ignore_index, "validate_args": False}
        metrics = {
            "auroc": torchmetrics.AUROC(thresholds=thresholds, **options),
            "auprc": torchmetrics.AveragePrecision(thresholds=thresholds, **options),
            "acc": torchmetrics.Accuracy(**options),
            "f1": torchmetrics.F1Score(average="macro", **options),
            "mcc": torchmetrics.MatthewsCorrCoef(**options),
        }
        return cls(metrics, **adapter_options)

    def update(self, *batch):
        self.collection.update(*self.prepare(*batch))

    @property
    def avg(self):
        return self.finalize(self.collection.compute())


class TorchEvalAdapter(PeerAdapter):
    @classmethod
    def make_default_set(cls, task, column_count):
        """Binary or multiclass only: torcheval has no correlations and no multilabel F1."""

        def finalize(values):
            return values | {"mcc": compute_mcc(values["mcc"])}

        def widen_scores(scores, target):
            return scores.to(torch.promote_types(scores.dtype, torch.float32)), target

        if task == "binary":
            threshold = 0.5 + 2**-24  # torcheval compares with >=, and the others with >.
            metrics = {
                "auroc": torcheval_metrics.BinaryAUROC(),
                "auprc": torcheval_metrics.BinaryAUPRC(),
                "acc": torcheval_metrics.BinaryAccuracy(threshold=threshold),
                "f1": torcheval_metrics.BinaryF1Score(threshold=threshold),
                "mcc": torcheval_metrics.BinaryConfusionMatrix(threshold=threshold),
            }
            return cls(metrics, widen_scores, finalize)
        metrics = {
            "auroc": torcheval_metrics.MulticlassAUROC(num_classes=column_count),
            "auprc": torcheval_metrics.MulticlassAUPRC(num_classes=column_count),
            "acc": torcheval_metrics.MulticlassAccuracy(),
            "f1": torcheval_metrics.MulticlassF1Score(num_classes=column_count, average="macro"),
            "mcc": torcheval_metrics.MulticlassConfusionMatrix(column_count),
        }
        return cls(metrics, lambda logits, target: (logits.softmax(1, dtype=torch.float32), target), finalize)

    def update(self, *batch):
        batch = self.prepare(*batch)
        for metric in self.metrics.values():
            metric.update(*batch)

    @property
    def avg(self):
        return self.finalize({name: metric.compute() for name, metric in self.metrics.items()})


def make_epoch_runner(make_metrics):
    """Return a contender that makes its metrics, updates them with every batch and reads them once."""

    def run_epoch(batches):
        metrics = make_metrics()
        for batch in batches:
            metrics.update(*batch)
        return metrics.avg

    return run_epoch


def make_epoch_runners(factories):
    return {name: make_epoch_runner(factory) for name, factory in factories.items()}
