"""What this process knows about a destination, whichever containers log to it: where a new container continues."""

import copy
import math
import os
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import partial

from trackmetrics.delivery.sink import Sink
from trackmetrics.formats.ledger import BestValue
from trackmetrics.functional.results import Path
from trackmetrics.records import Number
from trackmetrics.reporting.builder import EpochValue, ReportBuilder
from trackmetrics.reporting.claims import Claim, acquire_claim
from trackmetrics.reporting.cursors import Position, Series
from trackmetrics.reporting.entries import EntryHeader
from trackmetrics.reporting.keys import join_key
from trackmetrics.reporting.resumption import (
    READ_TIMEOUT_SECONDS,
    BackgroundRead,
    PhaseProgress,
    Progress,
    read_progress,
)
from trackmetrics.reporting.retraction import RepeatedSteps, Retraction
from trackmetrics.reporting.summary import EpochSummary, SummaryKeys
from trackmetrics.sinks.base import TrackerSink

MAX_DESTINATIONS = 128
STALLED_TIMEOUT_SECONDS = 0.05


@dataclass(slots=True)
class Owner:
    """The container that logged some metrics last, in one phase."""

    writer_id: str
    step: int = 0
    epoch: int = 0
    best: dict[str, BestValue] = field(default_factory=dict)
    has_warned: bool = False
    is_monotonic: bool = True
    retraction: Retraction | None = None


class Destination:
    """It refers to no sink or container, so it keeps neither alive."""

    def __init__(self) -> None:
        self.owners: dict[tuple[str | None, Path], Owner] = {}
        self.summary_keys: dict[str | None, SummaryKeys] = {}
        self.progress: BackgroundRead[Progress] | None = None
        self.timeout = READ_TIMEOUT_SECONDS

    def load_progress(self, sink: Sink, is_current: bool) -> Progress | None:
        """Return what was logged before this process, or with `is_current` until now. `None` if that is not known."""
        if not isinstance(sink, TrackerSink):
            return None
        if self.progress is None or is_current:
            self.progress = BackgroundRead(partial(read_progress, sink), sink.commits_in_background)
            if self.progress.wait(self.timeout if sink.commits_in_background else None) is None:
                self.timeout = STALLED_TIMEOUT_SECONDS
        return self.progress.result


_destinations: dict[tuple[int, str], Destination] = {}


def get_destination(identity: str) -> Destination:
    """Return the state of a recently used destination. Any other is read again, as in a new process."""
    key = os.getpid(), identity
    destination = _destinations[key] = _destinations.pop(key) if key in _destinations else Destination()
    if len(_destinations) > MAX_DESTINATIONS:
        del _destinations[next(iter(_destinations))]
    return destination


class Session:
    """One series within this process, from its first report or from a resume.

    Attributes:
        continues: A new container continues the destination's attempt.
        point_count: The scalars and terms in the last report.
    """

    def __init__(self, identity: str, phase: str | None, writer_id: str, metric_paths: Collection[Path]) -> None:
        self._destination, self._phase = get_destination(identity), phase
        self._owner_keys = [(phase, path) for path in metric_paths]
        self._previous = next(filter(None, map(self._destination.owners.get, self._owner_keys)), None)
        self._owner = Owner(writer_id)
        self._claim: Claim | None = None
        self._summary_keys = self._destination.summary_keys.setdefault(phase, SummaryKeys())
        self._has_stored_summary_keys = False
        self._stored_best: Mapping[str, BestValue] = {}
        self._progress: BackgroundRead[Progress] | None = None
        self.continues = False
        self._logged_keys: Collection[str] = ()
        self._logged_update_count = -1
        self.point_count = 0

    def start(self, sink: Sink, origin: Position, step: int | None, epoch: int | None) -> Series:
        """Return a new series, whose phase was at `origin` when its epoch began. `step` and `epoch` are as given."""
        owner, previous = self._owner, self._previous
        last: Owner | PhaseProgress | None = previous
        has_terms = previous is not None or type(sink).identity is not Sink.identity
        if previous:
            self.continues = (step is None and epoch is None) or _is_past(previous, step, epoch)
        elif progress := self._destination.load_progress(sink, is_current=False):
            last, has_terms = progress.phases.get(self._phase), progress.has_terms
            self.continues = bool(last and _is_past(last, step, epoch))
        else:
            self.continues = bool(epoch)
            self._progress = self._destination.progress if self.continues else None
        if not self._claim_metrics(sink):
            warnings.warn(
                f"another process is logging {join_key(self._phase, *min(self._owner_keys)[1])!r} to {sink!r}, so "
                "their charts mix and the terms of both count; give each its own destination or phase=",
                RuntimeWarning,
                stacklevel=2,
            )
        elif not self.continues and has_terms:
            owner.retraction = Retraction(self._phase, RepeatedSteps())
        if not (last and self.continues):
            return Series(-origin.update_count, -origin.epoch_count)
        owner.best = last.best
        is_restart = step is not None and step < last.step
        if previous:
            owner.retraction, owner.is_monotonic = previous.retraction, previous.is_monotonic
            if owner.retraction:
                owner.retraction.close_keys()
        elif not is_restart:  # An older attempt may have come further than the one that is continued.
            owner.retraction = Retraction(self._phase, RepeatedSteps(Series(step=last.step)))
        return Series(
            last.step - origin.update_count,
            last.epoch + 1 - origin.epoch_count,
            step=last.step if is_restart else None,  # The first report then counts as a restart.
            best=dict(last.best),
            first_epoch=last.epoch,
            is_monotonic=owner.is_monotonic,
        )

    def resume(self, sink: Sink, series: Series, open_reset_index: int | None) -> None:
        """Continue a `series` from a checkpoint. `open_reset_index` is set if its last epoch was not closed."""
        progress = self._destination.load_progress(sink, is_current=True)
        stored = progress.phases.get(self._phase) if progress else None
        self._progress = self._destination.progress
        self._stored_best = self._owner.best = self._previous.best if self._previous else {}
        self._summary_keys.add_missing(dict.fromkeys(series.summary_keys, self._owner.writer_id))
        self._owner.is_monotonic = series.is_monotonic
        if series.step is not None:
            end_step: float = series.step
            if open_reset_index is not None:
                span = self._owner.writer_id, open_reset_index
                end_step = stored.closing_steps.get(span, math.inf) if stored else math.inf
            series.record_resume()
            repeated_steps = RepeatedSteps(copy.copy(series), end_step)
            self._owner.retraction = Retraction(self._phase, repeated_steps, series.term_keys)
        self._claim_metrics(sink)

    def _claim_metrics(self, sink: Sink) -> bool:
        """Become their owner in this process. Return false if another process is logging them too."""
        self._previous = None
        self._destination.owners.update(dict.fromkeys(self._owner_keys, self._owner))
        if not (self._owner_keys and isinstance(sink, TrackerSink)):
            return True
        self._claim = acquire_claim((sink.identity, min(self._owner_keys)))
        return self._claim is not None

    def check_ownership(self) -> None:
        """Warn if another container has logged the same keys since this one did."""
        for key in self._owner_keys if not self._owner.has_warned else ():
            if (other := self._destination.owners[key]) is not self._owner:
                warnings.warn(
                    f"two containers take turns logging {join_key(self._phase, *key[1])!r}, so their values mix; "
                    "give each its own phase=",
                    RuntimeWarning,
                    stacklevel=2,
                )
                other.has_warned = self._owner.has_warned = True
                return

    def prepare_report(
        self, sink: Sink, series: Series, step: int, epoch: int, terms: Mapping[str, Number], is_tail: bool
    ) -> None:
        """Retract the terms that a report at `step` supersedes."""
        is_restart = series.step is not None and step < series.step and series.is_restart(step, epoch)
        if retraction := self._owner.retraction:
            retraction.repeated_steps.advance(step, epoch, is_tail, is_restart)
            retraction.retract(sink, terms, self._destination.timeout, step if is_tail else None)
        if is_restart:
            self._owner.is_monotonic = False
            series.record_restart(repr(sink.identity))

    def record_report(self, step: int, epoch: int, point_count: int) -> None:
        self._owner.step, self._owner.epoch, self.point_count = step, epoch, point_count

    def select_new_scalars(self, scalars: dict[str, float], is_repeat: bool, update_count: int) -> dict[str, float]:
        """A call that `is_repeat`, at the same step and with no new data, adds only the keys that were not logged."""
        if is_repeat and update_count == self._logged_update_count:
            scalars = {key: value for key, value in scalars.items() if key not in self._logged_keys}
            self._logged_keys = {*self._logged_keys, *scalars}
        else:
            self._logged_keys = scalars
        self._logged_update_count = update_count
        return dict(scalars)

    def summarize(
        self, series: Series, builder: ReportBuilder, has_intervals: bool, header: EntryHeader
    ) -> EpochSummary:
        """Return the summary of the epoch that `builder` completes."""
        if not self._has_stored_summary_keys and (read := self._destination.progress) and read.result:
            self._has_stored_summary_keys = True
            if stored := read.result.phases.get(self._phase):
                self._summary_keys.add_missing(stored.summary_keys.writer_ids)
        best = self.update_best(series, builder.epoch_values, header.step, header.epoch)
        replaced_keys = self._summary_keys.find_replaced(self._owner.writer_id, builder.epoch_scalars)
        for key in (key.removesuffix("best").removesuffix("/") for key in replaced_keys if key.endswith("best")):
            # A value that this epoch lacks keeps its best.
            if key not in builder.epoch_values and (value := self._get_stored_best(key) or series.best.get(key)):
                best[key] = value
        return EpochSummary(builder, has_intervals, best, replaced_keys)

    def record_summary(self, series: Series, summary: EpochSummary) -> None:
        self._summary_keys.replace(self._owner.writer_id, summary.keys)
        series.summary_keys = summary.keys

    def update_best(
        self, series: Series, values: Mapping[str, EpochValue], step: int, epoch: int
    ) -> dict[str, BestValue]:
        """Return the best values of the destination, including the epoch with `values`."""
        if self._progress and (progress := self._progress.result):
            self._stored_best = progress.phases[self._phase].best if self._phase in progress.phases else {}
            self._progress = None
        best = {}
        for key, (value, higher_is_better) in values.items():
            if higher_is_better is None:
                continue
            select = partial(max if higher_is_better else min, key=lambda candidate: candidate.value, default=None)
            current = None if math.isnan(value) else BestValue(value, epoch, step)
            if own := select(filter(None, (series.best.get(key), current))):
                series.best[key] = own
            if overall := select(filter(None, (self._get_stored_best(key), own))):
                best[key] = overall
        self._owner.best = best
        return best

    def _get_stored_best(self, key: str) -> BestValue | None:
        """An epoch after the checkpoint counts until it is logged again."""
        stored, retraction = self._stored_best.get(key), self._owner.retraction
        return None if stored and retraction and retraction.repeated_steps.supersedes(stored) else stored


def _is_past(last: Owner | PhaseProgress, step: int | None, epoch: int | None) -> bool:
    return (step is not None and step > last.step) or (epoch is not None and epoch > last.epoch)
