"""What a task says about its timed calls, from which `plan` estimates their time."""

from typing import NamedTuple


class CallSize(NamedTuple):
    samples: int = 1
    prompt_tokens: int = 0
    new_tokens: int = 0
    """The tokens that it generates one after another, after each sample's prompt."""
    max_latency: float | None = None
    """The bound in ms, if each process searches for the highest arrival rate that holds it."""
    pipeline: bool = False
    """Whether the requests go through the package's pipeline, which batches them."""
    compiled: bool = False
    gain: float = 1.0
    """How many times as fast as one fp32 call it should be, where that sets a trial's length."""
    searches_load: bool = False
    """Whether each repeat searches for the highest load that a server holds."""
