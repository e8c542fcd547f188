"""The task as one more entry of the observation, so that networks, critics and readers need not know of it.

A Dict gains the entry `TASK`, and any other observation is put beside that in a Dict. The entry's space lists the
tasks' texts, so the list goes wherever the observation space does.
"""

import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any

import gymnasium
from gymnasium.spaces import Dict, Space

from offline_rl.core.batch import Tree
from offline_rl.core.environments import Environment
from offline_rl.core.errors import OfflineRLError, suggestion
from offline_rl.core.spaces import OBS, TASK, Tasks

_MOST_LISTED = 200
_MOST_RESETS = 1000


def tasks_of(space: Space | None) -> list[str]:
    """The tasks that an observation space tells apart, in the order of their numbers. Most spaces have none."""
    return list(space[TASK].texts) if isinstance(space, Dict) and TASK in space.spaces else []  # type: ignore[attr-defined]


def with_tasks(space: Space, tasks: Sequence[str]) -> Space:
    """An observation space with an entry for these tasks. Without any, it stays as it is."""
    if not tasks:
        return space
    return Dict([*(space.spaces.items() if isinstance(space, Dict) else [(OBS, space)]), (TASK, Tasks(tasks))])


def with_task(obs: Tree, number: Any) -> Tree:
    """An observation with the number of its task, or a column of them with a column of numbers."""
    return {**(obs if isinstance(obs, dict) else {OBS: obs}), TASK: number}


def without_task(whole: Any) -> Any:
    """An observation, a column of them or their space, as the environment or the file has it."""
    members = whole.spaces if isinstance(whole, Dict) else whole
    if not isinstance(members, dict) or TASK not in members:
        return whole
    others = [(key, member) for key, member in members.items() if key != TASK]
    return members[OBS] if OBS in members else Dict(others) if isinstance(whole, Dict) else dict(others)


def input_name(path: str) -> str:
    """What users call a leaf of an observation that may have a task: `task`, or its path without the task."""
    return "task" if path == f"obs.{TASK}" else path.replace(f".{OBS}", "", 1)


def text_of(value: Any) -> str | None:
    """The task that a cell or an `info` names, by a text or a whole number. Anything else names none."""
    if isinstance(value, numbers.Real) and float(value).is_integer():
        return str(int(float(value)))
    return (str(value).strip() or None) if isinstance(value, str) else None


def number_of(task: Any, tasks: Sequence[str], remedy: str = "") -> int:
    """The place of a task among a policy's. A missing or unknown one is refused, with the list."""
    if (text := text_of(task)) in tasks:
        return tasks.index(text)
    if not tasks:
        raise OfflineRLError(
            f"The policy learned from data without tasks, so it cannot be told {task!r}. Leave it out."
        )
    problem = f"The policy has not learned the task {task!r}.{suggestion(text or '', tasks)}"
    problem = "The policy has to be told its task." if task is None else problem
    raise OfflineRLError(f"{problem} {remedy}{' ' * bool(remedy)}It knows {listed(tasks)}.")


def listed(tasks: Sequence[str]) -> str:
    """For a message."""
    more = f" and {len(tasks) - _MOST_LISTED:,} more" * (len(tasks) > _MOST_LISTED)
    return ", ".join(map(repr, tasks[:_MOST_LISTED])) + more


class TellsTask(gymnasium.Wrapper):
    """Keeps track of each episode's `task` and, given a policy's `tasks`, adds its number to the observation.

    The environment's own `info["task"]` decides, at a reset or a step. Where it gives none, the task is the one that
    it was asked for with `reset(options={"task": ...})`: the `wanted` one or, with `in_turn`, each of the `tasks`.
    """

    def __init__(
        self, env: gymnasium.Env, tasks: Sequence[str] = (), wanted: str | None = None, in_turn: bool = False
    ) -> None:
        super().__init__(env)
        self.observation_space = with_tasks(env.observation_space, tasks)
        self._tasks, self._wanted, self._in_turn, self._turn = list(tasks), text_of(wanted), in_turn, -1
        self.task: str | None = None
        self.names_task = False
        """Whether the environment itself named the task of this episode."""
        if tasks and wanted is not None:
            number_of(wanted, tasks)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._turn, asked = self._turn + 1 if seed is None else seed, self._wanted
        if asked is None and self._in_turn and self._tasks:
            asked = self._tasks[self._turn % len(self._tasks)]
        options, others = options if asked is None else {"task": asked, **(options or {})}, set[str]()
        for attempt in range(_MOST_RESETS):  # an environment that draws its own tasks has to come by the wanted one
            obs, info = self.env.reset(seed=None if attempt else seed, options=options)
            own = text_of(info.get("task"))
            if own is None or self._wanted in (None, own):
                self.task, self.names_task = own or asked, own is not None
                return self._told(obs), info
            others.add(own)
            if attempt >= 20 * len(others):
                break
        raise OfflineRLError(
            f"--task is {self._wanted!r}, and the environment's info names only {listed(sorted(others))}. "
            "Leave out --task, or choose the environment's task with --env-arg."
        )

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if "task" in info:
            self.task = text_of(info["task"]) or self.task
        return self._told(obs), reward, terminated, truncated, info

    def _told(self, obs: Any) -> Any:
        if not self._tasks:
            return obs
        remedy = (
            "The environment's info names it." if self.task else "Give --task, or have the environment's info name it."
        )
        return with_task(obs, number_of(self.task, self._tasks, remedy))


@dataclasses.dataclass(frozen=True)
class EnvironmentWithTasks(Environment):
    """Each copy is wrapped in `TellsTask`."""

    tasks: Sequence[str] = ()
    wanted: str | None = None
    ignores_task: bool = False
    """Whether it was found to name no task, so that its returns do not say how well a policy did as it was told."""

    def __call__(self, render_mode: str | None = None) -> TellsTask:
        return TellsTask(super().__call__(render_mode), self.tasks, self.wanted, in_turn=True)
