"""What is known of a training step before it is timed."""

from typing import NamedTuple

from pydantic import BaseModel


class SampleFlops(NamedTuple):
    """The FLOPs of one sample's forward and backward pass, with no recomputation."""

    total: float = 0.0
    least: float = 0.0
    """As `min_flops_per_sample`."""
    in_fp8: float = 0.0
    """Those of the layers that `precision: fp8` converts."""


class StepFacts(BaseModel):
    parameters: int = 0
    classes: int = 0
    channels_last: bool = False
    input_names: list[str] = []
    optimizer: str = "sgd"
    """That of the model's family."""
    may_skip_layers: bool = False
    """The model is a user's, so a backward pass may leave some of its layers out."""
    language: bool = False
    """It is trained to predict the next token."""
    own_losses: list[int] = []
    """The positions of the outputs that make the whole loss, if any do."""
    sparse: list[str] = []
    """The parameters whose gradients are sparse."""
    ignores_labels: bool = False
    """The user's data has labels that reach no loss."""
    flops: list[SampleFlops] = []
    """The terms of a polynomial in a text's length, the constant first. Other samples have only
    that one, and there is none where the FLOPs are not known."""
    shapes: list[list[int]] | None = None
    """The inputs that the FLOPs were counted on, where a user's loader may give others."""

    def flops_at(self, length: int) -> SampleFlops:
        terms = ([x * length**power for x in term] for power, term in enumerate(self.flops))
        return SampleFlops(*map(sum, zip(*terms, strict=True)))
