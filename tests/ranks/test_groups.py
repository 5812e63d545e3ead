"""Groups on several ranks, each of which has ids that the others lack."""

import pytest
import torch

import trackmetrics as tm
from tests.helpers import (
    MODES,
    TASKS,
    assert_close,
    generate_batch,
    generate_weights,
    make_metrics,
    save_and_load,
    treat_cpu_as_accelerator,
)
from trackmetrics import functional as F

ROW_RANGES = [(0, 100), (100, 240), (0, 0)]  # The third rank has no data.


def create_metrics(task, mode, **options):
    metric = F.spearman if task == "regression" else F.AUROC
    head = make_metrics(task, mode=mode, by_user=F.per_group(metric()), **options)
    return tm.MultiTaskMetrics(head=head, loss=tm.AverageMeter(**options))


def update_rows(metrics, task, start, stop):
    scores, targets = (array[start:stop] for array in generate_batch(task))
    ids, weights = [f"user {index // 70}" for index in range(start, stop)], generate_weights(240)[start:stop]
    head = {"input": scores, "target": targets, "groups": ids, "sample_weight": weights}
    metrics.update(head=head, loss={"value": torch.arange(start, stop), "groups": ids})


def read_groups(rank, size, task, mode):
    metrics = create_metrics(task, mode)
    with treat_cpu_as_accelerator(rank == 1):
        update_rows(metrics, task, *ROW_RANGES[rank])
        last_batch = metrics.bat
    return dict(save_and_load(metrics.sync(), create_metrics(task, mode)).by_group), metrics.avg, last_batch


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("task", TASKS)
def test_groups_equal_those_of_one_process(job, task, mode):
    expected = create_metrics(task, mode, distributed=False)
    update_rows(expected, task, 0, 240)
    for by_group, average, last_batch in job.run(read_groups, task, mode):
        assert_close(by_group, expected.by_group)
        assert_close([average, last_batch], [expected.avg] * 2)
