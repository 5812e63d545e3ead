"""Errors and warnings about data that only its statistics reveal."""

import warnings

from trackmetrics.functional.view import StatisticView
from trackmetrics.statistics.losses import UnnormalizedCount


def raise_for_invalid_batches(batch_count: int) -> None:
    """Report the batches that an accelerator voided, if any."""
    if batch_count:
        raise ValueError(
            f"{batch_count} batch(es) on an accelerator were left out of this epoch, because target held a label out "
            "of range, mask or sample_weight an invalid value, or scores that must be probabilities lay outside [0, 1] "
            "or did not sum to 1. Move such a batch to the CPU to see the value; leave labels out with ignore_index= "
            "or mask="
        )


def raise_if_unnormalized(view: StatisticView) -> None:
    """Report multiclass scores that are neither logits, as far as is known, nor probabilities."""
    if not view.is_logits and (count := view.get(UnnormalizedCount(view.task))) is not None and count.any():
        raise ValueError(
            "input lies in [0, 1] and so is read as probabilities, but they do not sum to 1 over the classes, which "
            "log loss and the Brier score need. Normalize them, or pass from_logits=True for logits"
        )


def warn_of_nan_scores(view: StatisticView) -> None:
    message = f"{view.nan_count} of the predictions are NaN, so the metrics that they affect read NaN"
    warnings.warn(message, RuntimeWarning, skip_file_prefixes=(__file__.rpartition("functional")[0],))
