"""What `auto` means for `memory_format`. Needs no torch."""

from benchmill.runtimes.registry import RUNTIMES
from benchmill.spec.values import DeviceKind


def best_memory_format(runtime: str, precision: str, device: DeviceKind, convnet: bool) -> str:
    """`convnet` is the fact `channels_last` of a model."""
    faster = precision in RUNTIMES[runtime].channels_last.get(device, ())
    return "channels_last" if convnet and faster else "contiguous"
