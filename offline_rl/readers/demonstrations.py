"""A run's demonstrations, read once, and in one way from the command, from Python and when it resumes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from gymnasium.spaces import Space

from offline_rl.core import imports
from offline_rl.core.environments import Environment
from offline_rl.core.names import Names
from offline_rl.core.tasks import tasks_of
from offline_rl.data.dataset import Dataset
from offline_rl.data.demos.gathering import Demos, digest, gather
from offline_rl.data.demos.tasks import episodes_per_task, told, varying_tasks
from offline_rl.data.loading import Sources, Stream, listed, options_of, source_names, with_defaults


@dataclass(frozen=True)
class Demonstrations:
    """The plan takes its statistics from them, and readers draw from them. Nothing changes them."""

    data: Demos
    """Fitted to the run's spaces."""
    reading: tuple[dict[str, Any], ...]
    """Each source's paths, and the options that it was read with."""
    digest: str
    episodes_per_task: Mapping[str, int]

    @classmethod
    def read(
        cls,
        sources: Sources,
        env: Environment | None,
        both: tuple[Space, Space] | None,
        obs_keys: list[str],
        names: Names,
        needs_actions: bool = True,
        finds_tasks: bool = True,
        **treatment: Any,
    ) -> Self:
        """A source that names no environment of its own is read for `env`. `treatment` has the keywords of `gather`.

        Observations hold the task where the space in `both` does or, with `finds_tasks`, where the task varies.
        """
        for_env = [with_defaults(source, {"env": env, "needs_actions": needs_actions}) for source in listed(sources)]
        data = gather(for_env, both, obs_keys, names, **treatment)
        counts = episodes_per_task(data)
        if finds_tasks and not tasks_of(data.observation_space):
            data = told(data, varying_tasks(counts))
        reading = [{"paths": source_names(source), **options_of(source)} for source in listed(sources)]
        named = (each | ({"env": imports.name_of(each["env"])} if "env" in each else {}) for each in reading)
        return cls(data, tuple(named), digest(data), {task: counts[task] for task in sorted(filter(None, counts))})


def readings(demos: Sources | None, settings: Mapping[str, Any]) -> Iterator[Sources | None]:
    """The ways in which a resuming run may come by the demonstrations that it had, the likeliest first."""
    saved = [dict(each) for each in settings.get("demos_reading", [{"paths": [x]} for x in settings.get("demos", [])])]
    paths = [each.pop("paths") for each in saved]
    if demos is None:
        demos = [Stream(own, **options) for own, options in zip(paths, saved)] or None
    elif any(saved):  # the same files may have moved, or have been converted and need no options now
        usual = saved if len(saved) == len(listed(demos)) else [saved[0]] * len(listed(demos))
        yield [with_defaults(source, options) for source, options in zip(listed(demos), usual)]
    yield demos


def sample(demos: Demos) -> Dataset:
    """Whole episodes that are enough for statistics: all of them, where they fit in memory."""
    return demos if isinstance(demos, Dataset) else next(demos.pools(np.random.default_rng(0), whole_episodes=True))
