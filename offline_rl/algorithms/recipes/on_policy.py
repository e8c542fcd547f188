"""The recipes of `ppo` and `a3c`."""

from offline_rl.algorithms import task as tasks
from offline_rl.algorithms.recipes.common import FAR_SIGHTED, SMOOTH_CLONE, cloning_phase
from offline_rl.algorithms.recipes.recipe import If, Parts, Recipe
from offline_rl.algorithms.task import Task, has_demos, starts_skilled


def _skilled_rate(task: Task) -> float:
    return round(3e-4 / ((task.dimensions or 3) / 3) ** 0.5, 6)


def _exploration_std(task: Task) -> float:
    return round(max(0.5 / task.dimensions**0.5, 0.2), 2)


_FINE_TUNE = FAR_SIGHTED | {
    "critic_warmup_steps": (
        lambda t: t.steps * 3 // 100,
        "The critic trains alone at first, so that its early errors do not degrade the pretrained policy.",
    ),
    "lr": (_skilled_rate, "A low rate preserves the pretrained policy. It is lower with more action dimensions."),
}
_IMITATE = {
    **cloning_phase(4000, 4),
    "model.fcnet_hiddens": ([128, 128], "Accurate behaviour cloning needs wider layers."),
    "model.fcnet_activation": ("relu", "Behaviour cloning uses the same network as the algorithm bc."),
    "imitation.weight": (
        lambda t: [[0, 0.35], [max(t.steps // 2, 8000), 0]],
        "Imitation guides the early updates, and then decays so that the policy can exceed the demonstrations.",
    ),
}
_IMITATE_CONTINUOUS = SMOOTH_CLONE | {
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
