"""The sample that a ``DistributedSampler`` repeats, under Lightning on real processes."""

import itertools
import os
import random
from unittest import mock

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, TensorDataset

from tests.frameworks.test_lightning import ExternalLauncher, Model, make_trainer
from tests.helpers import assert_close, compute_expected_defaults, generate_batch
from trackmetrics.frameworks.padded_rows import LoaderBatch, select_unpadded_rows
from trackmetrics.frameworks.padding import PaddedBatch

TOKEN_COUNT = 5


def generate_sequences(sample_count):
    """Return scores, labels with -100 after each sequence's end, and the attention mask."""
    scores, labels = (
        part.unflatten(0, (-1, TOKEN_COUNT)) for part in generate_batch("multiclass", sample_count * TOKEN_COUNT)
    )
    is_present = torch.arange(TOKEN_COUNT) < 2 + torch.arange(sample_count)[:, None] % 4
    return scores, labels.masked_fill(~is_present, -100), is_present.long()


def flatten_tokens(scores, labels, mask=None):
    return scores.flatten(0, 1), labels.flatten()


# Each gives the updates of a batch.
LAYOUTS = {
    "samples": lambda scores, labels, mask: [(scores.transpose(1, 2), labels)],
    "flattened": lambda scores, labels, mask: [flatten_tokens(scores, labels)],
    "lists": lambda scores, labels, mask: [(scores.flatten(0, 1), labels.flatten().tolist())],
    "derived": lambda scores, labels, mask: [flatten_tokens(scores, (labels + 1) % 3)],
    "shifted": lambda scores, labels, mask: [flatten_tokens(scores[:, :-1], labels[:, 1:])],
    "time_major": lambda scores, labels, mask: [flatten_tokens(scores.transpose(0, 1), labels.T)],
    "filtered": lambda scores, labels, mask: [(scores[labels >= 0], labels[labels >= 0])],
    "masked": lambda scores, labels, mask: [(scores[mask.bool()], labels[mask.bool()].int())],
    "repeated": lambda scores, labels, mask: [flatten_tokens(scores.repeat(2, 1, 1), labels.repeat(2, 1))],
    "each_sample": lambda scores, labels, mask: list(zip(scores, labels)),
}


class ShufflingBatchSampler(BatchSampler):
    """Its batches differ in size, and in every iteration."""

    def __iter__(self):
        indices = list(self.sampler)
        random.shuffle(indices)
        bounds = [0, *sorted(random.sample(range(1, len(indices)), len(self) - 1)), len(indices)]
        return (indices[start:stop] for start, stop in itertools.pairwise(bounds))


class TokenModel(Model):
    def __init__(self, get_updates):
        super().__init__()
        self.get_updates = get_updates

    def training_step(self, batch):
        for arguments in self.get_updates(batch):
            self.metrics["train"].update(*arguments)
        return self.weight**2

    def validation_step(self, batch, batch_idx):
        for arguments in self.get_updates(batch):
            self.metrics["val"].update(*arguments)


def fit_and_read(rank, size, output_directory, get_updates, make_loaders, **options):
    with mock.patch.dict(os.environ, LOCAL_RANK=str(rank)):
        model, strategy = TokenModel(get_updates), DDPStrategy(None, None, ExternalLauncher())
        trainer = make_trainer(model, output_directory, devices=size, strategy=strategy, **options)
        trainer.fit(model, make_loaders("train"), make_loaders("val"))
        return [(model.metrics[stage].avg, model.metrics[stage].count) for stage in ("train", "val")]


def assert_exact(results, updates):
    scores = torch.cat([scores.movedim(1, -1).flatten(0, -2) for scores, _ in updates])
    labels = torch.cat([torch.as_tensor(labels).flatten() for _, labels in updates])
    for average, count in [result for rank_results in results for result in rank_results]:
        assert count == (labels >= 0).sum()
        assert_close(average, compute_expected_defaults("multiclass", scores[labels >= 0], labels[labels >= 0]))


def make_loader(kind, sample_count=43):
    dataset = TensorDataset(*generate_sequences(sample_count))
    match kind:
        case "standard":
            return DataLoader(dataset, 8)
        case "custom":
            return DataLoader(dataset, batch_sampler=ShufflingBatchSampler(DistributedSampler(dataset), 8, False))
        case "workers":
            batch_sampler = ShufflingBatchSampler(DistributedSampler(dataset), 8, False)
            return DataLoader(
                dataset,
                batch_sampler=batch_sampler,
                num_workers=1,
                persistent_workers=True,
                multiprocessing_context="fork",
            )
        case "wrapped":  # Lightning wraps the sampler, and creates the batch sampler again.
            sampler = SeededSampler(dataset, generator=torch.Generator().manual_seed(0))
            return DataLoader(dataset, batch_sampler=ShufflingBatchSampler(sampler, 8, False))
        case "as_sampler":
            return DataLoader(dataset, None, sampler=ShufflingBatchSampler(DistributedSampler(dataset), 8, False))


class SeededSampler:
    """It draws another order in every iteration, the same on all ranks."""

    def __init__(self, dataset, generator):
        self.sampler = RandomSampler(dataset, generator=generator)

    def __iter__(self):
        return iter(self.sampler)

    def __len__(self):
        return len(self.sampler)


def fit_layout(rank, size, output_directory, layout, kind):
    options = {"use_distributed_sampler": kind in ("standard", "wrapped")}
    return fit_and_read(
        rank, size, output_directory, lambda batch: LAYOUTS[layout](*batch), lambda _: make_loader(kind), **options
    )


@pytest.mark.parametrize("kind", ["standard", "custom"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_of_tokens_is_exact(jobs, layout, kind, tmp_path):
    assert_exact(jobs(2).run(fit_layout, tmp_path, layout, kind), LAYOUTS[layout](*generate_sequences(43)))


@pytest.mark.parametrize("kind", ["workers", "wrapped", "as_sampler"])
def test_each_kind_of_batch_sampler_is_exact(job, kind, tmp_path):
    assert_exact(job.run(fit_layout, tmp_path, "flattened", kind), [flatten_tokens(*generate_sequences(43))])


def fit_combined(rank, size, output_directory, mode, is_joined):
    def get_updates(batch):
        updates = [flatten_tokens(*part) for part in batch.values() if part is not None]
        return [tuple(map(torch.cat, zip(*reversed(updates))))] if is_joined else updates

    def make_loaders(stage):
        return CombinedLoader({"long": make_loader("standard", 59), "short": make_loader("standard", 27)}, mode)

    return fit_and_read(rank, size, output_directory, get_updates, make_loaders)


@pytest.mark.parametrize("is_joined", [False, True])
@pytest.mark.parametrize(("mode", "sample_counts"), [("max_size", [59, 27]), ("max_size_cycle", [59, 27, 27])])
def test_combined_loaders_are_exact(jobs, mode, sample_counts, is_joined, tmp_path):
    updates = [flatten_tokens(*generate_sequences(count)) for count in sample_counts]
    assert_exact(jobs(2).run(fit_combined, tmp_path, mode, is_joined), updates)


def test_rows_that_cannot_be_assigned_to_samples_raise_unless_padding_is_kept(tmp_path):
    model = TokenModel(lambda batch: [tuple(part[1:] for part in LAYOUTS["derived"](*batch)[0])])
    dataset = TensorDataset(*generate_sequences(43))
    loader = DataLoader(dataset, 8, sampler=DistributedSampler(dataset, 2, 1))
    trainer = make_trainer(model, tmp_path, limit_val_batches=0)
    with pytest.raises(ValueError, match=r"29 rows .* 6 samples .* update\(input, target, mask=.*remove_padding=False"):
        trainer.fit(model, loader)
    trainer = make_trainer(model, tmp_path, limit_val_batches=0)
    trainer.callbacks[0].remove_padding = False
    trainer.fit(model, loader)
    assert model.metrics["train"].count == 22 * TOKEN_COUNT - 3


def test_a_target_that_could_come_from_either_loader_raises():
    first, second = torch.tensor([0, 1, 2]), torch.tensor([0, 1, 2])
    batches = [LoaderBatch([first], PaddedBatch(0, 2, 3)), LoaderBatch([second], None)]
    assert [select_unpadded_rows(batches, target) for target in (first, second)] == [[0, 1], [0, 1, 2]]
    with pytest.raises(ValueError, match=r"3 \+ 3 samples"):
        select_unpadded_rows(batches, first.clone())


def test_a_target_whose_rows_mix_samples_raises():
    labels = torch.arange(12).view(3, 4)
    with pytest.raises(ValueError, match="samples on axis 0"):
        select_unpadded_rows([LoaderBatch({"labels": labels}, PaddedBatch(0, 2, 3))], labels.T)
