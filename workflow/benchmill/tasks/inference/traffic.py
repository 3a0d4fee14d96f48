"""The raw samples that a pipeline is timed on. All targets of a workload get the same ones."""

import math
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from benchmill.models.labelled import RealData
from benchmill.models.reference import Reference
from benchmill.runtimes.package import PipelinePlan
from benchmill.runtimes.session import Request
from benchmill.tasks.inference.spec import FEWEST_TIMED, TIMED_TEXTS

# What one pass may cost in FLOPs, and what its replies may hold in bytes.
_PASS_FLOPS = {"cpu": 4e11, "cuda": 4e13}
_PASS_BYTES = 2**27
# A list with fewer batches for each stream would time their start and their end.
_BATCHES_EACH = 4


def first_raw(real: RealData | None) -> Any:
    """Return one text, pair or image, or None if the model is fed arrays."""
    raw = real.raw(real.held_out[:1]) if real else None
    return raw[0] if raw else None


def timed_samples(
    request: Request, reference: Reference, real: RealData | None, how: dict[str, Any] | None
) -> list[Any]:
    """Return a few samples that stand for all. `how` is None if the pipeline takes arrays."""
    job, facts = request.job, request.facts
    if real is None or how is None or first_raw(real) is None:
        constants = (how or {}).get("constants", ())
        batches = map(reference.rows, range(reference.batches))
        places = {row: (n, at) for n, rows in enumerate(batches) for at, row in enumerate(rows)}
        return [
            {
                name: x[place].numpy()
                for name, x in zip(facts.input_names, reference.inputs(number), strict=True)
                if name not in constants
            }
            for number, place in (places[row] for row in sorted(places)[:FEWEST_TIMED])
        ]
    # The first built-in texts are longer than the model's input.
    items = list(real.held_out[real.full_length :] or real.held_out)
    random.Random(job.model.instance.seed).shuffle(items)
    if not real.lengths:
        return real.raw(items[:FEWEST_TIMED]) or []
    lengths = np.minimum([real.lengths[row] for row, _ in items], real.cut_at)
    share = lengths.mean() / real.padded_to
    reply = sum(x.nbytes for x in request.outputs) / request.settings.batch_size
    affordable = min(_PASS_FLOPS[job.device] / (facts.flops or 1), _PASS_BYTES / reply) / share
    most = TIMED_TEXTS[job.target.settings.columns()["scenario"]]
    count = FEWEST_TIMED if job.target.smoke else int(min(max(affordable, FEWEST_TIMED), most))
    return real.raw([items[n] for n in sorted(representatives(lengths, count))]) or []


def representatives(lengths: np.ndarray, count: int) -> list[int]:
    """Pick texts whose lengths have the mean, the spread and the 99th percentile of all.

    One stands for each equal part of the sorted lengths, and makes up for the error so far.
    """
    if len(lengths) <= count:
        return list(range(len(lengths)))
    order = np.argsort(lengths, kind="stable")
    chosen, owed = list[int](), 0.0
    for part in reversed(np.split(order, np.arange(1, count) * len(order) // count)):
        owed += lengths[part].mean()
        wanted = owed if chosen else max(owed, lengths[order[math.ceil(0.99 * len(order)) - 1]])
        chosen.append(int(part[np.abs(lengths[part] - wanted).argmin()]))
        owed -= lengths[chosen[-1]]
    return chosen


def long_list(samples: Sequence[Any], plan: PipelinePlan) -> list[Any]:
    """Repeat the samples whole, until they keep every stream busy with full batches."""
    batches = plan.streams * _BATCHES_EACH if plan.streams > 1 or plan.per_token["inputs"] else 1
    return list(samples) * math.ceil(plan.batch_size * batches / len(samples))
