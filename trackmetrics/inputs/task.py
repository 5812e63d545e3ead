"""The kind of prediction that is scored."""

from dataclasses import dataclass
from functools import cached_property

CLASSIFICATION_KINDS = ("binary", "multiclass", "multilabel")
SIZE_OPTIONS = frozendict(multiclass="num_classes", multilabel="num_labels", regression="num_outputs")
DEFAULT_IGNORE_INDEX = -100


@dataclass(frozen=True)
class Task:
    """The settings that decide how inputs are read.

    Attributes:
        kind: One of `CLASSIFICATION_KINDS`, ``"regression"``, or ``"plain"`` for tensors that go to callables as given.
        column_count: The number of classes, labels or outputs, and 1 for a binary task.
    """

    kind: str
    column_count: int = 1
    ignore_index: int | None = DEFAULT_IGNORE_INDEX
    from_logits: bool | None = None
    ignore_nan: bool = True

    @cached_property
    def target_count(self) -> int:
        """The number of targets in one sample."""
        return 1 if self.kind == "multiclass" else self.column_count

    @cached_property
    def class_count(self) -> int:
        """The number of values that a label can take."""
        return self.column_count if self.kind == "multiclass" else 2

    @cached_property
    def ignores_class(self) -> bool:
        """Whether `ignore_index` is a valid label."""
        return self.ignore_index is not None and 0 <= self.ignore_index < self.class_count
