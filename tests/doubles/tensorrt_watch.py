"""Record all that our code asks of the double, and find what a run left out.

Each module that can hold a TensorRT object is recompiled with a probe on every attribute and call.
An attribute that no probe saw could belong to TensorRT, so it counts as unchecked.
"""

import ast
import re
import sys
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

import benchmill
from tests.doubles import tensorrt as double

_PACKAGE = Path(benchmill.__file__).parent
_IMPORTS = re.compile(r"^(import|from) tensorrt\b|tensorrt\.library\b")


@dataclass(frozen=True)
class Use:
    action: str
    """get, set or call."""
    path: str
    arguments: tuple[str, ...] = ()
    keywords: tuple[tuple[str, str], ...] = ()
    result: str | None = None
    """The class of the double's answer, where it is one of TensorRT's."""


def sources():
    """By module, those that are imported by the others first."""
    found = {
        ".".join(path.relative_to(_PACKAGE.parent).with_suffix("").parts): text
        for path in _PACKAGE.rglob("*.py")
        if _imports_tensorrt(text := path.read_text())
    }
    return dict(
        sorted(found.items(), key=lambda item: item[1].count("from benchmill.runtimes.tensorrt."))
    )


def _imports_tensorrt(source):
    nodes = ast.walk(ast.parse(source))
    imports = (node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom))
    return any(_IMPORTS.search(ast.unparse(node)) for node in imports)


def _is_doubled(thing):
    return getattr(thing, "__module__", None) == double.__name__


def _class_of(thing):
    """The name of a TensorRT class, for itself, an instance, or an instance of our subclass."""
    kind = thing if isinstance(thing, type) else type(thing)
    return next((base.__qualname__ for base in kind.__mro__ if _is_doubled(base)), None)


def _type_name(value):
    return _class_of(value) or type(value).__name__


class Watch:
    def __init__(self):
        self.uses = set()
        self._attributes, self._calls = set(), set()
        self._reached, self._tensorrt = set(), set()

    def load(self, monkeypatch, name, source):
        """Put a watched copy of a module in its place."""
        module = ModuleType(name)
        module.__spec__ = ModuleSpec(name, None)
        module._attribute_, module._call_ = self._attribute, self._call
        monkeypatch.setitem(sys.modules, name, module)
        tree = _Probes(name, self._attributes, self._calls).visit(ast.parse(source))
        exec(compile(ast.fix_missing_locations(tree), name, "exec"), vars(module))
        return module

    def unchecked(self):
        """Attributes that were never reached, and such calls of TensorRT's methods."""
        calls = {call for call, callee in self._calls if callee in self._tensorrt}
        return sorted((self._attributes | calls) - self._reached)

    def _attribute(self, owner, name, site, stored):
        self._reached.add(site)
        if owner is sys.modules.get("tensorrt"):
            path = name
        elif kind := _class_of(owner):
            path = f"{kind}.{name}"
        else:
            return owner
        self._tensorrt.add(site)
        uses = self.uses
        if not stored:
            uses.add(Use("get", path))
            return owner

        class Setter:
            def __setattr__(self, _, value):
                uses.add(Use("set", path, (_type_name(value),)))
                setattr(owner, name, value)

        return Setter()

    def _call(self, callee, site):
        self._reached.add(site)
        if not _is_doubled(callee):
            return callee
        path = callee.__qualname__ + (".__init__" if isinstance(callee, type) else "")
        unbound = callee.__name__ == "__init__"

        def call(*arguments, **keywords):
            result = callee(*arguments, **keywords)
            types = tuple(map(_type_name, arguments[unbound:]))
            named = tuple((key, _type_name(value)) for key, value in keywords.items())
            returned = None if isinstance(callee, type) else _class_of(result)
            self.uses.add(Use("call", path, types, named, returned))
            return result

        return call


class _Probes(ast.NodeTransformer):
    """A site is an expression's text in a module, so a repeated one needs reaching only once."""

    def __init__(self, module, attributes, calls):
        self._module, self._attributes, self._calls = module, attributes, calls

    def visit_Attribute(self, node):
        site, stored = self._site(node), isinstance(node.ctx, ast.Store)
        site += " = ..." if stored else ""
        self._attributes.add(site)
        self.generic_visit(node)
        node.value = self._probe("_attribute_", node.value, node.attr, site, stored)
        return node

    def visit_Call(self, node):
        site = self._site(node)
        self._calls.add((site, self._site(node.func)))
        self.generic_visit(node)
        node.func = self._probe("_call_", node.func, site)
        return node

    def _site(self, node):
        return f"{self._module}: {ast.unparse(node)}"

    @staticmethod
    def _probe(name, subject, *constants):
        return ast.Call(ast.Name(name, ast.Load()), [subject, *map(ast.Constant, constants)], [])
