"""Find the targets that gain nothing from a narrower precision."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from benchmill.table.measurements import Measurement, group_by
from benchmill.table.ratios import MARGIN, speed_ratio

NO_SPEEDUP = "no-speedup"
_BITS = {"fp32": 32, "tf32": 19, "fp16": 16, "bf16": 16, "int8": 8, "fp8": 8, "int4": 4}
# These keys come and go with the precision. PyTorch's int8 and fp8 are always compiled.
_OF_PRECISION = (
    "precision", "compile", "loss_scale", "tf32_optional", "quantization", "calibrator",
    "float_layers", "memory_format",
)  # fmt: skip


class NoSpeedup(NamedTuple):
    narrow: Measurement
    wide: Measurement

    @property
    def sentence(self) -> str:
        row, ratio = self.narrow.row, speed_ratio(self.narrow, self.wide)
        return (
            f"{row.runtime} {row.precision} at batch {row.batch_size} is no faster than "
            f"{self.wide.row.precision}, at {ratio.words('its speed')}"
        )


def missing_speedups(measurements: Iterable[Measurement]) -> Iterator[NoSpeedup]:
    """Set each model's precision against the fastest wider one, with all else equal."""
    models = (m for m in measurements if m.row.model and _bits(m) and m.speed and not m.smoke)
    for alike in group_by(
        models, lambda m: (m.place, m.row.case, m.key_without(*_OF_PRECISION))
    ).values():
        # With `gpus: any`, each target has one GPU, and a rerun may have had another.
        once = len({m.row.target for m in alike}) == len(alike)
        # A precision that the device only imitates is not expected to gain anything.
        for narrow in (m for m in alike if "emulated" not in m.flags):
            wider = [m for m in alike if _bits(m) > _bits(narrow) and _compiled_alike(narrow, m)]
            wider = [m for m in wider if m.row.device == narrow.row.device] or wider * once
            # `auto` may give each precision another layout.
            wider = [m for m in wider if _layout(m) == _layout(narrow)] or wider
            if not (ratios := {m: speed_ratio(narrow, m) for m in wider}):
                continue
            wide, ratio = min(ratios.items(), key=lambda item: item[1].value)
            # A gain that lies within the noise does not count, unless it is past the margin.
            if ratio.value <= 1 + min(ratio.half_width or 0.0, MARGIN):
                yield NoSpeedup(narrow, wide)


def _bits(m: Measurement) -> int:
    return _BITS.get(m.row.precision.removeprefix("amp-"), 0)


def _layout(m: Measurement) -> object:
    return m.chosen.get("memory_format")


def _compiled_alike(narrow: Measurement, wide: Measurement) -> bool:
    same = narrow.chosen.get("compile") == wide.chosen.get("compile")
    return same or narrow.row.precision in ("int8", "fp8")
