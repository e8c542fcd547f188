"""Making environments from what users name."""

import contextlib
import inspect
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import TracebackType
from typing import Any, NamedTuple, TypeAlias

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.spaces import Space
from gymnasium.wrappers import vector

from offline_rl.core import imports, private
from offline_rl.core.errors import OfflineRLError, located, summary
from offline_rl.core.spaces import flat_size, narrowed, space_tree
from offline_rl.core.vectorized import FirstCopy

EnvLike: TypeAlias = str | Callable[[], gymnasium.Env | gymnasium.vector.VectorEnv]
"""A Gymnasium id, `module:Id`, `module:factory`, or a function that makes an environment or a vector environment."""
NONE = "<none>"
"""A keyword's value in config.toml, since TOML has no null."""
_PASSIVE = (
    *(wrappers.TimeLimit, wrappers.Autoreset, wrappers.RecordEpisodeStatistics, vector.RecordEpisodeStatistics),
    *(wrappers.RecordVideo, wrappers.RenderCollection, wrappers.HumanRendering),
    *(vector.RecordVideo, vector.HumanRendering),
)
_NORMALIZING = (
    *(wrappers.NormalizeObservation, wrappers.NormalizeReward),
    *(vector.NormalizeObservation, vector.NormalizeReward),
)


@dataclass(frozen=True)
class Environment:
    """An environment with keywords for making it, and the entries of its Dict observation to keep."""

    env: EnvLike
    args: Mapping[str, Any] = field(default_factory=dict)
    obs_keys: Sequence[str] = ()
    copies: int = 0
    """Above 0, an id gives its vector environment, of so many copies."""

    def __call__(self, render_mode: str | None = None) -> gymnasium.Env:
        made = make_env(self.env, render=render_mode is not None, args=self.args, copies=self.copies)
        if self.obs_keys and (space := narrowed(made.observation_space, self.obs_keys)) != made.observation_space:
            if not isinstance(made, FirstCopy):
                return wrappers.TransformObservation(made, lambda obs: narrowed(obs, self.obs_keys), space)
            made.observation_space = made.copies.observation_space = space
        return made

    def with_copies(self, count: int) -> "Environment":
        """The same with `count` copies, if it takes an id's vector environment."""
        return replace(self, copies=count) if self.copies else self

    def __str__(self) -> str:
        return imports.name_of(self.env)


def make_env(
    env: EnvLike, render: bool = False, args: Mapping[str, Any] | None = None, copies: int = 0
) -> gymnasium.Env:
    """Make an environment, and check that it can be used.

    Args:
        env: An id or a function.
        render: Ask for pictures. A function that takes no `render_mode` must set it itself.
        args: Keywords for making it.
        copies: Above 0, an id gives its vector environment, of so many copies.

    Returns:
        The environment. A vector environment comes as its `FirstCopy`.
    """
    if lacking := [key for key, value in (args or {}).items() if private.is_withheld(value)]:
        raise OfflineRLError(
            f"{imports.name_of(env)} was made with {', '.join(lacking)}, and secrets and file names are not handed on. "
            f"Give it again with {' '.join(f'--env-arg {key}=...' for key in lacking)}."
        )
    try:
        if isinstance(factory := _factory(env), gymnasium.Env | gymnasium.vector.VectorEnv):
            raise OfflineRLError("Give an environment's id, or a function that makes one, not an instance.")
        asks = render and (factory is None or _takes_render_mode(factory))
        options: dict[str, Any] = {
            key: None if isinstance(x, str) and x == NONE else x for key, x in (args or {}).items()
        }
        options |= {"render_mode": "rgb_array"} if asks else {}
        if factory:
            made = factory(**options)
        else:
            name = str(env).rpartition(":")[2]
            made = gymnasium.make_vec(name, copies, **options) if copies else gymnasium.make(name, **options)
        made = FirstCopy(made) if isinstance(made, gymnasium.vector.VectorEnv) else made
    except OfflineRLError:
        raise
    except gymnasium.error.UnregisteredEnv as error:
        raise OfflineRLError(
            f"Unknown environment '{env}': {error} For one that a package registers, write module:Id."
        ) from error
    except Exception as error:
        hint = " Check --env-arg." if args else ""
        reason = summary(error).partition(" was raised from the environment creator")[0]  # then come all keywords
        raise OfflineRLError(f"Cannot make the environment '{imports.name_of(env)}': {reason}.{hint}") from error
    if not isinstance(made, gymnasium.Env):
        kind = type(made).__name__
        raise OfflineRLError(f"'{imports.name_of(env)}' gave a {kind}, not a gymnasium.Env or Gymnasium's VectorEnv.")
    if copies and not isinstance(made, FirstCopy):
        made.close()
        raise OfflineRLError(
            f"vector_env takes an id's vector environment, and '{imports.name_of(env)}' is a function that gives a "
            "plain one. Leave the option out, or let the function return a gymnasium.vector.VectorEnv."
        )
    space_tree(made.observation_space)
    space_tree(made.action_space)
    refuse_running_statistics(made)
    return made


def layers(env: gymnasium.Env) -> Iterator[gymnasium.Wrapper]:
    """Its wrappers, the outermost first. Those of a vector environment are followed by those of its copies."""
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env
    if isinstance(env, FirstCopy):
        yield from env.wrappers
        yield from layers(env.plain) if env.plain else ()


def refuse_running_statistics(env: gymnasium.Env) -> None:
    """Each copy of such a wrapper has its own, which keep changing, and no recording or checkpoint holds them."""
    for layer in layers(env):
        if isinstance(layer, _NORMALIZING) and layer.update_running_mean:
            raise OfflineRLError(
                f"The environment is wrapped in {type(layer).__name__}, whose running statistics would be lost. "
                "Take it off, as the learners scale observations and rewards themselves, or freeze it with "
                "update_running_mean = False."
            )


def provenance(env: gymnasium.Env, *passive: type) -> dict[str, Any]:
    """For a recording's metadata: the `env_args` and `env_wrappers` in which it differs from what its id makes."""
    if (spec := env.unwrapped.spec) is None:
        return {}
    usual = gymnasium.registry.get(spec.id, spec)
    args = {key: x for key, x in spec.kwargs.items() if key not in usual.kwargs or repr(x) != repr(usual.kwargs[key])}
    args.pop("render_mode", None)
    # `make` puts its checks around what the id's own function gives, which may have wrappers too.
    checks = wrappers.OrderEnforcing, wrappers.PassiveEnvChecker
    added = list(itertools.takewhile(lambda layer: not isinstance(layer, checks), layers(env)))
    own_limit = spec.max_episode_steps if isinstance(env.unwrapped, FirstCopy) else None
    limit = min((x._max_episode_steps for x in added if isinstance(x, wrappers.TimeLimit)), default=own_limit)
    if limit not in (None, usual.max_episode_steps):
        args["max_episode_steps"] = limit
    names = [type(layer).__name__ for layer in added if not isinstance(layer, (*_PASSIVE, *passive))]
    for own in usual.additional_wrappers:
        if own.name in names:
            names.remove(own.name)
    names += ["unwrapped"] * (limit is None and usual.max_episode_steps is not None)
    return {key: value for key, value in {"env_args": stored_args(args), "env_wrappers": names}.items() if value}


def stored_args(args: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords as a recording holds them: without secrets, absolute paths and Python objects."""

    def stored(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            return {key: stored(member) for key, member in value.items()}
        if isinstance(value, list):
            return list(map(stored, value))
        return value if isinstance(value, int | float | str | None) else private.WITHHELD

    return stored(private.without_paths(private.without_secrets(args)))


def _factory(env: EnvLike) -> Callable[..., Any] | None:
    if not isinstance(env, str):
        return env
    module, _, name = env.partition(":")
    if not name:
        return None
    if ("-" in name or "/" in name) and "@" not in env:  # an id, not a Python name
        imports.import_module(module)
        return None
    try:
        return imports.resolve(env)
    except OfflineRLError:
        if name in gymnasium.registry:
            return None
        raise


def _takes_render_mode(factory: Callable[..., gymnasium.Env]) -> bool:
    parameters = inspect.signature(factory).parameters.values()
    return any(each.name == "render_mode" or each.kind is each.VAR_KEYWORD for each in parameters)


def frame_of(env: gymnasium.Env) -> np.ndarray:
    """What the environment looks like now, as bytes `[height, width, 3]`."""
    try:
        frame: Any = env.render()
    except NotImplementedError:
        frame = None
    except Exception as error:
        hint = " Without a screen, set MUJOCO_GL to egl or osmesa." * ("OpenGL" in str(error))
        raise OfflineRLError(f"The environment failed to draw with {located(error)}.{hint}") from error
    if not (isinstance(frame, np.ndarray) and frame.dtype == np.uint8 and frame.ndim == 3 and frame.shape[2] in (3, 4)):
        raise OfflineRLError(
            "The environment draws no pictures. With render_mode='rgb_array', "
            "its render() must give an array of bytes [height, width, 3]."
        )
    return np.ascontiguousarray(frame[..., :3])


def frames_per_second(env: gymnasium.Env) -> float:
    return env.metadata.get("render_fps") or 30


class Facts(NamedTuple):
    """What a plan needs to know of an environment."""

    observation_space: Space
    action_space: Space
    copies: int = 0
    """Those of a vector environment. A plain one has 0."""
    device: Any = None
    """That of a vector environment's tensors, if it gives any."""


def facts_of(env: EnvLike) -> Facts:
    """Make `env`, look at it and close it. A vector environment is reset once, to see what kind of arrays it gives."""
    with contextlib.closing(make_env(env)) as made:
        if not isinstance(vectorized := made.unwrapped, FirstCopy):
            return Facts(made.observation_space, made.action_space)
        with environment_failure():
            vectorized.reset()
        return Facts(made.observation_space, made.action_space, vectorized.copies.num_envs, vectorized.copies.device)


def env_id(env: gymnasium.Env) -> str | None:
    return spec.id if (spec := env.unwrapped.spec) else None


def is_id(env: EnvLike) -> bool:
    """Whether `env` names an id, and no function."""
    return _factory(env) is None


def is_registered(name: str | None) -> bool:
    """Whether an id from a dataset is safe to make: it names no module, and Gymnasium already knows it."""
    return name is not None and ":" not in name and name in gymnasium.registry


def is_same_env(given: EnvLike, own: str | None) -> bool:
    """An id is the same with and without the module that registers it, and a script with and without `.py`."""
    (module, _, name), (own_module, _, own_name) = imports.name_of(given).rpartition(":"), (own or "").rpartition(":")
    is_id = "-" in name or not (module and own_module)
    return name == own_name and (is_id or module.removesuffix(".py") == own_module.removesuffix(".py"))


def are_plain(args: Any) -> bool:
    """Whether keywords from a dataset are safe to pass on: numbers and single words, which name no file or module."""
    if isinstance(args, Mapping | list | tuple):
        return all(map(are_plain, args.values() if isinstance(args, Mapping) else args))
    return isinstance(args, int | float) or (isinstance(args, str) and bool(re.fullmatch(r"[\w-]*", args)))


class environment_failure:  # a class, because it is entered at every step and generators are slower
    """Turns an exception in the block into a message that says where in the environment it arose."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if isinstance(error, Exception) and not isinstance(error, OfflineRLError):
            raise OfflineRLError(f"The environment failed with {located(error)}") from error


class MaskFromInfo(gymnasium.Wrapper):
    """A Gymnasium wrapper that moves the mask of legal actions from `info["action_mask"]` into the observation.

    The observation becomes a Dict with the entries `action_mask` and `observation`. Policies then take only legal
    actions.

    Args:
        env: An environment with discrete actions, whose `reset` and `step` both give `info["action_mask"]`.

    Example:
        ```python
        import gymnasium

        env = offline_rl.MaskFromInfo(gymnasium.make("Taxi-v4"))
        obs, info = env.reset(seed=0)
        assert obs["action_mask"].shape == (6,)
        ```
    """

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        mask = gymnasium.spaces.MultiBinary(flat_size(env.action_space))
        self.observation_space = gymnasium.spaces.Dict(action_mask=mask, observation=env.observation_space)

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        return {"action_mask": info["action_mask"], "observation": obs}, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return {"action_mask": info["action_mask"], "observation": obs}, reward, terminated, truncated, info
