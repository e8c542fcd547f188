"""Write docs/options.md from the configs' fields and docstrings."""

import json
from pathlib import Path

from gymnasium.spaces import Box

from offline_rl.algorithms import ALGORITHMS
from offline_rl.algorithms.config import Task
from offline_rl.algorithms.own_policy import OwnPolicyConfig
from offline_rl.core.options import Options, dotted

PAGE = Path(__file__).parent.parent / "docs/options.md"
INTRODUCTION = """\
# Options

Set an option with `--set KEY=VALUE`, in a TOML file given to `--config`, or in `options=` from Python. An unknown key
is an error, and one that can have no effect in your run gets a warning.

The defaults here are those of a 100,000-step run with Box actions and no demonstrations. Some follow the step budget,
the spaces and [the demonstrations](demonstrations.md); a run's `config.toml` holds the values that it used.
"""
SECTIONS = {
    "model": "Model",
    "imitation": "Imitation",
    "exploration_config": "Exploration",
    "replay_buffer_config": "Replay",
}


def described(config, prefix=""):
    for name, field in config.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Options):
            yield from described(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + (field.alias or name), field.description


def page():
    task = Task(Box(-1, 1, (3,)), Box(-1, 1, (1,)), 100_000)
    configs = {name: kind.Config.build(kind.defaults(task)) for name, kind in ALGORITHMS.items()}
    configs["own policy"] = OwnPolicyConfig()
    rows = {}
    for name, config in configs.items():
        values = dotted(config.as_dict())
        for key, text in described(type(config)):
            default = "by the steps" if key.endswith("_interval") else f"`{json.dumps(values.get(key, {}))}`"
            rows.setdefault((key, text), {}).setdefault(default, []).append(name)
    sections = {}
    for (key, text), defaults in rows.items():
        users = [name for name in configs if any(name in names for names in defaults.values())]
        title = SECTIONS.get(key.partition(".")[0]) or ("Every run" if len(users) >= len(ALGORITHMS) else "Algorithms")
        named = len(defaults) > 1 or title == "Algorithms"
        cell = "; ".join(default + f" ({', '.join(names)})" * named for default, names in defaults.items())
        sections.setdefault(title, []).append(f"| `{key}` | {text.replace('|', chr(92) + '|')} | {cell} |\n")
    tables = (
        f"\n## {title}\n\n| Key | Meaning | Default |\n|---|---|---|\n{''.join(lines)}"
        for title, lines in sections.items()
    )
    return INTRODUCTION + "".join(tables)


if __name__ == "__main__":
    PAGE.write_text(page())
