"""Maps the user's object to its sink. Objects are recognized by class name, so no tracker is imported."""

import os
import weakref
from collections.abc import Callable, Hashable
from functools import lru_cache
from types import ModuleType
from typing import Any

lazy import mlflow

from trackmetrics.delivery.sink import Sink, SinkError
from trackmetrics.records import Report
from trackmetrics.sinks.base import TrackerSink
from trackmetrics.sinks.directory import FolderSink, is_url
from trackmetrics.sinks.loggers import LoggerSink
from trackmetrics.sinks.mlflow import MLflowSink
from trackmetrics.sinks.tensorboard import TensorBoardSink
from trackmetrics.sinks.wandb import WandbSink

MLFLOW_PREFIX = "mlflow:"
MAX_CACHED_SINKS = 32
ACCEPTED_TARGETS = (
    "a W&B run or the wandb module; an MLflow run, the mlflow module, 'mlflow:RUN_ID' or "
    "trackmetrics.sinks.MLflowSink(client, run_id); a SummaryWriter; a Lightning logger; an Accelerate tracker; "
    "a directory path; an instance of a trackmetrics.sinks.Sink subclass; or None"
)
_SINK_ATTRIBUTE = "_trackmetrics_sink"

type Resolver = Callable[[Any], Sink | None]

# A sink for an object lives as long as that object, which holds it in `_SINK_ATTRIBUTE`. One for a path or a run id
# has no such owner, and lives while it is among the most recently used.
_live_sinks: weakref.WeakValueDictionary[Hashable, TrackerSink] = weakref.WeakValueDictionary()
_recent_sinks: dict[Hashable, TrackerSink] = {}


def check(target: object) -> None:
    """Raise `TypeError` unless records can be logged to `target`, without accessing its attributes."""
    _find_resolver(target)


def resolve(target: object) -> Sink | None:
    """Return the sink for `target`, which is the same on each call, or `None` if `target` disables logging."""
    return _find_resolver(target)(target)


def _find_resolver(target: Any) -> Resolver:
    resolver, description = _find_class_resolver(target.__class__), None
    if isinstance(target, ModuleType):
        resolver, description = _MODULE_RESOLVERS.get(target.__name__), f"the module {target.__name__}"
    elif resolver is _resolve_path:
        if target in ("", MLFLOW_PREFIX) or (is_url(target) and not str(target).startswith(_PUSH_PREFIXES)):
            resolver, description = None, f"{target!r}, which is not the path of a local directory"
        elif isinstance(target, str) and target.startswith(_PUSH_PREFIXES):
            resolver, description = None, f"{target!r}, which only the push command accepts"
    if resolver is None:
        type_name = f"the class {target.__name__}" if isinstance(target, type) else f"a {type(target).__name__}"
        raise TypeError(f"Cannot log to {description or type_name}. A sink is {ACCEPTED_TARGETS}.")
    return resolver


@lru_cache(maxsize=64)
def _find_class_resolver(cls: type) -> Resolver | None:
    if issubclass(cls, Sink):
        return _canonicalize if issubclass(cls, TrackerSink) else lambda sink: sink
    if issubclass(cls, str | os.PathLike):
        return _resolve_path
    for base in cls.__mro__:
        package = base.__module__.partition(".")[0]
        package = "lightning" if package in ("pytorch_lightning", "lightning_fabric") else package
        if resolver := _CLASS_RESOLVERS.get((package, base.__name__)):
            return None if is_wandb_api_run(base) else resolver
    return None


def is_wandb_api_run(cls: type) -> bool:
    return cls.__name__ == "Run" and cls.__module__.startswith("wandb.apis.")


def _canonicalize(sink: TrackerSink) -> TrackerSink | None:
    """Return the one live sink that has the binding of `sink`."""
    if type(sink) is FolderSink:  # A new instance at every call must not start a new subdirectory.
        return _get_cached(sink.binding, lambda: FolderSink(sink.path))
    canonical = _live_sinks.setdefault(sink.binding, sink)
    if (owner := sink.owner) is not None:
        vars(owner)[_SINK_ATTRIBUTE] = canonical
    if isinstance(sink, WandbSink) and isinstance(canonical, WandbSink):
        canonical.copy_options(sink)
        return None if sink.is_disabled else canonical
    return canonical


def _get_cached(key: Hashable, create: Callable[[], TrackerSink]) -> TrackerSink:
    if (sink := _recent_sinks.pop(key, None)) is None:
        sink = create()
        sink = _live_sinks.setdefault(sink.binding, sink)
        if len(_recent_sinks) >= MAX_CACHED_SINKS:
            _recent_sinks.pop(next(iter(_recent_sinks)), None)
    _recent_sinks[key] = sink
    return sink


def _get_owned(owner: object, create: Callable[[Any], TrackerSink]) -> Sink | None:
    sink = vars(owner).get(_SINK_ATTRIBUTE)
    return sink if sink is not None and sink.owner is owner else _canonicalize(create(owner))


def _resolve_path(path: str | os.PathLike[str]) -> Sink:
    if isinstance(path, str) and path.startswith(MLFLOW_PREFIX):
        return _resolve_mlflow_id(path.removeprefix(MLFLOW_PREFIX))
    return _get_cached(("path", os.path.abspath(path)), lambda: FolderSink(path))


def _resolve_wandb_run(run: Any) -> Sink | None:
    is_disabled = _SINK_ATTRIBUTE not in vars(run) and run.disabled  # The property is slow.
    return None if is_disabled else _get_owned(run, WandbSink)


def _resolve_wandb_module(wandb: Any) -> Sink | None:
    return _NO_WANDB_RUN if wandb.run is None else resolve(wandb.run)


def _resolve_mlflow_id(run_id: str) -> TrackerSink:
    try:
        key = ("mlflow", mlflow.get_tracking_uri(), run_id)
    except ImportError as error:
        raise ImportError(f"'mlflow:{run_id}' requires MLflow: pip install 'trackmetrics[mlflow]'") from error
    return _get_cached(key, lambda: MLflowSink(mlflow.MlflowClient(), run_id))


def _resolve_mlflow_run(run: Any) -> Sink:
    """A run object has no tracking URI, so it keeps the one that was set when it was first resolved."""
    return _get_cached(("mlflow run", run.info.run_id), lambda: _resolve_mlflow_id(run.info.run_id))


def _resolve_mlflow_module(module: Any) -> Sink:
    run = module.active_run()
    return _NO_MLFLOW_RUN if run is None else _resolve_mlflow_run(run)


def _resolve_writer(writer: Any) -> Sink | None:
    return _get_owned(writer, TensorBoardSink)


def _resolve_lightning_mlflow(logger: Any) -> Sink | None:
    if not hasattr(type(client := logger.experiment), "log_batch"):  # The placeholder on ranks other than 0.
        return None
    return _get_cached(("mlflow", client.tracking_uri, logger.run_id), lambda: MLflowSink(client, logger.run_id))


def _resolve_lightning_logger(logger: Any) -> Sink | None:
    experiment_class: type = type(getattr(logger, "experiment", logger))
    if _find_class_resolver(experiment_class) is _resolve_placeholder:
        return None
    return _get_owned(logger, lambda _: LoggerSink(logger, logger.log_metrics, logger.log_dir))


def _resolve_accelerate_tracker(tracker: Any) -> Sink | None:
    if type(tracker).__name__ == "GeneralTracker":  # The placeholder on ranks other than 0.
        return None
    return _get_owned(tracker, lambda _: LoggerSink(tracker, tracker.log))


def _resolve_placeholder(target: object) -> None:
    return None


class _InactiveModuleSink(Sink):
    def __init__(self, module_name: str, start_function: str) -> None:
        self._module_name, self._start_function = module_name, start_function

    def __repr__(self) -> str:
        return f"the {self._module_name} module"

    def write(self, report: Report) -> None:
        call = f"{self._module_name}.{self._start_function}()"
        raise SinkError(f"it has no active run; call {call} first, or pass the run itself")


_PUSH_PREFIXES = ("wandb:", "tensorboard:", "directory:")
_NO_WANDB_RUN, _NO_MLFLOW_RUN = _InactiveModuleSink("wandb", "init"), _InactiveModuleSink("mlflow", "start_run")
_MODULE_RESOLVERS: dict[str, Resolver] = {"wandb": _resolve_wandb_module, "mlflow": _resolve_mlflow_module}
_CLASS_RESOLVERS: dict[tuple[str, str], Resolver] = {
    ("builtins", "NoneType"): lambda _: None,
    ("wandb", "Run"): _resolve_wandb_run,
    ("mlflow", "Run"): _resolve_mlflow_run,
    ("torch", "SummaryWriter"): _resolve_writer,
    ("tensorboardX", "SummaryWriter"): _resolve_writer,
    ("lightning", "_DummyExperiment"): _resolve_placeholder,
    ("lightning", "WandbLogger"): lambda logger: resolve(logger.experiment),
    ("lightning", "MLFlowLogger"): _resolve_lightning_mlflow,
    ("lightning", "TensorBoardLogger"): lambda logger: resolve(logger.experiment),
    ("lightning", "Logger"): _resolve_lightning_logger,
    ("accelerate", "WandBTracker"): lambda tracker: resolve(tracker.tracker),
    ("accelerate", "MLflowTracker"): lambda tracker: resolve(tracker.tracker),
    ("accelerate", "TensorBoardTracker"): lambda tracker: resolve(tracker.tracker),
    ("accelerate", "GeneralTracker"): _resolve_accelerate_tracker,
}
