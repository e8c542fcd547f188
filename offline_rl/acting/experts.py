"""Scripted controllers for Gymnasium's classic control tasks."""

import math

import gymnasium
import numpy as np

from offline_rl.acting.policy import Actor
from offline_rl.core.errors import OfflineRLError


def cartpole(obs: np.ndarray) -> int:
    """Push toward where the pole is falling, and lean it back toward the middle."""
    position, velocity, angle, spin = obs
    return int(0.1 * position + 0.3 * velocity + 4 * angle + spin > 0)


def mountain_car(obs: np.ndarray) -> int:
    """Push with the swing. From rest, start downhill."""
    position, velocity = obs
    return 2 if velocity > 0 or (velocity == 0 and position < -0.49) else 0


def mountain_car_continuous(obs: np.ndarray) -> np.ndarray:
    """The same, gently, because force costs its square."""
    return np.array([0.5 * (mountain_car(obs) - 1)], np.float32)


def acrobot(obs: np.ndarray) -> int:
    """Pump energy in: drive the elbow along its own motion and against the shoulder's."""
    shoulder_spin, elbow_spin = obs[4:]
    return 2 if 0.5 * elbow_spin - shoulder_spin > 0 else 0


def pendulum(obs: np.ndarray) -> np.ndarray:
    """Bring the energy to that of the upright pose, then hold the pose."""
    cos, sin, spin = obs
    if cos > 0.9:
        torque = -10 * math.atan2(sin, cos) - 2 * spin
    else:
        missing_energy = 15 * (1 - cos) - spin**2 / 2
        torque = missing_energy * math.copysign(1, spin)
    return np.clip([torque], -2, 2).astype(np.float32)


EXPERTS: dict[str, Actor] = {
    "CartPole": cartpole,
    "MountainCar": mountain_car,
    "MountainCarContinuous": mountain_car_continuous,
    "Acrobot": acrobot,
    "Pendulum": pendulum,
}


def expert_for(env: gymnasium.Env) -> Actor:
    name = env.spec.name if env.spec else type(env.unwrapped).__name__
    if name not in EXPERTS or env.observation_space != env.unwrapped.observation_space:
        raise OfflineRLError(
            f"There is no built-in expert for this {name}. They exist for {', '.join(EXPERTS)}, as they come. "
            "Give --policy random, a run's folder, or module:name of your own function."
        )
    return EXPERTS[name]
