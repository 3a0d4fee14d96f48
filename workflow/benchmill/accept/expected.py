"""What a run's own records say that its fleet should be."""

from collections.abc import Sequence
from dataclasses import dataclass

from benchmill.config.document import ConfigError, Node
from benchmill.config.pass_marks import KEY, PassMarks, parse_pass_marks
from benchmill.results.cells import items_of
from benchmill.results.csvfile import ResultsError
from benchmill.table.sources import Source


@dataclass(frozen=True)
class Expected:
    marks: PassMarks | None = None
    nodes: frozenset[str] = frozenset()

    @classmethod
    def of(cls, sources: Sequence[Source], marks: PassMarks | None = None) -> "Expected":
        """`marks` replace those of the runs' configs."""
        targets = [files for s in sources if s.run for files in s.run.targets.values()]
        nodes = frozenset(x for files in targets for cell in files.nodes for x in items_of(cell))
        return cls(marks or _recorded_marks(sources), nodes)


def _recorded_marks(sources: Sequence[Source]) -> PassMarks | None:
    first = None
    for source in sources:
        recorded = source.run.config.get(KEY) if source.run else None
        try:
            marks = parse_pass_marks(Node.of(recorded, f"the config of {source.file}"))
        except ConfigError as error:
            raise ResultsError(str(error)) from None
        if first and marks and marks != first:
            raise ResultsError(
                f"{source.file}: has other pass marks than an earlier run; choose with --pass-marks"
            )
        first = first or marks
    return first
