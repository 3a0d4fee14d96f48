"""The little that differs between a CPU and a GPU. All other measuring code is shared."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch

from benchmill.machine import host
from benchmill.results.status import Skipped, TargetError
from benchmill.spec.values import Gpu
from benchmill.timing.loop import Stopwatch


class Device(Protocol):
    place: torch.device
    name: str
    stream: int
    """The handle of the stream that all work goes to."""
    span: float
    """Seconds of timed calls that a process aims for."""

    def own_stream(self) -> "Device":
        """Give this thread a new stream, and return a device that queues and waits only there."""

    def synchronize(self) -> None: ...
    def stopwatch(self) -> Stopwatch | None: ...
    def on_host(self, tensor: torch.Tensor) -> torch.Tensor:
        """A tensor in host memory that the device copies from and to at full speed."""

    def capture(self, call: Callable[[], Any]) -> Callable[[], Any]:
        """Record `call` as a graph. The result replays it, and returns the same outputs."""

    def reset_peak_memory(self) -> None: ...
    def peak_memory_mib(self) -> float | None: ...


class Cpu:
    stream = 0
    span = 0.5

    def __init__(self) -> None:
        self.place = torch.device("cpu")
        self.name = host.cpu_name()
        host.release_freed_memory()
        self._before = _memory_status("RssAnon")

    def own_stream(self) -> Device:
        return self

    def synchronize(self) -> None:
        pass

    def stopwatch(self) -> None:
        return None

    def on_host(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def capture(self, call: Callable[[], Any]) -> Callable[[], Any]:
        raise Skipped("a CUDA graph needs a GPU")

    def reset_peak_memory(self) -> None:
        host.release_freed_memory()
        try:
            Path("/proc/self/clear_refs").write_text("5")
        except OSError:
            self._before = None  # The peak would be that of loading, so there is no metric.

    def peak_memory_mib(self) -> float | None:
        if (peak := _memory_status("VmHWM")) is None or self._before is None:
            return None
        return max(peak - host.resident_code_bytes() / 2**20 - self._before, 0.0)


class Cuda:
    # Seven such spans give the energy counter the five seconds that it needs.
    span = 1.0

    def __init__(self, gpu: Gpu) -> None:
        self.place = torch.device("cuda", gpu.index)
        self.name = gpu.name
        self._gpu, self._one_of_several = self.place, False
        self._start_stream()
        self._free_before, _ = torch.cuda.mem_get_info(self.place)

    def own_stream(self) -> Device:
        other = copy.copy(self)
        other._one_of_several = True
        other._start_stream()
        return other

    def _start_stream(self) -> None:
        torch.cuda.set_device(self._gpu)
        # Not the default stream, which synchronises with all others and cannot be captured.
        self._stream = torch.cuda.Stream(self._gpu)
        torch.cuda.set_stream(self._stream)
        self.stream = self._stream.cuda_stream

    def synchronize(self) -> None:
        if self._one_of_several:
            self._stream.synchronize()
        else:
            torch.cuda.synchronize(self.place)

    def stopwatch(self) -> Stopwatch:
        return _CudaStopwatch(self._stream)

    def on_host(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.pin_memory()

    def capture(self, call: Callable[[], Any]) -> Callable[[], Any]:
        for _ in range(3):  # Autotuning and lazy allocation must be over before the capture.
            call()
        self.synchronize()
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(graph, stream=self._stream):
                # A wait for the GPU then raises before it can break the capture and the stream.
                torch.cuda.set_sync_debug_mode("error")
                try:
                    outputs = call()
                finally:
                    torch.cuda.set_sync_debug_mode("default")
        except RuntimeError as error:
            # Ending a broken capture fails too, with an error that hides the model's own.
            cause = str(error.__context__ or error).partition("\n")[0]
            raise TargetError(
                "the call cannot be captured in a CUDA graph, which allows no waiting for the "
                f"GPU and no copy from ordinary host memory: {cause}"
            ) from error

        # The graph has only the addresses of the tensors that `call` keeps alive.
        def replay(alive: object = call) -> Any:
            graph.replay()
            return outputs

        return replay

    def reset_peak_memory(self) -> None:
        host.release_freed_memory()
        torch.cuda.empty_cache()

    def peak_memory_mib(self) -> float:
        # Torch's own count misses the other runtimes. All three keep what they once allocated,
        # so what is gone from the GPU now is their peak.
        free, _ = torch.cuda.mem_get_info(self.place)
        return max(self._free_before - free, torch.cuda.memory_reserved(self.place)) / 2**20


class _CudaStopwatch:
    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream
        self._start = torch.cuda.Event(enable_timing=True)
        self._stop = torch.cuda.Event(enable_timing=True)

    def start(self) -> None:
        self._start.record(self._stream)

    def stop(self) -> None:
        self._stop.record(self._stream)

    def elapsed_ns(self) -> int:
        return round(self._start.elapsed_time(self._stop) * 1e6)


def open_device(gpu: Gpu | None) -> Device:
    return Cpu() if gpu is None else Cuda(gpu)


def _memory_status(field: str) -> float | None:
    kib = host.counter(Path("/proc/self/status"), field)
    return None if kib is None else kib / 1024
