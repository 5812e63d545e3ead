"""MLflow, through a client and a run id, on a worker thread.

MLflow merges metric rows that are equal in key, step, time and value, and an artifact replaces one at the same path.
Times and paths come from the report, so a repeated delivery is stored once. Metrics are sent first and artifacts at the
commit, so a failing artifact store does not delay the charts.
"""

import copy
import functools
import itertools
import json
import os
import shutil
import tempfile
import weakref
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

lazy import mlflow

from trackmetrics.delivery.consumer import get_log_root
from trackmetrics.delivery.journal import Term
from trackmetrics.delivery.lifecycle import FLUSH_TIMEOUT_SECONDS, iterate_open_sinks, run_completion_hooks
from trackmetrics.formats.json_fields import encode_json, to_json_types
from trackmetrics.formats.ledger import LedgerLine, LedgerReader, SearchFilter
from trackmetrics.records import Figure, Image, Table, TimestampedReport
from trackmetrics.sinks.base import TrackerSink
from trackmetrics.sinks.names import KeySanitizer, compute_digest, get_figure_path
from trackmetrics.sinks.overview import create_overview_scalars
from trackmetrics.sinks.rendering import convert_figures, render_png
from trackmetrics.sinks.tables import tabulate, to_csv

ARTIFACT_ROOT = "trackmetrics"
LEDGER_PATH = f"{ARTIFACT_ROOT}/ledger"
SUMMARY_PATH = f"{ARTIFACT_ROOT}/summary.json"
DATED_SUMMARY_PATH = f"{ARTIFACT_ROOT}/dated-summary.json"
TERMS_PREFIX = "z_"  # MLflow cannot hide a metric, and orders its charts by key.
# Databricks has a quota of points per run. Past this many, the distance between logged steps grows with the step, so
# the total grows only logarithmically.
UNTHINNED_POINT_COUNT = 50_000

sanitize_key = KeySanitizer(r"[^\w.\- ]", 250).sanitize


class MLflowSink(TrackerSink):
    """Logs to the run `run_id` through an ``MlflowClient``.

    Its write-ahead log is a directory named after the run, under `spill`, or else under the environment variable
    ``TRACKMETRICS_SPILL_DIR``, or else under ``trackmetrics-undelivered``.
    """

    is_buffered = sends_in_background = commits_in_background = True

    def __init__(self, client: Any, run_id: str, *, spill: str | os.PathLike[str] | None = None) -> None:
        if not hasattr(client, "log_batch") or not isinstance(run_id, str):
            raise TypeError(
                f"MLflowSink takes an MlflowClient and a run id, such as run.info.run_id; "
                f"got {type(client).__name__} and {type(run_id).__name__}"
            )
        self.client, self.run_id, self._log_root = client, run_id, get_log_root(spill)
        self.binding = ("mlflow", client.tracking_uri, run_id)
        self.push_target = f"mlflow:{run_id}"
        self._summary: dict[str, Any] | None = None
        self._summary_steps: dict[str, int] = {}
        self._has_point_quota = str(client.tracking_uri).startswith("databricks")
        _flush_before_termination()

    @property
    def identity(self) -> Hashable:
        return ("mlflow", self.run_id)

    def __repr__(self) -> str:
        return f"the MLflow run {self.run_id}"

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(MLflowSink, spill=self._log_root), (self.client, self.run_id)

    def get_log_directory(self) -> Path:
        return self._log_root / sanitize_key(self.run_id)

    def get_min_step_distance(self, step: int, key_count: int) -> int:
        return step * key_count // UNTHINNED_POINT_COUNT if self._has_point_quota else 0

    def annotate(self, report: TimestampedReport) -> TimestampedReport:
        model_id = mlflow.get_active_model_id()  # It is thread-local.
        return copy.replace(report, model_id=model_id) if model_id else report

    def send(self, reports: Sequence[TimestampedReport]) -> None:
        create_metric = mlflow.entities.Metric
        metrics = []
        for report in reports:
            steps = self._select_summary_steps(report) if report.summary else {}
            time, step, model_id = report.time // 1000, report.step, report.model_id
            metrics += [
                create_metric(sanitize_key(key), float(value), time, steps.get(key, step), model_id=model_id)
                for key, value in _collect_metrics(report).items()
            ]
        self.client.log_batch(self.run_id, metrics=metrics, synchronous=True)

    def _select_summary_steps(self, report: TimestampedReport) -> dict[str, int]:
        """MLflow shows a key's value at its highest step, so a summary value is never logged below an earlier one."""
        keys = report.summary.keys() - report.scalars.keys()
        if new_keys := keys - self._summary_steps.keys():
            stored_keys = self.client.get_run(self.run_id).data.metrics
            for key in new_keys:
                name = sanitize_key(key)
                points = self.client.get_metric_history(self.run_id, name) if name in stored_keys else ()
                self._summary_steps[key] = max((point.step for point in points), default=report.step)
        steps = {key: max(self._summary_steps[key], report.step) for key in keys}
        self._summary_steps |= steps
        return steps

    def commit(self, reports: Iterable[TimestampedReport]) -> int:
        batch = list(reports)
        files = self._create_summary_files(batch)
        if text := "".join(f"{entry}\n" for report in batch for entry in report.ledger):
            files[f"{LEDGER_PATH}/{batch[0].time}-{compute_digest(text)}.jsonl"] = text.encode()
        for report in batch:
            for converted in convert_figures(self, report.figures, functools.partial(_create_figure_files, report)):
                files |= converted
        if files:
            with tempfile.TemporaryDirectory() as directory:
                for name, content in files.items():
                    Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
                    Path(directory, name).write_bytes(content)
                self.client.log_artifacts(self.run_id, directory)
        return max((report.sequence for report in batch), default=0)

    def _create_summary_files(self, reports: Sequence[TimestampedReport]) -> dict[str, bytes]:
        """Each value is stored with its time, so that a late `push` does not restore an older one."""
        updates = [(key, [report.time, value]) for report in reports for key, value in report.summary.items()]
        if not updates:
            return {}
        if self._summary is None:
            self._summary = self._download_summary()
        for key, dated in updates:
            if dated[0] >= self._summary.get(key, dated)[0]:
                self._summary[key] = dated
        values = to_json_types({key: value for key, (_, value) in sorted(self._summary.items())})
        return {
            SUMMARY_PATH: json.dumps(values, indent=2).encode(),
            DATED_SUMMARY_PATH: encode_json(self._summary).encode(),
        }

    def _download_summary(self) -> dict[str, Any]:
        # A kill during the upload can leave a truncated file in a local artifact store.
        with tempfile.TemporaryDirectory() as directory, suppress(json.JSONDecodeError):
            for file in self._download(DATED_SUMMARY_PATH, directory):
                return json.loads(file.read_bytes())
        return {}

    def _download(self, path: str, directory: str) -> list[Path]:
        """Download the artifact file or directory `path`, if it exists, and return the local files."""
        if not any(artifact.path == path for artifact in self.client.list_artifacts(self.run_id, ARTIFACT_ROOT)):
            return []
        local_path = Path(self.client.download_artifacts(self.run_id, path, directory))
        return sorted(local_path.iterdir()) if local_path.is_dir() else [local_path]

    def open_ledger(self) -> LedgerReader:
        reader = _DownloadedLedger(self.run_id)
        reader.files = self._download(LEDGER_PATH, reader.directory)
        return reader

    def has_terms_without_ledger(self) -> bool:
        return any(
            key.startswith(("terms/", f"{TERMS_PREFIX}terms/")) for key in self.client.get_run(self.run_id).data.metrics
        )

    def read_stored_terms(self, keys: Collection[str]) -> Iterator[Term]:
        # A run that version 0.1 started has terms without the prefix.
        stored_keys = self.client.get_run(self.run_id).data.metrics
        for key, prefix in itertools.product(keys, ("", TERMS_PREFIX)):
            name = sanitize_key(prefix + key)
            for point in self.client.get_metric_history(self.run_id, name) if name in stored_keys else ():
                yield Term(point.timestamp * 1000, point.step, key, point.value)


class _DownloadedLedger:
    def __init__(self, run_id: str) -> None:
        self._run_id, self.directory = run_id, tempfile.mkdtemp(prefix="trackmetrics-")
        self.files: list[Path] = []
        weakref.finalize(self, shutil.rmtree, self.directory, ignore_errors=True)

    def __call__(self, search: SearchFilter) -> Iterator[LedgerLine]:
        for file in self.files:
            with file.open("rb") as stream:
                for line_number, line in search.select(enumerate(stream, 1)):
                    if line.endswith(b"\n"):
                        location = f"mlflow:{self._run_id}, {LEDGER_PATH}/{file.name}, line {line_number}"
                        yield LedgerLine(line[:-1].decode(errors="replace"), location)


def _collect_metrics(report: TimestampedReport) -> dict[str, float]:
    terms = {TERMS_PREFIX + key: value for key, value in report.terms.items()}
    return create_overview_scalars(report) | report.summary | report.scalars | terms


def _create_figure_files(report: TimestampedReport, figure: Figure) -> dict[str, bytes]:
    path, files = get_figure_path(figure.key, report.step, report.time), {}
    if not isinstance(figure, Table):
        files[f"{path}.png"] = render_png(figure)
    if not isinstance(figure, Image):
        files[f"{path}.csv"] = to_csv(tabulate(figure)).encode()
    return files


@functools.cache
def _flush_before_termination() -> None:
    """Wrap ``MlflowClient.set_terminated``, which ends every run, since MLflow has no callback for that event."""
    set_terminated = mlflow.MlflowClient.set_terminated

    @functools.wraps(set_terminated)
    def flush_and_terminate(client: object, run_id: str, *arguments: object, **options: object) -> None:
        run_completion_hooks()
        for sink, dispatcher in iterate_open_sinks():
            if isinstance(sink, MLflowSink) and sink.run_id == run_id:
                dispatcher.flush(FLUSH_TIMEOUT_SECONDS)
        set_terminated(client, run_id, *arguments, **options)

    mlflow.MlflowClient.set_terminated = flush_and_terminate
