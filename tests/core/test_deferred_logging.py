"""`log_to` does not wait for an accelerator, and what it reports later is the state at the call."""

import threading
from contextlib import contextmanager

import pytest
import torch

import trackmetrics as tm
from tests.helpers import (
    TASKS,
    RecordingSink,
    assert_close,
    compute_expected_defaults,
    generate_batch,
    make_metrics,
    treat_cpu_as_accelerator,
)
from trackmetrics import functional as F
from trackmetrics.backends.background import BACKGROUND_WORKER

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@contextmanager
def stall_transfers():
    """Hold up the background worker, as an accelerator with a long queue does."""
    release = threading.Event()
    BACKGROUND_WORKER.submit(lambda: release.wait(60), ())
    try:
        yield
    finally:
        release.set()


def log_steps(task, mode, sink, device="cpu", step_count=4):
    metrics = tm.MultiTaskMetrics(main=make_metrics(task, mode=mode), loss=tm.AverageMeter(), lr=tm.AverageMeter())
    batches = [[tensor.to(device) for tensor in generate_batch(task, seed=seed)] for seed in range(step_count)]

    def run():
        for step, (scores, targets) in enumerate(batches):
            metrics.update(main=(scores, targets), loss=scores.amax(), lr=float(step))
            metrics.log_to(sink, extra={"low": scores.amin()})

    return metrics, run


def assert_same_points(actual, expected):
    assert actual.get_keys() == expected.get_keys()
    for key in expected.get_keys():
        assert_close(actual.get_points(key), expected.get_points(key), 1e-6)


@pytest.mark.parametrize("complete", ["flush", "state_dict", "reset", "epoch_end"])
@pytest.mark.parametrize("task", TASKS)
def test_deferred_reports_equal_immediate_ones(task, mode, complete):
    sinks = RecordingSink(), RecordingSink()
    for sink, is_accelerator in zip(sinks, (False, True)):
        metrics, run = log_steps(task, mode, sink)
        if is_accelerator:
            with treat_cpu_as_accelerator(), stall_transfers():
                run()
                assert not sink.reports
        else:
            run()
        if complete == "epoch_end":
            metrics.log_to(sink, epoch_end=True, figures=False)
        else:
            getattr(tm if complete == "flush" else metrics, complete)()
    assert len(sinks[1].get_points("low")) == 4
    assert_same_points(*reversed(sinks))


def test_a_later_call_reports_finished_transfers_on_its_own_thread(torch_backend):
    class ThreadRecorder(RecordingSink):
        def write(self, report):
            assert threading.current_thread() is threading.main_thread()
            super().write(report)

    sink, metrics = ThreadRecorder(), tm.binary_metrics()
    for _ in range(3):
        metrics.update(*generate_batch("binary"))
        metrics.log_to(sink)
        BACKGROUND_WORKER.wait()
    assert len(sink.get_points("acc/avg")) >= 2
    tm.flush()


def test_a_read_sees_the_data_of_deferred_calls(mode, torch_backend):
    metrics, batch = tm.binary_metrics(mode=mode), generate_batch("binary")
    with stall_transfers():
        metrics.update(*batch)
        metrics.log_to(RecordingSink())
    assert_close(metrics.avg, compute_expected_defaults("binary", *batch))
    tm.flush()


@pytest.mark.parametrize("task", TASKS)
def test_log_to_accepts_meta_tensors(task, mode):
    metrics, run = log_steps(task, mode, RecordingSink(), "meta", step_count=3)
    run()
    for _ in range(3):
        with pytest.raises(NotImplementedError, match="meta"):
            metrics.state_dict()


@pytest.mark.parametrize("task", TASKS)
def test_scores_past_the_buffer_limit_go_to_the_worker(task, mode, torch_backend, monkeypatch):
    monkeypatch.setattr("trackmetrics.state.buffers.DEVICE_BUFFER_BYTES", 64)
    monkeypatch.setattr("trackmetrics.state.task_state.MAX_BUFFERED_DEVICE_BYTES", 1000)
    monkeypatch.setattr("trackmetrics.statistics.scores.MAX_DEVICE_BYTES", 5000)
    metrics, batch = make_metrics(task, mode=mode), generate_batch(task, 3000)
    for part in zip(*(tensor.split(100) for tensor in batch)):
        metrics.update(*part)
    assert metrics._state.accumulator.state.local
    assert_close(metrics.avg, compute_expected_defaults(task, *batch), 1e-6)


@contextmanager
def assert_no_wait():
    """Queue about two seconds of work first. It must still be running when the body ends."""
    torch.cuda.synchronize()
    torch.cuda._sleep(4_000_000_000)
    event = torch.cuda.current_stream().record_event()
    yield
    assert not event.query()


@needs_cuda
@pytest.mark.parametrize("task", TASKS)
def test_cuda_update_and_log_to_do_not_wait(task, mode):
    expected, actual = RecordingSink(), RecordingSink()
    log_steps(task, mode, expected, step_count=2)[1]()
    log_steps(task, mode, RecordingSink(), "cuda", 2)[1]()  # Loading a kernel for the first time waits.
    tm.flush()
    run = log_steps(task, mode, actual, "cuda", 2)[1]
    with assert_no_wait():
        run()
    tm.flush()
    assert_same_points(actual, expected)


@needs_cuda
@pytest.mark.parametrize("descriptors", [(), (F.Accuracy(), F.F1())])
def test_cuda_updates_on_side_streams(descriptors, mode):
    scores, targets = (tensor.cuda() for tensor in generate_batch("multiclass", 4000))
    metrics, sink = make_metrics("multiclass", *descriptors, mode=mode), RecordingSink()
    streams = [torch.cuda.Stream() for _ in range(3)]
    torch.cuda.synchronize()
    for index, (part, labels) in enumerate(zip(scores.split(200), targets.split(200))):
        with torch.cuda.stream(streams[index % 3]):
            torch.cuda._sleep(20_000_000 * (index % 2))
            metrics.update(part + 0, labels + 0)
        if index % 7 == 6:
            metrics.log_to(sink)
    expected = compute_expected_defaults("multiclass", scores.cpu(), targets.cpu())
    assert_close(metrics.avg, {name: expected[name] for name in metrics.metrics}, 1e-6)
    tm.flush()
    assert sink.sum_values("terms/acc/den") == 2800


@needs_cuda
@pytest.mark.parametrize("descriptors", [(), (F.Accuracy(), F.F1())])
@pytest.mark.parametrize("capture", ["graph", "compile"])
def test_cuda_graphs_may_reuse_their_output(capture, descriptors, mode):
    scores, targets = (tensor.cuda() for tensor in generate_batch("multiclass", 2000))
    metrics, loss, sink = make_metrics("multiclass", *descriptors, mode=mode), tm.AverageMeter(), RecordingSink()

    def record(logits, labels):
        metrics.update(logits, labels)
        loss.update(logits[0, 0])
        metrics.log_to(sink, extra={"first": logits[0, 0]})

    if capture == "graph":
        graph, static_input = torch.cuda.CUDAGraph(), scores[:100].clone()
        with torch.cuda.graph(graph):
            output = static_input * 1
            with pytest.raises(RuntimeError, match="capture"):
                metrics.update(output, targets[:100])

        def run_step(part, labels):
            static_input.copy_(part), graph.replay(), record(output, labels)
    else:
        torch.compiler.reset()
        run_step = torch.compile(lambda part, labels: record(part * 2 / 2, labels), mode="reduce-overhead")
    for batch in zip(scores.split(100), targets.split(100)):
        run_step(*batch)
    tm.flush()
    expected = compute_expected_defaults("multiclass", scores.cpu(), targets.cpu())
    assert_close(metrics.avg, {name: expected[name] for name in metrics.metrics}, 1e-6)
    assert [value for _, value in sink.get_points("first")] == scores[::100, 0].tolist()
    assert_close(loss.avg, scores[::100, 0].double().mean().item())
