"""Write a config in benchmill's own format as YAML."""

import yaml

from benchmill.config.document import Node
from benchmill.config.native import Native
from benchmill.config.secrets import without_secrets


def to_yaml(config: Native) -> str:
    """Return YAML that plans the same targets, with each matrix on a line or two."""
    safe, comment = without_secrets(config.merged())
    top = dict(safe.value)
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
    return comment + text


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
