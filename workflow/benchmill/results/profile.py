"""profile.json: a target's time by layer, and its error by layer against fp32."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field

PROFILE_FILE = "profile.json"
TRACE_FILE = "trace.json"


class LayerTime(BaseModel):
    layer: str
    operator: str
    """As the runtime's profiler names it."""
    ms: float
    """In one call."""
    backward: bool = False
    """It is in a training step's backward pass."""


class LayerError(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings")

    layer: str
    operator: str
    error: float = 0.0
    """The error of its output, with all that earlier layers passed on."""
    own_error: float = 0.0
    """The error of its output when its inputs are exact."""
    output_error: float | None = None
    """The error of the model's output when no other layer has any."""


class Profile(BaseModel):
    times: list[LayerTime] = Field(default_factory=list)
    errors: list[LayerError] = Field(default_factory=list)
    """In the order in which the layers run."""
    blamed: list[str] = Field(default_factory=list)
    """The layers at which the error enters, the worst first. `float_layers` takes these names."""
    advice: str = ""
    notes: list[str] = Field(default_factory=list)


def read_profile(folder: Path) -> Profile:
    return Profile.model_validate_json((folder / PROFILE_FILE).read_bytes())


def by_operator(times: Iterable[LayerTime]) -> dict[str, float]:
    """Return the milliseconds that each kind of operator takes, the longest first."""
    totals: dict[str, float] = defaultdict(float)
    for time in times:
        totals[time.operator] += time.ms
    return dict(sorted(totals.items(), key=lambda pair: -pair[1]))
