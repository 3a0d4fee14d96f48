"""The subcommands of `benchmill`, grouped by what they work on."""

from pathlib import Path
from typing import Annotated

import typer

Config = Annotated[str, typer.Argument(help="A config file, or the name of a shipped config.")]
ConfigOrModel = Annotated[
    str,
    typer.Argument(
        metavar="CONFIG|MODEL",
        help="A config file or a shipped config's name; or a model: a built-in name, file.onnx, "
        "file.pt2, file.py:function, hf:ID or timm:NAME.",
    ),
]
Pairs = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Set a top-level key. May be repeated."),
]
Data = Annotated[
    Path | None,
    typer.Option(metavar="PATH", help="Real inputs: a `data_file`, or a folder of images."),
]
HostList = Annotated[
    bool, typer.Option("--hostlist", help="Print only the nodes that fail, as a list for Slurm.")
]
Csv = Annotated[bool, typer.Option("--csv", help="Print CSV.")]
