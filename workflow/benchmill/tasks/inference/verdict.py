"""Say why a target's outputs are past their limit, and what its user can do about it."""

import math
from collections.abc import Sequence

from benchmill.runtimes.registry import RUNTIMES
from benchmill.spec.jobs import MeasureJob
from benchmill.spec.quantization import EIGHT_BIT
from benchmill.tasks.inference.fidelity import Worst, describe_error
from benchmill.tasks.inference.spec import InferenceSettings


def reason_for(
    job: MeasureJob, worst: Worst, limit: float, names: Sequence[str], noise: float, shifted: bool
) -> str:
    """`noise` is the error between two fp32 runs of the model on the same inputs."""
    settings, name = job.target.settings, job.model.instance.spec.name
    assert isinstance(settings, InferenceSettings)
    if worst.error <= 3 * noise:
        return (
            f"{name} gives different outputs for one input, so the runtime is not at fault: two "
            f"fp32 runs differ by {noise:.3g}, and the limit is {limit:g}. Set `max_error: "
            f"{_rounded_up(2 * max(noise, worst.error)):g}` to time it with that looser check, or "
            "turn the model's sampling off"
        )
    reason = describe_error(worst.error, limit, settings.precision, worst.part.describe(names))
    if worst.all_zero:
        reason += "; its values are all 0"
    if shifted:
        reason += (
            ". The output's shape depends on the input's values, so one row more or less shifts "
            "the rest; the tensors before that step would be easier to check"
        )
    keys = ", ".join(f"`{key}`" for key in helpful_keys(job, settings))
    return (
        f"{reason}. `benchmill profile RESULTS {job.target.name}` shows where the error enters. "
        f"Keys that could help: {keys}"
    )


def helpful_keys(job: MeasureJob, settings: InferenceSettings) -> list[str]:
    static = settings.precision in EIGHT_BIT and settings.quantization == "static"
    keys = RUNTIMES[settings.runtime].keys
    useful = {
        "float_layers": settings.precision in EIGHT_BIT,
        "data_file": static and not job.dataset,
        "data_dir": static and not job.dataset,
        "calibrator": static and job.graph and settings.precision == "int8",
        "quantization: dynamic": static and "quantization" in keys and job.device == "cpu",
        "precision: bf16": settings.precision == "fp16",
        "precision: amp-fp16": settings.precision == "fp16" and not job.graph,
        "optimization": settings.precision == "fp32" and "optimization" in keys,
        "max_error": True,
    }
    return [key for key, applies in useful.items() if applies]


def _rounded_up(value: float) -> float:
    step = 10.0 ** math.floor(math.log10(value))
    return math.ceil(value / step) * step
