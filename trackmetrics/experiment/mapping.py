"""From a framework's names for its metrics to standard ones."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MetricName:
    """The name that a metric is logged under, and the one that a framework reports it under.

    >>> MetricName("accuracy", "metrics/top1").standard_name
    'accuracy'
    """

    standard_name: str
    framework_name: str

    def __post_init__(self) -> None:
        if not all(isinstance(name, str) and name for name in (self.standard_name, self.framework_name)):
            raise TypeError(f"both names must be text that is not empty, got {self!r}")


class MetricMapping:
    """The `MetricName`s of the phases ``train``, ``val`` and ``test``, which `mappings` lists by phase.

    >>> mapping = MetricMapping()
    >>> mapping.add_metric("val", MetricName("accuracy", "metrics/top1"))
    >>> mapping.get_mapping("val"), mapping.get_mapping("train")
    ({'metrics/top1': 'accuracy'}, {})
    """

    def __init__(self) -> None:
        self.mappings: dict[str, list[MetricName]] = {"train": [], "val": [], "test": []}

    def add_metric(self, phase: str, metric: MetricName) -> None:
        """Add a name to a phase. Of two with one framework name, the later is used."""
        if phase not in self.mappings:
            raise ValueError(f"phase must be one of {list(self.mappings)}, got {phase!r}")
        if not isinstance(metric, MetricName):
            raise TypeError(f"metric must be a MetricName(standard_name, framework_name), got {metric!r}")
        self.mappings[phase].append(metric)

    def get_mapping(self, phase: str | None = None) -> dict[str, str]:
        """The standard names of a phase by framework name. Empty without a phase, or for any other than the three."""
        return {metric.framework_name: metric.standard_name for metric in self.mappings.get(phase or "", ())}
