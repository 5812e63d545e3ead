"""Seeded CPU inputs. They are made with NumPy, since a process cannot be forked once torch has started its threads."""

import numpy as np
import torch


def generate_arrays(task, size, column_count=1, dtype=np.float32):
    """Return scores that correlate with their targets: multiclass logits, or else probabilities or predictions."""
    rng = np.random.default_rng(size)
    noise = rng.standard_normal((size, column_count) if column_count > 1 else size, dtype)
    if task == "multiclass":
        target = rng.permutation(np.arange(size) % column_count)  # The peers score an absent class as 0.
        noise[np.arange(size), target] += 2
        return noise, target
    if task == "regression":
        target = rng.standard_normal(noise.shape, dtype)
        return target + noise / 2, target
    target = (rng.random(noise.shape) < (0.5 if task == "binary" else 0.2)).astype(np.int64)
    return (1 / (1 + np.exp(1 - noise - 1.5 * target))).astype(dtype), target


def split_batches(input, target, batch_size=256):
    return [
        (torch.from_numpy(input[start : start + batch_size]), torch.from_numpy(target[start : start + batch_size]))
        for start in range(0, len(target), batch_size)
    ]


def make_data_factory(task, size, column_count=1, batch_size=256, min_size=64):
    """Return a function from a scale factor to batches of ``size * scale`` samples in all."""
    return lambda scale: split_batches(
        *generate_arrays(task, max(min_size, int(size * scale)), column_count), batch_size
    )


def make_step_data_factory(step_count, task="multiclass", column_count=10, batch_size=256):
    """Return a function from a scale factor to ``step_count * scale`` full batches."""
    return lambda scale: split_batches(
        *generate_arrays(task, batch_size * max(2, int(step_count * scale)), column_count), batch_size
    )


def generate_image_batches(image_count, class_count=21, side=256):
    input, target = generate_arrays("multiclass", image_count * side * side, class_count)
    planes = np.ascontiguousarray(input.reshape(image_count, side, side, class_count).transpose(0, 3, 1, 2))
    return split_batches(planes, target.reshape(image_count, side, side), 4)


def generate_token_arrays(sequence_count, class_count, length=128):
    """Return sequences that are padded with the target -100."""
    input, target = generate_arrays("multiclass", sequence_count * length, class_count)
    target = target.reshape(sequence_count, length)
    target[np.arange(length) >= np.random.default_rng(0).integers(length // 4, length, (sequence_count, 1))] = -100
    return input.reshape(sequence_count, length, class_count), target
