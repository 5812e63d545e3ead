"""Real trackers in a temporary directory, read back by our keys.

    with open_tracker("mlflow", tmp_path) as tracker:
        metrics.log_to(tracker.target, step=0, phase="val")
    tracker.read_scalars("val/acc/avg")  # [(0, 0.5)]
    tm.replay(tracker.source)

Reading closes the tracker first, since W&B's file is complete only then.
"""

import atexit
import functools
import html
import json
import math
import shutil
import sys
import tempfile
from pathlib import Path

from trackmetrics import sinks
from trackmetrics.sinks import mlflow as mlflow_sink
from trackmetrics.sinks import names, wandb_files
from trackmetrics.sinks import tensorboard as tensorboard_sink
from trackmetrics.sinks import wandb as wandb_sink

NAMES = ("folder", "tensorboard", "wandb", "mlflow")


def open_tracker(name, directory):
    """One of `NAMES`, or "tensorboardX". Each call needs a directory of its own."""
    kinds = {
        "folder": Folder,
        "tensorboard": TensorBoard,
        "tensorboardX": TensorBoardX,
        "wandb": Wandb,
        "mlflow": MLflow,
    }
    return kinds[name](Path(directory) / name)


def open_stored_tracker(name, runs):
    """The one run that a program left under its directory `runs`, for reading."""
    kinds = {"folder": Folder, "tensorboard": TensorBoard, "wandb": Wandb, "mlflow": MLflow}
    if name == "mlflow":
        from mlflow import MlflowClient

        client = MlflowClient(f"sqlite:///{runs}/mlflow.db")
        (run,) = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
        return MLflow(runs, client, run.info.run_id)
    pattern = {"folder": "records.jsonl", "tensorboard": "*tfevents*", "wandb": "offline-run*/*.wandb"}[name]
    (file,) = {file.parent: file for file in runs.rglob(pattern)}.values()
    tracker = object.__new__(kinds[name])
    tracker.file, tracker.source, tracker.close = file, file.parents[name == "folder"], lambda: None
    return tracker


class Tracker:
    """`target` is for `log_to`, and `source` for `replay` once closed. Scalars come back to a relative `precision`."""

    precision = 0.0

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def close(self):
        sinks.flush()

    def read_scalars(self, key):
        """The (step, value) points of a chart, in the order of writing."""
        raise NotImplementedError

    def read_terms(self, key):
        """The (step, value) points of a ``terms/...`` key."""
        return self.read_scalars(key)

    def read_summary(self, key):
        """A value of the run summary; KeyError if there is none."""
        raise NotImplementedError

    def list_keys(self):
        """The names of all charts and terms, as the tracker spells them. Ordinary keys are spelled as they are."""
        raise NotImplementedError

    def list_artifacts(self):
        """The keys of all figures and tables, as the tracker spells them."""
        raise NotImplementedError

    def read_last_value(self, key):
        return self.read_scalars(key)[-1][1]

    def sum_terms(self, key):
        return sum(value for _, value in self.read_terms(key))

    def read_ledger(self):
        self.close()
        return list(sinks.read_ledger(self.source))


def _parse_number(value):
    return float(value) if isinstance(value, str) else value


@functools.lru_cache(maxsize=1)
def _parse_lines(files_and_sizes):
    # What follows the last newline is empty, or a line that a kill cut short.
    lines = [json.loads(line) for file, _ in files_and_sizes for line in file.read_text().split("\n")[1:-1]]
    return sorted(lines, key=lambda line: line["time"])


class Folder(Tracker):
    def __init__(self, directory):
        self.target = self.source = directory

    def read_lines(self):
        return _parse_lines(frozenset((file, file.stat().st_size) for file in self.source.glob("*/records.jsonl")))

    def _select_points(self, group, key):
        return [(line["step"], _parse_number(line[group][key])) for line in self.read_lines() if key in line[group]]

    def read_scalars(self, key):
        return self._select_points("scalars", key)

    def read_terms(self, key):
        return self._select_points("terms", key)

    def read_summary(self, key):
        return _parse_number(
            {name: value for line in self.read_lines() for name, value in line["summary"].items()}[key]
        )

    def list_keys(self):
        return {key for line in self.read_lines() for key in [*line["scalars"], *line["terms"]]}

    def list_artifacts(self):
        return {figure["key"] for line in self.read_lines() for figure in line["figures"]}


class TensorBoard(Tracker):
    precision = 5e-6  # The summary has six digits.

    def __init__(self, directory, writer=None):
        self.source = directory
        self.target = writer or self.import_writer_class()(str(directory))

    @staticmethod
    def import_writer_class():
        from torch.utils.tensorboard import SummaryWriter

        return SummaryWriter

    def close(self):
        self.target.close()

    @functools.cached_property
    def values(self):
        """(step, value) for everything in the event files, through TensorBoard's own reader."""
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

        self.close()
        files = sorted(Path(self.source).glob("*tfevents*"))
        events = [event for file in files for event in LegacyEventFileLoader(str(file)).Load()]
        return [(event.step, value) for event in events for value in event.summary.value]

    def select_values(self, key):
        return [(step, value) for step, value in self.values if value.tag == tensorboard_sink.sanitize_key(key)]

    def read_scalars(self, key):
        return [(step, value.simple_value) for step, value in self.select_values(key) if value.HasField("simple_value")]

    def read_terms(self, key):
        return [
            (step, [*value.tensor.int64_val, *value.tensor.double_val][0]) for step, value in self.select_values(key)
        ]

    def read_summary(self, key):
        texts = [value.tensor.string_val[0].decode() for _, value in self.values if value.tag.endswith("summary")]
        cells = {}
        for text in texts:
            (_, *columns), _, *rows = (line[2:-2].split(" | ") for line in text.split("\n"))
            for name, *values in rows:
                keys = [
                    html.unescape(name) + {"value": "", "last": "/epoch"}.get(column, f"/{column}")
                    for column in columns
                ]
                cells |= {key: value for key, value in zip(keys, values) if value}
        value = cells[names.escape_unprintable(key)]
        return int(value) if value.isdigit() else float(value)

    def list_keys(self):
        return {
            v.tag for _, v in self.values if v.HasField("simple_value") or v.tensor.int64_val or v.tensor.double_val
        }

    def list_artifacts(self):
        tags = {value.tag for _, value in self.values} - self.list_keys() - {tensorboard_sink.LEDGER_TAG}
        tags = {tag for tag in tags if not tag.endswith("summary")}
        return tags | {value.tag.rpartition("/")[0] for _, value in self.values if value.HasField("histo")}


class TensorBoardX(TensorBoard):
    @staticmethod
    def import_writer_class():
        from tensorboardX import SummaryWriter

        return SummaryWriter


class Wandb(Tracker):
    def __init__(self, directory, run=None):
        import wandb

        directory.mkdir(parents=True, exist_ok=True)
        self.target = run or wandb.init(dir=directory, mode="offline", settings=wandb.Settings(console="off"))
        self.file = Path(self.target.settings.sync_file)
        self.source = self.file.parent

    def close(self):
        self.target.finish()

    @functools.cached_property
    def records(self):
        self.close()
        return list(wandb_files.read_records(self.file))

    @staticmethod
    def _decode_items(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    @functools.cached_property
    def rows(self):
        """The history. The fields of pictures and tables are flattened with dots."""
        return [self._decode_items(record.history.item) for record in self.records if record.HasField("history")]

    @functools.cached_property
    def definitions(self):
        return {record.metric.name: record.metric for record in self.records if record.HasField("metric")}

    def read_scalars(self, key):
        name = wandb_sink.sanitize_key(key)
        return [(row[self.definitions[name].step_metric], _parse_number(row[name])) for row in self.rows if name in row]

    def read_summary(self, key):
        updates = [self._decode_items(record.summary.update) for record in self.records]
        return _parse_number(
            {name: value for update in updates for name, value in update.items()}[wandb_sink.sanitize_key(key)]
        )

    def list_keys(self):
        logged = {key for row in self.rows for key in row}
        return {key for key in logged & self.definitions.keys() if not key.startswith("trackmetrics/")}

    def list_artifacts(self):
        kinds = {key[:-6]: kind for row in self.rows for key, kind in row.items() if key.endswith("._type")}
        parents = {key.rpartition("/")[0] for key, kind in kinds.items() if kind == "histogram"}
        return {key.removesuffix("_table") for key in kinds} | parents


@functools.cache
def get_mlflow_uri():
    """One SQLite database for each process, as making one takes seconds."""
    directory = tempfile.mkdtemp(prefix="trackmetrics-mlflow-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return f"sqlite:///{directory}/mlflow.db"


class MLflow(Tracker):
    """`target` is an `MLflowSink`. To pass `run` instead, set the tracking URI to `get_mlflow_uri()` first."""

    def __init__(self, directory, client=None, run_id=None):
        from mlflow import MlflowClient

        self.client = client or MlflowClient(get_mlflow_uri())
        if run_id is None:
            self.experiment = self.client.create_experiment(str(directory), artifact_location=directory.as_uri())
            run_id = self.client.create_run(self.experiment).info.run_id
        self.run_id, self.run, self.directory = run_id, self.client.get_run(run_id), directory
        self.target = self.source = sinks.MLflowSink(self.client, run_id)

    def read_scalars(self, key):
        self.close()
        history = self.client.get_metric_history(self.run_id, mlflow_sink.sanitize_key(key))
        # SQL stores keep an infinity as the largest float.
        return [
            (point.step, point.value * math.inf if abs(point.value) == sys.float_info.max else point.value)
            for point in sorted(history, key=lambda point: (point.timestamp, point.step))
        ]

    def read_terms(self, key):
        return self.read_scalars(f"z_{key}")

    def read_files(self):
        """The content of every artifact, by path."""
        self.close()
        with tempfile.TemporaryDirectory() as directory:
            root = Path(self.client.download_artifacts(self.run_id, "", directory))
            return {file.relative_to(root).as_posix(): file.read_bytes() for file in root.rglob("*") if file.is_file()}

    def read_summary(self, key):
        return _parse_number(json.loads(self.read_files()["trackmetrics/summary.json"])[key])

    def list_keys(self):
        self.close()
        return set(self.client.get_run(self.run_id).data.metrics)

    def list_artifacts(self):
        return {path.rpartition("/")[0] for path in self.read_files() if path.endswith((".png", ".csv"))}
