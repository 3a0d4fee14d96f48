"""What OpenVINO declares."""

from benchmill.runtimes.spec import Runtime

RUNTIME = Runtime(
    "OpenVINO",
    "benchmill.runtimes.openvino.session",
    ("openvino",),
    "graph",
    cpu_only=True,
    casts=("fp16", "bf16"),
    tries={"cpu": ("fp32", "bf16", "int8")},
    aliases=("ov", "open-vino"),
    colour="#CC79A7",
    rank=3,
    extra="openvino",
    wheels=("openvino", "openvino-telemetry"),
)
