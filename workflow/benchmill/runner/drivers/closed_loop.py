"""Time one case: warm up, and then make each call as soon as the one before has ended."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from benchmill.machine.gpus import Gpu
from benchmill.machine.nvml import Sensor
from benchmill.results.samples import CaseSamples, Energy, Findings, Reading
from benchmill.runner.barrier import Barrier, pause
from benchmill.runner.deadline import pulsing
from benchmill.runner.peer import Peer
from benchmill.runner.synced import RankSyncedLoop
from benchmill.spec.jobs import MeasureJob
from benchmill.spec.settings import Effort
from benchmill.timing.loop import Loop, nothing
from benchmill.timing.remeasuring import DisturbanceWatch, Remeasurer, Unwatched
from benchmill.timing.sampling import Sampler, WarmUp


@dataclass
class Round:
    """One process's turn at a target. The driver sets the last four fields."""

    job: MeasureJob
    gpu: Gpu | None
    number: int
    threads: int
    barrier: Barrier
    sensor: Sensor
    neighbours: DisturbanceWatch = field(default_factory=Unwatched)
    peer: Peer | None = None
    """It is set where the timed calls alternate with those of other targets."""
    case: str = ""
    seconds: float = 0.0
    """The time spent on warm-up and timed calls."""
    readings: list[Reading] = field(default_factory=list)
    findings: Findings | None = None

    def read_sensor(self) -> None:
        """Call this as soon as the timed calls end, while the device is still hot."""
        self.readings += filter(None, [self.sensor.read()])


def time_case(
    turn: Round,
    loop: Loop,
    effort: Effort,
    span: float,
    index: int = 0,
    min_calls: int = 0,
    begin: Callable[[], object] = nothing,
) -> CaseSamples:
    """`index` counts the cases of the round, so that all GPUs time the same one together."""
    turn.barrier.reach(3 * index + 1)
    with pulsing(turn.job, loop) as loop:
        synced = RankSyncedLoop.over(turn.barrier.beating(loop))
        sampler = Sampler(synced, effort, span, min_calls)
        # A GPU that waits for the others stays under load, unless the user has counted the calls.
        keep_busy = partial(synced.run, 1)

        warming = time.perf_counter()
        warm = sampler.warm_up()
        # What the first call spends on tuning kernels is no measuring, and stays out of the budget.
        warming += max((warm.first_call_ns or 0) - (warm.typical_ns or 0), 0) / 1e9
        turn.barrier.reach(3 * index + 2, keep_busy if effort.warmup_steps is None else pause)
        started = time.time()
        turn.seconds += time.perf_counter() - warming
        if turn.peer:
            begin()
            case, seconds = turn.peer.alternate(loop, turn.case, index, sampler, warm, effort)
        else:
            case, seconds = _time_alone(turn, synced, sampler, warm, begin)
        turn.seconds += seconds
        turn.read_sensor()
        case.started, case.ended = started, time.time()
        case.first_call_ns = warm.first_call_ns or case.series["calls"].values[0]
        case.warmup_steps, case.steady = warm.calls, warm.steady
        turn.barrier.reach(3 * index + 3, keep_busy if effort.steps is None else pause)
    return case


def _time_alone(
    turn: Round, loop: RankSyncedLoop, sampler: Sampler, warm: WarmUp, begin: Callable[[], object]
) -> tuple[CaseSamples, float]:
    """Return the timed calls, and the seconds of all attempts at them."""

    def attempt() -> CaseSamples:
        begin()
        before, start = turn.sensor.joules(), time.perf_counter()
        timed = sampler.measure(warm)
        after, seconds = turn.sensor.joules(), time.perf_counter() - start
        case = CaseSamples(series=timed.series)
        if before is not None and after is not None:
            case.energy = Energy(joules=after - before, seconds=seconds, calls=timed.made)
        return case

    start = time.perf_counter()
    remeasurer = Remeasurer(turn.neighbours, sampler.spare_seconds(warm), loop.clock)
    case = remeasurer.run(attempt)
    case.remeasured, case.disturbance = remeasurer.remeasured, remeasurer.disturbance
    return case, time.perf_counter() - start
