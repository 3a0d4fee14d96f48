"""Join the runs that `fleet` is given."""

from collections.abc import Callable, Sequence

from benchmill.table.matching import align, changed_settings
from benchmill.table.measurements import Measurement, list_text
from benchmill.table.sources import Source


def aligned(
    sources: Sequence[Source], baseline: Source | None, warn: Callable[[list[str]], None]
) -> tuple[list[Measurement], list[Measurement]]:
    """Return the fleet's measurements and the baseline's, with each target under one name."""
    every = [*sources, *filter(None, [baseline])]
    labels = [*(source.name for source in sources), "base"][: len(every)]
    runs = align([source.measurements for source in every], labels)
    if names := list_text(sorted(name for run in runs for name in run.ambiguous)):
        warn([f"the runs do not record which variant is which of {names}; each is judged apart"])
    first: dict[str, Measurement] = {}
    everything = (m for run in runs[::-1] for m in run.measurements if m.ok and len(runs) > 1)
    notes = (x for m in everything for x in changed_settings(first.setdefault(m.row.target, m), m))
    if changed := list_text(notes, 5):
        warn([f"the settings differ between the runs: {changed}"])
    measurements = [m for run in runs[: len(sources)] for m in run.measurements]
    return measurements, runs[-1].measurements if baseline else []
