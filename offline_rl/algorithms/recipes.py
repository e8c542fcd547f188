"""Every recipe: its name, the test that chooses it, and each option that it sets, with the reason.

A run takes the first of its algorithm's recipes whose test holds. Under that lie the `*_FITTED` options, which follow
the spaces and units, and under those the defaults of its config. The recipe `none` is those two alone.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from offline_rl.algorithms import task as tasks
from offline_rl.algorithms.task import Task, always, has_demos, has_rewards, starts_skilled
from offline_rl.core import spaces
from offline_rl.core.errors import OfflineRLError, suggestion
from offline_rl.readers.demonstrations import sample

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


def _cloning(most: int, divisor: int) -> dict[str, tuple[Any, str]]:
    def updates(task: Task) -> int:
        return 0 if task.initialized else min(most, max(task.steps // divisor, 1))

    return {
        "imitation.clone_updates": (
            updates,
            "The policy is pretrained by behaviour cloning, unless --init supplies it.",
        )
    }


def _picture_batches(key: str) -> If:
    return If(
        tasks.has_pictures,
        {key: (lambda t: 256 if t.has_gpu else 32, "Batches of images are kept small on a CPU, where they are slow.")},
    )


_PICTURES = {
    "model.image_encoder": (
        "spatial_softmax",
        "Control depends on where objects are in an image, which keypoints capture.",
    ),
    "model.random_shift": (
        lambda t: 0.0 if t.given.get("model.pretrained_encoder") else 0.045,
        "Random shifts reduce overfitting. They are off for a pretrained encoder, which runs once per frame.",
    ),
    "model.image_channels": (
        lambda t: 32 if t.has_gpu else 16,
        "The convolutions have 32 channels on a GPU, and 16 on a CPU for speed.",
    ),
}
FITTED: Parts = [If(tasks.has_pictures, _PICTURES)]
LOGS_FITTED: Parts = [*FITTED, _picture_batches("train_batch_size")]
ONLINE_FITTED: Parts = [*FITTED, _picture_batches("imitation.batch_size")]
ROLLOUTS_FITTED: Parts = [*ONLINE_FITTED, _picture_batches("sgd_minibatch_size")]
REPLAY_FITTED: Parts = [*ONLINE_FITTED, _picture_batches("train_batch_size")]

_FAR_SIGHTED = {"gamma": (0.995, "A pretrained policy fails late in an episode, so its values need a long horizon.")}
_SMOOTH_CLONE = {
    "imitation.observation_noise": (
        tasks.cloning_noise,
        "Noise smooths the cloned policy. It is larger where the demonstrated states are sparse.",
    )
}

_RELATIVE_GOAL = If(
    tasks.has_continuous_goals,
    {
        "model.relative_goal": (
            True,
            "The right action depends mostly on the difference between the desired and the achieved goal.",
        )
    },
)

# Cloning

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
    _RELATIVE_GOAL,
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

# PPO and A3C


def _skilled_rate(task: Task) -> float:
    return round(3e-4 / ((task.dimensions or 3) / 3) ** 0.5, 6)


def _exploration_std(task: Task) -> float:
    return round(max(0.5 / task.dimensions**0.5, 0.2), 2)


_FINE_TUNE = _FAR_SIGHTED | {
    "critic_warmup_steps": (
        lambda t: t.steps * 3 // 100,
        "The critic trains alone at first, so that its early errors do not degrade the pretrained policy.",
    ),
    "lr": (_skilled_rate, "A low rate preserves the pretrained policy. It is lower with more action dimensions."),
}
_IMITATE = {
    **_cloning(4000, 4),
    "model.fcnet_hiddens": ([128, 128], "Accurate behaviour cloning needs wider layers."),
    "model.fcnet_activation": ("relu", "Behaviour cloning uses the same network as the algorithm bc."),
    "imitation.weight": (
        lambda t: [[0, 0.35], [max(t.steps // 2, 8000), 0]],
        "Imitation guides the early updates, and then decays so that the policy can exceed the demonstrations.",
    ),
}
_IMITATE_CONTINUOUS = _SMOOTH_CLONE | {
    "imitation.exploration_std": (
        _exploration_std,
        "Exploration noise adds up over the action dimensions, and too much derails a cloned policy.",
    ),
    "imitation.weight": (
        lambda t: [[0, 0.005], [t.steps, 0]],
        "A narrow Gaussian gives large imitation gradients, so the weight is small. It decays over the run.",
    ),
}
_IMITATING: Parts = [
    _FINE_TUNE,
    If(has_demos, _IMITATE),
    If(lambda t: has_demos(t) and t.dimensions, _IMITATE_CONTINUOUS),
]
_STEER = {
    "train_batch_size": (
        lambda t: 1024 * t.given["model.chunks.executed"],
        "Each round of updates then learns from 1,024 action chunks.",
    ),
    "sgd_minibatch_size": (
        lambda t: 128 * t.given["model.chunks.executed"],
        "Each update then learns from 128 action chunks.",
    ),
    "lr": (1e-3, "Only the network that chooses the sampling noise is trained, and it starts untrained."),
    "imitation.weight": (0.0, "The flow policy is frozen, so imitation cannot change it."),
    "imitation.exploration_std": (0.0, "Exploration comes from the noise that each action chunk is sampled from."),
}
PPO = (
    Recipe("steer", tasks.has_chunks, [*_IMITATING, _STEER], needs=tasks.has_chunks),
    Recipe("imitate", has_demos, _IMITATING, needs=has_demos),
    Recipe("fine-tune", starts_skilled, _FINE_TUNE, needs=starts_skilled),
)

_SMALL_ADVANTAGES = (
    "A pretrained policy has small advantages, which need long fragments, full returns and standardising."
)
_SKILLED_A3C = {
    "standardize_advantages": (True, _SMALL_ADVANTAGES),
    "rollout_fragment_length": (32, _SMALL_ADVANTAGES),
    "lambda": (1.0, _SMALL_ADVANTAGES),
    "num_envs": (2, "Fewer environments keep the updates frequent although the fragments are long."),
    "entropy_coeff": (0.0, "An entropy bonus would make the pretrained policy more random."),
    "lr": (
        lambda t: 3 * _skilled_rate(t),
        "This is three times PPO's rate for fine-tuning, because A3C uses each step only once.",
    ),
}
A3C = (
    Recipe("imitate", has_demos, [*_IMITATING, _SKILLED_A3C], needs=has_demos),
    Recipe("fine-tune", starts_skilled, [_FINE_TUNE, _SKILLED_A3C], needs=starts_skilled),
)

# Learners from replay


def _warm_up(task: Task) -> int:
    return min(1000, task.steps // 10)


_SCALED = "This scales a typical reward to {:g}, or to less if sparse rewards add up to large returns."


def _scaled_rewards(size: float) -> Parts:
    return [
        {"reward_scale": (lambda t: tasks.reward_scale(t, size), _SCALED.format(size))},
        If(
            lambda t: "reward_scale" in t.given,
            {"normalize_rewards": (False, "reward_scale is set, so it stays fixed.")},
        ),
        If(
            lambda t: t.workers,
            {"rollout_fragment_length": (16, "Longer fragments need less communication with the workers.")},
        ),
    ]


_STARTS = "num_steps_sampled_before_learning_starts"
_FROM_SCRATCH = {_STARTS: (_warm_up, "The replay buffer first collects 1,000 steps, or a tenth of a shorter run.")}
_FROM_SKILL = {
    _STARTS: (
        lambda t: _warm_up(t) // 4,
        "A pretrained policy collects useful steps from the start, so updates can begin early.",
    )
}
_CRITIC_FIRST: Parts = [
    _FROM_SKILL,
    {
        "critic_warmup_steps": (
            lambda t: _warm_up(t) * 5 // 4,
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
OFF_POLICY_FITTED: Parts = [*REPLAY_FITTED, *_scaled_rewards(1.0)]
OFF_POLICY: tuple[Recipe, ...] = (
    Recipe("fine-tune", starts_skilled, _CRITIC_FIRST, needs=starts_skilled),
    Recipe("from-scratch", always, _FROM_SCRATCH),
)

_FAST_VALUES = "The critics have to learn faster than the pretrained actor changes."
_FREE_ACTOR: Parts = [
    *_CRITIC_FIRST,
    {"n_step": (5, _FAST_VALUES), "tau": (0.02, _FAST_VALUES), "actor_lr": (3e-4, _FAST_VALUES)},
    If(
        lambda t: t.dimensions > 1,
        {"critic_layer_norm": (True, "Layer normalisation limits the overestimation of unseen actions.")},
    ),
    If(has_demos, _cloning(4000, 2)),
]
_RANDOM_TEACHER = {"n_step": (1, "Multi-step returns are biased when the later actions are random.")}
_NEAR_TEACHER = _SMOOTH_CLONE | {
    "n_step": (
        lambda t: 1 + round(9 * t.action_correlation),
        "The more correlated consecutive demonstrated actions are, the more steps a return can span.",
    )
}
_SPARSE_REWARDS = {
    "average_critics": (True, "The minimum of two critics would underestimate sparse rewards."),
    "actor_lr": (1e-4, "The critics need longer to learn from sparse rewards, so the actor changes more slowly."),
}


def _trust_region(reach: float) -> Parts:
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
    return [*_FREE_ACTOR, region, *by_data]


def _goal_discount(task: Task) -> float:
    return round(float(np.clip(1 - 2 / (task.episode_length or 100), 0.9, 0.995)), 3)


_GOALS: Parts = [
    {
        "gamma": (
            _goal_discount,
            "This gives a horizon of about half an episode, within which most relabelled goals lie.",
        )
    },
    _RELATIVE_GOAL,
]
_GOAL_REPLAY: Parts = [
    *_GOALS,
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
_FAST_TARGETS = {"tau": (0.04, "With a short horizon, the target networks can be updated faster.")}
_MANY_UPDATES = "Many small updates propagate values further than a few large ones."
_GOAL_CRITICS: Parts = [
    _FROM_SCRATCH,
    If(starts_skilled, _CRITIC_FIRST),
    If(
        has_demos,
        _cloning(1500, 2)
        | {
            "imitation.batch_size": (
                32,
                "A small imitation batch is enough beside the demonstrated steps in each replay batch.",
            )
        },
    ),
    *_GOAL_REPLAY,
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
        **_FAST_TARGETS,
        "critic_layer_norm": (True, "Layer normalisation limits the overestimation of unseen goals."),
        "average_critics": (True, "The minimum of two critics would underestimate sparse rewards."),
        "model.layer_norm": (True, "Layer normalisation keeps the actor's tanh from saturating early."),
    },
    If(
        lambda t: t.goal_reward is not None and t.goal_reward <= 0 and not t.given.get("backup_entropy"),
        {"cap_values": (True, "No reward is above 0, so any higher value is an error that the actor would exploit.")},
    ),
]


def _actor_critic(goals: Parts, random: Parts, region: Parts, free: Parts, from_scratch: Parts) -> tuple[Recipe, ...]:
    """Nothing is worth staying near a random teacher, and exploration covers a single action dimension."""
    return (
        Recipe("goals", tasks.relabels_goals, [*_GOAL_CRITICS, *goals], needs=tasks.relabels_goals),
        Recipe("random-teacher", tasks.has_random_teacher, [*_FREE_ACTOR, _RANDOM_TEACHER, *random], needs=has_demos),
        Recipe("trust-region", tasks.is_skilled_in_several_actions, region, needs=starts_skilled),
        Recipe("fine-tune", starts_skilled, [*_FREE_ACTOR, *free], needs=starts_skilled),
        Recipe("from-scratch", always, [_FROM_SCRATCH, *from_scratch]),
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
_RANDOM_START = {"exploration_config.random_timesteps": (_warm_up, "Actions are random until the updates begin.")}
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
    region=[*_trust_region(reach=1), *_SKILLED_TD3, _FINE_NOISE],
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
    "policy_delay": (2, _FAST_VALUES),
}
_NARROW_SAC = {
    **_NO_BACKUP,
    **_FAR_SIGHTED,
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
    region=[*_trust_region(reach=2), _SKILLED_SAC, If(lambda t: t.given.get("trust_radius", True), _NARROW_SAC)],
    free=[_SKILLED_SAC, If(_has_radius, _NARROW_SAC)],
    from_scratch=[],
)

DQN_FITTED: Parts = [*REPLAY_FITTED, *_scaled_rewards(0.1)]
_EPSILON = {
    "exploration_config.epsilon_timesteps": (
        lambda t: max(t.steps // 5, 1),
        "Epsilon reaches its final value after a fifth of the run.",
    )
}
_SKILLED_DQN: Parts = [
    _FROM_SKILL | _EPSILON | _FAR_SIGHTED,
    {"exploration_config.initial_epsilon": (0.03, "A pretrained policy explores better than random actions do.")},
    {"final_lr_fraction": (0.0, "The learning rate decays to 0, so that the final policy converges.")},
]
_DQFD: Parts = [
    _cloning(2000, 2),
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
    _FROM_SCRATCH | _EPSILON,
    If(starts_skilled, _SKILLED_DQN),
    If(has_demos, _DQFD),
    *_GOAL_REPLAY,
    _FAST_TARGETS,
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
    Recipe("from-scratch", always, [_FROM_SCRATCH, _EPSILON]),
)

# Many copies of the environment. These lie over the recipe, whose values are in the task's `given`.


def _copies(task: Task) -> int:
    return task.given["num_envs"] * max(task.workers, 1)


def _has_many_copies(task: Task) -> bool:
    return task.given["num_envs"] > 16


def _rollout_batch(task: Task) -> int:
    return max(task.given["train_batch_size"], _copies(task) * int(np.clip(task.steps // (40 * _copies(task)), 4, 32)))


def _minibatch(task: Task) -> int:
    size = task.given["sgd_minibatch_size"]
    return size if tasks.has_pictures(task) else max(size, task.given["train_batch_size"] // 8)


def _passes(task: Task) -> int:
    enough = max(round(500 * task.given["train_batch_size"] / task.steps), 4)
    return min(enough, task.given["num_sgd_iter"]) if _copies(task) >= 64 else task.given["num_sgd_iter"]


def _fragment(task: Task) -> int:
    usual = task.given["rollout_fragment_length"]
    return usual if starts_skilled(task) else min(max(task.steps // (1000 * task.given["num_envs"]), 2), usual)


def _updates_per_step(task: Task) -> float:
    share = min(max((16 / _copies(task)) ** 0.5, 30_000 / task.steps), 1)
    return float(f"{share * task.given['updates_per_step']:.2g}")


def _first_steps(key: str) -> If:
    def steps(task: Task) -> int:
        return max(task.given[key], min(8 * _copies(task), task.steps // 10))

    return If(
        lambda t: t.given.get(key),
        {key: (steps, "Each environment copy has to take several steps of an episode first.")},
    )


_MANY_FOR_ROLLOUTS: Parts = [
    {
        "train_batch_size": (
            _rollout_batch,
            "Each environment copy takes 4 to 32 steps per round, aiming at about 40 rounds of updates.",
        )
    },
    {"sgd_minibatch_size": (_minibatch, "Each pass over a large batch then makes eight updates.")},
    {
        "num_sgd_iter": (
            _passes,
            "A long run with many environment copies collects new steps cheaply, so it makes fewer passes.",
        )
    },
]
MANY_ROLLOUTS: Parts = [If(_has_many_copies, [part]) for part in _MANY_FOR_ROLLOUTS]
MANY_FRAGMENTS: Parts = [
    If(
        _has_many_copies,
        {
            "rollout_fragment_length": (
                _fragment,
                "With many environment copies, long fragments would leave the run too few updates.",
            )
        },
    )
]
_MANY_FOR_REPLAY: Parts = [
    {
        "rollout_fragment_length": (
            lambda t: min(max(128 // t.given["num_envs"], 1), t.given["rollout_fragment_length"]),
            "Many environment copies collect enough in a few steps between rounds of updates.",
        ),
        "updates_per_step": (
            _updates_per_step,
            "Many environment copies make steps cheap compared with updates, so each step gets fewer updates.",
        ),
    },
    _first_steps(_STARTS),
    _first_steps("exploration_config.random_timesteps"),
]
MANY_FOR_REPLAY: Parts = [If(_has_many_copies, _MANY_FOR_REPLAY)]

# Learners from logs


def _values_from_logs(scale: Callable[[Task], float], reason: str) -> Parts:
    discrete = {
        "model.squash_actions": (False, "Squashing with tanh does not apply to Discrete actions."),
        "initial_value": (
            lambda t: tasks.usual_value(t, scale(t)),
            "This is the value of the mean logged reward. Starting far above it would make rare actions look best.",
        ),
    }
    return [*LOGS_FITTED, {"reward_scale": (scale, reason)}, If(tasks.is_discrete, discrete)]


OFFLINE_FITTED = _values_from_logs(tasks.reward_scale, _SCALED.format(1))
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
_LOGGED_GOALS = Recipe("goals", tasks.relabels_goals, [_WINDOW, *_GOALS], needs=tasks.relabels_goals)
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
