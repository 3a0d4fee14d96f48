"""Import cheaply, and in a way that leaves a process able to fork."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager

_CUDA_ERROR_NOT_INITIALIZED = 3


@contextmanager
def importing() -> Iterator[None]:
    """Keep the garbage collector away from what the block imports, during the block and after it.

    Modules make little garbage, and searching them for some takes a fifth of their import time.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def cuda_started() -> bool:
    """Whether some import has started the CUDA driver, which a forked child cannot use."""
    import torch

    if torch.cuda.is_initialized() or torch.version.hip:
        return True
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED
