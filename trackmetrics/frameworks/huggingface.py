"""The Hugging Face ``Trainer``."""

import base64
import io
import weakref
from collections.abc import Callable, Iterator, Mapping
from operator import itemgetter
from typing import Any

import torch

from trackmetrics.backends import is_array, iterate_arrays, list_dense_tensors, map_arrays
from trackmetrics.containers.base import Container
from trackmetrics.containers.metrics import Metrics
from trackmetrics.containers.multitask import MultiTaskMetrics
from trackmetrics.frameworks.extras import require_extra
from trackmetrics.frameworks.operations import compute_scalar_averages, save_state_without_data, start_training_run
from trackmetrics.sinks import check, flush

with require_extra("huggingface", "transformers"):
    from transformers import EvalPrediction, Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
    from transformers.integrations import MLflowCallback, TensorBoardCallback, WandbCallback
with require_extra("huggingface", "accelerate"):
    from accelerate.state import GradientState

    from trackmetrics.frameworks.accelerate import count_stream_samples, is_padded_stream

lazy import mlflow
lazy import wandb

type Select = Callable[[Any, Any], Any]

_PADDING_LABEL = -100
_STATE_KEY = "trackmetrics"  # In TrainerState.stateful_callbacks, which a checkpoint saves as JSON.


class ComputeMetrics:
    """A ``compute_metrics`` that returns the scalars of `avg` by ``task/metric``, the same on every rank.

    With ``batch_eval_metrics=True`` it takes one batch at a time, and the ``Trainer`` keeps no logits. Labels of -100
    do not count. The container keeps its data until the next evaluation starts.

    Args:
        metrics: The container.
        select: Maps ``(predictions, label_ids)`` to ``(input, target)``, or to the mapping by task that
            `MultiTaskMetrics.update` takes. By default the input is the model's first output.

    >>> from transformers import EvalPrediction
    >>> from trackmetrics.frameworks.huggingface import ComputeMetrics
    >>> compute_metrics = ComputeMetrics(multiclass_metrics(3))
    >>> compute_metrics(EvalPrediction(tensor([[4.0, 1, 0], [3, 2, 0]]), tensor([0, -100])))["acc"]
    1.0
    """

    def __init__(self, metrics: Container, select: Select | None = None) -> None:
        if not isinstance(metrics, Container):
            raise TypeError(f"metrics must be a container such as multiclass_metrics(10), got {type(metrics).__name__}")
        if select is None and isinstance(metrics, MultiTaskMetrics):
            raise ValueError("MultiTaskMetrics needs select=, from (predictions, label_ids) to {task: (input, target)}")
        self.metrics: Any = metrics
        self.select = select or _select_first_output
        self.evaluation_count = 0
        self.loader: object = None  # That of the current evaluation, if a callback knows it.
        self._unfinished_loop: object = None
        self._row_count = 0

    def __call__(self, prediction: EvalPrediction, compute_result: bool = True) -> dict[str, float]:
        loop = _identify_loader_loop()
        if loop != self._unfinished_loop:
            self.metrics.reset()
            self._row_count = 0
        self._unfinished_loop = None  # An exception from here on ends the evaluation.
        outputs, labels = prediction.predictions, prediction.label_ids
        loader, self.loader = self.loader, None
        if loader is None and list_dense_tensors(labels):  # Only batch_eval_metrics gives tensors, inside the loop.
            loader = GradientState().active_dataloader
        # The trainer does not remove the rows that fill the last batch of a sharded iterable dataset.
        is_last = compute_result and is_padded_stream(loader)
        sample_count = count_stream_samples(loader) if is_last else None
        # The trainer passes every rank the data of all ranks, so only one of them may count it.
        if self.metrics._node.ranks.get_rank() == 0:
            # With eval_do_concat_batches=False, both are lists of batches.
            for batch in zip(outputs, labels) if isinstance(labels, list) else [(outputs, labels)]:
                if sample_count is not None:
                    batch = map_arrays(itemgetter(slice(sample_count - self._row_count)), batch)
                self._row_count += len(next(iterate_arrays(batch[1]), ()))
                self._update_metrics(self.select(*batch))
        if not compute_result:
            self._unfinished_loop = loop
            return {}
        self.evaluation_count += 1
        return compute_scalar_averages(self.metrics)

    def _update_metrics(self, selected: Any) -> None:
        if isinstance(self.metrics, MultiTaskMetrics):
            tasks = dict(self.metrics.items())
            self.metrics.update({name: _mask_padding(tasks.get(name), value) for name, value in selected.items()})
        elif isinstance(selected, Mapping):
            self.metrics.update(selected)
        elif isinstance(arguments := _mask_padding(self.metrics, selected), Mapping):
            self.metrics.update(**arguments)
        else:
            self.metrics.update(*arguments)


def attach(
    trainer: Trainer, metrics: Container, *sinks: Any, select: Select | None = None, figures: bool = True
) -> None:
    """Make `metrics` the trainer's ``compute_metrics``, and log each evaluation's values, figures and ledger.

    They go to the trainer's W&B, MLflow and TensorBoard runs, and to `sinks`, at its ``global_step``. The phase is the
    trainer's prefix (``eval``, ``eval_{name}`` or ``test``), and each evaluation is an epoch of it.

    >>> from transformers import Trainer, TrainingArguments
    >>> from trackmetrics.frameworks.huggingface import attach
    >>> import torch
    >>> trainer = Trainer(torch.nn.Linear(4, 3), TrainingArguments("out", batch_eval_metrics=True, report_to=[]))
    >>> attach(trainer, multiclass_metrics(3, mode="stream"), "runs/trainer")
    """
    for sink in sinks:
        check(sink)
    trainer.compute_metrics = ComputeMetrics(metrics, select)
    trainer.remove_callback(_EvaluationLogger)
    trainer.add_callback(_EvaluationLogger(trainer, sinks, figures))


class _EvaluationLogger(TrainerCallback):
    def __init__(self, trainer: Trainer, sinks: tuple[Any, ...], figures: bool) -> None:
        self._trainer, self._compute_metrics = trainer, trainer.compute_metrics
        self._sinks, self._figures = sinks, figures
        self._logged_count = 0
        self._last_epochs: dict[str, int] = {}
        self._mlflow_run: object = None
        self._has_trained = False

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        metrics, saved = self._compute_metrics.metrics, state.stateful_callbacks.get(_STATE_KEY)
        if saved or self._has_trained:
            self._last_epochs = dict(saved["epochs"]) if saved else {}
        self._has_trained = True
        try:
            start_training_run(metrics, _decode_state(saved["state"]) if saved else None)
        except ValueError:  # The checkpoint has other metrics, which must not prevent the model from resuming.
            start_training_run(metrics, None)
        if any(isinstance(callback, MLflowCallback) for callback in self._trainer.callback_handler.callbacks):
            self._mlflow_run = mlflow.active_run()  # The trainer ends it with training, and predict() opens none.

    def on_prediction_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._compute_metrics.loader = kwargs["eval_dataloader"]

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, metrics: dict[str, float], **_: Any
    ) -> None:
        if self._logged_count == self._compute_metrics.evaluation_count:  # The data had no labels.
            return
        self._logged_count = self._compute_metrics.evaluation_count
        # Callbacks are not told the prefix. Of the keys with this suffix, the trainer adds its own last.
        runtime_key = next(key for key in reversed(metrics) if key.endswith("_runtime"))
        phase = runtime_key.removesuffix("_runtime")
        # The history survives a resume, but does not list predictions.
        earlier_count = sum(runtime_key in entry for entry in state.log_history) - 1
        epoch = self._last_epochs[phase] = max(earlier_count, self._last_epochs.get(phase, -1) + 1)
        runs = list(self._iterate_runs(args, state, control)) if state.is_world_process_zero else []
        container = self._compute_metrics.metrics
        container.log_to(
            runs, self._sinks, step=state.global_step, phase=phase, epoch=epoch, epoch_end=True, figures=self._figures
        )
        if self._trainer.is_in_train:
            encoded_state = _encode_state(save_state_without_data(container))
            state.stateful_callbacks[_STATE_KEY] = {"epochs": dict(self._last_epochs), "state": encoded_state}

    def on_predict(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, metrics: dict[str, float], **_: Any
    ) -> None:
        self.on_evaluate(args, state, control, metrics)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        flush()

    def _iterate_runs(self, args: TrainingArguments, state: TrainerState, control: TrainerControl) -> Iterator[object]:
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, WandbCallback):
                yield wandb.run
            elif isinstance(callback, MLflowCallback):
                yield mlflow.active_run() or self._mlflow_run
            elif isinstance(callback, TensorBoardCallback):
                if callback.tb_writer is None:  # It is closed with training, and logging reopens it.
                    callback.on_log(args, state, control, logs={})
                yield callback.tb_writer


def _encode_state(state: dict[str, Any]) -> str:
    torch.save(state, file := io.BytesIO())
    return base64.b64encode(file.getvalue()).decode()


def _decode_state(text: str) -> dict[str, Any]:
    return torch.load(io.BytesIO(base64.b64decode(text)), weights_only=True)


def _identify_loader_loop() -> object:
    """Return a value that changes when the trainer starts a loop over a loader, also after an exception ended one.

    Accelerate pushes a loader on a stack when a loop starts, and removes it only if the loop finishes.
    """
    state = GradientState()
    return len(state.dataloader_references), weakref.ref(state.active_dataloader) if state.in_dataloader else None


def _select_first_output(predictions: Any, labels: Any) -> tuple[Any, Any]:
    if isinstance(labels, tuple):
        raise ValueError(f"the model has {len(labels)} kinds of labels; pass select= to choose the input and target")
    return predictions[0] if isinstance(predictions, tuple) else predictions, labels


def _mask_padding(task: object, arguments: Any) -> Any:
    """Add a mask to ``(input, target)`` if `task` would count the trainer's padding label, as a regression does."""
    if not isinstance(task, Metrics) or isinstance(arguments, Mapping) or len(arguments) != 2:
        return arguments
    input, target = arguments
    settings = task._node.plan.task
    is_ignored = settings.kind != "regression" and settings.ignore_index == _PADDING_LABEL
    if is_ignored or not is_array(target):
        return arguments
    mask = target != _PADDING_LABEL
    return arguments if mask.all() else {"input": input, "target": target, "mask": mask}
