"""The contract that all trackers share."""

import math
import warnings

import numpy as np
import pytest

from tests.sinks import samples
from tests.trackers import NAMES, open_tracker
from trackmetrics import sinks
from trackmetrics.records import Heatmap, Ledger, Ratios, Report, Scalars, Summary, Table

HARD_NAMES = [
    *("fpr@95", "fpr_95", "fpr%95", "top-5 (%)", "猫", "犬", "e\u0301", "A", "a", "a/b", "a//b", "a/", "/a", "", "."),
    *("a/../b", "../../../../../../escaped", "..", "a\\b", "a:b", "a#b", "%41", "x*", "*x", "_step", "f0.5", "con"),
    *("=1+1", "<b>x</b>", "$\\frac{$", "a|b", "two\nlines", "nul\0", "\ud800", "x" * 300, "x" * 301, "猫" * 300),
]
SPECIAL = {"nan": math.nan, "inf": math.inf, "minus": -math.inf, "zero": 0.0}
BIG_ENTRIES = [samples.make_entry(step, "big", 150_000) for step in range(3)]


def generate_reports():
    for step in (0, 1, 2, 2, 3, 2, 3):  # a second call at a step, then a resume
        yield samples.make_step_report(step)
    terms = {"terms/val/big/num": 2**53 - 1, "terms/val/mse/num": 0.1 + 0.2, "terms/val/nan/num": math.nan}
    yield Report(3, "val", 0, [Ratios(terms), *map(Ledger, BIG_ENTRIES), *samples.make_figures()])
    yield Report(3, "val", 0, [Summary({"val/acc/best": 0.5, "val/acc/best_epoch": 0, "val/mse/best": 1 / 3})])
    yield Report(2, "val", 1, [Summary({"val/acc/best": 0.75, "val/acc/best_epoch": 1})])
    yield Report(0, None, None, [Scalars(SPECIAL), Summary({f"{key}/best": SPECIAL[key] for key in SPECIAL})])
    for index, name in enumerate(HARD_NAMES):
        numbers = [Scalars({name: index}), Ratios({f"terms/{name}/num": index}), Summary({f"{name}/top": index})]
        yield Report(7, name, 0, [*numbers, samples.make_table(f"{name}2"), samples.make_image(f"{name}/image")])
    labels = HARD_NAMES[-10:]
    named = [
        samples.make_heatmap(10, "n/map", labels),
        samples.make_curves("pr", labels, "n/pr"),
        samples.make_histogram(names=labels, key="n/scores"),
    ]
    wide = Table("wide/table", ["class", "f1"], [[f"class {row}", row / 7] for row in range(10_000)])
    dense = Heatmap("wide/map", [str(row) for row in range(1000)], np.full((1000, 1000), 0.5))
    yield Report(9, "wide", 0, [*named, wide, dense, samples.make_histogram(1000, key="wide/scores")])


@pytest.fixture(params=[*NAMES, "tensorboardX"])
def tracker(request, tmp_path_factory):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with open_tracker(request.param, tmp_path_factory.mktemp("run")) as tracker:
            sinks.check(tracker.target)
            assert all([sinks.deliver(sinks.resolve(tracker.target), report) for report in generate_reports()])  # noqa: C419
    assert not [str(warning.message) for warning in caught if issubclass(warning.category, sinks.SinkWarning)]
    return tracker


def test_every_record_type_and_name_round_trips(tracker):
    assert dict(tracker.read_scalars("train/acc/avg")) == {0: 0, 1: 0.125, 2: 0.25, 3: 0.375}
    assert (tracker.sum_terms("terms/train/acc/num"), tracker.sum_terms("terms/train/acc/den")) == (21, 28)
    assert tracker.read_terms("terms/val/big/num") == [(3, 2**53 - 1)]
    assert tracker.read_terms("terms/val/mse/num") == [(3, 0.1 + 0.2)]
    assert set(tracker.read_ledger()) == {*map(samples.make_entry, range(4)), *BIG_ENTRIES}

    summary = {key: tracker.read_summary(f"val/{key}") for key in ("acc/best", "acc/best_epoch", "mse/best")}
    assert summary == pytest.approx({"acc/best": 0.75, "acc/best_epoch": 1, "mse/best": 1 / 3}, tracker.precision, 0)

    np.testing.assert_equal({key: tracker.read_last_value(key) for key in SPECIAL}, SPECIAL)
    np.testing.assert_equal({key: tracker.read_summary(f"{key}/best") for key in SPECIAL}, SPECIAL)
    assert math.isnan(tracker.sum_terms("terms/val/nan/num"))

    for index, name in enumerate(HARD_NAMES):
        assert tracker.read_scalars(name) == tracker.read_terms(f"terms/{name}/num") == [(7, index)], name
        assert tracker.read_summary(f"{name}/top") == index, name

    artifacts = tracker.list_artifacts()
    assert artifacts >= {figure.key for figure in samples.make_figures()} | {"n/map", "n/pr", "n/scores"}
    assert artifacts >= {"wide/table", "wide/map", "wide/scores"}
    assert sum(key.endswith("/image") for key in artifacts) == len(HARD_NAMES)
