"""The command that searches for the fastest deployment, and ships it."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from benchmill.commands import ConfigOrModel, Data, Pairs, bounds
from benchmill.commands.shipping import exit_on_failure
from benchmill.config import parse_overrides
from benchmill.runner.pauses import active_time, pausing

commands = typer.Typer()


class Goal(StrEnum):
    LATENCY = "latency"
    THROUGHPUT = "throughput"
    CAPACITY = "capacity"


@commands.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def tune(
    context: typer.Context,
    config: ConfigOrModel,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="DIR", help="A new or empty folder for the answer."),
    ] = None,
    goal: Annotated[
        Goal | None,
        typer.Option(
            help="The lowest latency of one sample, the most samples a second, or the highest "
            "rate of arrivals within the bounds on time. By default, capacity with --rate, and "
            "otherwise the goal that suits the config."
        ),
    ] = None,
    data: Data = None,
    budget: Annotated[
        float | None,
        bounds.number_option(
            "--budget",
            "SECONDS",
            "Time for the whole command. By default 600, more if --rate needs it; no limit for a "
            "server.",
            zero=False,
        ),
    ] = None,
    rate: bounds.Rate = None,
    price: bounds.Price = None,
    max_latency: bounds.MaxLatency = None,
    max_ttft: bounds.MaxTtft = None,
    max_tpot: bounds.MaxTpot = None,
    max_memory: bounds.MaxMemory = None,
    max_error: bounds.MaxError = None,
    max_top1_loss: bounds.MaxTop1Loss = None,
    min_cosine: bounds.MinCosine = None,
    min_neighbor_recall: bounds.MinNeighborRecall = None,
    max_kl: bounds.MaxKl = None,
    max_gradient_error: bounds.MaxGradientError = None,
    pairs: Pairs = None,
) -> None:
    """Search for the fastest way to run, train or serve a model within your bounds.

    The answer is a package, or for training and for a server a config. Exits 1 if nothing is
    within the bounds. Further flags go to Snakemake.

    \b
    Examples:
      benchmill tune model.onnx --output shipped
      benchmill tune timm:resnet50 --goal throughput --max-latency 100 --output shipped
      benchmill tune hf:ID --data sentences.csv --rate 200 --max-latency 50 --output shipped
      benchmill tune hf:CAUSAL_MODEL --max-kl 0.15 --output shipped
      benchmill tune training.yaml --max-memory 22000 --output tuned
      benchmill tune server.yaml --max-ttft 500 --max-tpot 30 --output tuned
    """
    began = active_time()
    from benchmill.deploy.export.folder import require_empty
    from benchmill.deploy.tune import answer
    from benchmill.deploy.tune.start import start
    from benchmill.runner import forkserver
    from benchmill.table.bounds import Bounds
    from benchmill.table.sizing import Demand

    limits, demand = Bounds.of_options(context.params), Demand(rate, price)
    with exit_on_failure(), pausing(), forkserver.serving():
        if output:
            require_empty(output)
        overrides, wanted = parse_overrides(pairs or []), goal.value if goal else None
        search = start(config, overrides, data, wanted, limits, demand, context.args, began, budget)
        result = search.tuner.tune(began + search.budget, strict=budget is not None)
        answer.show(result, demand)
        if result.winner is None:
            raise typer.Exit(1)
        answer.deliver(result, search, demand, output)
