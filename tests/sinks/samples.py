"""Records for the tests of sinks."""

import io
import json

import numpy as np
import PIL.Image

from trackmetrics import sinks
from trackmetrics.records import Curves, Heatmap, Histogram, Image, Ledger, Line, Ratios, Report, Scalars, Table


def make_entry(step, phase="train", size=0):
    return json.dumps({"id": f"{phase}-{step}", "ledger": ['"\\', "x" * size]})


def make_step_report(step, phase="train"):
    terms = {f"terms/{phase}/acc/num": 3, f"terms/{phase}/acc/den": 4}
    return Report(
        step, phase, 0, [Scalars({f"{phase}/acc/avg": step / 8}), Ratios(terms), Ledger(make_entry(step, phase))]
    )


def log_steps(target, steps, phase="train"):
    return [sinks.deliver(sinks.resolve(target), make_step_report(step, phase)) for step in steps]


def make_heatmap(size, key="val/confusion_matrix", labels=None):
    rng = np.random.default_rng(size)
    counts = rng.poisson(3, (size, size)) * (rng.random((size, size)) < 5 / size) + np.diag(rng.integers(40, 200, size))
    return Heatmap(key, labels or [f"class {index}" for index in range(size)], counts)


def make_curves(kind, names=("cat", "dog"), key=None):
    x = np.linspace(0, 1, 50)
    counts = np.array([[4, 3, 1], [6, 1, 0], [0, 5, 6], [0, 1, 3]]) if kind == "pr" else None
    lines = [
        Line(name, x, x ** (1 / (2 + index)), (2 + index) / (3 + index), counts) for index, name in enumerate(names)
    ]
    return Curves(key or f"val/{kind}_curve", kind, kind.upper(), "Recall", "Precision", lines)


def make_histogram(bins=20, names=("negative", "positive"), key="val/scores"):
    series = {name: np.arange(bins)[:: (-1) ** index] for index, name in enumerate(names)}
    return Histogram(key, "Score", np.linspace(0, 1, bins + 1), series)


def make_image(key="val/sample"):
    png = io.BytesIO()
    PIL.Image.new("RGB", (5, 3), "red").save(png, "PNG")
    return Image(key, png.getvalue())


def make_table(key="val/per_class"):
    return Table(key, ["class", "f1", "support"], [["cat", 1e-12, 2**40], ["NaN", float("inf"), None]])


def make_figures():
    return [
        make_heatmap(3),
        make_curves("pr"),
        make_curves("roc"),
        make_curves("scatter"),
        make_histogram(),
        make_image(),
        make_table(),
    ]
