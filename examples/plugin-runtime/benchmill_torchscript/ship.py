"""Write the artifact of a package, for `benchmill export` and `benchmill tune`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmill.plugin import Packed, Request, interface_of

from .session import frozen


def pack(request: Request, folder: Path) -> Packed:
    frozen(request).save(folder / "model.pt")
    return Packed("model.pt", load_frozen, *interface_of(request), ["torch"])


def load_frozen(artifact: Path, manifest: dict[str, Any], specialised: bool) -> Callable[..., Any]:
    """This source is copied into the package's predict.py, so it imports for itself."""
    import torch

    torch.set_num_threads(manifest["settings"]["threads"])
    module = torch.jit.load(artifact)

    @torch.no_grad()
    def run(feed: dict[str, Any]) -> list[Any]:
        return [x.numpy() for x in module(*map(torch.tensor, feed.values()))]

    return run
