import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Tuple

import offline_rl
from offline_rl import Batch, Model, ModelConfig, OfflineRLError
from offline_rl.acting.model_policy import ModelPolicy
from offline_rl.models.critics import Critics
from offline_rl.models.preprocessing import Preprocessor
from offline_rl.readers.tensors import to_tensors
from tests.helpers import cli_json, refused
from tests.learners import CHOICE, VECTOR, demos_for, tiny


def test_images_read_the_same_with_channels_first_or_last_and_stay_bytes_until_then():
    first, last = (Model(Box(0, 255, shape, np.uint8), CHOICE) for shape in ((3, 12, 10), (12, 10, 3)))
    last.load_state_dict(first.state_dict())
    images = first.make_reader(demos_for(first)).next()["obs"]
    assert images.dtype == torch.uint8
    torch.testing.assert_close(first(Batch(obs=images)).value, last(Batch(obs=images.permute(0, 2, 3, 1))).value)
    with pytest.raises(OfflineRLError, match="shrink"):
        Model(first.observation_space, CHOICE, ModelConfig(conv_filters=[[4, 11, 1]]))


def test_preprocessing_keeps_the_structure():
    preprocess = Preprocessor(Dict(x=Box(-np.inf, np.inf, (2,)), y=Tuple([Discrete(3, start=-1)])))
    for rows in ([[0.0, 5]], [[2.0, 5], [4.0, 5], [6.0, 5]]):
        preprocess.update({"x": np.array(rows), "y": (np.zeros(len(rows)),)})
    result = preprocess(to_tensors({"x": np.array([[8.0, 5.5], [1e6, 5]]), "y": (np.array([-1, 1]),)}))
    # The second input never varied, so it is shifted and not scaled.
    np.testing.assert_allclose(result["x"], [[5 / (5**0.5 + 1e-3), 0.5], [10, 0]], rtol=1e-6)
    assert result["y"][0].tolist() == [[1, 0, 0], [0, 0, 1]]


class Narrow(torch.nn.Module):
    def __init__(self, observation_space, width=2):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(observation_space.shape[0], width), torch.nn.BatchNorm1d(width), torch.nn.Dropout(0.5)
        )

    def forward(self, obs):
        return self.layers(obs)


@pytest.mark.parametrize("name", ["ppo", "a3c", "td3"])
def test_any_module_can_be_the_encoder_and_its_dropout_rests_while_acting(name):
    options = tiny(name, **{"model.custom_model": Narrow, "model.custom_model_config": {"width": 7}})
    run = offline_rl.train(name, env="Pendulum-v1", steps=32, out="run", workers=0, options=options)
    norm, policy = run.load_model().actor.encoder.layers[1], run.load_policy()
    assert norm.num_features == 7 and norm.num_batches_tracked > 0
    assert len({float(policy(np.ones(3))[0]) for _ in range(5)}) == 1


def test_a_module_is_named_on_the_command_line():
    command = ["train", "ppo", "--env", "CartPole-v1", "--steps", 16, "--set", f"model.custom_model={__name__}:Narrow"]
    cli_json(*command, "--out", "run", "--set", "model.custom_model_config.width=3")
    assert offline_rl.Run("run").load_model().actor.output_size == 3
    assert "depth" in refused(*command, "--out", "other", "--set", "model.custom_model_config.depth=3")


@pytest.mark.parametrize(
    ("action_space", "options"),
    [
        (Discrete(4, start=-2), {}),
        (Box(-3, 7, (2,)), {"fcnet_activation": "relu", "post_fcnet_hiddens": [5]}),
        (Box(-3, 7, (2,)), {"squash_actions": True, "action_distribution": "deterministic"}),
        (Box(-np.inf, np.inf, (2,)), {"fcnet_hiddens": []}),
    ],
    ids=str,
)
def test_the_numpy_actor_agrees_with_the_model_and_follows_its_updates(action_space, options):
    torch.manual_seed(0)
    model = Model(VECTOR, action_space, ModelConfig(**options))
    policy, obs = ModelPolicy(model), np.random.default_rng(0).normal(0, 20, (50, 3))
    assert policy._numpy_actor
    model.preprocess.update(obs / 20)
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.3)
    with torch.no_grad():
        modes = model(to_tensors(Batch(obs=obs))).distribution.mode()
        repeated = Batch(obs=obs[:1].repeat(20_000, axis=0))
        samples = model(to_tensors(repeated)).distribution.sample().double()
    np.testing.assert_allclose(policy.compute_actions(Batch(obs=obs), (), False)[0], modes, atol=1e-4)
    ours = policy.compute_actions(repeated, (), True)[0].astype(float)
    np.testing.assert_allclose(ours.std(0), samples.std(0), rtol=0.05, atol=1e-4)
    assert (np.abs(ours.mean(0) - samples.mean(0).numpy()) <= 0.05 * ours.std(0) + 1e-4).all()


@pytest.mark.parametrize("width", [8, 200])
def test_stacked_critics_are_separate_networks_at_any_width(width):
    critics, x = Critics(2, 3, [width], "relu", layer_norm=False), torch.randn(5, 3)
    torch.nn.init.normal_(critics.output.bias)
    first, last = critics.hidden[0], critics.output
    each = [(x @ first.weight[i] + first.bias[i]).relu() @ last.weight[i] + last.bias[i] for i in range(2)]
    torch.testing.assert_close(critics(x), torch.stack(each))
    torch.testing.assert_close(critics(x, first_only=True), each[0][None])
