"""`${NAME}` in `env` and `extra_body`, which keeps a secret out of a config file."""

import os
from dataclasses import replace
from typing import Any

from benchmill.config.document import Node
from benchmill.spec.secrets import REFERENCE, redacted, secrets_of

SECRET_KEYS = ("env", "extra_body")


def with_variables(node: Node) -> Node:
    """Replace each value that is `${NAME}` with that environment variable's."""
    if isinstance(node.value, dict):
        return replace(node, value={key: with_variables(x) for key, x in node.value.items()})
    if isinstance(node.value, list):
        return replace(node, value=list(map(with_variables, node.value)))
    if not (isinstance(node.value, str) and (reference := REFERENCE.fullmatch(node.value))):
        return node
    if reference[1] not in os.environ:
        raise node.error(f"set the environment variable {reference[1]}, which {node.value} reads")
    return Node(os.environ[reference[1]], node.where)


def without_secrets(config: Node) -> tuple[Node, str]:
    """Return a config that is safe to save, and a comment that names the variables it needs."""
    names = ", ".join(secrets_of(plain := config.plain()))
    comment = f"# Set {names} in the environment: what may be a secret is not saved.\n"
    return _with_values(config, redacted(plain)), comment if names else ""


def _with_values(node: Node, plain: Any) -> Node:
    """Give a node these values. Those that it had keep their spelling."""
    if isinstance(plain, dict):
        return replace(node, value={k: _with_values(node.value[k], v) for k, v in plain.items()})
    if isinstance(plain, list):
        return replace(node, value=list(map(_with_values, node.value, plain)))
    return node if plain is node.value else Node(plain, node.where)
