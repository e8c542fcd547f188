import contextlib
import functools

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import offline_rl
from offline_rl import DataError, Dataset
from offline_rl.data.demos.corrections import correction_weights, with_weights
from offline_rl.models.imitation import imitation_loss
from tests.envs import Spaces
from tests.helpers import cli_json
from tests.learners import tiny
from tests.pretend_gpu import pretend_gpus

CHUNKS = {"model.chunks.length": 4, "model.chunks.width": 16, "model.chunks.blocks": 1, "model.chunks.executed": 4}
TAKEOVER = np.isin(range(8), (3, 4))


def episodes(actions, count, seen=0.0, **columns):
    steps = {"obs": np.full((8, 1), seen), "actions": np.resize(actions, (8, 1)).astype(float), "rewards": np.zeros(8)}
    steps |= {"terminateds": np.arange(8) == 7} | columns
    steps = {name: np.concatenate([column] * count) for name, column in steps.items()}
    return Dataset.from_arrays(steps | {"eps_id": np.arange(count).repeat(8)}, Box(-1, 1, (1,)), Box(-1, 1, (1,)))


def supervised(count=2):
    """Where the policy pushes with -0.8, its supervisor pushes with 0.8."""
    return episodes(np.where(TAKEOVER, 0.8, -0.8), count, intervened=TAKEOVER)


def trained(name, demos, steps, **options):
    options = {"train_batch_size": 64, "validation_fraction": 0, "report_interval": steps} | options
    return offline_rl.train(name, demos=demos, steps=steps, out="run", options=options, overwrite=True)


def test_only_episodes_with_a_takeover_lose_steps():
    flags = [False, True, False, None, None, None, False, False]
    data = Dataset.from_arrays({"obs": np.eye(8), "actions": np.ones(8), "eps_id": [0, 0, 0, 1, 1, 1, 2, 2]})
    for column in (flags, np.array(flags, float)):
        assert correction_weights(data.with_columns(intervened=column), 5).tolist() == [0, 5, 0, 1, 1, 1, 1, 1]
    ahead = with_weights(data, np.array([1, 1, 0, 1, 2, 1, 0, 1]))["cloned_ahead"]
    assert ahead.tolist() == [2, 1, 0, np.inf, np.inf, np.inf, 0, np.inf]
    with pytest.raises(DataError, match="'intervened' marks"):
        correction_weights(data.with_columns(intervened=np.arange(8)))


@pytest.mark.parametrize(("options", "expected"), [({}, 0.4), ({"correction_weight": 1, "own_step_weight": 1}, -0.1)])
def test_corrections_get_half_of_the_weight(options, expected):
    options = options | {"fixed_spread": True, "lr": 0.01, "final_lr_fraction": 0, "model.fcnet_hiddens": [4]}
    run = trained("bc", [episodes(0, 6), supervised()], 200, **options)
    assert run.load_policy()([0.0]).item() == pytest.approx(expected, abs=0.05)


def test_the_policys_own_steps_do_not_reach_a_chunk():
    one = trained("flow", [episodes(0.2, 1, seen=1), supervised()], 5, **CHUNKS).weights("last")["model"]
    other = supervised().with_columns(actions=np.tile(np.where(TAKEOVER, 0.8, 0.3), 2)[:, None])
    two = trained("flow", [episodes(0.2, 1, seen=1), other], 5, **CHUNKS).weights("last")["model"]
    torch.testing.assert_close(one, two)


@pytest.mark.filterwarnings("ignore::offline_rl.OfflineRLWarning")
@pytest.mark.parametrize("out", ["all.parquet", "all.jsonl", "all.csv", "all.npz", "all.hdf5", "minari", "lerobot"])
def test_demonstrations_stay_demonstrations_through_a_merge(out):
    episodes(0, 1).save("plain.parquet")
    supervised(1).save("supervised.jsonl")
    cli_json(
        "merge", "plain.parquet", "supervised.jsonl", "--fps", 10, "--out", out, *["--format", out] * ("." not in out)
    )
    assert correction_weights(offline_rl.load(out), 3).tolist() == [1] * 8 + (3 * TAKEOVER).tolist()


@pytest.mark.filterwarnings("ignore:One episode of each kind")
def test_the_only_corrected_episode_is_never_held_out():
    demos = Dataset.concatenate([episodes(0.1, 1, seen=0.1), episodes(0.2, 1, seen=0.2), supervised(1)])
    for seed in range(4):
        run = offline_rl.train("bc", demos=demos, steps=1, seed=seed, out=f"run{seed}", options={"train_batch_size": 8})
        assert 2 in offline_rl.evaluate(run, demos=demos).training_episodes


def test_an_online_learner_neither_clones_nor_imitates_those_steps():
    env, demos = functools.partial(Spaces, Box(-1, 1, (1,)), Box(-1, 1, (1,))), supervised()
    options = tiny("ppo", **{"imitation.clone_updates": 60, "imitation.clone_lr": 0.05, "imitation.use_teacher": True})
    model = offline_rl.train("ppo", env=env, demos=demos, steps=16, out="run", options=options).load_model(0)
    assert model.distribution(offline_rl.Batch(obs=torch.zeros(1, 1))).mode().item() == pytest.approx(0.8, abs=0.1)
    batch = next(model.make_reader(demos).sweep())
    only_corrections = batch.select("obs", "actions").rows(torch.tensor(np.tile(TAKEOVER, 2)))
    assert imitation_loss(model, batch).item() == pytest.approx(imitation_loss(model, only_corrections).item())


def test_a_weighted_flow_validates_on_a_gpu():
    demos, options = [episodes(0, 3), supervised(3)], CHUNKS | {"train_batch_size": 8}
    with contextlib.nullcontext() if torch.cuda.is_available() else pretend_gpus():
        run = offline_rl.train("flow", demos=demos, steps=2, device="cuda", out="run", options=options)
    assert run.metrics()[-1]["validation_loss"] > 0


@pytest.mark.parametrize(("name", "options"), [("flow", CHUNKS), ("bc", {"model.use_lstm": True})])
def test_streamed_corrections_resume_with_their_weights(name, options):
    offline_rl.merge([episodes(0, 3), supervised(3)], "all.parquet")
    demos = offline_rl.stream("all.parquet", limits={"memory_bytes": 2000})
    given = {"demos": demos, "steps": 4, "options": options | {"train_batch_size": 8, "report_interval": 2}}
    whole = offline_rl.train(name, out="whole", **given)
    for _ in offline_rl.Trainer(name, out="parts", **given):
        break
    resumed = offline_rl.train(name, out="parts", resume=True, **given)
    assert resumed.options["own_step_weight"] == 0
    torch.testing.assert_close(whole.weights("last"), resumed.weights("last"))
