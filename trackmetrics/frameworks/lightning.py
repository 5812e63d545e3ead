"""Lightning: the module's steps update the containers, and a callback logs, resets and checkpoints them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import torch

from trackmetrics.containers.base import Container
from trackmetrics.frameworks.extras import require_extra
from trackmetrics.frameworks.operations import (
    compute_scalar_averages,
    discard_data,
    save_state_without_data,
    set_row_filter,
    start_training_run,
)
from trackmetrics.frameworks.padded_rows import LoaderBatch, select_unpadded_rows
from trackmetrics.frameworks.padding import has_padding, locate_padding, record_batches
from trackmetrics.frameworks.workers import WorkerStates
from trackmetrics.reporting.keys import join_key
from trackmetrics.sinks import check, flush

with require_extra("lightning", "lightning"):
    from lightning.fabric.utilities.data import sized_len
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.utilities import CombinedLoader

type PerLoader = Container | Sequence[Container] | Mapping[str, Container] | None
type Stage = Literal["train", "val", "test"]


class MetricsCallback(Callback):
    """Logs, resets and checkpoints containers that your ``*_step`` methods update.

    Training is logged every ``log_every_n_steps`` and each pass at its end, to the trainer's loggers and on their step
    axis. ``ModelCheckpoint`` and ``EarlyStopping`` can monitor ``"{phase}/{metric}/epoch"``, and ``validate`` and
    ``test`` return those keys. A container keeps its data until its next pass starts. The sanity check and the
    ``Tuner`` are not logged.

    Args:
        train: The container of the training steps.
        val, test: A container, or one for each loader in the loaders' order: a list gives the phases ``val/0``,
            ``val/1`` and so on, and a dict gives ``val/{name}``.
        sinks: Additional sinks.
        figures: Whether the end of a pass logs figures and tables.
        remove_padding: Whether to exclude the samples that a ``DistributedSampler`` repeats. An update whose rows
            cannot be assigned to the batch's samples then raises `ValueError`.

    >>> from lightning.pytorch.callbacks import EarlyStopping
    >>> from trackmetrics.frameworks.lightning import MetricsCallback
    >>> train, val = multiclass_metrics(10, mode="stream"), multiclass_metrics(10)
    >>> callbacks = [MetricsCallback(train, val), EarlyStopping("val/f1/epoch", mode="max")]
    """

    def __init__(
        self,
        train: Container | None = None,
        val: PerLoader = None,
        test: PerLoader = None,
        *,
        sinks: Any = (),
        figures: bool = True,
        remove_padding: bool = True,
    ) -> None:
        if not isinstance(train, Container | None):
            raise TypeError(f"train must be one container or None, got {type(train).__name__}")
        containers: dict[Stage, PerLoader] = {"train": train, "val": val, "test": test}
        self._phases = {stage: _create_phases(stage, value) for stage, value in containers.items()}
        container_ids = [id(phase.metrics) for phase in self._get_phases("train", "val", "test")]
        if not container_ids or len(set(container_ids)) < len(container_ids):
            raise ValueError("MetricsCallback needs at least one container, and a separate one for each use")
        self.sinks = list(sinks) if isinstance(sinks, list | tuple) else [sinks]
        for sink in self.sinks:
            check(sink)
        self.figures, self.remove_padding = figures, remove_padding
        self._monitored_values: dict[str, float] = {}
        self._loaded_state: dict[str, Any] = {}
        self._evaluation_results: list[tuple[dict[str, Any], dict[str, float]]] = []
        self._is_loader_resumable = False
        self._has_padding: dict[Stage, bool] = {}
        self._first_batch_index: int | None = None
        self._step = 0

    @property
    def state_key(self) -> str:
        return type(self).__qualname__ + repr({"phases": [phase.name for phase in self._get_phases("train", "val")]})

    def state_dict(self) -> dict[str, Any]:
        """Collective. A partial pass is saved only if its loader can resume, since others repeat their samples."""
        unfinished = [phase for phase in self._phases["train"] if phase.is_running and self._is_loader_resumable]
        states = {
            phase.name: phase.metrics.sync().state_dict() if phase in unfinished else phase.get_state_without_data()
            for phase in self._get_phases("train", "val")
        }
        return {"states": states, "unfinished": bool(unfinished), "monitored": dict(self._monitored_values)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """It takes effect when training starts, so that testing an old checkpoint does not roll the log back."""
        self._loaded_state = state_dict

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._loaded_state = {}
        strategy = trainer.strategy
        if self.remove_padding and "process_dataloader" not in vars(strategy):
            # No hook of a callback gets a loader between the injection of its sampler and its first iteration.
            strategy.process_dataloader = partial(_process_loader, strategy.process_dataloader)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        flush()
        launcher = trainer.strategy.launcher
        if hasattr(launcher, "get_extra_results"):  # ddp_fork, ddp_notebook or ddp_spawn.
            # The launching process calls no hook when its workers finish, but it unpickles their `trainer.state`.
            is_fork = launcher.is_interactive_compatible
            states = {
                id(phase.metrics) if is_fork else phase.id_before_pickling: phase.metrics.sync().state_dict()
                for phase in self._get_phases("train", "val", "test")
            }
            if trainer.local_rank == 0:
                earlier_states = getattr(trainer.state, "trackmetrics_states", ())  # Of other callbacks.
                trainer.state.trackmetrics_states = (*earlier_states, WorkerStates(states, stage == "fit"))

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        for phase in self._get_phases("train", "val", "test"):
            set_row_filter(phase.metrics, None)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        state, self._loaded_state = self._loaded_state, {}
        for phase in self._get_phases("train", "val"):
            phase.cancel()
            if state:
                phase.resume(state["states"][phase.name], is_running=state["unfinished"] and phase.name == "train")
            elif not trainer.global_step:  # Otherwise a second fit() continues the first.
                start_training_run(phase.metrics, None)
        self._monitored_values = {}
        self._set_monitored_values(trainer, state.get("monitored", {}))
        loaders = CombinedLoader(trainer.train_dataloader).flattened
        self._is_loader_resumable = all(hasattr(loader, "load_state_dict") for loader in loaders)
        self._first_batch_index, self._step = None, max(0, _count_steps(trainer) - 1)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._step = _count_steps(trainer)
        if self._first_batch_index is None:  # Not on_train_epoch_start, which Lightning skips after some resumes.
            # After a resume, batch_idx continues even if the loader starts again.
            self._first_batch_index = 0 if self._is_loader_resumable else batch_idx
            self._inspect_loaders("train", trainer.train_dataloader)
            for phase in self._phases["train"]:
                if not phase.is_running:
                    phase.start()
        self._start_batch("train", trainer.train_dataloader, batch, batch_idx - self._first_batch_index, None)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # The epoch ends here, since validation and checkpoints can come before on_train_epoch_end.
        if trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches:
            self._finish_pass("train", trainer)
        elif _count_steps(trainer) > self._step and trainer.log_every_n_steps:
            is_due = (self._step + 1) % trainer.log_every_n_steps == 0 or trainer.should_stop
            for phase in self._phases["train"] if is_due else ():
                self._log_phase(phase, trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finish_pass("train", trainer)
        self._first_batch_index = None

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_evaluation("val", trainer, trainer.val_dataloaders)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_evaluation("test", trainer, trainer.test_dataloaders)

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int | None = None,
    ) -> None:
        self._start_batch("val", trainer.val_dataloaders, batch, batch_idx, dataloader_idx)

    def on_test_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int | None = None,
    ) -> None:
        self._start_batch("test", trainer.test_dataloaders, batch, batch_idx, dataloader_idx)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            for phase in self._phases["val"]:
                phase.cancel()
        else:
            self._finish_evaluation("val", trainer, trainer.validate_loop._logged_outputs)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finish_evaluation("test", trainer, trainer.test_loop._logged_outputs)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Add to the results only now, when Lightning has logged them, so that no logger gets a value twice."""
        for result, values in self._evaluation_results:
            result |= _convert_to_tensors(values)
        self._evaluation_results = []

    on_test_end = on_validation_end

    def _get_phases(self, *stages: Stage) -> list[_Phase]:
        return [phase for stage in stages for phase in self._phases[stage]]

    def _start_evaluation(self, stage: Stage, trainer: Trainer, loaders: Any) -> None:
        if trainer.state.fn != "fit":
            self._step = _count_steps(trainer)
        self._inspect_loaders(stage, loaders)
        for phase in self._phases[stage]:
            phase.start()

    def _inspect_loaders(self, stage: Stage, loaders: Any) -> None:
        phases, loaders = self._phases[stage], CombinedLoader(loaders).flattened
        if len(phases) > 1 and len(phases) != len(loaders):
            raise ValueError(f"{stage} has {len(phases)} containers for {len(loaders)} loaders; pass one for each")
        self._has_padding[stage] = self.remove_padding and bool(phases) and any(map(has_padding, loaders))

    def _start_batch(self, stage: Stage, loaders: Any, batch: Any, batch_index: int, loader_index: int | None) -> None:
        """`loader_index` is ``None`` if `batch` combines those of all `loaders`."""
        if not self._has_padding[stage]:
            return
        phases, parts = self._phases[stage], _split_batch(loaders, batch)
        if loader_index is not None or (len(parts) == 1 and parts[0][0] is loaders):
            parts = [(parts[loader_index or 0][0], () if batch is None else batch)]
        batches = [_describe_batch(loader, data, batch_index) for loader, data in parts]
        for index, phase in enumerate(phases):
            own = [batches[index]] if 1 < len(phases) == len(batches) else batches
            present = [one for one in own if one is not None]
            is_padded = any(one.padding for one in present)
            set_row_filter(phase.metrics, partial(select_unpadded_rows, present) if is_padded else None)

    def _finish_evaluation(self, stage: Stage, trainer: Trainer, results_by_loader: list[dict[str, Any]]) -> None:
        values_by_phase = self._finish_pass(stage, trainer)
        if len(values_by_phase) == len(results_by_loader):
            self._evaluation_results = list(zip(results_by_loader, values_by_phase))
        else:
            self._evaluation_results = [(result, values) for result in results_by_loader for values in values_by_phase]

    def _finish_pass(self, stage: Stage, trainer: Trainer) -> list[dict[str, float]]:
        """Log the end of each running phase, and return its scalar values by logged key."""
        values_by_phase = []
        for phase in self._phases[stage]:
            if phase.is_running:
                self._log_phase(phase, trainer, epoch_end=True)
                phase.finish()
                averages = compute_scalar_averages(phase.metrics)
                values_by_phase.append({join_key(phase.name, key, "epoch"): value for key, value in averages.items()})
                self._set_monitored_values(trainer, values_by_phase[-1])
        return values_by_phase

    def _log_phase(self, phase: _Phase, trainer: Trainer, epoch_end: bool = False) -> None:
        phase.metrics.log_to(
            trainer.loggers,
            self.sinks,
            step=self._step,
            phase=phase.name,
            epoch=trainer.current_epoch,
            epoch_end=epoch_end,
            figures=self.figures,
        )

    def _set_monitored_values(self, trainer: Trainer, values: Mapping[str, float]) -> None:
        self._monitored_values |= values
        trainer.callback_metrics.update(_convert_to_tensors(values))


class _Phase:
    """A container, and the state of its current pass."""

    def __init__(self, name: str, metrics: object) -> None:
        if not isinstance(metrics, Container):
            raise TypeError(f"{name} must be a container such as multiclass_metrics(10), got {type(metrics).__name__}")
        self.name, self.metrics, self.is_running = name, metrics, False
        self.id_before_pickling = 0
        self._state_at_start: dict[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"id_before_pickling": id(self.metrics)}

    def start(self) -> None:
        discard_data(self.metrics)  # The Tuner runs the module's steps without callbacks.
        self._state_at_start, self.is_running = self.get_state_without_data(), True

    def resume(self, state: dict[str, Any], is_running: bool) -> None:
        start_training_run(self.metrics, state)
        self._state_at_start, self.is_running = state, is_running

    def finish(self) -> None:
        set_row_filter(self.metrics, None)
        self._state_at_start, self.is_running = {}, False

    def cancel(self) -> None:
        if self.is_running:
            discard_data(self.metrics)
            self.finish()

    def get_state_without_data(self) -> dict[str, Any]:
        """Return the position in the log, as it was before the current pass."""
        return self._state_at_start if self.is_running else save_state_without_data(self.metrics)


def _process_loader(process_dataloader: Callable[[Any], Any], loader: Any) -> Any:
    return process_dataloader(record_batches(loader))


def _split_batch(loaders: Any, batch: Any) -> list[tuple[Any, Any]]:
    """Pair each of the nested `loaders` with its part of `batch`, or with ``()`` if a hook has restructured that."""
    if isinstance(loaders, Mapping):
        parts = [batch.get(name, ()) if isinstance(batch, Mapping) else () for name in loaders]
        loaders = list(loaders.values())
    elif isinstance(loaders, list | tuple):
        parts = list(batch) if isinstance(batch, list | tuple) and len(batch) == len(loaders) else [()] * len(loaders)
    else:
        return [(loaders, batch)]
    return [pair for loader, part in zip(loaders, parts) for pair in _split_batch(loader, part)]


def _describe_batch(loader: Any, data: Any, batch_index: int) -> LoaderBatch | None:
    """Of combined loaders, a shorter one either starts again or gives ``None``."""
    if data is None:
        return None
    padding = locate_padding(loader) if has_padding(loader) else None
    if padding and batch_index > padding.batch_index:
        batch_index %= sized_len(loader) or batch_index + 1
    return LoaderBatch(data, padding if padding and padding.batch_index == batch_index else None)


def _create_phases(stage: Stage, containers: PerLoader) -> list[_Phase]:
    if isinstance(containers, Mapping | list | tuple):
        items = containers.items() if isinstance(containers, Mapping) else enumerate(containers)
        return [_Phase(f"{stage}/{name}", metrics) for name, metrics in items]
    return [] if containers is None else [_Phase(stage, containers)]


def _count_steps(trainer: Trainer) -> int:
    """Count the batches that have ended an accumulation cycle, which is the step axis of Lightning's loggers.

    With manual optimization every batch ends one, whereas ``global_step`` counts the steps of all optimizers.
    """
    if trainer.lightning_module.automatic_optimization:
        return trainer.global_step
    return trainer.fit_loop.epoch_loop.batch_progress.total.processed


def _convert_to_tensors(values: Mapping[str, float]) -> dict[str, torch.Tensor]:
    return {key: torch.tensor(value, dtype=torch.float64) for key, value in values.items()}
