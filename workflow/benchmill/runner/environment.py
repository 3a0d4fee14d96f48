"""The environment of a worker."""

import ctypes
import os

from benchmill.machine import host
from benchmill.spec.jobs import Job, MeasureJob, model_of

# Snakemake sets these from --cores, which must not change what is measured.
_THREAD_COUNTS = (
    "OMP_NUM_THREADS",
    "GOTO_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
# Some container images set these, and they would override `precision`.
TF32_OVERRIDES = ("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE")
# glibc gives a large buffer back to the kernel once it is freed, so every PyTorch call would fault
# its activations in again. The padding keeps the heaps of other threads, which are 64 MiB each.
_KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    "MALLOC_TOP_PAD_": str(2**26),
}
# M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD and M_MMAP_MAX, where glibc's own rule takes them.
_USUAL_MALLOC = {-1: 2**26, -2: 2**17, -3: 2**25, -4: 2**16}
# Aligning a tensor leaves a sliver beside it. While glibc caches that, the tensor's place is too
# small for the next one, and the heap grows to several times what is in use.
_FEW_CACHED_SLIVERS = "glibc.malloc.tcache_count=1:glibc.malloc.mxfast=0"
_COMPILERS = {"TORCHINDUCTOR_CACHE_DIR": "inductor", "TRITON_CACHE_DIR": "triton"}
_FOR_ALL = {
    "PYTHONUNBUFFERED": "1",
    "PYTHONFAULTHANDLER": "1",
    # Libraries ask for CUDA as they are imported. Asked this way, a fork still works.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    # A pool of compilers would still be starting up while the first calls are timed.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}


def threads_of(job: MeasureJob) -> int:
    """For each rank."""
    settings = job.target.settings
    return settings.threads or max(host.usable_cpus() // settings.launch.per_node, 1)


def worker_environment(job: Job) -> dict[str, str]:
    variables = _inherited() | worker_settings(job)
    # In conda or a container, a target's own PYTHONPATH must not hide the run's benchmill.
    if (code := variables.get("BENCHMILL_CODE")) and not variables["PYTHONPATH"].startswith(code):
        variables["PYTHONPATH"] = f"{code}{os.pathsep}{variables['PYTHONPATH']}"
    return variables


def usual_environment(threads: int | None) -> dict[str, str]:
    """Return the environment of a target that sets no `env`."""
    return _inherited() | _FOR_ALL | _for_measuring(threads or host.usable_cpus())


def worker_settings(job: Job) -> dict[str, str]:
    # A cache of the job's own makes `compile_time` that of a cold start, and the repeats warm.
    caches = {name: str(job.scratch / folder) for name, folder in _COMPILERS.items()}
    return caches | import_settings(job)


def import_settings(job: Job) -> dict[str, str]:
    """Return the settings that have to be in place when a worker's interpreter starts."""
    if isinstance(job, MeasureJob):
        return _FOR_ALL | _for_measuring(threads_of(job)) | job.target.placement.env
    return _FOR_ALL | (model.env if (model := model_of(job)) else {})


def leave_measuring_settings() -> None:
    """Give freed memory back again, in a build that was forked from a measuring process."""
    for parameter, value in _USUAL_MALLOC.items():
        ctypes.CDLL(None).mallopt(parameter, value)


def _inherited() -> dict[str, str]:
    return {key: value for key, value in os.environ.items() if key not in TF32_OVERRIDES}


def _for_measuring(threads: int) -> dict[str, str]:
    users = os.environ.get("GLIBC_TUNABLES", "").removeprefix(_FEW_CACHED_SLIVERS)
    tunables = ":".join(filter(None, (_FEW_CACHED_SLIVERS, users.removeprefix(":"))))
    counts = dict.fromkeys(_THREAD_COUNTS, str(threads))
    return counts | _KEEP_FREED_MEMORY | {"GLIBC_TUNABLES": tunables}
