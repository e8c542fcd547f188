"""The recipes of `bc` and `flow`."""

from dataclasses import replace

from offline_rl.algorithms import task as tasks
from offline_rl.algorithms.recipes.common import RELATIVE_GOAL
from offline_rl.algorithms.recipes.recipe import If, Parts, Recipe

_PLAY: Parts = [
    {
        "hindsight.share": (
            1.0,
            "The data does not pursue its recorded goals, so each goal is replaced by one that was reached.",
        )
    },
    If(
        lambda t: t.is_teacher_random and t.given.get("hindsight.share", 1) != 1,
        {
            "logged_goal_weight": (
                0.0,
                "Random actions under their recorded goals would teach the policy to stand still.",
            )
        },
    ),
    RELATIVE_GOAL,
]
_SMOOTH = "Random actions are mostly noise, and a small, smooth network overfits less to it."
_RANDOM_PLAY: Parts = [
    {"model.fcnet_hiddens": ([64, 64], _SMOOTH), "model.fcnet_activation": ("tanh", _SMOOTH)},
    {"final_lr_fraction": (0.0, "A decaying learning rate averages out the noise of random actions.")},
    If(
        lambda t: not tasks.has_pictures(t),
        {"lr": (4e-3, "Near goals differ little from each other, and a lower rate is slow to tell them apart.")},
    ),
]
CLONING = (Recipe("play", tasks.clones_play, _PLAY, needs=tasks.has_goals),)
BC = (replace(CLONING[0], options=[*_PLAY, If(tasks.has_random_teacher, _RANDOM_PLAY)]),)
