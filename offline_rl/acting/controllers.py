"""Policies from outside: plain callables, and models with Stable-Baselines3's `predict`."""

import inspect
import os
import zipfile
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from offline_rl.acting.policy import Actor, Agent
from offline_rl.core import imports
from offline_rl.core.errors import OfflineRLError


class Predicts(Protocol):
    """A model such as Stable-Baselines3's."""

    def predict(self, observation: Any, state: Any, episode_start: Any, deterministic: bool) -> tuple[Any, Any]: ...


class Predictor:
    """A model with Stable-Baselines3's `predict`, as a callable from one observation to its deterministic action.

    It keeps a recurrent model's state. Observations are normalised by the `VecNormalize` that the model has, if any,
    and their `action_mask` goes to a model that takes masks.

    Args:
        model: Its `predict(obs, ...)` gives the action and the next state.
    """

    def __init__(self, model: Any) -> None:
        self.model, self.__name__ = model, type(model).__name__
        self._normalizer = getattr(model, "get_vec_normalize_env", lambda: None)()
        parameters = inspect.signature(model.predict).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        self._keywords = {*parameters, *("state", "episode_start", "deterministic") * takes_any}
        self.is_deterministic = "deterministic" in self._keywords
        self.takes_batches = any(kind.__module__.startswith("stable_baselines3.") for kind in type(model).__mro__)
        """Whether `predict` is known to answer for several environments at once."""
        self.has_memory = False
        """Whether the model has answered with a state."""
        # An on-policy model keeps raw observations only under VecNormalize, and is saved with them but without that.
        was_normalized = hasattr(model, "rollout_buffer") and getattr(model, "_last_original_obs", None) is not None
        if was_normalized and not self._normalizer:
            raise OfflineRLError(
                f"This {self.__name__} was trained under VecNormalize, and was loaded without its statistics. Load it "
                "with env=VecNormalize.load(path, venv). If the observations need no normalising, give model.policy."
            )
        self.reset()

    def reset(self) -> None:
        """Start an episode."""
        self._state, self._is_first = None, True

    def __call__(self, obs: Any, copies: int = 1) -> Any:
        """With several `copies`, whose episodes began together, `obs` and the answer have a row for each."""
        keywords = {"state": self._state, "episode_start": np.full(copies, self._is_first), "deterministic": True}
        if "action_masks" in self._keywords:
            if not (isinstance(obs, dict) and "action_mask" in obs):
                raise OfflineRLError(
                    f"{self.__name__} takes action masks, and the observation has no entry 'action_mask'. "
                    "Give a function that finds the mask and calls predict(obs, action_masks=mask)."
                )
            keywords["action_masks"] = np.asarray(obs["action_mask"], bool)
        obs = np.asarray(obs) if isinstance(obs, np.ndarray) else obs  # and no subclass
        obs = self._normalizer.normalize_obs(obs) if self._normalizer else obs
        answer = self.model.predict(obs, **{key: x for key, x in keywords.items() if key in self._keywords})
        if not (isinstance(answer, tuple) and len(answer) == 2):
            raise OfflineRLError(
                f"{self.__name__}.predict must give the action and a state, as in Stable-Baselines3. "
                "For any other model, give a function from one observation to one action."
            )
        (action, self._state), self._is_first = answer, False
        self.has_memory |= self._state is not None
        return action

    def __deepcopy__(self, memo: Any) -> "Predictor":
        """For another episode. The model holds no state, so it is shared."""
        return Predictor(self.model)


def is_policy(thing: Any) -> bool:
    """Whether `thing` is a callable or has `predict`, and so is no run, name or list of them."""
    return callable(thing) or hasattr(thing, "predict")


def as_actor(given: Any, role: str = "The policy") -> Actor:
    """A policy from outside, as a callable from one observation to one action.

    Args:
        given: A callable, an object with Stable-Baselines3's `predict`, a class of either that takes no arguments, or
            the `module:name` of any of these.
        role: What a message calls it.

    Returns:
        The callable. If it has a `reset()`, that is to be called before each episode.
    """
    thing = imports.resolve(given)
    thing = thing() if isinstance(thing, type) else thing
    if _has_predict(thing):
        return Predictor(thing)
    if not callable(thing):
        raise OfflineRLError(
            f"{role} {given} must be callable, from one observation to one action, or have Stable-Baselines3's predict."
        )
    return thing


def _has_predict(thing: Any) -> bool:
    """Stable-Baselines3's policies are callable too, as any torch module is, but `forward` does not give the action."""
    if isinstance(thing, Agent) or not callable(getattr(thing, "predict", None)):
        return False
    return not callable(thing) or "episode_start" in inspect.signature(thing.predict).parameters


def is_python_name(given: Any) -> bool:
    """Whether `given` is written as `module:name`, and is not the path of anything."""
    if not (isinstance(given, str) and ":" in given):
        return False
    return len(Path(given).parts) == 1 and not Path(given).expanduser().exists()


def refuse_saved_model(given: Any) -> None:
    """Stable-Baselines3's zip files hold pickles, and loading one runs its code. That is for the user to decide."""
    if isinstance(given, str | os.PathLike) and zipfile.is_zipfile(path := Path(given).expanduser()):
        with zipfile.ZipFile(path) as archive:
            if "_stable_baselines3_version" in archive.namelist():
                raise OfflineRLError(
                    f"{given} is a Stable-Baselines3 model, and loading one runs the code in it. If you trust it, "
                    f"write `model = PPO.load({os.fspath(given)!r})`, with its own class, in a file teacher.py, and "
                    "give teacher:model. In Python, give the loaded model."
                )


def side_by_side(actor: Actor, copies: int) -> int:
    """In how many of `copies` environments an `actor` can play at once. One with a `reset` may remember its episode."""
    takes_batches = isinstance(actor, Agent) or (isinstance(actor, Predictor) and actor.takes_batches)
    return copies if takes_batches or not hasattr(actor, "reset") else 1
