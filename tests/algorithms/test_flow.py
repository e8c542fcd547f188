import functools
import logging

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict

import offline_rl
from examples.autoencoder_loss import AutoencoderModel
from examples.custom_loss import ImitatingModel
from offline_rl import Dataset, OfflineRLError, Reader, Simplex
from offline_rl.acting.chunk_actor import ChunkActor
from offline_rl.readers.steps import BatchShape
from offline_rl.training.chunks import periods_of, steady_steps
from tests.envs import Spaces
from tests.helpers import ROOT, cli_json, small_dataset
from tests.learners import CHOICE, VECTOR, tiny

DEMOS = ROOT / "datasets/pendulum-noisy.parquet"
SMALL = {"model.chunks.length": 4, "model.chunks.width": 32, "model.chunks.blocks": 1, "train_batch_size": 64}


def walks(actions):
    """Episodes in which the observation is a position, and `actions` are `[episodes, steps]`."""
    episodes, steps = actions.shape
    columns = {"obs": np.zeros((actions.size, 1)), "actions": actions.reshape(-1, 1)}
    return Dataset.from_arrays(columns | {"eps_id": np.repeat(np.arange(episodes), steps)})


@pytest.mark.parametrize("limits", [{}, {"memory_bytes": 200}], ids=["held", "streamed"])
def test_windows_stay_inside_their_episode_and_repeat_its_edges(limits):
    small_dataset((4, 2, 3), actions=np.arange(9.0)).save("demos.parquet")
    reader = Reader(offline_rl.stream("demos.parquet", limits=limits), shape=BatchShape(history=3, chunk=3))
    found = {
        int(now): ((past[:, 0] % 100).tolist(), future.tolist())
        for batch in reader.sweep()
        for now, past, future in zip(batch["actions"], batch["past_obs"], batch["future_actions"])
    }
    assert len(found) == 9
    assert [found[row] for row in (0, 2, 3, 4, 5)] == [
        ([0, 0], [1, 2]),
        ([1, 0], [3, 3]),
        ([2, 1], [3, 3]),
        ([4, 4], [5, 5]),
        ([4, 4], [5, 5]),
    ]


def test_it_keeps_both_ways_apart_and_commits_to_one_for_a_whole_chunk():
    demos = walks(np.repeat([[-1.0], [1.0]], 40, axis=1))
    run = offline_rl.train("flow", demos=demos, steps=1000, out="run", options=SMALL | {"model.chunks.executed": 4})
    policy = run.load_policy("last")
    plans = np.array([policy([0.0]) for _ in range(160)]).reshape(40, 4)
    is_committed = (abs(plans) > 0.7).all(1) & (np.ptp(np.sign(plans), axis=1) == 0)
    assert is_committed.mean() > 0.75 and 0.2 < (plans[:, 0] > 0).mean() < 0.8
    policy.reset()
    assert [policy([0.0]).item() for _ in range(8)] == plans[:2].ravel().tolist()


@pytest.mark.parametrize("unit", [1e-6, 1, 1e7])
def test_episodes_that_start_apart_do_not_share_their_noise(unit):
    options = SMALL | {"model.chunks.executed": 1}
    model = offline_rl.train("flow", demos=walks(1 + np.eye(8)), steps=1, out="run", options=options).load_model("last")
    actor, starts = ChunkActor(model), unit * torch.linspace(1, 2, 20)[:, None]
    state = tuple(part.expand(20, *part.shape) for part in actor.initial_state())
    noises = []
    for obs in (starts, 0 * starts, 0 * starts):
        state, decided = actor.observe(obs, state, plans=True)
        _, state = actor.execute(state)
        noises.append(decided["noise"][:, 0])
    assert len(torch.stack(noises, 1).unique(dim=0)) > 12
    assert (noises[1] != noises[2]).all()
    assert len(noises[2].unique()) > 12  # though the observations have been alike since the second step


def test_without_sampling_it_learns_the_mean():
    demos, options = walks(np.repeat([[-1.0], [1.0]], 40, axis=1)), SMALL | {"model.chunks.sampling_steps": 0}
    assert abs(offline_rl.train("flow", demos=demos, steps=60, out="run", options=options).load_policy()([0.0])) < 0.2


def test_the_history_shows_motion_and_least_squares_find_relative_actions():
    speeds, starts = np.random.default_rng(0).uniform([[-1], [0]], [[1], [500]], (2, 200))
    positions = starts[:, None] + speeds[:, None] * np.arange(40)
    demos = walks(positions + 5 * speeds[:, None]).with_columns(obs=positions.reshape(-1, 1))
    options = SMALL | {"model.chunks.executed": 1}
    policy = offline_rl.train("flow", demos=demos, steps=100, out="run", options=options).load_policy()
    policy([250.0])
    assert policy([250.8]).item() == pytest.approx(254.8, abs=1.5)


def test_the_executed_length_follows_how_long_actions_stay_alike():
    noise = np.random.default_rng(0).normal(size=(20, 200))
    assert [steady_steps(walks(x), 8) for x in (noise, noise[:, :50].repeat(5, axis=1), noise.cumsum(1))] == [1, 3, 8]


def test_only_inputs_that_wrap_around_are_taken_for_angles():
    rng = np.random.default_rng(0)
    walk = rng.normal(0, 0.1, 5000).cumsum()
    inputs = np.column_stack([walk % 2, walk, rng.random(5000), rng.random(5000) < 0.1, 0 * walk])
    assert periods_of(torch.tensor(inputs), np.array([0, 5000])).tolist() == pytest.approx([2, 0, 0, 0, 0], abs=0.01)


class Chase(gymnasium.Env):
    """Pays for answering with what is seen, which in the demonstrations never changes."""

    observation_space = action_space = Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.obs = 0, np.zeros(1, np.float32)
        return self.obs, {}

    def step(self, action):
        reward, self.t = -abs(action - self.obs).item(), self.t + 1
        self.obs = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.obs, reward, False, self.t == 8, {}


def test_evaluation_overrules_the_data_and_says_so(caplog):
    held = np.linspace(-1, 1, 20)[:, None].repeat(10, axis=1)
    demos = walks(held).with_columns(obs=held.reshape(-1, 1))
    options = SMALL | {"report_interval": 10, "evaluation_interval": 10, "evaluation_duration": 3}
    with caplog.at_level(logging.INFO):
        run = offline_rl.train("flow", env=Chase, demos=demos, steps=20, out="run", options=options)
    assert [run.load_model(steps).head.executed for steps in (10, 20)] == [2, 1]
    assert "executes 1 of each 4 actions, after evaluating" in caplog.text
    assert run.metrics()[-1]["evaluation/steps"] == 4 * 3 * 8 and run.best()[0]["steps"] == 20


@pytest.mark.parametrize("space", [CHOICE, Simplex(3), Dict(a=VECTOR)], ids=str)
def test_other_actions_are_refused_with_a_pointer_to_bc(space):
    with pytest.raises(OfflineRLError, match=r"flow cannot choose .* bc"):
        offline_rl.Trainer("flow", env=functools.partial(Spaces, VECTOR, space), demos=DEMOS, steps=1, out="run")


@pytest.mark.filterwarnings("ignore::offline_rl.OfflineRLWarning")
def test_it_is_an_ordinary_run():
    cloning = tiny("flow", evaluation_interval=0)
    first = offline_rl.train("flow", demos=DEMOS, steps=4, out="first", options=cloning)
    second = offline_rl.train("flow", demos=DEMOS, init=first, steps=1, out="second")
    torch.testing.assert_close(second.weights(0)["model"]["head.linear"], first.weights()["model"]["head.linear"])
    assert second.load_policy(0)([1, 0, 0]) == first.load_policy()([1, 0, 0])
    recorded = cli_json("record", "Pendulum-v1", "--policy", "first", "--episodes", 1, "--out", "own.parquet")
    assert recorded["steps"] == 200 and cli_json("report", "first", "--out", "a.html")["runs"] == 1
    assert offline_rl.ope(first, DEMOS, fqe_updates=2)["ranked_by"] == "fqe"
    with pytest.raises(OfflineRLError, match="bc cannot train a chunked policy"):
        offline_rl.Trainer("bc", demos=DEMOS, init=first, steps=1, out="other")
    clone = offline_rl.train("bc", demos=DEMOS, steps=1, out="clone")
    assert (
        offline_rl.train("flow", demos=DEMOS, init=clone, steps=1, out="third").weights()["model"]["head.linear"].any()
    )


@pytest.mark.parametrize(
    ("model", "keywords", "metric"),
    [
        (AutoencoderModel, {}, "loss/reconstruction"),
        (ImitatingModel, {"input_files": str(DEMOS)}, "model/imitation_loss"),
    ],
)
def test_the_examples_hooks_run_unchanged(model, keywords, metric):
    options = tiny("flow", evaluation_interval=0) | {"model.custom_model": model, "model.custom_model_config": keywords}
    del options["evaluation_duration"]
    assert offline_rl.train("flow", demos=DEMOS, steps=2, out="run", options=options).metrics()[-1][metric] > 0
