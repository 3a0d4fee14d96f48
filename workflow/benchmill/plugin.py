"""What a plugin may import. See docs/extending.md."""

import importlib
from typing import TYPE_CHECKING, Any

from benchmill.results.profile import LayerTime
from benchmill.results.samples import Findings
from benchmill.results.status import Invalid, Skipped, TargetError
from benchmill.runtimes.package import Packed, Tensor, copy_graph, interface_of
from benchmill.runtimes.relations import Relation, TimedSide
from benchmill.runtimes.spec import Runtime
from benchmill.runtimes.trial import INPUT_SHAPE, WEIGHT_SHAPE, trial_graph
from benchmill.spec.cases import case_name
from benchmill.spec.jobs import MeasureJob
from benchmill.spec.metrics import Metric, standard
from benchmill.spec.task import Contradiction, Display
from benchmill.spec.values import Count
from benchmill.tasks.micro import Micro
from benchmill.tasks.model import MODEL_METRICS, ModelTask
from benchmill.tasks.ranked import Ranked
from benchmill.tasks.running import Workload, model_work

if TYPE_CHECKING:
    from benchmill.machine.device import Device
    from benchmill.models.store import draw, ensure, load_module, preload
    from benchmill.runtimes.generator import Footprint, GenerationRequest, TextGenerator
    from benchmill.runtimes.session import Request, Session, buffer_like
    from benchmill.tasks.sweep import Bench, Case, Operation, Sweep

__all__ = [
    "INPUT_SHAPE", "MODEL_METRICS", "WEIGHT_SHAPE", "Bench", "Case", "Contradiction", "Count",
    "Device", "Display", "Findings", "Footprint", "GenerationRequest", "Invalid", "LayerTime",
    "MeasureJob", "Metric", "Micro", "ModelTask", "Operation", "Packed", "Ranked", "Relation",
    "Request", "Runtime", "Session", "Skipped", "Sweep", "TargetError", "Tensor",
    "TextGenerator", "TimedSide", "Workload", "buffer_like", "case_name", "copy_graph",
    "draw", "ensure", "interface_of", "load_module", "model_work", "preload", "standard",
    "trial_graph",
]  # fmt: skip
_NEEDING_TORCH = ("tasks.sweep", "models.store", "runtimes.session", "runtimes.generator")


def __getattr__(name: str) -> Any:
    """Import on first use the names that need torch, which planning must not load."""
    for home in _NEEDING_TORCH if name in __all__ else ():
        if hasattr(module := importlib.import_module(f"benchmill.{home}"), name):
            return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
