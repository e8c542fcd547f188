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
    """Options that belong together. It is chosen `when` a test holds, and can be asked for by name if `needs` does."""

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


def _cloning(most: int, divisor: int) -> Table:
    def updates(task: Task) -> int:
        return 0 if task.initialized else min(most, max(task.steps // divisor, 1))

    return {"imitation.clone_updates": (updates, "Start as a clone of the teacher, unless --init gives a policy.")}


def _picture_batches(key: str) -> If:
    return If(tasks.has_pictures, {key: (lambda t: 256 if t.has_gpu else 32, "Pictures are costly without a GPU.")})


_PICTURES = {
    "model.image_encoder": ("spatial_softmax", "Control depends on where things are in a picture."),
    "model.random_shift": (
        lambda t: 0.0 if t.given.get("model.pretrained_encoder") else 0.045,
        "Shifted pictures are not learned by heart. But a pretrained encoder sees each frame only once.",
    ),
    "model.image_channels": (lambda t: 32 if t.has_gpu else 16, "A GPU can afford wider convolutions."),
}
FITTED: Parts = [If(tasks.has_pictures, _PICTURES)]
LOGS_FITTED: Parts = [*FITTED, _picture_batches("train_batch_size")]
ONLINE_FITTED: Parts = [*FITTED, _picture_batches("imitation.batch_size")]
ROLLOUTS_FITTED: Parts = [*ONLINE_FITTED, _picture_batches("sgd_minibatch_size")]
REPLAY_FITTED: Parts = [*ONLINE_FITTED, _picture_batches("train_batch_size")]

_FAR_SIGHTED = {"gamma": (0.995, "A skilled policy fails late, and has to see that coming.")}
_SMOOTH_CLONE = {"imitation.observation_noise": (tasks.cloning_noise, "The sparser the data, the smoother the clone.")}

_RELATIVE_GOAL = If(
    tasks.has_continuous_goals, {"model.relative_goal": (True, "What to do depends most on the way left to go.")}
)

# Cloning

_PLAY: Parts = [
    {"hindsight.share": (1.0, "Play pursues none of its logged goals, and shows the way to where it went.")},
    If(
        lambda t: t.is_teacher_random and t.given.get("hindsight.share", 1) != 1,
        {"logged_goal_weight": (0.0, "Random actions, cloned under their logged goals, would teach standing still.")},
    ),
    _RELATIVE_GOAL,
]
_SMOOTH = "Random actions are mostly noise, which a small and smooth network does not learn by heart."
_RANDOM_PLAY = {"model.fcnet_hiddens": ([64, 64], _SMOOTH), "model.fcnet_activation": ("tanh", _SMOOTH)}
CLONING = (Recipe("play", tasks.clones_play, _PLAY, needs=tasks.has_goals),)
BC = (replace(CLONING[0], options=[*_PLAY, If(tasks.has_random_teacher, _RANDOM_PLAY)]),)

# PPO and A3C


def _skilled_rate(task: Task) -> float:
    return round(3e-4 / ((task.dimensions or 3) / 3) ** 0.5, 6)


def _exploration_std(task: Task) -> float:
    return round(max(0.5 / task.dimensions**0.5, 0.2), 2)


_FINE_TUNE = _FAR_SIGHTED | {
    "critic_warmup_steps": (lambda t: t.steps * 3 // 100, "A new critic's first guesses would spoil the policy."),
    "lr": (_skilled_rate, "Small steps keep the skill, and a step's KL grows with the action dimensions."),
}
_IMITATE = {
    **_cloning(4000, 4),
    "model.fcnet_hiddens": ([128, 128], "A close clone needs wider layers."),
    "model.fcnet_activation": ("relu", "The clone has the network of bc."),
    "imitation.weight": (
        lambda t: [[0, 0.35], [max(t.steps // 2, 8000), 0]],
        "The first updates need the teacher, and a lasting weight would hold the policy at its level.",
    ),
}
_IMITATE_CONTINUOUS = _SMOOTH_CLONE | {
    "imitation.exploration_std": (_exploration_std, "Noise in many dimensions adds up, and throws a clone off."),
    "imitation.weight": (lambda t: [[0, 0.005], [t.steps, 0]], "A narrow Gaussian's likelihood is steep."),
}
_IMITATING: Parts = [
    _FINE_TUNE,
    If(has_demos, _IMITATE),
    If(lambda t: has_demos(t) and t.dimensions, _IMITATE_CONTINUOUS),
]
_STEER = {
    "train_batch_size": (lambda t: 1024 * t.given["model.chunks.executed"], "A round has 1,024 plans."),
    "sgd_minibatch_size": (lambda t: 128 * t.given["model.chunks.executed"], "An update has 128 plans."),
    "lr": (1e-3, "The network that steers starts anew."),
    "imitation.weight": (0.0, "The policy itself is frozen."),
    "imitation.exploration_std": (0.0, "The noise that plans start from does the exploring."),
}
PPO = (
    Recipe("steer", tasks.has_chunks, [*_IMITATING, _STEER], needs=tasks.has_chunks),
    Recipe("imitate", has_demos, _IMITATING, needs=has_demos),
    Recipe("fine-tune", starts_skilled, _FINE_TUNE, needs=starts_skilled),
)

_SMALL_ADVANTAGES = "A skilled policy has small advantages, which show only over long fragments and once standardised."
_SKILLED_A3C = {
    "standardize_advantages": (True, _SMALL_ADVANTAGES),
    "rollout_fragment_length": (32, _SMALL_ADVANTAGES),
    "lambda": (1.0, _SMALL_ADVANTAGES),
    "num_envs": (2, "Fewer environments keep gradients frequent, though fragments are long."),
    "entropy_coeff": (0.0, "A bonus would blur a skilled policy."),
    "lr": (lambda t: 3 * _skilled_rate(t), "Three times PPO's rate, as each step is used only once."),
}
A3C = (
    Recipe("imitate", has_demos, [*_IMITATING, _SKILLED_A3C], needs=has_demos),
    Recipe("fine-tune", starts_skilled, [_FINE_TUNE, _SKILLED_A3C], needs=starts_skilled),
)

# Learners from replay


def _warm_up(task: Task) -> int:
    return min(1000, task.steps // 10)


def _scaled_rewards(size: float) -> Parts:
    return [
        {"reward_scale": (lambda t: tasks.reward_scale(t, size), f"It brings a typical reward to {size:g}.")},
        If(lambda t: "reward_scale" in t.given, {"normalize_rewards": (False, "reward_scale is given, and stays.")}),
        If(lambda t: t.workers, {"rollout_fragment_length": (16, "Longer fragments spare trips to the workers.")}),
    ]


_STARTS = "num_steps_sampled_before_learning_starts"
_FROM_SCRATCH = {_STARTS: (_warm_up, "The first updates need some steps to learn from, but a short run has few.")}
_FROM_SKILL = {_STARTS: (lambda t: _warm_up(t) // 4, "A skilled policy collects useful steps at once.")}
_CRITIC_FIRST: Parts = [
    _FROM_SKILL,
    {"critic_warmup_steps": (lambda t: _warm_up(t) * 5 // 4, "A new critic's first guesses would spoil the actor.")},
    If(has_rewards, {"demo_fraction": (0.5, "The critics learn from demonstrated steps at once.")}),
]
OFF_POLICY_FITTED: Parts = [*REPLAY_FITTED, *_scaled_rewards(1.0)]
OFF_POLICY: tuple[Recipe, ...] = (
    Recipe("fine-tune", starts_skilled, _CRITIC_FIRST, needs=starts_skilled),
    Recipe("from-scratch", always, _FROM_SCRATCH),
)

_FAST_VALUES = "Values have to spread faster than the actor moves."
_FREE_ACTOR: Parts = [
    *_CRITIC_FIRST,
    {"n_step": (5, _FAST_VALUES), "tau": (0.02, _FAST_VALUES), "actor_lr": (3e-4, _FAST_VALUES)},
    If(lambda t: t.dimensions > 1, {"critic_layer_norm": (True, "It keeps the values of unseen actions in bounds.")}),
    If(has_demos, _cloning(4000, 2)),
]
_RANDOM_TEACHER = {"n_step": (1, "The rewards of random actions mislead in a long window.")}
_NEAR_TEACHER = _SMOOTH_CLONE | {
    "n_step": (lambda t: 1 + round(9 * t.action_correlation), "Steadier actions allow a longer window.")
}
_SPARSE_REWARDS = {
    "average_critics": (True, "The lower of two critics would talk down rare rewards."),
    "actor_lr": (1e-4, "The values of rare rewards take longer to spread."),
}


def _trust_region(reach: float) -> Parts:
    def radius(task: Task) -> list[list[float]]:
        first, last = 0.7, 0.7 + 0.8 * max(task.steps / 30_000, 1)
        return [[0, round(reach * first, 2)], [task.steps, round(reach * last, 2)]]

    region = {
        "trust_radius": (radius, "Critics know little of unseen actions, and are trusted further as they see more."),
        "action_spread": (lambda t: t.action_spread, "Distances and noise follow the demonstrated deviations."),
        "final_lr_fraction": (0.0, "The last policy converges."),
        "updates_per_step": (lambda t: float(np.clip(round(50_000 / t.steps, 2), 0.5, 1)), "Long runs need fewer."),
    }
    demo_rows = {"demo_fraction": (0.25, "The critics learn from demonstrated steps at once.")}
    by_data = If(has_demos, _NEAR_TEACHER), If(has_rewards, demo_rows), If(tasks.has_sparse_rewards, _SPARSE_REWARDS)
    return [*_FREE_ACTOR, region, *by_data]


def _goal_discount(task: Task) -> float:
    return round(float(np.clip(1 - 2 / (task.episode_length or 100), 0.9, 0.995)), 3)


_GOALS: Parts = [
    {"gamma": (_goal_discount, "Values look half an episode ahead. Most relabelled goals lie nearer than that.")},
    _RELATIVE_GOAL,
]
_GOAL_REPLAY: Parts = [
    *_GOALS,
    {"replay_buffer_config.prioritized_replay_alpha": (0.0, "A step's TD error says little once its goal changes.")},
    If(has_rewards, {"demo_fraction": (0.25, "The critics learn from demonstrated steps at once.")}),
    If(tasks.has_random_teacher, {"hindsight.in_imitation": (True, "Play shows only the way to where it went.")}),
]
_FAST_TARGETS = {"tau": (0.04, "Values that look only a short way ahead can follow fast.")}
_MANY_UPDATES = "Many small updates spread values further than few large ones."
_GOAL_CRITICS: Parts = [
    _FROM_SCRATCH,
    If(starts_skilled, _CRITIC_FIRST),
    If(has_demos, _cloning(1500, 2) | {"imitation.batch_size": (32, "It is enough beside the demonstrated rows.")}),
    *_GOAL_REPLAY,
    If(lambda t: not tasks.has_pictures(t), {"train_batch_size": (128, _MANY_UPDATES)}),
    {
        "updates_per_step": (lambda t: float(np.clip(round(60_000 / t.steps, 2), 0.5, 1)), "Long runs need fewer."),
        "rollout_fragment_length": (lambda t: 32 if t.steps > 1000 else 8, "Large draws are cheaper to relabel."),
        **_FAST_TARGETS,
        "critic_layer_norm": (True, "It keeps the values of unseen goals in bounds."),
        "average_critics": (True, "The lower of two critics would talk down rare rewards."),
        "model.layer_norm": (True, "It keeps the actor from saturating early."),
    },
    If(
        lambda t: t.goal_reward is not None and t.goal_reward <= 0,
        {"cap_values": (True, "Not even the goal pays more than 0, and the actor would chase any value above that.")},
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
    If(_actor_head, dict.fromkeys(("actor_hiddens", "model.post_fcnet_hiddens"), (_actor_head, "They are one thing."))),
    If(
        lambda t: _actor_head(t) and not t.given.get("use_state_preprocessor"),
        {"model.fcnet_hiddens": ([], "actor_hiddens take the place of the encoder.")},
    ),
    If(lambda t: t.given.get("model.use_lstm"), {"model.fcnet_hiddens": ([64], "An LSTM follows the encoder.")}),
]
_FADING = {"imitation.weight": (lambda t: [[0, 0.2], [t.steps, 0.05]], "A constant one would cap the actor's skill.")}
_ENDING = {"imitation.weight": (lambda t: [[0, 0.2], [max(t.steps // 4, 1), 0.0]], "Random actions teach little.")}
_SKILLED_TD3: Parts = [
    {
        "exploration_config.random_timesteps": (0, "A skilled policy explores better than random actions do."),
        "normalize_q": (True, "The imitation weight then means the same at any scale of rewards."),
    },
    If(has_demos, _FADING),
]
_FINE_NOISE = {
    **dict.fromkeys(
        ("exploration_config.stddev", "exploration_config.ou_base_scale", "target_noise"),
        (_noise, "A fifth of the demonstrated deviation. A share of the range would throw a precise clone off."),
    ),
    "target_noise_clip": (lambda t: 2.5 * _noise(t), "It is 2.5 times target_noise, as in the paper."),
}
_RANDOM_START = {"exploration_config.random_timesteps": (_warm_up, "Act at random until learning starts.")}
_GOAL_TD3: Parts = [
    _RANDOM_START,
    If(starts_skilled, _SKILLED_TD3),
    {
        "exploration_config.type": ("gaussian", "Noise that drifts would carry the policy off a goal that it holds."),
        "exploration_config.stddev": (0.2, "Hindsight learns from wherever the noise leads."),
        "action_l2": (0.5, "At the goal all actions look alike, and large ones would knock it away."),
        "target_noise": (0.1, "More would blur a small goal."),
        "target_noise_clip": (0.25, "It is 2.5 times target_noise, as in the paper."),
    },
    If(
        has_demos,
        {
            "imitation.weight": (
                lambda t: [[0, 1.0], [max(t.steps // 3, 1), 0.05], [t.steps + 1, 0.01]],
                "The clone has to last until the critics know the way to a goal, and would cap the skill after that.",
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


_NO_BACKUP = {"backup_entropy": (False, "In a trust region alpha is not in units of reward.")}
SAC_FITTED: Parts = [
    *OFF_POLICY_FITTED,
    {"target_entropy": (lambda t: -float(t.dimensions), "It is -1 for each action dimension, as in the paper.")},
    If(tasks.cannot_squash, {"model.action_distribution": ("gaussian", "The actions are not squashed into bounds.")}),
    If(_has_radius, _NO_BACKUP),
]
_SKILLED_SAC = {
    "model.free_log_std": (True, "Exploration can then be set apart from the clone."),
    "policy_delay": (2, _FAST_VALUES),
}
_NARROW_SAC = {
    **_NO_BACKUP,
    **_FAR_SIGHTED,
    "imitation.exploration_std": (0.2, "A share of the range would throw a precise clone off."),
    "target_entropy": (_entropy_of_fifth, "It keeps exploration at a fifth of the demonstrated deviation."),
    "initial_alpha": (0.01, "The clone starts at its target entropy."),
}
SAC = _actor_critic(
    goals=[
        {"backup_entropy": (False, "Future entropy would outweigh a sparse reward.")},
        If(starts_skilled, _SKILLED_SAC),
    ],
    random=[_SKILLED_SAC, If(_has_radius, _NARROW_SAC)],
    # Slopes at sampled actions are steeper than at the mode, so TD3's radius would move this actor less.
    region=[*_trust_region(reach=2), _SKILLED_SAC, If(lambda t: t.given.get("trust_radius", True), _NARROW_SAC)],
    free=[_SKILLED_SAC, If(_has_radius, _NARROW_SAC)],
    from_scratch=[],
)

DQN_FITTED: Parts = [*REPLAY_FITTED, *_scaled_rewards(0.1)]
_EPSILON = {"exploration_config.epsilon_timesteps": (lambda t: max(t.steps // 5, 1), "A fifth of the run explores.")}
_SKILLED_DQN: Parts = [
    _FROM_SKILL | _EPSILON | _FAR_SIGHTED,
    {"exploration_config.initial_epsilon": (0.03, "A skilled policy explores better than random actions do.")},
    {"final_lr_fraction": (0.0, "The last policy converges.")},
]
_DQFD: Parts = [
    _cloning(2000, 2),
    {"imitation.weight": (lambda t: [[0, 0.03], [max(t.steps // 2, 1), 0.0]], "A lasting one would cap the skill.")},
    {"imitation.batch_size": (32, "A small batch is enough beside the demonstrated rows.")},
    If(has_rewards, {"demo_fraction": (0.25, "Q learns from demonstrated steps at once.")}),
]
_GOAL_DQN: Parts = [
    _FROM_SCRATCH | _EPSILON,
    If(starts_skilled, _SKILLED_DQN),
    If(has_demos, _DQFD),
    *_GOAL_REPLAY,
    _FAST_TARGETS,
    {
        "n_step": (1, "The later actions of a window went for another goal, or were random."),
        "dueling": (False, "A separate value's errors would drown the small gaps between actions."),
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


def _fragment(task: Task) -> int:
    return min(max(task.steps // (1000 * task.given["num_envs"]), 2), task.given["rollout_fragment_length"])


def _updates_per_step(task: Task) -> float:
    share = min(max((16 / _copies(task)) ** 0.5, 30_000 / task.steps), 1)
    return float(f"{share * task.given['updates_per_step']:.2g}")


def _first_steps(key: str) -> If:
    def steps(task: Task) -> int:
        return max(task.given[key], min(8 * _copies(task), task.steps // 10))

    return If(lambda t: t.given.get(key), {key: (steps, "Every copy has to get some way into an episode first.")})


_MANY_FOR_ROLLOUTS: Parts = [
    {"train_batch_size": (_rollout_batch, "Each copy makes 4 to 32 steps a round, and a run has some 40 rounds.")},
    {"sgd_minibatch_size": (_minibatch, "A pass has eight updates, however large the batch.")},
]
MANY_ROLLOUTS: Parts = [If(_has_many_copies, [part]) for part in _MANY_FOR_ROLLOUTS]
MANY_FRAGMENTS: Parts = [
    If(_has_many_copies, {"rollout_fragment_length": (_fragment, "Long fragments would leave a run few gradients.")})
]
_MANY_FOR_REPLAY: Parts = [
    {
        "rollout_fragment_length": (
            lambda t: min(max(128 // t.given["num_envs"], 1), t.given["rollout_fragment_length"]),
            "One step of many copies is enough between rounds of updates.",
        ),
        "updates_per_step": (_updates_per_step, "Steps come cheaply from many copies, and updates do not."),
    },
    _first_steps(_STARTS),
    _first_steps("exploration_config.random_timesteps"),
]
MANY_FOR_REPLAY: Parts = [If(_has_many_copies, _MANY_FOR_REPLAY)]

# Learners from logs


def _values_from_logs(scale: Callable[[Task], float], reason: str) -> Parts:
    discrete = {
        "model.squash_actions": (False, "Discrete actions have no bounds to squash into."),
        "initial_value": (
            lambda t: tasks.usual_value(t, scale(t)),
            "The value of the mean reward. On a long way down from 0, rare actions would lag, and look best.",
        ),
    }
    return [*LOGS_FITTED, {"reward_scale": (scale, reason)}, If(tasks.is_discrete, discrete)]


OFFLINE_FITTED = _values_from_logs(tasks.reward_scale, "It brings a typical reward to 1.")
CQL_FITTED = _values_from_logs(tasks.scale_of_returns, "The penalty hides differences in value below about 1.")
_WINDOW = {
    "n_step": (
        lambda t: min(1 + round(8 * t.action_correlation), 5),
        "A window carries a distant outcome back fast, but misleads where the logged actions are random.",
    )
}
_EDGES = {"edge_penalty": (2.0, "Logs that pay best at their edge do not show where that ends.")}
_DISTANT_OUTCOMES = Recipe("distant-outcomes", tasks.has_distant_outcomes, _WINDOW)
_LOGGED_GOALS = Recipe("goals", tasks.relabels_goals, [_WINDOW, *_GOALS], needs=tasks.relabels_goals)
TD3BC = (
    _LOGGED_GOALS,
    _DISTANT_OUTCOMES,
    Recipe("steady-process", always, {"n_step": (1, "A window would blur what one action does with the next ones.")}),
)
IQL = (
    _LOGGED_GOALS,
    _DISTANT_OUTCOMES,
    Recipe("steady-process", always, [_WINDOW, If(lambda t: not t.given.get("model.lstm_use_prev_reward"), _EDGES)]),
)
_CLONE_FIRST = {"bc_iters": (lambda t: t.steps // 10, "The policy clones the logs while the critics are still poor.")}
CQL = (Recipe("conservative", always, [_WINDOW, If(lambda t: t.dimensions, _CLONE_FIRST)]),)

_TABLE: Parts = [
    {"tabular": (True, "Logged frequencies are the exact model of few states.")},
    If(
        lambda t: t.has_numbered_states,
        {"model.post_fcnet_hiddens": ([], "Without layers, the policy over numbered states is the table itself.")},
    ),
    If(lambda t: not t.has_numbered_states, {"model.post_fcnet_hiddens": ([128, 128], "It has to hold the table.")}),
]


def _rollout_length(task: Task) -> int:
    longest = 60 if task.demos is None else int(sample(task.demos).lengths.max())
    return min(round(2 / max(1 - task.given.get("gamma", 0.99), 1e-3)), longest, 60)


def _rate_for_inputs(task: Task) -> float:
    inputs = spaces.flat_size(task.observation_space) * task.window.length
    return round(float(np.clip(0.01 / inputs**0.5, 1e-3, 4e-3)), 4)


_ENSEMBLE: Parts = [
    {
        "horizon": (_rollout_length, "Later steps count little, or lie beyond the logged episodes."),
        "lr": (_rate_for_inputs, "The more inputs, the more of a step is noise."),
        "window": (lambda t: t.window.length, "It predicts held-out steps best."),
        "window_has_actions": (
            lambda t: t.window.with_actions,
            "Past actions count where they predict held-out steps.",
        ),
    },
    If(
        lambda t: not t.initialized,
        {"model.history": (lambda t: t.window.length, "The policy sees what the model does.")},
    ),
    If(lambda t: t.initialized, {"clone_updates": (0, "--init gives the policy.")}),
]
WORLD = (
    Recipe("table", tasks.has_few_states, _TABLE, needs=tasks.has_few_states),
    Recipe("ensemble", always, _ENSEMBLE),
)
