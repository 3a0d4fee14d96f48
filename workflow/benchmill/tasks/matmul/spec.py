"""The keys of `matmul`."""

from collections.abc import Mapping
from typing import Any, Literal

from benchmill.spec.metrics import standard
from benchmill.spec.model import ModelSpec
from benchmill.spec.task import Contradiction, Display
from benchmill.spec.values import Count
from benchmill.tasks.micro import SMOKE_SIDE, Capability, Micro, matmul_intensity

_FP64_TENSOR_CORES = ((8, 0), (9, 0), (10, 0), (10, 3))
_MIN_CAPABILITY = {"int8": (7, 5), "fp8": (8, 9)}
# cuBLASLt's rules for the sides of these matmuls.
_MULTIPLE = {"int8": 8, "fp8": 16}


class MatmulSettings(Micro):
    task: Literal["matmul"] = "matmul"
    precision: Literal["fp64", "fp32", "tf32", "fp16", "bf16", "int8", "fp8", "int4"] = "fp32"
    """`fp32` has TF32 off. `int8` sums in int32, and `fp8` is e4m3. `int4` is always skipped."""
    size: Count | None = None
    """The side of a square matmul. By default, a sweep from 128 to 16,384; on a CPU to 2,048,
    or 512 in a precision that it only imitates."""
    m: Count | None = None
    """With `n` and `k`, in place of `size`: an m by k matrix times a k by n one."""
    n: Count | None = None
    """See `m`."""
    k: Count | None = None
    """See `m`."""
    tensor_cores: bool | None = None
    """Skip the target unless the matmul runs on tensor cores (`true`), or off them (`false`)."""
    fast_accumulation: bool = False
    """For `fp8`, sum in the tensor cores' own reduced precision, which is faster and less exact."""
    fp8_format: Literal["e4m3", "e5m2"] = "e4m3"
    """For `fp8`, the type of the first matrix. The second is e4m3, as cuBLASLt demands."""

    metrics = standard("latency_mean", "flops", "output_error")
    display = Display(
        "Matmuls",
        noun="in {precision} matmuls",
        size_title="side of the square matrices",
        plateau=("flops", "size"),
        reaches_peak=True,
        marker="circle",
    )

    def name_parts(self) -> list[str]:
        sides = [self.m, self.k, self.n] if self.m else [self.size] if self.size else []
        cores = {True: "tc", False: "no_tc", None: ""}[self.tensor_cores]
        precision = self.precision + ("" if self.fp8_format == "e4m3" else self.fp8_format)
        return [precision, cores, "fast" * self.fast_accumulation, "x".join(map(str, sides))]

    def unused_keys(self) -> list[str]:
        return [] if self.precision == "fp8" else ["fast_accumulation", "fp8_format"]

    def smoke_values(self, model: ModelSpec | None) -> dict[str, Any]:
        if self.m:
            return super().smoke_values(model) | self._cut(SMOKE_SIDE, "m", "n", "k")
        return super().smoke_values(model) | {"size": min(self.size or SMOKE_SIDE, SMOKE_SIDE)}

    def check(self, model: ModelSpec | None) -> None:
        given = [key for key in ("m", "n", "k") if getattr(self, key)]
        if given and self.size:
            raise Contradiction("size", "give either size, or m, n and k")
        if 0 < len(given) < 3:
            raise Contradiction(given[0], "m, n and k go together; give all three, or size")

    def lacks(self, on_gpu: bool, capability: Capability | None) -> str | None:
        precision = self.precision
        if precision == "int4":
            return "torch has no int4 matmul"
        if not on_gpu:
            if self.tensor_cores:
                return "tensor cores need a GPU"
            return "fp8 matmuls need a GPU" if precision == "fp8" else None
        sides = [side for side in (self.size, self.m, self.n, self.k) if side]
        if (step := _MULTIPLE.get(precision)) and any(s % step or s <= 16 for s in sides):
            return f"on a GPU, {precision} needs sides above 16 that are multiples of {step}"
        if capability is None:
            unsure = self.tensor_cores is False and precision not in ("fp64", "fp32")
            return f"torch cannot keep an {precision} matmul off matrix cores" if unsure else None
        if capability < (least := _MIN_CAPABILITY.get(precision, (0, 0))):
            return f"{precision} matmuls need compute capability {least[0]}.{least[1]} or newer"
        used = capability in _FP64_TENSOR_CORES if precision == "fp64" else precision != "fp32"
        if self.tensor_cores is None or self.tensor_cores == used:
            return None
        if used:
            return f"torch cannot keep an {precision} matmul off this GPU's tensor cores"
        return f"this GPU has no tensor cores for {precision}"

    @classmethod
    def chosen_size(cls, params: Mapping[str, Any]) -> str | None:
        return None if "size" in params else "size"

    @classmethod
    def peak_metric(cls, params: Mapping[str, Any]) -> str | None:
        return "flops"

    @classmethod
    def intensity(cls, case: Mapping[str, str], precision: str, flops: float) -> float | None:
        return matmul_intensity(case, precision)
