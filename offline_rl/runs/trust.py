"""Whether the Python that a config names may be imported, and its cluster joined. `docs/runs.md` has the rule."""

import sys
import sysconfig
import tomllib
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import gymnasium

from offline_rl.core import imports, private
from offline_rl.core.errors import OfflineRLError
from offline_rl.core.options import dotted

Named = tuple[Any, Mapping[str, Any] | None]
"""A name that may be `module:name`, and the keywords that the config passes to it."""
MODEL_KEYS = ("model.custom_model", "model.pretrained_encoder")
_LIBRARIES = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"), Path(__file__).parents[1])


def model_names(options: Mapping[str, Any]) -> list[Named]:
    return [(value, None) for key, value in dotted(options).items() if key in MODEL_KEYS]


def all_names(settings: Mapping[str, Any], options: Mapping[str, Any]) -> list[Named]:
    envs = [(each.get("env"), each.get("env_args")) for each in (settings, *settings.get("demos_reading", ()))]
    return [(settings.get("algorithm"), options.get("policy_config")), *envs, *model_names(options)]


def remember(config: str) -> None:
    """That this user made it, if it names any Python or a cluster."""
    options = tomllib.loads(config)
    if "ray" in options["run"] or any(":" in str(name) for name, _ in all_names(options["run"], options)):
        private.remember("configs", config.encode())


def is_own(config: Path) -> bool:
    """Whether this user made that very config on this machine, and `remember` had a reason to note it."""
    return private.is_remembered("configs", config.read_bytes())


def require(config: Path, names: Iterable[Named], named_by_user: Collection[Any] = ()) -> None:
    """Refuse unless this user made the config, or each of `names` is of a module that they named or imported."""
    modules = {name.partition(":")[0] for name in named_by_user if isinstance(name, str) and ":" in name}
    foreign = [
        name
        for name, keywords in names
        if isinstance(name, str) and ":" in name and "@" not in name and name not in imports.named_here
        if name.partition(":")[0] not in modules and not _is_imported(name, bool(keywords))
    ]
    if foreign and not is_own(config):
        raise OfflineRLError(
            f"{config} names {' and '.join(dict.fromkeys(foreign))}, which would run Python code, and you did not "
            "make this config on this machine. If you trust it, add --trust (trust=True in Python)."
        )


def _is_imported(name: str, has_keywords: bool) -> bool:
    """Python and its libraries are imported too, and os:system must not pass for an environment."""
    module_name, _, path = name.partition(":")
    if (thing := imports.loaded(module_name)) is None:
        return False
    if path in gymnasium.registry or "-" in path:
        return True
    for part in path.split("."):
        thing = getattr(thing, "__dict__", {}).get(part)
    if isinstance(thing, type) and (issubclass(thing, gymnasium.Env) or hasattr(thing, "compute_actions")):
        return True
    home = getattr(thing, "__module__", None) or "builtins"
    if home.partition(".")[0] in sys.stdlib_module_names - {"__main__"}:
        return False
    file = Path(getattr(sys.modules.get(home), "__file__", None) or "")
    return not (has_keywords and any(file.is_relative_to(str(folder)) for folder in _LIBRARIES))
