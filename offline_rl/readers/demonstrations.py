"""A run's demonstrations, read once."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from gymnasium.spaces import Space

from offline_rl.core.environments import Environment
from offline_rl.core.names import Names
from offline_rl.data.dataset import Dataset
from offline_rl.data.demos.gathering import Demos, digest, gather
from offline_rl.data.loading import Sources
from offline_rl.readers.demo_sources import describe, read_for


@dataclass(frozen=True)
class Demonstrations:
    """The plan takes its statistics from them, and readers draw from them. Nothing changes them."""

    data: Demos
    """Fitted to the run's spaces."""
    reading: tuple[dict[str, Any], ...]
    """Each source's paths, and the options that it was read with."""
    digest: str

    @classmethod
    def read(
        cls,
        sources: Sources,
        env: Environment | None,
        both: tuple[Space, Space] | None,
        obs_keys: list[str],
        names: Names,
        needs_actions: bool = True,
        **treatment: bool,
    ) -> Self:
        """`treatment` has the keywords of `gather`."""
        data = gather(read_for(sources, env, needs_actions), both, obs_keys, names, **treatment)
        return cls(data, tuple(describe(sources)), digest(data))


def sample(demos: Demos) -> Dataset:
    """Whole episodes that are enough for statistics: all of them, where they fit in memory."""
    return demos if isinstance(demos, Dataset) else next(demos.pools(np.random.default_rng(0), whole_episodes=True))
