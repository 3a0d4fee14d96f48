"""A group member's end of its link to the coordinator, which `turns.py` runs."""

import json
import math
import os
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, Self

from benchmill.results.samples import CaseSamples
from benchmill.spec.settings import Effort
from benchmill.spec.values import DeviceKind

if TYPE_CHECKING:
    from benchmill.timing.loop import Calls, Loop
    from benchmill.timing.sampling import Sampler, WarmUp

# It holds the link's file descriptor, the coordinator's process id and the size of the group.
LINK = "BENCHMILL_TURNS"
# The coordinator writes to this file in a member's scratch folder why the member must be ended.
TIMED_OUT_FILE = "timed-out"

_MAX_BLOCKS = 25
# Between shorter blocks a GPU would escape its power cap, and run at clocks that it cannot hold.
_MIN_BLOCK_NS = {"cpu": 20e6, "cuda": 500e6}
# After a pause, the first call wakes the threads and fills the caches. A call this long hides that.
_LONG_CALL_NS = 100e6


@dataclass
class Peer:
    """The worker and its forks use the link one at a time."""

    link: Connection
    coordinator: int
    group_size: int
    device: DeviceKind = "cpu"

    @classmethod
    def inherited(cls) -> Self | None:
        if not (text := os.environ.pop(LINK, "")):
            return None
        descriptor, coordinator, size = map(int, text.split(","))
        os.set_inheritable(descriptor, False)
        return cls(Connection(descriptor), coordinator, size)

    def ask(self, kind: str, **message: Any) -> dict[str, Any]:
        """Report a state, and wait for an order. One that was meant for a dead fork is dropped."""
        self.link.send_bytes(json.dumps({"kind": kind, **message}).encode())
        while (order := json.loads(self.link.recv_bytes()))["to"] != kind:
            pass
        return order

    def alternate(
        self,
        loop: "Loop",
        case: str,
        index: int,
        sampler: "Sampler",
        warm: "WarmUp",
        effort: Effort,
    ) -> tuple[CaseSamples, float]:
        """Time a process's calls in blocks, as ordered. Return them, and all the seconds spent.

        An order for a block that has been timed already drops it, and those after it.
        """
        import numpy as np  # A guard imports this module too, and starts faster without them.

        from benchmill.timing.sampling import Timed, late_fall

        typical_ns = max(warm.typical_ns or 0.0, 1.0)
        calls = effort.steps or sampler.call_count(typical_ns)
        untimed = int(typical_ns < _LONG_CALL_NS)
        shortest = max(loop.min_steps + untimed, math.ceil(_MIN_BLOCK_NS[self.device] / typical_ns))
        most = min(max(calls // shortest, 1), _MAX_BLOCKS)
        spare = max(sampler.spare_seconds(warm) - untimed * most * typical_ns / 1e9, 0.0)
        state = {"pid": os.getpid(), "case": case}
        order = self.ask("ready", **state, index=index, calls=calls, blocks=most, spare=spare)
        blocks: list[Calls] = []
        seconds, warms_freely = 0.0, effort.steps is None and effort.warmup_steps is None
        while order["calls"]:
            start = time.perf_counter()
            loop.run(untimed)
            blocks[order["block"] :] = [loop.run(order["calls"])]
            seconds += time.perf_counter() - start
            times = [block.host_ns for block in blocks]
            whole = warms_freely and sum(map(len, times)) == calls
            fell = whole and late_fall(np.concatenate(times)) is not None
            order = self.ask("block", **state, fell=fell)
        timed = CaseSamples(
            series=Timed.of(blocks).series,
            block_calls=[len(block.host_ns) for block in blocks],
            remeasured=order["remeasured"],
            disturbance=order["disturbance"],
        )
        return timed, seconds


def link_descriptors() -> list[int]:
    """Return what a member's guard must pass on to its worker. It is empty outside a group."""
    return [int(text.partition(",")[0])] if (text := os.environ.get(LINK)) else []
