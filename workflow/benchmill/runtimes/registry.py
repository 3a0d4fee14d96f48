"""The installed runtimes, and their precisions on a device."""

from benchmill.machine import host
from benchmill.machine.fingerprint import Machine
from benchmill.runtimes.spec import Runtime
from benchmill.spec.registry import Registry
from benchmill.spec.values import DeviceKind, Gpu

RUNTIMES: Registry[Runtime] = Registry("benchmill.runtimes", Runtime)

# The default runtime, which speed-ups are against, and the one for a model that is given as ONNX.
BASELINE, ONNX_BASELINE = "pytorch", "onnxruntime"
_AMPERE, _ADA = (8, 0), (8, 9)


def ranked_runtimes() -> dict[str, Runtime]:
    """Return all that can be loaded, the baseline first."""
    return dict(sorted(RUNTIMES.usable.items(), key=lambda item: item[1].rank))


def runtimes_with(key: str) -> str:
    """List the runtimes that obey a key, for a message."""
    return " or ".join(name for name, runtime in ranked_runtimes().items() if key in runtime.keys)


def best_memory_format(runtime: str, precision: str, device: DeviceKind, convnet: bool) -> str:
    """Return what `auto` means. `convnet` is the fact `channels_last` of a model."""
    faster = precision in RUNTIMES[runtime].channels_last.get(device, ())
    return "channels_last" if convnet and faster else "contiguous"


def lacks_precision(precision: str, device: DeviceKind, gpu: Gpu | None) -> str | None:
    """Return why a kind of device has no such precision. `gpu` is None while it is unknown."""
    if precision == "tf32" and (device == "cpu" or (gpu and gpu.capability is None)):
        return "tf32 exists only on NVIDIA GPUs"
    if precision == "fp8" and (device == "cpu" or (gpu and (gpu.capability or (0, 0)) < _ADA)):
        found = gpu.name if gpu and device != "cpu" else "CPU"
        return f"fp8 needs an NVIDIA GPU of compute capability 8.9 or more, and this is a {found}"
    old = gpu is not None and gpu.capability is not None and gpu.capability < _AMPERE
    if gpu and old and precision in ("tf32", "bf16", "amp-bf16"):
        return f"{precision} needs an Ampere GPU or newer, and this is a {gpu.name}"
    return None


def suited_precisions(machine: Machine, device: str, is_onnx: bool) -> dict[str, list[str]]:
    """Return each installed runtime of a device, with the precisions that should be fast on it.

    The first precision of the first runtime is the baseline.
    """
    gpus = machine.gpus.usable
    if device == "cpu" or (device == "auto" and not (gpus or machine.gpus.problem)):
        kind = "cpu"
    else:
        kind = "rocm" if any(gpu.capability is None for gpu in gpus) else "cuda"

    def suits(runtime: Runtime, precision: str) -> bool:
        if is_onnx and precision == "bf16" and precision not in runtime.casts:
            return False  # An ONNX file has no conversion to it.
        if kind == "cpu":
            return precision not in ("fp16", "bf16") or host.cpu_computes_in(precision)
        lacking = any(lacks_precision(precision, "cuda", gpu) for gpu in gpus)
        return not lacking and (precision != "fp8" or bool(gpus))

    return {
        name: precisions
        for name, runtime in ranked_runtimes().items()
        if runtime.is_installed(machine) and not (is_onnx and runtime.takes == "module")
        if (precisions := [each for each in runtime.tries.get(kind, ()) if suits(runtime, each)])
    }
