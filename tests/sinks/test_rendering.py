import copy
import io
import itertools
import json

import numpy as np
import PIL.Image
import pytest

from tests.sinks import samples
from trackmetrics.formats.json_fields import encode_json
from trackmetrics.formats.report import decode_figure, encode_figure
from trackmetrics.records import Curves, Heatmap, Histogram, Line
from trackmetrics.sinks import drawing
from trackmetrics.sinks.rendering import render_png


def get_texts(items):
    return [item.get_text() for item in items]


def test_heatmap_has_true_classes_in_rows_and_counts_and_row_shares_in_cells():
    axes = drawing._draw_heatmap(Heatmap("m", ["cat", "$dog$"], np.array([[5, 1], [0, 7]]))).axes[0]
    assert get_texts(axes.get_xticklabels()) == get_texts(axes.get_yticklabels()) == ["cat", "$dog$"]
    assert not any(label.get_parse_math() for label in axes.get_xticklabels() + axes.get_yticklabels())
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("Predicted class", "True class")
    cells = {text.get_position(): text.get_text() for text in axes.texts}
    assert cells == {(0, 0): "5\n83%", (1, 0): "1\n17%", (0, 1): "0\n0%", (1, 1): "7\n100%"}


def test_one_confusion_among_a_thousand_classes_is_visible():
    counts, labels = np.eye(1000) * 50, list(map(str, range(1000)))
    clean = PIL.Image.open(io.BytesIO(render_png(Heatmap("m", labels, counts.copy()))))
    counts[123, 777] = 20
    confused = PIL.Image.open(io.BytesIO(render_png(Heatmap("m", labels, counts))))
    assert (np.asarray(clean) != np.asarray(confused)).any(axis=2).sum() >= 4


def test_legend_has_every_name_and_area():
    legend = drawing._draw_curves(samples.make_curves("roc", ["_cat", "猫"])).axes[0].get_legend()
    assert get_texts(legend.get_texts()) == ["_cat (area 0.667)", "\\u732b (area 0.750)", "Random scores"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "figure",
    [
        Heatmap("zeros", ["a", "b"], np.zeros((2, 2), int)),
        Heatmap("one", [""], np.ones((1, 1))),
        Heatmap("odd", ["a", "b"], np.array([[np.nan, np.inf], [-0.25, 1e12]])),
        Curves("none", "roc", "$", "$", "$", []),
        Curves("empty", "scatter", "", "", "", [Line("", np.zeros(0), np.zeros(0), np.nan)]),
        samples.make_curves("reliability"),
        Histogram("zeros", "x", np.arange(3.0), {"": np.zeros(2, int)}),
        Histogram("rows", "x", np.arange(3.0), {name: np.zeros(2, int) for name in "abcd"}),
        Histogram("rare", "x", np.arange(3.0), {"a": np.array([10**6, 0]), "b": np.array([0, 1])}),
    ],
    ids=lambda figure: figure.key,
)
def test_degenerate_figures_are_drawn(figure):
    assert min(PIL.Image.open(io.BytesIO(render_png(figure))).size) > 400


def test_a_figure_is_drawn_once():
    figure = samples.make_heatmap(4)
    assert render_png(figure) is render_png(figure)


def test_rounded_shares_do_not_hide_errors():
    axes = drawing.create_figure(Heatmap("m", ["a", "b"], np.array([[9999, 1], [0, 0]]))).axes[0]
    assert get_texts(axes.texts)[:2] == ["9999\n>99%", "1\n<1%"]


def test_curves_show_the_caption_operating_point_and_baseline():
    line = Line("a", np.array([0, 1.0]), np.array([1, 0.25]))
    curves = Curves("k", "pr", "PR", "x", "y", [line], "val, epoch 1", {"a": (0.5, 0.75)}, "threshold 0.5", {"a": 0.25})
    axes = drawing.create_figure(curves).axes[0]
    _, point, baseline = axes.lines
    assert (point.get_xydata().tolist(), baseline.get_ydata()) == ([[0.5, 0.75]], [0.25, 0.25])
    assert axes.get_title() == "PR\nval, epoch 1"
    assert get_texts(axes.get_legend().get_texts()) == ["a", "At threshold 0.5", "Random scores"]
    stored = json.loads(encode_json(encode_figure(curves, None)))
    assert copy.replace(decode_figure(stored, None), lines=curves.lines) == curves


def test_histogram_of_ten_classes_has_rows_that_do_not_overlap():
    series = {f"class {index}": np.array([1, 10**index]) for index in range(10)}
    axes = drawing.create_figure(Histogram("h", "x", np.arange(3.0), series)).axes[0]
    assert get_texts(axes.get_yticklabels())[:2] == ["class 0 (2)", "class 1 (11)"]
    steps = [patch.get_data() for patch in axes.patches]
    assert len(steps) == 10 and all(lower.values.max() < upper.baseline for upper, lower in itertools.pairwise(steps))
