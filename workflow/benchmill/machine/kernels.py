"""Our two CUDA kernels, and the driver's calls that torch does not offer.

NVRTC and the bindings both come with torch.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from benchmill.results.status import Skipped, TargetError


def _ok(returned: tuple[Any, ...]) -> Any:
    """The bindings return a status, and then any results."""
    status, *results = returned
    if int(status):
        raise TargetError(f"CUDA answered {status.name}")
    return results[0] if results else None


@cache
def compile_kernels(major: int, minor: int) -> bytes:
    """Machine code for one compute capability. Needs no GPU."""
    from cuda.bindings import nvrtc

    source = Path(__file__).with_suffix(".cu")
    program = _ok(nvrtc.nvrtcCreateProgram(source.read_bytes(), source.name.encode(), 0, [], []))
    try:
        options = [f"--gpu-architecture=sm_{major}{minor}".encode()]
        if int(nvrtc.nvrtcCompileProgram(program, len(options), options)[0]):
            log = bytearray(_ok(nvrtc.nvrtcGetProgramLogSize(program)))
            _ok(nvrtc.nvrtcGetProgramLog(program, log))
            cause = log.decode(errors="replace").strip("\0\n")
            raise TargetError(f"NVRTC cannot compile for sm_{major}{minor}: {cause}")
        cubin = bytearray(_ok(nvrtc.nvrtcGetCUBINSize(program)))
        _ok(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Kernels:
    """On one GPU, in the context that torch uses too. Each method returns the call to time."""

    def __init__(self, index: int) -> None:
        if torch.version.hip:
            raise Skipped("this needs CUDA's own compiler and driver, and torch is a ROCm build")
        from cuda.bindings import driver

        self._driver, self._index = driver, index
        _ok(driver.cuInit(0))
        self._context = self._context_of(index)
        cubin = compile_kernels(*torch.cuda.get_device_capability(index))
        with self._current():
            module = _ok(driver.cuModuleLoadData(cubin))
            self._empty = _ok(driver.cuModuleGetFunction(module, b"empty"))
            self._copy = _ok(driver.cuModuleGetFunction(module, b"copy"))

    def empty(self, stream: int) -> Callable[[], object]:
        """One block of one thread. It makes this GPU current, so that a launch need not."""
        driver = self._driver
        _ok(driver.cuCtxSetCurrent(self._context))
        shape = (1, 1, 1, 1, 1, 1)
        launch = partial(
            driver.cuLaunchKernel, self._empty, *shape, 0, driver.CUstream(stream), 0, 0
        )

        def call() -> None:
            if (returned := launch())[0]:
                _ok(returned)

        return call

    def copy(
        self, to: torch.Tensor, source: torch.Tensor, stream: int, blocks: int, threads: int
    ) -> Callable[[], object]:
        shape = (blocks, 1, 1, threads, 1, 1)
        values = (self._address(to), self._address(source), source.nbytes // 16)
        arguments = (values, (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_ulonglong))
        queue = self._driver.CUstream(stream)
        return self._here(self._driver.cuLaunchKernel, self._copy, *shape, 0, queue, arguments, 0)

    def memcpy(self, to: torch.Tensor, source: torch.Tensor, stream: int) -> Callable[[], object]:
        """Torch's own copy between GPUs always writes, and waits for the other GPU's stream."""
        addresses = (self._address(to), self._address(source))
        queue = self._driver.CUstream(stream)
        return self._here(self._driver.cuMemcpyAsync, *addresses, source.nbytes, queue)

    def reach(self, peer: int) -> None:
        """Let this GPU read and write another's memory."""
        with self._current():
            returned = self._driver.cuCtxEnablePeerAccess(self._context_of(peer), 0)
        if returned[0] != self._driver.CUresult.CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED:
            _ok(returned)

    def _address(self, tensor: torch.Tensor) -> int:
        if tensor.is_cuda:
            return tensor.data_ptr()
        with self._current():
            return int(_ok(self._driver.cuMemHostGetDevicePointer(tensor.data_ptr(), 0)))

    def _here(self, function: Callable[..., Any], *arguments: object) -> Callable[[], object]:
        push, pop = self._driver.cuCtxPushCurrent, self._driver.cuCtxPopCurrent
        context = self._context

        def call() -> None:
            push(context)
            returned = function(*arguments)
            pop()
            _ok(returned)

        return call

    def _context_of(self, index: int) -> Any:
        return _ok(self._driver.cuDevicePrimaryCtxRetain(_ok(self._driver.cuDeviceGet(index))))

    @contextmanager
    def _current(self) -> Iterator[None]:
        _ok(self._driver.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            self._driver.cuCtxPopCurrent()
