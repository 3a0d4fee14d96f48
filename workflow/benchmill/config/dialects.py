"""Recognise whose format a config is in, and translate it to ours."""

from collections.abc import Mapping

from benchmill.config import convnets
from benchmill.config.document import Node
from benchmill.config.native import Native


def to_native(document: Node, overrides: Mapping[str, object]) -> Native:
    given = Node.of(overrides, "command line").value
    keys = {key.lower() for key in document.entries("a config")}
    if "superbench" in keys:
        from benchmill.config import superbench  # It is slow to import.

        return superbench.translate(document, given)
    if "benchmarks" not in keys and len(keys & set(convnets.TABLES)) >= 3:
        return convnets.translate(document, given)
    return Native(document, given)
