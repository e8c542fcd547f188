"""The recipes of the algorithms that learn from logs alone."""

from collections.abc import Callable

import numpy as np

from offline_rl.algorithms import task as tasks
from offline_rl.algorithms.recipes.common import LOGS_FITTED
from offline_rl.algorithms.recipes.recipe import If, Parts, Recipe
from offline_rl.algorithms.recipes.replay import GOALS, SCALED
from offline_rl.algorithms.task import Task, always
from offline_rl.core import spaces
from offline_rl.readers.demonstrations import sample


def _values_from_logs(scale: Callable[[Task], float], reason: str) -> Parts:
    discrete = {
        "model.squash_actions": (False, "Squashing with tanh does not apply to Discrete actions."),
        "initial_value": (
            lambda t: tasks.usual_value(t, scale(t)),
            "This is the value of the mean logged reward. Starting far above it would make rare actions look best.",
        ),
    }
    return [*LOGS_FITTED, {"reward_scale": (scale, reason)}, If(tasks.is_discrete, discrete)]


OFFLINE_FITTED = _values_from_logs(tasks.reward_scale, SCALED.format(1))
CQL_FITTED = _values_from_logs(
    tasks.scale_of_returns,
    "Returns are scaled to differ by 1 or more, because CQL's penalty hides smaller differences.",
)
_WINDOW = {
    "n_step": (
        lambda t: min(1 + round(8 * t.action_correlation), 5),
        "Multi-step returns propagate delayed rewards faster. They are shorter if the logged actions are noisy.",
    )
}
_EDGES = {
    "edge_penalty": (
        2.0,
        "If rewards are highest at the edge of the logged states, the policy must not go beyond that edge.",
    )
}
_DISTANT_OUTCOMES = Recipe("distant-outcomes", tasks.has_distant_outcomes, _WINDOW)
_LOGGED_GOALS = Recipe("goals", tasks.relabels_goals, [_WINDOW, *GOALS], needs=tasks.relabels_goals)
TD3BC = (
    _LOGGED_GOALS,
    _DISTANT_OUTCOMES,
    Recipe(
        "steady-process",
        always,
        {"n_step": (1, "Multi-step returns would mix the effect of one action with that of the following ones.")},
    ),
)
IQL = (
    _LOGGED_GOALS,
    _DISTANT_OUTCOMES,
    Recipe("steady-process", always, [_WINDOW, If(lambda t: not t.given.get("model.lstm_use_prev_reward"), _EDGES)]),
)
_CLONE_FIRST = {
    "bc_iters": (
        lambda t: t.steps // 10,
        "The policy imitates the logs for the first tenth of the run, while the critics are inaccurate.",
    )
}
CQL = (Recipe("conservative", always, [_WINDOW, If(lambda t: t.dimensions, _CLONE_FIRST)]),)

_TABLE: Parts = [
    {"tabular": (True, "With few states, the logged transition frequencies are an exact model.")},
    If(
        lambda t: t.has_numbered_states,
        {
            "model.post_fcnet_hiddens": (
                [],
                "For Discrete observations, a policy without hidden layers is itself a table.",
            )
        },
    ),
    If(
        lambda t: not t.has_numbered_states,
        {
            "model.post_fcnet_hiddens": (
                [128, 128],
                "The network has to be large enough to reproduce the tabular policy.",
            )
        },
    ),
]


def _rollout_length(task: Task) -> int:
    longest = 60 if task.demos is None else int(sample(task.demos).lengths.max())
    return min(round(2 / max(1 - task.given.get("gamma", 0.99), 1e-3)), longest, 60)


def _rate_for_inputs(task: Task) -> float:
    inputs = spaces.flat_size(task.observation_space) * task.window.length
    return round(float(np.clip(0.01 / inputs**0.5, 1e-3, 4e-3)), 4)


_ENSEMBLE: Parts = [
    {
        "horizon": (
            _rollout_length,
            "Rollouts end where rewards are heavily discounted or logged episodes end, and at most at 60 steps.",
        ),
        "lr": (_rate_for_inputs, "Gradients are noisier with more inputs, so the rate falls as the inputs grow."),
        "window": (
            lambda t: t.window.length,
            "The dynamics model predicts held-out steps best from this many observations.",
        ),
        "window_has_actions": (
            lambda t: t.window.with_actions,
            "Past actions are included only if they improve the prediction of held-out steps.",
        ),
    },
    If(
        lambda t: not t.initialized,
        {"model.history": (lambda t: t.window.length, "The policy sees as many observations as the dynamics model.")},
    ),
    If(
        lambda t: t.initialized,
        {"clone_updates": (0, "The policy comes from --init, so it needs no behaviour cloning.")},
    ),
]
WORLD = (
    Recipe("table", tasks.has_few_states, _TABLE, needs=tasks.has_few_states),
    Recipe("ensemble", always, _ENSEMBLE),
)
