"""Ask torch about the GPUs. This starts CUDA, so it runs in a process that ends afterwards."""

import os
import signal
import sys
from pathlib import Path
from typing import Any

import torch

from benchmill.machine import nvml
from benchmill.machine.cuda_install import (
    CUDA_13_CAPABILITY,
    CUDA_13_DRIVER,
    cuda_builds,
    driver_is_old,
    reinstall_command,
)
from benchmill.machine.gpus import IMPORTED, PROBE_SECONDS, Gpu, Gpus
from benchmill.machine.software import cuda_libraries

_BLACKWELL = (10, 0)


def describe(index: int) -> Gpu:
    properties: Any = torch.cuda.get_device_properties(index)  # Its stub lacks the PCI fields.
    uuid = nvml.full_uuid(str(properties.uuid))
    return Gpu(
        index=index,
        name=properties.name,
        uuid=uuid,
        capability=None if torch.version.hip else (properties.major, properties.minor),
        memory_mib=properties.total_memory // 2**20,
        pci_address=(
            f"{properties.pci_domain_id:04x}:{properties.pci_bus_id:02x}:"
            f"{properties.pci_device_id:02x}.0"
        ),
        serial=nvml.serial(uuid),
        exclusive=nvml.is_exclusive(uuid),
    )


def list_gpus() -> Gpus:
    """Name the GPUs without making a context on any of them."""
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        # /dev/dxg and /dev/kfd are there for integrated graphics too.
        driver = nvml.driver()
        if hidden or not (driver or any(Path("/dev").glob("nvidia[0-9]*"))):
            return Gpus()
        cause = _old_driver_advice(driver) or _first_line(error)
        return Gpus(problem=f"torch {torch.__version__} cannot use the GPU: {cause}")
    gpus = tuple(describe(index) for index in range(torch.cuda.device_count()))
    return Gpus(usable=gpus, driver=nvml.driver() or torch.version.hip or "")


def probe() -> Gpus:
    """List the GPUs, and check that torch has kernels for each model of them."""
    gpus = list_gpus()
    for gpu in {gpu.name: gpu for gpu in reversed(gpus.usable)}.values():
        try:
            torch.ones(1, device=f"cuda:{gpu.index}").add(1).item()
        except RuntimeError as error:
            cause = _first_line(error)
            if gpu.capability and "no kernel image" in cause:
                cause = _kernel_advice(gpu.capability) or cause
            return Gpus(problem=f"torch {torch.__version__} cannot run on {gpu.name}. {cause}")
    if not gpus.usable:
        return gpus
    return gpus.model_copy(update={"libraries": cuda_libraries(), "cuda_builds": cuda_builds()})


def _kernel_advice(capability: tuple[int, int]) -> str:
    if capability < CUDA_13_CAPABILITY:
        return f"CUDA 13 needs compute capability 7.5 or newer. For a V100, {_switch_to(12)}"
    if capability >= _BLACKWELL and (torch.version.cuda or "").startswith("12."):
        return f"This GPU needs CUDA 13: with driver {CUDA_13_DRIVER} or newer, {_switch_to(13)}"
    return ""


def _old_driver_advice(driver: str) -> str:
    if (torch.version.cuda or "").startswith("13.") and driver_is_old(driver):
        return (
            f"its CUDA 13 needs driver {CUDA_13_DRIVER} or newer, and this is {driver}. Update the "
            "driver (a data-centre GPU can use NVIDIA's cuda-compat package instead), "
            f"or {_switch_to(12)}"
        )
    return ""


def _switch_to(cuda: int) -> str:
    command = reinstall_command(sys.executable, cuda)
    return f"install the CUDA {cuda} builds of all three runtimes:\n  {command}"


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


if __name__ == "__main__":
    print(IMPORTED, flush=True)
    signal.alarm(PROBE_SECONDS)  # The driver's time starts now, and the signal ends this process.
    print(probe().model_dump_json())
