import numpy as np
import pytest
import torch

import offline_rl
from offline_rl import Dataset
from tests.helpers import cli_json

SMALL = {"model.chunks.length": 4, "model.chunks.width": 32, "model.chunks.blocks": 1, "train_batch_size": 64}


def unrelated(episodes=10, steps=6):
    """Each episode holds an action of its own, which nothing in the others foretells."""
    rng = np.random.default_rng(0)
    obs, actions = (rng.normal(size=(episodes, size)).repeat(steps, 0) for size in (8, 1))
    return Dataset.from_arrays({"obs": obs, "actions": actions, "eps_id": np.arange(episodes).repeat(steps)})


def test_flow_validates_on_episodes_that_it_never_saw_and_keeps_its_last_checkpoint():
    options = SMALL | {"validation_fraction": 0.4, "report_interval": 20}
    run = offline_rl.train("flow", demos=unrelated(), steps=100, out="run", options=options)
    losses = [row["validation_loss"] for row in run.metrics()]
    assert losses[-1] > 5 * run.metrics()[-1]["policy_loss"]
    assert run.best()[1] == "steps" and run.steps_of("best") == 100


@pytest.mark.parametrize(("updates", "decay"), [(6, 0.01), (45, 0.075), (1000, 0.3)])
def test_flow_decays_its_weights_more_in_more_passes(updates, decay):
    unrelated().save("demos.parquet")  # of 60 steps
    command = ("train", "flow", "--demos", "demos.parquet", "--out", "run", "--steps", updates)
    assert cli_json(*command, "--explain")["options"]["weight_decay"]["value"] == decay


def test_validating_more_often_changes_neither_the_policy_nor_its_loss():
    runs = [
        offline_rl.train("flow", demos=unrelated(), steps=6, out=f"run{n}", options=SMALL | {"report_interval": n})
        for n in (1, 6)
    ]
    torch.testing.assert_close(*(run.weights("last")["model"] for run in runs), rtol=0, atol=0)
    assert runs[0].metrics()[-1]["validation_loss"] == runs[1].metrics()[-1]["validation_loss"]


@pytest.mark.parametrize(("episodes", "validates"), [(4, False), (5, True)])
def test_flow_spares_no_episode_of_a_handful(episodes, validates):
    run = offline_rl.train("flow", demos=unrelated(episodes), steps=1, out="run", options=SMALL)
    assert ("validation_loss" in run.metrics()[-1]) == validates
