"""The shortest runs that show demonstrations paying. The benchmark in `tools/` has the long ones."""

import numpy as np
import pytest
from gymnasium.spaces import Box

import offline_rl
from offline_rl.algorithms import ALGORITHMS
from offline_rl.algorithms.task import Task

SHORT = {"train_batch_size": 400, "sgd_minibatch_size": 100, "evaluation_duration": 3}


@pytest.fixture
def teacher():
    return offline_rl.record("CartPole-v1", "expert", noise=0.7, episodes=20, out="demos.parquet")["return_mean"]


def test_the_first_updates_from_a_clone_do_not_destroy_it(teacher):
    offline_rl.train("bc", demos="demos.parquet", steps=200, out="clone")
    run = offline_rl.train("ppo", env="CartPole-v1", init="clone", steps=2000, out="run", options=SHORT)
    first, *later = (row["evaluation/return_mean"] for row in run.metrics())
    assert first > teacher and min(later) > 0.7 * first


def test_a_short_run_still_imitates_when_its_policy_first_moves(teacher):
    options = {"imitation.clone_updates": 1, "evaluation_interval": 0, "num_sgd_iter": 1}
    run = offline_rl.train("ppo", env="CartPole-v1", demos="demos.parquet", steps=4000, out="run", options=options)
    assert run.metrics()[-1]["imitation_weight"] == pytest.approx(0.35 * (1 - 2048 / 8000))


def test_the_policy_passes_a_mediocre_teacher_as_the_weight_falls_to_zero(teacher):
    options = SHORT | {"imitation.clone_updates": 200, "evaluation_interval": 0}
    options.pop("evaluation_duration")
    last = offline_rl.train(
        "ppo", env="CartPole-v1", demos="demos.parquet", steps=16_000, out="run", options=options
    ).metrics()[-1]
    assert last["imitation_weight"] == 0 and last["episode_reward_mean"] > 1.3 * teacher


@pytest.mark.parametrize("name", ["ddpg", "td3"])
@pytest.mark.parametrize(("policy", "final_weight", "n_step"), [("expert", 0.05, 5), ("random", 0, 1)])
def test_a_random_teacher_does_not_hold_the_actor_for_the_whole_run(name, policy, final_weight, n_step):
    offline_rl.record("Pendulum-v1", policy, episodes=10, out="demos.parquet")
    options = {"evaluation_interval": 0, "report_interval": 8}
    run = offline_rl.train(name, env="Pendulum-v1", demos="demos.parquet", steps=8, out="run", options=options)
    assert (run.options["imitation"]["weight"][-1][1], run.options["n_step"]) == (final_weight, n_step)
    assert not run.options["critic_layer_norm"]


@pytest.mark.parametrize(("dimensions", "normalized"), [(1, False), (2, True)])
def test_a_skilled_start_normalizes_the_critics_only_with_several_action_dimensions(dimensions, normalized):
    task = Task(Box(-1, 1, (3,)), Box(-1, 1, (dimensions,)), steps=1000, initialized=True)
    assert ALGORITHMS["td3"].defaults(task).get("critic_layer_norm", False) is normalized
    assert ("trust_radius" in ALGORITHMS["sac"].defaults(task)) is normalized


@pytest.mark.parametrize("name", ["td3", "sac"])
@pytest.mark.parametrize("is_sparse", [True, False])
def test_critics_are_averaged_only_where_rewards_are_sparse(name, is_sparse):
    t, box = np.arange(200), Box(-1, 1, (2,))
    wave = np.sin(t[:, None] / [9, 13], dtype=np.float32)
    steps = {"obs": wave, "new_obs": np.roll(wave, -1, 0), "actions": wave / 2, "terminateds": t % 50 == 49}
    demos = offline_rl.Dataset.from_arrays(
        steps | {"rewards": (t % 50 > 45) - 0.1 if is_sparse else wave[:, 0]}, box, box
    )
    defaults = ALGORITHMS[name].defaults(Task(box, box, steps=1000, demos=demos))
    assert defaults.get("average_critics", False) is is_sparse
    assert defaults["actor_lr"] == (1e-4 if is_sparse else 3e-4)
