"""Measure suspect nodes again with sound partners.

Snakemake's graph is fixed before the suspects are known, so these few jobs go to sbatch directly.
"""

import json
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmill.pipeline import lifecycle
from benchmill.pipeline.resources import workflow_folder
from benchmill.pipeline.slurm.requests import Resources, allocation_request, allocations
from benchmill.pipeline.slurm.suspects import PATTERNS_OF_ONE_ROUND, choose_partners
from benchmill.pipeline.slurm.watch import Submission, Watcher
from benchmill.plan.aggregate import manifest_of, rows_of
from benchmill.plan.node_groups import group_size, read_partners, save_partners
from benchmill.plan.plan import Plan
from benchmill.results.files import write_text
from benchmill.runner.lifetime import PARENT
from benchmill.spec.jobs import JOB_FILE
from benchmill.table.measurements import list_text


def with_second_round(plan: Plan) -> Plan:
    """Return a plan that gives each new suspect a group, or the same plan if there is none."""
    patterned = [
        target
        for target in plan.suite.selected
        if target.settings.launch.pattern in PATTERNS_OF_ONE_ROUND
    ]
    if not (plan.survey and plan.fleet and patterned):
        return plan
    entries, partners = manifest_of(plan).entries, read_partners(plan.state)
    suspects: list[str] = []
    for target in patterned:
        own = (rows_of(entry) for entry in entries if entry.fallback.target == target.name)
        rows = [row for rows_and_log in own if rows_and_log for row in rows_and_log[0]]
        earlier = partners.setdefault(target.name, {})
        chosen = choose_partners(rows, plan.survey.nodes, group_size(target), earlier)
        earlier |= chosen
        suspects += chosen
    if not suspects:
        return plan
    names = list_text(suspects, most=8)
    print(f"note: a second round measures {names} with sound nodes", file=sys.stderr)
    save_partners(plan.state, partners)
    return Plan(plan.suite, plan.machine, plan.survey)


def submit_second_round(before: Plan, plan: Plan, watcher: Watcher, python: Sequence[str]) -> None:
    """Submit the jobs that `plan` has gained."""
    assert plan.survey
    added = [job for job in plan.selected if job.folder not in before.jobs]
    due = [job for job in added if plan.is_due(job) and not job.skip]
    lifecycle.start(plan, [job.folder for job in due], gathering=False)
    script = workflow_folder() / "scripts" / "measure_many.py"
    for name, jobs in allocations(plan.survey, due).items():
        folders, listing = [job.folder for job in jobs], plan.state.queue / name / JOB_FILE
        write_text(listing, json.dumps(list(map(str, folders))))
        request = allocation_request(plan.survey, jobs)
        log = plan.state.folder / "nodes" / f"{name}.log"
        log.parent.mkdir(exist_ok=True)
        options = [*plan.survey.site.sbatch_options(), *_options(request.resources, log)]
        command = shlex.join([*python, "-P", str(script), str(listing)])
        submission = Submission(request, folders)
        watcher.submit(f"second_round_{name}", submission, f"unset {PARENT}\n{command}", options)


def _options(resources: Resources, log: Path) -> list[str]:
    return [
        f"--nodes={resources['nodes']}",
        "--ntasks-per-node=1",
        f"--mem={resources['mem_mb']}",
        f"--time={resources['runtime']}",
        *([f"--gres={resources['gres']}"] if resources["gres"] else []),
        *shlex.split(str(resources["slurm_extra"])),
        f"--output={str(log).replace('%', '%%')}",
    ]
