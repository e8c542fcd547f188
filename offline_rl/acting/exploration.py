"""Exploring with deterministic policies."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from gymnasium.spaces import Box, Discrete, Space
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from offline_rl.acting.policy import Decision, TrainablePolicy, initial_state
from offline_rl.core.arrays import copied, like, on_host, where
from offline_rl.core.batch import Batch
from offline_rl.core.options import Fraction, Options
from offline_rl.core.schedules import value_at
from offline_rl.core.spaces import Simplex, action_mask


class ExplorationConfig(Options):
    type: Literal["gaussian", "ornstein_uhlenbeck"] = "gaussian"
    """The kind of noise that is added to the actor's actions while collecting. With a `Simplex` action space, actions
    are instead drawn from a Dirichlet distribution around the actor's action."""
    random_timesteps: NonNegativeInt = 1000
    """The number of environment steps at the start of the run that take uniformly random actions."""
    stddev: NonNegativeFloat = 0.1
    """The standard deviation of Gaussian exploration noise, as a fraction of half the action range."""
    ou_theta: Fraction = 0.15
    """The fraction by which Ornstein-Uhlenbeck noise decays toward 0 at each step."""
    ou_sigma: NonNegativeFloat = 0.2
    """The standard deviation of the random increment that Ornstein-Uhlenbeck noise receives at each step."""
    ou_base_scale: NonNegativeFloat = 0.1
    """The factor that scales Ornstein-Uhlenbeck noise to the actions, as a fraction of the whole action range."""
    initial_scale: NonNegativeFloat = 1.0
    """The factor on the exploration noise at the end of the initial random steps."""
    final_scale: NonNegativeFloat = 1.0
    """The factor on the exploration noise from `scale_timesteps` steps after the initial random steps."""
    scale_timesteps: PositiveInt = 10_000
    """The number of environment steps over which the noise's factor moves from `initial_scale` to `final_scale`."""

    def idle_options(self, action_space: Space) -> dict[str, str]:
        of_drift = ("ou_theta", "ou_sigma", "ou_base_scale")
        if isinstance(action_space, Simplex):
            idle = dict.fromkeys(("type", *of_drift), "actions on a Simplex are drawn from a Dirichlet")
        else:
            idle = dict.fromkeys(of_drift if self.type == "gaussian" else ("stddev",), f"the noise is {self.type}")
        if self.initial_scale == self.final_scale:
            idle["scale_timesteps"] = "initial_scale and final_scale are the same"
        if "stddev" not in idle and not self.stddev:
            idle |= dict.fromkeys(("initial_scale", "final_scale", "scale_timesteps"), "stddev is 0")
        return {f"exploration_config.{key}": reason for key, reason in idle.items()}


class _Explorer:
    """Strays from a deterministic policy, by an amount that follows the step count."""

    def __init__(self, policy: TrainablePolicy, seed: int, schedule: list[list[float]]) -> None:
        self.policy, self.rng, self.schedule, self.steps = policy, np.random.default_rng(seed), schedule, 0

    @property
    def scale(self) -> float:
        return value_at(self.schedule, self.steps)

    def initial_state(self) -> Sequence[np.ndarray]:
        return [part[0] for part in initial_state(self.policy, 1)]

    def advance(self, steps: int) -> dict[str, float]:
        self.steps = steps
        return {"exploration_scale": self.scale}

    def get_weights(self) -> tuple[Any, int]:
        return self.policy.get_weights(), self.steps

    def set_weights(self, weights: tuple[Any, int]) -> None:
        self.policy.set_weights(weights[0])
        self.steps = weights[1]


class NoisyPolicy(_Explorer):
    """Adds exploration noise. Ornstein-Uhlenbeck noise is part of the state: one per environment, reset per episode.

    It reports no `action_logp`: after clipping, these actions have no usable density.
    """

    def __init__(
        self, policy: TrainablePolicy, space: Box, config: ExplorationConfig, seed: int, spread: Sequence[float] = ()
    ) -> None:
        """The noise is shared out among the actions in proportion to `spread`."""
        start, end = config.random_timesteps, config.random_timesteps + config.scale_timesteps
        super().__init__(policy, seed, [[start, config.initial_scale], [end, config.final_scale]])
        self.space, self.config = space, config
        width = space.high.astype(np.float64) - space.low
        self.bounded = width < 1e9
        self.width = np.where(self.bounded, width, 1.0)
        self.noise_width = self.width * np.divide(spread, np.mean(spread)) if spread else self.width
        self.correlated = config.type == "ornstein_uhlenbeck" and not isinstance(space, Simplex)

    def initial_state(self) -> Sequence[np.ndarray]:
        inner = super().initial_state()
        return [*inner, np.zeros(self.space.shape)] if self.correlated else inner

    def compute_actions(self, batch: Batch, state: Sequence[np.ndarray], explore: bool) -> Decision:
        config = self.config
        inner_state, drift = (state[:-1], list(state[-1:])) if self.correlated else (state, [])
        actions, inner_state, extras = self.policy.compute_actions(batch, inner_state, False)
        if explore:
            normal = self.rng.standard_normal(actions.shape)
            if isinstance(self.space, Simplex):
                actions = like(self._on_simplex(on_host(actions)), actions)
            elif self.steps < config.random_timesteps:
                uniform = self.space.low + self.width * self.rng.random(actions.shape)
                actions = like(np.where(self.bounded, uniform, normal), actions)
            elif self.correlated:
                drift = [(1 - config.ou_theta) * drift[0] + like(config.ou_sigma * normal, actions)]
                actions = actions + like(self.scale * config.ou_base_scale * self.noise_width, actions) * drift[0]
            else:
                actions = actions + like(self.scale * config.stddev * self.noise_width / 2 * normal, actions)
        actions = actions.clip(like(self.space.low, actions), like(self.space.high, actions))
        return copied(actions, np.float32), [*inner_state, *drift], extras

    def _on_simplex(self, actions: np.ndarray) -> np.ndarray:
        if self.steps < self.config.random_timesteps:
            return self.rng.dirichlet(np.ones(self.space.shape), len(actions))
        # A share of 1/2 then varies by about `stddev` of half its range, like a Gaussian-noised action.
        concentration = 1 / max(self.scale * self.config.stddev, 1e-4) ** 2
        draws = self.rng.standard_gamma(concentration * actions + 0.1)  # one Dirichlet for each row, once normalised
        return draws / draws.sum(1, keepdims=True)


class EpsilonConfig(Options):
    initial_epsilon: Fraction = 1.0
    """The probability of a random action at the start of the run."""
    final_epsilon: Fraction = 0.03
    """The probability of a random action after `epsilon_timesteps` environment steps."""
    epsilon_timesteps: PositiveInt = 10_000
    """The number of environment steps over which epsilon moves linearly from `initial_epsilon` to `final_epsilon`."""

    def idle_options(self) -> dict[str, str]:
        is_level = self.initial_epsilon == self.final_epsilon
        return {"exploration_config.epsilon_timesteps": "epsilon does not change"} if is_level else {}


class EpsilonGreedy(_Explorer):
    """Now and then takes a uniformly random action among the legal ones."""

    def __init__(
        self, policy: TrainablePolicy, space: Discrete, mask_key: str, config: EpsilonConfig, seed: int
    ) -> None:
        super().__init__(policy, seed, [[0, config.initial_epsilon], [config.epsilon_timesteps, config.final_epsilon]])
        self.space, self.mask_key = space, mask_key

    def compute_actions(self, batch: Batch, state: Sequence[np.ndarray], explore: bool) -> Decision:
        actions, state, extras = self.policy.compute_actions(batch, state, False)
        if explore and (strays := self.rng.random(len(actions)) < self.scale).any():
            mask = action_mask(batch["obs"], self.mask_key)
            draws = self.rng.random((len(actions), self.space.n)) + (0 if mask is None else on_host(mask) > 0)
            actions = where(strays, draws.argmax(1) + self.space.start, actions)
        return actions, state, extras
