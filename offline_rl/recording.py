"""Recording a policy's episodes to a file."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from offline_rl.acting.controllers import Predictor, Predicts, as_actor, refuse_saved_model, side_by_side
from offline_rl.acting.experts import expert_for
from offline_rl.acting.keyboard import Keyboard, KeyboardSupervisor, PlayerLeft
from offline_rl.acting.policy import Actor, Agent
from offline_rl.acting.random_actions import RandomActions
from offline_rl.acting.rollout import Episodes
from offline_rl.acting.supervision import Supervisor, takeover
from offline_rl.acting.vector_env import make_vector_env
from offline_rl.core import arrays, files, imports
from offline_rl.core.addresses import without_credentials
from offline_rl.core.batch import Batch, Tree, concatenate, leaves, object_column, take, tree_map
from offline_rl.core.environments import (
    Environment,
    EnvLike,
    env_id,
    environment_failure,
    make_env,
    provenance,
    stored_args,
)
from offline_rl.core.errors import OfflineRLError, suggests_keywords, warn
from offline_rl.core.infos import kept
from offline_rl.core.seeding import derive_seed, seed_globals
from offline_rl.core.tasks import TellsTask, text_of, without_task
from offline_rl.core.vectorized import FirstCopy
from offline_rl.data.decoding.rows.records import column_of
from offline_rl.data.demos.corrections import INTERVENED
from offline_rl.data.episode_set import EpisodeSet
from offline_rl.data.schema import layout
from offline_rl.data.schema.header import Header
from offline_rl.data.statistics.tally import Tally
from offline_rl.data.writing.appending import Appender
from offline_rl.data.writing.recorder import one_row
from offline_rl.workers.pool import WorkerPool, worker_count

PolicyLike = str | os.PathLike[str] | Actor | Predicts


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
    supervisor: str | Supervisor | Predicts | None = None,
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
    """Run a policy in an environment, and write each episode to a dataset as it ends.

    Args:
        env: A Gymnasium id, `module:Id`, `module:name`, or a function that returns an environment or a vector
            environment. The copies of a vector environment run one episode each, and are written when all have ended.
        policy: "expert", "random", "keyboard", a run folder, a callable from one observation to one action, a model
            with Stable-Baselines3's `predict`, or the `module:name` of such a callable or model.
        episodes: The number of episodes to record.
        out: A `.jsonl` or `.parquet` file, or a folder for shards, whose name ends in `/`.
        env_args: Keyword arguments for making the environment.
        task: The text for the column `task`, which a run's policy is also told. By default it is the environment's
            `info["task"]`, if there is one.
        seed: The seed from which, together with its id, each episode's own seed is derived.
        noise: The probability that a random action replaces the policy's, at each step.
        supervisor: "keyboard", `module:name`, or a callable that sees each observation, and returns an action to take
            over or None to let the policy act. The column `intervened` marks the steps on which it took over.
        append: Add to an existing `out`, with new episode ids and so with new seeds.
        overwrite: Replace an existing `out`.
        workers: The number of worker processes that run episodes. By default there are none, or two with `ray`.
        ray: The address of a running Ray cluster, on which the workers run.
        keys: For the keyboard, the action of each key by the key's name, in place of the default keys.
        fps: For the keyboard, the number of steps per second. At 0, each step waits for a key.
        file_format: The format of a folder's shards, or of a file whose suffix does not name one.
        shard_bytes: The size in bytes at which a new shard begins.
        trust: Let a run that someone else made import the Python modules that it names.
        progress: A function that is called with 1 after each episode.

    Returns:
        The `path` and the totals of what was recorded, such as `episodes`, `steps` and `return_mean`, as
        `offline-rl record --json` prints them. With a supervisor, `intervened_steps` counts its steps.

    Example:
        ```python
        totals = offline_rl.record("CartPole-v1", "expert", episodes=2, noise=0.1, out="demos.parquet")
        print(totals["steps"], totals["return_mean"])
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
        raise OfflineRLError("One keyboard controls one episode at a time. Leave out --workers and --ray.")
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
        rounds = player.rounds(range(appender.next_id, appender.next_id + episodes))
        for episode in _in_workers(pool, rounds) if workers else player.episodes(rounds):
            appender.add(episode)
            tally.add(episode)
            intervened_steps += int(np.sum(episode.batch.get(INTERVENED, 0)))
            if progress:
                progress(1)
    if tally.header is None:
        raise OfflineRLError("The recording was ended before its first step, so nothing was written.")
    totals = {"path": without_credentials(os.fspath(out)), **tally.totals()}
    return totals if supervisor is None else totals | {"intervened_steps": intervened_steps}


def _in_workers(pool: WorkerPool, rounds: list[range]) -> Iterator[EpisodeSet]:
    """Episodes in the order of their ids, so that the file is the same for any number of workers."""
    waiting, idle, finished = iter(rounds), list(range(len(pool))), {}
    for wanted in rounds:
        while wanted[0] not in finished:
            while idle and (ids := next(waiting, None)) is not None:
                pool.submit(idle.pop(), "play", ids)
            worker, episodes = pool.next_result()
            finished[episodes[0]["eps_id"][0]] = episodes
            idle.append(worker)
        yield from finished.pop(wanted[0])


class _Player:
    def __init__(
        self,
        env: Environment,
        policy: PolicyLike,
        supervisor: str | Supervisor | Predicts | None,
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
        self.supervisor = None if supervisor is None else _supervisor(supervisor, self.env, keyboard)
        self.envs = make_vector_env(env, first=self.env if self._plays_side_by_side(policy) else self.told)
        # Of a user's function we cannot know how likely its choices were.
        is_known = isinstance(self.actor, Agent) or (isinstance(self.actor, Predictor) and self.actor.is_deterministic)
        self.is_deterministic = policy == "expert" or is_known
        self.owns_generators = isinstance(policy, str) or isinstance(supervisor, str) or worker > 0
        metadata = {"policy": _name(policy), "noise": noise, "seed": seed} | provenance(self.env)
        if supervisor is not None:
            metadata["supervisor"] = _name(supervisor)
        if env.args and env_id(self.env) in (None, str(env).rpartition(":")[2]):  # a function's are not its id's
            metadata["env_args"] = stored_args(env.args)
        self.header = Header(self.env.observation_space, self.env.action_space, env_id(self.env), metadata)
        self.has_left = False

    def _plays_side_by_side(self, policy: PolicyLike) -> bool:
        """A person follows one episode at a time, and so does whatever keeps track of a task."""
        if not isinstance(self.env, FirstCopy) or policy == "keyboard" or self.supervisor is not None:
            return False
        with environment_failure():
            self.told.reset(seed=0)
        return not self.told.task

    def rounds(self, ids: range) -> list[range]:
        """The episodes that are played side by side."""
        width = side_by_side(self.actor, self.envs.num_envs)
        return [ids[start : start + width] for start in range(0, len(ids), width)]

    def episodes(self, rounds: list[range]) -> Iterator[EpisodeSet]:
        for ids in rounds:
            yield from self.play(ids)
            if self.has_left:
                return

    def play(self, ids: range) -> list[EpisodeSet]:
        """One episode in each of so many copies. When a person leaves, what they have played is kept, as truncated."""
        seed = derive_seed(self.seed, "episode", ids[0])
        self.random.seed(derive_seed(seed, "noise"))
        if self.owns_generators:
            seed_globals(derive_seed(seed, "policy"))
        episodes, rows, infos, extras = Episodes(self.envs, self.actor, range(seed, seed + len(ids))), [], [], []
        if self.supervisor is not None and hasattr(self.supervisor, "reset"):
            self.supervisor.reset()
        playing = np.arange(len(ids))
        try:
            while not episodes.are_over:
                active = episodes.active
                row, of_step, extra = self._step(episodes)
                rows.append((playing, *(row if len(playing) == len(ids) else take(row, playing))))
                infos.append(of_step)
                extras.append(extra)
                playing = playing if episodes.active is active else episodes.active.nonzero()[0]
        except PlayerLeft:
            self.has_left = True
        return self._split(ids, rows, infos, extras) if rows else []

    def _step(self, episodes: Episodes) -> tuple[tuple[Tree, ...], Sequence[dict[str, Any]], dict[str, Any]]:
        """The policy sees a takeover too, so that its memory and its history stay whole."""
        obs = without_task(episodes.obs)
        intended, state = (self.random.many(obs), ()) if self.actor is self.random else episodes.choose()
        actions, extras = intended, dict[str, Any]()
        if self.noise and (is_noise := self.random.rng.random(len(episodes.active)) < self.noise).any():
            actions = tree_map(functools.partial(arrays.where, is_noise), self.random.many(obs), intended)
        if self.supervisor is not None:
            correction = takeover(self.supervisor, self.envs)
            actions, extras[INTERVENED] = actions if correction is None else correction, correction is not None
        if self.told.task:
            extras["task"] = self.told.task
        new_obs, *outcome, infos = episodes.advance(tree_map(np.copy, actions), state)  # which may be written into
        if extras.get(INTERVENED) and isinstance(self.actor, Agent):
            episodes.memory.drop_plan(self.actor.policy)
        one_row(self.header.observation_space, self.envs.single_obs(0), "the next observation")  # refuses a lossy cast
        return (obs, actions, intended, without_task(new_obs), *outcome), kept(infos), extras

    def _split(self, ids: range, rows: list[Any], infos: list[Any], extras: list[dict[str, Any]]) -> list[EpisodeSet]:
        """Steps of all copies, in the order of time, as the episode of each."""
        copies, obs, actions, intended, new_obs, rewards, terminateds, truncateds = concatenate(rows)
        t = np.repeat(np.arange(len(rows)), [len(row[0]) for row in rows])
        batch = Batch(obs=obs, actions=actions, rewards=rewards, new_obs=new_obs, eps_id=ids[0] + copies, t=t)
        batch = Batch(batch, terminateds=terminateds, truncateds=truncateds).select(*layout.CORE)
        if self.supervisor is None and (logps := self._log_probs(obs, actions, intended)) is not None:
            batch["action_logp"] = logps  # how likely a supervisor is to take over is unknown
        for name in {name: None for extra in extras for name in extra}:
            batch[name] = column_of([extra.get(name) for extra in extras])
        episodes = []
        for own in np.split(np.argsort(copies, kind="stable"), np.bincount(copies).cumsum()[:-1]):
            steps = batch.rows(own)
            steps["truncateds"][-1] |= not steps["terminateds"][-1]
            if any(own_infos := [of_step[copies[own[0]]] for of_step in infos[: len(own)]]):
                steps["infos"] = object_column(own_infos)
            episodes.append(EpisodeSet(steps, np.array([0, len(own)]), self.header))
        return episodes

    def _log_probs(self, obs: Tree, actions: Tree, intended: Tree) -> np.ndarray | None:
        """None where they are not known, or where a point mass among continuous actions leaves no density."""
        at_random = self.random.log_probs(obs)
        if self.actor is self.random or self.noise == 1:
            return at_random
        if at_random is None or not (self.is_deterministic and self.random.is_discrete):
            return None
        agree = [(a == b).reshape(len(a), -1) for a, b in zip(leaves(actions), leaves(intended))]
        return np.log((1 - self.noise) * np.hstack(agree).all(1) + self.noise * np.exp(at_random))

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
        refuse_saved_model(policy)
    if isinstance(policy, os.PathLike) or (isinstance(policy, str) and Path(policy).expanduser().exists()):
        from offline_rl.runs.run import load_policy  # only this needs torch

        return load_policy(policy, trust=trust).for_env(env)
    if isinstance(policy, str) and ":" not in policy:
        raise OfflineRLError(
            f"--policy {policy}: there is no such run. Give expert, random, keyboard, a run's folder or module:name."
        )
    return as_actor(policy, "--policy")


def _supervisor(supervisor: str | Supervisor | Predicts, env: gymnasium.Env, keyboard: dict[str, Any]) -> Supervisor:
    if supervisor == "keyboard":
        return KeyboardSupervisor(env, **keyboard)
    refuse_saved_model(supervisor)
    if isinstance(supervisor, str) and ":" not in supervisor:
        raise OfflineRLError(f"--supervisor {supervisor}: give keyboard, or module:name of a callable.")
    return as_actor(supervisor, "--supervisor")


def _name(player: PolicyLike) -> str:
    if isinstance(player, str | os.PathLike):
        return Path(player).name
    return getattr(player, "__name__", type(player).__name__)
