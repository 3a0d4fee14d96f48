"""What `tune` searches for a server: the `serve_args` of the config, for the highest rate."""

import math
import shlex
from collections.abc import Sequence
from typing import cast

from benchmill.machine.fingerprint import Machine
from benchmill.spec.endpoint import NO_TELEMETRY, PORT
from benchmill.spec.secrets import may_be_secret
from benchmill.spec.target import Target
from benchmill.spec.values import DeviceKind
from benchmill.tasks.generation.spec import MIN_TRIAL_REQUESTS, GenerationSettings
from benchmill.tasks.search import CAPACITY, SearchKey, SearchRules, Values

# One flag, such as the number of slots, can change a server's capacity many times over.
_MAX_GAIN = 10.0
_USUAL_PORT = 8000
_PORT_MARK = "\0"


def _settings(target: Target) -> GenerationSettings:
    return cast(GenerationSettings, target.settings)


class ServerRules(SearchRules):
    goals = {CAPACITY: {"request_rate": "search", "concurrency": None}}  # noqa: RUF012
    bound_keys = {"ttft": "max_ttft", "tpot": "max_tpot"}  # noqa: RUF012
    halves = ({"scored_half": "first"}, {"scored_half": "second"})
    error_metric = "served_error"
    tunes_own = True
    # The server decides how long it takes to start and to load, and only the final round gives the
    # replicas. The search ends by itself, since it tries only the flags that the config lists.
    default_budget = math.inf

    def __init__(self, like: Target, device: DeviceKind, machine: Machine, facts: Values) -> None:
        names = _settings(like).serve_args or ()
        self.keys = {f"serve_args.{name}": SearchKey(_MAX_GAIN) for name in names}
        if not names:
            self.notes = ["the config has no `serve_args`, so the server is sized as it is"]

    @staticmethod
    def covers(like: Target) -> bool:
        return _settings(like).served

    def screening_effort(self, target: Target) -> Values:
        """Its trials are long enough to show a queue, and leave the p99 to the final round."""
        if _settings(target).trace:  # A few of its requests may be one burst.
            return {"repeats": 1}
        steps = min(target.effort.steps or MIN_TRIAL_REQUESTS, MIN_TRIAL_REQUESTS)
        return {"repeats": 1, "steps": steps}

    def final_efforts(self) -> Sequence[Values]:
        return [{"repeats": repeats} for repeats in (5, 3)]

    def answer_files(self, winner: Target) -> dict[str, str]:
        assert winner.model and winner.model.endpoint
        if not (endpoint := winner.model.endpoint).command:
            return {}
        words = endpoint.command_with({**(_settings(winner).serve_args or {}), PORT: _PORT_MARK})
        quoted = ('"$PORT"'.join(x and shlex.quote(x) for x in w.split(_PORT_MARK)) for w in words)
        lines = [
            "#!/bin/sh",
            "# Start the server as it was measured. Set PORT for another port.",
            "set -e",
            f'PORT="${{PORT:-{_USUAL_PORT}}}"',
            *(_export(*pair) for pair in (NO_TELEMETRY | winner.placement.env).items()),
            f"cd {shlex.quote(str(endpoint.folder))}",
            "exec " + " ".join(word or "''" for word in quoted),
        ]
        return {"serve.sh": "\n".join(lines) + "\n"}

    def answer_model(self, winner: Target) -> Values:
        """Its command runs in the config's folder, so the new config goes back to the old one."""
        assert winner.model and winner.model.endpoint
        if not (endpoint := winner.model.endpoint).command:
            return {}
        return {"serve": ["env", "-C", str(endpoint.folder), *endpoint.command]}


def _export(name: str, value: str) -> str:
    if may_be_secret(name, value):
        name = shlex.quote(name)
        return f"printenv {name} >/dev/null || {{ echo set {name} first >&2; exit 2; }}"
    return f"export {shlex.quote(f'{name}={value}')}"
