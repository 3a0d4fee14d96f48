"""What is printed about a finished package."""

from pathlib import Path

from benchmill.deploy.export.manifest import Manifest
from benchmill.report.terminal import console, say
from benchmill.table.measurements import number_text


def show_package(manifest: Manifest, folder: Path) -> None:
    out = console()
    say(out, f"Package: {folder}, of {manifest.target}", "bold")
    for line in _about_arrays(manifest) if manifest.inputs else _about_text(manifest):
        say(out, line, indent=2)


def _about_text(manifest: Manifest) -> list[str]:
    chats = (manifest.preprocess or {}).get("chat_template")
    return [
        f"`load()` returns `generate({'messages_or_text' if chats else 'text'}, max_new_tokens)`",
        *(f"flag {flag}: {meaning}" for flag, meaning in manifest.flags.items()),
        "predict.py ran in a fresh process without benchmill, and gave the target's own replies",
    ]


def _about_arrays(manifest: Manifest) -> list[str]:
    error, figures = number_text(manifest.check["output_error"]), manifest.figures
    latency = number_text(figures["package_latency"].value)
    speed = f"a call takes {latency} ms, from the caller's arrays to the answer"
    if encoding := figures.get("package_encode_time"):
        speed += f", and `encode` {number_text(encoding.value)} ms more"
    lines = [
        *(f"input {x.name}: {x.dtype} {x.shape}" for x in manifest.inputs),
        *(f"output {x.name}: {x.dtype} {x.shape}" for x in manifest.outputs),
        *_about_encode(manifest),
        *(f"flag {flag}: {meaning}" for flag, meaning in manifest.flags.items()),
        f"predict.py ran in a fresh process without benchmill, at an output error of {error}",
        speed,
    ]
    rate = number_text(figures["package_throughput"].value)
    if manifest.no_pipeline:
        lines.append(f"it has no `load_pipeline`: {manifest.no_pipeline}")
    if manifest.settings["boundary"] == "raw":
        lines[-1] = f"`load_pipeline` answers a list at {rate} samples/s, from the raw input"
    elif (streams := manifest.settings["streams"]) > 1:
        lines.append(f"`load_streams` keeps {streams} calls in flight, at {rate} samples/s")
    return lines


def _about_encode(manifest: Manifest) -> list[str]:
    if manifest.no_encode:
        return [f"it takes arrays only, with no `encode`: {manifest.no_encode}"]
    how = manifest.preprocess or {}
    made = {*how.get("fields", ()), *how["constants"], how.get("image_input")}
    left = [x.name for x in manifest.inputs if x.name not in made]
    return [f"`encode` leaves out {name}, which has no fixed value" for name in left]
