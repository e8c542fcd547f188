"""Our models, losses and returns against RLlib's numbers, through the code that training uses."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

from offline_rl import Batch
from offline_rl.algorithms.on_policy import explained_variance
from offline_rl.core.returns import advantages_and_targets
from offline_rl.learning.learner import Learner
from offline_rl.models.imitation import imitation_loss
from offline_rl.readers.steps import BatchShape, episodic_steps
from tests.learners import CHOICE, TORQUE, VECTOR, make_algorithm

NAMES = {
    "_hidden_layers.0._model.0": "actor.encoder.mlp.layers.0",
    "_logits._model.0": "head.parts.0.logits",
    "_logits_branch._model.0": "head.parts.0.logits",
    "_value_branch._model.0": "value_head",
    "lstm": "actor.memory.lstm",
    "policy_model.action_0._model.0": "actor.encoder.mlp.layers.0",
    "policy_model.action_out._model.0": "head.parts.0.mean",
}


def cases(name):
    loaded = json.loads((Path(__file__).parent / "reference" / f"{name}.json").read_text())
    return pytest.mark.parametrize("case", loaded, ids=[case["name"] for case in loaded])


def close(actual, expected):
    np.testing.assert_allclose(torch.as_tensor(actual).detach().reshape(np.shape(expected)), expected, 1e-4, 1e-6)


def load_model(model, weights):
    for name, values in weights.items():
        layer, _, kind = name.rpartition(".")
        if layer in NAMES:
            targets = [f"{NAMES[layer]}.{kind}"]
            if "logits" in layer and isinstance(model.action_space, Box):
                targets = [f"head.parts.0.{part}.{kind}" for part in ("mean", "log_std_by_state")]
            for target, part in zip(targets, torch.tensor(values).chunk(len(targets))):
                model.get_parameter(target).data.copy_(part)


def actor_critic(name, case):
    recurrent, gaussian = "seq_lens" in case["batch"], "Box" in case["action_space"]
    options = case["options"] | {"model.fcnet_hiddens": [4], "model.vf_share_layers": True}
    options |= {"model.free_log_std": False, "model.lstm_cell_size": 3}
    options |= {f"model.{key}": recurrent for key in ("use_lstm", "lstm_use_prev_action", "lstm_use_prev_reward")}
    algorithm = make_algorithm(name, options, VECTOR, Box(-1, 1, (2,)) if gaussian else CHOICE)
    load_model(algorithm.model, case["weights"])
    batch = Batch({name: torch.tensor(values) for name, values in case["batch"].items()})
    if recurrent:
        state, lengths = (batch.pop("state_in_0"), batch.pop("state_in_1")), batch.pop("seq_lens")
        batch = Batch({name: column.unflatten(0, (2, 4)) for name, column in batch.items()})
        batch.update(state_in=state, mask=(torch.arange(4) < lengths[:, None]).float())
    return algorithm, batch


def check_model(model, batch, expected):
    output = model(batch)
    close(output.distribution.inputs, expected["dist_inputs"])
    close(output.value, expected["values"])
    if "state_out" in expected:
        for ours, theirs in zip(model(batch, batch["state_in"]).state, expected["state_out"], strict=True):
            close(ours[0], theirs[0])  # RLlib's second sequence ran on through its padding
    else:
        close(imitation_loss(model, batch), expected["imitation_loss"])


@cases("ppo")
def test_ppo(case):
    (ppo, batch), expected = actor_critic("ppo", case), case["expected"]
    check_model(ppo.model, batch, expected)
    close(ppo.losses(batch).losses["policy"], expected["total_loss"])
    metrics = Learner(ppo, 1).update(batch).metrics
    for name in ("total_loss", "mean_policy_loss", "mean_vf_loss", "mean_entropy"):
        close(metrics[name.removeprefix("mean_")], expected[name])
    if "mask" in batch:  # RLlib counts padding here, and training does not
        metrics["vf_explained_var"] = explained_variance(
            batch.without("mask"), torch.tensor(expected["values"]).view(2, 4)
        )
    close(metrics["vf_explained_var"], expected["vf_explained_var"])
    if case["options"]["kl_coeff"]:  # without the penalty RLlib reports 0, and we an estimate
        close(metrics["kl"], expected["mean_kl_loss"])


@cases("a3c")
def test_a3c(case):
    (a3c, batch), expected = actor_critic("a3c", case), case["expected"]
    check_model(a3c.model, batch, expected)
    close(a3c.losses(batch).losses["policy"], expected["total_loss"])
    metrics = Learner(a3c, 1).update(batch).metrics
    for ours, theirs in {"policy_entropy": "entropy", "policy_loss": "pi_err", "vf_loss": "value_err"}.items():
        close(metrics[ours], expected[theirs])


def load_critics(critics, weights):
    for index, prefix in enumerate(["q_model.q", "twin_q_model.twin_q"][: critics.count]):
        for layer, name in ((critics.hidden[0], "hidden_0"), (critics.output, "out")):
            layer.weight.data[index] = torch.tensor(weights[f"{prefix}_{name}._model.0.weight"]).T
            layer.bias.data[index] = torch.tensor(weights[f"{prefix}_{name}._model.0.bias"])


@cases("ddpg")
def test_ddpg(case):
    options = case["options"] | {"l2_reg": case["options"]["l2_reg"] or 0.0, "model.normalize_actions": False}
    ddpg = make_algorithm("ddpg", options | {"model.fcnet_hiddens": [4], "critic_hiddens": [4]}, VECTOR, TORQUE)
    for networks, weights in ((ddpg, case["weights"]), (ddpg.targets, case["target_weights"])):
        load_model(networks.model, weights)
        load_critics(networks.critic.critics, weights)
    columns, expected = case["batch"], case["expected"]
    batch = Batch({name: torch.tensor(values) for name, values in columns.items()})
    batch["discounts"] = options["gamma"] ** options["n_step"] * ~batch["terminateds"]

    close(ddpg.model(batch).distribution.mode(), expected["policy_actions"])
    close(ddpg.critic(ddpg.critic.features(batch), batch["actions"])[0], expected["q"])
    close(ddpg.compute_td_error(**columns), expected["td_error"])
    _, metrics, td_errors = Learner(ddpg, 1).update(batch)
    close(td_errors, expected["td_error"])
    close(metrics["actor_loss"], expected["actor_loss"])
    close(metrics["critic_loss"], expected["critic_loss"])
    close([metrics[name] for name in ("min_q", "mean_q", "max_q")], [f(expected["q"]) for f in (min, np.mean, max)])


@cases("returns")
def test_returns(case):
    options, batch = case["options"], Batch({name: np.array(values) for name, values in case["batch"].items()})
    if "n_step" in options:
        steps = episodic_steps(batch, np.array([0]), torch.device("cpu"))
        result = steps.batch(np.arange(6), BatchShape(n_step=options["n_step"], gamma=options["gamma"]))
        for name, expected in case["expected"].items():
            close(result[name].float(), np.array(expected, float))
        return
    values, last = batch["vf_preds"] * options["use_critic"], np.arange(6) == 5
    advantages, targets = advantages_and_targets(
        batch["rewards"],
        values,
        np.append(values[1:], options["last_value"]),
        last & (options["last_value"] == 0),
        last,
        options["gamma"],
        options["lambda"],
    )
    close(advantages, case["expected"]["advantages"])
    close(targets * options["use_critic"], case["expected"]["value_targets"])
