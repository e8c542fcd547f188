"""Arrays and other structures as programs print them. They are parsed, and never evaluated."""

import ast
import contextlib
import math
import re
from typing import Any

from offline_rl.data.schema import objects

_WRAPPERS = r"array|tensor|u?int\d+|float\d+"
_WORDS = {"true": True, "false": False, "null": None, "nan": math.nan, "inf": math.inf, "infinity": math.inf}


def parse_printed(cell: str, max_depth: int) -> Any:
    """JSON, or what Python, NumPy or torch print for lists, tuples, dicts and arrays."""
    if "[" * (max_depth + 1) in cell:
        raise ValueError
    with contextlib.suppress(ValueError, RecursionError):
        return objects.parse_json(cell)
    gaps = r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|;|(?<=[\w.\])])\s+(?=[-+\w.\[(])"""  # NumPy prints no commas
    try:
        return _literal(ast.parse(re.sub(gaps, lambda found: found[1] or ",", cell), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError, LookupError):
        raise ValueError from None


def _literal(node: ast.AST | None) -> Any:
    match node:
        case ast.Constant(value=int() | float() | str() | None as value):
            return value
        case ast.List(items) | ast.Tuple(items):
            return [_literal(item) for item in items]
        case ast.Dict(keys, members):
            return dict(zip(map(_literal, keys), map(_literal, members)))
        case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
            return -_literal(operand) if isinstance(sign, ast.USub) else +_literal(operand)
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name), [content]) if re.fullmatch(_WRAPPERS, name):
            return _literal(content)
        case ast.Name(word) | ast.Attribute(attr=word):
            return _WORDS[word.lower().rstrip("_")]
    raise ValueError
