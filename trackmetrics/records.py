"""What a sink receives: finished, tracker-neutral data.

Keys are complete, with ``/`` between their parts, and may hold any text. Curves are already thinned and tables already
cut to size. Nothing changes a record after it is made, so a sink may queue it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

Cell = str | int | float | bool | None
Number = int | float


@dataclass(slots=True)
class Scalars:
    """Points for line charts, by key."""

    values: dict[str, float]


@dataclass(slots=True)
class Ratios:
    """Numerators and denominators under ``terms/.../num`` and ``terms/.../den``, to be stored without rounding.

    They are increments: two at one step must both survive.
    """

    values: dict[str, Number]


@dataclass(slots=True)
class Heatmap:
    """A square matrix with the true class in rows and the predicted class in columns.

    The `caption` of a figure says what data it covers, such as ``"val, epoch 3, 360 samples"``.
    """

    key: str
    labels: Sequence[str]
    counts: np.ndarray
    caption: str = ""


@dataclass(slots=True)
class Line:
    """One series of `Curves`.

    A precision-recall line also has `counts`, of shape ``(4, T)``: true positives, false positives, true negatives and
    false negatives at ``T`` evenly spaced probability thresholds from 0 to 1. `thresholds` has the probability
    threshold of each point of a precision-recall or ROC line.
    """

    name: str
    x: np.ndarray
    y: np.ndarray
    area: float | None = None
    counts: np.ndarray | None = None
    thresholds: np.ndarray | None = None


@dataclass(slots=True)
class Curves:
    """At most ten series on one pair of axes. All kinds but ``scatter`` lie in the unit square.

    Attributes:
        operating_points: By line name, the ``(x, y)`` of the predictions that the count metrics use.
        decision_rule: How those predictions are made, such as ``"threshold 0.5"``.
        baselines: By line name, the precision of random scores, which is the share of positives.
    """

    key: str
    kind: Literal["pr", "roc", "reliability", "scatter"]
    title: str
    x_label: str
    y_label: str
    lines: Sequence[Line]
    caption: str = ""
    operating_points: dict[str, tuple[float, float]] = field(default_factory=dict)
    decision_rule: str = ""
    baselines: dict[str, float] = field(default_factory=dict)


@dataclass(slots=True)
class Histogram:
    """Counts over shared bin `edges` for a few named series. A lone series has the empty name."""

    key: str
    x_label: str
    edges: np.ndarray
    series: dict[str, np.ndarray]
    caption: str = ""


@dataclass(slots=True)
class Table:
    """Rows of plain cells, at most 10,000."""

    key: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]


@dataclass(slots=True)
class Image:
    """An image, as the bytes of a PNG file."""

    key: str
    png: bytes


@dataclass(slots=True)
class Summary:
    """Values that describe the whole run. Each replaces the one stored under its key and leaves the others."""

    values: dict[str, Number]


@dataclass(slots=True)
class Ledger:
    """One ledger entry: a line of ASCII JSON, to be kept whole and off the dashboards."""

    text: str


Plot = Heatmap | Curves | Histogram
Figure = Plot | Table | Image
Record = Scalars | Ratios | Summary | Ledger | Figure


@dataclass(slots=True)
class Report:
    """The records of one call. Each phase has its own step axis, on which several reports may share a step.

    Attributes:
        time: Set on delivery, in microseconds since 1970. A report that is delivered again has the same.
    """

    step: int
    phase: str | None
    epoch: int | None
    records: Sequence[Record]
    time: int = field(default=0, compare=False)


@dataclass(slots=True)
class TimestampedReport:
    """A report with its records grouped by type, as it is stored and delivered.

    Attributes:
        time: Microseconds since 1970. Equal in every copy of the report, so it identifies a repeated delivery.
        sequence: Increases with the position in the destination's write-ahead log. 0 outside that log.
        model_id: The MLflow model that was active when the report was logged.
    """

    time: int
    step: int
    phase: str | None
    epoch: int | None
    scalars: dict[str, float] = field(default_factory=dict)
    terms: dict[str, Number] = field(default_factory=dict)
    summary: dict[str, Number] = field(default_factory=dict)
    figures: list[Figure] = field(default_factory=list)
    ledger: list[str] = field(default_factory=list)
    sequence: int = 0
    model_id: str | None = None

    def assign_sequence(self, sequence: int) -> None:
        self.sequence = sequence

    def add_record(self, record: Record) -> None:
        if isinstance(record, Scalars):
            self.scalars.update(record.values)
        elif isinstance(record, Ratios):
            self.terms = add_terms(self.terms, record.values)
        elif isinstance(record, Ledger):
            self.ledger.append(record.text)
        elif isinstance(record, Summary):
            self.summary.update(record.values)
        else:
            self.figures.append(record)

    def to_report(self) -> Report:
        numeric = (Scalars(self.scalars), Ratios(self.terms), Summary(self.summary))
        records = [*(record for record in numeric if record.values), *map(Ledger, self.ledger), *self.figures]
        return Report(self.step, self.phase, self.epoch, records, self.time)


def add_terms(left: dict[str, Number], right: dict[str, Number]) -> dict[str, Number]:
    """Return the key-wise sum, without modifying either argument."""
    return left | {key: left.get(key, 0) + value for key, value in right.items()} if left else dict(right)
