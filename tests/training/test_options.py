"""No option is accepted and ignored: changing it gives other weights, a warning that names it, or a refusal."""

import functools
import typing
import warnings
import zlib

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import offline_rl
from offline_rl import OfflineRLError, Simplex
from offline_rl.algorithms import ALGORITHMS
from offline_rl.core.options import dotted
from offline_rl.core.seeding import seed_globals
from offline_rl.training.loops import make_loop
from tests.envs import Spaces
from tests.learners import CHOICE, TORQUE, VECTOR, flat, tiny
from tests.training.test_conformance import IMAGE, MEMORY

# These say what is measured and how fast, and must not change what is learned.
BESIDE_LEARNING = ("report_interval", "evaluation_interval", "evaluation_duration", "num_threads")
BESIDE_LEARNING += ("select_by", "fqe_updates", "evaluation_envs", "evaluation_share")
OF_ACTING = ("model.chunks.executed", "model.chunks.sampling_steps")  # tests/algorithms/test_flow.py has these
OF_ACTING += ("model.chunks.smooth",)  # and tests/acting/test_plans.py this
OF_FAULTS = ("model.wrap_angles", "model.remove_spikes")  # tests/models/test_angles.py and test_robustness.py
# Where a step from the present value would be too small to show in a tiny run, or would mean nothing.
OTHER_VALUES = {
    "model.conv_filters": [[2, 2, 2]],
    "model.custom_model": "examples.gru:GRU",
    "model.custom_model_config": {"cell_size": 3},
    "model.action_mask_key": "legal",
    "model.burn_in": 0,
    "model.obs_keys": ["x"],
    "model.pretrained_encoder": "tests.models.test_pictures:small_network",
    "model.random_shift": 0.3,
    "average_decay": 0.0,
    "action_spread": [0.1, 0.9],
    "trust_radius": 0.01,
    "imitation.examples": "demos.jsonl",
    "exploration_config.initial_epsilon": 1.0,
    "exploration_config.final_epsilon": 1.0,
    "lr_schedule": [[0, 0.1]],
    "entropy_coeff_schedule": [[0, 0.5]],
    "imitation.weight": 3.0,
    "weight_column": "rewards",
    "replay_buffer_config.capacity": 4,
    "max_weight": 0.5,
    "validation_fraction": 0.5,
    "grad_clip": 1e-6,
    "critic_warmup_steps": 20,
    **dict.fromkeys(("clip_param", "kl_stop", "vf_clip_param", "huber_threshold", "target_noise_clip"), 1e-9),
    "kl_target": 1e-9,
    "target_entropy": 10.0,
    "num_steps_sampled_before_learning_starts": 20,
    "replay_buffer_config.prioritized_replay_eps": 10.0,
    "exploration_config.scale_timesteps": 5,
}
SWITCHED_ON = {
    **MEMORY,
    "model.max_seq_len": 2,
    "model.burn_in": 1,
    "kl_coeff": 0.5,
    "use_huber": True,
    "exploration_config.final_scale": 0.1,
    "replay_buffer_config.prioritized_replay_alpha": 0.5,
    "smooth_target_policy": True,
}
SWITCHED_OFF = {"use_critic": False, "use_gae": False, "imitation.weight": 0, "imitation.clone_updates": 0, "beta": 0}
SWITCHED_OFF |= {"min_q_weight": 0, "critic_hiddens": [], "model.fcnet_hiddens": [], "target_noise": 0}
SETTINGS = {
    "usual": (VECTOR, TORQUE, {}),
    "discrete": (Discrete(3), CHOICE, {}),
    "switched-on": (VECTOR, TORQUE, SWITCHED_ON),
    "switched-off": (VECTOR, TORQUE, SWITCHED_OFF),
    "beta-from-images": (IMAGE, Box(-1, 1, (1,)), {"model.action_distribution": "beta"}),
    "simplex": (VECTOR, Simplex(2), {}),
    "own-encoder": (VECTOR, TORQUE, {"model.custom_model": "tests.models.test_custom_loss:HalfFrozen"}),
}


def field_of(config, key):
    table, _, rest = key.partition(".")
    if rest:
        return field_of(getattr(config, table), rest)
    return next(field for name, field in type(config).model_fields.items() if key == (field.alias or name))


def another_value(config, key):
    value = dotted(config.as_dict()).get(key)
    if key in OTHER_VALUES:
        return OTHER_VALUES[key]
    if isinstance(value, bool):
        return not value
    if isinstance(value, str):
        return next(choice for choice in typing.get_args(field_of(config, key).annotation) if choice != value)
    if isinstance(value, list):
        return [*value, 3]
    return value // 2 or value + 8 if isinstance(value, int) else value / 2 or 0.5


def outcome(name, arguments, options, key=""):
    """The config, the weights after a few updates, and any refusal. A warning of `key` spares the updates."""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        try:
            plan = offline_rl.Trainer(name, **arguments, options=options)._plan
            seed_globals(0)
            loop = make_loop(plan)
            while loop.remaining > 0 and not mentions(said, key):
                loop.iterate()
        except OfflineRLError as refusal:
            return None, None, str(refusal)
    return plan.config, None if mentions(said, key) else flat(loop.learner.algorithm.parameters()), ""


def mentions(said, key):
    return any(f"'{key}'" in str(warning.message) for warning in said)


@pytest.mark.parametrize(
    ("name", "setting"),
    [(name, label) for name, kind in ALGORITHMS.items() for label, each in SETTINGS.items() if kind.supports(each[1])],
)
def test_every_option_acts_or_says_why_not(name, setting, request):
    """Every option in the usual setting, and a sample of them in the others unless pytest is given --every-option."""
    *pair, changes = SETTINGS[setting]
    env, keys = functools.partial(Spaces, *pair), list(ALGORITHMS[name].Config.dotted_keys())
    offline_rl.record(env, episodes=4, out="demos.jsonl")
    small = {"imitation.clone_updates": 2, "imitation.batch_size": 8, "num_sgd_iter": 2, "bc_iters": 1}
    small |= {"imitation.weight": 0.5, "exploration_config.scale_timesteps": 20}
    base = tiny(name) | {key: value for key, value in (small | changes).items() if key in keys}
    if "replay_buffer_config.capacity" in keys:
        base |= {"updates_per_step": 0.25, "num_steps_sampled_before_learning_starts": 4}
    steps = 32 if "imitation.weight" in keys else 5
    demos = offline_rl.load("demos.jsonl")
    if "normalize_rewards" in keys:  # the scale moves only once collected rewards outgrow the demonstrated ones
        demos = demos.with_columns(rewards=demos["rewards"] / 4)
    arguments = {"env": env, "demos": demos, "steps": steps, "out": "run", "workers": 0}
    config, weights, said = outcome(name, arguments, base)
    if config is None:
        pytest.skip(said)
    ignored = []
    for key in keys:
        is_sampled = setting == "usual" or zlib.crc32(f"{name}{setting}{key}".encode()) % 6 == 0
        if key not in BESIDE_LEARNING + OF_ACTING + OF_FAULTS and (
            is_sampled or request.config.getoption("--every-option")
        ):
            _, other, _ = outcome(name, arguments, base | {key: another_value(config, key)}, key)
            if other is not None and np.array_equal(weights, other):
                ignored.append(key)
    assert not ignored
