"""Open a model by its manifest, with a session for each shape that is worth its own.

A package's predict.py holds a copy of this source.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from benchmill.data.encoder import Arrays

Loader = Callable[[dict[str, Any], bool], Callable[[Arrays], Sequence[Any]]]
"""A runtime's loader, which has its artifact already."""


def open_model(
    manifest: dict[str, Any], load: Loader, views: Sequence[dict[str, Any]], general: bool = False
) -> Callable[[Arrays], Arrays]:
    """Open a specialised session at the `measured_shape`s of each view of the manifest.

    Any other shape gets one further session, which is opened now if `general`.
    """
    other = cache(lambda: load(manifest, False))
    sessions = {
        tuple(tuple(item["measured_shape"]) for item in view["inputs"]): load(view, True)
        for view in views
    }
    if general or not sessions:
        other()

    def predict(feed: Arrays) -> Arrays:
        run = sessions.get(tuple(array.shape for array in feed.values())) or other()
        results = zip(manifest["outputs"], run(feed), strict=True)
        return {item["name"]: np.asarray(array, item["dtype"]) for item, array in results}

    return predict


def enter_stream(manifest: dict[str, Any], streams: int) -> dict[str, Any]:
    """Give this thread a CUDA stream of its own. Return the manifest with its share of threads."""
    if manifest["device"]["kind"] == "cuda":
        import torch

        torch.cuda.set_device(manifest["device"].get("index", 0))
        torch.cuda.set_stream(torch.cuda.Stream())
    settings = manifest["settings"]
    share = {"threads": max(settings["threads"] // streams, 1)}
    return manifest | {"settings": settings | share, "open_streams": streams}


def at_length(manifest: dict[str, Any], length: int) -> dict[str, Any]:
    """Return the manifest as if it had been measured with so many tokens."""

    def resized(item: dict[str, Any]) -> dict[str, Any]:
        batch, _, *rest = item["measured_shape"]
        return item | {"measured_shape": [batch, length, *rest]}

    named = manifest["pipeline"]["per_token"]
    sides = ("inputs", "outputs")
    return manifest | {
        side: [resized(x) if x["name"] in named[side] else x for x in manifest[side]]
        for side in sides
    }
