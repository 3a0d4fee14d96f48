from itertools import cycle

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmill.machine.kernels import compile_kernels
from benchmill.spec.cases import parse_case
from benchmill.tasks.conv_shapes.spec import ConvShapesSettings
from benchmill.tasks.gemm_shapes.spec import GemmShapesSettings
from benchmill.tasks.operands import LIMITS, matmul_error
from tests.micro.support import by_case, operations, rows_of, sweep_of


@pytest.mark.parametrize("precision", ["fp64", "fp32", "fp16", "bf16", "int8"])
def test_a_product_is_two_m_n_k(tmp_path, precision):
    rows = rows_of(tmp_path, task="matmul", precision=precision, m=24, n=40, k=56)
    figures = by_case(rows)["m=24 n=40 k=56"]
    assert figures["flops"] * 1e12 * figures["latency_mean"] / 1e3 == pytest.approx(
        2 * 24 * 40 * 56
    )
    assert figures["output_error"] <= LIMITS[precision] / 3
    assert {(row.precision, row.repeats) for row in rows} == {(precision, 2)}


@pytest.mark.parametrize(
    ("seconds", "library"), [((2, 1), "oneDNN"), ((1, 2), "BLAS"), ((1.05, 1), "BLAS")]
)
def test_a_cpus_matmul_runs_on_its_fastest_library(tmp_path, monkeypatch, seconds, library):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    times = cycle(seconds)
    monkeypatch.setattr("benchmill.tasks.matmul.run.timeit", lambda call, number: next(times))
    ((_, operation),) = operations(tmp_path, task="matmul", m=24, n=40, k=56)
    with torch.profiler.profile() as profile:
        assert operation.check() < LIMITS["fp32"] / 3
    ran_onednn = any("mkldnn" in event.name for event in profile.events())
    assert (operation.findings.evidence["library"], ran_onednn) == (library, library == "oneDNN")


def test_the_check_sees_one_wrong_element_and_tf32_under_fp32s_name():
    a, b = torch.randn(512, 512), torch.randn(512, 512)
    product = a @ b
    assert matmul_error(a, b, product) < LIMITS["fp32"] / 10
    ten_bits = a.half().float() @ b.half().float()
    assert LIMITS["fp32"] < matmul_error(a, b, ten_bits) < LIMITS["tf32"]
    product[300, 17] += 20
    assert matmul_error(a, b, product) > LIMITS["fp16"]


def test_a_vector_reads_and_writes_each_element_once(tmp_path):
    figures = by_case(rows_of(tmp_path, task="vector", size=1000))["size=1000"]
    seconds = figures["latency_mean"] / 1e3
    assert figures["bandwidth"] * 1e9 * seconds == pytest.approx(8 * 1000)
    assert figures["flops"] * 1e12 * seconds == pytest.approx(1000)


def test_the_vector_sweep_goes_past_the_cache(tmp_path):
    found = {n: o.findings.flags for n, o in operations(tmp_path, task="vector", last_cache=2**20)}
    assert found == {
        "size=65536": ["cache-resident"],
        "size=262144": ["cache-resident"],
        "size=1048576": [],
        "size=2097152": [],
    }
    rtx_4090 = sweep_of(tmp_path, task="vector", last_cache=72 * 2**20)
    assert rtx_4090.cases[-1].bytes >= 8 * 72 * 2**20


def test_the_default_shapes_are_19_and_18_and_all_run(tmp_path):
    assert len(GemmShapesSettings().cases()) == 19
    assert len(ConvShapesSettings().cases()) == 18
    for task, count in (("gemm-shapes", 19), ("conv-shapes", 18)):
        rows = rows_of(tmp_path, task=task, smoke=True)
        assert [row.status for row in rows if row.metric == "flops"] == ["ok"] * count
        assert all(row.precision == parse_case(row.case)["precision"] for row in rows)


def test_a_complex_batch_is_eight_b_m_n_k(tmp_path):
    shape = {"m": 8, "n": 6, "k": 4, "batch": 3, "trans_a": True, "precision": "complex64"}
    ((name, operation),) = operations(tmp_path, task="gemm-shapes", shapes=[shape])
    assert name == "m=8 n=6 k=4 batch=3 trans=TN precision=complex64"
    assert operation.work["flops"] == 8 * 3 * 8 * 6 * 4
    assert operation.check() < 1e-5
    # Transposed in BLAS, A is stored k by m in columns, so that its stride along k is 1.
    assert operation.call.args[1].stride() == (32, 1, 4)


@pytest.mark.parametrize(
    "shape",
    [
        {"input": [2, 6, 9, 11], "filter": [4, 6, 3, 2], "stride": [2, 1], "padding": 1},
        {"input": [2, 6, 9], "filter": [4, 3, 3], "dilation": 2},
        {"input": [1, 2, 5, 5, 5], "filter": [3, 2, 3, 3, 3]},
    ],
)
def test_a_convolutions_flops_are_those_that_torch_counts(tmp_path, shape):
    found = dict(operations(tmp_path, task="conv-shapes", shapes=[shape]))
    shapes = {
        parse_case(n)["direction"]: list(o.call() or o.output().shape) for n, o in found.items()
    }
    assert (shapes["backward-data"], shapes["backward-filter"]) == (shape["input"], shape["filter"])
    with FlopCounterMode(display=False) as counter:
        next(iter(found.values())).call()
    assert {operation.work["flops"] for operation in found.values()} == {counter.get_total_flops()}
    assert all(operation.check() < 1e-5 for operation in found.values())


def test_a_cpu_times_the_dispatch_of_nothing(tmp_path):
    (row,) = rows_of(tmp_path, task="kernel-launch")
    assert (row.case, row.metric, row.status) == ("clock=host", "latency_mean", "ok")


@pytest.mark.skipif(torch.version.cuda is None, reason="this build of torch brings no NVRTC")
@pytest.mark.parametrize("capability", [(7, 5), (8, 0), (9, 0)])
def test_the_kernels_compile_without_a_gpu(capability):
    cubin = compile_kernels(*capability)
    assert cubin.startswith(b"\x7fELF")
    for text in (".text.empty", ".text.copy", "sm_{}{}".format(*capability)):
        assert text.encode() in cubin
