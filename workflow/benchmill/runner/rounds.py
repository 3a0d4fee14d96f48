"""Add processes to a target's record until it is enough, alone or in turns with others."""

import resource
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import psutil

from benchmill.machine.gpus import Gpu
from benchmill.results.cells import list_cell
from benchmill.results.outcome import Outcome
from benchmill.results.samples import Blocks, DeviceSamples, Paired, Place, Repeat
from benchmill.results.status import Status
from benchmill.runner import repeat
from benchmill.runner.children import Children
from benchmill.runner.hangs import HangWatch
from benchmill.runner.launch import launch
from benchmill.runner.peer import Peer
from benchmill.spec.jobs import MeasureJob
from benchmill.timing.stopping import CaseRules, Cost

Slot = tuple[Gpu | None, DeviceSamples]
Results = list[tuple[DeviceSamples, Repeat | Outcome]]


class Rounds:
    """The slots of a batch run at once. A GPU that has its answer goes on with the rest, so that
    all see the same load."""

    def __init__(
        self, job: MeasureJob, children: Children, batches: list[list[Slot]], turns: int = 1
    ) -> None:
        """`turns` is how many batches share the job's timeout."""
        self._job, self._children, self._batches, self._turns = job, children, batches, turns
        self._records = [record for batch in batches for _, record in batch]
        self._rules = {id(record): CaseRules(job.target.effort) for record in self._records}
        self._number = 0

    def alone(self) -> Iterator[None]:
        """Yield after each round."""
        while live := self._live():
            if all(record.stop_reason for record in live):
                return
            start = time.monotonic()
            results = self._run(None)
            age = time.time() - psutil.Process().create_time()
            self._add(results, time.monotonic() - start, age)
            yield

    def in_turns(self, peer: Peer) -> Iterator[None]:
        """Yield after each round that is kept. The group's coordinator decides when to stop."""
        out_of_memory: list[str] = []
        exclusive = any(gpu and gpu.exclusive for batch in self._batches for gpu, _ in batch)
        while live := self._live():
            reason = min(record.stop_reason for record in live)
            state = {"oom": out_of_memory, "bytes": _process_bytes(), "exclusive": exclusive}
            order = peer.ask("round", reason=reason, **state)
            if order["stop"]:
                for record in live:
                    record.stop_reason = order["stop"]
                return
            start = order["spent"]
            results = self._run(peer if order["together"] else None)
            repeats = [(record, each) for record, each in results if isinstance(each, Repeat)]
            cases = {
                Blocks.key(record.device, name): case
                for record, each in repeats
                for name, case in each.cases.items()
            }
            ended = {record.device: x for record, x in results if isinstance(x, Outcome)}
            out_of_memory = [k for k, each in (cases | ended).items() if each.status == Status.OOM]
            order = peer.ask(
                "ended",
                failed=bool(ended),
                oom=out_of_memory,
                seconds=max((each.measuring_seconds for _, each in repeats), default=0.0),
                blocks={k: x.model_dump() for k, case in cases.items() if (x := case.blocks())},
            )
            if order["keep"]:
                for key, pair in order["pairs"].items():
                    cases[key].paired = Paired.model_validate(pair)
                    cases[key].findings.flags += ["split-group"] if order["split"] else []
                self._add(results, order["spent"] - start, order["spent"])
                yield

    def _live(self) -> list[DeviceSamples]:
        live = [record for record in self._records if record.status == Status.OK]
        for record in live:
            record.stop_reason = self._rules[id(record)].reason() or ""
        return live

    def _run(self, peer: Peer | None) -> Results:
        job, results = self._job, []
        for batch in self._batches:
            live = [(gpu, record) for gpu, record in batch if record.status == Status.OK]
            if not live:
                continue
            barrier = self._children.barrier(len(live))
            calls = [
                partial(launch, job, self._number)
                if job.target.settings.launch.launched
                else partial(repeat.repeat, job, gpu, self._number, barrier.at(index), peer)
                for index, (gpu, _) in enumerate(live)
            ]
            watch = None if peer else HangWatch(job, barrier, self._turns)
            ran = self._children.run(calls, barrier.abort, watch)
            results += [(record, result) for (_, record), result in zip(live, ran, strict=True)]
        return results

    def _add(self, results: Results, seconds: float, age: float) -> None:
        """`seconds` are those of the round, and `age` those of the job so far."""
        self._number += 1
        for record, result in results:
            if isinstance(result, Outcome):
                fail(record, result)
                continue
            if result.findings and not record.repeats:
                record.findings = result.findings
                for name, value in columns_of(result.places).items():
                    setattr(record, name, value)
            record.repeats.append(result)
            cost = Cost(result.measuring_seconds, seconds, age)
            self._rules[id(record)].add(result.headlines(), cost)
            print(f"{record.device}: repeat {self._number} ended")


def _process_bytes() -> int:
    """Return the most memory that one of this worker's forks has added to the worker's own."""
    own = psutil.Process().memory_info()
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    return max(peak - (own.rss - own.shared), 0)


def columns_of(places: Sequence[Place]) -> dict[str, Any]:
    """Return the columns of a record's device, or of those of all its ranks."""
    gpus = [place for place in places if place.uuid]
    return {
        "node": list_cell(dict.fromkeys(place.node for place in places)) or None,
        "device": list_cell(place.device for place in gpus or places[:1]),
        "device_name": list_cell(dict.fromkeys(place.name for place in places)),
        "device_id": list_cell(place.uuid for place in gpus),
        "serial": list_cell(place.serial for place in gpus),
        "pci_address": list_cell(place.pci_address for place in gpus),
    }


def fail(record: DeviceSamples, outcome: Outcome) -> None:
    record.status, record.reason, record.cause = outcome.status, outcome.reason, outcome.cause
    if outcome.status == Status.SKIPPED and record.repeats:  # It has run, so it can exist here.
        record.status = Status.FAILED
        record.reason = f"in repeat {len(record.repeats) + 1}: {outcome.reason}"
    print(f"{record.device}: {outcome.status}: {outcome.reason}")
