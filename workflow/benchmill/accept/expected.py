"""What a run's own records say that its fleet should be."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from benchmill.config.document import ConfigError, Node
from benchmill.config.pass_marks import KEY, PassMarks, parse_pass_marks
from benchmill.results.cells import items_of
from benchmill.results.csvfile import ResultsError
from benchmill.table.sources import Source


@dataclass(frozen=True)
class Expected:
    marks: PassMarks | None = None
    nodes: frozenset[str] = frozenset()
    broken: Mapping[str, str] = field(default_factory=dict)
    """Why a node's probe could not use its GPUs, where the probes of other nodes could."""

    @classmethod
    def of(cls, sources: Sequence[Source], marks: PassMarks | None = None) -> "Expected":
        """`marks` replace those of the runs' configs."""
        targets = [files for s in sources if s.run for files in s.run.targets.values()]
        nodes = frozenset(x for files in targets for cell in files.nodes for x in items_of(cell))
        machines = [machine for s in sources if s.run for machine in s.run.machines]
        problems = {m.get("node", ""): m.get("gpus", {}).get("problem") for m in machines}
        broken = {node: problem for node, problem in problems.items() if problem}
        return cls(marks or _recorded_marks(sources), nodes, broken if broken != problems else {})


def retest_command(sources: Sequence[Source], nodes: str) -> str:
    """Return the command that measures these nodes again. CONFIG stands for an unrecorded one."""
    last = max(sources, key=lambda source: max(m.row.measured_at for m in source.measurements))
    if not Expected.of([last], PassMarks()).nodes:
        return "benchmill run CONFIG"
    words = last.run.command if last.run else []
    words = words or ["benchmill", "run", "CONFIG", "--profile", "profiles/slurm"]
    if words[-2] == "--set" and words[-1].startswith("only_nodes="):
        words = words[:-2]
    return shlex.join([*words, "--set", f"only_nodes=[{nodes}]"])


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
