"""Python objects named as `module:name`. Only the user's arguments and a run's config come through here."""

import functools
import importlib
import sys
from pathlib import Path
from typing import Any

from offline_rl.errors import OfflineRLError, suggestion, summary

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
    if "<" in name or not hasattr(thing, "__qualname__"):  # lambdas, locals and partials share names
        name = f"{name}@{id(thing):x}"
    script = getattr(sys.modules["__main__"], "__file__", None)
    if module == "__main__" and script:  # other processes know the script by its file name
        name = name.replace("__main__", Path(script).stem, 1)
    named_here[name] = thing
    return name


def optional(module: str, extra: str) -> Any:
    """A library that only an extra installs."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise OfflineRLError(
            f"This needs {module}. Install offline-rl with its '{extra}' extra: pip install '.[{extra}]'."
        ) from None
