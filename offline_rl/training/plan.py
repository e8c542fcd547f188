"""Settling everything that a run needs, so that a mistake is found before any training starts."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium.spaces import Dict, Space

from offline_rl.algorithms import ALGORITHMS, trainable_named
from offline_rl.algorithms.base import Trainable
from offline_rl.algorithms.config import AlgorithmConfig, OnlineConfig, RunConfig, Task
from offline_rl.algorithms.sources import Source
from offline_rl.core import spaces
from offline_rl.core.batch import named_leaves
from offline_rl.core.environments import Environment, env_spaces
from offline_rl.core.errors import OfflineRLError, warn
from offline_rl.core.names import Names
from offline_rl.core.options import dotted
from offline_rl.core.seeding import derive_seed
from offline_rl.data.demos.gathering import Demos, check_legal, check_rewards_have_targets, is_taken_as_is
from offline_rl.data.demos.spool import Spool
from offline_rl.data.read_options import NO_ACTIONS
from offline_rl.learning.replicas import ALONE, Replicas
from offline_rl.models.config import ModelConfig
from offline_rl.readers.demonstrations import Demonstrations, sample
from offline_rl.readers.nearest import NearestReward
from offline_rl.runs.run import Run
from offline_rl.training import hardware, rewards, teacher
from offline_rl.training.request import Request
from offline_rl.training.transfer import inherited_options
from offline_rl.workers.pool import worker_count

_OF_SEEING = ("obs_keys", "action_mask_key", "remove_spikes")
_OF_NEW_RUNS = {"model.wrap_angles": True, "model.remove_spikes": True}


@dataclass(frozen=True)
class Plan:
    algorithm: str
    """A built-in algorithm, or the `module:name` of a policy class."""
    kind: Any
    """Its `Algorithm` or `Trainable` class."""
    env: Environment | None
    task: Task
    demos: Demonstrations | None
    config: Any
    seed: int
    device: torch.device
    init: Run | None
    compile: bool
    ray: str | None = None
    replicas: Replicas = ALONE
    reward: NearestReward | None = None
    """What takes the place of the environment's."""
    resumed_at: int | None = None
    """The step from which a stopped run goes on."""
    names: Names = dataclasses.field(default_factory=Names)

    @property
    def acting_seed(self) -> int:
        """The root of the seeds of environments and exploration, which no other process or earlier start has had."""
        if self.resumed_at is None and self.replicas.leads:
            return self.seed
        return derive_seed(self.seed, "acting", self.replicas.rank, self.resumed_at or 0)

    def first_episode_id(self, worker: int) -> int:
        """Likewise. A process has begun at most two episodes for each step that it made."""
        return (self.replicas.rank << 54) + (worker << 38) + 2 * (self.resumed_at or 0)

    def for_workers(self, with_demos: bool) -> "Plan":
        """Without what would be costly to send, or would not be found there."""
        task = self.task if with_demos else dataclasses.replace(self.task, demos=None)
        return dataclasses.replace(self, init=None, demos=None, task=task)

    @property
    def spaces(self) -> tuple[Space, Space]:
        return self.task.observation_space, self.task.action_space

    @property
    def python_names(self) -> list[str]:
        """What a worker has to find by `module:name`."""
        model = self.config.model if isinstance(self.config, AlgorithmConfig) else ModelConfig()
        return [self.algorithm, str(self.env), model.custom_model, model.pretrained_encoder]


def make_plan(request: Request, replicas: Replicas = ALONE) -> Plan:
    name, init, given = request.algorithm, request.init, request.options
    kind = trainable_named(name)
    _check_request(request, kind.source, replicas)
    workers = worker_count(request.workers, request.ray, default=kind.source.usual_workers)
    kind.Config.check_keys(given)
    settled = (inherited_options(kind, init) if init else {}) | dict(given)
    usual = _OF_NEW_RUNS if issubclass(kind.Config, AlgorithmConfig) else {}
    chosen = usual | settled
    seeing = ModelConfig.build({key: chosen[f"model.{key}"] for key in _OF_SEEING if f"model.{key}" in chosen})
    env = None if request.env is None else Environment(request.env, request.env_args or {}, seeing.kept_keys)

    both = env_spaces(env) if env is not None else (init.spaces if init else request.spaces)
    if both:
        _check_obs_keys(seeing.obs_keys, both[0])
        _check_support(name, kind, both[1])
    if init and both:
        spaces.check_fit(f"The run {init.path}", init.spaces, both)
    names = request.names or (init.names if init else Names())
    makes_reward = settled.get("imitation.reward") == "nearest"
    read = functools.partial(Demonstrations.read, env=env if request.reads_for_env else None, obs_keys=seeing.kept_keys)
    needs_actions = not (makes_reward and kind.source.is_online)
    needs_rewards = not kind.source.is_online and "rewards" in kind.columns and not makes_reward
    read = functools.partial(read, removes_spikes=seeing.remove_spikes, checks_units=request.spaces is None)
    needs = {"needs_actions": needs_actions, "needs_rewards": needs_rewards}
    demos = None if request.demos is None else read(request.demos, both=both, names=names, **needs)
    data = demos.data if demos else None
    if both is None:
        assert data is not None
        both = data.observation_space, data.action_space
        _check_obs_keys(seeing.obs_keys, both[0])
        _check_support(name, kind, both[1], spaces.is_categorical(both[1]))

    reward = None
    if makes_reward:
        examples = rewards.examples_for(demos, settled, kind.source.is_online, functools.partial(read, both=both))
        assert demos
        if examples is not demos:
            demos = dataclasses.replace(demos, digest=demos.digest + examples.digest)
        others = env if env and kind.source.is_online else demos.data
        reward, settled["imitation.ending"] = rewards.nearest(examples.data, settled.get("imitation.ending"), others)
        data = None if NO_ACTIONS in demos.data else rewards.relabelled(demos.data, reward)

    if env and data is not None and issubclass(kind.Config, OnlineConfig):
        data, verdicts = teacher.judged(data, env, kind.source, request.steps, settled)
        settled |= verdicts

    task = Task(*both, request.steps, data, init is not None, workers, settled, hardware.may_use_gpu(request.device))
    defaults = _intervals(request, kind.source) | usual | kind.defaults(task)
    config = kind.Config.build(defaults, settled)
    if config.evaluation_interval and env is None:
        raise OfflineRLError("evaluation_interval needs an environment. Name one with --env, or set it to 0.")
    if config.select_by == "fqe" and (kind.source.is_online or data is None or "rewards" not in data):
        lack = f"{name} learns in an environment, which judges it" if kind.source.is_online else "these have no rewards"
        raise OfflineRLError(f"select_by=fqe judges an offline learner by its logs, and {lack}. Leave it out.")
    if isinstance(config, AlgorithmConfig):
        _check_model(name, kind, config.model, task, request.spaces is None and init is None)
        if reward and config.model.lstm_use_prev_reward:
            raise OfflineRLError("model.lstm_use_prev_reward would show the environment's reward. Turn it off.")
    if data is not None:
        _check_demos(request, kind, config, data)
    _warn_of_idle_options(config, task, given, dotted(kind.Config().as_dict()) | defaults)
    device = hardware.choose_device(request.device, config, task, replicas)
    plan = Plan(
        name, kind, env, task, demos, config, request.seed or 0, device, init, request.compile, request.ray, replicas
    )
    return dataclasses.replace(plan, reward=reward, names=names if data is None else data.names)


def _check_request(request: Request, source: Source, replicas: Replicas) -> None:
    name, init = request.algorithm, request.init
    if request.steps < 1 or (request.seed or 0) < 0 or (request.workers or 0) < 0:
        raise OfflineRLError("--steps must be at least 1, and --seed and --workers at least 0.")
    if source.is_online and request.env is None:
        raise OfflineRLError(f"{name} learns in an environment. Name one with --env, or use bc, which needs none.")
    if request.env_args and request.env is None:
        raise OfflineRLError("--env-arg is for an environment. Name one with --env.")
    if not source.is_online and request.demos is None:
        raise OfflineRLError(f"{name} learns from recorded steps. Give them with --demos.")
    if not source.is_online and (request.workers or request.ray is not None):
        raise OfflineRLError(f"{name} collects nothing, so it has no use for --workers or --ray.")
    if replicas.size > 1 and not source.supports_replicas:
        raise OfflineRLError(f"{name} cannot share its updates under torchrun. Start it once, with --workers.")
    if request.compile and source is Source.OWN_POLICY:
        raise OfflineRLError("A user-written policy makes its own updates, so --compile has nothing to compile.")
    if init and (init.has_custom_policy or source is Source.OWN_POLICY) and init.settings["algorithm"] != name:
        raise OfflineRLError("--init passes a user-written policy only to a run of the same class.")


def _check_support(name: str, kind: type[Trainable], action_space: Space, is_read_as_choices: bool = False) -> None:
    if not kind.supports(action_space):
        able = ", ".join(other for other, algorithm in ALGORITHMS.items() if algorithm.supports(action_space))
        refusal = f"{name} cannot choose actions from {action_space}. These algorithms can: {able}."
        if is_read_as_choices:
            cause = "The logged actions are whole numbers, and so are read as choices"
            refusal = f"{cause}. If they are set points or other amounts, use --actions continuous. Otherwise {refusal}"
        raise OfflineRLError(refusal)


def _check_obs_keys(keys: list[str], kept: Space) -> None:
    if isinstance(kept, Dict) and (missing := [key for key in keys if not spaces.narrowed(kept, [key]).spaces]):
        raise OfflineRLError(f"model.obs_keys: the observations have no '{missing[0]}'. `inspect` lists their entries.")


def _check_model(name: str, kind: type[Trainable], model: ModelConfig, task: Task, is_new: bool) -> None:
    if is_new and model.obs_keys and not isinstance(task.observation_space, Dict):
        raise OfflineRLError(
            f"model.obs_keys chooses entries of a Dict, and the observation is {task.observation_space}. "
            "Choose a table's columns with --map obs=A,B instead."
        )
    if model.chunks.length and not kind.learns_chunks:
        able = ", ".join(other for other, algorithm in ALGORITHMS.items() if algorithm.learns_chunks)
        raise OfflineRLError(f"{name} cannot train a chunked policy, from --init or model.chunks.length. Use {able}.")
    for path, leaf in named_leaves(spaces.space_tree(task.observation_space), "obs"):
        is_grid = len(leaf.shape) > 1 and sorted(leaf.shape)[-2] >= 16
        if is_grid and not model.sees_picture(leaf) and model.replaced_part != "encoder":
            warn(f"{path}, of shape {leaf.shape}, is read as a flat vector. For a picture, give it [H, W, C].")


def _check_demos(request: Request, kind: type[Trainable], config: RunConfig, demos: Demos) -> None:
    name = request.algorithm
    if not kind.source.is_online and "rewards" in kind.columns and "rewards" not in demos:
        raise OfflineRLError(
            f"{name} needs rewards, and the data has none. Use bc, or name them with --map rewards=COLUMN."
        )
    if kind.source is Source.FRAGMENTS and request.ray is not None and isinstance(demos, Spool):
        raise OfflineRLError(f"Each {name} worker on Ray holds the demonstrations whole. Raise --limit memory_bytes.")
    learns_values = not kind.source.is_online and "new_obs" in kind.columns
    if learns_values and request.spaces is None and request.demos is not None and not is_taken_as_is(request.demos):
        check_rewards_have_targets(sample(demos))
    if isinstance(config, AlgorithmConfig):
        check_legal(demos, config.model.action_mask_key)
        if config.model.lstm_use_prev_reward and "rewards" not in demos:
            raise OfflineRLError("The demonstrations have no rewards. Turn model.lstm_use_prev_reward off.")


def _intervals(request: Request, source: Source) -> dict[str, Any]:
    rows = max(request.steps // 20, 1)
    # Offline checkpoints differ widely in return, and nothing but evaluation shows it.
    evaluations = 0 if request.env is None else 2 * rows if source.is_online else rows
    share = 0.2 if source.is_online and "evaluation_interval" not in request.options else 0.0
    return {"report_interval": rows, "evaluation_interval": evaluations, "evaluation_share": share}


def _warn_of_idle_options(config: RunConfig, task: Task, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    for pattern, reason in config.idle_options(task).items():
        for key, value in given.items():
            matches = key.startswith(pattern) if pattern.endswith(".") else key == pattern
            if matches and value != defaults.get(key):
                warn(f"The option '{key}' has no effect, because {reason}.")
