import json
import os
import signal
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import wandb
from torch.utils.tensorboard import SummaryWriter

from tests.processes import run_in_fork, wait_until
from tests.servers import WandbServer
from tests.sinks import samples
from tests.trackers import Wandb, open_tracker
from trackmetrics import sinks
from trackmetrics.delivery.lifecycle import find_dispatcher
from trackmetrics.records import Ledger, Report, Summary
from trackmetrics.sinks.wandb_guard import USER_AXIS

pytestmark = pytest.mark.filterwarnings("error::trackmetrics.sinks.SinkWarning")

# Each takes the run's `log` and the iteration. The value of "user" is the step that the user gave, if any.
USER_CALLS = {
    "no step": lambda log, step: log({"user": step}),
    "twice": lambda log, step: (log({"user": step}), log({"other": step})),
    "uncommitted": lambda log, step: (log({"user": step}, commit=False), log({"other": step})),
    "step": lambda log, step: log({"user": step}, step=step),
    "step and commit": lambda log, step: log({"user": step}, step=step, commit=True),
    "step in hundreds": lambda log, step: log({"user": 100 * step}, step=100 * step),
    "step of every third": lambda log, step: step % 3 or log({"user": step}, step=step),
    "step of the epoch": lambda log, step: step % 4 < 3 or log({"user": step // 4}, step=step // 4),
}
EXPECTED_VALUES = {
    "step in hundreds": list(range(0, 1200, 100)),
    "step of every third": [0, 3, 6, 9],
    "step of the epoch": [0, 1, 2],
}


@pytest.fixture
def tracker(tmp_path):
    with open_tracker("wandb", tmp_path) as tracker:
        yield tracker


def get_user_points(tracker):
    """Return the (x, y) points of the chart of "user". A row from before the first report has only ``_step``."""
    axis = tracker.definitions["user"].step_metric if "user" in tracker.definitions else "_step"
    return [(row[axis] if row["_step"] else 0, row["user"]) for row in tracker.rows if "user" in row]


@pytest.mark.parametrize(("user_first", "validation_steps"), [(True, 1), (True, 5), (False, 5)])
@pytest.mark.parametrize("pattern", USER_CALLS)
def test_neither_side_loses_rows(tracker, pattern, user_first, validation_steps):
    run, log = tracker.target, wandb.log  # A reference that is taken before the first report.
    for step in range(12):
        if user_first:
            USER_CALLS[pattern](log, step)
        samples.log_steps(run, [step])
        if step % 4 == 3:
            samples.log_steps(run, range(step * 5, step * 5 + validation_steps), "val")
        if not user_first:
            USER_CALLS[pattern](log, step)
    points = get_user_points(tracker)
    assert [y for _, y in points] == EXPECTED_VALUES.get(pattern, list(range(12)))
    assert not pattern.startswith("step") or all(x == y for x, y in points)
    assert tracker.read_scalars("train/acc/avg") == [(step, step / 8) for step in range(12)]
    assert (tracker.sum_terms("terms/train/acc/den"), tracker.sum_terms("terms/val/acc/den")) == (
        48,
        12 * validation_steps,
    )
    assert len(tracker.read_ledger()) == 12 + 3 * validation_steps


@pytest.mark.parametrize("resolves_early", [True, False])
def test_user_rows_from_before_the_first_report_keep_their_steps(tracker, resolves_early):
    if resolves_early:
        sinks.resolve(tracker.target)
    for step in range(20):
        tracker.target.log({"user": step}, step=step)
        if step % 10 == 9:
            samples.log_steps(tracker.target, range(step, step + 5), "val")
    assert tracker.definitions["user"].step_metric == USER_AXIS
    rows = [row for row in tracker.rows if "user" in row]
    assert [row.get(USER_AXIS, row["_step"]) for row in rows] == [row["user"] for row in rows] == list(range(20))
    assert sum(USER_AXIS in row for row in rows) == (20 if resolves_early else 11)


def test_reports_at_epoch_ends_leave_the_users_steps_on_the_default_axis(tracker):
    for step in range(30):
        tracker.target.log({"user": step}, step=step)
        if step % 10 == 9:
            samples.log_steps(tracker.target, [step], "val")
            sinks.deliver(sinks.resolve(tracker.target), Report(step, "val", 0, [samples.make_histogram()]))
    assert "user" not in tracker.definitions
    assert get_user_points(tracker) == [(step, step) for step in range(30)]


@pytest.mark.parametrize("own_rows", [True, False])
def test_a_concurrent_thread_loses_no_rows(tracker, own_rows):
    thread = threading.Thread(target=lambda: [tracker.target.log({"user": index}) for index in range(300)])
    thread.start()
    samples.log_steps(sinks.WandbSink(tracker.target, own_rows=own_rows), range(300))
    thread.join()
    assert [y for _, y in get_user_points(tracker)] == list(range(300))
    assert tracker.sum_terms("terms/train/acc/den") == 1200 and len(tracker.read_ledger()) == 300


def log_beside_tensorboard_sync(directory):
    with wandb.init(dir=directory, sync_tensorboard=True, settings=wandb.Settings(console="off")) as run:
        tracker = Wandb(directory, run)
        with SummaryWriter(directory / "events") as writer:
            for step in range(50):
                writer.add_scalar("synced", step, step)
                run.log({"user": step}, step=step)
                samples.log_steps(run, [step])
    return (
        tracker.sum_terms("terms/train/acc/den"),
        len(tracker.read_ledger()),
        sum("user" in row for row in tracker.rows),
    )


def test_tensorboard_sync_loses_no_rows(tmp_path):
    assert run_in_fork(log_beside_tensorboard_sync, tmp_path).value == (200, 50, 50)


def test_own_rows_false_preserves_the_step_counter(tracker):
    for epoch in range(3):
        for step in range(5 * epoch, 5 * epoch + 5):
            samples.log_steps(sinks.WandbSink(tracker.target, own_rows=False), [step])
        tracker.target.log({"user": epoch}, step=epoch)
    assert [(row["_step"], row["user"], row["terms/train/acc/num"]) for row in tracker.rows] == [
        (epoch, epoch, 15) for epoch in range(3)
    ]
    assert sorted(tracker.read_ledger()) == sorted(map(samples.make_entry, range(15)))


def test_charts_tables_and_hidden_keys(tracker):
    sink = sinks.resolve(wandb)
    assert sink is sinks.resolve(tracker.target)
    sinks.deliver(sink, samples.make_step_report(0, "val"))
    sinks.deliver(sink, Report(0, "val", 0, [*samples.make_figures(), samples.make_histogram(1000, key="val/fine")]))
    (row,) = tracker.rows

    def table(key):
        return json.loads((tracker.source / "files" / row[f"{key}.path"]).read_text())["data"]

    line = samples.make_curves("roc").lines[0]
    assert table("val/roc_curve_table")[:50] == [["cat", x, y] for x, y in zip(line.x, line.y)]
    assert sum(count for *_, count in table("val/confusion_matrix_table")) == samples.make_heatmap(3).counts.sum()
    assert table("val/per_class") == samples.make_table().rows
    assert row["val/confusion_matrix._type"] == "image-file"
    assert len(row["val/fine/negative.values"]) == 500 and sum(row["val/fine/negative.values"]) == sum(range(1000))
    assert sum("wandb/area-under-curve/v0" in str(record.config) for record in tracker.records) == 2
    hidden = {name for name, definition in tracker.definitions.items() if definition.options.hidden}
    assert hidden >= {"terms/val/acc/num", "terms/val/acc/den", "trackmetrics/ledger/0", "trackmetrics/step/val"}
    assert hidden.isdisjoint({"val/acc/avg", "val/per_class"})


def test_an_open_run_is_read_with_its_pending_reports(tracker):
    samples.log_steps(tracker.target, range(300))
    for source in (tracker.target, tracker.source, tracker.source.parent, tracker.file):
        assert sorted(sinks.read_ledger(source)) == sorted(map(samples.make_entry, range(300)))
    log = find_dispatcher(sinks.resolve(tracker.target)).log
    wait_until(lambda: sinks.flush() or 0 < log.size < log.end_offset, timeout=60)
    tracker.close()
    assert not log.directory.exists()


def test_reports_for_a_finished_run_are_kept_for_push(tracker, tmp_path):
    tracker.close()
    for target, message in [(tracker.target, "has finished.*trackmetrics push"), (wandb, "no active run")]:
        with pytest.warns(sinks.SinkWarning, match=message) as caught:
            samples.log_steps(target, [1, 2])
        assert len(caught.list) == 1
    assert sinks.push(sinks.resolve(tracker.target).get_log_directory(), tmp_path / "copy") == 2


def test_a_disabled_run_is_silent():
    with wandb.init(mode="disabled") as run:
        assert sinks.resolve(run) is None and sinks.resolve(sinks.WandbSink(run)) is None
        assert sinks.deliver(sinks.WandbSink(run), samples.make_step_report(0))


@pytest.fixture(scope="module")
def server():
    with WandbServer() as server:
        yield server


def start_online_run(uri, run_id, mode="online"):
    os.environ.update(WANDB_BASE_URL=uri, WANDB_API_KEY="0" * 40, WANDB_MODE=mode)
    settings = wandb.Settings(base_url=uri, console="off", x_file_stream_transmit_interval=0.1)
    return wandb.init(entity="entity", project="project", id=run_id, resume="allow", settings=settings)


def log_beside_user_epochs(uri, run_id, mode):
    with start_online_run(uri, run_id, mode) as run:
        for epoch in range(3):
            samples.log_steps(run, range(5 * epoch, 5 * epoch + 5))
            run.log({"user": epoch}, step=epoch)
    return sinks.resolve(run).get_log_directory().exists()


@pytest.mark.parametrize("mode", ["online", "shared"])
def test_the_server_receives_all_rows(server, mode):
    result = run_in_fork(log_beside_user_epochs, server.uri, run_id := uuid.uuid4().hex, mode)
    assert (result.value, result.warnings) == (False, [])
    rows = server.rows[run_id]
    assert [row["trackmetrics/step/train"] for row in rows if "train/acc/avg" in row] == list(range(15))
    assert [(row[USER_AXIS], row["user"]) for row in rows if "user" in row] == [(0, 0), (1, 1), (2, 2)]


def log_large_entries(uri, run_id):
    entries = [samples.make_entry(step, size=size) for step, size in enumerate([*[900_000] * 13, 11_000_000])]
    with start_online_run(uri, run_id) as run:
        for step, entry in enumerate(entries):
            sinks.deliver(sinks.resolve(sinks.WandbSink(run, own_rows=False)), Report(step, None, 0, [Ledger(entry)]))
        run.log({"user": 0}, step=0)
    return list(sinks.read_ledger(wandb.Api({"base_url": uri}).run(f"entity/project/{run_id}"))) == entries


def test_a_ledger_above_the_row_limit_is_read_back_through_the_api(server):
    assert run_in_fork(log_large_entries, server.uri, run_id := uuid.uuid4().hex).value
    assert [row["user"] for row in server.rows[run_id] if "user" in row] == [0]


def log_until_killed(uri, run_id):
    run = start_online_run(uri, run_id)
    samples.log_steps(run, range(10))
    dispatcher = find_dispatcher(sinks.resolve(run))
    wait_until(lambda: dispatcher.commit_now() or not dispatcher.log.size, timeout=60)
    samples.log_steps(run, range(10, 20))
    os.killpg(0, signal.SIGKILL)


def resume_online(uri, run_id):
    with start_online_run(uri, run_id) as run:
        samples.log_steps(run, [20])


def test_a_resumed_online_run_receives_what_the_server_lacks(server):
    run_id = uuid.uuid4().hex
    assert run_in_fork(log_until_killed, server.uri, run_id).exit_code == -signal.SIGKILL
    assert run_in_fork(resume_online, server.uri, run_id).warnings == []
    assert [row["trackmetrics/step/train"] for row in server.rows[run_id]] == list(range(21))


def log_until_released(uri, run_id, release_file):
    run = start_online_run(uri, run_id)
    samples.log_steps(run, range(10))
    sinks.deliver(sinks.resolve(run), Report(9, "train", 0, [Summary({"train/acc/best": 0.75})]))
    for index in range(40):
        run.log({"user": index})
    wait_until(release_file.exists, timeout=60)
    os.killpg(0, signal.SIGKILL)


def resume_and_read_terms(uri, run_id):
    resume_online(uri, run_id)
    rows = wandb.Api({"base_url": uri}).run(f"entity/project/{run_id}").scan_history()
    return sum(row.get("terms/train/acc/den") or 0 for row in rows)


def test_no_row_repeats_if_the_summary_lagged_behind_the_history(server, tmp_path):
    server.stale_summary_ids.add(run_id := uuid.uuid4().hex)
    with ThreadPoolExecutor() as pool:
        killed = pool.submit(run_in_fork, log_until_released, server.uri, run_id, tmp_path / "release")
        wait_until(lambda: any(row.get("user") == 39 for row in server.rows.get(run_id, ())), timeout=120)
        (tmp_path / "release").touch()
    assert killed.result().exit_code == -signal.SIGKILL
    server.stale_summary_ids.remove(run_id)
    result = run_in_fork(resume_and_read_terms, server.uri, run_id)
    assert (result.value, result.warnings) == (44, [])
    assert json.loads(server.summaries[run_id])["train/acc/best"] == 0.75
