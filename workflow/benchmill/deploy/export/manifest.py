"""manifest.json: what a package holds, how it is run, and what was measured of it."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from benchmill.runtimes.package import PipelinePlan, Tensor

MANIFEST_FILE = "manifest.json"


class Figure(BaseModel):
    value: float
    unit: str
    ci_low: float | None = None
    ci_high: float | None = None


class Manifest(BaseModel):
    format: Literal[1] = 1
    model: str
    target: str
    runtime: str
    artifact: str = ""
    inputs: list[Tensor] = Field(default_factory=list)
    outputs: list[Tensor] = Field(default_factory=list)
    settings: dict[str, Any]
    preprocess: dict[str, Any] | None = None
    """How `encode` prepares images and tokenises texts, and the names of the classes."""
    no_encode: str | None = None
    """Why the package has no `encode`."""
    pipeline: PipelinePlan | None = None
    no_pipeline: str | None = None
    """Why the package has no `load_pipeline`."""
    versions: dict[str, str]
    device: dict[str, str]
    measured_at: str
    figures: dict[str, Figure]
    """The target's metrics, and those of `predict.py` itself, whose names start with `package_`."""
    baseline: str | None = None
    """What the figure `speedup` is against."""
    scored: dict[str, Any] | None = None
    """The samples of a `data_file` that `top1` is counted on, by their places from 0."""
    flags: dict[str, str]
    """Each flag of the measurement, with its meaning."""
    check: dict[str, float] = Field(default_factory=dict)
    """The error of the package itself against fp32, in a fresh process, and its limit."""
    tuning: dict[str, Any] | None = None
    checksums: dict[str, str] = Field(default_factory=dict)
    """The SHA-256 of each other file."""
