"""The recipes of `td3`, `ddpg` and `sac`."""

import numpy as np

from offline_rl.algorithms import task as tasks
from offline_rl.algorithms.recipes.common import FAR_SIGHTED
from offline_rl.algorithms.recipes.recipe import If, Parts, Recipe
from offline_rl.algorithms.recipes.replay import (
    FAST_VALUES,
    FREE_ACTOR,
    FROM_SCRATCH,
    GOAL_CRITICS,
    OFF_POLICY_FITTED,
    RANDOM_TEACHER,
    trust_region,
    warm_up_steps,
)
from offline_rl.algorithms.task import Task, always, has_demos, starts_skilled


def _actor_critic(goals: Parts, random: Parts, region: Parts, free: Parts, from_scratch: Parts) -> tuple[Recipe, ...]:
    """Nothing is worth staying near a random teacher, and exploration covers a single action dimension."""
    return (
        Recipe("goals", tasks.relabels_goals, [*GOAL_CRITICS, *goals], needs=tasks.relabels_goals),
        Recipe("random-teacher", tasks.has_random_teacher, [*FREE_ACTOR, RANDOM_TEACHER, *random], needs=has_demos),
        Recipe("trust-region", tasks.is_skilled_in_several_actions, region, needs=starts_skilled),
        Recipe("fine-tune", starts_skilled, [*FREE_ACTOR, *free], needs=starts_skilled),
        Recipe("from-scratch", always, [FROM_SCRATCH, *from_scratch]),
    )


def _actor_head(task: Task) -> list[int]:
    return task.given.get("actor_hiddens", task.given.get("model.post_fcnet_hiddens", []))


def _noise(task: Task) -> float:
    return round(0.2 * float(np.mean(task.action_spread)), 3)


TD3_FITTED: Parts = [
    *OFF_POLICY_FITTED,
    If(
        _actor_head,
        dict.fromkeys(
            ("actor_hiddens", "model.post_fcnet_hiddens"),
            (_actor_head, "actor_hiddens and model.post_fcnet_hiddens name the same layers."),
        ),
    ),
    If(
        lambda t: _actor_head(t) and not t.given.get("use_state_preprocessor"),
        {"model.fcnet_hiddens": ([], "The layers of actor_hiddens replace the default encoder layers.")},
    ),
    If(
        lambda t: t.given.get("model.use_lstm"),
        {"model.fcnet_hiddens": ([64], "One encoder layer is enough before an LSTM.")},
    ),
]
_FADING = {
    "imitation.weight": (
        lambda t: [[0, 0.2], [t.steps, 0.05]],
        "The imitation weight decays, so that the policy can exceed the demonstrations.",
    )
}
_ENDING = {
    "imitation.weight": (
        lambda t: [[0, 0.2], [max(t.steps // 4, 1), 0.0]],
        "Random actions are hardly worth imitating, so imitation ends after a quarter of the run.",
    )
}
_SKILLED_TD3: Parts = [
    {
        "exploration_config.random_timesteps": (0, "A pretrained policy explores better than random actions do."),
        "normalize_q": (True, "This gives the imitation weight the same effect at any scale of rewards."),
    },
    If(has_demos, _FADING),
]
_FINE_NOISE = {
    **dict.fromkeys(
        ("exploration_config.stddev", "exploration_config.ou_base_scale", "target_noise"),
        (
            _noise,
            "This is a fifth of the demonstrated actions' standard deviation. More would derail a precise policy.",
        ),
    ),
    "target_noise_clip": (lambda t: 2.5 * _noise(t), "This is 2.5 times target_noise, as in the TD3 paper."),
}
_RANDOM_START = {"exploration_config.random_timesteps": (warm_up_steps, "Actions are random until the updates begin.")}
_GOAL_TD3: Parts = [
    _RANDOM_START,
    If(starts_skilled, _SKILLED_TD3),
    {
        "exploration_config.type": (
            "gaussian",
            "Correlated noise would carry the policy away from a goal that it has reached.",
        ),
        "exploration_config.stddev": (
            0.2,
            "Hindsight learns from every state that is reached, so more exploration noise helps.",
        ),
        "action_l2": (
            0.5,
            "At the goal all actions have similar values, and a penalty keeps large ones from leaving it.",
        ),
        "target_noise": (0.1, "More smoothing noise would blur the value of a small goal region."),
        "target_noise_clip": (0.25, "This is 2.5 times target_noise, as in the TD3 paper."),
    },
    If(
        has_demos,
        {
            "imitation.weight": (
                lambda t: [[0, 1.0], [max(t.steps // 3, 1), 0.05], [t.steps + 1, 0.01]],
                "Imitation is strong until the critics have learned, and then decays so that the policy can improve.",
            )
        },
    ),
]
TD3 = _actor_critic(
    goals=_GOAL_TD3,
    random=[*_SKILLED_TD3, _ENDING],
    region=[*trust_region(reach=1), *_SKILLED_TD3, _FINE_NOISE],
    free=_SKILLED_TD3,
    from_scratch=[_RANDOM_START],
)


def _entropy_of_fifth(task: Task) -> float:
    return round(float(np.log(0.2 * np.array(task.action_spread) * (2 * np.pi * np.e) ** 0.5).sum()), 2)


def _has_radius(task: Task) -> bool:
    return bool(task.given.get("trust_radius"))


_NO_BACKUP = {"backup_entropy": (False, "With a trust region, the entropy weight alpha is not in units of reward.")}
SAC_FITTED: Parts = [
    *OFF_POLICY_FITTED,
    {"target_entropy": (lambda t: -float(t.dimensions), "This is -1 for each action dimension, as in the SAC paper.")},
    If(
        tasks.cannot_squash,
        {
            "model.action_distribution": (
                "gaussian",
                "The actions have no bounds, or the policy of --init does not squash them with tanh.",
            )
        },
    ),
    If(_has_radius, _NO_BACKUP),
]
_SKILLED_SAC = {
    "model.free_log_std": (
        True,
        "A standard deviation that ignores the state can be set independently of behaviour cloning.",
    ),
    "policy_delay": (2, FAST_VALUES),
}
_NARROW_SAC = {
    **_NO_BACKUP,
    **FAR_SIGHTED,
    "imitation.exploration_std": (0.2, "Exploration starts narrow, because wider noise would derail a precise policy."),
    "target_entropy": (
        _entropy_of_fifth,
        "This keeps the exploration noise at a fifth of the demonstrated actions' standard deviation.",
    ),
    "initial_alpha": (0.01, "The pretrained policy already starts at its target entropy."),
}
SAC = _actor_critic(
    goals=[
        {"backup_entropy": (False, "Future entropy in the TD targets would outweigh a sparse reward.")},
        If(starts_skilled, _SKILLED_SAC),
    ],
    random=[_SKILLED_SAC, If(_has_radius, _NARROW_SAC)],
    # Slopes at sampled actions are steeper than at the mode, so TD3's radius would move this actor less.
    region=[*trust_region(reach=2), _SKILLED_SAC, If(lambda t: t.given.get("trust_radius", True), _NARROW_SAC)],
    free=[_SKILLED_SAC, If(_has_radius, _NARROW_SAC)],
    from_scratch=[],
)
