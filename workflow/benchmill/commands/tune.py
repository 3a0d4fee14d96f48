"""The command that searches for the fastest deployment, and ships it."""

import math
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from benchmill.commands import ConfigOrModel, Data, Pairs
from benchmill.commands.results import MaxError, MaxLatency, MaxMemory, MaxTop1Loss
from benchmill.commands.shipping import exit_on_failure
from benchmill.config import parse_overrides
from benchmill.runner.pauses import active_time, pausing

commands = typer.Typer()


class Goal(StrEnum):
    LATENCY = "latency"
    THROUGHPUT = "throughput"


def _seconds(value: float) -> float:
    if not 0 < value < math.inf:
        raise typer.BadParameter(f"{value:g} is not a number of seconds above 0")
    return value


@commands.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def tune(
    context: typer.Context,
    config: ConfigOrModel,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="DIR", help="A new or empty folder for a package."),
    ] = None,
    goal: Annotated[
        Goal | None,
        typer.Option(
            help="The lowest latency of one sample, or the most samples a second. Defaults to "
            "latency, unless the config has `scenario: offline`."
        ),
    ] = None,
    data: Data = None,
    budget: Annotated[
        float,
        typer.Option(metavar="SECONDS", callback=_seconds, help="Time for the whole command."),
    ] = 600,
    max_latency: MaxLatency = None,
    max_error: MaxError = None,
    max_top1_loss: MaxTop1Loss = None,
    max_memory: MaxMemory = None,
    pairs: Pairs = None,
) -> None:
    """Search for the fastest deployment within your bounds, and write it as a package.

    A model with random weights gets the answer and no package. Exits 1 if nothing is within the
    bounds. Further flags go to Snakemake.

    \b
    Examples:
      benchmill tune model.onnx --output shipped
      benchmill tune timm:resnet50 --goal throughput --max-latency 100 --output shipped
      benchmill tune hf:ID --data sentences.csv --max-top1-loss 1 --output shipped
    """
    deadline = active_time() + budget
    from benchmill.deploy.export import package
    from benchmill.deploy.export.terminal import show_package
    from benchmill.deploy.recommend import export_offer
    from benchmill.deploy.tune import answer, space
    from benchmill.deploy.tune.start import start
    from benchmill.report.terminal import console, say
    from benchmill.runner import forkserver
    from benchmill.table.choices import Bounds, has_random_weights

    bounds = Bounds(max_latency, max_error, max_top1_loss, max_memory)
    with exit_on_failure(), pausing(), forkserver.serving():
        if output:
            package.require_empty(output)
        overrides = parse_overrides(pairs or [])
        wanted: space.Goal | None = goal.value if goal else None
        tuner, chosen = start(config, overrides, data, wanted, bounds, context.args, deadline)
        result = tuner.tune(deadline)
        answer.show(result, bounds)
        if (winner := result.winner) is None:
            raise typer.Exit(1)
        if has_random_weights(winner.measurement):
            print("No package was written, since the weights are random. Tune a trained model,")
            print("such as hf:ID, timm:NAME or file.py:function, or set `weights` to a file.")
            return
        if output is None:
            print(export_offer(winner.source, winner.measurement) or "No package was written.")
            return
        record: dict[str, object] = {"goal": chosen, "bounds": asdict(bounds), "budget": budget}
        record |= {"confirmed": result.confirmed, "tried": answer.tried(result)}
        files = {answer.CHART_FILE: answer.chart(winner.measurement.row.model, result, bounds)}
        source, measurement = winner.source, winner.measurement
        manifest = package.export(source, measurement, output, record, files, result.speedup)
    show_package(manifest, output)
    say(console(), f"Chart: {output / answer.CHART_FILE}")
