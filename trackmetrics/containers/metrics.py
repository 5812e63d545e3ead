"""The containers of one task's metrics."""

import inspect
import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from trackmetrics.backends import exclude_from_compilation, to_tensor
from trackmetrics.containers.base import Container
from trackmetrics.containers.node import Node
from trackmetrics.containers.reading import read_known_view, read_last_batch_view
from trackmetrics.distributed.transport import RankGroup
from trackmetrics.functional.descriptor import MetricFunc
from trackmetrics.functional.formula import Binding
from trackmetrics.functional.options import UNSET, validate_option, validate_options
from trackmetrics.functional.plan import Plan
from trackmetrics.functional.settings import create_formulas, get_metric_name, reject_inapplicable_options, resolve_task
from trackmetrics.functional.state import MetricState, build_metric_state, compute_confusion_matrix
from trackmetrics.inputs.class_names import index_class_names, list_class_names
from trackmetrics.inputs.sampler import SamplerShard
from trackmetrics.reporting.keys import deduplicate_names
from trackmetrics.state.batch_state import BatchState, PreparedBatch, Preprocess
from trackmetrics.statistics.scores import SCORES_KEY

DEFAULT_MAX_STORED_BYTES = 1 << 31


class Metrics(Container):
    """The metrics of one task.

    Args:
        metric_funcs: Descriptors, callables of ``(preds, targets)``, ``torchmetrics.Metric`` objects, or lists or dicts
            of them.
        metrics: More of them by name. One replaces a positional metric of that name.
        preprocess: Turns the arguments of `update` into ``(input, target)``, once per update.
        distributed: Whether `bat`, `avg` and `log_to` span ranks.
        device: Where batches are reduced. By default, where they are.
        task, num_classes, num_labels, num_outputs: The task, unless the descriptors give it.
        average, threshold: For the descriptors that were not given their own. A multilabel task may have a
            threshold for each label.
        ignore_index: The target that does not count, -100 by default.
        ignore_nan: Whether a NaN regression target is missing. If not, it makes its output's metrics NaN.
        from_logits: Whether scores are logits. By default they are once any of the epoch lies outside [0, 1].
        class_dim: The axis of the classes, where the shapes leave it open.
        class_names: A list, or a mapping from indices. They name logs and figures, and may stand for labels.
        sampler: The loader's ``DistributedSampler``, whose repeated rows are then left out.
        process_group: The ranks to span, by default all.
        timeout: Seconds to wait for other ranks, by default those of the process group.
        store_scores: Whether global mode stores the scores even if no metric needs them, as curves, most confidence
            intervals and `compare_metrics` do.
        max_stored_bytes: How many bytes of scores and labels global mode may store before `update` raises. By default,
            order-based metrics go on from a sketch past 2 GiB. It also limits the scores of `groups`, in both modes.
    """

    _is_stream: ClassVar[bool] = False
    _is_bare: ClassVar[bool] = False

    def __init__(
        self,
        *metric_funcs: Any,
        preprocess: Preprocess | None = None,
        distributed: bool = True,
        device: torch.device | str | None = None,
        task: str | None = None,
        num_classes: int | None = None,
        num_labels: int | None = None,
        num_outputs: int | None = None,
        average: str | UNSET | None = UNSET,
        threshold: float | Sequence[float] | Tensor | None = None,
        ignore_index: int | UNSET | None = UNSET,
        ignore_nan: bool = True,
        from_logits: bool | None = None,
        class_dim: int | None = None,
        class_names: Sequence[str] | Mapping[int, str] | None = None,
        sampler: Any = None,
        process_group: Any = None,
        timeout: float | None = None,
        store_scores: bool = False,
        max_stored_bytes: float | None = None,
        **metrics: Any,
    ) -> None:
        formulas = create_formulas(metric_funcs, metrics)
        if not formulas:
            raise ValueError(f"{type(self).__name__} needs at least one metric")
        if preprocess is not None and not callable(preprocess):
            raise TypeError(f"preprocess must be a function of (input, target), got {preprocess!r}")
        sizes = {"num_classes": num_classes, "num_labels": num_labels, "num_outputs": num_outputs}
        label_options = {"ignore_index": ignore_index, "ignore_nan": ignore_nan, "from_logits": from_logits}
        settings = validate_options(
            {
                "task": task,
                "average": average,
                "threshold": threshold,
                "store_scores": store_scores,
                **sizes,
                **label_options,
            }
        )
        if store_scores and self._is_stream:
            raise ValueError('store_scores=True needs mode="global", since stream mode has bounded memory')
        resolved_task = resolve_task(formulas, settings)
        reject_inapplicable_options(settings, resolved_task)
        names = list_class_names(resolved_task, class_names)
        binding = Binding(resolved_task, self._is_stream, None if class_names is None else index_class_names(names))
        explicit_limit = validate_option("max_stored_bytes", max_stored_bytes)
        plan = Plan(
            binding, formulas, settings, True, None if explicit_limit else DEFAULT_MAX_STORED_BYTES, explicit_limit
        )
        limit = math.inf if plan.schema.overflow else explicit_limit or DEFAULT_MAX_STORED_BYTES
        self._state = BatchState(plan, validate_option("class_dim", class_dim), limit)
        self._state.set_shard(SamplerShard.from_sampler(sampler))
        ranks = RankGroup.create(distributed, process_group, validate_option("timeout", timeout))
        super().__init__(Node(self._state, ranks, deduplicate_names(names), self._is_bare))
        self.preprocess, self.device = preprocess, None if device is None else torch.device(device)

    _fixed_options = frozenset({*inspect.signature(__init__).parameters, "mode"}) - {"preprocess", "device"}

    @exclude_from_compilation
    def update(
        self, input: Any, target: Any, *, mask: Any = None, sample_weight: Any = None, groups: Any = None
    ) -> None:
        """Add a batch of tensors, arrays or lists, which may be ragged. It never waits for an accelerator.

        Args:
            input: Scores, with the classes on any axis but the first; class indices; or a regression's predictions.
            target: Labels or true values, with the shape of `input`, less the class axis in a multiclass task. With
                that axis, a multiclass target is one-hot or a distribution.
            mask: True where a target counts, in the shape of `target` or of its leading axes.
            sample_weight: Finite weights from 0, in such a shape. An integer weight equals repeating the row.
            groups: An integer or string id for each sample, for each position, or for the whole batch. See `by_group`.

        Raises:
            ValueError: For a wrong shape, label or weight, with nothing added. On an accelerator, a bad value leaves
                the batch out, and is reported at the next read or reset.
        """
        state = self._state
        with state.lock:
            has_only_arrays = mask is sample_weight is groups is self.preprocess is self.device is None
            if has_only_arrays and state.add_clean_batch(input, target):
                return
            prepared = state.prepare(input, target, mask, sample_weight, self.preprocess, self.device, groups)
            if state.plan.wrapped_metrics:
                with ExitStack() as stack:
                    state.update_wrapped_metrics(prepared, stack)
            state.commit(prepared)

    def _prepare(
        self, input: Any, target: Any, mask: Any = None, sample_weight: Any = None, groups: Any = None
    ) -> PreparedBatch:
        return self._state.prepare(input, target, mask, sample_weight, self.preprocess, self.device, groups)

    def set_sampler(self, sampler: Any) -> None:
        """Leave out the rows that this ``DistributedSampler`` repeats, or none if it is ``None``."""
        self._state.set_shard(SamplerShard.from_sampler(sampler))

    @property
    def metrics(self) -> Mapping[str, MetricFunc]:
        """The descriptors by name, with their options resolved."""
        return self._state.plan.formulas

    @property
    def n(self) -> int:
        """The number of samples that counted in this rank's last update."""
        return read_last_batch_view(self._node).sample_count

    @property
    def count(self) -> int:
        """The number of samples that count: of all ranks between a sync and the next update, otherwise of this one."""
        return read_known_view(self._node).sample_count

    @property
    def confmat(self) -> Tensor | None:
        """The counts of the data that `count` covers, with the truth in rows: int64, or float64 with weights.

        The shape is ``(2, 2)``, ``(classes, classes)`` or ``(labels, 2, 2)``. It is ``None`` for a regression and past
        1,024 classes. NaN scores turn it into floats, with NaN where they have an effect.
        """
        if not (statistic := self._state.plan.confusion):
            return None
        counts = compute_confusion_matrix(view := read_known_view(self._node), statistic)
        if view.nan_count:
            counts = np.where(view.nan_counts.reshape(-1, *[1] * (counts.ndim - 1)), np.nan, counts)
        return to_tensor(counts)

    @property
    def preds(self) -> Tensor:
        """`MetricState.preds` of the data that `count` covers. Empty unless a metric has the scores stored."""
        return self._build_metric_state().preds

    @property
    def targets(self) -> Tensor:
        """The targets of `preds`."""
        return self._build_metric_state().targets

    def _build_metric_state(self) -> MetricState:
        view = read_known_view(self._node)
        if self._state.plan.schema.has_overflowed(view.values):
            raise RuntimeError("a sketch has replaced the stored scores; pass a larger max_stored_bytes= to keep them")
        return build_metric_state(
            view.task, view.values.get(SCORES_KEY), view.is_logits, self.device or torch.device("cpu")
        )


class GlobalMetrics(Metrics):
    """Exact metrics of one task. It stores the scores if a metric depends on their order or is a callable.

    See `Metrics` for the arguments.

    >>> metrics = GlobalMetrics(binary_recall())
    >>> metrics.update([0.9, 0.2], [1, 1])
    >>> metrics.update([0.7, 0.8], [1, 1])
    >>> metrics.val.recall, metrics.avg.recall
    (1.0, 0.75)
    """


class StreamMetrics(Metrics):
    """The metrics of one task in bounded memory.

    Those of counts and moments are exact. Order-based ones come from a sketch, within `bounds`. The `avg` of a
    callable is the mean of its values per batch, weighted by samples. See `Metrics` for the arguments.

    >>> metrics = StreamMetrics(rmse())
    >>> metrics.update([1.0], [0.0])
    >>> metrics.update([7.0], [0.0])
    >>> metrics.val.rmse, metrics.avg.rmse
    (7.0, 5.0)
    """

    _is_stream = True


class MetricMeter(StreamMetrics):
    """`StreamMetrics` of one metric, whose `val`, `bat` and `avg` are bare values.

    >>> meter = MetricMeter(binary_accuracy())
    >>> meter.update([0.9, 0.2], [1, 1])
    >>> meter.avg
    0.5
    """

    _is_bare = True

    def __init__(self, metric: Any, *, name: str | None = None, **options: Any) -> None:
        super().__init__({name or get_metric_name(metric): metric}, **options)
        if len(self.metrics) > 1:
            raise TypeError(f"a MetricMeter has one metric, got {list(self.metrics)}; use StreamMetrics")
