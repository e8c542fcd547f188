import contextlib
import warnings
from typing import ClassVar

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import offline_rl
from offline_rl import Batch
from offline_rl.core.pictures import Shrinker, shrink, shrunk_shape
from offline_rl.models.pictures import KeypointNet, Shrink
from offline_rl.readers.tensors import to_tensors
from offline_rl.training.loops.base import OnlineLoop
from tests.cameras import SHAPE, Watched, noise
from tests.learners import tiny
from tests.pretend_gpu import pretend_gpus

pytestmark = pytest.mark.filterwarnings("ignore:The option 'evaluation_duration'")
SIZE = {"model.image_size": [24, 32]}
LAYOUTS = [(None, None), (None, None, 3), (None, None, 1), (4, None, None), (2, None, None, 3), (2, 3, None, None)]
SIDES = st.tuples(st.integers(8, 50), st.integers(8, 50))


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    offline_rl.record(Watched, episodes=3, out=(path := tmp_path_factory.mktemp("cameras") / "demos.parquet"))
    return path


@given(st.sampled_from(LAYOUTS), SIDES, SIDES, st.sampled_from([np.uint8, np.uint16, np.float32]))
def test_arrays_and_tensors_shrink_to_the_mean_of_each_area(layout, sides, size, dtype):
    axis, remaining = layout.index(None), iter(sides)
    shape = tuple(x or next(remaining) for x in layout)
    top, small = 255 if dtype == np.uint8 else 60_000, shrunk_shape(shape, size)
    pictures = (top * np.random.default_rng(0).random((2, *shape))).astype(dtype)
    expected = pictures.astype(float)
    for each in (axis + 1, axis + 2):  # on a grid that both sizes divide
        fine = np.moveaxis(expected, each, -1).repeat(small[each - 1], -1)
        expected = np.moveaxis(fine.reshape(*fine.shape[:-1], small[each - 1], -1).mean(-1), -1, each)
    found = shrink(pictures, shape, small)
    assert found.dtype == dtype and np.abs(found - expected).max() < (0.05 if dtype == np.float32 else 0.52)
    if small != shape:
        module = Shrink(Box(0, top, shape, dtype), small)
        for given_as in (pictures, pictures.astype(np.float32), found):
            assert np.array_equal(module(to_tensors(given_as)).numpy(), found)


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({}, [96, 128]),
        ({"model.image_size": []}, []),
        ({"model.obs_keys": ["wrist", "state"]}, []),
        ({"model.conv_filters": [[4, 8, 8]]}, []),
        ({"model.pretrained_encoder": "tests.models.test_cameras:Counting"}, []),
    ],
)
def test_large_cameras_get_a_default(recording, options, size):
    for env in (None, Watched):
        trainer = offline_rl.Trainer("bc", demos=recording, env=env, steps=1, out="run", options=options)
        assert trainer._plan.config.model.image_size == size


@pytest.mark.parametrize("size", [[96], [4, 4], "large"])
def test_a_size_that_is_none_is_refused(recording, size):
    with pytest.raises(offline_rl.OfflineRLError, match="image_size"):
        offline_rl.train("bc", demos=recording, steps=1, out="run", options={"model.image_size": size})


@pytest.mark.parametrize("name", ["bc", "flow"])
def test_the_policy_and_its_export_see_the_pixels_of_training(recording, name):
    run = offline_rl.train(name, demos=recording, steps=2, out="run", options=tiny(name, evaluation_interval=0, **SIZE))
    model, policy, obs = run.load_model(), run.load_policy(), offline_rl.load(recording).episode(0)["obs"]
    assert policy.observation_space["top"].shape == SHAPE
    read = next(model.make_reader(recording, 6).sweep())["obs"]
    assert read["top"].shape == (6, 24, 32, 3) and read["wrist"].shape == (6, 3, 24, 32)
    torch.testing.assert_close(model.preprocess(to_tensors(obs)), model.preprocess(read), rtol=0, atol=0)

    described = offline_rl.export(run, "policy.pt2")["inputs"]
    inputs = {f"obs.{key}": torch.tensor(x[:1]) for key, x in obs.items()}
    given = [inputs.get(x["name"], torch.zeros(1, *x["shape"][1:])).to(getattr(torch, x["dtype"])) for x in described]
    answer = torch.export.load("policy.pt2").module()(*given)
    expected = policy({key: x[0] for key, x in obs.items()})
    np.testing.assert_allclose((answer[0] if name == "flow" else answer)[0], expected, atol=1e-5)


def test_onnx_shrinks_to_the_same_pixels():
    runtime, pictures = pytest.importorskip("onnxruntime"), noise(2, (37, 53, 3))
    module = Shrink(Box(0, 255, (37, 53, 3), np.uint8), (16, 20, 3)).eval()
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(module, (torch.tensor(pictures).float(),), input_names=["x"], verbose=False)
    session = runtime.InferenceSession(program.model_proto.SerializeToString())
    assert np.array_equal(session.run(None, {"x": np.float32(pictures)})[0], shrink(pictures, (37, 53, 3), (16, 20, 3)))


class Measuring(offline_rl.Model):
    shapes: ClassVar = set()

    def custom_loss(self, losses, batch):
        self.shapes.add(tuple(batch["obs"]["top"].shape[-3:]))
        return losses


@pytest.mark.parametrize(("name", "more"), [("td3", {}), ("ppo", {"model.use_lstm": True}), ("iql", {})])
def test_other_learners_keep_only_small_pictures_and_go_on(recording, name, more):
    Measuring.shapes.clear()
    options = tiny(name, **SIZE, **more, **{"model.custom_model": Measuring})
    offline_rl.train(name, env=Watched, demos=recording, steps=8, out="run", options=options)
    run = offline_rl.train(name, steps=12, out="run", resume=True)
    later = offline_rl.train("bc", demos=recording, init=run, steps=1, out="later")
    assert Measuring.shapes == {(24, 32, 3)} and later.options["model"]["image_size"] == [24, 32]
    assert later.spaces[0] == Watched.observation_space


def test_a_flow_policy_is_steered_through_its_cameras(recording):
    clone = offline_rl.train(
        "flow", demos=recording, steps=1, out="clone", options=tiny("flow", evaluation_interval=0, **SIZE)
    )
    options = {
        "train_batch_size": 16,
        "sgd_minibatch_size": 8,
        "num_sgd_iter": 1,
        "evaluation_duration": 1,
        "num_envs": 1,
    }
    assert offline_rl.train("ppo", env=Watched, init=clone, steps=16, out="run", options=options).metrics()[-1][
        "updates"
    ]


@pytest.mark.parametrize("name", ["bc", "flow"])
def test_ope_reads_the_logs_at_the_size_of_the_policy(recording, name):
    run = offline_rl.train(name, demos=recording, steps=1, out="run", options=tiny(name, evaluation_interval=0))
    with warnings.catch_warnings(action="ignore"):
        assert "fqe" in offline_rl.ope(run, recording, fqe_updates=5)["runs"][0]["estimates"]


def test_a_lone_camera_is_shrunk_beside_its_task():
    columns = {"obs": noise(8), "actions": np.linspace(-1, 1, 8), "eps_id": np.arange(8) // 2, "task": list("aabbaabb")}
    run = offline_rl.train("bc", demos=offline_rl.Dataset.from_arrays(columns), steps=1, out="run")
    policy = offline_rl.load_policy(run)
    policy.reset(task="a")
    assert policy(noise(1)[0]).shape == (1,) and run.options["model"]["image_size"] == [96, 128]


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [((120, 160), np.uint16, {}), ((120, 160), np.float32, SIZE), ((120, 160, 1), np.float32, {})],
)
def test_a_depth_map_is_a_picture_with_one_channel(shape, dtype, options):
    depths = np.random.default_rng(0).uniform(300, 4000, (8, *shape)).astype(dtype)
    offline_rl.Dataset.from_arrays({"obs": depths, "actions": np.linspace(-1, 1, 8), "eps_id": np.arange(8) // 4}).save(
        "d.parquet"
    )
    run = offline_rl.train("bc", demos="d.parquet", steps=1, out="run", options=options)
    model = run.load_model()
    read = next(model.make_reader("d.parquet", 8).sweep())
    assert read["obs"].shape == (8, *run.options["model"]["image_size"], 1)
    assert isinstance(model.actor.encoder.parts[0], KeypointNet)
    np.testing.assert_allclose(run.load_policy().predict(depths), model.distribution(read).mode().detach(), atol=1e-6)


class Counting(nn.Module):
    frames = 0

    def __init__(self):
        super().__init__()
        self.layer = nn.Conv2d(3, 4, 4, 4)
        nn.init.normal_(self.layer.weight, generator=torch.Generator().manual_seed(0))
        nn.init.zeros_(self.layer.bias)

    def forward(self, pictures):
        Counting.frames += int(pictures.flatten(1).any(1).sum())  # building a model passes blank ones
        return self.layer(pictures)


FROZEN = SIZE | {"model.pretrained_encoder": Counting}


@pytest.mark.parametrize(
    ("name", "more"), [("bc", {}), ("bc", {"model.use_lstm": True}), ("flow", {}), ("iql", {}), ("marwil", {})]
)
def test_a_frozen_encoder_sees_each_demonstrated_frame_once(recording, name, more):
    Counting.frames = 0
    options = tiny(name, **FROZEN, **more, evaluation_interval=0, report_interval=3)
    offline_rl.train(name, demos=recording, steps=6, out="run", options=options)
    assert Counting.frames == 2 * 3 * 7  # cameras, episodes, and the frames of each


@pytest.mark.parametrize("name", ["td3", "ppo"])
def test_online_it_does_not_run_in_updates(recording, name):
    def frames_seen(updates):
        Counting.frames = 0
        options = {"imitation.clone_updates": updates, "imitation.weight": 1.0, "evaluation_interval": 0}
        options |= {"updates_per_step": updates} if name == "td3" else {"num_sgd_iter": updates}
        offline_rl.train(
            name, env=Watched, demos=recording, steps=16, out=str(updates), options=tiny(name, **FROZEN, **options)
        )
        return Counting.frames

    assert frames_seen(1) == frames_seen(3)


def test_ppo_without_demonstrations_scales_the_state_beside_features():
    run = offline_rl.train("ppo", env=Watched, steps=16, out="run", options=tiny("ppo", **FROZEN))
    assert run.load_model("last").preprocess.parts[0].shift.abs().min() > 0


def test_a_replay_buffer_of_pictures_from_version_2_resumes_as_features():
    options = tiny("td3", **FROZEN, evaluation_interval=0, num_steps_sampled_before_learning_starts=8)

    def resumed(out):
        return offline_rl.train("td3", steps=12, out=out, resume=True).metrics()[-1]["critic_loss"]

    offline_rl.train("td3", env=Watched, steps=8, out="new", options=options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(OnlineLoop, "encoded", lambda self, steps: steps)
        offline_rl.train("td3", env=Watched, steps=8, out="old", options=options)
    assert resumed("old") == pytest.approx(resumed("new"), rel=1e-4)


@pytest.mark.parametrize("options", [SIZE, FROZEN])
def test_stored_frames_and_features_go_to_the_gpu(recording, options):
    with contextlib.nullcontext() if torch.cuda.is_available() else pretend_gpus():
        options = tiny("td3", **options, **{"imitation.clone_updates": 1})
        run = offline_rl.train("td3", env=Watched, demos=recording, steps=8, out="run", device="cuda", options=options)
    assert run.metrics()[-1]["updates"] > 0


def test_kept_features_give_what_the_pictures_do(recording):
    options = tiny("bc", evaluation_interval=0, **FROZEN)
    model = offline_rl.train("bc", demos=recording, steps=1, out="run", options=options).load_model()
    kept, whole = next(model.make_reader(recording, 18).sweep()), offline_rl.load(recording)
    assert kept["obs"]["top"].shape == (18, 1, 1, 4 * 6 * 8)
    for obs in (whole["obs"], Shrinker([24, 32], whole.observation_space)(whole["obs"])):
        torch.testing.assert_close(model(kept).features, model(Batch(obs=to_tensors(obs))).features)


def test_shifted_pictures_go_through_it_at_every_update(recording):
    Counting.frames = 0
    options = tiny("bc", evaluation_interval=0, validation_fraction=0.0, **FROZEN, **{"model.random_shift": 0.1})
    offline_rl.train("bc", demos=recording, steps=5, out="run", options=options)
    assert Counting.frames == 2 * 5 * 16
