import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import offline_rl
from offline_rl import Batch, OfflineRLError
from offline_rl.algorithms.ppo import decisions
from tests.algorithms.test_flow import SMALL, walks


class Rightward(gymnasium.Env):
    observation_space, action_space = Box(-1, 1, (1,)), Box(-2, 2, (1,))

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.zeros(1, np.float32), float(action[0]), self.t == 21, False, {}


def test_a_plan_is_one_decision_with_all_its_rewards():
    t = np.arange(6.0)
    steps = Batch(
        obs=t, past_obs=(t - 1)[:, None], new_obs=t + 1, noise=10 * t, rewards=t, eps_id=np.array([0] * 4 + [1] * 2)
    )
    steps.update(begins_plan=np.isin(t, [1, 3, 4]), terminateds=t == 3, truncateds=t < 0)
    found = {name: column.tolist() for name, column in decisions(steps).items()}
    assert (found["actions"], found["rewards"], found["new_obs"]) == ([10, 30, 40], [3, 3, 9], [3, 4, 6])
    assert (found["terminateds"], found["new_past_obs"]) == ([False, True, False], [[2], [3], [5]])


@pytest.mark.parametrize("workers", [0, 1])
def test_ppo_starts_as_the_clone_improves_it_without_changing_it_and_exports(workers):
    demos = walks(np.random.default_rng(0).normal(0, 0.5, (40, 1)).repeat(8, axis=1))
    clone = offline_rl.train(
        "flow", demos=demos, steps=40, out="clone", options=SMALL | {"model.chunks.sampling_steps": 2}
    )
    options = {
        "train_batch_size": 200,
        "sgd_minibatch_size": 100,
        "num_sgd_iter": 4,
        "evaluation_duration": 1,
        "lr": 0.03,
    }
    task = {"env": Rightward, "init": clone, "out": "run", "workers": workers, "options": options}
    offline_rl.train("ppo", steps=601, **task)
    run = offline_rl.train("ppo", steps=1000, resume=True, **task)
    first, *_, last = (row["evaluation/return_mean"] for row in run.metrics())
    assert first == pytest.approx(offline_rl.evaluate(clone, Rightward, episodes=1).return_mean) and last > first + 2
    torch.testing.assert_close(run.load_model("last").head.state_dict(), clone.load_model().head.state_dict())

    state = torch.zeros(1, offline_rl.export(run, "policy.pt2")["inputs"][1]["shape"][1])
    exported, policy = torch.export.load("policy.pt2").module(), run.load_policy()
    for _ in range(5):
        action, state = exported(torch.zeros(1, 1), state)
        assert action.item() == pytest.approx(policy([0]).item(), abs=1e-5)
    with pytest.raises(OfflineRLError, match="steered"):
        offline_rl.Trainer("flow", demos=demos, init=run, steps=1, out="again")
