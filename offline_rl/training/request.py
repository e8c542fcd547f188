"""The keywords of `train` and `Trainer`, and the request that a plan is made from."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, Self

import gymnasium
import numpy as np

from offline_rl.core import imports
from offline_rl.core.environments import EnvLike
from offline_rl.core.errors import OfflineRLError
from offline_rl.core.names import Names
from offline_rl.core.options import dotted
from offline_rl.data.loading import Sources
from offline_rl.runs.run import Row, Run
from offline_rl.runs.trust import MODEL_KEYS, model_names

NO_CLUSTER = "none"
"""As `ray`, it keeps a resuming run off the cluster that it remembers."""


def options_by_name(options: Mapping[str, Any]) -> dict[str, Any]:
    """With dotted keys, and with `module:name` in place of classes."""
    return {key: imports.name_of(value) if key in MODEL_KEYS else value for key, value in dotted(options).items()}


def asks_to_stop(on_row: Callable[[Row], object] | None, row: Row) -> bool:
    """Show `on_row` a copy of the row. Only False ends a run, so that a function which returns nothing does not."""
    answer = on_row(dict(row)) if on_row is not None else None
    return answer is False or answer is np.False_


@dataclass(eq=False, repr=False)
class Arguments:
    """A run as the user asked for it. None stands for what was left out. `Trainer` explains each."""

    algorithm: str | type
    _: KW_ONLY
    steps: int
    out: str | Path
    env: EnvLike | None = None
    env_args: Mapping[str, Any] | None = None
    task: str | None = None
    demos: Sources | None = None
    hold_out: float | None = None
    seed: int | None = None
    device: str = "auto"
    init: str | Path | Run | None = None
    workers: int | None = None
    ray: str | None = None
    recipe: str | None = None
    options: Mapping[str, Any] | None = None
    compile: bool = False
    tensorboard: bool = False
    resume: bool = False
    overwrite: bool = False
    trust: bool = False
    progress: Callable[[int], None] | None = None
    on_row: Callable[[Row], object] | None = None

    def by_name(self) -> dict[str, Any]:
        """With `module:name` in place of classes and functions, as config.toml and workers need them."""
        if isinstance(self.env, gymnasium.Env):
            raise OfflineRLError("Give an environment's id, or a function that makes one, not an instance.")
        if not (self.on_row is None or callable(self.on_row)):
            raise OfflineRLError(f"on_row takes a function of one row of metrics, and not {self.on_row!r}.")
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(Arguments)} | {
            "algorithm": imports.name_of(self.algorithm),
            "env": None if self.env is None else imports.name_of(self.env),
            "device": str(self.device),
            "options": options_by_name(self.options or {}),
        }


@dataclass(eq=False, repr=False, kw_only=True)
class Request(Arguments):
    """The same by name, with dotted options and the run in `init` opened. A resuming run adds what it stored."""

    algorithm: str
    env: str | None
    init: Run | None
    options: Mapping[str, Any]
    spaces: tuple[gymnasium.Space, gymnasium.Space] | None = None
    """Those to take where there is no environment, if not the data's."""
    names: Names | None = None
    """Those to align the data to, if not the ones of `init`."""
    reads_for_env: bool = True
    """Whether files are read for the environment, whose spaces and time limit decide what they leave open."""

    @property
    def python_names(self) -> list[Any]:
        """Whatever the user gave that may name Python."""
        return [self.algorithm, self.env, *self.options.values()]

    @classmethod
    def of(cls, arguments: Arguments) -> Self:
        init = None if arguments.init is None else Run(arguments.init, arguments.trust)
        request = dataclasses.replace(cls(**arguments.by_name()), init=init)
        if init:
            init.check_trust(model_names(init.options), request.python_names)
        return request
