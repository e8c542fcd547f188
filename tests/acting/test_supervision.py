from pathlib import Path

import numpy as np
import pytest

import offline_rl
from offline_rl import OfflineRLError
from tests.helpers import ROOT, cli, cli_json, refused

SHORT = {"max_episode_steps": 12}


class Brakes:
    """Takes steps 3 to 5 of each episode."""

    def reset(self):
        self.t = -1

    def __call__(self, obs):
        self.t += 1
        return [0.5] if 3 <= self.t <= 5 else None


def test_the_supervisors_steps_are_taken_and_marked():
    totals = offline_rl.record(
        "Pendulum-v1", lambda obs: [-1], supervisor=Brakes, episodes=2, env_args=SHORT, out="own.jsonl"
    )
    logs, expected = offline_rl.load("own.jsonl"), np.tile(np.isin(range(12), (3, 4, 5)), 2)
    assert logs["intervened"].tolist() == expected.tolist() and totals["intervened_steps"] == 6
    assert logs["actions"].ravel().tolist() == np.where(expected, 0.5, -1).tolist()
    offline_rl.record("Pendulum-v1", lambda obs: [-1], episodes=1, env_args=SHORT, out="alone.jsonl")
    same = (offline_rl.load("alone.jsonl")["new_obs"] == logs["new_obs"][:12]).all(1)
    assert same.tolist() == [True] * 3 + [False] * 9


def test_the_action_0_takes_over_and_no_likelihood_is_claimed():
    offline_rl.record("CartPole-v1", "random", supervisor=lambda obs: 0, episodes=1, out="own.jsonl")
    logs = offline_rl.load("own.jsonl")
    assert logs["intervened"].all() and not logs["actions"].any() and "action_logp" not in logs


def test_workers_write_the_same_file_and_plain_episodes_may_share_it():
    command = ["record", "Pendulum-v1", "--episodes", 2, "--env-arg", "max_episode_steps=12"]
    supervised = [*command, "--supervisor", f"{__name__}:Brakes"]
    assert "supervisor took 6 of" in cli(*supervised, "--out", "one.jsonl").stdout
    cli_json(*supervised, "--workers", 1, "--out", "two.jsonl")
    assert Path("one.jsonl").read_bytes() == Path("two.jsonl").read_bytes()
    cli_json(*command, "--policy", "expert", "--out", "mixed.parquet")
    cli_json(*supervised, "--append", "--out", "mixed.parquet")
    assert offline_rl.load("mixed.parquet")["intervened"][22:28].tolist() == [None, None, False, False, False, True]


def test_after_a_takeover_the_policy_plans_afresh_from_what_it_saw():
    demos = offline_rl.load(ROOT / "datasets/pendulum-noisy.parquet").select([0])
    options = {"model.chunks.executed": 8, "model.chunks.width": 8, "model.chunks.blocks": 1}
    run = offline_rl.train("flow", demos=demos, steps=1, out="run", options=options)
    offline_rl.record("Pendulum-v1", run, supervisor=Brakes, episodes=1, env_args=SHORT, out="own.jsonl")
    logs, policy = offline_rl.load("own.jsonl"), run.load_policy()

    def resumed(drops_plan):
        policy.reset()
        for obs, intervened in zip(logs["obs"][:6], logs["intervened"]):
            policy(obs)
            if intervened and drops_plan:
                policy.drop_plan()
        return np.array([policy(obs) for obs in logs["obs"][6:]])

    assert logs["actions"][6:] == pytest.approx(resumed(True), abs=1e-5)
    assert logs["actions"][6:8] != pytest.approx(resumed(False)[:2], abs=1e-3)


@pytest.mark.parametrize(
    ("supervisor", "said"),
    [(lambda obs: [1, 2], "an action of the environment, or None"), (lambda: 0, "supervisor failed")],
)
def test_a_faulty_supervisor_is_named(supervisor, said):
    with pytest.raises(OfflineRLError, match=said):
        offline_rl.record("Pendulum-v1", supervisor=supervisor, episodes=1, out="own.jsonl")


def test_mistaken_flags_are_refused():
    command = ["record", "Pendulum-v1", "--out", "own.jsonl", "--supervisor"]
    assert "module:name" in refused(*command, "expert")
    assert "not both" in refused(*command, "keyboard", "--policy", "keyboard")
    assert "One keyboard" in refused(*command, "keyboard", "--workers", 2)
