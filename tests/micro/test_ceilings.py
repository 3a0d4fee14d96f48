import json

import pytest

from benchmill.results.peaks import vendor_peak
from benchmill.results.rows import Row
from benchmill.table.derived import with_derived
from benchmill.tasks.matmul.spec import MatmulSettings

A100 = "NVIDIA A100-SXM4-80GB"


def row(target, value, task="matmul", metric="flops", **columns):
    shared = {"precision": "fp16", "device": "cuda:0", "device_name": A100, "benchmark": task}
    return Row(
        target=target, task=task, status="ok", metric=metric, value=value, **shared | columns
    )


def derived(metric, *rows):
    return {r.target: r.value for r in with_derived(rows) if r.metric == metric}


def flagged(flag, *rows):
    return {(r.target, r.case) for r in with_derived(rows) if flag in r.flags}


@pytest.mark.parametrize(
    "name, fp16",
    [
        ("Tesla V100-SXM2-32GB", 125),
        ("Tesla T4", 65),
        ("NVIDIA A100 80GB PCIe", 312),
        ("NVIDIA H100 80GB HBM3", 989.4),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA GeForce RTX 4090", 165.2),
        ("NVIDIA A10G", None),
        ("NVIDIA H100 NVL", 835.5),
        ("NVIDIA H200 NVL", 835.5),
        ("NVIDIA B200", 2250),
        ("NVIDIA H800 PCIe", None),
        ("NVIDIA L40", None),
        ("Tesla V100S-PCIE-32GB", 130),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
    ],
)
def test_only_the_very_part_has_a_peak(name, fp16):
    peak = vendor_peak(name)
    assert (peak and peak.tflops["fp16"]) == fp16


def test_the_share_of_the_vendors_peak():
    within = json.dumps({"direction": "dtod"})
    assert derived(
        "peak_share",
        row("product", 156),
        row("unknown", 156, device_name="Novel 9000"),
        row("two", 156, "sharded-matmul", device="cuda:0;cuda:1"),
        row("memory", 2039, "vector", "bandwidth"),
        row("cache", 5000, "vector", "bandwidth", flags="cache-resident"),
        row("within", 1019.5, "copy", "bandwidth", params=within),
        row("pcie", 25, "copy", "bandwidth"),
    ) == {"product": 0.5, "two": 0.25, "memory": 1, "within": 0.5}


def test_more_than_a_tenth_above_the_peak_is_implausible():
    rows = row("boost", 340), row("wrong", 350), row("winograd", 400, "conv-shapes")
    assert flagged("implausible", *rows) == {("wrong", "")}


def model(target, value, least=8.0, **columns):
    """A model of 8 GFLOP, of which the cheapest algorithms leave `least`."""
    figures = {"flops": value, "flops_per_sample": 8.0, "min_flops_per_sample": least}
    return [row(target, v, "inference", m, model=target, **columns) for m, v in figures.items()]


def test_a_models_ceiling_is_a_bound_for_the_precision_that_ran():
    fp16 = 312 * 1.1
    assert derived(
        "ceiling_share",
        row("a slow matmul", 10),
        *model("half", fp16 / 2),
        *model("winograd", fp16 * 2, least=2.0),
        *model("amp", fp16, precision="amp-fp16", device="cuda:0;cuda:1"),
        *model("int8", fp16, precision="int8"),
        *model("imitated", fp16 / 2, precision="int8", flags="emulated"),
        *model("fp16 sums", 165.2 * 1.1, device_name="NVIDIA GeForce RTX 4090"),
        row("cpu matmul", 0.1, device="cpu", device_name="Xeon"),
        *model("no bound is known", 0.143, device="cpu", device_name="Xeon"),
    ) == pytest.approx(
        dict.fromkeys(("half", "winograd", "amp", "int8", "imitated", "fp16 sums"), 0.5)
    )


def test_a_share_above_the_ceiling_is_flagged_and_not_clipped():
    rows = model("m", 312 * 2.2)
    assert derived("ceiling_share", *rows) == {"m": pytest.approx(2)}
    assert flagged("implausible", *rows) == {("m", "")}


def test_the_sweeps_of_two_tasks_in_one_benchmark_are_apart():
    matmul = [row(f"m{n}", n, case=f"size={n}", benchmark="hw") for n in (8, 64)]
    vector = row("v", 900, "vector", "bandwidth", case="size=16", benchmark="hw")
    assert flagged("still-rising", *matmul, vector) == {("m64", "size=64")}


def test_a_sweep_that_still_rises_is_flagged_at_its_end():
    def sweep(name, *values, **columns):
        return [row(name, v, case=f"size={10**n}", **columns) for n, v in enumerate(values)]

    rising, level = sweep("a", 1, 50, 100), sweep("b", 1, 95, 100, precision="bf16")
    assert flagged("still-rising", *rising, *level) == {("a", "size=100")}
    listed = [row(f"t{n}", n, case=f"size={n}", params=json.dumps({"size": n})) for n in (8, 64)]
    assert flagged("still-rising", *listed) == {("t64", "size=64")}


@pytest.mark.parametrize(
    "precision, cores, capability, runs",
    [
        ("fp16", True, (8, 0), True),
        ("fp16", False, (8, 0), False),
        ("fp16", False, None, False),
        ("fp64", False, (8, 0), False),
        ("fp64", False, (7, 0), True),
        ("fp64", True, (8, 6), False),
        ("fp32", False, (9, 0), True),
        ("fp8", None, (8, 0), False),
        ("fp8", None, (8, 9), True),
        ("int8", None, (15, 0), True),
    ],
)
def test_one_kind_of_product_is_never_run_under_anothers_name(precision, cores, capability, runs):
    settings = MatmulSettings(precision=precision, tensor_cores=cores)
    assert (settings.lacks(True, capability) is None) == runs
