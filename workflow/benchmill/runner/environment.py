"""The environment of a worker."""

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
# Aligning a tensor leaves a sliver beside it. While glibc caches that, the tensor's place is too
# small for the next one, and the heap grows to several times what is in use.
_FEW_CACHED_SLIVERS = "glibc.malloc.tcache_count=1:glibc.malloc.mxfast=0"


def threads_of(job: MeasureJob) -> int:
    """For each rank."""
    settings = job.target.settings
    return settings.threads or max(host.usable_cpus() // settings.launch.per_node, 1)


def worker_environment(job: Job) -> dict[str, str]:
    inherited = {key: value for key, value in os.environ.items() if key not in TF32_OVERRIDES}
    return inherited | worker_settings(job)


def worker_settings(job: Job) -> dict[str, str]:
    settings = {
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        # Libraries ask for CUDA as they are imported. Asked this way, a fork still works.
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
        # A cache of the job's own makes `compile_time` that of a cold start, and the repeats warm.
        "TORCHINDUCTOR_CACHE_DIR": str(job.scratch / "inductor"),
        "TRITON_CACHE_DIR": str(job.scratch / "triton"),
        # A pool of compilers would still be starting up while the first calls are timed.
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
    if isinstance(job, MeasureJob):
        settings |= dict.fromkeys(_THREAD_COUNTS, str(threads_of(job)))
        tunables = (_FEW_CACHED_SLIVERS, os.environ.get("GLIBC_TUNABLES"))
        settings["GLIBC_TUNABLES"] = ":".join(filter(None, tunables))
        settings |= _KEEP_FREED_MEMORY | job.target.placement.env
    elif model := model_of(job):
        settings |= model.env
    return settings
