"""The usual containers, with their default metrics, and a registry that builds them from a configuration.

Each factory takes descriptors right after the size, which replace the defaults, and more by keyword, which add to them.
`mode` is ``"global"`` for `GlobalMetrics` or ``"stream"`` for `StreamMetrics`. Other keywords are those of `Metrics`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

from trackmetrics.containers.metrics import GlobalMetrics, Metrics, StreamMetrics
from trackmetrics.functional.agreement import mcc
from trackmetrics.functional.counting import F1, Accuracy
from trackmetrics.functional.ranking import AUPRC, AUROC
from trackmetrics.functional.regression import mse, pearson, r2_score, rmse, spearman
from trackmetrics.inputs.task import SIZE_OPTIONS

_MODES = {"global": GlobalMetrics, "stream": StreamMetrics}
_CLASSIFICATION_DEFAULTS = (AUROC(), AUPRC(), Accuracy(), F1(), mcc())
_REGRESSION_DEFAULTS = (pearson(), spearman(), r2_score(), mse(), rmse())


def _create_metrics(mode: str, metric_funcs: Sequence[Any], defaults: Sequence[Any], **options: Any) -> Metrics:
    if str(mode).lower() not in _MODES:
        raise ValueError(f"mode must be 'global' or 'stream', got {mode!r}")
    return _MODES[mode.lower()](*(metric_funcs or defaults), **options)


def binary_metrics(*metric_funcs: Any, mode: str = "global", **options: Any) -> Metrics:
    """auroc, auprc, acc, f1 and mcc of one score per target, in any shape, against labels 0 and 1.

    >>> metrics = binary_metrics()
    >>> metrics.update([0.1, 0.4, 0.35, 0.8], [0, 0, 1, 1])
    >>> metrics.avg.auroc
    0.75
    """
    return _create_metrics(mode, metric_funcs, _CLASSIFICATION_DEFAULTS, task="binary", **options)


def multiclass_metrics(num_classes: int, *metric_funcs: Any, mode: str = "global", **options: Any) -> Metrics:
    """auroc, auprc, acc, f1 and mcc of scores such as ``(n, classes)`` against class indices such as ``(n,)``.

    acc is the share of correct samples. `average` governs auroc, auprc and f1, and is ``"macro"`` by default.

    >>> metrics = multiclass_metrics(3)
    >>> metrics.update([[2.0, 0.0, 0.0], [0.0, 3.0, 1.0]], [0, 2])
    >>> metrics.avg.acc
    0.5
    """
    return _create_metrics(
        mode, metric_funcs, _CLASSIFICATION_DEFAULTS, task="multiclass", num_classes=num_classes, **options
    )


def multilabel_metrics(num_labels: int, *metric_funcs: Any, mode: str = "global", **options: Any) -> Metrics:
    """auroc, auprc, acc, f1 and mcc of scores such as ``(n, labels)`` against 0 and 1 in the same shape.

    acc and mcc pool all cells. `average` governs auroc, auprc and f1, and is ``"macro"`` by default.

    >>> metrics = multilabel_metrics(2)
    >>> metrics.update([[0.9, 0.2], [0.6, 0.7]], [[1, 0], [0, 1]])
    >>> metrics.avg.acc
    0.75
    """
    return _create_metrics(
        mode, metric_funcs, _CLASSIFICATION_DEFAULTS, task="multilabel", num_labels=num_labels, **options
    )


def regression_metrics(*metric_funcs: Any, mode: str = "global", **options: Any) -> Metrics:
    """pearson, spearman, r2, mse and rmse of predictions against targets of the same shape, as means over outputs.

    `num_outputs` comes first or by keyword. It is 1 unless a descriptor gives it.

    >>> metrics = regression_metrics()
    >>> metrics.update([1.0, 2.0, 4.0], [1.0, 2.0, 3.0])
    >>> metrics.avg.r2
    0.5
    """
    size = {}
    if metric_funcs and isinstance(metric_funcs[0], Number):
        size, metric_funcs = {"num_outputs": metric_funcs[0]}, metric_funcs[1:]
    return _create_metrics(mode, metric_funcs, _REGRESSION_DEFAULTS, task="regression", **size, **options)


class Registry(Mapping[str, Callable[..., Any]]):
    """Factories by name, in any case.

    >>> METRICS.build(type="multiclass", mode="stream", num_classes=10)
    StreamMetrics('auroc', 'auprc', 'acc', 'f1', 'mcc')
    """

    def __init__(self, **factories: Callable[..., Any]) -> None:
        self._factories = factories

    def register(self, factory: Any = None, name: str | None = None, *, override: bool = False) -> Any:
        """Add a factory under `name`, by default its own. It also works as a decorator, with or without the name."""
        if not callable(factory):
            return lambda function: self.register(function, factory or name, override=override)
        name = (name or factory.__name__).lower()
        if name in self and not override:
            raise ValueError(f"{name!r} is registered already; choose another name, or pass override=True")
        self._factories[name] = factory
        return factory

    def build(self, config: str | Mapping[str, Any] | None = None, /, *args: Any, **options: Any) -> Any:
        """Call the factory that is named by position, by ``type=``, or by ``"type"`` in a mapping of options.

        `num_labels` can stand in for `num_classes` or `num_outputs`.
        """
        options = {**config, **options} if isinstance(config, Mapping) else {"type": config, **options}
        name = str(options.pop("type", None)).lower()
        if name not in self:
            raise ValueError(f"type must be one of {list(self)}, got {name!r}")
        if name in SIZE_OPTIONS and not args:
            size = SIZE_OPTIONS[name]
            sizes = {options.pop(option, None) for option in (size, "num_labels")} - {None}
            if len(sizes) > 1 or not (sizes or name == "regression"):
                raise ValueError(f"{name} metrics need one {size}, got {sorted(sizes)}")
            args = tuple(sizes)
        elif name == "binary" and options.get("num_labels") == 1:
            del options["num_labels"]
        return self[name](*args, **options)

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return self._factories[name.lower()]

    def __iter__(self) -> Iterator[str]:
        return iter(self._factories)

    def __len__(self) -> int:
        return len(self._factories)


METRICS = Registry(
    binary=binary_metrics, multiclass=multiclass_metrics, multilabel=multilabel_metrics, regression=regression_metrics
)
