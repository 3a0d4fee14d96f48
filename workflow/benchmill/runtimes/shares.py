"""How much of a call ran in int8 or fp8, and how much has to."""

from benchmill.results.status import Skipped
from benchmill.runtimes.session import Request

_MIN_SHARE = 0.5


def share_of(flops: float, request: Request) -> dict[str, float]:
    """The metric `int8_share` or `fp8_share`, where the model's FLOPs are known."""
    metric = f"{request.settings.precision}_share"
    return {metric: min(flops / request.flops, 1.0)} if request.flops else {}


def require_share(precision: str, share: float, through: str) -> None:
    """A run that is mostly in wider types must not be published as int8 or fp8."""
    if share < _MIN_SHARE:
        raise Skipped(
            f"under half of this model's FLOPs can run in {precision} on this runtime and device: "
            f"{share:.1%}, through {through}"
        )
