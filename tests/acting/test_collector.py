import numpy as np
import pytest
from gymnasium.spaces import Box

from offline_rl import Batch, OfflineRLError, Simplex
from offline_rl.acting.collector import Collector
from offline_rl.acting.exploration import ExplorationConfig, NoisyPolicy
from tests.envs import Counter


class Constant:
    def __init__(self, action=(5.0,), extras=lambda batch: {}):
        self.action, self.extras = action, extras

    def compute_actions(self, batch, state, explore):
        return np.tile(self.action, (batch.count, 1)), state, self.extras(batch)


def test_every_row_is_a_real_transition_with_the_true_final_observation():
    collector = Collector(lambda: Counter(3), Constant(), num_envs=2, seed=0)
    batch = collector.collect(10)
    assert batch["obs"].ravel().tolist() == [0, 1, 2, 0, 1] * 2
    assert batch["new_obs"].ravel().tolist() == [1, 2, 3, 1, 2] * 2
    assert batch["truncateds"].tolist() == [0, 0, 1, 0, 0] * 2 and not batch["terminateds"].any()
    assert batch["eps_id"].tolist() == [0, 0, 0, 2, 2, 1, 1, 1, 3, 3]
    assert batch["rewards"].shape == (10,)
    assert (batch["actions"] == 5).all()  # as sampled; the environment got it clipped
    assert collector.take_finished() == [(3, 3), (3, 3)]
    assert collector.collect(2)["t"].tolist() == [2, 2]


def test_state_and_previous_step_start_afresh_with_each_episode():
    class Counting(Constant):
        def initial_state(self):
            return [np.array(10)]

        def compute_actions(self, batch, state, explore):
            return super().compute_actions(batch, [state[0] + 1], explore)

    batch = Collector(lambda: Counter(2), Counting(), num_envs=1, seed=0).collect(4)
    assert batch["state_in"][0].tolist() == [10, 11, 10, 11]
    assert batch["prev_actions"].ravel().tolist() == [0, 2, 0, 2]
    assert batch["prev_rewards"].tolist() == [0, 1, 0, 1]
    assert batch["is_first"].tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize(
    ("extras", "message"),
    [
        (lambda batch: {"note": ["one"]}, "'note' must have 2 rows"),
        (lambda batch: {"note": "text"}, "'note' must have 2 rows"),
        (lambda batch: {"rewards": [0, 0]}, "reserved"),
        (lambda batch: {"late": [0, 0]} if batch["obs"].any() else {}, "'late' on some steps only"),
    ],
)
def test_bad_extras_are_refused(extras, message):
    with pytest.raises(OfflineRLError, match=message):
        Collector(Counter, Constant(extras=extras), num_envs=2, seed=0).collect(4)


def noise(steps, space=None, action=(0.0,), **options):
    policy = NoisyPolicy(Constant(action), space or Box(-10, 10, (1,)), ExplorationConfig(**options), seed=0)
    policy.steps = steps
    state = [np.repeat(part[None], 5000, axis=0) for part in policy.initial_state()]
    actions, _, extras = policy.compute_actions(Batch(obs=np.zeros(5000)), state, True)
    assert extras == {}  # no made-up action_logp
    return actions


def test_noise_is_uniform_at_first_and_then_scaled_once():
    schedule = {"random_timesteps": 100, "scale_timesteps": 100, "final_scale": 0.02}
    assert noise(99, **schedule).std() == pytest.approx(20 / 12**0.5, rel=0.05)
    assert noise(100, **schedule).std() == pytest.approx(1, rel=0.05)
    assert noise(150, **schedule).std() == pytest.approx(0.51, rel=0.05)
    assert noise(900, type="ornstein_uhlenbeck", **schedule).std() == pytest.approx(0.02 * 0.1 * 20 * 0.2, rel=0.05)
    assert np.abs(noise(9999, stddev=100.0)).max() == 10


def test_ornstein_uhlenbeck_state_is_per_environment_and_per_episode():
    config = ExplorationConfig(type="ornstein_uhlenbeck", random_timesteps=0)
    batch = Collector(Counter, NoisyPolicy(Constant((0.0,)), Counter.action_space, config, 0), 2, 0).collect(16)
    drift = batch["state_in"][0].ravel()
    assert (drift == 0).tolist() == [1, 0, 0, 0] * 4
    assert drift[1] != drift[9]


@pytest.mark.parametrize("steps", [0, 5000])
def test_exploration_stays_on_a_simplex(steps):
    actions = noise(steps, Simplex(3), (0.2, 0.3, 0.5))
    np.testing.assert_allclose(actions.sum(1), 1, atol=1e-5)
    np.testing.assert_allclose(actions.mean(0), (0.2, 0.3, 0.5) if steps else 1 / 3, atol=0.02)
