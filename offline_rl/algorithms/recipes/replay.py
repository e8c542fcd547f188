"""What the recipes of all algorithms with a replay buffer share."""

import numpy as np

from offline_rl.algorithms import task as tasks
from offline_rl.algorithms.recipes.common import RELATIVE_GOAL, REPLAY_FITTED, SMOOTH_CLONE, cloning_phase
from offline_rl.algorithms.recipes.recipe import If, Parts, Recipe
from offline_rl.algorithms.task import Task, always, has_demos, has_rewards, starts_skilled


def warm_up_steps(task: Task) -> int:
    return min(1000, task.steps // 10)


SCALED = "This scales a typical reward to {:g}, or to less if sparse rewards add up to large returns."


def scaled_rewards(size: float) -> Parts:
    return [
        {"reward_scale": (lambda t: tasks.reward_scale(t, size), SCALED.format(size))},
        If(
            lambda t: "reward_scale" in t.given,
            {"normalize_rewards": (False, "reward_scale is set, so it stays fixed.")},
        ),
        If(
            lambda t: t.workers,
            {"rollout_fragment_length": (16, "Longer fragments need less communication with the workers.")},
        ),
    ]


STARTS = "num_steps_sampled_before_learning_starts"
FROM_SCRATCH = {STARTS: (warm_up_steps, "The replay buffer first collects 1,000 steps, or a tenth of a shorter run.")}
FROM_SKILL = {
    STARTS: (
        lambda t: warm_up_steps(t) // 4,
        "A pretrained policy collects useful steps from the start, so updates can begin early.",
    )
}
_CRITIC_FIRST: Parts = [
    FROM_SKILL,
    {
        "critic_warmup_steps": (
            lambda t: warm_up_steps(t) * 5 // 4,
            "The critics train alone at first, so that their early errors do not degrade the pretrained actor.",
        )
    },
    If(
        has_rewards,
        {
            "demo_fraction": (
                0.5,
                "Demonstrated steps in each batch give the critics good episodes to learn from at the start.",
            )
        },
    ),
]
OFF_POLICY_FITTED: Parts = [*REPLAY_FITTED, *scaled_rewards(1.0)]
OFF_POLICY: tuple[Recipe, ...] = (
    Recipe("fine-tune", starts_skilled, _CRITIC_FIRST, needs=starts_skilled),
    Recipe("from-scratch", always, FROM_SCRATCH),
)

FAST_VALUES = "The critics have to learn faster than the pretrained actor changes."
FREE_ACTOR: Parts = [
    *_CRITIC_FIRST,
    {"n_step": (5, FAST_VALUES), "tau": (0.02, FAST_VALUES), "actor_lr": (3e-4, FAST_VALUES)},
    If(
        lambda t: t.dimensions > 1,
        {"critic_layer_norm": (True, "Layer normalisation limits the overestimation of unseen actions.")},
    ),
    If(has_demos, cloning_phase(4000, 2)),
]
RANDOM_TEACHER = {"n_step": (1, "Multi-step returns are biased when the later actions are random.")}
_NEAR_TEACHER = SMOOTH_CLONE | {
    "n_step": (
        lambda t: 1 + round(9 * t.action_correlation),
        "The more correlated consecutive demonstrated actions are, the more steps a return can span.",
    )
}
_SPARSE_REWARDS = {
    "average_critics": (True, "The minimum of two critics would underestimate sparse rewards."),
    "actor_lr": (1e-4, "The critics need longer to learn from sparse rewards, so the actor changes more slowly."),
}


def trust_region(reach: float) -> Parts:
    def radius(task: Task) -> list[list[float]]:
        first, last = 0.7, 0.7 + 0.8 * max(task.steps / 30_000, 1)
        return [[0, round(reach * first, 2)], [task.steps, round(reach * last, 2)]]

    region = {
        "trust_radius": (
            radius,
            "The critics are unreliable on unseen actions, so the trust region widens only as they get more data.",
        ),
        "action_spread": (
            lambda t: t.action_spread,
            "The trust region and the noise are scaled by the standard deviation of each demonstrated action.",
        ),
        "final_lr_fraction": (0.0, "The learning rate decays to 0, so that the final policy converges."),
        "updates_per_step": (
            lambda t: float(np.clip(round(50_000 / t.steps, 2), 0.5, 1)),
            "Long runs need fewer updates per environment step.",
        ),
    }
    demo_rows = {
        "demo_fraction": (
            0.25,
            "Demonstrated steps in each batch give the critics good episodes to learn from at the start.",
        )
    }
    by_data = If(has_demos, _NEAR_TEACHER), If(has_rewards, demo_rows), If(tasks.has_sparse_rewards, _SPARSE_REWARDS)
    return [*FREE_ACTOR, region, *by_data]


def _goal_discount(task: Task) -> float:
    return round(float(np.clip(1 - 2 / (task.episode_length or 100), 0.9, 0.995)), 3)


GOALS: Parts = [
    {
        "gamma": (
            _goal_discount,
            "This gives a horizon of about half an episode, within which most relabelled goals lie.",
        )
    },
    RELATIVE_GOAL,
]
GOAL_REPLAY: Parts = [
    *GOALS,
    {
        "replay_buffer_config.prioritized_replay_alpha": (
            0.0,
            "A stored TD error is a poor priority once the step's goal is relabelled.",
        )
    },
    If(
        has_rewards,
        {
            "demo_fraction": (
                0.25,
                "Demonstrated steps in each batch give the critics good episodes to learn from at the start.",
            )
        },
    ),
    If(
        tasks.has_random_teacher,
        {
            "hindsight.in_imitation": (
                True,
                "Random actions are worth imitating only for the goals that they actually reached.",
            )
        },
    ),
]
FAST_TARGETS = {"tau": (0.04, "With a short horizon, the target networks can be updated faster.")}
_MANY_UPDATES = "Many small updates propagate values further than a few large ones."
GOAL_CRITICS: Parts = [
    FROM_SCRATCH,
    If(starts_skilled, _CRITIC_FIRST),
    If(
        has_demos,
        cloning_phase(1500, 2)
        | {
            "imitation.batch_size": (
                32,
                "A small imitation batch is enough beside the demonstrated steps in each replay batch.",
            )
        },
    ),
    *GOAL_REPLAY,
    If(lambda t: not tasks.has_pictures(t), {"train_batch_size": (128, _MANY_UPDATES)}),
    {
        "updates_per_step": (
            lambda t: float(np.clip(round(60_000 / t.steps, 2), 0.5, 1)),
            "Long runs need fewer updates per environment step.",
        ),
        "rollout_fragment_length": (
            lambda t: 32 if t.steps > 1000 else 8,
            "Relabelling costs less when many batches are drawn at once.",
        ),
        **FAST_TARGETS,
        "critic_layer_norm": (True, "Layer normalisation limits the overestimation of unseen goals."),
        "average_critics": (True, "The minimum of two critics would underestimate sparse rewards."),
        "model.layer_norm": (True, "Layer normalisation keeps the actor's tanh from saturating early."),
    },
    If(
        lambda t: t.goal_reward is not None and t.goal_reward <= 0 and not t.given.get("backup_entropy"),
        {"cap_values": (True, "No reward is above 0, so any higher value is an error that the actor would exploit.")},
    ),
]
