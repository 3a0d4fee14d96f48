"""Several calls in flight: the loop, the check of each stream, and what the row says."""

import os
import threading
import time
from functools import partial
from itertools import count

import pytest
import torch

from benchmill.machine import device as devices
from benchmill.machine.device import Cpu
from benchmill.results.samples import read_samples
from benchmill.results.status import Invalid, Skipped
from benchmill.runtimes.pytorch import session as pytorch
from benchmill.tasks.inference import run as inference
from benchmill.timing.loop import Loop, nothing
from benchmill.timing.streams import StreamsLoop, StreamThreads
from tests.doubles import cuda, tensorrt
from tests.doubles.nvml import Card, Nvml
from tests.doubles.tensorrt_target import GPU, Device, Target
from tests.support import build_for, figures, job_for, measure

OFFLINE = {"model": "nets:convnet", "scenario": "offline", "batch_size": 3}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("streams")


def load(folder, streams=2, cpus=None, device=None, **keys):
    plan, job = job_for(folder, streams=streams, **OFFLINE | keys)
    build_for(plan, job)
    inference.prepare(job)
    return inference.load(job, device or Cpu(), cpus or streams)


def together(*calls, **keys):
    loops = [Loop(call) for call in calls]
    return StreamsLoop(nothing, streams=loops, threads=StreamThreads(len(calls)), **keys)


def test_a_stream_never_waits_for_another():
    """One call lasts until the other stream has made all the rest."""
    made, done = count(1), threading.Event()

    def quick():
        if next(made) == 9:
            done.set()

    def slow():
        assert done.wait(60)

    for calls in ((quick, slow), (slow, quick)):
        made = count(1)
        done.clear()
        found = together(*calls).run(5)
        assert (len(found.host_ns), len(found.latency_ns), next(made)) == (5, 10, 10)


def test_the_steps_add_up_to_the_wall_time():
    readings = []

    def clock():
        readings.append(now := time.perf_counter_ns())
        return now

    found = together(*[partial(time.sleep, 0.002)] * 3, clock=clock).run(4)
    assert found.host_ns.sum() == readings[-1] - readings[0]
    assert found.host_ns.min() >= 0 and found.latency_ns.min() >= 2e6


def test_a_failure_on_one_stream_ends_the_run():
    with pytest.raises(ZeroDivisionError):
        together(partial(time.sleep, 0.001), lambda: 1 / 0).run(10**8)


@pytest.mark.parametrize("boundary", ["device", "host"])
@pytest.mark.parametrize("runtime", ["pytorch", "onnxruntime", "openvino"])
def test_each_stream_has_its_own_buffers_and_its_share_of_the_threads(folder, runtime, boundary):
    if runtime == "openvino" and len(os.sched_getaffinity(0)) < 2:
        pytest.skip("OpenVINO makes no more streams than there are CPUs")
    task = load(folder, runtime=runtime, boundary=boundary)
    task.streams_loop.run(3)
    task.check()
    for side in (lambda x: x._session.inputs, lambda x: x.outputs()):
        assert len({side(feeder)[0].data_ptr() for feeder in task._feeders}) == 2
    found = load(folder, runtime=runtime, boundary=boundary).inspect()
    assert (found.evidence["streams"], found.evidence["threads"]) == (2, 1)
    assert found.metrics["output_error"] < 1e-5


def test_a_runtime_that_knows_no_streams_is_opened_once_on_each_thread(folder, monkeypatch):
    opened, ran = [], set()

    class Plain:
        def __init__(self, request):
            inner = pytorch.TorchSession(request)
            self.inputs, self.inspect, self._run = inner.inputs, inner.inspect, inner.run
            opened.append((self, threading.get_ident(), request.threads))

        def run(self):
            ran.add((self, threading.get_ident(), torch.get_num_threads()))
            return self._run()

    monkeypatch.setattr(pytorch, "open_session", Plain)
    load(folder, streams=3, cpus=7).inspect()
    assert ran == set(opened) and len({thread for _, thread, _ in opened}) == 3
    assert [threads for *_, threads in opened] == [2, 2, 2]


def _shared_input(first, last):
    last._session = first._session


def _shared_output(first, last):
    buffer = torch.zeros(3, 16)
    for session in (first._session, last._session):
        session.run = partial(lambda run: buffer.resize_as_(y := run()).copy_(y), session.run)


def _swapped_inputs(first, last):
    first._session.inputs, last._session.inputs = last._session.inputs, first._session.inputs
    own = first._session.run
    # The first stream alone is right, as it reads the last one's buffer only once that has run.
    first._session.run = lambda: (own if last._latest is not None else last._session.run)()


def _stale_input(first, last):
    last._copy_in = nothing


@pytest.mark.parametrize("streams", [2, 5])
@pytest.mark.parametrize("fault", [_shared_input, _shared_output, _swapped_inputs, _stale_input])
def test_streams_that_mix_up_their_buffers_are_invalid(folder, fault, streams):
    """Of five streams, the first and the last usually have the same batch."""
    task = load(folder, streams, max_error=100)
    fault(task._feeders[0], task._feeders[-1])
    with pytest.raises(Invalid, match=f"with {streams} calls in flight, the output of stream"):
        task.inspect()


def test_the_timed_calls_of_every_stream_are_checked(folder):
    task = load(folder)
    session = task._feeders[1]._session
    session.run = partial(lambda run: 2 * run(), session.run)
    task.streams_loop.run(2)
    with pytest.raises(Invalid, match="stream 2 differs from the answer to its own input by 1 "):
        task.check()


def test_more_streams_than_threads_are_refused(folder):
    reason = "3 streams need a thread each, and the target has 2"
    assert job_for(folder, streams=3, threads=2, **OFFLINE)[1].skip == reason
    with pytest.raises(Skipped, match=reason):
        load(folder, streams=3, cpus=2)


def test_on_a_gpu_each_stream_waits_only_for_itself(folder, monkeypatch):
    fake = cuda.install(Nvml([Card("GPU-0", kernel_ms=0.5)]), monkeypatch.setattr)
    found = load(folder, 3, device=devices.open_device(GPU)).streams_loop.run(4)
    whole, *own = fake.streams
    assert whole.waits == 0 and len(own) == 3 and all(stream.waits for stream in own)
    assert sum(stream.waits for stream in own) == 2 * 12
    assert found.device_ns.tolist() == [500_000] * 12


def test_tensorrt_has_a_context_a_stream_and_a_graph_for_each(monkeypatch, tmp_path_factory):
    trt, handles = tensorrt.install(monkeypatch, max(tensorrt.VERSIONS)), count(1)

    def own_stream(self):
        other = Device(trt.state)
        other.stream = next(handles)
        return other

    monkeypatch.setattr(Device, "own_stream", own_stream)
    task = Target(tmp_path_factory, streams=3, cuda_graph=True).build().load()
    sessions = [feeder._session for feeder in task._feeders]
    assert len({id(x._engine) for x in sessions}) == 1
    assert len({id(x._context) for x in sessions}) == 3
    assert [stream for stream, _ in trt.state.launches] == [1, 1, 2, 2, 3, 3]
    assert task.inspect().evidence["streams"] == 3


def test_the_row_has_all_samples_over_the_wall_time_and_the_latency_of_one_call(tmp_path):
    job, rows = measure(tmp_path, streams=2, threads=2, **OFFLINE)
    series = [x.whole.series for x in read_samples(job.folder).devices[0].repeats]
    calls = [time for each in series for time in each["latency"].values]
    wall, found = sum(each["calls"].total for each in series), figures(rows)
    assert len(calls) == 2 * 3 * 2  # Processes, steps and streams.
    assert found["throughput"] == pytest.approx(3 * len(calls) / wall * 1e9, rel=1e-4)
    assert found["latency_mean"] == pytest.approx(sum(calls) / len(calls) / 1e6, rel=1e-4)
    assert found["latency_max"] == pytest.approx(max(calls) / 1e6, rel=1e-4)
