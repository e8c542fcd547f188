"""Recording a policy's episodes to a file."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from offline_rl.acting.experts import expert_for
from offline_rl.acting.keyboard import Keyboard, KeyboardSupervisor, PlayerLeft
from offline_rl.acting.policy import Actor, Agent
from offline_rl.acting.random_actions import RandomActions
from offline_rl.acting.rollout import Episodes
from offline_rl.acting.supervision import Supervisor, takeover
from offline_rl.acting.vector_env import make_vector_env
from offline_rl.core import files, imports
from offline_rl.core.addresses import without_credentials
from offline_rl.core.batch import Tree, leaves, take, tree_map
from offline_rl.core.environments import Environment, EnvLike, env_id, make_env, provenance, stored_args
from offline_rl.core.errors import OfflineRLError, suggests_keywords, warn
from offline_rl.core.seeding import derive_seed, seed_globals
from offline_rl.core.tasks import TellsTask, text_of, without_task
from offline_rl.data.demos.corrections import INTERVENED
from offline_rl.data.episode_set import EpisodeSet
from offline_rl.data.schema.header import Header
from offline_rl.data.statistics.tally import Tally
from offline_rl.data.writing.appending import Appender
from offline_rl.data.writing.recorder import EpisodeBuilder, one_row
from offline_rl.workers.pool import WorkerPool, worker_count

PolicyLike = str | os.PathLike[str] | Actor


@suggests_keywords
def record(
    env: EnvLike,
    policy: PolicyLike = "random",
    *,
    episodes: int,
    out: str | os.PathLike[str],
    env_args: Mapping[str, Any] | None = None,
    task: str | None = None,
    seed: int = 0,
    noise: float = 0.0,
    supervisor: str | Supervisor | None = None,
    append: bool = False,
    overwrite: bool = False,
    workers: int | None = None,
    ray: str | None = None,
    keys: Mapping[str, Any] | None = None,
    fps: float | None = None,
    file_format: str | None = None,
    shard_bytes: int | None = None,
    trust: bool = False,
    progress: Callable[[int], None] | None = None,
) -> dict[str, Any]:
    """Play episodes, and write each as it ends.

    Args:
        env: A Gymnasium id, `module:Id`, `module:name`, or a function that makes an environment.
        policy: "expert", "random", "keyboard", a run, `module:name`, or a callable from one observation to one action.
        episodes: How many to record.
        out: A `.jsonl` or `.parquet` file, or a folder for shards, which ends in `/`.
        env_args: Keywords for the environment.
        task: What the episodes are about, for the column `task`. A run's policy is told it. By default it is the
            environment's `info["task"]`, if that has one.
        seed: An episode depends only on this and on its id.
        noise: The probability that a random action replaces the policy's.
        supervisor: "keyboard", `module:name`, or a callable that sees each observation, and returns an action to take
            over or None to let the policy act. The column `intervened` marks its steps.
        append: Add to `out`, with new ids and new seeds.
        overwrite: Replace an existing `out`.
        workers: How many other processes play.
        ray: The address of a Ray cluster for the workers.
        keys: For the keyboard, actions by the names of keys.
        fps: For the keyboard, the steps per second. At 0, each step waits for a key.
        file_format: The format of a folder's shards, or of a file whose suffix does not say.
        shard_bytes: The size of each shard.
        trust: Let someone else's run import the Python that it names.
        progress: Called with 1 after each episode.

    Returns:
        The `path` and the totals of what was recorded. With a supervisor, `intervened_steps` counts its steps.

    Example:
        ```python
        offline_rl.record("CartPole-v1", "expert", episodes=5, out="demos.parquet")
        ```
    """
    imports.refuse_while_importing("record")
    workers = worker_count(workers, ray)
    if episodes < 1 or seed < 0 or workers < 0 or not 0 <= noise <= 1:
        raise OfflineRLError(
            "--episodes must be at least 1, --seed and --workers at least 0, and --noise within 0 and 1."
        )
    if task is not None and text_of(task) is None:
        raise OfflineRLError("--task needs a text, such as 'open the drawer'.")
    if noise and policy == "random":
        warn("--noise has no effect on a policy that is random already.")
    if policy == supervisor == "keyboard":
        raise OfflineRLError("The keyboard can be the policy or its supervisor, and not both.")
    if "keyboard" in (policy, supervisor) and workers:
        raise OfflineRLError("One keyboard plays one episode at a time. Leave out --workers and --ray.")
    if "keyboard" not in (policy, supervisor) and (keys or fps is not None):
        raise OfflineRLError("--key and --fps are for --policy keyboard and --supervisor keyboard.")
    tally, intervened_steps, env = Tally(), 0, Environment(env, env_args or {})
    with contextlib.ExitStack() as stack:
        player = stack.enter_context(
            contextlib.closing(_Player(env, policy, supervisor, task, noise, seed, trust=trust, keys=keys, fps=fps))
        )
        if workers:
            # A run's folder need not exist where the workers are.
            sent = player.actor if isinstance(player.actor, Agent) else policy
            make_player = functools.partial(_Player, env, sent, supervisor, task, noise, seed)
            names = [name for name in (env.env, policy, supervisor) if isinstance(name, str)]
            pool = stack.enter_context(WorkerPool(make_player, min(workers, episodes), names, ray))
        appender = Appender(
            out, player.header, append=append, overwrite=overwrite, file_format=file_format, shard_bytes=shard_bytes
        )
        stack.callback(appender.close)
        ids = range(appender.next_id, appender.next_id + episodes)
        for episode in _in_workers(pool, ids) if workers else player.episodes(ids):
            appender.add(episode)
            tally.add(episode)
            intervened_steps += int(np.sum(episode.batch.get(INTERVENED, 0)))
            if progress:
                progress(1)
    if tally.header is None:
        raise OfflineRLError("The recording was ended before its first step, so nothing was written.")
    totals = {"path": without_credentials(os.fspath(out)), **tally.totals()}
    return totals if supervisor is None else totals | {"intervened_steps": intervened_steps}


def _in_workers(pool: WorkerPool, ids: range) -> Iterator[EpisodeSet]:
    """Episodes in the order of their ids, so that the file is the same for any number of workers."""
    waiting, idle, finished = iter(ids), list(range(len(pool))), {}
    for wanted in ids:
        while wanted not in finished:
            while idle and (eps_id := next(waiting, None)) is not None:
                pool.submit(idle.pop(), "episode", eps_id)
            worker, episode = pool.next_result()
            finished[episode["eps_id"][0]] = episode
            idle.append(worker)
        yield finished.pop(wanted)


class _Player:
    def __init__(
        self,
        env: Environment,
        policy: PolicyLike,
        supervisor: str | Supervisor | None,
        task: str | None,
        noise: float,
        seed: int,
        worker: int = 0,
        trust: bool = False,
        **keyboard: Any,
    ) -> None:
        self.env, self.noise, self.seed = make_env(env, render="keyboard" in (policy, supervisor)), noise, seed
        self.random = RandomActions(self.env.action_space)
        self.actor = self.random if policy == "random" else _actor(policy, self.env, trust, keyboard)
        self.told = TellsTask(self.env, self.actor.tasks if isinstance(self.actor, Agent) else (), task)
        self.envs = make_vector_env(env, first=self.told)
        self.supervisor = None if supervisor is None else _supervisor(supervisor, self.env, keyboard)
        # Of a user's function we cannot know how likely its choices were.
        self.is_deterministic = policy == "expert" or isinstance(self.actor, Agent)
        self.owns_generators = isinstance(policy, str) or isinstance(supervisor, str) or worker > 0
        metadata = {"policy": _name(policy), "noise": noise, "seed": seed} | provenance(self.env)
        if supervisor is not None:
            metadata["supervisor"] = _name(supervisor)
        if env.args and env_id(self.env) in (None, str(env).rpartition(":")[2]):  # a function's are not its id's
            metadata["env_args"] = stored_args(env.args)
        self.header = Header(self.env.observation_space, self.env.action_space, env_id(self.env), metadata)
        self.builder = EpisodeBuilder(self.header)

    def episodes(self, ids: range) -> Iterator[EpisodeSet]:
        """When a person leaves, what they have played of the last episode is kept, as truncated."""
        for eps_id in ids:
            try:
                yield self.episode(eps_id)
            except PlayerLeft:
                if self.builder.steps:
                    yield self.builder.finish(eps_id)
                return

    def episode(self, eps_id: int) -> EpisodeSet:
        seed = derive_seed(self.seed, "episode", eps_id)
        self.random.seed(derive_seed(seed, "noise"))
        if self.owns_generators:
            seed_globals(derive_seed(seed, "policy"))
        episode = Episodes(self.envs, self.actor, [seed])
        if self.supervisor is not None and hasattr(self.supervisor, "reset"):
            self.supervisor.reset()
        while not episode.are_over:  # the policy sees a takeover too, so that its memory and its history stay whole
            obs, (intended, state) = without_task(take(episode.obs, 0)), episode.choose()
            action, extras = self._action(obs, intended)
            extras |= {"task": self.told.task} if self.told.task else {}
            step = episode.advance(tree_map(np.copy, action), state)  # the environment may write into it
            if extras.get(INTERVENED) and isinstance(self.actor, Agent):
                episode.memory.drop_plan(self.actor.policy)
            outcome = step.rewards[0], self.envs.single_obs(0), step.terminateds[0], step.truncateds[0], step.infos[0]
            self.builder.add(obs, take(action, 0), *outcome, extras)
        return self.builder.finish(eps_id)

    def _action(self, obs: Any, intended: Tree) -> tuple[Tree, dict[str, Any]]:
        """The action that is taken where the policy chose the `intended` one, and the columns that say how."""
        is_noise = self.noise and self.random.rng.random() < self.noise
        action = one_row(self.header.action_space, self.random(obs), "the action") if is_noise else intended
        if self.supervisor is not None:  # whose likelihood of taking over is unknown
            correction = takeover(self.supervisor, self.envs)
            return action if correction is None else correction, {INTERVENED: correction is not None}
        logp = self._log_prob(obs, action, intended)
        return action, {} if logp is None else {"action_logp": logp}

    def _log_prob(self, obs: Any, action: Any, intended: Any) -> float | None:
        """None where it is not known, or where a point mass among continuous actions leaves no density."""
        if self.actor is self.random or self.noise == 1:
            return self.random.log_prob(obs)
        if not (self.is_deterministic and self.random.is_discrete):
            return None
        as_intended = all(np.array_equal(a, b) for a, b in zip(leaves(action), leaves(intended)))
        return math.log((1 - self.noise) * as_intended + self.noise * math.exp(self.random.log_prob(obs) or 0))

    def close(self) -> None:
        for each in (self.actor, self.supervisor):
            if isinstance(each, Keyboard):
                each.close()
        self.envs.close()


def _actor(policy: PolicyLike, env: gymnasium.Env, trust: bool, keyboard: dict[str, Any]) -> Actor:
    if policy == "keyboard":
        return Keyboard(env, **keyboard)
    if policy == "expert":
        return expert_for(env)
    if isinstance(policy, str | os.PathLike):
        files.refuse_uri(policy)
    if isinstance(policy, os.PathLike) or (isinstance(policy, str) and Path(policy).expanduser().exists()):
        from offline_rl.runs.run import load_policy  # only this needs torch

        return load_policy(policy, trust=trust).for_env(env)
    if isinstance(policy, str) and ":" not in policy:
        raise OfflineRLError(
            f"--policy {policy}: there is no such run. Give expert, random, keyboard, a run's folder or module:name."
        )
    return _callable(policy, "--policy", "one action")


def _supervisor(supervisor: str | Supervisor, env: gymnasium.Env, keyboard: dict[str, Any]) -> Supervisor:
    if supervisor == "keyboard":
        return KeyboardSupervisor(env, **keyboard)
    if isinstance(supervisor, str) and ":" not in supervisor:
        raise OfflineRLError(f"--supervisor {supervisor}: give keyboard, or module:name of a callable.")
    return _callable(supervisor, "--supervisor", "an action or None")


def _callable(named: Any, flag: str, answer: str) -> Actor:
    found = imports.resolve(named)
    found = found() if isinstance(found, type) else found
    if not callable(found):
        raise OfflineRLError(f"{flag} {named} must be callable, from one observation to {answer}.")
    return found


def _name(player: PolicyLike) -> str:
    if isinstance(player, str | os.PathLike):
        return Path(player).name
    return getattr(player, "__name__", type(player).__name__)
