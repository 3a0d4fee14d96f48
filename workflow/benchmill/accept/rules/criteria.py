"""Parse a rule's `criteria`, a Python lambda, into a function of arrays. No code is ever run.

A result is 1 for true, 0 for false, and NaN where it is undefined, as after a division by zero.
"""

import ast
import re
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_MAX_CHARACTERS = 2000
_MAX_DEPTH = 50
_SUBSET = (
    "numbers, comparisons, arithmetic, and, or, not, if and else, subscripts, .values(), "
    "abs, bool, len, min, max and sum"
)
_ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
}
_COMPARISONS: dict[type, Callable[..., Any]] = {
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
}
_REDUCTIONS: dict[str, Callable[..., Any]] = {"min": np.minimum, "max": np.maximum, "sum": np.add}


class CriterionError(ValueError):
    pass


@dataclass(frozen=True)
class Criterion:
    text: str
    body: ast.expr

    def __call__(self, argument: Floats | Mapping[str, Any]) -> Floats:
        with np.errstate(all="ignore"):
            return np.asarray(self._number(self.body, argument))

    def _number(self, node: ast.expr, argument: Any) -> Any:
        if isinstance(value := self._value(node, argument), Mapping | list | str):
            raise CriterionError(f"`{ast.unparse(node)}` is not a number")
        return value

    def _value(self, node: ast.expr, argument: Any) -> Any:
        def number(part: ast.expr) -> Any:
            return self._number(part, argument)

        match node:
            case ast.Constant(value=str(text)):
                return text
            case ast.Constant(value=int(constant) | float(constant)):
                return np.float64(constant)
            case ast.Name():
                return argument
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return list(map(number, items))
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return _choose(number(operand), 0.0, 1.0)
            case ast.UnaryOp(op=sign, operand=operand):
                return -number(operand) if isinstance(sign, ast.USub) else number(operand)
            case ast.BinOp(left=left, op=kind, right=right):
                result = _ARITHMETIC[type(kind)](number(left), number(right))
                return np.where(np.isinf(result), np.nan, result)
            case ast.Compare(left=left, ops=kinds, comparators=others):
                sides = list(map(number, [left, *others]))
                return reduce(_and, map(_compare, kinds, sides, sides[1:]))
            case ast.BoolOp(op=kind, values=parts):
                return reduce(_and if isinstance(kind, ast.And) else _or, map(number, parts))
            case ast.IfExp(test=test, body=body, orelse=orelse):
                return _choose(number(test), number(body), number(orelse))
            case ast.Subscript(value=owner, slice=ast.Constant(value=str(key))):
                if key not in (stored := self._mapping(owner, argument)):
                    raise CriterionError(f"{key!r} is not stored in `{ast.unparse(owner)}`")
                return stored[key]
            case ast.Call(func=ast.Attribute(value=owner)):
                return list(self._mapping(owner, argument).values())
            case ast.Call(func=ast.Name(id="abs"), args=[only]):
                return np.abs(number(only))
            case ast.Call(func=ast.Name(id="bool"), args=[only]):
                return _choose(number(only), 1.0, 0.0)
            case ast.Call(func=ast.Name(id="min" | "max" as name), args=[_, _, *_] as parts):
                return reduce(_REDUCTIONS[name], map(number, parts))
            case ast.Call(func=ast.Name(id=name), args=[only]):
                values = self._value(only, argument)
                if name == "len" and isinstance(values, Mapping | list):
                    return np.float64(len(values))
                if isinstance(values, list) and values and dict not in map(type, values):
                    return reduce(_REDUCTIONS[name], values)
        raise CriterionError(f"`{ast.unparse(node)}` has the wrong arguments")

    def _mapping(self, node: ast.expr, argument: Any) -> Mapping[str, Any]:
        if not isinstance(value := self._value(node, argument), Mapping):
            raise CriterionError(f"`{ast.unparse(node)}` is not a mapping of stored values")
        return value


def parse_criterion(text: str) -> Criterion:
    """Raise `CriterionError` unless the text is a test of one argument in the safe subset."""
    if len(text) > _MAX_CHARACTERS:
        raise CriterionError(f"it is longer than {_MAX_CHARACTERS:,} characters")
    text = _as_typed(text)
    try:
        tree = ast.parse(f"(\n{text}\n)", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        if odd := re.search(r"character .*U\+(\w+)", str(error)):
            character = chr(int(odd[1], 16))
            name = unicodedata.name(character, ascii(character)).lower()
            raise CriterionError(f"it has a {name} (U+{odd[1]}); retype that in ASCII") from None
        raise CriterionError("it is not valid Python; write it like `lambda x: x > 0.05`") from None
    if _depth(tree) > _MAX_DEPTH:
        raise CriterionError(f"it is nested more than {_MAX_DEPTH} deep")
    match tree:
        case ast.Lambda(args=ast.arguments(args=[ast.arg(arg=name)]) as arguments, body=body) if (
            ast.unparse(arguments) == name
        ):
            _check(body, name)
        case _:
            raise CriterionError("it must be a lambda of one argument, like `lambda x: x > 0.05`")
    if not _is_test(body):
        raise CriterionError("it must give true or false, like `lambda x: x > 0.05`")
    return Criterion(text, body)


def _as_typed(text: str) -> str:
    """A web page or a chat turns spaces into no-break spaces. Those in a quoted name stay."""
    return re.sub(r"""("[^"]*"|'[^']*')|[^\S\n]""", lambda match: match[1] or " ", text)


def _depth(tree: ast.AST) -> int:
    level, depth = [tree], 0
    while level := [child for node in level for child in ast.iter_child_nodes(node)]:
        depth += 1
    return depth


def _check(node: ast.expr, parameter: str) -> None:
    parts: list[ast.expr]
    match node:
        case ast.Constant(value=str() | float()):
            parts = []
        case ast.Constant(value=int(number)) if number.bit_length() < 1000:
            parts = []
        case ast.Name(id=name) if name == parameter:
            parts = []
        case ast.List(elts=parts) | ast.Tuple(elts=parts) | ast.BoolOp(values=parts):
            pass
        case ast.UnaryOp(op=ast.Not() | ast.USub() | ast.UAdd(), operand=operand):
            parts = [operand]
        case ast.BinOp(left=left, op=kind, right=right) if type(kind) in _ARITHMETIC:
            parts = [left, right]
        case ast.Compare(ops=kinds) if all(type(kind) in _COMPARISONS for kind in kinds):
            parts = [node.left, *node.comparators]
        case ast.IfExp():
            parts = [node.test, node.body, node.orelse]
        case ast.Subscript(value=owner, slice=ast.Constant(value=str())):
            parts = [owner]
        case ast.Call(func=ast.Attribute(value=owner, attr="values"), args=[], keywords=[]):
            parts = [owner]
        case ast.Call(
            func=ast.Name(id="abs" | "bool" | "len" | "min" | "max" | "sum"), keywords=[]
        ):
            parts = node.args
        case _:
            raise CriterionError(f"`{ast.unparse(node)}` is not allowed; it may use {_SUBSET}")
    for part in parts:
        _check(part, parameter)


def _is_test(node: ast.expr) -> bool:
    match node:
        case ast.Compare() | ast.UnaryOp(op=ast.Not()) | ast.Constant(value=bool()):
            return True
        case ast.Call(func=ast.Name(id="bool")):
            return True
        case ast.BoolOp(values=parts):
            return all(map(_is_test, parts))
        case ast.IfExp(body=body, orelse=orelse):
            return _is_test(body) and _is_test(orelse)
    return False


def _choose(test: Any, if_true: Any, if_false: Any) -> Any:
    return np.where(np.isnan(test), np.nan, np.where(test, if_true, if_false))


def _and(left: Any, right: Any) -> Any:
    return _choose(left, right, left)


def _or(left: Any, right: Any) -> Any:
    return _choose(left, left, right)


def _compare(kind: ast.cmpop, left: Any, right: Any) -> Any:
    return np.where(np.isnan(left) | np.isnan(right), np.nan, _COMPARISONS[type(kind)](left, right))
