"""What the doubles of CUDA and NVML assume, checked against the real ones."""

import shutil
import subprocess
from pathlib import Path

import pytest

from benchmill.machine.gpus import find_gpus
from benchmill.machine.nvml import Sensor
from benchmill.results.csvfile import RESULTS_FILE, read_rows
from benchmill.results.samples import read_monitor, read_samples
from tests import support

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def gpus():
    found = find_gpus()
    assert found.usable, found.problem
    if found.usable[0].capability is None:
        pytest.skip("needs NVIDIA's tools")
    return found.usable


def measure(folder, **keys):
    job, rows = support.measure(folder, device="cuda", model="nets:convnet", timeout=300, **keys)
    assert [row.reason for row in rows if row.status != "ok"] == []
    return job, rows


@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="nvidia-smi is not installed")
def test_uuids_are_those_of_nvidia_smi(gpus):
    listing = subprocess.check_output(["nvidia-smi", "-L"], text=True, timeout=120)
    assert [gpu.uuid for gpu in gpus if f"(UUID: {gpu.uuid})" not in listing] == []
    assert len({gpu.uuid for gpu in gpus}) == len(gpus)


def test_pci_addresses_name_nvidia_devices(gpus):
    devices = Path("/sys/bus/pci/devices")
    if "0x10de" not in {path.read_text().strip() for path in devices.glob("*/vendor")}:
        pytest.skip("this machine hides its PCI bus")
    vendors = {(devices / gpu.pci_address / "vendor").read_text().strip() for gpu in gpus}
    assert vendors == {"0x10de"}


def test_nvml_readings_are_in_our_units(gpus):
    for gpu in gpus:
        reading = Sensor(gpu.uuid).read()
        assert 5 < reading.temperature < 120
        assert 50 < reading.sm_clock_mhz < 5000
        assert reading.power_w is None or 1 < reading.power_w < 2000
        assert reading.memory_mib is None or reading.memory_mib < gpu.memory_mib * 1.1


def test_visible_devices_choose_the_gpu(gpus, tmp_path):
    _, rows = measure(tmp_path, repeats=1, env={"CUDA_VISIBLE_DEVICES": gpus[-1].uuid})
    assert {(row.device, row.device_id) for row in rows} == {("cuda:0", gpus[-1].uuid)}


@pytest.mark.parametrize("runtime", ["pytorch", "onnxruntime"])
def test_all_gpus_are_measured_and_no_process_strays_onto_another(gpus, tmp_path, runtime):
    idle = {gpu.uuid for gpu in gpus if Sensor(gpu.uuid).read().processes == 0}
    job, rows = measure(tmp_path, runtime=runtime, gpus="all", duration=2)
    measured = [(row.device, row.device_id) for row in rows if row.metric == "throughput"]
    assert measured == [(f"cuda:{gpu.index}", gpu.uuid) for gpu in gpus]
    assert not idle & {row.device_id for row in rows if "shared-device" in row.flags}
    assert {r.device_id for r in read_monitor(job.folder)} == {"", *(gpu.uuid for gpu in gpus)}


def test_workloads_of_any_gpu_spread_out_and_name_their_own(gpus, tmp_path):
    if len(gpus) < 2:
        pytest.skip("needs two GPUs")
    keys = {"task": "inference", "model": ["nets:mlp", "nets:convnet"], "gpus": "any"}
    config = support.write_config(tmp_path, {"b": keys | {"duration": 10, "timeout": 300}}, "cuda")
    done = support.snakemake("--cores", "4", "--configfile", config, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    used = {(x.device, x.device_id) for x in read_rows(tmp_path / "results/test" / RESULTS_FILE)}
    assert len(used) == 2 and used <= {(f"cuda:{gpu.index}", gpu.uuid) for gpu in gpus}


def test_the_energy_counter_agrees_with_the_power_readings(gpus, tmp_path):
    if Sensor(gpus[0].uuid).joules() is None:
        pytest.skip("this GPU has no energy counter")
    job, rows = measure(tmp_path, repeats=1, duration=6)
    (repeat,) = (each.whole for each in read_samples(job.folder).devices[0].repeats)
    during = (r for r in read_monitor(job.folder) if repeat.started < r.time < repeat.ended)
    watts = [r.power_w for r in during if r.power_w]
    mean_watts = support.metrics(rows)["energy"] * repeat.energy.calls / repeat.energy.seconds
    assert min(watts) / 2 < mean_watts < max(watts) * 2
