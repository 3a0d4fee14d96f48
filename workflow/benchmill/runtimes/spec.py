"""What a runtime declares. Needs no torch.

Its code is in these modules, which lie side by side. Only the first is required.

| Module | Has |
|---|---|
| `Runtime.module` | `open_session(request)`; perhaps `preload(job)` and `prepare(job)`, as a task |
| `ship` | `pack(request, folder)`, which writes the artifact of a package |
| `trial` | `convolve(device)`, which `doctor` calls; see `runtimes/trial.py` |
| `relations` | `relations(device)`, which `selftest` checks |
| `generate` | `open_generator`; see `runtimes/generator.py` |
| `ship_generator` | `pack(job, folder)`, which writes a language model's package |
| `build` | `build(job)`, if it `takes` an engine, or if it `builds_generator` |
"""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any, Literal

from benchmill.machine.fingerprint import Machine
from benchmill.spec.model import ModelSpec
from benchmill.spec.values import DeviceKind, Gpu

Precisions = Mapping[str, tuple[str, ...]]
"""Some precisions for each kind of device."""

GPU_FLOATS = ("fp32", "tf32", "fp16", "bf16")


@dataclass(frozen=True)
class Runtime:
    title: str
    module: str
    packages: tuple[str, ...]
    """Their versions decide reuse. The first is the runtime itself."""
    takes: Literal["module", "graph", "engine"]
    needs_nvidia: bool = False
    keys: tuple[str, ...] = ()
    """Those of `compile`, `deterministic`, `memory_format`, `optimization` and `quantization` that
    it obeys."""
    cpu_only: bool = False
    casts: tuple[str, ...] = ()
    """The precisions that it makes by itself, from the fp32 graph."""
    channels_last: Precisions = field(default_factory=dict, hash=False)
    """Where that layout is a convnet's fastest."""
    has_fp8: bool = False
    precisions: tuple[str, ...] = ()
    """If it has only these, a target in any other is skipped."""
    tries: Precisions = field(default_factory=lambda: {"cpu": ("fp32",)}, hash=False)
    """What `run MODEL` and `tune` try on `cpu`, `cuda` and `rocm`, where the device has it."""
    aliases: tuple[str, ...] = ()
    """Other spellings of its name in a config."""
    colour: str = ""
    rank: int = 100
    """Its place in a list of runtimes."""
    extra: str = ""
    """The extra of benchmill that installs it. `{cuda}` stands for 12 or 13."""
    wheels: tuple[str, ...] = ()
    """What pip installs to get it, if not the first of `packages`. `{cuda}` is as in `extra`."""
    generation_packages: tuple[str, ...] = ()
    """They take the place of `packages` when it generates text."""
    builds_generator: bool = False
    """It generates from files that its `build` makes, and not from the PyTorch model."""

    def part_name(self, part: str) -> str:
        return f"{self.module.rpartition('.')[0]}.{part}"

    def has(self, part: str) -> bool:
        return "." in self.module and find_spec(self.part_name(part)) is not None

    def part(self, part: str = "") -> Any:
        """Import one of its modules, by default that of its session."""
        return importlib.import_module(self.part_name(part) if part else self.module)

    def is_installed(self, machine: Machine) -> bool:
        return set(self.packages[:1]) <= machine.versions(self.packages[:1]).keys()

    def install_fault(self) -> str | None:
        """Return what is wrong with its files here that a trial might not show, and the fix."""
        return None

    def cuda_fault(self, builds: Mapping[str, int]) -> str | None:
        """Return why it cannot use a GPU, given the CUDA that each package was built for."""
        return None

    def graph_recipe(self, precision: str, device: DeviceKind) -> str:
        """Name the recipe of `graphs/int8.py` that makes its int8 or fp8 graph."""
        return "cpu" if device == "cpu" else "gpu-fp8" if precision == "fp8" else "gpu"

    def skip_reason(
        self, keys: Mapping[str, Any], device: DeviceKind, gpu: Gpu | None
    ) -> str | None:
        """Return why it cannot run a target with these keys. `gpu` is None while it is unknown."""
        if self.needs_nvidia and (device == "cpu" or (gpu and gpu.capability is None)):
            return f"{self.title} runs only on NVIDIA GPUs"
        if self.cpu_only and device != "cpu":
            return f"{self.title} runs only on CPUs; give its benchmark `device: cpu`"
        if self.precisions and keys["precision"] not in self.precisions:
            return f"{self.title} runs only in {', '.join(self.precisions)}"
        return None

    def generation_skip_reason(
        self, keys: Mapping[str, Any], model: ModelSpec, device: DeviceKind, gpu: Gpu | None
    ) -> str | None:
        """Return what keeps it from generating, beside `skip_reason`."""
        return None

    def generation_problem(self) -> str | None:
        """Return what has to be installed before it can generate."""
        return None

    def captures_decoding(self, precision: str) -> bool:
        """Tell whether a CUDA graph can hold its decoding step."""
        return True
