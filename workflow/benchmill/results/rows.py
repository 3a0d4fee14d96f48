"""One row of results.csv."""

import json
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel

from benchmill.results.cells import baseline_in, current_flags, gpu_numbers_in, items_of, list_cell
from benchmill.results.status import Status
from benchmill.spec.cases import CaseKind, kind_of, parse_case
from benchmill.spec.metrics import METRICS
from benchmill.spec.target import Target

FORMAT = 1


class Row(BaseModel):
    """Its fields are the columns, as they are stored. Its properties give the facts in them."""

    benchmark: str
    target: str
    task: str
    model: str = ""
    runtime: str = ""
    precision: str = ""
    scenario: str = ""
    batch_size: int | None = None
    ranks: int | None = None
    params: str = "{}"
    node: str = ""
    device: str = ""
    device_name: str = ""
    device_id: str = ""
    status: Status
    reason: str = ""
    flags: Annotated[str, AfterValidator(current_flags)] = ""
    case: str = ""
    metric: str = ""
    unit: str = ""
    value: float | None = None
    ci_low: float | None = None
    ci_high: float | None = None
    repeats: int | None = None
    measured_at: str = ""

    @property
    def fails(self) -> bool:
        """That a case of a sweep does not fit in memory is a final answer, and no failure."""
        return self.status.fails and not (self.status == Status.OOM and self.case)

    @property
    def text(self) -> str:
        """The value of a metric that is a text, such as a version. It is kept in `reason`."""
        return self.reason if self.metric and self.value is None else ""

    @property
    def label(self) -> str:
        """Its target and its case, for a message."""
        return f"{self.target} {self.case}".strip()

    @property
    def state(self) -> str:
        """Its status and the reason, for a message."""
        return f"{self.status}: {self.reason}".removesuffix(": ")

    @property
    def nodes(self) -> tuple[str, ...]:
        return items_of(self.node)

    @property
    def devices(self) -> tuple[str, ...]:
        return items_of(self.device)

    @property
    def gpu_numbers(self) -> tuple[int, ...]:
        return gpu_numbers_in(self.device)

    @property
    def device_ids(self) -> tuple[str, ...]:
        return items_of(self.device_id)

    @property
    def flag_names(self) -> tuple[str, ...]:
        return items_of(self.flags)

    @property
    def kind(self) -> CaseKind:
        return kind_of(self.case)

    @property
    def point(self) -> dict[str, str]:
        """The keys and values of its case."""
        return parse_case(self.case)

    @property
    def baseline(self) -> str:
        """The target that a `speedup` is against."""
        return baseline_in(self.reason) if self.metric == "speedup" else ""

    def flagged(self, flags: Iterable[str]) -> "Row":
        """Return the row with these flags as well."""
        cell = list_cell(sorted({*self.flag_names, *flags}))
        return self if cell == self.flags else self.model_copy(update={"flags": cell})


COLUMNS = list(Row.model_fields)
PLAN_COLUMNS = COLUMNS[: COLUMNS.index("params") + 1]

UNITS = {name: metric.unit for name, metric in METRICS.items()}


def plan_columns(target: Target) -> dict[str, Any]:
    """The columns from `benchmark` to `params`."""
    settings = target.settings
    params = {key: value for key, value in target.params.items() if key not in PLAN_COLUMNS}
    return {
        "benchmark": target.benchmark,
        "target": target.name,
        "task": settings.task,
        **{"model": "", "runtime": "", "precision": "", "scenario": "", "batch_size": None},
        **settings.columns(),
        "ranks": "all" if settings.launch.ranks == "all" else settings.launch.world,
        "params": json.dumps(params, sort_keys=True, ensure_ascii=False),
    }


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def status_row(target: Target, status: Status, reason: str, **where: str) -> Row:
    """The one row of a target that has no metrics."""
    return Row(
        **plan_columns(target),
        **where | target.server_columns,
        status=status,
        reason=reason,
        flags="smoke" if target.smoke else "",
        measured_at=now(),
    )
