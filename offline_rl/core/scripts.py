"""Taking one definition from a user's script, whose top level may train, record or delete and is never run again."""

import ast
import symtable
import sys
from pathlib import Path
from types import ModuleType

from offline_rl.core.errors import OfflineRLError

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def definitions_for(name: str, path: Path, module: ModuleType) -> None:
    """Run in `module` the script's imports, and the definitions and constants that `name` depends on.

    An assignment that calls something counts as a constant only where a `__main__` guard sets the work apart.
    """
    statements = ast.parse(path.read_bytes(), path).body
    guards = list(filter(_is_guard, statements))
    kept = [each for each in statements if _only_imports(each)]
    fixed = {bound for each in kept for bound in _bound(each)}
    fixed |= {each.name for each in statements if isinstance(each, _DEFINITIONS)}
    needed = {name}
    while more := [each for each in statements if each not in kept and _changed(each, fixed) & needed]:
        for each in more:
            is_constant = guards and isinstance(each, ast.Assign | ast.AnnAssign)
            if each in guards or not (isinstance(each, _DEFINITIONS) or is_constant or not _calls(each)):
                raise OfflineRLError(
                    f"{name} was defined in the script {path.name}, as part of __main__, and depends on its line "
                    f"{each.lineno}, which is not run again. Move {name} to a module, and name that in config.toml."
                    + " Or put the script's work under `if __name__ == '__main__':`."
                    * (not guards)
                )
            needed |= _globals(symtable.symtable(ast.unparse(each), str(path), "exec"))
        kept += more
    program = ast.Module([each for each in statements if each in kept], [])
    sys.modules[module.__name__] = module  # where a dataclass looks for it
    try:
        exec(compile(program, path, "exec", dont_inherit=True), vars(module))
    finally:
        del sys.modules[module.__name__]  # so that workers get its definitions by value


def does_work(path: Path) -> bool:
    """Whether importing the file would train or record, by itself or through its own functions."""
    statements = ast.parse(path.read_bytes(), path).body
    functions = {each.name: each for each in statements if isinstance(each, ast.FunctionDef)}
    calls = [call for each in statements if not _is_guard(each) for call in _calls(each)]
    for call in calls:
        name = ast.unparse(call.func)
        if name.rpartition(".")[2] in ("train", "Trainer", "record") and {"out", None} & {x.arg for x in call.keywords}:
            return True
        if function := functions.pop(name, None):
            calls += [inner for each in function.body for inner in _calls(each)]
    return False


def _is_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__name__" in _names(statement.test)


def _only_imports(statement: ast.stmt) -> bool:
    return not isinstance(statement, (*_DEFINITIONS, ast.If)) and not _calls(statement) and bool(_bound(statement))


def _bound(statement: ast.stmt) -> set[str]:
    """The names that its imports bind."""
    return {(x.asname or x.name).partition(".")[0] for x in ast.walk(statement) if isinstance(x, ast.alias)}


def _calls(node: ast.AST) -> list[ast.Call]:
    """Those that are made when it runs."""
    if isinstance(node, ast.Lambda | ast.FunctionDef):
        return []
    inner = [call for child in ast.iter_child_nodes(node) for call in _calls(child)]
    return [node, *inner] if isinstance(node, ast.Call) else inner


def _names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _changed(statement: ast.stmt, fixed: set[str]) -> set[str]:
    """The names that it assigns to or into, and the variables whose methods it calls for their effect."""
    if isinstance(statement, _DEFINITIONS):
        return {statement.name}
    changed = _bound(statement)
    for node in ast.walk(statement):
        if isinstance(node, _DEFINITIONS):
            changed.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            changed |= _names(getattr(node, "value", node))
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            changed |= _names(node.value.func) - fixed
    return changed


def _globals(table: symtable.SymbolTable) -> set[str]:
    own = {each.get_name() for each in table.get_symbols() if each.is_global() and each.is_referenced()}
    return own.union(*map(_globals, table.get_children()))
