"""An in-memory sink."""

import trackmetrics as tm
from trackmetrics.records import Ratios, Scalars, Summary


class RecordingSink(tm.sinks.Sink):
    """Stores every report that it receives in `reports`."""

    def __init__(self):
        self.reports = []

    def write(self, report):
        self.reports.append(report)

    def get_records(self, record_type):
        return [record for report in self.reports for record in report.records if isinstance(record, record_type)]

    def get_points(self, key):
        """Return the ``(step, value)`` pairs logged under `key`."""
        return [
            (report.step, record.values[key])
            for report in self.reports
            for record in report.records
            if isinstance(record, Scalars | Ratios) and key in record.values
        ]

    def sum_values(self, key):
        return sum(value for _, value in self.get_points(key))

    def compute_ratio(self, key):
        """Return ``sum(num) / sum(den)`` over the logged terms of `key`."""
        return self.sum_values(f"terms/{key}/num") / self.sum_values(f"terms/{key}/den")

    def get_keys(self):
        return {key for record in self.get_records(Scalars | Ratios) for key in record.values}

    def get_summary(self):
        return {key: value for record in self.get_records(Summary) for key, value in record.values.items()}

    def get_figures(self):
        return {record.key: record for record in self.get_records(object) if hasattr(record, "key")}
