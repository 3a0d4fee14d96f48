"""What the runtime declares. Planning imports this, so it must not import torch."""

from benchmill.plugin import Runtime

RUNTIME = Runtime(
    "TorchScript",
    "benchmill_torchscript.session",
    ("torch",),
    "module",
    cpu_only=True,
    precisions=("fp32",),
    tries={"cpu": ("fp32",)},
    aliases=("jit",),
)
