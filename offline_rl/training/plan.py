"""Working out everything that a run needs, so that a mistake is found before any training starts."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium.spaces import Dict, Space

from offline_rl.algorithms import ALGORITHMS, recipes, trainable_named
from offline_rl.algorithms.base import Algorithm
from offline_rl.algorithms.config import AlgorithmConfig, OnlineConfig, RunConfig
from offline_rl.algorithms.sources import Source
from offline_rl.algorithms.task import Task
from offline_rl.core import spaces
from offline_rl.core.batch import named_leaves
from offline_rl.core.environments import Environment, Facts, facts_of
from offline_rl.core.errors import OfflineRLError, warn
from offline_rl.core.names import Names
from offline_rl.core.options import dotted
from offline_rl.core.pictures import Shrinker
from offline_rl.core.seeding import derive_seed
from offline_rl.core.tasks import tasks_of, with_tasks, without_task
from offline_rl.data.demos.gathering import Demos, check_legal, check_rewards_have_targets, is_taken_as_is
from offline_rl.data.demos.spool import Spool
from offline_rl.data.read_options import NO_ACTIONS
from offline_rl.learning.replicas import ALONE, Replicas
from offline_rl.models.config import ModelConfig
from offline_rl.readers.demonstrations import Demonstrations, sample
from offline_rl.readers.nearest import NearestReward
from offline_rl.runs.run import Run
from offline_rl.training import goals, hardware, rewards, teacher, vector_envs
from offline_rl.training.image_size import chosen_size, shrinker_for
from offline_rl.training.request import Request
from offline_rl.training.tasks import check_tasks, telling
from offline_rl.training.transfer import inherited_options
from offline_rl.workers.pool import WorkerPool, worker_count

_OF_SEEING = ("obs_keys", "action_mask_key", "remove_spikes")
Explained = dict[str, tuple[Any, str]]
"""By dotted key: an option's value, and the reason for it."""


@dataclass(frozen=True)
class Plan:
    algorithm: str
    """A registered algorithm, or the `module:name` of an algorithm or a policy class."""
    kind: Any
    """Its `Algorithm` class."""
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
    recipe: str = "none"
    reasons: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """For each option that the recipe sets, or that differs from its config's default."""
    keeps_tensors: bool = False
    """Whether a vector environment's observations stay on the GPU, from its step to the batch."""

    def explanation(self) -> dict[str, Any]:
        values = dotted(self.config.as_dict())
        options = {key: {"value": values[key], "reason": reason} for key, reason in self.reasons.items()}
        return {"recipe": self.recipe, "options": options}

    @property
    def acting_seed(self) -> int:
        """The root of the seeds of environments and exploration, which no other process or earlier start has had."""
        if self.resumed_at is None and self.replicas.leads:
            return self.seed
        return derive_seed(self.seed, "acting", self.replicas.rank, self.resumed_at or 0)

    def first_episode_id(self, worker: int) -> int:
        """Likewise. A process has begun at most two episodes for each step that it made."""
        return (self.replicas.rank << 54) + (worker << 38) + 2 * (self.resumed_at or 0)

    def pool(self, worker: type, *arguments: Any, with_demos: bool = False) -> WorkerPool:
        """Of `worker(plan, *arguments, number)`. Their plan lacks what is costly to send, or is not found there."""
        task = self.task if with_demos else dataclasses.replace(self.task, demos=None)
        factory = functools.partial(worker, dataclasses.replace(self, init=None, demos=None, task=task), *arguments)
        model = self.config.model if isinstance(self.config, AlgorithmConfig) else ModelConfig()
        python_names = [self.algorithm, str(self.env), model.custom_model, model.pretrained_encoder]
        return WorkerPool(factory, self.task.workers, python_names, self.ray)

    @property
    def spaces(self) -> tuple[Space, Space]:
        return self.task.observation_space, self.task.action_space


def make_plan(request: Request, replicas: Replicas = ALONE) -> Plan:
    name, init = request.algorithm, request.init
    kind = trainable_named(name)
    _check_request(request, kind, replicas)
    workers = worker_count(request.workers, request.ray, default=kind.source.usual_workers)

    given = _because(inherited_options(kind, init) if init else {}, "It is taken from the run in --init.")
    given |= _because(request.options, "You set it.")
    names = request.names or (init.names if init else Names())
    shrinker = shrinker_for(kind, _values(given))
    env, facts = _environment(request, _values(given))
    env, both, demos, read = _read_inputs(request, kind, env, facts, names, _values(given), shrinker)
    given = vector_envs.copies_option(kind, env, facts, _values(given)) | given
    given = chosen_size(shrinker, both[0]) | given
    data, reward = demos.data if demos else None, None
    if _values(given).get("imitation.reward") == "nearest":
        demos, reward, ending = rewards.nearest(demos, env if kind.source.is_online else None, _values(given), read)
        data = None if NO_ACTIONS in demos.data else rewards.relabelled(demos.data, reward)
        given |= ending
    data, relabelling, of_goals = goals.judged(kind, env, both[0], data, _values(given), request.recipe)
    given |= relabelling
    if env and data is not None and issubclass(kind.Config, OnlineConfig):
        data, verdicts = teacher.judged(data, env, kind.source, request.steps, _values(given), request.recipe)
        given |= verdicts

    has_gpu = request.device != "cpu" and torch.cuda.is_available()
    task = Task(*both, request.steps, data, init is not None, workers, _values(given), has_gpu, request.recipe)
    task = dataclasses.replace(task, **of_goals)
    recipe = recipes.choose(kind.Config.recipes, task)
    defaults = _intervals(request, kind.source) | _explained_defaults(kind, task)
    config = kind.Config.build(_values(defaults), _values(given))

    _check_config(request, kind, config, task)
    _warn_of_idle_options(config, task, request.options, dotted(kind.Config().as_dict()) | _values(defaults))
    device = hardware.choose_device(vector_envs.device_name(request.device, facts, config), config, task, replicas)
    is_in_one_process = not workers and replicas.size == 1
    return Plan(
        algorithm=name,
        kind=kind,
        env=env,
        task=task,
        demos=demos,
        config=config,
        seed=request.seed or 0,
        device=device,
        init=init,
        compile=request.compile,
        ray=request.ray,
        replicas=replicas,
        reward=reward,
        names=names if data is None else data.names,
        recipe=recipe.name,
        reasons=_reasons(config, defaults, given),
        keeps_tensors=is_in_one_process and name in ALGORITHMS and vector_envs.keeps_tensors(facts, device, config),
    )


def _seeing(given: Mapping[str, Any]) -> ModelConfig:
    return ModelConfig.build({key: given[f"model.{key}"] for key in _OF_SEEING if f"model.{key}" in given})


def _environment(request: Request, given: Mapping[str, Any]) -> tuple[Environment | None, Facts | None]:
    """An id's vector environment has one copy here, which is all that planning needs."""
    if request.env is None:
        return None, None
    copies = int(given.get("vector_env") is True)
    env = Environment(request.env, request.env_args or {}, _seeing(given).kept_keys, copies)
    return env, facts_of(env)


def _read_inputs(
    request: Request,
    kind: type[Algorithm],
    env: Environment | None,
    facts: Facts | None,
    names: Names,
    given: Mapping[str, Any],
    shrinker: Shrinker | None,
) -> tuple[Environment | None, tuple[Space, Space], Demonstrations | None, Callable[..., Demonstrations]]:
    """The spaces are the environment's, or else those of --init, or else the data's. Last comes a way to read more."""
    name, init, is_online = request.algorithm, request.init, kind.source.is_online
    seeing, earlier = _seeing(given), init.spaces if init else request.spaces
    both = facts[:2] if facts else earlier and (without_task(earlier[0]), earlier[1])
    if both:
        _check_spaces(name, kind, seeing, both)
    if init and both:
        spaces.check_fit(f"The run {init.path}", (without_task(init.spaces[0]), init.spaces[1]), both)
    tasks = tasks_of(earlier[0]) if earlier else []
    both = both and (with_tasks(both[0], tasks), both[1])
    read = functools.partial(
        Demonstrations.read,
        env=env if request.reads_for_env else None,
        obs_keys=seeing.kept_keys,
        removes_spikes=seeing.remove_spikes and kind.source is not Source.OWN_POLICY,
        checks_units=request.spaces is None,
        shrinker=shrinker,
    )
    makes_reward = given.get("imitation.reward") == "nearest"
    needs: dict[str, Any] = {
        "finds_tasks": earlier is None and kind.source is not Source.OWN_POLICY,
        "needs_actions": not (makes_reward and is_online),
        "needs_rewards": not is_online and "rewards" in kind.columns and not (makes_reward or given.get(goals.SHARE)),
    }
    demos = None if request.demos is None else read(request.demos, both=both, names=names, **needs)
    if both is None:
        assert demos
        seen = demos.data.observation_space
        both = shrinker.camera_space(seen) if shrinker else seen, demos.data.action_space
        _check_spaces(name, kind, seeing, both, is_read_as_choices=spaces.is_categorical(both[1]))
    if demos:
        tasks = tasks_of(demos.data.observation_space)
        both = with_tasks(without_task(both[0]), tasks), both[1]
    check_tasks(request, demos, tasks)
    env = env and telling(env, tasks, request.task, is_online and not makes_reward)
    return env, both, demos, functools.partial(read, both=both, finds_tasks=False)


def _because(options: Mapping[str, Any], reason: str) -> Explained:
    return {key: (value, reason) for key, value in dotted(options).items()}


def _values(options: Explained) -> dict[str, Any]:
    return {key: value for key, (value, _) in options.items()}


def _intervals(request: Request, source: Source) -> Explained:
    rows = max(request.steps // 20, 1)
    intervals: Explained = {
        "report_interval": (rows, "This gives the run twenty rows of metrics, each with a checkpoint.")
    }
    if source.is_online:
        intervals["evaluation_interval"] = 2 * rows, "The policy is evaluated at every second row of metrics."
        if "evaluation_interval" not in request.options:
            intervals["evaluation_share"] = 0.2, "This leaves most of the environment steps for learning."
    elif request.env is not None:
        intervals["evaluation_interval"] = (
            rows,
            "Every checkpoint is evaluated, because those of an offline run can differ widely in return.",
        )
    return intervals


def _explained_defaults(kind: type[Algorithm], task: Task) -> Explained:
    """The recipe's options, and what a subclass's own `defaults` makes of them."""
    of_recipe = kind.Config.for_task(task)
    own = _because(kind.defaults(task), f"{kind.__name__}.defaults sets it.")
    return own | {key: row for key, row in of_recipe.items() if key in own and own[key][0] == row[0]}


def _reasons(config: RunConfig, defaults: Explained, given: Explained) -> dict[str, str]:
    values, plain = dotted(config.as_dict()), dotted(type(config)().as_dict())
    changed = {key: row for key, row in given.items() if key in defaults or values.get(key) != plain.get(key)}
    return {key: reason for key, (_, reason) in sorted((defaults | changed).items()) if key in values}


def _check_request(request: Request, kind: type[Algorithm], replicas: Replicas) -> None:
    name, init, source = request.algorithm, request.init, kind.source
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
    if replicas.size > 1 and source in (Source.FRAGMENTS, Source.OWN_POLICY):
        raise OfflineRLError(f"{name} cannot share its updates under torchrun. Start it once, with --workers.")
    if request.compile and source is Source.OWN_POLICY:
        raise OfflineRLError("A user-written policy makes its own updates, so --compile has nothing to compile.")
    if init and (init.has_custom_policy or source is Source.OWN_POLICY) and init.settings["algorithm"] != name:
        raise OfflineRLError("--init passes a user-written policy only to a run of the same class.")
    kind.Config.check_keys(request.options)
    if request.recipe is not None:
        recipes.named(kind.Config.recipes, request.recipe)


def _check_config(request: Request, kind: type[Algorithm], config: RunConfig, task: Task) -> None:
    name, is_online = request.algorithm, kind.source.is_online
    if config.evaluation_interval and request.env is None:
        raise OfflineRLError("evaluation_interval needs an environment. Name one with --env, or set it to 0.")
    if config.select_by == "fqe" and (is_online or task.demos is None or "rewards" not in task.demos):
        lack = f"{name} learns in an environment, which judges it" if is_online else "these have no rewards"
        raise OfflineRLError(f"select_by=fqe judges an offline learner by its logs, and {lack}. Leave it out.")
    if isinstance(config, AlgorithmConfig):
        _check_model(name, config, task, request.spaces is None and request.init is None)
        if task.given.get("imitation.reward") == "nearest" and config.model.lstm_use_prev_reward:
            raise OfflineRLError("model.lstm_use_prev_reward would show the environment's reward. Turn it off.")
    if task.demos is not None:
        _check_demos(request, kind, config, task.demos)


def _check_spaces(
    name: str, kind: type[Algorithm], model: ModelConfig, both: tuple[Space, Space], is_read_as_choices: bool = False
) -> None:
    kept, action_space = without_task(both[0]), both[1]
    if isinstance(kept, Dict) and (missing := [x for x in model.obs_keys if not spaces.narrowed(kept, [x]).spaces]):
        raise OfflineRLError(f"model.obs_keys: the observations have no '{missing[0]}'. `inspect` lists their entries.")
    if not kind.supports(action_space):
        able = ", ".join(other for other, algorithm in ALGORITHMS.items() if algorithm.supports(action_space))
        refusal = f"{name} cannot choose actions from {action_space}. These algorithms can: {able}."
        if is_read_as_choices:
            cause = "The logged actions are whole numbers, and so are read as choices"
            refusal = f"{cause}. If they are set points or other amounts, use --actions continuous. Otherwise {refusal}"
        raise OfflineRLError(refusal)


def _check_model(name: str, config: AlgorithmConfig, task: Task, is_new: bool) -> None:
    model, seen = config.model, without_task(task.observation_space)
    if is_new and model.obs_keys and not isinstance(seen, Dict):
        raise OfflineRLError(
            f"model.obs_keys chooses entries of a Dict, and the observation is {seen}. "
            "Choose a table's columns with --map obs=A,B instead."
        )
    if model.chunks.length and not config.learns_chunks:
        able = ", ".join(other for other, algorithm in ALGORITHMS.items() if algorithm.Config.learns_chunks)
        raise OfflineRLError(f"{name} cannot train a chunked policy, from --init or model.chunks.length. Use {able}.")
    for path, leaf in named_leaves(spaces.space_tree(seen), "obs"):
        is_grid = len(leaf.shape) > 1 and sorted(leaf.shape)[-2] >= 16
        if is_grid and not model.sees_picture(leaf) and model.replaced_part != "encoder":
            warn(f"{path}, of shape {leaf.shape}, is read as a flat vector. For a picture, give it [H, W, C].")


def _check_demos(request: Request, kind: type[Algorithm], config: RunConfig, demos: Demos) -> None:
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


def _warn_of_idle_options(config: RunConfig, task: Task, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    for pattern, reason in config.idle_options(task).items():
        for key, value in given.items():
            matches = key.startswith(pattern) if pattern.endswith(".") else key == pattern
            if matches and value != defaults.get(key):
                warn(f"The option '{key}' has no effect, because {reason}.")
