"""Python objects named as `module:name`. Only the user's arguments and a run's config come through here."""

import functools
import hashlib
import importlib
import importlib.util
import inspect
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from offline_rl.core import scripts
from offline_rl.core.errors import OfflineRLError, suggestion, summary

# Objects that cannot be imported (those of a notebook or a function) stay reachable in this process.
named_here: dict[str, Any] = {}

parent_script: str | None = None
"""In a worker, the name under which its parent's script could be imported."""
_importing: list[str] = []


def script_name() -> str | None:
    """The same for this process. A notebook has none."""
    main = sys.modules["__main__"]
    if spec := getattr(main, "__spec__", None):
        return spec.name
    return Path(file).stem if (file := getattr(main, "__file__", None)) else None


def loaded(name: str) -> ModuleType | None:
    """The module, if it takes no import to get it. The running script answers to its own name."""
    return sys.modules.get(name) or (sys.modules["__main__"] if name.removesuffix(".py") == script_name() else None)


def import_module(name: str, wanted: str | None = None) -> Any:
    """Import a module from the installed packages or from the working directory.

    Of a script, which is written `name.py` or would train when imported, only what `wanted` needs is defined.
    """
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    if name not in sys.modules and (main := loaded(name)):
        return main
    _importing.append(name)
    try:
        spec = None if name in sys.modules else importlib.util.find_spec(name.removesuffix(".py"))
        source = Path(spec.origin) if spec and spec.origin and spec.origin.endswith(".py") else None
        if not (spec and source and (name.endswith(".py") or name == parent_script or scripts.does_work(source))):
            return importlib.import_module(name)
        if not wanted:
            raise OfflineRLError("it is a script, and __main__ is not run again. Register the id in a module")
        module = importlib.util.module_from_spec(spec)
        module.__name__ = f"{spec.name}.py"
        scripts.definitions_for(wanted, source, module)
        return module
    except Exception as error:
        where = " It must be installed, on PYTHONPATH or in the working directory." * isinstance(error, ImportError)
        raise OfflineRLError(f"Cannot import '{name}' ({summary(error).rstrip('.')}).{where}") from error
    finally:
        _importing.pop()


def refuse_while_importing(work: str) -> None:
    """A script that is named like a module must not do its work again, and replace what it wrote."""
    if _importing:
        name = _importing[-1].removesuffix(".py")
        raise OfflineRLError(
            f"it would {work} when imported. Put that under `if __name__ == '__main__':`, or write {name}.py:NAME"
        )


def resolve(name: Any) -> Any:
    """The object that `module:name` stands for. Anything but a string is already the object."""
    if not isinstance(name, str):
        return name
    if name in named_here:
        return named_here[name]
    if "@" in name:
        raise OfflineRLError(
            f"'{name.partition('@')[0]}' existed only in the program that made the run. For an environment, name "
            "one with --env. Define a model or a policy at the top level of a module."
        )
    module_name, _, path = name.partition(":")
    if not path:
        raise OfflineRLError(f"'{name}' does not name a Python object. Write it as module:name.")
    module = import_module(module_name, path.partition(".")[0])
    try:
        thing = functools.reduce(getattr, path.split("."), module)
    except AttributeError:
        hint = suggestion(path, dir(module)) or " Move its definition to the top level of a module."
        raise OfflineRLError(f"The module '{module_name}' has no '{path}'.{hint}") from None
    if module is not sys.modules.get(module_name):  # a script's, which workers get by value
        named_here[name] = thing
    return thing


def name_of(thing: Any) -> str:
    """The `module:name` under which `resolve` finds `thing`."""
    if isinstance(thing, str):
        return thing
    module = getattr(thing, "__module__", type(thing).__module__)
    name = f"{module}:{getattr(thing, '__qualname__', type(thing).__qualname__)}"
    is_bound = inspect.ismethod(thing) and not isinstance(thing.__self__, type)
    if "<" in name or is_bound or not hasattr(thing, "__qualname__"):  # these share their names with others
        name = f"{name}@{id(thing):x}"
    if module == "__main__" and (script := script_name()):  # other processes know the script by its file name
        name = name.replace("__main__", f"{script}.py", 1)
    named_here[name] = thing
    return name


def digest(name: str) -> str | None:
    """A fingerprint of the code and arguments of a lambda, a partial or the like, whose name says too little."""
    if "@" not in name or name not in named_here:
        return None
    return hashlib.sha256(re.sub("0x[0-9a-f]+", "", repr(_contents(named_here[name]))).encode()).hexdigest()[:16]


def _contents(thing: Any, depth: int = 4) -> Any:
    parts: list[Any]
    if isinstance(thing, functools.partial):
        parts = [thing.func, *thing.args, *sorted(thing.keywords), *(x for _, x in sorted(thing.keywords.items()))]
    elif inspect.ismethod(thing):
        parts = [thing.__qualname__, thing.__self__]
    elif inspect.isfunction(thing) and "<" in thing.__qualname__:
        captured = inspect.getclosurevars(thing)
        constants = [x for x in thing.__code__.co_consts if not inspect.iscode(x)]
        parts = [constants, thing.__defaults__, *captured.nonlocals.values(), *captured.globals.values()]
    elif inspect.ismodule(thing):
        return thing.__name__
    elif type(thing).__repr__ is object.__repr__:
        parts = [type(thing), *getattr(thing, "__dict__", {}).values()]
    else:
        return thing
    return [_contents(part, depth - 1) for part in parts] if depth else None


def optional(module: str, extra: str) -> Any:
    """A library that only an extra installs."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise OfflineRLError(
            f"This needs {module}. Install offline-rl with its '{extra}' extra: pip install '.[{extra}]'."
        ) from None
