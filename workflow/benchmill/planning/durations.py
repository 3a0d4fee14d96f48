"""Estimate how long one job takes, from its settings and the size of its model.

The constants are those of an x86 server core. Those for a GPU have not been measured.
"""

from benchmill.models.catalog import FAMILIES, built_in, sizes_of
from benchmill.planning.bounds import measuring_seconds
from benchmill.planning.plan import Plan
from benchmill.planning.sizes import weights_mib
from benchmill.spec.calls import CallSize
from benchmill.spec.jobs import Job, MeasureJob
from benchmill.spec.model import ModelInstance
from benchmill.timing.rate_search import search_seconds
from benchmill.timing.sampling import MIN_CALLS
from benchmill.timing.stopping import MIN_REPEATS, USUAL_REPEATS

IMPORT_SECONDS = {"torch": 3.0, "torchvision": 2.0, "timm": 2.0, "transformers": 4.0}
_START_SECONDS = 0.3
# For each kind of build: seconds apart from its imports, and seconds for each MiB of weights.
_BUILD_SECONDS = {
    "fetch": (5.0, 0.05),
    "export": (6.0, 0.015),
    "quantize": (3.0, 0.025),
    "engine": (60.0, 0.1),
}
# Each process loads the model. On a GPU it also starts CUDA, lets cuDNN choose its kernels, and
# tears the context down.
_LOAD_SECONDS, _LOAD_SECONDS_PER_MIB = {"cpu": 0.15, "cuda": 6.5}, {"cpu": 0.001, "cuda": 0.0022}
# A language model is read from its source each time, and its reference measures the bandwidth.
_CAUSAL_LOAD_SECONDS, _CAUSAL_REFERENCE_SECONDS = 1.0, 4.0
_SERVER_SECONDS = 12.0
_COMPILE_SECONDS_PER_LAYER, _TYPICAL_LAYERS = 43.0, 12
# For a core or a GPU: FLOPs a second, and the weights that it reads in a second.
_FLOPS, _WEIGHTS_READ = {"cpu": 60e9, "cuda": 100e12}, {"cpu": 1.6e9, "cuda": 3e11}
_MOST_USEFUL_CORES = 16
# The times that a usual convnet uses each of its weights, on an image of 224 pixels a side.
_USES_PER_IMAGE = 160
# The seconds of timed calls that a process aims for.
_SPAN = {"cpu": 0.5, "cuda": 1.0}
_TYPICAL_REPEATS = 9


def imports_of(model: ModelInstance | None) -> set[str]:
    """Return the slow imports of a job on this model. A factory may need none of its family's."""
    known = model and model.spec.family != "factory"
    packages = FAMILIES[model.spec.family].packages if model and known else ()
    return IMPORT_SECONDS.keys() & {"torch", *packages}


def job_seconds(plan: Plan, job: Job) -> float:
    """Estimate a job's time from start to end. A local run's fork server imports for the CPU."""
    if isinstance(job, MeasureJob) and job.skip:
        return _START_SECONDS
    model, seconds = plan.model_behind(job), _START_SECONDS
    if plan.queued or job.kind == "engine" or (isinstance(job, MeasureJob) and job.device != "cpu"):
        seconds += sum(map(IMPORT_SECONDS.__getitem__, imports_of(model)))
    if not isinstance(job, MeasureJob):
        fixed, per_mib = _BUILD_SECONDS[job.kind]
        seconds += fixed + per_mib * (weights_mib(model) if model else 0)
    elif model:
        seconds += _compiling(job, model) + _turns(plan, job) * _model_seconds(plan, job, model)
    else:
        seconds += _turns(plan, job) * _sweep_seconds(job)
    return min(seconds, job.timeout or seconds)


def _turns(plan: Plan, job: MeasureJob) -> int:
    """Count the GPUs that a target is measured on one after another."""
    target = job.target
    if job.device == "cpu" or not target.gpus_take_turns:
        return 1
    return max(len(plan.machine.gpus.usable), 1) if target.gpus == "all" else target.gpus


def _compiling(job: MeasureJob, model: ModelInstance) -> float:
    """Estimate a cold compilation for a GPU, and the tracing again in each repeat."""
    if not (job.device == "cuda" and job.target.settings.call_size().compiled):
        return 0.0
    known = model.spec.family == "transformer" and not model.generates
    return _COMPILE_SECONDS_PER_LAYER * (sizes_of(model)["layers"] if known else _TYPICAL_LAYERS)


def _sweep_seconds(job: MeasureJob) -> float:
    """A sweep's cases take a few spans in each process, or all of the budget."""
    effort = job.target.effort
    repeats = effort.repeats_or(_TYPICAL_REPEATS)
    calling = effort.duration + (0 if effort.steps else repeats * 4 * _SPAN[job.device])
    bound = measuring_seconds(job.target)
    return min(calling, bound or calling) + (repeats + 1) * _LOAD_SECONDS[job.device]


def _model_seconds(plan: Plan, job: MeasureJob, model: ModelInstance) -> float:
    """Follow the runner: one process checks the model, and each repeat loads, calls and checks."""
    effort, size = job.target.effort, job.target.settings.call_size()
    if job.target.settings.remote or job.target.settings.starts_server:
        # Nothing is known of a server's speed. Each repeat may start it, or search for its load.
        each = _SERVER_SECONDS * (job.target.settings.starts_server + 2 * size.searches_load)
        return effort.budget + each * effort.repeats_or(MIN_REPEATS)
    call = _call_seconds(plan, job, model, size)
    loading = _LOAD_SECONDS[job.device] + _LOAD_SECONDS_PER_MIB[job.device] * weights_mib(model)
    checking = loading + 2 * call
    if size.new_tokens:  # Each check generates all tokens again.
        loading += _CAUSAL_LOAD_SECONDS + call
        checking = 2 * loading + _CAUSAL_REFERENCE_SECONDS
    calling = _closed_loop_seconds(job, call)
    if size.max_latency:
        bound = size.max_latency / 1000
        calling += _rate_search_seconds(job, call / size.gain, bound, size.pipeline)
    repeats: float = _TYPICAL_REPEATS
    if effort.repeats != "auto":
        repeats = effort.repeats
    elif repeats * calling > effort.budget:
        repeats = max(effort.budget / calling, MIN_REPEATS)
    elif job.device == "cpu":  # A quiet machine stops early, and a noisy one spends the budget.
        repeats = max(repeats, 0.6 * effort.budget / (loading + calling))
    return checking + repeats * (loading + calling) + effort.duration


def _call_seconds(plan: Plan, job: MeasureJob, model: ModelInstance, size: CallSize) -> float:
    """A pass takes two FLOPs for each use of a weight, and at least the time to read them all."""
    if size.max_latency and model.spec.family == "factory":  # Only the bound hints at its size.
        return size.max_latency / 8000
    weights = weights_mib(model) * 2**20 / (2 if model.generates else 4)
    cores = min(job.target.settings.threads or plan.machine.cpus, _MOST_USEFUL_CORES)
    scale = weights / cores if job.device == "cpu" else weights

    def forward(uses: float) -> float:
        computing = 2 * size.samples * uses / _FLOPS[job.device]
        return scale * max(computing, 1 / _WEIGHTS_READ[job.device])

    entry = built_in(model.spec.family, model.spec.source)
    of_image = 1e9 * entry.gmacs / weights if entry and entry.gmacs else _USES_PER_IMAGE
    of_image *= ((model.image_size or 224) / 224) ** 2
    return forward(size.prompt_tokens or model.seq_len or of_image) + size.new_tokens * forward(1)


def _closed_loop_seconds(job: MeasureJob, call: float) -> float:
    """Estimate one process's warm-up and timed calls, as `timing.sampling` spends them."""
    effort = job.target.effort
    half = effort.budget / effort.repeats_or(USUAL_REPEATS) / 2
    span = min(_SPAN[job.device], half)
    # The warm-up makes one call, and then two or three windows of them.
    warming = call + max(min(2.4 * max(span / 3, call), half), call)
    timing = max(min(max(span, MIN_CALLS * call), half), call)
    warming = warming if effort.warmup_steps is None else effort.warmup_steps * call
    seconds = warming + (effort.steps * call if effort.steps else timing)
    return min(seconds, effort.time_limit or seconds)


def _rate_search_seconds(job: MeasureJob, call: float, bound: float, pipeline: bool) -> float:
    """Estimate one process's trials. They go on past their time until a rate has held."""
    call = min(call, bound / 2)
    load = 1 / (1 + 3.3 * call / (bound - call))  # About where an M/D/1 queue's p99 is the bound.
    return search_seconds(load / call, bound, job.target.effort, pipeline)
