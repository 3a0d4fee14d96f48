"""OpenVINO on real graphs: what it is asked for, and what its compiled model says that it did."""

import ctypes
import gc
from importlib.util import find_spec
from pathlib import Path

import pytest

from benchmill.machine import host
from benchmill.machine.fingerprint import this_machine
from benchmill.machine.gpus import Gpus
from benchmill.results.status import Skipped, TargetError
from tests.doubles.tensorrt_target import GPU
from tests.support import job_for, workload

pytestmark = pytest.mark.skipif(not find_spec("openvino"), reason="needs the `openvino` extra")
CONVNET = {"model": "nets:convnet", "runtime": "openvino", "scenario": "offline", "batch_size": 3}
# FLOPs of nets.ConvNet for three samples: twice the outputs times the products summed in each.
FLOPS = 3 * (2 * (16 * 16 * 16) * (3 * 9 + 16 * 9) + 2 * 16 * 256)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("openvino")


def test_fp32_is_fp32_whatever_the_cpu_has(folder):
    findings = workload(folder, **CONVNET, boundary="host").inspect()
    assert findings.metrics["output_error"] < 1e-5
    assert findings.evidence["flops_by_precision"] == {"f32": FLOPS}
    assert findings.evidence["threads"] == 1


def test_int8_is_counted_on_the_compiled_model(folder):
    findings = workload(folder, **CONVNET, precision="int8").inspect()
    assert findings.metrics["int8_share"] > 0.99
    assert 1e-4 < findings.metrics["output_error"] < 0.05


def test_bf16_runs_in_bf16_or_is_skipped(folder):
    work = workload(folder, **CONVNET, precision="bf16")
    if not (host.cpu_computes_in("bf16") or "avx512bw" in host.cpu_features()):
        with pytest.raises(Skipped, match="no bf16 kernels"):
            work.inspect()
        return
    findings = work.inspect()
    assert 1e-4 < findings.metrics["output_error"] < 0.05
    assert ("emulated" in findings.flags) != host.cpu_computes_in("bf16")


def test_a_precision_of_its_own_choice_is_not_published_as_int8(folder, monkeypatch):
    from benchmill.runtimes.openvino import session as open_vino

    real = open_vino._layer
    monkeypatch.setattr(open_vino, "_layer", lambda node: real(node)._replace(precision="bf16"))
    with pytest.raises(TargetError, match="computed in 16 bits"):
        workload(folder, **CONVNET, precision="int8").inspect()


def signal_stack_is_mapped():
    stack = (ctypes.c_size_t * 3)()
    assert ctypes.CDLL(None).sigaltstack(None, stack) == 0
    spans = (
        line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines()
    )
    return not stack[0] or any(int(low, 16) <= stack[0] < int(high, 16) for low, high in spans)


@pytest.mark.parametrize("shipped", [False, True])
def test_models_that_are_freed_out_of_order_leave_a_stack_for_signals(folder, shipped):
    from benchmill.runtimes.openvino.ship import _open

    graph = job_for(folder, **CONVNET)[1].graph
    manifest = {"inputs": [], "settings": {"compile_options": {}, "threads": 1}}
    models = [workload(folder, **CONVNET) for _ in range(1 if shipped else 2)]
    if shipped:
        models = [_open(graph, manifest, False) for _ in range(2)]
    while models:
        del models[0]
        gc.collect()
    assert signal_stack_is_mapped()


def test_it_is_skipped_on_a_gpu(tmp_path):
    machine = this_machine(look_for_gpus=False).model_copy(update={"gpus": Gpus(usable=(GPU,))})
    _, job = job_for(tmp_path, "cuda", machine=machine, **CONVNET)
    assert "runs only on CPUs" in job.skip
