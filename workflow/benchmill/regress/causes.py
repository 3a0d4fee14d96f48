"""What `ab` can tell of a change besides its speed: other outputs, and the layers that slowed."""

from collections import defaultdict

from benchmill.results.profile import Profile
from benchmill.spec.jobs import MeasureJob
from benchmill.table.ratios import Ratio

# Another order of summation moves an fp32 output by far less than this.
_ROUNDING = 1e-3
_MAX_LAYERS, _MIN_SHARE = 3, 0.15


def output_change(base: MeasureJob, new: MeasureJob) -> tuple[bool, str]:
    """Tell whether the two sides' fp32 outputs differ on one batch, and give a note or ""."""
    import torch

    from benchmill.models.built_in import samples_of
    from benchmill.models.reference import Reference

    old, fresh = (
        Reference(job.model, job.target.settings.columns()["batch_size"], samples_of(job))
        for job in (base, new)
    )
    inputs, outputs = (old.inputs(0), fresh.inputs(0)), (old.outputs(0), fresh.outputs(0))
    if old.reruns or fresh.reruns:
        return False, "outputs were not compared, since the model is random"
    if len(inputs[0]) != len(inputs[1]) or not all(map(torch.equal, *inputs)):
        return False, "outputs were not compared, since the two sides draw other inputs"
    if [x.shape for x in outputs[0]] != [x.shape for x in outputs[1]]:
        return True, "outputs differ from the base's in shape"
    pairs = ((a.double(), b.double()) for a, b in zip(*outputs, strict=True))
    error = max((float((b - a).norm() / a.norm().clamp(min=1e-30)) for a, b in pairs), default=0)
    differ = error > _ROUNDING
    return differ, f"outputs differ from the base's by {error:.1%} (relative L2)" * differ


def slower_layers(base: Profile, new: Profile, speedup: Ratio) -> str:
    """Name the layers that take most of the added time. Return "" if none stands out.

    The profiles were not taken in turns, so they give only each layer's share of its side's time.
    """
    growth: dict[str, float] = defaultdict(float)
    for profile, total in ((base, -1), (new, 1 / speedup.value)):
        if not (whole := sum(time.ms for time in profile.times)):
            return ""
        for time in profile.times:
            growth[time.layer] += total * time.ms / whole
    added = sum(gain for gain in growth.values() if gain > 0)
    worst = sorted(growth, key=growth.__getitem__, reverse=True)[:_MAX_LAYERS]
    longest = {time.layer: time.operator for time in sorted(new.times, key=lambda time: time.ms)}
    names = [
        f"layer {layer} ({longest[layer]}, {growth[layer] / added:.0%})"
        for layer in worst
        if growth[layer] > _MIN_SHARE * added > 0
    ]
    return f"the added time is in {', '.join(names)}" if names else ""
