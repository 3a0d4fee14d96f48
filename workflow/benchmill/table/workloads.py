"""Split a row's settings into the work that was done and the way in which it was run."""

from benchmill.table.measurements import Measurement

# These lead the description of a workload.
_FIRST_KEYS = ("image_size", "seq_len", "boundary")
SAMPLE_KEYS = ("data_dir", "calibration_samples", "scored_half", "seed")


def workload_keys(m: Measurement) -> list[str]:
    """Return the keys that change the work, or what is timed of it, and not only how it is run."""
    own = m.task.workload(m.chosen)
    return list(dict.fromkeys(key for key in (*_FIRST_KEYS, *own) if key in own))


def workload_of(m: Measurement) -> str:
    """Describe the work. Rows of a model are ranked or paired only where this is equal."""
    return ", ".join(f"{key}={m.settings[key]}" for key in workload_keys(m))


def model_text(m: Measurement) -> str:
    """Name the model and the work, such as "bert (seq_len=128)"."""
    return f"{m.row.model} ({work})" if (work := workload_of(m)) else m.row.model


def samples_of(m: Measurement) -> str:
    """Return a key that is equal for rows of one model that were scored on the same samples."""
    return str([workload_of(m), *map(m.chosen.get, SAMPLE_KEYS)])
