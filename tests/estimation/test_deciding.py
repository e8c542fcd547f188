"""Choosing among checkpoints and controllers without a simulator."""

import contextlib

import numpy as np
import pytest
import torch

import offline_rl
from offline_rl import Dataset, OfflineRLError
from offline_rl.estimation import support
from offline_rl.estimation.endings import possible_returns
from offline_rl.estimation.logged import choices
from tests.estimation.test_ope import GAMMA, TARGET, logs, steady, truth
from tests.helpers import cli, cli_json, refused
from tests.learners import tiny
from tests.pretend_gpu import pretend_gpus

pytestmark = pytest.mark.filterwarnings("ignore::offline_rl.OfflineRLWarning")


def controller(obs):
    return -0.3 * obs


def drifting(noise=0.3, steps=600):
    """A level that the action moves, and that should stay at 0."""
    rng, obs, actions = np.random.default_rng(0), np.ones((steps + 1, 1), np.float32), np.zeros((steps, 1), np.float32)
    for t in range(steps):
        actions[t] = controller(obs[t]) + rng.normal(0, noise)
        obs[t + 1] = obs[t] + actions[t] + rng.normal(0, 0.3)
    columns = {"obs": obs[:-1], "new_obs": obs[1:], "actions": actions, "rewards": -np.abs(obs[1:, 0])}
    return Dataset.from_arrays(
        columns | {"truncateds": np.isin(np.arange(steps), [steps // 6, steps * 5 // 12, steps - 1])}
    )


def test_every_estimator_finds_the_value_of_a_callable():
    (found,) = offline_rl.ope(lambda state: TARGET[state].argmax(), logs(4000, seed=0), gamma=GAMMA)["runs"]
    assert found["checkpoint"] is None and len(found["estimates"]) == 4
    for each in found["estimates"].values():
        assert each["value"] == pytest.approx(truth(TARGET.round()), abs=0.15)


def test_a_callable_is_reset_and_sees_each_episode_in_order():
    class Remembering:
        def __init__(self):
            self.seen = []

        def reset(self):
            self.seen.append([])

        def __call__(self, obs):
            self.seen[-1].append(float(obs[0]))
            obs[0] = 99
            return 0.0

    data, policy = drifting(), Remembering()
    offline_rl.ope(policy, data, fqe_updates=1)
    assert policy.seen == [[*each["obs"][:, 0], each["new_obs"][-1, 0]] for each in data] and data["obs"].max() < 99


@pytest.mark.parametrize(
    ("policy", "said"), [(lambda obs: [1, 2], "shape"), (lambda obs: np.nan, "nan"), (lambda obs: obs[3], "IndexError")]
)
def test_a_faulty_callable_is_refused(policy, said):
    with pytest.raises(OfflineRLError, match=said):
        offline_rl.ope(policy, drifting())


@pytest.mark.parametrize("noise", [0, 0.3])
def test_far_actions_are_told_from_those_of_the_logged_controller(noise):
    def share(policy):
        return support.far_share(data, choices(policy, data))

    data = drifting(noise)
    assert share(controller) < 0.02 and share(lambda obs: obs) > 0.3


def test_a_discrete_action_is_far_where_it_is_never_logged():
    data = steady([50] * 10, network=True)
    data = data.with_columns(actions=(data["obs"][:, 0] > 0).astype(int))
    assert support.far_share(data, choices(lambda obs: int(obs[0] > 0), data)) == 0
    assert "lie far" in offline_rl.ope(lambda obs: int(obs[0] < 0), data, estimators=["fqe"])["runs"][0]["reason"]


def test_the_range_of_possible_returns():
    assert possible_returns(steady([3, 4, 9]), None, 0.9) == pytest.approx((10, 10))
    assert possible_returns(steady([2, 2]), 2, 0.9) == pytest.approx((1.9, 1.9))
    data = steady([3, 4, 9], True)
    assert possible_returns(data, None, 1.0) == (1, np.inf)
    assert possible_returns(data.with_columns(rewards=1.0 * data["terminateds"]), None, 1.0) == (0, 1)


def test_the_command_ranks_checkpoints_beside_a_controller():
    drifting().save("logs.parquet")
    options = tiny("bc", evaluation_interval=0, report_interval=10)
    run = offline_rl.train("bc", demos="logs.parquet", steps=30, out="run", options=options)
    command = ["ope", "run", f"{__name__}:controller", "--demos", "logs.parquet", "--fqe-updates", 20, "--checkpoints"]
    found = cli_json(*command)["runs"]
    assert {(each["run"], each["checkpoint"]) for each in found} == {
        *(("run", steps) for steps in (10, 20, 30)),
        (command[2], None),
    }
    values = [each["estimates"]["fqe"]["value"] for each in found]
    assert values == sorted(set(values), reverse=True)
    shown = cli(*command)
    assert "run at step 20, number" in shown.stdout
    assert "a callable has none" in refused("ope", *command[2:])
    loaded = offline_rl.ope([run, run.load_policy()], "logs.parquet", deterministic=True, fqe_updates=20)["runs"]
    assert loaded[0]["estimates"]["fqe"]["value"] == pytest.approx(loaded[1]["estimates"]["fqe"]["value"], rel=1e-3)


@pytest.mark.parametrize("name", ["td3bc", "flow"])
def test_a_run_chooses_by_fqe_and_learns_as_it_would_without(name):
    def trainer(out, resume=False, **options):
        options = tiny(name, evaluation_interval=0, report_interval=4, **options)
        return offline_rl.Trainer(name, demos="logs.parquet", steps=12, out=out, options=options, resume=resume)

    drifting(steps=300).save("logs.parquet")
    list(trainer("plain"))
    for _ in trainer("run", select_by="fqe", fqe_updates=30):
        break
    result = cli_json("train", name, "--steps", 12, "--out", "run", "--resume")
    run, plain = offline_rl.Run("run"), offline_rl.Run("plain")
    assert all(map(torch.equal, run.weights("last")["model"].values(), plain.weights("last")["model"].values()))
    ranked = offline_rl.ope(run, "logs.parquet", checkpoints=True, fqe_updates=30)["runs"]
    found = {each["checkpoint"]: each["estimates"]["fqe"]["value"] for each in ranked}
    assert {row["steps"]: row["fqe"] for row in run.metrics()} == pytest.approx(found)
    assert result["best_by"] == "fqe" and result["best"]["steps"] == run.steps_of("best") == ranked[0]["checkpoint"]


@pytest.mark.parametrize("name", ["iql", "flow"])
def test_a_run_on_a_gpu_is_judged_too(name):
    options = tiny(name, evaluation_interval=0, report_interval=2, select_by="fqe", fqe_updates=2)
    logs = drifting()
    logs = logs.with_columns(actions=np.random.default_rng(0).uniform(-1, 1, logs["actions"].shape).astype(np.float32))
    with contextlib.nullcontext() if torch.cuda.is_available() else pretend_gpus():  # any policy is near such logs
        run = offline_rl.train(name, demos=logs, steps=2, out="run", device="cuda", options=options)
    assert run.best()[1] == "fqe"


def test_select_by_is_refused_where_it_cannot_act():
    data = drifting()
    Dataset(data.batch.without("rewards"), data.offsets).save("bare.parquet")
    rest = ["--steps", 5, "--out", "run", "--set", "select_by=fqe"]
    assert "no rewards" in refused("train", "bc", "--demos", "bare.parquet", *rest)
    assert "learns in an environment" in refused("train", "ppo", "--env", "CartPole-v1", *rest)
