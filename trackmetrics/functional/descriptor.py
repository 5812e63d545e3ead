"""The base of all descriptors: a metric's name and options, with no data."""

from collections.abc import Mapping, Sequence
from typing import Any

from trackmetrics.functional.options import UNSET, validate_options
from trackmetrics.functional.state import MetricState
from trackmetrics.inputs.task import DEFAULT_IGNORE_INDEX


class MetricFunc:
    """The base of a custom descriptor, whose ``__call__`` takes a `MetricState` and returns a number, tensor or dict.

    One that reads only `confmat` is exact in both modes. One that reads `preds_targets` is exact in global mode, and a
    sample-weighted mean over batches in stream mode. The other keywords describe the task, as on any descriptor.

    Attributes:
        supports_sample_weight: Set it if ``__call__`` applies `MetricState.sample_weight`. Otherwise weights raise.
        explicit_options: The options that were given, as opposed to inherited or default ones.

    >>> class MeanBias(MetricFunc):
    ...     def __call__(self, state):
    ...         return (state.preds - state.targets).mean()
    >>> MeanBias(name="bias", preds_targets=True)
    MeanBias(name='bias')
    """

    higher_is_better: bool | None = None
    task: str | None = None
    num_classes: int | None = None
    num_labels: int | None = None
    num_outputs: int | None = None
    ignore_index: int | None = DEFAULT_IGNORE_INDEX
    from_logits: bool | None = None
    threshold: float | tuple[float, ...] = 0.5
    preds_targets, confmat, supports_sample_weight = True, False, False
    explicit_options: Mapping[str, Any] = frozendict()

    def __init__(
        self,
        name: str | None = None,
        *,
        preds_targets: bool = False,
        confmat: bool = False,
        task: str | None = None,
        num_classes: int | None = None,
        num_labels: int | None = None,
        threshold: float | Sequence[float] | None = None,
        ignore_index: int | UNSET | None = UNSET,
        higher_is_better: bool | None = None,
    ) -> None:
        self.name = type(self).__name__ if name is None else name
        self.preds_targets, self.confmat = preds_targets or not confmat, confmat
        if higher_is_better is not None:
            self.higher_is_better = higher_is_better
        sizes = {"num_classes": num_classes, "num_labels": num_labels}
        self._set_options({"task": task, **sizes, "threshold": threshold, "ignore_index": ignore_index})

    def _set_options(self, options: Mapping[str, object]) -> None:
        validated = validate_options(options)
        vars(self).update(validated, explicit_options=frozendict({**self.explicit_options, **validated}))

    def __call__(self, state: MetricState) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __call__(self, state)")

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self.explicit_options.items())
        return f"{type(self).__name__}(name={self.name!r}{options})"
