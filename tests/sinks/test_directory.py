import json
import pickle

import pytest

from tests.sinks import samples
from trackmetrics import sinks
from trackmetrics.records import Report, Scalars


def test_a_new_run_overwrites_nothing(tmp_path):
    report = Report(0, "val", 0, [*samples.make_step_report(0).records, samples.make_image()])
    first = sinks.FolderSink(tmp_path)
    first.write(report)
    before = {file: file.read_bytes() for file in tmp_path.rglob("*.*")}
    second = pickle.loads(pickle.dumps(first))
    second.write(report)
    second.write(report)
    assert {file: file.read_bytes() for file in before} == before
    assert len(list(tmp_path.rglob("*.png"))) == len(list(sinks.read_ledger(tmp_path))) == 3


def test_lines_are_strict_json_after_a_version(tmp_path):
    sinks.resolve(tmp_path).write(Report(4, "val", 1, [Scalars({"a": float("nan")}), *samples.make_figures()]))
    (file,) = tmp_path.glob("*/records.jsonl")
    header, line = (json.loads(text, parse_constant=pytest.fail) for text in file.read_text().splitlines())
    assert header == {"format": "trackmetrics", "version": 2}
    assert (line["step"], line["phase"], line["epoch"], line["scalars"]) == (4, "val", 1, {"a": "NaN"})
    sinks.flush()
    pictures = [file.parent / figure["file"] for figure in line["figures"] if figure["type"] != "table"]
    assert [picture.read_bytes()[1:4] for picture in pictures] == [b"PNG"] * 6

    file.write_text(file.read_text().replace('"version":2', '"version":3'))
    with pytest.raises(ValueError, match="upgrade"):
        list(sinks.read_ledger(tmp_path))


def test_a_relative_path_follows_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert sinks.resolve("logs") is sinks.resolve(tmp_path / "logs") is sinks.resolve(sinks.FolderSink("logs"))
    monkeypatch.chdir(tmp_path.parent)
    assert sinks.resolve("logs").identity != sinks.resolve(tmp_path / "logs").identity


@pytest.mark.parametrize("final_newline", ["", "\r\n"])
def test_a_reformatted_file_is_parsed_as_json(tmp_path, final_newline):
    samples.log_steps(tmp_path / "log", range(3))
    (file,) = tmp_path.glob("log/*/records.jsonl")
    lines = [json.dumps(json.loads(line), sort_keys=True) for line in file.read_text().splitlines()]
    file.write_text("\r\n".join(lines) + final_newline)
    assert list(sinks.read_ledger(tmp_path / "log")) == list(map(samples.make_entry, range(3)))
    assert sinks.push(tmp_path / "log", tmp_path / "copy") == 3


@pytest.mark.parametrize(
    "damage",
    [
        {"step": "one"},
        {"scalars": {"a": "text"}},
        {"terms": []},
        {"ledger": [3]},
        {"figures": [{"type": "heatmap", "key": "k", "labels": ["a"], "counts": [[1, 2]]}]},
        {"figures": [{"type": "table", "key": "k", "columns": ["a"], "rows": [[{}]]}]},
        {"figures": [{"type": "movie", "key": "k"}]},
    ],
)
def test_push_names_an_invalid_line_and_delivers_the_others(tmp_path, damage):
    samples.log_steps(tmp_path / "log", range(3))
    (file,) = tmp_path.glob("log/*/records.jsonl")
    lines = file.read_text().splitlines(keepends=True)
    lines[2] = json.dumps(json.loads(lines[2]) | damage) + "\n"
    file.write_text("".join(lines))
    with pytest.warns(sinks.SinkWarning, match=r"records\.jsonl, line 3: "):
        assert sinks.push(tmp_path / "log", tmp_path / "copy") == 2
