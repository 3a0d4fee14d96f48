"""Find what got slower between two runs. docs/regressions.md gives the rule."""

import math
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum

from benchmill.results.csvfile import ResultsError
from benchmill.results.rows import Row
from benchmill.results.run import RunInfo
from benchmill.spec.settings import Effort
from benchmill.table.matching import align, changed_settings
from benchmill.table.measurements import (
    Measurement,
    group_by,
    list_text,
    pluralize,
    relative_width,
    speed_of,
)
from benchmill.table.pairing import pair
from benchmill.table.ratios import Ratio
from benchmill.table.sources import Source
from benchmill.table.uncertainty import StandardError, combined, error_of, holm

# The probability of any false `slower`, even if every metric had slowed by exactly the margin.
_FAMILY_ALPHA = 0.05
_WARNING_FLAGS = ("throttled", "shared-device", "unsteady", "noisy")
# Identical code has drifted this far between two runs on a shared host, and further on one that
# was flagged, or had wider intervals than the default aims for.
_MAX_DRIFT, _QUIET_WIDTH = math.log(1.5), Effort().tolerance
_EXACT_METRICS = ("flops_per_sample", "parameters", "int8_share", "fp8_share")
# Another order of summation moves the output error by up to this amount, or by this share of it.
_ERROR_ROUNDING = {"abs_tol": 1e-4, "rel_tol": 0.2}
_CSV_ROUNDING = {"rel_tol": 1e-5}
# Only a run on a GPU records these.
_GPU_LIBRARIES = ("cudnn", "cublas", "nccl")


class Verdict(StrEnum):
    SLOWER = "slower"
    BROKEN = "broken"
    VANISHED = "vanished"
    INCONCLUSIVE = "inconclusive"
    FASTER = "faster"
    FIXED = "fixed"
    APPEARED = "appeared"
    SAME = "same"
    UNMEASURED = "unmeasured"


@dataclass
class Change:
    row: Row
    """The row that names its target, node, device and case."""
    verdict: Verdict
    fails: bool = False
    notes: list[str] = field(default_factory=list)
    base: Row | None = None
    new: Row | None = None
    speedup: Ratio | None = None
    """The new speed over the old one. If paired, it can differ a little from that of the rows."""
    p_value: float | None = None
    label: str = ""
    """Its metric's name, where that is not its target's headline."""
    error: StandardError | None = None

    @property
    def slowdown(self) -> float:
        """Return the logarithm of the new time divided by the old one."""
        return -math.log(self.speedup.value) if self.speedup else 0.0


@dataclass
class Comparison:
    changes: list[Change]
    warnings: list[str]
    software: list[str]
    commits: dict[str, str] = field(default_factory=dict)
    """By side, where it is known."""

    def fails(self, strict: bool = False) -> bool:
        return any(c.fails or (strict and c.verdict == Verdict.INCONCLUSIVE) for c in self.changes)


def compare(base: Source, new: Source, margin: float = 0.05) -> Comparison:
    _, aligned = align([new.measurements, base.measurements], ["new", "base"])
    earlier = [m for m in aligned.measurements if m.row.target not in aligned.ambiguous]
    later = [m for m in new.measurements if m.row.target not in aligned.candidates]
    if not (aligned.ambiguous or {m.row.target for m in earlier} & {m.row.target for m in later}):
        raise ResultsError(f"{base.file} and {new.file} have no target in common")
    pairs = list(pair(earlier, later))
    both = [(old, fresh) for old, fresh in pairs if old and fresh and old.ok and fresh.ok]
    for old, fresh in both:
        if old.smoke != fresh.smoke:
            smoke, real = (base, new) if old.smoke else (new, base)
            raise ResultsError(
                f"{smoke.file} is a smoke run and {real.file} is a real one; smoke "
                "results cannot be compared with real ones"
            )
    if reused := [fresh.row.target for old, fresh in both if _is_reused(old, fresh)]:
        raise ResultsError(
            f"{new.file} reuses the results of {base.file} for {list_text(reused)}, so there is "
            "nothing to compare; measure again with --set fresh=true"
        )
    warnings = [*base.warnings, *new.warnings, *_warnings(both)]
    names = [{m.row.device_name for m in s.measurements if m.ok} for s in (base, new)]
    measured = {_but_chosen_size(m) for m in later if m.ok}
    changes = []
    for before, after in pairs:
        if not (change := change_between(before, after, same_devices=names[0] == names[1])):
            continue
        if before and not after and _chosen_size(before) and _but_chosen_size(before) in measured:
            change = Change(before.row, Verdict.UNMEASURED, notes=["benchmill chose other sizes"])
        changes.append(change)
    changes += [change for old, fresh in both for change in further_changes(old, fresh)]
    # A target that is `ok` stays in the list, even if it has no speed metric.
    listed = {change.row.target for change in changes}
    for target, row in {m.row.target: m.row for _, m in both}.items():
        if target not in listed:
            changes.append(Change(row, Verdict.INCONCLUSIVE, notes=["no speed metric"]))
    if aligned.ambiguous:
        unsure = (m for m in new.measurements if m.row.target in aligned.candidates)
        changes += map(_unpaired, group_by(unsure, lambda m: m.row.target).values())
        warnings.append(
            f"the runs do not record which of {list_text(sorted(aligned.candidates))} is which in "
            "the base run; give that run's whole folder, or measure it again"
        )
    settings = {
        fresh.row.target: notes
        for old, fresh in pairs
        if old and fresh and (notes := changed_settings(old, fresh))
    }
    for change in changes:
        change.notes[:0] = settings.get(change.row.target, []) if change.label == "" else []
    if settings:
        changed = list_text((note for notes in settings.values() for note in notes), 5)
        warnings.append(f"the settings of {pluralize(len(settings), 'target')} differ: {changed}")
    timed = [change for change in changes if change.speedup]
    if not timed:
        warnings.append("no metric was measured in both runs, so no speed was compared")
    _assign_verdicts(timed, math.log1p(margin))
    if drifting := [change for change in timed if _could_be_drift(change)]:
        for change in drifting:
            change.notes.append("could be drift")
        count = pluralize(len(drifting), "difference")
        warnings.append(
            f"drift between two separate runs could explain {count}, and no interval covers it; "
            "`benchmill ab BASE_CONFIG NEW_CONFIG` measures both sides in turns"
        )
    return Comparison(changes, warnings, software_changes(base.run, new.run))


def _is_reused(old: Measurement, new: Measurement) -> bool:
    """Tell whether both hold one measurement. A spreadsheet may have rounded one of them."""
    when = [(m.row.measured_at, m.row.node, m.row.device) for m in (old, new)]
    same_speed = old.speed > 0 and math.isclose(old.speed, new.speed, rel_tol=1e-4)
    return bool(old.row.measured_at) and when[0] == when[1] and same_speed


def _chosen_size(m: Measurement) -> str | None:
    key = m.task.chosen_size(m.settings)
    return key if key in m.row.point else None


def _but_chosen_size(m: Measurement) -> Hashable:
    """Name a case without a size that benchmill chose."""
    chosen = _chosen_size(m)
    return m.row.target, *(pair for pair in m.row.point.items() if pair[0] != chosen)


def _unpaired(measurements: Sequence[Measurement]) -> Change:
    """Describe a target that could be one of several in the base run."""
    if failed := next((m for m in measurements if m.row.fails), None):
        return Change(failed.row, Verdict.BROKEN, True, _state(failed))
    row = measurements[0].row.model_copy(update={"case": ""})
    return Change(row, Verdict.INCONCLUSIVE, notes=["which base target it is, is not recorded"])


def noise_free_changes(old: Measurement, new: Measurement) -> list[str]:
    """Describe the changes in metrics that no timing affects, such as the count of parameters."""
    notes = []
    for metric in (*_EXACT_METRICS, "output_error"):
        before, after = old.value(metric), new.value(metric)
        if before is None or after is None:
            continue
        rounding = _ERROR_ROUNDING if metric == "output_error" else _CSV_ROUNDING
        if not math.isclose(before, after, **rounding):
            form = ",.0f" if metric == "parameters" else ".4g"
            share = f" ({after / before - 1:+.1%})" if before else ""
            notes.append(f"{metric} {before:{form}} -> {after:{form}}{share}")
    return notes


def flag_notes(old: Measurement, new: Measurement, quiet: Collection[str] = ()) -> list[str]:
    """Describe the flags of both sides, but for the `quiet` ones."""
    notes = []
    for side, m in (("base", old), ("new", new)):
        flags = [flag for flag in m.flags if flag not in quiet]
        notes += [f"{side} was {flag}" for flag in flags if flag in _WARNING_FLAGS]
        if others := [flag for flag in flags if flag not in _WARNING_FLAGS]:
            notes.append(f"{side} is flagged {', '.join(others)}")
    return notes


def _could_be_drift(change: Change) -> bool:
    """Tell whether a difference seems real, and yet the host's drift could have made it."""
    assert change.base and change.new and change.speedup
    if change.verdict == Verdict.SAME or (change.error and not change.speedup.distinct):
        return False
    rows = change.base, change.new
    flagged = any(flag in _WARNING_FLAGS for row in rows for flag in row.flag_names)
    wide = any((relative_width(row) or 0) > _QUIET_WIDTH for row in rows)
    return abs(change.slowdown) <= _MAX_DRIFT or flagged or wide


def change_between(
    old: Measurement | None, new: Measurement | None, same_devices: bool
) -> Change | None:
    """Describe one pair. One with timings gets its verdict later, from `_assign_verdicts`."""
    either = new or old
    assert either
    row = either.row
    # An epoch's rows, and a whole sweep's such as its temperature, hold no speed metric.
    if all(m.ok and m.metrics and not m.headline for m in (old, new) if m):
        return None
    if old is None:
        return Change(row, Verdict.APPEARED, notes=_state(either))
    if new is None:
        # A sweep's default cases follow the device, so another device may lack some.
        fails = old.ok and (same_devices or not row.case)
        return Change(row, Verdict.VANISHED, fails, [f"was {row.status}"])
    if not new.ok:
        verdict = Verdict.BROKEN if old.ok else Verdict.UNMEASURED
        return Change(row if row.device else old.row, verdict, old.ok, _state(new))
    if not old.ok:
        return Change(row, Verdict.FIXED, notes=[f"was {old.row.state}"])
    shared = next((each.metric for each in new.headlines if old.positive(each.metric)), None)
    if shared is None:
        return Change(row, Verdict.INCONCLUSIVE, notes=["no speed metric is in both runs"])
    return _timed_change(old, new, shared, noise_free_changes(old, new))


def further_changes(old: Measurement, new: Measurement) -> Iterator[Change]:
    """Describe the metrics that a task wants judged beside its headline."""
    for row in (row for row in new.judged[1:] if old.ok and old.positive(row.metric)):
        yield replace(_timed_change(old, new, row.metric, []), label=row.metric)


def _timed_change(old: Measurement, new: Measurement, metric: str, notes: list[str]) -> Change:
    rows = old.metrics[metric], new.metrics[metric]
    before, after = map(error_of, rows)
    error = combined(before, after) if before and after else None
    speedup = Ratio(speed_of(rows[1]) / speed_of(rows[0]), error.half_width if error else None)
    notes = ["one repeat: judged by the margin alone"] * (not error) + notes + flag_notes(old, new)
    return Change(new.row, Verdict.INCONCLUSIVE, False, notes, *rows, speedup, error=error)


def _state(m: Measurement) -> list[str]:
    return [] if m.ok else [m.row.state]


def _assign_verdicts(changes: Sequence[Change], margin: float) -> None:
    """Set each verdict, correcting `slower` and `faster` for multiple comparisons.

    One false `slower` would fail the run. `same` needs no correction, because a run is the same
    only if all of its metrics are.
    """
    p_values = holm([c.error.p_value(abs(c.slowdown) - margin) for c in changes if c.error])
    corrected = iter(p_values)
    for change in changes:
        size = abs(change.slowdown)
        moved = Verdict.SLOWER if change.slowdown > 0 else Verdict.FASTER
        if change.error is None:
            change.verdict = moved if size > margin + 1e-12 else Verdict.SAME
        else:
            change.p_value, half_width = next(corrected), change.error.half_width
            if change.p_value < _FAMILY_ALPHA and size - half_width > margin:
                change.verdict = moved
            elif size + half_width <= margin:
                change.verdict = Verdict.SAME
            elif size - half_width > margin:
                change.notes.append(f"could be chance among {len(p_values):,} metrics")
        change.fails = change.verdict == Verdict.SLOWER


def _warnings(both: Sequence[tuple[Measurement, Measurement]]) -> Iterator[str]:
    if any(old.smoke for old, _ in both):
        yield "both are smoke runs, whose timings mean nothing"
    names = [(old.row.device_name, new.row.device_name) for old, new in both]
    if differing := [f"{old} against {new}" for old, new in names if old != new]:
        yield f"the devices differ: {list_text(differing)}"
    elif any(old.row.device_id != new.row.device_id for old, new in both):
        yield "the devices differ: they are of the same model, but have other UUIDs"
    if uneven := [old.row.target for old, new in both if old.row.ranks != new.row.ranks]:
        yield f"the number of ranks differs for {list_text(uneven)}"


def software_changes(base: RunInfo | None, new: RunInfo | None) -> list[str]:
    """List the packages, driver and system that differ, if both runs have a run.json."""
    if not (base and new):
        return []
    before, after, changes = _versions(base), _versions(new), []
    for name in before | after:
        unused = name in _GPU_LIBRARIES and not (name in before and name in after)
        if before.get(name) != after.get(name) and not unused:
            changes.append(f"{name}: {before.get(name, 'none')} -> {after.get(name, 'none')}")
    return changes


def _versions(run: RunInfo) -> dict[str, str]:
    versions = {
        "driver": {(machine.get("gpus") or {}).get("driver") for machine in run.machines},
        "system": {machine.get("system") for machine in run.machines},
    }
    known = {name: sorted(filter(None, values)) for name, values in versions.items()}
    return run.software | {name: ", ".join(values) for name, values in known.items() if values}
