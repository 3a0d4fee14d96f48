"""Measure a served model in this process."""

from types import SimpleNamespace

from benchmill.results.samples import DeviceSamples, Repeat, Samples
from benchmill.summary.rows import summarise
from benchmill.tasks.generation import served
from benchmill.tasks.generation import served_driver as driver
from tests.support import build_for, figures, job_for

SIZES = {"task": "generation", "prompt_len": 80, "output_len": 12}


def served_job(folder, url, model=None, **keys):
    """A `url` that is a list is the command that starts the server."""
    where = {"serve" if isinstance(url, list) else "endpoint": url}
    models = {"m": {**where, "served_model": "tiny", **(model or {})}}
    if reference := models["m"].get("reference"):
        models = {"m": models["m"] | {"reference": "r"}, "r": {"hf": str(reference)}}
    defaults = {"repeats": 1, "steps": 3}
    keys = {key: value for key, value in (SIZES | keys).items() if value is not None}
    return job_for(folder, models=models, defaults=defaults, model="m", **keys)[1]


def summary_of(job, repeats, findings=None):
    place = job.target.server_columns or {"device": "cpu", "device_name": ""}
    record = DeviceSamples(**place, repeats=repeats, **({"findings": findings} if findings else {}))
    samples = Samples(node="n", measured_at="", start_method="", software={}, devices=[record])
    rows = summarise(job.target, samples, [])
    # Whether the client kept up depends on what else this machine is doing.
    flags = set(filter(None, rows[0].flags.split(";"))) - {"slow-client", "noisy", "unsteady"}
    return SimpleNamespace(
        rows=rows, row=rows[0], flags=flags, values=figures(rows), case=repeats[0].whole
    )


def measure_served(folder, url, model=None, **keys):
    job = served_job(folder, url, model, **keys)
    served.prepare(job)
    turns = (
        SimpleNamespace(job=job, number=n, threads=1) for n in range(job.target.effort.repeats)
    )
    repeats = [Repeat(pid=0, measuring_seconds=0, cases=driver.run_round(x)) for x in turns]
    found = summary_of(job, repeats)
    found.job, found.evidence = job, found.case.findings.evidence
    return found


def local_job(folder, source=None, weights="pretrained", **keys):
    """Without a `source` for `hf`, the model is a built-in shape at its size in a smoke run."""
    models = {"m": {"hf": str(source), "weights": weights}} if source else {}
    sizes = {"task": "generation", "model": "m", "prompt_len": 12, "output_len": 6}
    plan, job = job_for(folder, models=models, smoke=not source, **sizes | keys)
    build_for(plan, job)
    return job


def measure_local(folder, source=None, **keys):
    from benchmill.runner import repeat
    from benchmill.runner.barrier import Barrier

    job = local_job(folder, source, **keys)
    repeat.prepare(job)
    findings = repeat.inspect(job, None)
    found = summary_of(job, [repeat.repeat(job, None, 0, Barrier.alone())], findings)
    found.evidence = findings.evidence
    return found
