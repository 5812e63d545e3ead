"""Results on several ranks equal those of one process on the concatenated data."""

import itertools
import math
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from sklearn import metrics as sk
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import trackmetrics as tm
from benchmarks import traffic
from tests.helpers import (
    COLUMN_COUNT,
    MODES,
    TASKS,
    RecordingSink,
    assert_close,
    compute_expected_defaults,
    generate_batch,
    make_metrics,
    treat_cpu_as_accelerator,
)
from tests.ranks.job import Job
from trackmetrics import functional as F
from trackmetrics.distributed.connection import Connection
from trackmetrics.distributed.synchronizer import RING_MIN_BYTES
from trackmetrics.functional import binary_recall, mse

ROW_RANGES = [[(0, 70), (70, 75), (75, 200)], [(200, 201), (201, 400)], []]  # The third rank has no data.


def read_after_uneven_batches(rank, size, task, mode, uses_torch_backend):
    input, target = generate_batch(task, 400)
    metrics = make_metrics(task, mode=mode)
    with treat_cpu_as_accelerator(uses_torch_backend):
        for start, stop in ROW_RANGES[rank]:
            metrics.update(input[start:stop].to([torch.float32, torch.float64][rank]), target[start:stop])
    before = metrics.count
    return metrics.val, metrics.bat, metrics.avg, metrics.bat, before, metrics.count


@pytest.mark.parametrize("uses_torch_backend", [False, True])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("task", TASKS)
def test_uneven_batches_and_dtypes(job, task, mode, uses_torch_backend):
    input, target = generate_batch(task, 400)
    last = [*range(75, 200), *range(201, 400)]
    results = job.run(read_after_uneven_batches, task, mode, uses_torch_backend)
    for rank, (_, bat, avg, bat_again, before, after) in enumerate(results):
        assert_close(avg, compute_expected_defaults(task, input, target))
        assert_close(bat, compute_expected_defaults(task, input[last], target[last]))
        assert (avg, bat_again) == (results[0][2], bat)
        assert (before, after) == ([200, 200, 0][rank], 400)
    assert_close(results[0][0], compute_expected_defaults(task, input[75:200], target[75:200]))


def read_sketches(rank, size, task):
    input, target = generate_batch(task, 90_000)
    metrics = make_metrics(task, mode="stream")
    for x, y in zip(input[rank::size].split(7000), target[rank::size].split(7000)):
        metrics.update(x, y)
        metrics.log_to(RecordingSink())
    return metrics.avg, metrics.bounds


@pytest.mark.parametrize("task", TASKS)
def test_sketches_on_ranks_match_that_of_one_process(jobs, task):
    input, target = generate_batch(task, 90_000)
    single_process, exact = make_metrics(task, mode="stream"), compute_expected_defaults(task, input, target)
    single_process.update(input, target)
    results = jobs(3).run(read_sketches, task)
    for avg, bounds in results:
        assert avg == results[0][0]
        assert_close(avg, single_process.avg, 1e-4 if task == "regression" else 1e-12)
        assert_close(avg, exact, 1e-3)
        assert all(low <= exact[name] <= high for name, (low, high) in bounds.items())


def read_with_logits_on_one_rank(rank, size, mode):
    metrics = tm.binary_metrics(mode=mode)
    metrics.update(*[([0.2, 0.4], [1, 1]), ([-3.0, 2.0], [0, 1]), ([], [])][rank])
    return metrics.val.acc, metrics.bat.acc, metrics.avg.acc


@pytest.mark.parametrize("mode", MODES)
def test_logits_are_decided_over_all_ranks(job, mode):
    assert job.run(read_with_logits_on_one_rank, mode)[:2] == [(0, 1, 1), (1, 1, 1)]


def read_tasks_in_rank_dependent_order(rank, size):
    children = {
        "a": make_metrics("binary"),
        "b": make_metrics("regression", mode="stream"),
        "own": make_metrics("binary", distributed=False),
    }
    children |= {"loss": tm.AverageMeter(), "parts": tm.AverageMeters(), "recall": tm.MetricMeter(binary_recall())}
    metrics = tm.MultiTaskMetrics({name: children[name] for name in sorted(children, reverse=rank == 1)})
    part = [tensor[rank::size] for tensor in generate_batch("binary", 90)]
    metrics.update(a=part, own=part, recall=part, loss=(float(rank), rank + 1), parts={f"only{rank}": 2.0, "all": rank})
    if rank == 1:
        metrics.update(b=generate_batch("regression", 50))
    return metrics.avg


def test_tasks_in_any_order_and_on_some_ranks(job):
    input, target = generate_batch("binary", 90)
    ranks = range(job.size)
    for rank, avg in enumerate(job.run(read_tasks_in_rank_dependent_order)):
        assert_close(avg.a, compute_expected_defaults("binary", input, target))
        assert_close(avg.b, compute_expected_defaults("regression", *generate_batch("regression", 50)))
        assert_close(avg.own, compute_expected_defaults("binary", input[rank :: job.size], target[rank :: job.size]))
        assert avg.loss == pytest.approx(sum(r * (r + 1) for r in ranks) / sum(r + 1 for r in ranks))
        assert avg.parts == {"all": (job.size - 1) / 2} | {f"only{r}": 2 for r in ranks}
        assert avg.recall.recall == pytest.approx((input[target == 1] > 0).double().mean().item())


def read_callable_and_torchmetric(rank, size, mode):
    metrics = tm.regression_metrics(
        mse(), mode=mode, median=lambda x, y: (x - y).median(), mae=torchmetrics.MeanAbsoluteError()
    )
    metrics.update(torch.tensor([[1.0, 2.0, 3.0], [10.0, 20.0]][rank]), torch.zeros(3 - rank))
    metrics.log_to(RecordingSink() if rank == 0 else None)
    return f"{metrics:.1f}" if rank == 0 else None, metrics.bat, metrics.avg


@pytest.mark.parametrize(("mode", "median"), [("global", 3), ("stream", (3 * 2 + 2 * 10) / 5)])
def test_callables_and_torchmetrics(jobs, mode, median):
    for _, bat, avg in jobs(2).run(read_callable_and_torchmetric, mode):
        assert_close(bat, {"mse": 102.8, "median": 3, "mae": 7.2}, 1e-6)
        assert_close(avg, {"mse": 102.8, "median": median, "mae": 7.2}, 1e-6)


def compute_torchmetric_collection(rank, size):
    metrics = torchmetrics.MetricCollection(
        {"fpr": tm.FPR95(1), "recall": tm.as_torchmetric(binary_recall()), "mse": tm.as_torchmetric(mse())}
    )
    metrics.update(*(tensor[rank::size] for tensor in generate_batch("binary", 101)))
    return {name: value.item() for name, value in metrics.compute().items()}


def test_descriptors_sync_as_torchmetrics(job):
    input, target = generate_batch("binary", 101)
    expected = {"recall": (input[target == 1] > 0).double().mean(), "mse": (input.double() - target).square().mean()}
    for result in job.run(compute_torchmetric_collection):
        assert_close(result, expected | {"fpr": tm.FPR95(1)(input, target)})


def log_in_subgroup(rank, size):
    group = dist.new_group([1, 2])
    if rank == 0:
        return None
    metrics, sink = make_metrics("binary", process_group=group), RecordingSink()
    metrics.update(*(tensor[rank - 1 :: 2] for tensor in generate_batch("binary", 60)))
    metrics.log_to(sink)
    return metrics.avg, len(sink.reports)


def test_a_process_group_inside_the_job(jobs):
    _, first, second = jobs(3).run(log_in_subgroup)
    assert_close(first[0], compute_expected_defaults("binary", *generate_batch("binary", 60)))
    assert (second[0], first[1], second[1]) == (first[0], 1, 0)


def generate_tokens(rows):
    input, target = generate_batch("multiclass", rows * 6)
    target[::5] = -100
    return input.view(rows, 6, COLUMN_COUNT), target.view(rows, 6)


def read_with_sampler(rank, size, rows, shuffle):
    dataset = TensorDataset(*generate_tokens(rows))
    sampler = DistributedSampler(dataset, shuffle=shuffle)
    metrics, results = make_metrics("multiclass", sampler=sampler), []
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for input, target in DataLoader(dataset, 3, sampler=sampler):
            metrics.update(input, target)
        results.append(metrics.avg)
        with pytest.raises(ValueError, match="reset"):
            metrics.update(input, target)
        metrics.reset()
    return results


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("rows", [7, 13, 18])
def test_sampler_padding_is_left_out(job, rows, shuffle):
    input, target = generate_tokens(rows)
    for results in job.run(read_with_sampler, rows, shuffle):
        for avg in results:
            assert_close(avg, compute_expected_defaults("multiclass", input[target >= 0], target[target >= 0]))


def read_with_tiny_dataset(rank, size, rows):
    dataset = TensorDataset(torch.tensor([0.1, 0.9, 0.9, 0.9, 0.9])[:rows], torch.ones(rows))
    sampler = DistributedSampler(dataset, shuffle=False)
    metrics = tm.binary_metrics(sampler=sampler)
    for batch in DataLoader(dataset, 2, sampler=sampler):
        metrics.update(*batch)
    return metrics.avg.acc, metrics.count


def test_the_repeated_row_is_not_counted_twice(job):
    assert job.run(read_with_tiny_dataset, 5) == [(0.8, 5)] * job.size
    assert job.run(read_with_tiny_dataset, 1) == [(0, 1)] * job.size


def log_three_epochs(rank, size, output_directory):
    metrics, sink, averages = make_metrics("multiclass", mode="stream"), RecordingSink(), []
    for epoch in range(3):
        for step in range(5):
            if (rank, epoch) != (0, 1):
                metrics.update(*generate_batch("multiclass", 20 + rank, seed=100 * epoch + 10 * step + rank))
            if step == 2 and epoch != 1:
                metrics.log_to(*(output_directory, sink) if rank < 2 else (), phase="train", extra={"rank": rank})
        averages.append(metrics.avg if epoch != 1 else None)
        metrics.reset()
    metrics.log_to(output_directory, sink, phase="train")
    tm.sinks.flush()
    return averages, sink


def test_only_the_first_rank_writes_and_it_writes_all_ranks(job, tmp_path):
    (averages, sink), *others = job.run(log_three_epochs, tmp_path)
    assert not any(other.reports for _, other in others)
    assert {value for _, value in sink.get_points("train/rank")} == {0}
    rows = 5 * sum(20 + rank for rank in range(job.size))
    assert sink.sum_values("terms/train/acc/den") == 2 * rows  # Epoch 1 was never logged.
    for epoch in (0, 2):
        assert_close(tm.replay(tmp_path, epoch=epoch), averages[epoch], 0, exclude={"auroc", "auprc"})
    with pytest.raises(ValueError, match="no epoch 1"):
        tm.replay(tmp_path, epoch=1)


def read_with_nan_scores(rank, size):
    metrics = tm.binary_metrics()
    metrics.update([math.nan if rank else 0.5, 0.2], [1, 0])
    with pytest.warns(RuntimeWarning, match=f"{size - 1} of the predictions are NaN"):
        return metrics.avg


def test_nan_scores_on_one_rank_show_on_all(job):
    assert all(math.isnan(value) for avg in job.run(read_with_nan_scores) for value in avg.values())


def read_meters_of_higher_ranks(rank, size):
    meters = tm.AverageMeters()
    if rank >= 2:  # Rank 0 has to merge two halves of a meter that it does not have.
        meters.update(rare=(float(rank), rank))
    return meters.avg


def test_ranks_merge_meters_that_they_do_not_have(jobs):
    expected = sum(rank * rank for rank in range(2, 7)) / sum(range(2, 7))
    assert jobs(7).run(read_meters_of_higher_ranks) == [{"rare": pytest.approx(expected)}] * 7


LARGE_CLASS_COUNT = RING_MIN_BYTES // 16


def generate_large_batch():
    """Only the first of three ranks has logits, and only the second has weights."""
    generator = torch.Generator().manual_seed(0)
    scores = torch.rand(90, LARGE_CLASS_COUNT, generator=generator, dtype=torch.float64)
    scores[0, 0], weights = -3, torch.ones(90, dtype=torch.float64)
    weights[1::3] = torch.rand(30, generator=generator)
    return scores, torch.randint(2, scores.shape, generator=generator), weights


def read_large_sums(rank, size):
    scores, targets, weights = (tensor[rank::size] for tensor in generate_large_batch())
    metrics = tm.multilabel_metrics(LARGE_CLASS_COUNT, F.Precision(average="micro"), F.F1(), mode="stream")
    with mock.patch.object(Connection, "all_reduce", autospec=True, side_effect=Connection.all_reduce) as all_reduce:
        metrics.update(scores, targets, sample_weight=weights if rank == 1 else None)
        return metrics.bat, metrics.avg, all_reduce.call_count


def test_large_sums_of_mixed_dtypes_and_score_types_use_the_ring_all_reduce(jobs):
    scores, targets, weights = generate_large_batch()
    expected = {
        "precision": sk.precision_score(targets, scores > 0, average="micro", sample_weight=weights),
        "f1": sk.f1_score(targets, scores > 0, average="macro", sample_weight=weights),
    }
    results = jobs(3).run(read_large_sums)
    assert results == [results[0]] * 3
    assert_close(results[0][0], expected)
    assert_close(results[0][1], expected)
    assert 1 <= results[0][2] <= 2  # One for each dtype.


def count_exchanges(rank, size, task_count, mode):
    tasks = {f"task{index}": make_metrics("multiclass", mode=mode) for index in range(task_count)}
    metrics = tm.MultiTaskMetrics(tasks)
    with mock.patch.object(Connection, "exchange", autospec=True, side_effect=Connection.exchange) as exchange:
        for step in range(10):
            metrics.update(dict.fromkeys(metrics, generate_batch("multiclass", 64, step)))
            metrics.log_to(RecordingSink() if rank == 0 else None)
    return exchange.call_count


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("task_count", [1, 12])
def test_a_logged_step_on_two_ranks_is_one_exchange(jobs, task_count, mode):
    assert jobs(2).run(count_exchanges, task_count, mode) == [10, 10]


def measure_traffic(rank, size):
    scenarios = [
        traffic.Scenario("logged step", "multiclass", 10, True, 256, 5),
        traffic.Scenario("logged step", "multiclass", 100, True, 20_000, 2),
        traffic.Scenario("stream epoch", "binary", 1, False, 200_000, 1),
    ]
    store, counter = dist.group.WORLD.get_group_store(), itertools.count()

    def wait_for_ranks():
        """The job's store is a file, so this sends nothing over TCP."""
        store.set(f"barrier/{(index := next(counter))}/{rank}", "")
        store.wait([f"barrier/{index}/{other}" for other in range(size)])

    return [traffic.measure_scenario(scenario, rank, wait_for_ranks) for scenario in scenarios]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the kernel's TCP counters")
def test_received_bytes_grow_with_the_logarithm_of_the_world_size():
    with Job(2) as small_job, Job(8) as large_job:
        small, large = small_job.run(measure_traffic)[0], large_job.run(measure_traffic)[0]
    for small_bytes, large_bytes in zip(small, large):
        assert 0 < small_bytes <= large_bytes < 4.5 * small_bytes  # Three levels; an all-gather takes 7 times as many.
    assert small[-1] < 18 * 2**15 + 10_000  # The bins of the epoch's scores, which would take 1 MB themselves.


def log_meter_of_last_rank(rank, size, output_directory):
    meters, sink = tm.MultiTaskMetrics(parts=tm.AverageMeters()), RecordingSink()
    meters.update(parts={"loss": 1.0})
    meters.log_to(output_directory, sink, phase="train")
    if rank == size - 1:
        meters.update(parts={"rare": (3.0, 5)})
    meters.reset()
    meters.update(parts={"loss": 2.0})
    meters.log_to(output_directory, sink, phase="train")
    tm.sinks.flush()
    return sink


@pytest.mark.parametrize("size", [2, 3])
def test_a_meter_that_one_rank_has_at_a_reset_is_logged(jobs, size, tmp_path):
    sink = jobs(size).run(log_meter_of_last_rank, tmp_path)[0]
    assert [sink.sum_values(f"terms/train/parts/rare/{term}") for term in ("num", "den")] == [15, 5]
    assert tm.replay(tmp_path, epoch=0).parts == {"loss": 1, "rare": 3}
