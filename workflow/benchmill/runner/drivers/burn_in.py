"""Compare each result of a burn-in with the first, which has been checked."""

import hashlib

import torch

from benchmill.results.status import Invalid
from benchmill.spec.jobs import MeasureJob
from benchmill.tasks.sweep import Operation

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_DECIDE_BITS = ("torch", "cublas")


class OutputWatch:
    def __init__(self, operation: Operation, limit: float) -> None:
        self._output, self._limit, self._exact = operation.output, limit, operation.exact
        self._first = self._output().clone() if self._output else None
        self._steps = self._wrong = 0

    def look(self) -> None:
        if self._output is None or self._first is None:
            return
        self._steps += 1
        if not torch.equal(_bits(output := self._output()), _bits(self._first)):
            self._wrong += self._exact or not self._is_close(output, self._first)

    def _is_close(self, output: torch.Tensor, first: torch.Tensor) -> bool:
        """Some kernels sum in an order that changes from call to call."""
        return bool((output - first).abs().max() <= self._limit * first.abs().max())

    def require_steady(self) -> None:
        if self._wrong:
            raise Invalid(f"{self._wrong} of {self._steps} results under load were wrong")

    def signature(self, job: MeasureJob) -> dict[str, str]:
        """Return a hash of the result, and the software that another GPU needs to match it."""
        if self._first is None:
            return {}
        data = _bits(self._first).cpu().contiguous().numpy().data
        versions = (f"{name} {job.software[name]}" for name in _DECIDE_BITS if name in job.software)
        return {
            # The prefix keeps a spreadsheet from taking it for a number.
            "output_hash": f"sha256:{hashlib.sha256(data).hexdigest()[:16]}",
            "software": ", ".join(versions),
        }


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """As floats, 0 and -0 would be equal."""
    return tensor.view(_INTEGERS.get(tensor.itemsize, torch.int64))
