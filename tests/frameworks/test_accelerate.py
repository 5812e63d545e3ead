"""`unpadded` under every way in which Accelerate distributes a loader."""

import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, TensorDataset

from tests.frameworks.expected import assert_logged
from tests.frameworks.launcher import set_launcher_environment
from tests.helpers import assert_close, compute_expected_defaults, generate_batch, make_metrics
from tests.trackers import open_tracker
from trackmetrics.frameworks.accelerate import unpadded

BATCH_SIZE = 6
SAMPLE_COUNTS = [1, 2, 5, 6, 10, 12, 13, 18, 25, 36, 41]


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


class SizedStream(Stream):
    def __len__(self):
        return len(self.samples)


def make_loader(kind, count):
    """Return a loader that yields each of ``range(count)`` once."""
    indices = range(count)
    match kind:
        case "map":
            return DataLoader(indices, BATCH_SIZE, shuffle=True)
        case "subset_sampler":
            return DataLoader(range(count + 3), BATCH_SIZE, sampler=indices)
        case "batch_sampler_as_sampler":
            return DataLoader(torch.arange(count), None, sampler=BatchSampler(indices, BATCH_SIZE, False))
        case "varying_batches":
            return DataLoader(indices, batch_sampler=[part.tolist() for part in torch.arange(count).chunk(5)])
        case "stream":
            return DataLoader(Stream(indices), BATCH_SIZE)
        case "sized_stream":
            return DataLoader(SizedStream(indices), BATCH_SIZE)


def collect_indices(rank, size, kind, options):
    with set_launcher_environment(rank, size):
        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options))
        indices_by_count = {}
        for count in SAMPLE_COUNTS:
            loader = accelerator.prepare(make_loader(kind, count))
            indices_by_count[count] = [
                index for _ in range(2) for batch in loader for index in unpadded(accelerator, batch)[0].tolist()
            ]
        return indices_by_count


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *[(kind, {}) for kind in ("map", "subset_sampler", "batch_sampler_as_sampler", "varying_batches", "stream")],
        *[(kind, {"even_batches": False}) for kind in ("map", "varying_batches")],
        ("map", {"split_batches": True}),
        ("map", {"split_batches": True, "even_batches": False}),
        ("map", {"dispatch_batches": True}),
        ("stream", {"split_batches": True}),
        ("stream", {"dispatch_batches": False}),
        ("stream", {"dispatch_batches": False, "split_batches": True}),
        ("sized_stream", {"dispatch_batches": False}),
    ],
    ids=str,
)
def test_every_sample_is_kept_once_per_pass(job, kind, options):
    results = job.run(collect_indices, kind, options)
    for count in SAMPLE_COUNTS:
        assert sorted(index for result in results for index in result[count]) == sorted([*range(count)] * 2)


def use_special_loaders(rank, size):
    with set_launcher_environment(rank, size):
        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=False))
        with pytest.raises(RuntimeError, match="inside the loop"):
            unpadded(accelerator, torch.ones(2))
        for batch in accelerator.prepare(DataLoader(torch.ones(7, 5), 4)):
            assert len(unpadded(accelerator, batch.flatten())[0]) == 5 * (4 - rank)
            for rows in (batch.flatten()[1:], batch[:3]):
                with pytest.raises(ValueError, match="select or split rows after"):
                    unpadded(accelerator, rows)
        for batch in accelerator.prepare(DataLoader(Stream(iter(range(7))), 4)):
            with pytest.raises(ValueError, match="iterated only once"):
                unpadded(accelerator, batch)
        with pytest.raises(ValueError, match="each of 2 workers"):
            unpadded(
                accelerator, torch.ones(4), loader=accelerator.prepare(DataLoader(Stream(range(7)), 4, num_workers=2))
            )
        resumed = accelerator.skip_first_batches(accelerator.prepare(DataLoader(range(13), 4)), 1)
        truncated = accelerator.prepare(DataLoader(range(13), 4, drop_last=True))
        return [[unpadded(accelerator, batch)[0].tolist() for batch in loader] for loader in (resumed, truncated)]


def test_skipped_and_dropped_batches_work_and_ambiguous_rows_are_reported(jobs):
    assert jobs(2).run(use_special_loaders) == [[[[8, 9, 10, 11]], [[0, 1, 2, 3]]], [[[12]], [[4, 5, 6, 7]]]]


def count_tokens_of_two_loaders(rank, size, options):
    with set_launcher_environment(rank, size):
        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options))
        loaders, containers = [], [make_metrics("multiclass"), make_metrics("multiclass")]
        for sample_count, batch_size in [(11, 2), (21, 4)]:  # Both have three batches on two ranks.
            scores, labels = generate_batch("multiclass", sample_count * 5)
            dataset = TensorDataset(scores.unflatten(0, (-1, 5)), labels.unflatten(0, (-1, 5)))
            loaders.append(accelerator.prepare(DataLoader(dataset, batch_size)))
        for batches in zip(*loaders, strict=True):
            for metrics, loader, batch in zip(containers, loaders, batches):
                metrics.update(*unpadded(accelerator, *(tensor.flatten(0, 1) for tensor in batch), loader=loader))
        return [(metrics.avg, metrics.count) for metrics in containers]


@pytest.mark.parametrize("options", [{}, {"dispatch_batches": True}], ids=str)
def test_flattened_tokens_of_several_loaders_are_exact(jobs, options):
    for (average, count), expected_count in zip(jobs(2).run(count_tokens_of_two_loaders, options)[0], (55, 105)):
        assert count == expected_count
        assert_close(average, compute_expected_defaults("multiclass", *generate_batch("multiclass", count)))


def log_to_trackers(rank, size, output_directory):
    with set_launcher_environment(rank, size):
        accelerator = Accelerator(cpu=True, log_with="tensorboard", project_dir=output_directory)
        accelerator.init_trackers("tensorboard")
        metrics = make_metrics("multiclass")
        for batch in accelerator.prepare(DataLoader(TensorDataset(*generate_batch("multiclass", 25)), batch_size=4)):
            metrics.update(*unpadded(accelerator, *batch))
        metrics.log_to(accelerator.trackers, phase="val", epoch_end=True, figures=False)
        for tracker in accelerator.trackers:
            tracker.finish()
        return metrics.avg, metrics.count


def test_the_trackers_receive_the_values_of_all_ranks(job, tmp_path):
    for average, count in job.run(log_to_trackers, tmp_path):
        assert_close(average, compute_expected_defaults("multiclass", *generate_batch("multiclass", 25)))
        assert count == 25
    assert_logged(open_tracker("tensorboard", tmp_path), "val", *generate_batch("multiclass", 25))
