"""What a recipe is, and how a run chooses one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from offline_rl.algorithms.task import Task, always
from offline_rl.core.errors import OfflineRLError, suggestion

Test = Callable[[Task], Any]
Table = Mapping[str, tuple[Any, str]]
"""By dotted key: a value, or a function of the task that gives it, and the reason."""


class If(NamedTuple):
    test: Test
    table: "Table | Parts"


Parts = Sequence[Table | If]
"""Each overrides those before it."""


@dataclass(frozen=True)
class Recipe:
    """A named set of default options, each with its reason, and the condition under which a run uses it.

    List recipes in an algorithm's `Config.recipes`. A run uses the first one whose `when` holds, and `--explain` prints
    its options with their reasons.

    Args:
        name: The name that `--recipe` takes and `config.toml` records.
        when: A function of the `Task` that says whether to choose this recipe.
        options: A pair `(value, reason)` for each dotted key. The value may be a function of the `Task`.
        needs: A function of the `Task` that says whether `--recipe` may ask for this recipe. By default it always may.

    Example:
        ```python
        from offline_rl.algorithms import BC, Recipe

        options = {"observation_noise": (0.05, "Noise keeps the policy from overfitting to a few episodes.")}


        class SmoothBC(BC):
            class Config(BC.Config):
                recipes = (Recipe("few-episodes", lambda task: task.demos.episodes < 1000, options),)


        found = offline_rl.train(SmoothBC, demos="datasets/pendulum-noisy.parquet", steps=1000, explain=True)
        assert found["recipe"] == "few-episodes"
        ```
    """

    name: str
    when: Test
    options: Table | Parts
    needs: Test = always


NONE = Recipe("none", always, {})


def choose(recipes: Sequence[Recipe], task: Task) -> Recipe:
    if task.recipe is None:
        return next((recipe for recipe in recipes if recipe.when(task)), NONE)
    recipe = named(recipes, task.recipe)
    if not recipe.needs(task):
        able = ", ".join(each.name for each in (*recipes, NONE) if each.needs(task))
        condition = recipe.needs.__doc__ or "its test `needs` holds"
        raise OfflineRLError(f"The recipe '{recipe.name}' applies only if {condition}. These apply here: {able}.")
    return recipe


def named(recipes: Sequence[Recipe], name: str) -> Recipe:
    known = {recipe.name: recipe for recipe in (*recipes, NONE)}
    if name not in known:
        raise OfflineRLError(f"Unknown recipe '{name}'.{suggestion(name, known)} Choose from {', '.join(known)}.")
    return known[name]


def worked_out(options: Table | Parts, task: Task) -> dict[str, tuple[Any, str]]:
    """Each option's value for this task, and the reason."""
    rows = _rows(options, task)
    for key, row in rows.items():
        if not (isinstance(row, tuple) and len(row) == 2 and isinstance(row[1], str)):
            raise OfflineRLError(f"A recipe gives '{key}' as {row!r}. Write it as (value, 'the reason').")
    return {key: (value(task) if callable(value) else value, reason) for key, (value, reason) in rows.items()}


def _rows(options: Table | Parts, task: Task) -> dict[str, tuple[Any, str]]:
    rows: dict[str, tuple[Any, str]] = {}
    for part in [options] if isinstance(options, Mapping) else options:
        rows |= (_rows(part.table, task) if part.test(task) else {}) if isinstance(part, If) else part
    return rows
