"""Settling everything that a run needs, so that a mistake is found before any training starts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium.spaces import Space
from pydantic import Field, PositiveInt

from offline_rl.algorithms import ALGORITHMS
from offline_rl.algorithms.config import AlgorithmConfig, OnlineConfig, RunConfig, Task
from offline_rl.core import imports, spaces
from offline_rl.core.environments import env_spaces
from offline_rl.core.errors import OfflineRLError, suggestion, warn
from offline_rl.core.options import dotted
from offline_rl.core.seeding import derive_seed
from offline_rl.data.demos import check_legal, gather
from offline_rl.data.loading import Sources
from offline_rl.data.spool import Spool
from offline_rl.learning.team import ALONE, Team
from offline_rl.runs.run import Run
from offline_rl.training.hardware import choose_device
from offline_rl.training.transfer import inherited_options
from offline_rl.workers.pool import worker_count


class CustomPolicyConfig(RunConfig):
    train_batch_size: PositiveInt = 2048
    """Steps collected for each call of `learn_on_batch`."""
    num_envs: PositiveInt = 1
    """Environments per process."""
    policy_config: dict[str, Any] = Field(default={})
    """Keyword arguments for the policy's class."""


@dataclass(frozen=True)
class Request:
    """A run as the user asked for it. None stands for what was left out."""

    algorithm: str
    steps: int
    env: str | None
    demos: Sources | None
    seed: int | None
    device: str
    init: Run | None
    workers: int | None
    ray: str | None
    options: Mapping[str, Any]
    """By dotted key."""
    compile: bool
    spaces: tuple[Space, Space] | None = None
    """Those to take where there is no environment, if not the data's."""


@dataclass(frozen=True)
class Plan:
    algorithm: str
    """A built-in algorithm, or the `module:name` of a policy class."""
    env: str | None
    task: Task
    config: Any
    seed: int
    device: torch.device
    init: Run | None
    compile: bool
    ray: str | None = None
    team: Team = ALONE
    resumed_at: int | None = None
    """The step from which a stopped run goes on."""

    @property
    def acting_seed(self) -> int:
        """The root of the seeds of environments and exploration, which no other process or earlier start has had."""
        if self.resumed_at is None and self.team.leads:
            return self.seed
        return derive_seed(self.seed, "acting", self.team.rank, self.resumed_at or 0)

    def first_episode_id(self, worker: int) -> int:
        """Likewise. A process has begun at most two episodes for each step that it made."""
        return (self.team.rank << 54) + (worker << 38) + 2 * (self.resumed_at or 0)

    @property
    def spaces(self) -> tuple[Space, Space]:
        return self.task.observation_space, self.task.action_space

    @property
    def python_names(self) -> list[str]:
        """What a worker has to find by `module:name`."""
        model = self.config.model.custom_model if isinstance(self.config, AlgorithmConfig) else ""
        return [self.algorithm, self.env or "", model]


def make_plan(request: Request, team: Team = ALONE) -> Plan:
    name, env, demos, steps, init = request.algorithm, request.env, request.demos, request.steps, request.init
    seed, given = request.seed or 0, request.options
    config_class = _config_class(name)
    online = issubclass(config_class, OnlineConfig | CustomPolicyConfig)
    if steps < 1 or seed < 0 or (request.workers or 0) < 0:
        raise OfflineRLError("--steps must be at least 1, and --seed and --workers at least 0.")
    if online and env is None:
        raise OfflineRLError(f"{name} learns in an environment. Name one with --env, or use bc, which needs none.")
    if not online and demos is None:
        raise OfflineRLError(f"{name} learns from recorded steps. Give them with --demos.")
    if not online and (request.workers or request.ray is not None):
        raise OfflineRLError(f"{name} collects nothing, so it has no use for --workers or --ray.")
    if team.size > 1 and (name == "a3c" or name not in ALGORITHMS):
        raise OfflineRLError(f"{name} cannot share its updates under torchrun. Start it once, with --workers.")
    if request.compile and name not in ALGORITHMS:
        raise OfflineRLError("A user-written policy makes its own updates, so --compile has nothing to compile.")
    workers = worker_count(request.workers, request.ray, default=2 * (name == "a3c"))
    config_class.check_keys(given)

    both = env_spaces(env) if env is not None else (init.spaces if init else request.spaces)
    if both:
        _check_support(name, both[1])
    if init and both:
        spaces.check_fit(f"The run {init.path}", init.spaces, both)
    dataset = None if demos is None else gather(demos, both)
    if not online and dataset is not None and "rewards" in ALGORITHMS[name].columns and "rewards" not in dataset:
        raise OfflineRLError(
            f"{name} needs rewards, and the data has none. Use bc, or name them with --map rewards=COLUMN."
        )
    if both is None:
        assert dataset is not None
        both = dataset.observation_space, dataset.action_space
        _check_support(name, both[1])

    if name == "a3c" and request.ray is not None and isinstance(dataset, Spool):
        raise OfflineRLError("Each a3c worker on Ray holds the demonstrations whole. Raise --limit memory_bytes.")

    settled = (inherited_options(init, name) if init else {}) | dict(given)
    task = Task(*both, steps, dataset, init is not None, workers, settled)
    defaults = {"report_interval": max(steps // 20, 1), "evaluation_interval": 0}
    if env is not None:
        # Offline checkpoints differ widely in return, and nothing but evaluation shows it.
        defaults["evaluation_interval"] = (2 if online else 1) * defaults["report_interval"]
    if name in ALGORITHMS:
        defaults |= ALGORITHMS[name].defaults(task)
    config = config_class.build(defaults, settled)
    if config.evaluation_interval and env is None:
        raise OfflineRLError("evaluation_interval needs an environment. Name one with --env, or set it to 0.")
    _warn_of_idle_options(config, task, given, dotted(config_class().as_dict()) | defaults)
    if dataset is not None and isinstance(config, AlgorithmConfig):
        check_legal(dataset, config.model.action_mask_key)
        if config.model.lstm_use_prev_reward and "rewards" not in dataset:
            raise OfflineRLError("The demonstrations have no rewards. Turn model.lstm_use_prev_reward off.")
    device = choose_device(request.device, config, task, team)
    return Plan(name, env, task, config, seed, device, init, request.compile, request.ray, team)


def _config_class(name: str) -> type[RunConfig]:
    if name in ALGORITHMS:
        return ALGORITHMS[name].Config
    if ":" not in name:
        hint = suggestion(name.lower(), ALGORITHMS)
        raise OfflineRLError(f"Unknown algorithm '{name}'.{hint} Choose from {', '.join(ALGORITHMS)}.")
    policy = imports.resolve(name)
    for method in ("compute_actions", "learn_on_batch", "get_weights", "set_weights"):
        if not hasattr(policy, method):
            raise OfflineRLError(f"To be trained, the policy {name} needs a method {method}.")
    return CustomPolicyConfig


def _check_support(name: str, action_space: Space) -> None:
    if name in ALGORITHMS and not ALGORITHMS[name].supports(action_space):
        able = ", ".join(other for other, algorithm in ALGORITHMS.items() if algorithm.supports(action_space))
        raise OfflineRLError(f"{name} cannot choose actions from {action_space}. These algorithms can: {able}.")


def _warn_of_idle_options(config: RunConfig, task: Task, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    for pattern, reason in config.idle_options(task).items():
        for key, value in given.items():
            matches = key.startswith(pattern) if pattern.endswith(".") else key == pattern
            if matches and value != defaults.get(key):
                warn(f"The option '{key}' has no effect, because {reason}.")
