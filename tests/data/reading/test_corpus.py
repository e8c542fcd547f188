"""Real files from other libraries, with known answers."""

import json

import numpy as np
import pytest

import offline_rl
from offline_rl.core.batch import leaves
from tests.helpers import EXTERNAL, assert_same_dataset, needs_external_data, refused

CORPUS = EXTERNAL / "corpus"
pytestmark = [needs_external_data, pytest.mark.filterwarnings("ignore::offline_rl.OfflineRLWarning")]
# A policy's unclipped samples, which look the same whether or not RLlib was told to normalise them.
UNCLIPPED = {
    "public-pendulum-large": "env",
    "rllib-parquet-columns-plain": "normalized",
    "rllib-plain-pendulum": "normalized",
}


def cases(folder):
    expected = json.loads((folder / "expected.json").read_text()) if folder.is_dir() else {}
    return pytest.mark.parametrize("case", expected.values(), ids=expected)


def total(column):
    return sum(leaf.sum(dtype=np.float64) for leaf in leaves(column))


@cases(CORPUS)
def test_gives_its_values_directly_and_through_our_formats(case):
    dataset, summary = offline_rl.load(CORPUS / case["path"]), offline_rl.inspect(CORPUS / case["path"])
    found = summary | {"obs_sum": total(dataset["obs"]), "action_sum": total(dataset["actions"])}
    found["reward_sum"] = total(dataset["rewards"]) if "rewards" in dataset else None
    for name in ("steps", "episodes", "reward_sum", "obs_sum", "action_sum", "terminated", "truncated"):
        if case[name] is not None:
            assert found[name] == pytest.approx(case[name], abs=1e-3, rel=1e-5), name
    assert ("rewards" in dataset) == (case["reward_sum"] is not None)
    for name in ("copy.parquet", "copy.jsonl"):
        offline_rl.convert(CORPUS / case["path"], name)
        assert_same_dataset(offline_rl.load(name), dataset)


@cases(CORPUS)
def test_streams_to_the_same_episodes(case):
    whole = offline_rl.load(CORPUS / case["path"])
    budget = 10**6 if "shuffled" in case["path"] else 6000
    parts = offline_rl.stream(CORPUS / case["path"], limits={"memory_bytes": budget})
    assert sorted(length for part in parts for length in part.lengths) == sorted(whole.lengths)


@cases(CORPUS)
def test_trains_a_clone(case):
    classic = case["env"] in ("CartPole-v0", "CartPole-v1", "Pendulum-v1", "Acrobot-v1", "FrozenLake-v1")
    options = {"report_interval": 10, "evaluation_interval": 0, "model.fcnet_hiddens": [8]}
    env = case["env"] if classic else None
    demos = CORPUS / case["path"]
    if units := UNCLIPPED.get(case["path"].partition("/")[0]):
        with pytest.raises(offline_rl.DataError, match="--action-units"):
            offline_rl.load(demos, env=env)
        demos = offline_rl.stream(demos, env=env, action_units=units)
    run = offline_rl.train("bc", demos=demos, env=env, steps=2, out="run", options=options)
    assert np.isfinite(run.metrics()[-1]["policy_loss"])


@cases(CORPUS / "bad")
@pytest.mark.parametrize("command", ["inspect", "validate"])
def test_damage_is_named(case, command):
    message = refused(command, CORPUS / "bad" / case["path"]).lower()
    assert case["path"] in message
    assert any(word in message.replace(str(CORPUS), "") for word in case["message_mentions"])
    assert case["line"] is None or f"line {case['line']}" in message


def test_rllib_preprocessing_is_undone_given_the_environment():
    pendulum = offline_rl.load(CORPUS / "rllib-plain-pendulum", env="Pendulum-v1", action_units="normalized")
    assert pendulum["actions"].sum() == pytest.approx(0.4798, abs=1e-3)
    assert offline_rl.load(CORPUS / "rllib-discrete-obs", env="FrozenLake-v1")["obs"].sum() == 96


def test_text_and_infos_survive():
    assert not "".join(offline_rl.load(CORPUS / "json-utf16")["comment"]).isascii()
    extras = offline_rl.load(CORPUS / "rllib-infos-extras")
    assert extras["action_logp"].shape == (60, 1)
    assert isinstance(extras["some_value"][0], str)
    assert len({tuple(info) for info in extras["infos"]}) > 1


def test_validate_reports_an_untidy_real_file():
    counts = offline_rl.validate(CORPUS / "public-pendulum-large", env="Pendulum-v1")["counts"]
    assert {"outside the space", "discontinuous"} <= counts.keys()
