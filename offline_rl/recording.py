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
from offline_rl.acting.keyboard import Keyboard, PlayerLeft
from offline_rl.acting.policy import Actor, Agent
from offline_rl.acting.random_actions import RandomActions
from offline_rl.acting.rollout import Episodes
from offline_rl.acting.vector_env import make_vector_env
from offline_rl.core import files, imports
from offline_rl.core.addresses import without_credentials
from offline_rl.core.batch import leaves, take, tree_map
from offline_rl.core.environments import Environment, EnvLike, env_id, make_env, provenance, stored_args
from offline_rl.core.errors import OfflineRLError, suggests_keywords, warn
from offline_rl.core.seeding import derive_seed, seed_globals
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
    seed: int = 0,
    noise: float = 0.0,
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
    """Play episodes and write each as it ends. Gives the totals of what was recorded.

    `policy` is "expert", "random", "keyboard", a run, `module:name`, or a callable from one observation to one
    action. With probability `noise` a random action replaces the policy's. An episode depends only on `seed` and its
    id. `workers` play in other processes, which with the address `ray` are on that cluster. For the keyboard, `keys`
    maps the names of keys to actions, and `fps` sets the pace. `trust` lets a run import the Python that it names.
    """
    imports.refuse_while_importing("record")
    workers = worker_count(workers, ray)
    if episodes < 1 or seed < 0 or workers < 0 or not 0 <= noise <= 1:
        raise OfflineRLError(
            "--episodes must be at least 1, --seed and --workers at least 0, and --noise within 0 and 1."
        )
    if noise and policy == "random":
        warn("--noise has no effect on a policy that is random already.")
    if policy == "keyboard" and workers:
        raise OfflineRLError("One keyboard plays one episode at a time. Leave out --workers and --ray.")
    if policy != "keyboard" and (keys or fps is not None):
        raise OfflineRLError("--key and --fps are for --policy keyboard.")
    tally, env = Tally(), Environment(env, env_args or {})
    with contextlib.ExitStack() as stack:
        player = stack.enter_context(
            contextlib.closing(_Player(env, policy, noise, seed, trust=trust, keys=keys, fps=fps))
        )
        if workers:
            # A run's folder need not exist where the workers are.
            sent = player.actor if isinstance(player.actor, Agent) else policy
            make_player = functools.partial(_Player, env, sent, noise, seed)
            names = [name for name in (env.env, policy) if isinstance(name, str)]
            pool = stack.enter_context(WorkerPool(make_player, min(workers, episodes), names, ray))
        appender = Appender(
            out, player.header, append=append, overwrite=overwrite, file_format=file_format, shard_bytes=shard_bytes
        )
        stack.callback(appender.close)
        ids = range(appender.next_id, appender.next_id + episodes)
        for episode in _in_workers(pool, ids) if workers else player.episodes(ids):
            appender.add(episode)
            tally.add(episode)
            if progress:
                progress(1)
    if tally.header is None:
        raise OfflineRLError("The recording was ended before its first step, so nothing was written.")
    return {"path": without_credentials(os.fspath(out)), **tally.totals()}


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
        noise: float,
        seed: int,
        worker: int = 0,
        trust: bool = False,
        **keyboard: Any,
    ) -> None:
        self.env, self.noise, self.seed = make_env(env, render=policy == "keyboard"), noise, seed
        self.envs, self.random = make_vector_env(env, first=self.env), RandomActions(self.env.action_space)
        self.actor = self.random if policy == "random" else _actor(policy, self.env, trust, keyboard)
        # Of a user's function we cannot know how likely its choices were.
        self.is_deterministic = policy == "expert" or isinstance(self.actor, Agent)
        self.owns_generators = isinstance(policy, str) or worker > 0
        own_name = getattr(policy, "__name__", type(policy).__name__)
        name = Path(policy).name if isinstance(policy, str | os.PathLike) else own_name
        metadata = {"policy": name, "noise": noise, "seed": seed} | provenance(self.env)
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
        while not episode.are_over:
            obs, (intended, state) = take(episode.obs, 0), episode.choose()
            is_noise = self.noise and self.random.rng.random() < self.noise
            action = one_row(self.header.action_space, self.random(obs), "the action") if is_noise else intended
            logp = self._log_prob(obs, action, intended)
            step = episode.advance(tree_map(np.copy, action), state)  # the environment may write into it
            outcome = step.rewards[0], self.envs.single_obs(0), step.terminateds[0], step.truncateds[0], step.infos[0]
            self.builder.add(obs, take(action, 0), *outcome, {} if logp is None else {"action_logp": logp})
        return self.builder.finish(eps_id)

    def _log_prob(self, obs: Any, action: Any, intended: Any) -> float | None:
        """None where it is not known, or where a point mass among continuous actions leaves no density."""
        if self.actor is self.random or self.noise == 1:
            return self.random.log_prob(obs)
        if not (self.is_deterministic and self.random.is_discrete):
            return None
        as_intended = all(np.array_equal(a, b) for a, b in zip(leaves(action), leaves(intended)))
        return math.log((1 - self.noise) * as_intended + self.noise * math.exp(self.random.log_prob(obs) or 0))

    def close(self) -> None:
        if isinstance(self.actor, Keyboard):
            self.actor.close()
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
    actor = imports.resolve(policy)
    actor = actor() if isinstance(actor, type) else actor
    if not callable(actor):
        raise OfflineRLError(f"--policy {policy} must be callable, from one observation to one action.")
    return actor
