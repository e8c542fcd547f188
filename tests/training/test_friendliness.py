"""Progress from Python, and what a slip of the hand is answered with."""

import builtins
import inspect
import sys

import pytest

import offline_rl
from offline_rl.algorithms import ALGORITHMS
from tests.helpers import cli, small_dataset


@pytest.mark.parametrize(
    ("name", "key", "meant"),
    [
        ("bc", "learning_rate", "'lr'"),
        ("td3bc", "learning-rate", "'actor_lr' or 'critic_lr'"),
        ("td3bc", "lr", "'actor_lr' or 'critic_lr'"),
        ("bc", "batch_size", "'train_batch_size'"),
        ("ppo", "batchsize", "'train_batch_size' or 'sgd_minibatch_size'"),
        ("ppo", "imitation.batchsize", "'imitation.batch_size'"),
        ("iql", "discount", "'gamma'"),
        ("iql", "GAMMA", "'gamma'"),
        ("iql", "model.gamma", "'gamma'"),
        ("bc", "select-by", "'select_by'"),
        ("bc", "fcnet_hidden", "'model.fcnet_hiddens'"),
        ("bc", "modle.use_lstm", "'model.use_lstm'"),
    ],
)
def test_a_mistyped_option_suggests_the_one_that_was_meant(name, key, meant):
    with pytest.raises(offline_rl.OfflineRLError, match=f"Did you mean {meant}\\?"):
        ALGORITHMS[name].Config.build({key: 1})


def test_a_mistyped_choice_suggests_one_too():
    with pytest.raises(offline_rl.OfflineRLError, match="Did you mean 'relu'"):
        ALGORITHMS["bc"].Config.build({"model.fcnet_activation": "ReLU"})


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [("train", "step", "steps"), ("Trainer", "demo", "demos"), ("ope", "checkpoint", "checkpoints")],
)
def test_a_mistyped_keyword_suggests_one_too(name, typed, meant):
    function = getattr(offline_rl, name)
    with pytest.raises(TypeError, match=f"Did you mean '{meant}'"):
        function(**{typed: 1})
    assert meant in inspect.signature(function).parameters


@pytest.mark.parametrize(("typed", "meant"), [("overwrit", "overwrite"), ("colums", "columns")])
def test_a_functions_own_keywords_are_suggested_beside_those_for_reading(typed, meant):
    with pytest.raises(offline_rl.DataError, match=f"Did you mean '{meant}'"):
        offline_rl.report("logs.csv", "page.html", **{typed: 1})


@pytest.mark.parametrize("place", ["terminal", "notebook", "file"])
def test_train_shows_progress_to_someone_who_watches(place, monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: place == "terminal")
    if place == "notebook":
        monkeypatch.setattr(builtins, "get_ipython", type("ZMQInteractiveShell", (), {}), raising=False)
    offline_rl.train("bc", demos=small_dataset(), steps=2, out="run")
    out, err = capsys.readouterr()
    assert not out and err.count("step         2") == (place != "file")
    made = []
    offline_rl.train("bc", demos=small_dataset(), steps=2, out="quiet", progress=made.append)
    assert made == [1, 1] and not capsys.readouterr().err


def test_the_command_shows_each_row_once():
    small_dataset().save("demos.parquet")
    assert cli("train", "bc", "--demos", "demos.parquet", "--steps", 2, "--out", "run").stderr.count("step   ") == 2
