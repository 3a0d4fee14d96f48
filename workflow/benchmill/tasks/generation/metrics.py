"""The metrics of `generation`. docs/generation.md defines them."""

from benchmill.spec.metrics import METRICS, Metric, standard

_TIME = METRICS["latency_mean"]
_STATISTICS = ("mean", "p50", "p90", "p99", "max")

GENERATION_METRICS = {
    "users": Metric("users", "higher"),
    "energy": Metric("J/token"),
    "token_throughput": Metric("tokens/s", "higher"),
    **{f"{time}_{name}": _TIME for time in ("ttft", "tpot") for name in _STATISTICS},
    "first_answer_mean": _TIME,
    **dict.fromkeys(("throughput", "goodput"), Metric("requests/s", "higher")),
    "error_rate": Metric(),
    **dict.fromkeys(("prompt_tokens", "output_tokens"), Metric("tokens")),
    "peak_concurrency": Metric("requests", combine="max"),
    "client_lag": Metric("ms", combine="max"),
    "kl_divergence": Metric("nats", combine="max"),
    "served_error": Metric("nats", combine="some"),
    "agreement": Metric("%", combine="max"),
    **dict.fromkeys(("perplexity", "fp32_perplexity"), Metric(combine="max")),
    **dict.fromkeys(("quantized_share", "bandwidth_share"), Metric()),
} | standard(
    *(f"latency_{name}" for name in ("mean", "p50", "p90", "p95", "p99", "max")),
    *("output_error", "parameters", "peak_memory", "load_time", "compile_time", "first_call_time"),
)
