"""Small learners and batches for tests."""

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete

from offline_rl import Batch, Dataset
from offline_rl.acting.collector import Collector
from offline_rl.acting.model_policy import ModelPolicy
from offline_rl.algorithms import ALGORITHMS
from offline_rl.algorithms.on_policy import OnPolicy
from offline_rl.algorithms.task import Task
from offline_rl.core import spaces
from offline_rl.models.model import build_model
from offline_rl.readers.reader import Reader
from offline_rl.training.loops.on_policy import training_batch
from tests.envs import Spaces
from tests.helpers import ROOT

VECTOR, TORQUE, CHOICE = Box(-1, 1, (3,)), Box(-2, 2, (2,)), Discrete(3)


def can_remember(name):
    """A chunked policy, and that of `world`, have a history instead."""
    return name != "world" and not ALGORITHMS[name].Config().model.chunks.length


def action_space_for(name):
    return CHOICE if ALGORITHMS[name].supports(CHOICE) else TORQUE


def continuous_if_possible(name):
    return TORQUE if ALGORITHMS[name].supports(TORQUE) else CHOICE


def sample_task(name):
    """An environment that it can act in, and the project's demonstrations for that."""
    if ALGORITHMS[name].supports(TORQUE):
        return {"env": "Pendulum-v1", "demos": ROOT / "datasets/pendulum-noisy.parquet"}
    return {"env": "CartPole-v1", "demos": ROOT / "datasets/cartpole-expert.parquet"}


def tiny(name, **options):
    """Options for a run that takes a moment."""
    known = set(ALGORITHMS[name].Config.dotted_keys())
    small = {"model.fcnet_hiddens": [8], "critic_hiddens": [8], "train_batch_size": 16, "sgd_minibatch_size": 8}
    small |= {"num_sgd_iter": 1, "num_envs": 2, "rollout_fragment_length": 4, "evaluation_duration": 1}
    small |= {"horizon": 3, "window": 2, "process_updates": 5, "clone_updates": 2}
    if ALGORITHMS[name].Config().model.chunks.length:
        small |= {"model.chunks.length": 4, "model.chunks.width": 8, "model.chunks.blocks": 1}
        small |= {"model.chunks.sampling_steps": 2}
    small |= {"report_interval": 1000, "evaluation_interval": 1000}
    return {key: value for key, value in small.items() if key in known} | options


def make_algorithm(name, options=None, observation_space=VECTOR, action_space=None):
    torch.manual_seed(0)
    action_space = action_space_for(name) if action_space is None else action_space
    kind, options = ALGORITHMS[name], tiny(name) | (options or {})
    config = kind.Config.build(kind.defaults(Task(observation_space, action_space, 1000, given=options)), options)
    return kind(config, build_model(observation_space, action_space, config.model)).eval()


def collect(model, steps=14):
    def env():
        return Spaces(model.observation_space, model.action_space)

    return Collector(env, ModelPolicy(model), num_envs=2, seed=0).collect(steps)


def demos_for(model, steps=20):
    steps = collect(model, steps).select("obs", "actions", "rewards", "new_obs", "terminateds", "truncateds", "eps_id")
    steps["actions"] = spaces.clip(model.action_space, steps["actions"])
    return Dataset.from_arrays(steps, model.observation_space, model.action_space)


def batch_for(algorithm):
    """A train batch as the algorithm's loop would give it."""
    model = algorithm.model
    if isinstance(algorithm, OnPolicy):
        return training_batch(algorithm, collect(model))
    shape = model.batch_shape(getattr(algorithm.config, "n_step", 1), 0.9)
    algorithm.fit(demos := demos_for(model))
    batch = Reader(demos, 60, seed=0, shape=shape, prepare=algorithm.prepare).next()
    return Batch(batch, weights=torch.ones(batch.count, *[1] * model.is_recurrent))


def flat(parameters):
    return np.concatenate([parameter.detach().numpy().ravel() for parameter in parameters])
