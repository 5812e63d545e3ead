"""The Hugging Face Trainer."""

import os
from unittest import mock

import mlflow
import pytest
import torch
from sklearn import metrics as sk
from transformers import BertConfig, BertForTokenClassification, Trainer, TrainingArguments

import trackmetrics as tm
from tests.frameworks.expected import assert_logged, compute_expected_scores
from tests.frameworks.launcher import set_launcher_environment
from tests.frameworks.test_accelerate import SizedStream, Stream
from tests.helpers import RecordingSink, assert_close, compute_expected_defaults, generate_batch, make_metrics
from tests.trackers import Folder, get_mlflow_uri, open_tracker
from trackmetrics import functional as F
from trackmetrics.frameworks.huggingface import attach

BATCH = generate_batch("multiclass", 32)


def train_tagger(output_directory, *sinks, **options):
    """Train a tiny tagger. Returns its last evaluation's values, logits and labels."""
    torch.manual_seed(0)
    tokens, present = torch.randint(1, 50, (21, 6)), torch.arange(6) < torch.randint(2, 7, (21, 1))
    tags = torch.where(present, tokens % 3, -100)
    rows = [{"input_ids": i, "attention_mask": m, "labels": t} for i, m, t in zip(tokens, present.long(), tags)]
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    model = BertForTokenClassification(BertConfig(vocab_size=50, num_labels=3, **sizes))
    defaults = {"num_train_epochs": 2, "eval_strategy": "epoch", "save_strategy": "no", "logging_steps": 1}
    defaults |= {"use_cpu": True, "disable_tqdm": True, "report_to": [], "batch_eval_metrics": True}
    trainer = Trainer(
        model, TrainingArguments(output_directory, **defaults | options), train_dataset=rows, eval_dataset=rows
    )
    attach(trainer, tm.multiclass_metrics(3), *sinks, figures=bool(options.get("report_to")))
    trainer.train()
    last = next(entry for entry in reversed(trainer.state.log_history) if "eval_f1" in entry)
    return last, model.eval()(tokens, present).logits.detach(), tags


@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_evaluations_are_logged_to_the_active_run(name, tmp_path):
    with set_launcher_environment(), open_tracker(name, tmp_path) as tracker:
        if name == "mlflow":
            os.environ.update(MLFLOW_TRACKING_URI=get_mlflow_uri(), MLFLOW_RUN_ID=tracker.run_id)
        last, logits, tags = train_tagger(tmp_path, report_to=name)
    assert_logged(tracker, "eval", logits, tags)
    assert last["eval_f1"] == pytest.approx(compute_expected_scores(logits, tags)["f1"])
    assert "eval/confusion_matrix" in tracker.list_artifacts()
    assert tracker.sum_terms("terms/eval/acc/den") == 2 * (tags >= 0).sum()
    if name == "wandb":
        assert sum("train/loss" in row for row in tracker.rows) == 6


def train_tagger_on_rank(rank, size, output_directory, options):
    with set_launcher_environment(rank, size):
        return train_tagger(output_directory, output_directory / "log", **options)


@pytest.mark.parametrize(
    "options", [{"batch_eval_metrics": False}, {"batch_eval_metrics": False, "eval_do_concat_batches": False}]
)
def test_evaluations_without_batch_eval_metrics(options, tmp_path):
    _, logits, tags = train_tagger_on_rank(0, 1, tmp_path, options)
    assert_close(tm.replay(tmp_path / "log", phase="eval", epoch=1), compute_expected_scores(logits, tags), 1e-6)


def test_the_trainer_on_two_ranks(jobs, tmp_path):
    for last, logits, tags in jobs(2).run(train_tagger_on_rank, tmp_path, {}):
        assert last["eval_acc"] == compute_expected_scores(logits, tags)["acc"]
    assert_close(tm.replay(tmp_path / "log", phase="eval"), compute_expected_scores(logits, tags), 1e-6)


class Identity(torch.nn.Module):
    """Its logits are its inputs, so that every evaluation's values are known."""

    def __init__(self):
        super().__init__()
        self.weight, self.calls_until_error = torch.nn.Parameter(torch.ones(1)), -1

    def forward(self, scores, labels):
        self.calls_until_error -= 1
        if self.calls_until_error == 0:
            raise torch.OutOfMemoryError("simulated")
        return {"loss": self.weight.square().sum(), "logits": scores}


def make_dataset(scores, labels):
    return [{"scores": row, "labels": label} for row, label in zip(scores, labels)]


def make_trainer(output_directory, dataset, **options):
    defaults = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no", "num_train_epochs": 1}
    arguments = TrainingArguments(output_directory, **defaults | options)
    return Trainer(Identity(), arguments, train_dataset=dataset, eval_dataset=dataset)


def evaluate_tokens(rank, size, output_directory, dataset_class, options):
    """Return the results of 11 and then 16 sequences of 5 tokens, which `select` flattens."""
    with set_launcher_environment(rank, size):
        trainer = make_trainer(output_directory, None, per_device_eval_batch_size=4, **options)
        attach(
            trainer,
            metrics := make_metrics("multiclass"),
            select=lambda scores, labels: (scores.reshape(-1, scores.shape[-1]), labels.reshape(-1)),
            figures=False,
        )
        results = []
        for sample_count in (11, 16):
            tensors = (tensor.unflatten(0, (-1, 5)) for tensor in generate_batch("multiclass", 5 * sample_count))
            trainer.evaluate(dataset_class(make_dataset(*tensors)))
            results.append((metrics.avg, metrics.count))
        return results


@pytest.mark.parametrize("options", [{"batch_eval_metrics": True}, {}, {"eval_do_concat_batches": False}], ids=str)
@pytest.mark.parametrize(
    ("dataset_class", "dispatches"), [(list, False), (Stream, True), (Stream, False), (SizedStream, False)]
)
def test_repeated_samples_are_not_counted(jobs, dataset_class, dispatches, options, tmp_path):
    options = options | {"accelerator_config": {"dispatch_batches": dispatches}}
    for (average, count), expected_count in zip(
        jobs(2).run(evaluate_tokens, tmp_path, dataset_class, options)[0], (55, 80)
    ):
        assert count == expected_count
        assert_close(average, compute_expected_defaults("multiclass", *generate_batch("multiclass", count)))


@pytest.fixture
def single_process():
    with set_launcher_environment():
        yield


def evaluate_after_exception(rank, size, output_directory, reuses_loader):
    with set_launcher_environment(rank, size):
        trainer = make_trainer(
            output_directory, make_dataset(*BATCH), batch_eval_metrics=True, per_device_eval_batch_size=4
        )
        if reuses_loader:  # As with dataloader_persistent_workers=True.
            loader = trainer.get_eval_dataloader()
            trainer.get_eval_dataloader = lambda dataset: loader
        attach(trainer, metrics := make_metrics("multiclass"), sink := RecordingSink(), figures=False)
        trainer.model.calls_until_error = 3
        with pytest.raises(torch.OutOfMemoryError):
            trainer.evaluate()
        result = trainer.evaluate()
        tm.sinks.flush()
        return result["eval_acc"], metrics.count, sink.sum_values("terms/eval/acc/den")


@pytest.mark.parametrize("reuses_loader", [False, True])
def test_an_evaluation_that_an_exception_ended_is_discarded(jobs, reuses_loader, tmp_path):
    accuracy = compute_expected_scores(*BATCH)["acc"]
    results = jobs(2).run(evaluate_after_exception, tmp_path, reuses_loader)
    assert results == [(accuracy, 32, 32), (accuracy, 32, 0)]


def evaluate_regression(rank, size, output_directory, dataset, batch_eval_metrics, is_multitask):
    with set_launcher_environment(rank, size):
        trainer = make_trainer(output_directory, dataset, batch_eval_metrics=batch_eval_metrics)
        metrics = tm.regression_metrics()
        if is_multitask:
            attach(trainer, tm.MultiTaskMetrics(a=metrics), select=lambda *pair: {"a": pair})
        else:
            attach(trainer, metrics)
        return trainer.evaluate()["eval_a/mse" if is_multitask else "eval_mse"], metrics.count


@pytest.mark.parametrize("batch_eval_metrics", [False, True])
@pytest.mark.parametrize("is_multitask", [False, True])
def test_regression_labels_padded_with_minus_100_do_not_count(jobs, batch_eval_metrics, is_multitask, tmp_path):
    scores, labels = torch.randn(2, 12, 5, generator=torch.Generator().manual_seed(0))
    is_label = torch.arange(5) <= torch.arange(12)[:, None] % 5
    dataset = make_dataset(scores.numpy(), labels.where(is_label, -100).numpy())
    for error, count in jobs(2).run(evaluate_regression, tmp_path, dataset, batch_eval_metrics, is_multitask):
        assert error == pytest.approx(sk.mean_squared_error(labels[is_label], scores[is_label]))
        assert count == is_label.sum()


def train_and_predict(rank, size, output_directory):
    with set_launcher_environment(rank, size), mock.patch.dict(os.environ):
        os.environ["TENSORBOARD_LOGGING_DIR"] = str(output_directory / "tensorboard")
        trainer = make_trainer(output_directory, make_dataset(*BATCH), report_to=["tensorboard"])
        attach(trainer, make_metrics("multiclass"), figures=False)
        trainer.train()
        trainer.predict(make_dataset(*BATCH))
        tm.sinks.flush()


def test_predict_after_train_is_logged_on_two_ranks(jobs, tmp_path):
    jobs(2).run(train_and_predict, tmp_path)
    assert_logged(open_tracker("tensorboard", tmp_path), "test", *BATCH)


@pytest.mark.usefixtures("single_process")
def test_predict_after_train_is_logged_to_the_runs_of_the_training(tmp_path):
    with open_tracker("mlflow", tmp_path) as mlflow_tracker:
        os.environ.update(MLFLOW_TRACKING_URI=get_mlflow_uri(), MLFLOW_RUN_ID=mlflow_tracker.run_id)
        os.environ["TENSORBOARD_LOGGING_DIR"] = str(tmp_path / "tensorboard")
        trainer = make_trainer(tmp_path, make_dataset(*BATCH), report_to=["tensorboard", "mlflow"])
        attach(trainer, make_metrics("multiclass"), figures=False)
        trainer.train()
        assert mlflow.active_run() is None
        trainer.predict(make_dataset(*BATCH))
    assert_logged(mlflow_tracker, "test", *BATCH)
    assert_logged(open_tracker("tensorboard", tmp_path), "test", *BATCH)


@pytest.mark.usefixtures("single_process")
def test_each_evaluation_dataset_has_its_own_phase(tmp_path):
    dataset = make_dataset(*BATCH)
    attach(trainer := make_trainer(tmp_path, dataset), make_metrics("multiclass"), tmp_path / "log", figures=False)
    trainer.evaluate({"a": dataset, "b": dataset[:20]})
    for phase, count in [("eval_a", 32), ("eval_b", 20)]:
        expected = compute_expected_scores(*(tensor[:count] for tensor in BATCH))
        assert_close(tm.replay(tmp_path / "log", phase=phase), expected, 1e-6)


def train_with_accuracies(rank, size, output_directory, accuracies, checkpoint_step=None, metrics=None, **options):
    """Train with one evaluation per step, whose accuracy is that step's item of `accuracies`."""
    with set_launcher_environment(rank, size):
        options |= {"max_steps": len(accuracies), "eval_strategy": "steps", "eval_steps": 1}
        dataset = make_dataset(torch.zeros(4, 2), [1] * 4)
        trainer = make_trainer(output_directory, dataset, save_strategy="steps", save_steps=1, **options)

        def select(predictions, labels):
            return (torch.arange(4) < 4 * accuracies[trainer.state.global_step - 1]).long(), labels

        metrics = tm.binary_metrics(F.Accuracy()) if metrics is None else metrics
        attach(trainer, metrics, output_directory / "log", select=select, figures=False)
        trainer.train(resume_from_checkpoint=checkpoint_step and f"{output_directory}/checkpoint-{checkpoint_step}")


def read_last_summary(log_directory):
    return max((line for line in Folder(log_directory).read_lines() if line["summary"]), key=lambda line: line["time"])[
        "summary"
    ]


@pytest.mark.parametrize("checkpoint_step", [2, 3])
def test_a_resume_in_other_processes_keeps_the_best_value_and_counts_each_evaluation_once(
    jobs, checkpoint_step, tmp_path
):
    jobs(2).run(train_with_accuracies, tmp_path, [0.75, 0.25, 0.5])
    train_with_accuracies(0, 1, tmp_path, [0.75, 0.25, 0.5, 0.25], checkpoint_step)
    assert read_last_summary(tmp_path / "log") == {
        "eval/acc/epoch": 0.25,
        "eval/acc/best": 0.75,
        "eval/acc/best_epoch": 0,
    }
    assert Folder(tmp_path / "log").sum_terms("terms/eval/acc/den") == 16
    assert [tm.replay(tmp_path / "log", epoch=epoch).acc for epoch in range(4)] == [0.75, 0.25, 0.5, 0.25]


def test_a_resume_with_other_metrics_trains(tmp_path):
    train_with_accuracies(0, 1, tmp_path, [0.75])
    train_with_accuracies(0, 1, tmp_path, [0.75, 0.5], 1, tm.binary_metrics(F.Recall()))
    assert read_last_summary(tmp_path / "log")["eval/recall/epoch"] == 0.5


def run_trials(rank, size, output_directory):
    metrics = tm.binary_metrics(F.Accuracy())
    for accuracies in ([0.5, 1], [0.5, 0.25]):
        train_with_accuracies(rank, size, output_directory, accuracies, metrics=metrics)


def test_each_trial_has_its_own_best_value_in_a_shared_sink(jobs, tmp_path):
    jobs(2).run(run_trials, tmp_path)
    assert read_last_summary(tmp_path / "log") == {
        "eval/acc/epoch": 0.25,
        "eval/acc/best": 0.5,
        "eval/acc/best_epoch": 0,
    }
