"""Time generation in this process: a workload whose calls are also timed to their first token."""

import gc
from typing import cast

from benchmill.machine.device import open_device
from benchmill.results.samples import CaseSamples, Findings
from benchmill.runner.drivers import workload
from benchmill.runner.drivers.closed_loop import Round
from benchmill.tasks.generation.run import Generation, save_reference
from benchmill.tasks.generation.spec import GenerationSettings


def inspect(turn: Round) -> Findings:
    device = open_device(turn.gpu)
    save_reference(turn.job, device, turn.threads)
    gc.collect()
    device.reset_peak_memory()  # This gives the reference's memory back.
    return workload.inspect(turn)


def run_round(turn: Round) -> dict[str, CaseSamples]:
    loaded = workload.load(turn)
    case = workload.time_workload(turn, loaded)
    cast(Generation, loaded.workload).split_times(case)
    if case.energy:  # It is given for each token.
        case.energy.calls *= cast(GenerationSettings, turn.job.target.settings).output_tokens
    return {"": case}
