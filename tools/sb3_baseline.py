"""Stable-Baselines3 without demonstrations, scored as `learning.py` scores us. It runs in SB3's environment.

The settings are RL Zoo's, from `hyperparams/` in github.com/DLR-RM/rl-baselines3-zoo: `ppo.yml` at 00128b5, `a2c.yml`
(which stands in for A3C) at 02846e4 and `td3.yml` at 1337ead. Where it lists another version of an environment, or
only a relative (the door, Hopper for TD3), that entry is used. DDPG takes TD3's, since its own would not begin to
learn within our budget.
"""

import copy
import json
import sys
import time

import gymnasium
import numpy as np
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecNormalize

HOPPER_NETWORKS = {"log_std_init": -2, "ortho_init": False, "activation_fn": torch.nn.ReLU, "net_arch": [256, 256]}
SETTINGS = {
    ("ppo", "AdroitHandDoorSparse"): {"normalize": True},
    ("ppo", "Hopper"): {
        "normalize": True,
        "batch_size": 32,
        "n_steps": 512,
        "gamma": 0.999,
        "learning_rate": 9.80828e-05,
        "ent_coef": 0.00229519,
        "n_epochs": 5,
        "gae_lambda": 0.99,
        "max_grad_norm": 0.7,
        "vf_coef": 0.835671,
        "policy_kwargs": HOPPER_NETWORKS,
    },
    ("ppo", "LunarLander"): {
        "n_envs": 16,
        "n_steps": 1024,
        "gae_lambda": 0.98,
        "gamma": 0.999,
        "n_epochs": 4,
        "ent_coef": 0.01,
    },
    ("ppo", "Pendulum"): {
        "n_envs": 4,
        "n_steps": 1024,
        "gamma": 0.9,
        "learning_rate": 1e-3,
        "use_sde": True,
        "sde_sample_freq": 4,
    },
    ("a3c", "MountainCar"): {"normalize": True, "n_envs": 16},
    ("a3c", "LunarLander"): {
        "n_envs": 8,
        "gamma": 0.995,
        "learning_rate": lambda left: 0.00083 * left,
        "ent_coef": 1e-5,
    },
    ("ddpg", "Pendulum"): {"learning_starts": 1000},
    ("td3", "Pendulum"): {"learning_starts": 1000},
    ("td3", "Hopper"): {"learning_starts": 10_000, "batch_size": 100, "train_freq": 1000, "gradient_steps": 1000},
}


def score(model, env_id, seeds):
    env, normalizer, outcomes = gymnasium.make(env_id), model.get_vec_normalize_env(), []
    for seed in seeds:
        (obs, _), total, done = env.reset(seed=seed), 0.0, False
        while not done:
            action, _ = model.predict(normalizer.normalize_obs(obs) if normalizer else obs, deterministic=True)
            obs, reward, terminated, truncated, info = env.step(action)
            total, done = total + reward, terminated or truncated
        outcomes.append(info.get("success", total))
    return float(np.mean(outcomes))


def main(algorithm, env_id, steps, seed):
    torch.set_num_threads(1)
    settings = dict(SETTINGS[algorithm, env_id.rpartition(":")[2].partition("-")[0]])
    env = make_vec_env(lambda: gymnasium.make(env_id), settings.pop("n_envs", 1), seed)
    if settings.pop("normalize", False):
        env = VecNormalize(env, gamma=settings.get("gamma", 0.99))
    if algorithm in ("ddpg", "td3"):
        settings["action_noise"] = NormalActionNoise(*np.outer([0, 0.1], np.ones(env.action_space.shape)))
    model = {"ppo": sb3.PPO, "a3c": sb3.A2C, "ddpg": sb3.DDPG, "td3": sb3.TD3}[algorithm](
        "MlpPolicy", env, seed=seed, **settings
    )

    curve, best, evaluating, started = [], None, 0.0, time.perf_counter()

    def at_each_tenth(*_):
        nonlocal best, evaluating
        if model.num_timesteps >= steps * (len(curve) + 1) // 10:
            paused = time.perf_counter()
            curve.append((model.num_timesteps, score(model, env_id, range(1000, 1010))))
            if best is None or curve[-1][1] > best[0]:
                best = curve[-1][1], copy.deepcopy((model.policy.state_dict(), getattr(env, "obs_rms", None)))
            evaluating += time.perf_counter() - paused
        return True

    model.learn(steps, at_each_tenth)
    result = {
        "curve": curve,
        "seconds": time.perf_counter() - started - evaluating,
        "last": score(model, env_id, range(100)),
    }
    weights, env.obs_rms = best[1]
    model.policy.load_state_dict(weights)
    print(json.dumps(result | {"best": score(model, env_id, range(100))}))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
