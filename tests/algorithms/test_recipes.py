"""Recipes are chosen by the task or by name, and explain every option that they set."""

import logging
from pathlib import Path

import pytest
from gymnasium.spaces import Box

import offline_rl
from offline_rl import OfflineRLError
from offline_rl.algorithms import ALGORITHMS, BC, DDPG, Task, recipes
from offline_rl.core.options import dotted
from tests.helpers import ROOT, cli_json, refused
from tests.learners import sample_task, tiny

PENDULUM = sample_task("td3")


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_option_that_differs_from_its_default_is_explained(name):
    arguments = {**sample_task(name), "steps": 300, "options": {"num_threads": 1}}
    found = offline_rl.train(name, **arguments, explain=True)
    assert not any(Path().iterdir()) and all(row["reason"] for row in found["options"].values())
    explained = ALGORITHMS[name].Config.build({key: row["value"] for key, row in found["options"].items()})
    assert explained == offline_rl.Trainer(name, **arguments, out="run")._plan.config


@pytest.mark.parametrize(
    ("name", "dimensions", "initialized", "expected"),
    [
        ("td3", 1, False, "from-scratch"),
        ("td3", 1, True, "fine-tune"),
        ("sac", 3, True, "trust-region"),
        ("ppo", 3, True, "fine-tune"),
        ("ppo", 3, False, "none"),
    ],
)
def test_the_task_chooses(name, dimensions, initialized, expected):
    task = Task(Box(-1, 1, (3,)), Box(-1, 1, (dimensions,)), 1000, initialized=initialized)
    assert recipes.choose(ALGORITHMS[name].Config.recipes, task).name == expected


def test_none_is_the_plain_algorithm():
    demos = PENDULUM["demos"]
    found = cli_json(
        "train", "ddpg", "--env", "Pendulum-v1", "--demos", demos, "--steps", 300, "--recipe", "none", "--explain"
    )
    assert found["recipe"] == "none"
    assert set(found["options"]) == {"report_interval", "evaluation_interval", "evaluation_share", "reward_scale"}
    assert not DDPG.Config().twin_q


def test_a_named_recipe_is_logged_stored_and_kept_on_resuming(caplog):
    arguments = {**PENDULUM, "out": "run", "options": tiny("td3")}
    with caplog.at_level(logging.INFO):
        run = offline_rl.train("td3", steps=8, recipe="trust-region", **arguments)
    assert "Recipe: trust-region" in caplog.text and run.options["trust_radius"]
    assert offline_rl.train("td3", steps=16, resume=True, **arguments).settings["recipe"] == "trust-region"
    with pytest.raises(OfflineRLError, match="--recipe was 'trust-region'"):
        offline_rl.train("td3", steps=24, resume=True, recipe="none", **arguments)


def test_a_recipe_that_is_unknown_or_cannot_apply_is_refused():
    command = ("train", "ppo", "--env", "CartPole-v1", "--steps", 8, "--out", "run", "--recipe")
    assert "steer, imitate, fine-tune, none" in refused(*command, "imitation")
    assert "only if there are demonstrations" in refused(*command, "imitate")


def test_a_subclass_changes_defaults_by_field_by_key_or_by_task():
    class Mine(BC):
        class Config(BC.Config):
            defaults = dotted({"model": {"fcnet_hiddens": [7]}})
            lr: float = 0.5

        @classmethod
        def defaults(cls, task):
            return super().defaults(task) | {"grad_clip": 2.0}

    config = Mine.Config()
    assert (config.lr, config.model.fcnet_hiddens, config.model.fcnet_activation) == (0.5, [7], "relu")
    found = offline_rl.train(Mine, demos=PENDULUM["demos"], steps=5, explain=True)
    assert found["options"]["grad_clip"] == {"value": 2.0, "reason": "Mine.defaults sets it."}


def test_a_stored_run_keeps_the_behaviour_of_its_release():
    options = dotted(offline_rl.Run(ROOT / "tests/release/v2/run-sac").options)
    plain = dotted(ALGORITHMS["sac"].Config().as_dict())
    for key in ("model.wrap_angles", "model.remove_spikes", "normalize_rewards", "n_step_entropy"):
        assert (options[key], plain[key]) == (False, True)
