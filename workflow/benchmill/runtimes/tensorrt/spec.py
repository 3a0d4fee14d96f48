"""What TensorRT declares."""

from benchmill.runtimes.spec import GPU_FLOATS, Runtime

RUNTIME = Runtime(
    "TensorRT",
    "benchmill.runtimes.tensorrt.session",
    ("tensorrt",),
    "engine",
    needs_nvidia=True,
    has_fp8=True,
    tries={"cuda": (*GPU_FLOATS, "int8", "fp8")},
    aliases=("trt",),
    colour="#009E73",
    rank=2,
    extra="tensorrt-cu{cuda}",
    wheels=("tensorrt-cu{cuda}",),
)
