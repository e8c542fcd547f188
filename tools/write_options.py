"""Write docs/options.md from the configs' fields and docstrings."""

import json
from pathlib import Path

from offline_rl.algorithms import ALGORITHMS
from offline_rl.algorithms.sources import OwnPolicyConfig
from offline_rl.core.options import Options, dotted

PAGE = Path(__file__).parent.parent / "docs/options.md"
INTRODUCTION = """\
# Options

Set an option with `--set KEY=VALUE`, in a TOML file given to `--config`, or in `options=` from Python. An unknown key
is an error, and one that can have no effect in your run gets a warning.

These are the defaults of the plain algorithms. A few follow the spaces, the units and the step budget, and a
[recipe](training.md#recipes) sets others. `train --explain` lists those for your run, each with its reason.
"""
BY_THE_TASK = {
    **dict.fromkeys(("report_interval", "evaluation_interval"), "by the steps"),
    **dict.fromkeys(("reward_scale", "target_entropy", "evaluation_share"), "by the task"),
}
SECTIONS = {
    "model": "Model",
    "imitation": "Imitation",
    "hindsight": "Hindsight",
    "exploration_config": "Exploration",
    "replay_buffer_config": "Replay",
}


def described(config, prefix=""):
    for name, field in config.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Options):
            yield from described(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + (field.alias or name), field.description


def recipes():
    rows = (
        f"| `{name}` | `{recipe.name}` | {recipe.when.__doc__} |\n"
        for name, kind in ALGORITHMS.items()
        for recipe in kind.Config.recipes
    )
    heading = "## Recipes\n\nA run takes its algorithm's first recipe whose test holds, and otherwise `none`."
    return f"\n{heading}\n\n| Algorithm | Recipe | It is chosen if |\n|---|---|---|\n{''.join(rows)}"


def page():
    configs = {name: kind.Config() for name, kind in ALGORITHMS.items()}
    configs["own policy"] = OwnPolicyConfig()
    rows = {}
    for name, config in configs.items():
        values = dotted(config.as_dict())
        for key, text in described(type(config)):
            default = BY_THE_TASK.get(key, f"`{json.dumps(values.get(key, {}))}`")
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
    return INTRODUCTION + "".join(tables) + recipes()


if __name__ == "__main__":
    PAGE.write_text(page())
