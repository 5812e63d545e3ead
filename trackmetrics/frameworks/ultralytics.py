"""Ultralytics classifiers, through their callbacks. Ultralytics itself is never imported."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trackmetrics.experiment import ExperimentLogger, LogType, MetricMapping, MetricName
from trackmetrics.sinks import flush

_ACCURACIES = {"metrics/accuracy_top1": "accuracy", "metrics/accuracy_top5": "accuracy_top5"}
_STANDARD_NAMES = {
    "train": {
        **_ACCURACIES,
        "train/loss": "loss",
        "lr/pg0": "learning_rate",
        "lr/pg1": "learning_rate_pg1",
        "lr/pg2": "learning_rate_pg2",
        "epoch_time": "epoch_time",
        **{f"train_batch{index}": f"batch_{index}" for index in range(3)},
    },
    "val": {
        **_ACCURACIES,
        "metrics/mAP": "mAP",
        "val/loss": "loss",
        **{f"val_batch{index}_labels": f"batch_{index}_labels" for index in range(3)},
        **{f"val_batch{index}_pred": f"batch_{index}_preds" for index in range(3)},
        "confusion_matrix": "confusion_matrix",
        "confusion_matrix_normalized": "confusion_matrix_normalized",
    },
}


class UltralyticsClassificationMetricMapping(MetricMapping):
    """Standard names for a classifier's loss, accuracies, learning rates and plots, in ``train`` and ``val``.

    >>> from trackmetrics.frameworks.ultralytics import UltralyticsClassificationMetricMapping
    >>> UltralyticsClassificationMetricMapping().get_mapping("val")["metrics/accuracy_top1"]
    'accuracy'
    """

    def __init__(self) -> None:
        super().__init__()
        for phase, names in _STANDARD_NAMES.items():
            for framework_name, standard_name in names.items():
                self.add_metric(phase, MetricName(standard_name, framework_name))


class UltralyticsClassificationLogger(ExperimentLogger):
    """An `ExperimentLogger` whose mapping is by default `UltralyticsClassificationMetricMapping`.

    >>> from trackmetrics.frameworks.ultralytics import UltralyticsClassificationLogger
    >>> UltralyticsClassificationLogger("runs/yolo").get_log_name("lr/pg0", "train")
    'train/learning_rate'
    """

    def __init__(self, experiment: Any, metric_mapping: MetricMapping | None = None) -> None:
        super().__init__(experiment, metric_mapping or UltralyticsClassificationMetricMapping())


def attach(model: Any, *sinks: Any, metric_mapping: MetricMapping | None = None) -> UltralyticsClassificationLogger:
    """Log the training and validation of a ``YOLO`` classifier to `sinks`, and return the logger that does it.

    Each epoch logs the losses, accuracies, learning rates and confusion matrix, at the step that is its number in
    ``results.csv``. A validation outside the epochs, such as that of the best weights, sets ``{split}/{name}/final`` in
    the summary. For example::

        model = YOLO("yolo11n-cls.yaml")
        attach(model, wandb.init())
        model.train(data="digits", epochs=10)
    """
    if (task := getattr(model, "task", None)) != "classify":
        raise ValueError(f"attach takes a YOLO model with task='classify', got a {type(model).__name__} with {task=}")
    callbacks = _Callbacks(UltralyticsClassificationLogger(sinks, metric_mapping))
    for event in ("on_train_epoch_start", "on_val_end", "on_fit_epoch_end", "on_train_end"):
        model.add_callback(event, getattr(callbacks, event))
    return callbacks.logger


class _Callbacks:
    def __init__(self, logger: UltralyticsClassificationLogger) -> None:
        self.logger, self.step = logger, 0
        self.is_in_epoch = self.has_validated = False

    def on_train_epoch_start(self, trainer: Any) -> None:
        self.step, self.is_in_epoch, self.has_validated = trainer.epoch + 1, True, False

    def on_val_end(self, validator: Any) -> None:
        phase, self.has_validated = validator.args.split, True
        if not validator.training:
            self.step, self.is_in_epoch = self.step + 1, False
            names = self.logger.metric_mapping.get_mapping("val")
            for name in validator.metrics.keys:
                value = validator.metrics.results_dict[name]
                self.logger.log_metric(f"{names.get(name, name)}/final", value, LogType.VALUE, phase, self.step)
        if validator.confusion_matrix is not None:  # A multi-label classifier has none.
            counts = validator.confusion_matrix.matrix.T.astype(int)  # Ultralytics has the predicted class in rows.
            self.logger.log_confusion_matrix("confusion_matrix", validator.names, counts, phase, self.step)
            if not validator.training:
                rates = counts / counts.sum(1, keepdims=True).clip(1)
                self.logger.log_confusion_matrix(
                    "confusion_matrix_normalized", validator.names, rates, phase, self.step
                )

    def on_fit_epoch_end(self, trainer: Any) -> None:
        if not self.is_in_epoch:  # It is called once more for the best weights.
            return
        self._log_values(
            "train", {**trainer.label_loss_items(trainer.tloss), **trainer.lr, "epoch_time": trainer.epoch_time}
        )
        if self.has_validated:
            self._log_values("val", trainer.metrics)

    def on_train_end(self, trainer: Any) -> None:
        for phase, plots in (("train", trainer.plots), ("val", trainer.validator.plots)):
            image_names = self.logger.metric_mapping.get_mapping(phase)
            for path in map(Path, list(plots)):
                # Trackers take no SVG, which is the format of the confusion matrices and of the chart of results.csv.
                if path.stem in image_names and path.suffix != ".svg":
                    self.logger.log_image(path.stem, path, phase, self.step)
        flush()

    def _log_values(self, phase: str, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self.logger.log_metric(name, value, phase=phase, step=self.step)
