"""Arithmetic over columns. A formula is data: it has no way to reach an attribute, a module or another function."""

import ast
import functools
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import simpleeval

from offline_rl.core.errors import DataError


def _vocabulary(library: Any) -> tuple[dict[Any, Any], dict[str, Any]]:
    """The operators and the functions, for the arrays of NumPy or of torch."""
    operators: dict[Any, Any] = {
        **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv},
        **{ast.Pow: operator.pow, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod},
        **{ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Eq: operator.eq, ast.NotEq: operator.ne},
        **{ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge},
        **{ast.And: library.logical_and, ast.Or: library.logical_or, ast.Not: lambda x: 1.0 * library.logical_not(x)},
    }
    return operators, {
        "abs": lambda x: abs(x),
        "min": lambda a, b, *more: functools.reduce(library.minimum, more, library.minimum(a, b)),
        "max": lambda a, b, *more: functools.reduce(library.maximum, more, library.maximum(a, b)),
    }


_OPERATORS, _FUNCTIONS = _vocabulary(np)
_SYNTAX = (ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.Call, ast.Name, ast.Load, ast.Constant, *_OPERATORS)
_ADVICE = "It may hold numbers, + - * / ** %, comparisons, and, or, not, {}, and names in `backticks`"


def label_key(label: str) -> str:
    """`ON` and `On` are one label. Single letters may be keys or codes, whose case matters."""
    return label.casefold() if len(label) > 1 else label


_label_keys = np.frompyfunc(lambda cell: label_key(cell) if isinstance(cell, str) else cell, 1, 1)


class Formula:
    """Reads `text`, which the user gave to `flag`. `functions` add to abs, min and max, or replace them."""

    def __init__(
        self, text: str, flag: str = "--reward", functions: Mapping[str, Callable[..., Any]] | None = None
    ) -> None:
        self.text, self._flag, self._functions, quoted = text, flag, dict(functions or {}), dict[str, str]()
        allowed = _FUNCTIONS | self._functions
        advice = _ADVICE.format(", ".join(allowed))
        plain = re.sub(r"`([^`]+)`", lambda name: quoted.setdefault(name[1], f"_quoted_{len(quoted)}_"), text)
        try:
            self._tree = ast.parse(" ".join(plain.strip().splitlines()), mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise self._refused(f"it is not a formula. {advice}") from None
        nodes = list(ast.walk(self._tree))
        called = [node.func for node in nodes if isinstance(node, ast.Call)]
        if not all(isinstance(node, _SYNTAX) for node in nodes) or not {*map(ast.unparse, called)} <= {*allowed}:
            raise self._refused(f"it holds something that is not allowed. {advice}")
        originals = {variable: name for name, variable in quoted.items()}
        variables = (node.id for node in nodes if isinstance(node, ast.Name) and node not in called)
        self._columns = {variable: originals.get(variable, variable) for variable in variables}
        self.names = list(self._columns.values())
        """Of the columns that it reads."""
        self.is_continuous = not any(
            isinstance(node, ast.Compare | ast.BoolOp | ast.Not | ast.FloorDiv) for node in nodes
        )

    def __call__(self, columns: Mapping[str, np.ndarray], rows: int) -> np.ndarray:
        given = {name: x if (x := columns[name]).dtype == object else x.astype(np.float64) for name in self.names}
        return np.broadcast_to(self.evaluate(given, np), rows).copy()

    def evaluate(self, columns: Mapping[str, Any], library: Any) -> Any:
        """Over arrays of `library`, which is NumPy or torch."""
        evaluator = _OverColumns(*_vocabulary(library), {key: columns[name] for key, name in self._columns.items()})
        evaluator.library = library
        evaluator.functions |= self._functions
        try:
            with np.errstate(all="ignore"):
                result = evaluator.eval(self.text, self._tree)
            return np.asarray(result, np.float64) if library is np else result
        except (TypeError, ValueError, OverflowError, RecursionError, simpleeval.InvalidExpression):
            raise self._refused(
                "it cannot be worked out. Text can only be compared with text, as in Mode == 'AUTO', "
                "and a function may have too few values or too many"
            ) from None

    def _refused(self, reason: str) -> DataError:
        return DataError(f"{self._flag} {self.text[:200]}: {reason}.")


class _OverColumns(simpleeval.SimpleEval):
    """Python asks a whole column whether it is true. Here each row has its own answer, which is 0 or 1."""

    library: Any

    def _eval_constant(self, node: ast.Constant) -> Any:
        return np.array(node.value, object) if isinstance(node.value, str) else self.library.asarray(float(node.value))  # type: ignore[arg-type]

    def _eval_boolop(self, node: ast.BoolOp) -> Any:
        return 1.0 * functools.reduce(self.operators[type(node.op)], map(self._eval, node.values))

    def _eval_compare(self, node: ast.Compare) -> Any:
        sides = [self._eval(side) for side in (node.left, *node.comparators)]
        if len({side.dtype == object for side in sides}) > 1:
            raise TypeError
        sides = [np.asarray(_label_keys(side), object) if side.dtype == object else side for side in sides]
        answers = (self.operators[type(op)](left, right) for op, left, right in zip(node.ops, sides, sides[1:]))
        return 1.0 * functools.reduce(self.library.logical_and, answers)
