"""Write docs/options.md from the configs' fields and docstrings."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from offline_rl.algorithms import ALGORITHMS
from offline_rl.algorithms.sources import OwnPolicyConfig
from offline_rl.core.options import Options, dotted

PAGE = Path(__file__).parent.parent / "docs/options.md"
INTRODUCTION = """\
# Options

This page lists every option of `train`, with its default and its meaning. Options set the hyperparameters, the
networks and the evaluation of a training run.

Set an option with `--set KEY=VALUE`, in a TOML file that you give to `--config`, or with `options=` in Python:

```sh
offline-rl train ppo --env CartPole-v1 --steps 20000 --explain --set lr=3e-4 --set 'model.fcnet_hiddens=[128,128]'
```

- Values are written in TOML. In a shell, put single quotes around an assignment that has brackets or quotes.
- An unknown key is an error. An option that can have no effect in your run gives a warning.
- The tables show the defaults of the plain algorithms. A run changes some of them to fit its spaces, rewards and
  length, and its [recipe](#recipes) changes others. `train --explain` prints each such option with the reason, and
  does not train.
- In intervals and schedules, a step is the unit of `--steps`: an environment step for an online algorithm, and a
  gradient update for an offline one.
- A schedule is a list `[[step, value], ...]`. The value is interpolated linearly between the points, and is constant
  before the first and after the last.
"""
RECIPES = """
## Recipes

A [recipe](training.md#recipes) is a named set of defaults for a kind of task. A run uses the first recipe of its
algorithm whose condition holds. If none holds, it uses `none`, which is the plain algorithm. `--recipe NAME` overrides
the choice.

| Algorithm | Recipe | It is chosen if |
|---|---|---|
"""
OWN_POLICY = "own policy"
CONFIGS = {**{name: kind.Config() for name, kind in ALGORITHMS.items()}, OWN_POLICY: OwnPolicyConfig()}
FAMILIES = {
    "PPO and A3C": ("ppo", "a3c"),
    "DDPG, TD3 and SAC": ("ddpg", "td3", "sac"),
    "DQN": ("dqn",),
    "Behaviour cloning and flow": ("bc", "flow"),
    "MARWIL": ("marwil",),
    "TD3+BC, IQL and CQL": ("td3bc", "iql", "cql"),
    "World": ("world",),
    "Your own policy class": (OWN_POLICY,),
}
TABLES = {
    "model": "Model",
    "imitation": "Imitation",
    "hindsight": "Hindsight",
    "replay_buffer_config": "Replay",
    "exploration_config": "Exploration",
}
CHOSEN_BY_THE_RUN = {
    "report_interval",
    "evaluation_interval",
    "evaluation_share",
    "imitation.ending",
    "reward_scale",
    "target_entropy",
}


def described(config, prefix=""):
    """Each dotted key with its description, on one line."""
    for name, field in config.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Options):
            yield from described(field.annotation, f"{prefix}{name}.")
            continue
        text = " ".join(field.description.split()).replace("|", "\\|")
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        if not all(f"`{choice}`" in text for choice in choices):
            text += f" The choices are {listed(choices)}."
        yield prefix + (field.alias or name), text


def listed(names):
    *others, last = (f"`{name}`" for name in names)
    return f"{', '.join(others)} and {last}" if others else last


def rows(is_wanted, names):
    """For each wanted option of these algorithms: its defaults, each with the algorithms that have it."""
    found = {}
    for name in names:
        values = dotted(CONFIGS[name].as_dict())
        for key, text in described(type(CONFIGS[name])):
            default = "automatic" if key in CHOSEN_BY_THE_RUN else f"`{json.dumps(values.get(key, {}))}`"
            if is_wanted(key):
                found.setdefault((key, text), {}).setdefault(default, []).append(name)
    return found


def default_cell(defaults, everyone):
    """It names algorithms where they differ, or where only some have the option."""
    by_use = sorted(defaults, key=lambda default: len(defaults[default]))
    lines = [f"{default} ({', '.join(defaults[default])})" for default in by_use]
    if sum(map(len, defaults.values())) == len(everyone) and (len(by_use) == 1 or len(defaults[by_use[-1]]) > 3):
        lines[-1] = by_use[-1] + " (others)" * (len(by_use) > 1)
    return "<br>".join(lines)


def section(title, is_wanted, names=tuple(ALGORITHMS)):
    found = rows(is_wanted, names)
    users = [name for name in names if any(name in own for each in found.values() for own in each.values())]
    if users == [OWN_POLICY]:
        scope = "[a policy class that makes its own updates](policies.md)"
    else:
        scope = "every algorithm" if users == list(ALGORITHMS) else listed(users)
    is_partial = any(sum(map(len, defaults.values())) < len(users) for defaults in found.values())
    note = " Where the default names only some of them, only those have the option." * is_partial
    table = "".join(f"| `{key}` | {default_cell(x, users)} | {text} |\n" for (key, text), x in found.items())
    return (
        f"\n## {title}\n\nThese options apply to {scope}.{note}\n\n| Key | Default | Meaning |\n|---|---|---|\n{table}"
    )


def page():
    assert {name for names in FAMILIES.values() for name in names} == CONFIGS.keys(), "add it to FAMILIES"
    shared = set.intersection(*(set(kind.Config.dotted_keys()) for kind in ALGORITHMS.values()))
    text = INTRODUCTION + section("Every run", lambda key: "." not in key and key in shared)
    for title, names in FAMILIES.items():
        text += section(title, lambda key: "." not in key and key not in shared, names)
    for table, title in TABLES.items():
        text += section(title, lambda key, table=table: key.startswith(f"{table}."))
    recipes = ((name, recipe) for name, kind in ALGORITHMS.items() for recipe in kind.Config.recipes)
    return text + RECIPES + "".join(f"| `{name}` | `{x.name}` | {x.when.__doc__} |\n" for name, x in recipes)


if __name__ == "__main__":
    PAGE.write_text(page())
