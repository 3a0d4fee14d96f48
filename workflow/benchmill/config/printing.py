"""Write a config in benchmill's own format as YAML."""

from dataclasses import replace
from typing import Any

import yaml

from benchmill.config.document import Node
from benchmill.config.native import Native
from benchmill.spec.secrets import redacted, secrets_of


def to_yaml(config: Native) -> str:
    """Return YAML that plans the same targets, with no secret, and a line or two for a matrix."""
    merged = config.merged()
    plain = merged.plain()
    top = dict(_with_values(merged, redacted(plain)).value)
    # A `device` from the command line wins over a benchmark's, and one in the file would not.
    dropped = {"device"} & {key.lower() for key in config.overrides}
    benchmarks = {}
    for name, node in top.pop("benchmarks").value.items():
        parts = [
            Node({k: v for k, v in part.value.items() if k.lower() not in dropped}, part.where)
            for part in node.each()
        ]
        benchmarks[name] = parts if len(parts) > 1 else parts[0]
    document = top | {"benchmarks": benchmarks}
    text = yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)
    if names := ", ".join(secrets_of(plain)):
        return f"# Set {names} in the environment: what may be a secret is not saved.\n{text}"
    return text


def _with_values(node: Node, plain: Any) -> Node:
    """Give a node these values. Those that it had keep their spelling."""
    if isinstance(plain, dict):
        return replace(node, value={k: _with_values(node.value[k], v) for k, v in plain.items()})
    if isinstance(plain, list):
        return replace(node, value=list(map(_with_values, node.value, plain)))
    return node if plain is node.value else Node(plain, node.where)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_node(self, node: Node) -> yaml.Node:
        result = self.represent_data(node.value)
        if isinstance(result, yaml.CollectionNode):
            result.flow_style = True
        elif node.text and not isinstance(node.value, str):  # As a name, 1.10 is not 1.1.
            result.value = node.text
        return result


_Dumper.add_representer(Node, _Dumper.represent_node)
