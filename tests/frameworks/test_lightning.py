"""The Lightning callback, and containers under Fabric."""

import os
from unittest import mock

import lightning
import pytest
import torch
from lightning.pytorch import loggers
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import trackmetrics as tm
from tests.frameworks.expected import assert_logged
from tests.helpers import RecordingSink, assert_close, compute_expected_defaults, generate_batch, make_metrics
from tests.ranks.job import Job
from tests.trackers import Folder, get_mlflow_uri, open_tracker
from trackmetrics.frameworks.lightning import MetricsCallback

TRAIN, VAL = generate_batch("multiclass", 47, 1), generate_batch("multiclass", 31, 2)
EXPECTED_TRAIN, EXPECTED_VAL = (compute_expected_defaults("multiclass", *data) for data in (TRAIN, VAL))


class Model(lightning.LightningModule):
    """Its logits are its inputs, so that every epoch's values are known."""

    def __init__(self, **containers):
        super().__init__()
        self.weight, self.lr = torch.nn.Parameter(torch.ones(())), 0.1
        self.metrics = {stage: make_metrics("multiclass") for stage in ("val", "test")}
        self.metrics |= {"train": make_metrics("multiclass", mode="stream")} | containers

    def training_step(self, batch):
        self.metrics["train"].update(*batch)
        self.log("own", 1.0)
        return self.weight**2

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        metrics = self.metrics["val"]
        (metrics[dataloader_idx] if isinstance(metrics, list) else metrics).update(*batch)

    def test_step(self, batch):
        self.metrics["test"].update(*batch)
        self.log("own", 1.0)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def make_loader(data, rank=None, world_size=2, **options):
    dataset = TensorDataset(*data)
    sampler = None if rank is None else DistributedSampler(dataset, world_size, rank, shuffle=False)
    return DataLoader(dataset, sampler=sampler, **{"batch_size": 8} | options)


def make_trainer(model, output_directory, sinks=(), callbacks=(), **options):
    defaults = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": bool(callbacks)}
    defaults |= {"max_epochs": 2, "log_every_n_steps": 2, "logger": False, "accelerator": "cpu"}
    callbacks = [MetricsCallback(**model.metrics, sinks=sinks, figures=False), *callbacks]
    return lightning.Trainer(callbacks=callbacks, default_root_dir=output_directory, **defaults | options)


def fit_model(output_directory, sinks=(), callbacks=(), model=None, checkpoint_path=None, **options):
    model = model or Model()
    trainer = make_trainer(model, output_directory, sinks, callbacks, **options)
    trainer.fit(model, make_loader(TRAIN), make_loader(VAL), ckpt_path=checkpoint_path)
    return trainer


@pytest.mark.parametrize("name", ["wandb", "mlflow", "tensorboard"])
def test_the_trainers_loggers_receive_every_epoch_on_their_step_axis(name, tmp_path):
    with open_tracker(name, tmp_path) as tracker:
        logger = {
            "wandb": lambda: loggers.WandbLogger(experiment=tracker.target),
            "mlflow": lambda: loggers.MLFlowLogger(tracking_uri=get_mlflow_uri(), run_id=tracker.run_id),
            "tensorboard": lambda: loggers.TensorBoardLogger(tracker.source, "", ""),
        }[name]()
        fit_model(tmp_path, logger=logger)
    assert_logged(tracker, "train", *TRAIN)
    assert_logged(tracker, "val", *VAL)
    assert tracker.sum_terms("terms/train/acc/den") == 2 * 47
    assert tracker.sum_terms("terms/val/acc/den") == 2 * 31  # Without the sanity check.
    if name == "wandb":
        own_steps = [row["trainer/global_step"] for row in tracker.rows if "own" in row]
    else:
        own_steps = [step for step, _ in tracker.read_scalars("own")]
    assert own_steps == [step for step, _ in tracker.read_scalars("train/acc/avg")] == [1, 3, 5, 7, 9, 11]
    assert_close(tm.replay(tracker.source, phase="val", epoch=0), EXPECTED_VAL)


class ModelWithEpochValues(Model):
    def on_validation_epoch_end(self):
        self.log("own_validation", 1.0)


class ModelWithTwoOptimizers(ModelWithEpochValues):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(super().training_step(batch))
        for optimizer in self.optimizers():
            optimizer.step()

    def configure_optimizers(self):
        return [super().configure_optimizers(), super().configure_optimizers()]


@pytest.mark.parametrize(
    ("model_class", "options"),
    [
        (ModelWithEpochValues, {"accumulate_grad_batches": 4, "val_check_interval": 3, "log_every_n_steps": 1}),
        (ModelWithEpochValues, {"accumulate_grad_batches": 2, "log_every_n_steps": 3}),
        (ModelWithTwoOptimizers, {"val_check_interval": 4}),
    ],
)
def test_steps_equal_those_of_self_log(model_class, options, tmp_path):
    with open_tracker("tensorboard", tmp_path) as tracker:
        model = model_class()
        trainer = fit_model(tmp_path, model=model, logger=loggers.TensorBoardLogger(tracker.source, "", ""), **options)
        trainer.validate(model, make_loader(VAL), verbose=False)
    for own_key, key in [("own", "train/acc/avg"), ("own_validation", "val/acc/epoch")]:
        steps, own_steps = (sorted(step for step, _ in tracker.read_scalars(name)) for name in (key, own_key))
        assert steps == own_steps != []


def test_epoch_values_can_be_monitored(tmp_path):
    best = ModelCheckpoint(monitor="val/f1/epoch", mode="max")
    trainer = fit_model(tmp_path, callbacks=[best, EarlyStopping("val/f1/epoch", patience=2, mode="max")], max_epochs=9)
    assert trainer.current_epoch == 3
    assert best.best_model_score == pytest.approx(EXPECTED_VAL["f1"])


def test_validate_and_test_return_the_values_of_each_loader_and_log_them_once(tmp_path):
    model = Model(val=[make_metrics("multiclass"), make_metrics("multiclass")])
    with open_tracker("tensorboard", tmp_path) as tracker:
        trainer = make_trainer(model, tmp_path, logger=loggers.TensorBoardLogger(tracker.source, "", ""))
        results = trainer.validate(model, [make_loader(VAL), make_loader(TRAIN)], verbose=False)
        results += trainer.test(model, make_loader(VAL), verbose=False)
    assert results[-1].pop("own") == 1
    assert results == [
        pytest.approx({f"{phase}/{name}/epoch": value for name, value in expected.items()})
        for phase, expected in [("val/0", EXPECTED_VAL), ("val/1", EXPECTED_TRAIN), ("test", EXPECTED_VAL)]
    ]
    assert len(tracker.read_scalars("test/acc/epoch")) == len(tracker.read_scalars("val/1/acc/epoch")) == 1


def test_the_steps_of_the_learning_rate_finder_are_not_logged(tmp_path):
    model, sink = Model(), RecordingSink()
    trainer = make_trainer(model, tmp_path, sink, max_epochs=1)
    Tuner(trainer).lr_find(model, make_loader(TRAIN), make_loader(VAL), num_training=15, early_stop_threshold=None)
    trainer.fit(model, make_loader(TRAIN), make_loader(VAL))
    assert (sink.sum_values("terms/train/acc/den"), sink.sum_values("terms/val/acc/den")) == (47, 31)


@pytest.mark.parametrize("step", [4, 6])
def test_a_resumed_run_counts_each_sample_once(step, tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=step, save_top_k=-1)
    fit_model(tmp_path, tmp_path / "log", [saver], max_epochs=1)
    fit_model(tmp_path, tmp_path / "log", checkpoint_path=tmp_path / f"step={step}.ckpt", max_epochs=3)
    for epoch in (1, 2):
        assert_close(tm.replay(tmp_path / "log", phase="train", epoch=epoch), EXPECTED_TRAIN)
        assert_close(tm.replay(tmp_path / "log", phase="val", epoch=epoch), EXPECTED_VAL)


def test_accumulation_and_validation_within_an_epoch(tmp_path):
    sink = RecordingSink()
    trainer = fit_model(tmp_path, sink, accumulate_grad_batches=2, val_check_interval=3, max_epochs=1)
    trainer.test(trainer.lightning_module, make_loader(TRAIN), verbose=False)
    for phase, passes in [("train", [EXPECTED_TRAIN]), ("val", [EXPECTED_VAL] * 2), ("test", [EXPECTED_TRAIN])]:
        assert [value for _, value in sink.get_points(f"{phase}/acc/epoch")] == [values["acc"] for values in passes]


@pytest.mark.parametrize("options", [{}, {"batch_size": 5}, {"batch_size": 1}, {"batch_size": 5, "drop_last": True}])
@pytest.mark.parametrize("has_container_per_loader", [False, True])
def test_padding_is_removed_from_each_of_several_loaders(options, has_container_per_loader, tmp_path):
    """The last of two ranks has 15 of 31 samples and 23 of 47, and one repeated sample of each."""
    containers = [make_metrics("multiclass") for _ in range(1 + has_container_per_loader)]
    model = Model(val=containers if has_container_per_loader else containers[0])
    loaders = [make_loader(data, rank=1, **options) for data in (VAL, TRAIN)]
    make_trainer(model, tmp_path).validate(model, loaders, verbose=False)
    expected_counts = [15, 20 if options.get("drop_last") else 23]
    assert [metrics.count for metrics in containers] == (
        expected_counts if has_container_per_loader else [sum(expected_counts)]
    )


class ExternalLauncher(LightningEnvironment):
    creates_processes_externally = True

    def teardown(self):
        pass


def fit_on_rank(rank, size, output_directory):
    with mock.patch.dict(os.environ, LOCAL_RANK=str(rank)):
        best = ModelCheckpoint(output_directory, monitor="val/acc/epoch", mode="max")
        logger, strategy = (
            loggers.TensorBoardLogger(output_directory, "", ""),
            DDPStrategy(None, None, ExternalLauncher()),
        )
        fit_model(output_directory, (), [best], logger=logger, devices=size, strategy=strategy)
        return best.best_model_score.item()


def test_two_ranks_log_each_sample_once(jobs, tmp_path):
    tracker = open_tracker("tensorboard", tmp_path)
    assert jobs(2).run(fit_on_rank, tracker.source) == [EXPECTED_VAL["acc"]] * 2
    assert_logged(tracker, "train", *TRAIN)
    assert_logged(tracker, "val", *VAL)
    assert tracker.sum_terms("terms/val/acc/den") == 2 * 31


def tune_fit_and_evaluate(rank, size, output_directory):
    with mock.patch.dict(os.environ, LOCAL_RANK=str(rank)):
        model, options = Model(), {"devices": size, "strategy": DDPStrategy(None, None, ExternalLauncher())}
        trainer = make_trainer(
            model, output_directory, output_directory / "log", max_epochs=1, val_check_interval=1, **options
        )
        Tuner(trainer).lr_find(model, make_loader(TRAIN), make_loader(VAL), num_training=15, early_stop_threshold=None)
        trainer.fit(model, make_loader(TRAIN), make_loader(VAL))
        return trainer.validate(model, make_loader(TRAIN), verbose=False), trainer.test(
            model, make_loader(VAL), verbose=False
        )


def test_the_tuner_repeated_validation_and_returned_values_on_two_ranks(jobs, tmp_path):
    for (val_result,), (test_result,) in jobs(2).run(tune_fit_and_evaluate, tmp_path):
        assert (val_result["val/f1/epoch"], test_result["test/f1/epoch"]) == pytest.approx(
            (EXPECTED_TRAIN["f1"], EXPECTED_VAL["f1"])
        )
    log = Folder(tmp_path / "log")
    assert (log.sum_terms("terms/train/acc/den"), log.sum_terms("terms/val/acc/den")) == (47, 3 * 31 + 47)
    for step in range(3):
        assert tm.replay(tmp_path / "log", phase="val", steps=(step, step)).f1 == pytest.approx(EXPECTED_VAL["f1"])


class ModelWithOwnCallback(Model):
    def configure_callbacks(self):
        return MetricsCallback(**self.metrics, figures=False)


def launch_workers(rank, size, output_directory, strategy):
    if strategy == "ddp_fork":  # Its callback exists only in the workers.
        model = ModelWithOwnCallback()
        trainer = lightning.Trainer(
            accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, default_root_dir=output_directory
        )
    else:
        model = Model()
        trainer = make_trainer(model, output_directory, devices=2, strategy=strategy, max_epochs=1)
    trainer.fit(model, make_loader(TRAIN), make_loader(VAL))
    return [(model.metrics[stage].count, model.metrics[stage].avg) for stage in ("train", "val")]


@pytest.mark.parametrize("strategy", ["ddp_fork", "ddp_spawn"])
def test_containers_can_be_read_in_the_launching_process_after_fit(strategy, tmp_path):
    with Job(1, backend=None) as job:
        ((train_count, train_average), (val_count, val_average)) = job.run(launch_workers, tmp_path, strategy)[0]
    assert (train_count, val_count) == (47, 31)
    assert_close(train_average, EXPECTED_TRAIN)
    assert_close(val_average, EXPECTED_VAL)


def run_fabric(rank, size, output_directory):
    with mock.patch.dict(os.environ, LOCAL_RANK=str(rank)):
        logger = lightning.fabric.loggers.TensorBoardLogger(output_directory, "", "")
        fabric = lightning.Fabric(
            accelerator="cpu", strategy="ddp", devices=size, plugins=ExternalLauncher(), loggers=logger
        )
        fabric.launch()
        loader = fabric.setup_dataloaders(make_loader(VAL))
        metrics, resumed = make_metrics("multiclass", sampler=loader.sampler), make_metrics("multiclass")
        for batch in loader:
            metrics.update(*batch)
        metrics.log_to(fabric.loggers, phase="val", epoch_end=True, figures=False)
        fabric.save(output_directory / "fabric.ckpt", {"metrics": metrics.sync()})
        fabric.load(output_directory / "fabric.ckpt", {"metrics": resumed})
        tm.sinks.flush()
        logger.finalize("success")
        return resumed.sync().count


def test_fabric_loggers_samplers_and_checkpoints_need_no_adapter(jobs, tmp_path):
    tracker = open_tracker("tensorboard", tmp_path)
    assert jobs(2).run(run_fabric, tracker.source) == [31, 31]
    assert_logged(tracker, "val", *VAL)


class ImprovingModel(Model):
    """Validation pass i has i + 1 correct predictions of 4, less `handicap`."""

    def __init__(self):
        super().__init__(val=tm.binary_metrics())
        self.pass_count = self.handicap = 0

    def validation_step(self, batch, batch_idx):
        if batch_idx == 0:
            self.pass_count += 1
            self.metrics["val"].update((torch.arange(4) < self.pass_count - self.handicap).long(), [1] * 4)


def test_each_validation_pass_of_an_epoch_replays(tmp_path):
    fit_model(tmp_path, tmp_path, model=ImprovingModel(), val_check_interval=2, max_epochs=1, num_sanity_val_steps=0)
    assert [tm.replay(tmp_path, phase="val", steps=(step, step)).acc for step in (1, 3, 5)] == [0.25, 0.5, 0.75]


def test_a_second_trial_with_the_same_containers_has_its_own_best_value(tmp_path):
    model, sink = ImprovingModel(), RecordingSink()
    for model.handicap, expected_best in [(0, 0.5), (3, 0.25)]:
        fit_model(tmp_path, sink, model=model, num_sanity_val_steps=0)
        assert sink.get_summary()["val/acc/best"] == expected_best


class ResumableLoader:
    def __init__(self):
        self.batches, self.position = list(make_loader(TRAIN)), 0

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        self.position %= len(self)
        while self.position < len(self):
            self.position += 1
            yield self.batches[self.position - 1]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def test_a_resumable_loader_completes_the_interrupted_epoch(tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1)
    for callbacks, path in [([saver], None), ([], tmp_path / "step=3.ckpt")]:
        trainer = make_trainer(
            model := Model(), tmp_path, tmp_path / "log", callbacks, max_epochs=1, limit_val_batches=0
        )
        trainer.fit(model, ResumableLoader(), ckpt_path=path)
    assert_close(model.metrics["train"].avg, EXPECTED_TRAIN)
    assert Folder(tmp_path / "log").sum_terms("terms/train/acc/den") == 47
