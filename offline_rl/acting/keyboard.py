"""A person as the policy or its supervisor: a window shows the environment, and keys choose the actions."""

import contextlib
import logging
import os
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete, Space

from offline_rl.core import imports, spaces
from offline_rl.core.batch import take
from offline_rl.core.environments import frame_of, frames_per_second
from offline_rl.core.errors import DataError, OfflineRLError
from offline_rl.data.writing.recorder import one_row

log = logging.getLogger(__name__)

IDLE = "none"
_AXES = (("left", "right"), ("down", "up"), ("a", "d"), ("s", "w"))


class PlayerLeft(OfflineRLError):
    """The person pressed Escape, or closed the window."""


def default_keys(space: Space) -> dict[str, Any]:
    """Actions by the name of their key. Under `IDLE` is the one for when no key is down."""
    if isinstance(space, Discrete) and space.n <= 10:
        actions = [int(space.start) + index for index in range(space.n)]
        keys = {str(index): action for index, action in enumerate(actions)}
        if space.n <= 3:
            keys |= {"left": actions[0], "right": actions[-1]}
        return keys | ({} if space.n == 2 else {IDLE: actions[int(space.n == 3)]})
    if isinstance(space, Box) and not isinstance(space, spaces.Simplex) and space.low.size <= len(_AXES):
        idle = np.clip(np.zeros(space.shape), space.low, space.high)
        keys = {IDLE: idle.tolist()}
        for index, names in zip(np.ndindex(space.shape), _AXES):
            for name, bound, step in zip(names, (space.low[index], space.high[index]), (-1, 1)):
                action = idle.copy()
                action[index] = bound if np.isfinite(bound) else idle[index] + step
                keys[name] = action.tolist()
        return keys
    raise OfflineRLError(f"There are no default keys for {space}. Give your own, as in --key left=0 --key {IDLE}=1.")


class Keyboard:
    """`keys` replaces the default keys. With an `fps` of 0, each step waits for a key."""

    def __init__(self, env: gymnasium.Env, keys: Mapping[str, Any] | None = None, fps: float | None = None) -> None:
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        self._pygame = pygame = imports.optional("pygame", "keyboard")
        self._env, self._fps = env, frames_per_second(env) if fps is None else fps
        with contextlib.suppress(pygame.error):
            pygame.display.init()
        # Without a screen, SDL falls back on one that nobody sees.
        unseen = () if "SDL_VIDEODRIVER" in os.environ else ("dummy", "offscreen")
        if not pygame.display.get_init() or pygame.display.get_driver() in unseen:
            raise OfflineRLError("The keyboard needs a screen, and none was found. Run it on a desktop.")
        keys = self._all_keys(keys or default_keys(env.action_space))
        actions = {name: self._checked(name, action) for name, action in keys.items()}
        self._idle = actions.pop(IDLE, None)
        self._actions = {self._code(name): action for name, action in actions.items()}
        self._held: list[int] = []
        self._clock, self._window = pygame.time.Clock(), None
        self._last = next(iter(self._actions.values()), self._idle)
        log.info("Keys: %s. Escape ends the recording.", ", ".join(f"{name} = {x}" for name, x in keys.items()))

    def _all_keys(self, keys: Mapping[str, Any]) -> Mapping[str, Any]:
        return keys

    def _code(self, name: str) -> int:
        try:
            return self._pygame.key.key_code(name)
        except ValueError:
            raise OfflineRLError(f"--key {name}: no key has that name. Try left, space, a, 1 or {IDLE}.") from None

    def _checked(self, name: str, action: Any) -> Any:
        space = self._env.action_space
        with contextlib.suppress(DataError, OverflowError):
            if space.contains(taken := take(one_row(space, action, "the action"), 0)):
                return taken
        raise OfflineRLError(f"--key {name}: {action!r} is not an action of {space}.")

    def reset(self) -> None:
        """Show the first frame for a moment, so that the person can get ready."""
        self._draw()
        if self._fps:
            self._pygame.time.wait(int(min(1000, 20_000 / self._fps)))

    def __call__(self, obs: Any) -> Any:
        return self._action_for(self._wait_for_step())

    def _wait_for_step(self) -> list[int]:
        """Show the environment, and give the keys that are down when the step is due."""
        self._draw()
        self._clock.tick(self._fps)
        return self._keys_down() if self._fps else [self._next_key()]

    def _action_for(self, down: list[int]) -> Any:
        if isinstance(self._env.action_space, Box) and self._idle is not None:  # keys on different axes combine
            moves = sum(self._actions[key] - self._idle.astype(float) for key in down)
            return spaces.clip(self._env.action_space, self._idle + moves)
        if down:
            self._last = self._actions[down[-1]]
        return self._last if down or self._idle is None else self._idle

    def _keys_down(self) -> list[int]:
        """Those that are held, and those that were tapped since the last step, with the latest last."""
        pressed = [event.key for event in self._pygame.event.get() if self._is_press(event)]
        return list(dict.fromkeys(reversed([*self._held, *pressed])))[::-1]

    def _next_key(self) -> int:
        while not self._is_press(event := self._pygame.event.wait(100)):
            self._pygame.display.flip()
        return event.key

    def _is_press(self, event: Any) -> bool:
        """Also keeps track of the keys that are held."""
        pygame = self._pygame
        if event.type == pygame.QUIT or (event.type == pygame.KEYDOWN and event.key == pygame.K_ESCAPE):
            raise PlayerLeft
        if event.type not in (pygame.KEYDOWN, pygame.KEYUP) or event.key not in self._actions:
            return False
        self._held = [key for key in self._held if key != event.key] + [event.key] * (event.type == pygame.KEYDOWN)
        return event.type == pygame.KEYDOWN

    def _draw(self) -> None:
        pygame, frame = self._pygame, frame_of(self._env)
        if self._window is None:
            zoom = max(400 // max(frame.shape[:2]), 1)
            self._window = pygame.display.set_mode((frame.shape[1] * zoom, frame.shape[0] * zoom))
            pygame.display.set_caption("offline-rl: Escape ends the recording")
        picture = pygame.surfarray.make_surface(frame.swapaxes(0, 1))
        self._window.blit(pygame.transform.scale(picture, self._window.get_size()), (0, 0))
        pygame.display.flip()

    def close(self) -> None:
        self._pygame.display.quit()


class KeyboardSupervisor(Keyboard):
    """Takes over for as long as a key is down. The space bar takes the action that no key would in a `Keyboard`."""

    def __init__(self, env: gymnasium.Env, keys: Mapping[str, Any] | None = None, fps: float | None = None) -> None:
        super().__init__(env, keys, fps)
        if self._fps:
            log.info("The policy acts while no key is down.")
        else:
            if (enter := self._code("return")) in self._actions:
                raise OfflineRLError("With --fps 0, return lets the policy take a step. Give --key another key.")
            self._actions[enter] = None
            log.info("Return lets the policy take a step.")

    def _all_keys(self, keys: Mapping[str, Any]) -> Mapping[str, Any]:
        return {"space": keys[IDLE], **keys} if IDLE in keys else keys

    def __call__(self, obs: Any) -> Any:
        down = [key for key in self._wait_for_step() if self._actions[key] is not None]
        return self._action_for(down) if down else None
