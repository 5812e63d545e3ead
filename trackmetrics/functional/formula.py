"""Descriptors that are formulas over mergeable statistics."""

import copy
import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from trackmetrics.functional.descriptor import MetricFunc
from trackmetrics.functional.view import StatisticView
from trackmetrics.inputs.conversion import ClassIndices
from trackmetrics.inputs.task import CLASSIFICATION_KINDS, SIZE_OPTIONS, Task
from trackmetrics.statistics.base import Statistic
from trackmetrics.statistics.means import MetricValue

type Terms = tuple[Any, Any]  # A numerator and a denominator: numbers, arrays with one per column, or dicts of those.

FORMULA_REGISTRY: dict[str, type[Formula]] = {}  # By stored name. These are the only classes that a ledger can name.


class Binding(NamedTuple):
    """What a container tells its formulas."""

    task: Task
    is_stream: bool = False
    class_indices: ClassIndices | None = None


class Formula(MetricFunc):
    """A descriptor that is a formula over statistics. `bind` returns a frozen copy for one task, which is evaluated.

    Attributes:
        stored_name: The name in checkpoints and ledgers, given as a class keyword. By default it is the import path.
        options: The names of its options, whose defaults are class attributes.
        positional: The options that may be given by position.
        inherited: The options that default to the container's.
        requires_scores: Whether class indices are not enough.
        requires_full_pass: Whether evaluating it takes a pass over all the data, or over a sketch of it.
        requires_each_batch: Whether it must see each batch by itself.
        ranks_groups: Whether it can rank the stored scores of all groups at once.
    """

    stored_name: ClassVar[str]
    tasks: ClassVar[tuple[str, ...]] = CLASSIFICATION_KINDS
    options: ClassVar[tuple[str, ...]] = ()
    positional: ClassVar[tuple[str, ...]] = ()
    inherited: ClassVar[tuple[str, ...]] = ("threshold", "average")
    requires_scores = True
    requires_full_pass = False
    requires_each_batch = False
    ranks_groups = False

    binding: Binding
    statistics: Sequence[Statistic[Any]] = ()
    _is_frozen = False
    _undeclared: Mapping[str, str] = frozendict()  # What a user's subclass holds beside its options.

    def __init_subclass__(cls, stored_name: str | None = None) -> None:
        # Under the spawn start method, a script's module has another name in each child process.
        cls.stored_name = stored_name or normalize_stored_name(f"{cls.__module__}.{cls.__qualname__}")
        FORMULA_REGISTRY[cls.stored_name] = cls
        parameter = inspect.Parameter
        cls.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
            [
                parameter(
                    name,
                    parameter.POSITIONAL_OR_KEYWORD if name in cls.positional else parameter.KEYWORD_ONLY,
                    default=getattr(cls, name, None),
                )
                for name in dict.fromkeys((*cls.positional, *cls.list_accepted_options(), "name"))
            ]
        )

    def __init__(self, *args: Any, **options: Any) -> None:
        class_name, accepted = type(self).__name__, self.list_accepted_options()
        if len(args) >= 2 and all(isinstance(value, list) or getattr(value, "ndim", 0) for value in args[:2]):
            raise TypeError(
                f"{class_name} is a descriptor, which takes options and no data. Write "
                f"F.{class_name}()(tm.MetricState(input, target)), or pass F.{class_name}() to a container"
            )
        if len(args) > len(self.positional) or options.keys() & self.positional[: len(args)]:
            raise TypeError(f"{class_name} takes {self.positional} by position, once each; got {args}")
        options = dict(zip(self.positional, args)) | options
        self.name = options.pop("name", None) or getattr(self, "name", class_name)
        if unknown := sorted(options.keys() - accepted):
            raise TypeError(f"{class_name} has no option {unknown[0]!r}; it takes {', '.join(accepted)}")
        self._set_options({"task": self.task} | options)

    def __setattr__(self, name: str, value: object) -> None:
        if self._is_frozen:
            raise AttributeError(
                f"{self!r} is part of a container, so {name} is fixed; make a new descriptor and container"
            )
        if name in self.list_accepted_options():
            self._set_options({name: value})
        else:
            vars(self)[name] = value

    @classmethod
    def list_accepted_options(cls) -> tuple[str, ...]:
        sizes = [SIZE_OPTIONS[kind] for kind in ((cls.task,) if cls.task else cls.tasks) if kind in SIZE_OPTIONS]
        label_options = () if cls.task == "regression" else ("ignore_index", "from_logits")
        return *cls.options, *(() if cls.task else ("task",)), *sizes, *label_options

    def bind(self, binding: Binding, settings: Mapping[str, Any] = frozendict()) -> Self:
        """Return a frozen copy for one container, which was given `settings`."""
        if binding.task.kind not in self.tasks:
            raise ValueError(f"{self!r} is for {' or '.join(self.tasks)} tasks, but the task is {binding.task.kind}")
        bound = copy.copy(self)
        attributes = vars(bound)
        if "." in self.stored_name and not hasattr(self, "binding"):
            declared = {
                *self.options,
                *self.explicit_options,
                "explicit_options",
                "name",
                "higher_is_better",
                "_is_frozen",
            }
            attributes["_undeclared"] = {
                name: repr(value) if isinstance(value, str | int | float) else type(value).__name__
                for name, value in vars(self).items()
                if name not in declared
            }
        attributes.update(
            {name: settings[name] for name in self.inherited if name in settings and name in self.options}
        )
        attributes.update(self.explicit_options, binding=binding, _is_frozen=True)
        attributes.update(bound.resolve_options())
        attributes["statistics"] = tuple(bound.declare_statistics())
        vars(self)["_is_frozen"] = True  # A later assignment would not reach the copy.
        return bound

    def resolve_options(self) -> dict[str, Any]:
        """Check the options against `binding`, and return the attributes that it changes."""
        return {}

    def declare_statistics(self) -> Sequence[Statistic[Any]]:
        """Return the statistics to keep for `binding`."""
        raise NotImplementedError

    def declare_batch_statistics(self) -> Sequence[Statistic[Any]]:
        """Return the statistics to keep for the last batch only."""
        return ()

    @property
    def result_columns(self) -> Sequence[int] | None:
        """The classes of a per-class result."""
        return None

    @property
    def group_formula(self) -> Formula:
        """The formula whose value for one group's data is this one's."""
        return self

    def describe(self) -> dict[str, Any]:
        """Return plain data from which the formula can be made again, unless it has attributes that are not options."""
        options = {name: getattr(self, name) for name in self.options}
        if self._undeclared:
            return {"formula": None, "options": {**options, **self._undeclared}}
        return {"formula": self.stored_name, "options": options}

    def compute(self, view: StatisticView) -> Any:
        """Return the value for data that has samples, with the view's leading axes and one for `result_columns`."""
        raise NotImplementedError

    def compute_terms(self, view: StatisticView) -> Terms | None:
        """Return a numerator and a denominator that add up over batches, if the metric is their ratio."""
        return None

    def evaluate(self, view: StatisticView) -> MetricValue:
        """Return `compute`, with NaN wherever there are no samples."""
        columns = self.result_columns
        if not view.sample_count:
            return math.nan if columns is None else np.full(len(columns), math.nan)
        value = self.compute(view)
        if not view.sample_counts.ndim:
            return float(value) if columns is None else value
        is_empty = view.sample_counts == 0
        return np.where(is_empty if columns is None else is_empty[..., None], math.nan, value)


def normalize_stored_name(name: str) -> str:
    return name.replace("__mp_main__.", "__main__.", 1) if name.startswith("__mp_main__.") else name


def define_task_variants[F: Formula](generic: type[F], stem: str) -> tuple[type[F], type[F], type[F]]:
    """Define the descriptors ``binary_<stem>``, ``multiclass_<stem>`` and ``multilabel_<stem>`` of a formula."""

    def define(kind: str, applicable: tuple[str, ...]) -> Any:
        excluded = {"threshold", "average", "k"}.difference(applicable) | ({"classes"} if kind == "binary" else set())
        options = tuple(name for name in generic.options if name not in excluded)
        size = (SIZE_OPTIONS[kind],) if kind in SIZE_OPTIONS else ()
        positional = (*size, *generic.positional, *(name for name in applicable if name in options), "ignore_index")
        members = {"task": kind, "options": options, "positional": positional}
        name, origin = f"{kind}_{stem}", {"__module__": generic.__module__, "__doc__": generic.__doc__}
        return type(name, (generic,), {**members, **origin}, stored_name=name)

    return (
        define("binary", ("threshold",)),
        define("multiclass", ("average", "k")),
        define("multilabel", ("threshold", "average")),
    )
