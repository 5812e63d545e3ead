"""One-shot functions, which give a container's number for one batch as a float64 tensor.

Each takes ``(input, target)``, the options of its descriptor, `mask`, `sample_weight`, `class_dim` and
`class_names`. The task follows from `num_classes` or `num_labels`, and is otherwise binary. A keyword that only
TorchMetrics knows sends the preprocessed tensors on to its function, whose conventions then apply.

>>> accuracy([0.9, 0.2, 0.4, 0.8], [1, 0, 1, 1]).item()
0.75
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
lazy import torchmetrics.functional

from trackmetrics.backends import copy_to_host, exclude_from_compilation
from trackmetrics.functional import counting, ranking
from trackmetrics.functional.formula import Formula
from trackmetrics.functional.oneshot import create_plan, evaluate_batch
from trackmetrics.functional.options import validate_option
from trackmetrics.functional.plan import Plan
from trackmetrics.functional.state import build_metric_state
from trackmetrics.inputs.batch import Batch, join_planes
from trackmetrics.inputs.class_names import index_class_names, list_class_names
from trackmetrics.inputs.parser import BatchParser
from trackmetrics.inputs.task import SIZE_OPTIONS
from trackmetrics.inputs.validation import ValidatedBatch
from trackmetrics.statistics.samples import SAMPLE_COUNTS_KEY, SampleCounts
from trackmetrics.statistics.scores import StoredScores

_IMMUTABLE_TYPES = {int, float, str, bool, type(None)}


@lru_cache(maxsize=256, typed=True)
def _prepare(
    formula_class: Callable[..., Formula],
    class_dim: int | None = None,
    class_names: tuple[str, ...] = (),
    **options: Any,
) -> tuple[Plan, BatchParser]:
    plan = create_plan(formula_class(**options), class_indices=index_class_names(class_names))
    if class_names:
        list_class_names(plan.task, class_names)
    return plan, plan.create_parser(class_dim)


def _define_function(formula_class: type[Formula], name: str, torchmetrics_name: str | None) -> Callable[..., Tensor]:
    accepted = set(formula_class.list_accepted_options())

    def evaluate(
        input: Any,
        target: Any,
        *,
        mask: Any = None,
        sample_weight: Any = None,
        class_dim: int | None = None,
        class_names: Sequence[str] = (),
        **options: Any,
    ) -> Tensor:
        foreign_options = {key: options.pop(key) for key in options.keys() - accepted}
        if foreign_options and torchmetrics_name is None:
            raise TypeError(f"{name} has no option {min(foreign_options)!r}; it takes {', '.join(sorted(accepted))}")
        for key, value in options.items():
            if type(value) not in _IMMUTABLE_TYPES:  # The cache must not be keyed by something that can change.
                options[key] = validate_option(key, value)
        class_dim = None if class_dim is None else validate_option("class_dim", class_dim)
        plan, parser = _prepare(formula_class, class_dim, tuple(map(str, class_names)), **options)  # type: ignore[arg-type]
        batch = parser.parse_clean(input, target) if mask is sample_weight is None else None
        batch = batch or parser.parse(input, target, mask, sample_weight)[0]
        if foreign_options:
            return _call_torchmetrics(str(torchmetrics_name), plan, batch, foreign_options)
        return evaluate_batch(plan, batch, ignores_sigmoid=formula_class in (ranking.AUROC, ranking.AUPRC))

    *parameters, _ = inspect.signature(evaluate).parameters.values()
    declared = inspect.signature(formula_class).parameters
    parameters += [declared[key].replace(kind=inspect.Parameter.KEYWORD_ONLY) for key in sorted(accepted)]
    vars(evaluate).update(descriptor_class=formula_class, __signature__=inspect.Signature(parameters))
    evaluate.__name__ = evaluate.__qualname__ = name
    summary = str(formula_class.__doc__).splitlines()[0]
    evaluate.__doc__ = f"{summary}\n\nThe one-shot form of `{formula_class.__name__}`."
    return exclude_from_compilation(evaluate)


def _call_torchmetrics(name: str, plan: Plan, batch: ValidatedBatch, foreign_options: Mapping[str, Any]) -> Tensor:
    task, (formula,) = plan.task, plan.formulas.values()
    for option, value in ("classes", formula.explicit_options.get("classes")), ("sample_weight", batch.weights):
        if value is not None:
            raise TypeError(f"{option}= cannot be combined with {min(foreign_options)}=, which only TorchMetrics knows")
    rows = Batch(task, join_planes(batch))
    view = plan.create_view(copy_to_host({SAMPLE_COUNTS_KEY: SampleCounts(task, True).reduce(rows, False)}))
    state = build_metric_state(task, StoredScores(task).finalize((rows.chunk,)), view.is_logits)
    options = {"top_k" if key == "k" else key: getattr(formula, key) for key in formula.options if key != "classes"}
    options |= {SIZE_OPTIONS[task.kind]: task.column_count} if task.kind in SIZE_OPTIONS else {}
    options |= {key: value for key, value in formula.explicit_options.items() if key == "zero_division"}
    options["ignore_index"] = task.ignore_index if task.kind == "multilabel" else None
    function = getattr(torchmetrics.functional, name)
    return function(state.preds, state.targets, task=task.kind, **{**options, **foreign_options})


accuracy = _define_function(counting.Accuracy, "accuracy", "accuracy")
auroc = _define_function(ranking.AUROC, "auroc", "auroc")
auprc = _define_function(ranking.AUPRC, "auprc", "average_precision")
balanced_accuracy = _define_function(counting.BalancedAccuracy, "balanced_accuracy", None)
dice = _define_function(counting.Dice, "dice", None)
f1_score = _define_function(counting.F1, "f1_score", "f1_score")
hamming_loss = _define_function(counting.HammingLoss, "hamming_loss", "hamming_distance")
iou = _define_function(counting.IoU, "iou", "jaccard_index")
jaccard_index = _define_function(counting.Jaccard, "jaccard_index", "jaccard_index")
precision = _define_function(counting.Precision, "precision", "precision")
recall = _define_function(counting.Recall, "recall", "recall")
specificity = _define_function(counting.Specificity, "specificity", "specificity")
_fbeta_score = _define_function(counting.FBeta, "fbeta_score", "fbeta_score")


def fbeta_score(input: Any, target: Any, beta: float, **options: Any) -> Tensor:
    """`f1_score` with recall counting `beta` times as much as precision. The one-shot form of `FBeta`."""
    return _fbeta_score(input, target, beta=beta, **options)


@exclude_from_compilation
def multilabel_binned_auprc(
    input: Any,
    target: Any,
    num_labels: int | None = None,
    *,
    threshold: int | list[float] | Tensor = 100,
    average: str | None = "macro",
    optimization: str = "vectorized",
) -> tuple[Tensor, Tensor]:
    """Return `binned_auprc` of probabilities or logits of shape ``(samples, labels)``, and the thresholds.

    Labels without positives are NaN and stay out of the mean. Both values of `optimization` run one algorithm, whose
    memory does not grow with samples times thresholds.

    >>> value, thresholds = multilabel_binned_auprc([[0.9, 0.2], [0.6, 0.7]], [[1, 0], [0, 1]], threshold=3)
    >>> value.item(), thresholds.tolist()
    (0.75, [0.0, 0.5, 1.0])
    """
    validate_option("optimization", optimization)
    if num_labels is None:
        shape = tuple(input.shape) if hasattr(input, "shape") else (len(input), len(input[0]))
        if len(shape) != 2:
            raise ValueError(f"input must have the shape (samples, labels), got {shape}; or pass num_labels")
        num_labels = shape[1]
    thresholds = threshold if isinstance(threshold, int) else validate_option("thresholds", threshold)
    plan, parser = _prepare(ranking.binned_auprc, threshold=thresholds, num_labels=num_labels, average=average)
    value = evaluate_batch(plan, parser.parse(input, target)[0])
    (formula,) = plan.formulas.values()
    return value, torch.tensor(formula.explicit_options["thresholds"], device=value.device)
