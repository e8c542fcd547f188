"""Arithmetic over columns. A formula is data: it has no way to reach an attribute, a module or another function."""

import ast
import functools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import simpleeval

from offline_rl.core.errors import DataError

_FUNCTIONS = {
    "abs": lambda x: np.abs(x),
    "min": lambda a, b, *more: functools.reduce(np.minimum, more, np.minimum(a, b)),
    "max": lambda a, b, *more: functools.reduce(np.maximum, more, np.maximum(a, b)),
}
_OPERATORS: dict[Any, Any] = {
    **{ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply, ast.Div: np.divide, ast.Pow: np.power},
    **{ast.FloorDiv: np.floor_divide, ast.Mod: np.mod, ast.USub: np.negative, ast.UAdd: np.positive},
    **{ast.Lt: np.less, ast.LtE: np.less_equal, ast.Gt: np.greater, ast.GtE: np.greater_equal},
    **{ast.Eq: np.equal, ast.NotEq: np.not_equal, ast.Not: lambda x: 1.0 * np.logical_not(x)},
    **{ast.And: np.logical_and, ast.Or: np.logical_or},
}
_SYNTAX = (ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.Call, ast.Name, ast.Load, ast.Constant, *_OPERATORS)
_ADVICE = "It may hold numbers, + - * / ** %, comparisons, and, or, not, abs, min, max, and names in `backticks`"


def label_key(label: str) -> str:
    """`ON` and `On` are one label. Single letters may be keys or codes, whose case matters."""
    return label.casefold() if len(label) > 1 else label


_label_keys = np.frompyfunc(lambda cell: label_key(cell) if isinstance(cell, str) else cell, 1, 1)


class Formula:
    def __init__(self, text: str) -> None:
        self.text, quoted = text, dict[str, str]()
        plain = re.sub(r"`([^`]+)`", lambda name: quoted.setdefault(name[1], f"_quoted_{len(quoted)}_"), text)
        try:
            self._tree = ast.parse(" ".join(plain.strip().splitlines()), mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise self._refused(f"it is not a formula. {_ADVICE}") from None
        nodes = list(ast.walk(self._tree))
        called = [node.func for node in nodes if isinstance(node, ast.Call)]
        if not all(isinstance(node, _SYNTAX) for node in nodes) or not {*map(ast.unparse, called)} <= {*_FUNCTIONS}:
            raise self._refused(f"it holds something that is not allowed. {_ADVICE}")
        originals = {variable: name for name, variable in quoted.items()}
        variables = (node.id for node in nodes if isinstance(node, ast.Name) and node not in called)
        self._columns = {variable: originals.get(variable, variable) for variable in variables}
        self.names = list(self._columns.values())
        """Of the columns that it reads."""

    def __call__(self, columns: Mapping[str, np.ndarray], rows: int) -> np.ndarray:
        given = {variable: columns[name] for variable, name in self._columns.items()}
        variables = {variable: x if x.dtype == object else x.astype(np.float64) for variable, x in given.items()}
        try:
            with np.errstate(all="ignore"):
                result = _OverColumns(_OPERATORS, _FUNCTIONS, variables).eval(self.text, self._tree)
            return np.broadcast_to(np.asarray(result, np.float64), rows).copy()
        except (TypeError, ValueError, OverflowError, RecursionError, simpleeval.InvalidExpression):
            raise self._refused(
                "it cannot be worked out. Text can only be compared with text, as in Mode == 'AUTO'; "
                "abs takes one value, and min and max two or more"
            ) from None

    def _refused(self, reason: str) -> DataError:
        return DataError(f"--reward {self.text[:200]}: {reason}.")


class _OverColumns(simpleeval.SimpleEval):
    """Python asks a whole column whether it is true. Here each row has its own answer, which is 0 or 1."""

    def _eval_constant(self, node: ast.Constant) -> Any:
        return np.array(node.value, object) if isinstance(node.value, str) else np.float64(float(node.value))  # type: ignore[arg-type]

    def _eval_boolop(self, node: ast.BoolOp) -> Any:
        return 1.0 * functools.reduce(self.operators[type(node.op)], map(self._eval, node.values))

    def _eval_compare(self, node: ast.Compare) -> Any:
        sides = [self._eval(side) for side in (node.left, *node.comparators)]
        if len({side.dtype == object for side in sides}) > 1:
            raise TypeError
        sides = [np.asarray(_label_keys(side), object) if side.dtype == object else side for side in sides]
        answers = (self.operators[type(op)](left, right) for op, left, right in zip(node.ops, sides, sides[1:]))
        return 1.0 * functools.reduce(np.logical_and, answers)
