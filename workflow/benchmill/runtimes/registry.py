"""The installed runtimes, and the precisions that a device lacks."""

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
