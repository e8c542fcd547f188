"""The recipes of `dqn`."""

from offline_rl.algorithms import task as tasks
from offline_rl.algorithms.recipes.common import FAR_SIGHTED, REPLAY_FITTED, cloning_phase
from offline_rl.algorithms.recipes.recipe import If, Parts, Recipe
from offline_rl.algorithms.recipes.replay import FAST_TARGETS, FROM_SCRATCH, FROM_SKILL, GOAL_REPLAY, scaled_rewards
from offline_rl.algorithms.task import always, has_demos, has_rewards, starts_skilled

DQN_FITTED: Parts = [*REPLAY_FITTED, *scaled_rewards(0.1)]
_EPSILON = {
    "exploration_config.epsilon_timesteps": (
        lambda t: max(t.steps // 5, 1),
        "Epsilon reaches its final value after a fifth of the run.",
    )
}
_SKILLED_DQN: Parts = [
    FROM_SKILL | _EPSILON | FAR_SIGHTED,
    {"exploration_config.initial_epsilon": (0.03, "A pretrained policy explores better than random actions do.")},
    {"final_lr_fraction": (0.0, "The learning rate decays to 0, so that the final policy converges.")},
]
_DQFD: Parts = [
    cloning_phase(2000, 2),
    {
        "imitation.weight": (
            lambda t: [[0, 0.03], [max(t.steps // 2, 1), 0.0]],
            "The imitation weight decays, so that the policy can exceed the demonstrations.",
        )
    },
    {
        "imitation.batch_size": (
            32,
            "A small imitation batch is enough beside the demonstrated steps in each replay batch.",
        )
    },
    If(
        has_rewards,
        {
            "demo_fraction": (
                0.25,
                "Demonstrated steps in each batch give the Q-network good episodes to learn from at the start.",
            )
        },
    ),
]
_GOAL_DQN: Parts = [
    FROM_SCRATCH | _EPSILON,
    If(starts_skilled, _SKILLED_DQN),
    If(has_demos, _DQFD),
    *GOAL_REPLAY,
    FAST_TARGETS,
    {
        "n_step": (1, "Multi-step returns are biased when the later actions pursued another goal or were random."),
        "dueling": (
            False,
            "The errors of a separate state value would outweigh the small differences between actions.",
        ),
    },
]
DQN = (
    Recipe("goals", tasks.relabels_goals, _GOAL_DQN, needs=tasks.relabels_goals),
    Recipe("imitate", has_demos, [*_SKILLED_DQN, *_DQFD], needs=has_demos),
    Recipe("fine-tune", starts_skilled, _SKILLED_DQN, needs=starts_skilled),
    Recipe("from-scratch", always, [FROM_SCRATCH, _EPSILON]),
)
