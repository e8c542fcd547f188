"""Python objects named as `module:name`. Only the user's arguments and a run's config come through here."""

import functools
import hashlib
import importlib
import inspect
import re
import sys
from pathlib import Path
from typing import Any

from offline_rl.core.errors import OfflineRLError, suggestion, summary

# Objects that cannot be imported (those of a notebook or a function) stay reachable in this process.
named_here: dict[str, Any] = {}


def import_module(name: str) -> Any:
    """Import a module from the installed packages or from the working directory."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        return importlib.import_module(name)
    except Exception as error:
        raise OfflineRLError(
            f"Cannot import '{name}' ({summary(error)}). "
            "It must be installed, on PYTHONPATH or in the working directory."
        ) from error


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
    module = import_module(module_name)
    try:
        return functools.reduce(getattr, path.split("."), module)
    except AttributeError:
        hint = suggestion(path, dir(module)) or " Move its definition to the top level of a module."
        raise OfflineRLError(f"The module '{module_name}' has no '{path}'.{hint}") from None


def name_of(thing: Any) -> str:
    """The `module:name` under which `resolve` finds `thing`."""
    if isinstance(thing, str):
        return thing
    module = getattr(thing, "__module__", type(thing).__module__)
    name = f"{module}:{getattr(thing, '__qualname__', type(thing).__qualname__)}"
    is_bound = inspect.ismethod(thing) and not isinstance(thing.__self__, type)
    if "<" in name or is_bound or not hasattr(thing, "__qualname__"):  # these share their names with others
        name = f"{name}@{id(thing):x}"
    script = getattr(sys.modules["__main__"], "__file__", None)
    if module == "__main__" and script:  # other processes know the script by its file name
        name = name.replace("__main__", Path(script).stem, 1)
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
