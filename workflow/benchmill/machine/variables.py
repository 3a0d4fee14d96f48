"""The inherited environment variables that belong in a reuse key, and those that cannot."""

import os
import re

_CHANGES_SPEED = re.compile(
    r"(ATEN|CUBLAS\w*?|CUDA|CUDNN|DNNL|FI|GLOO|GOMP|HIP|HSA|KMP|MALLOC|MIMALLOC|MIOPEN|MKL|NCCL|OMP"
    r"|ONEDNN|OPENBLAS|ORT|OV|PYTORCH|RCCL|TBB|TCMALLOC|TIMM|TORCH\w*?|TRITON|TRT|UCX)_\w*"
    r"|GLIBC_TUNABLES|LD_LIBRARY_PATH|LD_PRELOAD|PYTHONMALLOC|PYTHONOPTIMIZE"
)
# The shell, Snakemake, Slurm or benchmill sets these, so a job's value is not the run's.
_SET_FOR_EACH_JOB = re.compile(
    r"(BENCHMILL|PMIX?|SLURMD?|SNAKEMAKE|SQUEUE|SRUN)_\w*"
    r"|(GOTO|MKL|NUMEXPR|OMP|OPENBLAS)_NUM_THREADS|VECLIB_MAXIMUM_THREADS"
    r"|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|(TORCHINDUCTOR|TRITON)_CACHE_DIR"
    r"|TORCHINDUCTOR_COMPILE_THREADS|PYTORCH_NVML_BASED_CUDA_CHECK|ORT_DISABLE_TELEMETRY"
    r"|NVIDIA_TF32_OVERRIDE|TORCH_ALLOW_TF32_CUBLAS_OVERRIDE|PYTHONUNBUFFERED|PYTHONFAULTHANDLER"
    r"|MALLOC_(MMAP_MAX|TRIM_THRESHOLD|TOP_PAD)_|TE?MP(DIR)?|HOSTNAME|PATH|(OLD)?PWD|SHLVL|_"
)


def is_set_for_each_job(name: str) -> bool:
    return bool(_SET_FOR_EACH_JOB.fullmatch(name))


def speed_variables() -> dict[str, str]:
    """Return the variables of this process that change how fast its jobs run."""
    return {
        name: value
        for name, value in os.environ.items()
        if _CHANGES_SPEED.fullmatch(name) and not is_set_for_each_job(name)
    }
