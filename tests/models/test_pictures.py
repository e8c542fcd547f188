import functools
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict
from torch import nn

import offline_rl
from offline_rl import Batch, OfflineRLWarning
from offline_rl.models.pictures import KeypointNet, PretrainedNet, SpatialSoftmax
from tests.envs import Spaces
from tests.learners import TORQUE, VECTOR, make_algorithm, tiny

PICTURES = {
    "odd": Box(0, 255, (37, 53, 3), np.uint8),
    "grey": Box(0, 255, (24, 24), np.uint8),
    "grey-floats": Box(0, 1, (24, 24)),
    "floats": Box(0, 255, (3, 24, 24)),
    "stacked-grey": Box(0, 255, (4, 24, 24), np.uint8),
    "stacked": Box(0, 255, (2, 24, 25, 3), np.uint8),
    "stacked-channels-first": Box(0, 255, (2, 3, 24, 25), np.uint8),
}


def small_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 64, 3, 2), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 64, 3, padding=1))


@pytest.mark.parametrize("name", ["ppo", "td3", "bc", "flow"])
def test_every_kind_of_picture_stays_one(name):
    model = make_algorithm(name, {}, Dict(PICTURES | {"arm": VECTOR}), TORQUE).model
    assert sum(isinstance(part, KeypointNet) for part in model.actor.modules()) == len(PICTURES)


def test_a_grid_that_may_be_no_picture_is_flattened_with_a_word():
    env = functools.partial(Spaces, Box(-9, 9, (20, 20)), TORQUE)
    with pytest.warns(OfflineRLWarning, match="flat vector"):
        offline_rl.Trainer("ppo", env=env, steps=1, out="run")


def test_the_spatial_softmax_gives_the_place_of_a_spot():
    points, maps = SpatialSoftmax(1, 5, 9, 1), torch.zeros(1, 1, 5, 9)
    nn.init.ones_(points.maps.weight)
    maps[0, 0, 1, 8] = 50
    assert points(maps)[0, :2].tolist() == pytest.approx([2 * -0.5, 2 * 1.0])


@pytest.mark.parametrize("label", PICTURES)
def test_a_row_moves_as_one_and_stays_as_it_was_stored(label):
    space = PICTURES[label]
    model = make_algorithm("bc", {"model.random_shift": 0.1}, space, TORQUE).model
    layout, frames = model.preprocess.layouts[0], torch.from_numpy(np.zeros((64, *space.shape), space.dtype))
    (frames.movedim(-1, -3) if layout.channels_last else frames)[..., 10, 12] = 1
    moved = model.augmented(Batch(obs=frames, new_obs=frames, past_obs=frames[:, None]))
    assert moved["obs"].dtype == frames.dtype
    assert torch.equal(moved["obs"], moved["new_obs"]) and torch.equal(moved["obs"], moved["past_obs"][:, 0])
    planes = layout.planes(moved["obs"])
    assert (planes == planes[:, :1]).all()
    reach = int(0.1 * layout.side)
    offsets = planes[:, 0].nonzero()[:, 1:] - torch.tensor([10, 12])
    assert len(offsets) == 64 and set(offsets.ravel().tolist()) == set(range(-reach, reach + 1))


def test_ppo_compares_its_old_and_new_policy_on_the_same_shifted_pictures():
    env = functools.partial(Spaces, PICTURES["odd"], TORQUE)
    options = tiny("ppo", sgd_minibatch_size=16, **{"model.weight_init": "xavier"})
    assert offline_rl.train("ppo", env=env, steps=16, out="run", options=options).metrics()[0]["kl"] < 1e-8


@pytest.mark.parametrize("name", ["flow", "td3"])
def test_a_pretrained_encoder_stays_frozen_and_is_stored_once(name):
    env = functools.partial(Spaces, Dict(a=PICTURES["grey"], b=PICTURES["stacked"]), TORQUE)
    offline_rl.record(env, episodes=2, out="demos.parquet")
    options = tiny(name, **{"model.pretrained_encoder": small_network, "model.image_channels": 2})
    offline_rl.train(name, env=env, demos="demos.parquet", steps=4, out="run", options=options)
    run = offline_rl.train(name, steps=8, out="run", resume=True)
    size = sum(parameter.nbytes for parameter in small_network().parameters())
    assert max(path.stat().st_size for path in Path("run/checkpoints").iterdir()) < size / 4
    assert size < Path("run/frozen.safetensors").stat().st_size < 1.1 * size
    torch.testing.assert_close(
        run.load_model("last").actor.encoder.parts[0].network.state_dict(), small_network().state_dict()
    )
    assert offline_rl.export(run, "policy.pt2")["inputs"][1]["shape"] == ["batch", 2, 24, 25, 3]


class NamedOutputs(nn.Module):
    def forward(self, pictures):
        return {"maps": pictures}


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (NamedOutputs(), "gave a dict. Wrap the network"),
        (nn.Flatten(0), r"gave the shape \[3456\]. Wrap the network"),
        (nn.Conv2d(1, 2, 3), r"must map pictures \[B, 3, 24, 24\]"),
    ],
)
def test_a_pretrained_encoder_that_does_not_fit_is_refused(network, message):
    with pytest.raises(offline_rl.OfflineRLError, match=message):
        PretrainedNet((24, 24), network, points=2)
