"""Split a row's settings into the work that was done and the way in which it was run."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from benchmill.analysis.measurements import Measurement
from benchmill.spec.task import Task
from benchmill.spec.variants import PREFIX

# These lead the description of a workload.
_FIRST_KEYS = ("image_size", "seq_len", "boundary")
_SAMPLE_KEYS = ("data_dir", "calibration_samples", "scored_half", "seed")
# Rows hold what `auto` chose. These choices turn nothing on, and so go without saying.
_OFF = {"memory_format": "contiguous", "cuda_graph": False}


def notable_settings(m: Measurement) -> dict[str, Any]:
    """Return the task's keys that differ from their defaults, and those of the variant."""
    usual = _defaults(m.task)
    return {
        key: value
        for key, value in m.settings.items()
        if key.startswith(PREFIX) or (key in usual and value != usual[key])
    }


def workload_keys(m: Measurement) -> list[str]:
    """Return the keys that change the work, or what is timed of it, and not only how it is run."""
    settings = notable_settings(m)
    keys = dict.fromkeys(key for key in (*_FIRST_KEYS, *settings) if key in settings)
    return [key for key in keys if key in m.task.model_fields and key not in m.task.deployment_keys]


def workload_of(m: Measurement) -> str:
    """Describe the work. Rows of a model are ranked or paired only where this is equal."""
    return ", ".join(f"{key}={m.settings[key]}" for key in workload_keys(m))


def samples_of(m: Measurement) -> str:
    """Return a key that is equal for rows of one model that were scored on the same samples."""
    settings = notable_settings(m)
    return str([workload_of(m), *map(settings.get, _SAMPLE_KEYS)])


def name_of(m: Measurement) -> str:
    """Describe how a target is run, such as "onnxruntime int8, batch 1, threads=2"."""
    row, hidden = m.row, {*workload_keys(m), *_SAMPLE_KEYS}
    extra = [f"{key}={value}" for key, value in notable_settings(m).items() if key not in hidden]
    words = [f"{row.runtime} {row.precision}", f"batch {row.batch_size or 1}", *extra]
    return ", ".join(words + ["server"] * (row.scenario == "server"))


@cache
def _defaults(task: type[Task]) -> Mapping[str, Any]:
    """Return each key's default as `params` would hold it."""
    values = {key: _OFF.get(key, field.default) for key, field in task.model_fields.items()}
    return {key: list(x) if isinstance(x, tuple) else x for key, x in values.items()}
