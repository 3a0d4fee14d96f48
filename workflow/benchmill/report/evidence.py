"""What lies beside results.csv: logs, single calls and monitor readings. Any may be absent."""

import json
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmill.results.outcome import LOG_FILE
from benchmill.results.profile import by_operator, read_profile
from benchmill.results.run import TargetFiles
from benchmill.results.samples import (
    MONITOR_FILE,
    DeviceSamples,
    Reading,
    Trial,
    read_monitor,
    read_samples,
)
from benchmill.spec.jobs import JOB_FILE
from benchmill.spec.secrets import masked, secrets_of
from benchmill.spec.settings import Effort
from benchmill.spec.text import printable
from benchmill.table.measurements import Item, Measurement
from benchmill.table.sources import Source

_TAIL_BYTES = 2000
_TAIL_LINES = 15
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


class Log(NamedTuple):
    path: Path
    tail: str


class Evidence:
    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = {source.measurements[0].source: source for source in sources}
        configs = (source.run.config for source in sources if source.run)
        self.secrets = [value for config in configs for value in secrets_of(config).values()]
        """What runs of an earlier release saved, and may have logged."""

    def log(self, m: Measurement) -> Log | None:
        root, files = self._files(m)
        if not (root and files and files.log):
            return None
        path = root / files.log
        # A run.json from elsewhere must not get some other file of this machine into a report.
        if not path.resolve().name.endswith(LOG_FILE):
            return None
        try:
            with path.open("rb") as file:
                start = file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
                lines = file.read().decode(errors="replace").rstrip().splitlines()
        except OSError:
            return None
        whole = lines[1:] if start and len(lines) > 1 else lines
        tail = _COLOUR_CODE.sub("", "\n".join(whole[-_TAIL_LINES:]))
        return Log(path, printable(masked(tail, self.secrets)))

    def calls_ms(self, m: Measurement) -> list[float]:
        """In order of length."""
        repeats = (repeat for record in self._records(m) for repeat in record.repeats)
        timed = (repeat.whole.series for repeat in repeats)
        series = filter(None, (each.get("latency") or each.get("calls") for each in timed))
        return sorted(call / 1e6 for each in series for call in each.values)

    def trials(self, m: Measurement) -> list[Trial]:
        """Return every rate that the processes of a `server` target tried."""
        return [x for record in self._records(m) for r in record.repeats for x in r.whole.trials]

    def operator_ms(self, m: Measurement) -> dict[str, float]:
        """Return the time of each operator in a call: by `profile`, or else by the run itself."""
        if profile := self._read(m, read_profile):
            return by_operator(profile.times)
        return next((x.findings.evidence.get("operator_ms", {}) for x in self._records(m)), {})

    def effort(self, m: Measurement) -> Effort | None:
        return self._read(m, _read_effort)

    def monitor_bytes(self, m: Measurement) -> int:
        return self._read(m, lambda folder: (folder / MONITOR_FILE).stat().st_size) or 0

    def readings(self, m: Measurement) -> list[Reading]:
        return self._read(m, read_monitor) or []

    def _records(self, m: Measurement) -> list[DeviceSamples]:
        samples = self._read(m, read_samples)
        return [x for x in samples.devices if x.device == m.row.device] if samples else []

    def _read(self, m: Measurement, read: Callable[[Path], Item]) -> Item | None:
        """Read from its target's folder. Return None if the file is missing or damaged."""
        root, files = self._files(m)
        try:
            return read(root / files.folder) if root and files else None
        except (OSError, ValueError, KeyError):
            return None

    def _files(self, m: Measurement) -> tuple[Path | None, TargetFiles | None]:
        source = self._sources[m.source]
        files = source.run.targets.get(m.row.target) if source.run else None
        return source.folder, files.nodes.get(m.row.node) if files and files.nodes else files


def _read_effort(folder: Path) -> Effort:
    return Effort.model_validate(json.loads((folder / JOB_FILE).read_bytes())["target"]["effort"])
