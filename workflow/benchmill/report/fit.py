"""What `plan --fit` prints, for people or as CSV."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, get_args

from benchmill.report.terminal import Line, console, print_table, say
from benchmill.results.csvfile import print_csv
from benchmill.results.memory import (
    ALLOCATOR_SHARE,
    CONTEXT_BYTES,
    NCCL_BYTES,
    Capacity,
    MemoryPrediction,
    Part,
)
from benchmill.results.rows import PLAN_COLUMNS, plan_columns
from benchmill.spec.target import Target
from benchmill.spec.text import printable
from benchmill.table.measurements import number_text
from benchmill.table.words import short_names

_PARTS = {part: f"{part}_memory" for part in get_args(Part)}
_COLUMNS = (*PLAN_COLUMNS, "predicted_memory", "fits", "largest_batch", *_PARTS.values(), "reason")
_TITLES = {"gradients": "grads", "communication": "comm."}


class Fit(NamedTuple):
    target: Target
    capacity: Capacity | None = None
    prediction: MemoryPrediction | None = None
    reason: str = ""
    """Why there is no prediction."""
    failed: bool = False

    @property
    def fits(self) -> bool | None:
        """None where it is not known."""
        if not (self.capacity and (found := self.prediction)):
            return None
        excess = found.total - self.capacity.for_tensors
        return (
            None if found.upper_bound and 0 < excess < found.parts["activations"] else excess <= 0
        )

    @property
    def notes(self) -> list[str]:
        notes = self.prediction.notes if self.prediction else [self.reason]
        if self.capacity and self.target.settings.launch.ranks == "all":
            count = self.capacity.ranks
            return [*notes, f"`ranks: all` is {count} here; --set ranks=8 predicts for eight"]
        return notes


def show_fits(fits: Sequence[Fit], csv: bool) -> None:
    if csv:
        print_csv(_COLUMNS, map(_record, fits))
        for margin in _margins(fits):
            print(f"note: {printable(margin)}", file=sys.stderr)
        return
    out, names = console(), short_names({fit.target.name for fit in fits})
    lines = [
        Line({"target": names[fit.target.name]} | _cells(fit), notes=fit.notes) for fit in fits
    ]
    out.print()
    numbers = {name for line in lines for name in line.cells} - {"target", "fits"}
    print_table(out, lines, numbers, "Predicted peak of tensors on each rank, in MiB")
    for margin in _margins(fits):
        say(out, margin)


def _record(fit: Fit) -> dict[str, Any]:
    record = plan_columns(fit.target) | {"reason": "; ".join(fit.notes)}
    if (found := fit.prediction) is None:
        return record
    sizes = {_PARTS[part]: size for part, size in found.parts.items()}
    sizes["predicted_memory"] = found.total
    record |= {column: round(size / 2**20, 3) for column, size in sizes.items()}
    fits = {True: "true", False: "false", None: ""}[fit.fits]
    return record | {"fits": fits, "largest_batch": found.largest_batch}


def _cells(fit: Fit) -> dict[str, str]:
    if (found := fit.prediction) is None:
        return {}
    sizes = {_TITLES.get(part, part): size for part, size in found.parts.items()}
    return {
        "batch": str(fit.target.settings.columns()["batch_size"]),
        **{name: number_text(size / 2**20) * bool(size) for name, size in sizes.items()},
        "total": number_text(found.total / 2**20),
        "fits": {True: "yes", False: "no", None: "maybe"}[fit.fits],
        "max batch": "" if found.largest_batch is None else f"{found.largest_batch:,}",
    }


def _margins(fits: Sequence[Fit]) -> Iterator[str]:
    capacities = (fit.capacity for fit in fits if fit.capacity)
    allocator = f"{ALLOCATOR_SHARE:.0%} more for the allocator"
    for own in dict.fromkeys(x._replace(ranks=min(x.ranks, 2)) for x in capacities):
        size = f"{number_text(own.size / 2**30)} GiB"
        left = f"{size} holds {number_text(own.for_tensors / 2**20)} MiB of tensors"
        context = f"{CONTEXT_BYTES / 2**30:g} GiB for the CUDA context"
        if own.device == "cpu":
            yield (
                f"On a CPU, {left}, with {allocator}. --set device=cuda predicts for a GPU, even "
                f"without one, and also keeps {context}."
            )
        elif own.ranks == 1:
            yield f"A GPU of {left}, with {allocator} and {context}."
        else:
            nccl = f"{NCCL_BYTES / 2**30:g} GiB for NCCL"
            yield f"On several ranks, a GPU of {left}, with {allocator}, {context} and {nccl}."
