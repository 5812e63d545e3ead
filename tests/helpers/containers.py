"""Construction and updating of containers."""

import io
from contextlib import contextmanager

import torch

import trackmetrics as tm
from tests.helpers.data import COLUMN_COUNT
from trackmetrics.backends.dispatch import HOST_DEVICE_TYPES

MODES = ("global", "stream")


def make_metrics(task, *metrics, column_count=COLUMN_COUNT, **options):
    """Return a container for `task`, with the default metrics unless `metrics` are given."""
    sizes = () if task == "binary" else (column_count,)
    return tm.METRICS.build(task, *sizes, *metrics, **options)


def update_in_batches(metrics, scores, targets, batch_size, **per_sample_options):
    """Update `metrics` with consecutive slices of the data and of `per_sample_options`, and return it."""
    for start in range(0, len(targets), batch_size):
        rows = slice(start, start + batch_size)
        options = {name: values[rows] for name, values in per_sample_options.items()}
        metrics.update(scores[rows], targets[rows], **options)
    return metrics


def save_and_load(source, destination):
    """Load the state of `source` into `destination` through `torch.save`, and return `destination`."""
    file = io.BytesIO()
    torch.save(source.state_dict(), file)
    destination.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return destination


@contextmanager
def treat_cpu_as_accelerator(enabled=True):
    """Send CPU tensors through the torch backend, with deferred validation, as if they were on an accelerator."""
    original = set(HOST_DEVICE_TYPES)
    if enabled:
        HOST_DEVICE_TYPES.clear()
    try:
        yield
    finally:
        HOST_DEVICE_TYPES.update(original)
