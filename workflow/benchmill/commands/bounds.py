"""The options that `recommend` and `tune` share: bounds, and the demand to size for."""

import math
from typing import Annotated, Any

import typer


def number_option(
    name: str, metavar: str, text: str, most: float = math.inf, zero: bool = True
) -> Any:
    def check(value: float | None) -> float | None:
        if value is None or (0 < value <= most and (zero or value < most)) or (zero and value == 0):
            return value
        span = f"from 0 to {most:g}" if most < math.inf else "of 0 or more" if zero else "above 0"
        raise typer.BadParameter(f"{value:g} is not a number {span}")

    return typer.Option(name, metavar=metavar, help=text, callback=check)


MaxLatency = Annotated[
    float | None,
    number_option(
        "--max-latency", "MS", "Highest p99 latency. With too few calls, the slowest counts."
    ),
]
MaxTtft = Annotated[
    float | None,
    number_option("--max-ttft", "MS", "Highest p99 time to first token, or else the slowest."),
]
MaxTpot = Annotated[
    float | None,
    number_option("--max-tpot", "MS", "Highest p99 time per output token, or else the slowest."),
]
MaxMemory = Annotated[float | None, number_option("--max-memory", "MIB", "Highest peak memory.")]
MaxError = Annotated[
    float | None,
    number_option("--max-error", "ERROR", "Highest relative error of the output against fp32."),
]
MaxTop1Loss = Annotated[
    float | None,
    number_option("--max-top1-loss", "POINTS", "Largest loss of top-1 accuracy against fp32."),
]
MaxGradientError = Annotated[
    float | None,
    number_option("--max-gradient-error", "ERROR", "Highest error of a gradient against fp32's."),
]
MinCosine = Annotated[
    float | None,
    number_option(
        "--min-cosine", "COSINE", "Lowest mean cosine of an embedding with fp32's.", most=1
    ),
]
MinNeighborRecall = Annotated[
    float | None,
    number_option(
        "--min-neighbor-recall", "PERCENT", "Lowest share of fp32's nearest neighbors.", most=100
    ),
]
MaxKl = Annotated[
    float | None,
    number_option(
        "--max-kl",
        "NATS",
        "Highest KL divergence of a language model from fp32. With no bound on accuracy, "
        "perplexity may rise by 5%.",
    ),
]
Rate = Annotated[
    float | None,
    number_option(
        "--rate", "N", "Requests a second at your peak, to count the replicas.", zero=False
    ),
]
Price = Annotated[
    float | None,
    number_option(
        "--price", "PER_HOUR", "What one replica costs, for the cost per million.", zero=False
    ),
]
