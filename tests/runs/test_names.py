"""A run on named data: from the table to the policy, its export and its report."""

import base64
import json
import re
import shutil
import warnings
from pathlib import Path
from xml.etree import ElementTree

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Tuple

import offline_rl
from offline_rl import Dataset, Model, OfflineRLError, OfflineRLWarning
from offline_rl.acting.inputs import Inputs
from offline_rl.core.names import Names
from tests.helpers import ROOT, assert_same

OBS = ["temp", "alarm", "shift", "level"]
HOT, COLD = "cool $\\x$ <b>", "heat"
ROW = {"level": 51.0, "shift": "night", "note": "ignored", "alarm": 0, "temp": 76.0}
SMALL = {"model.fcnet_hiddens": [16], "report_interval": 1000}


def table(rows=400):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"temp": rng.normal(70, 3, rows), "level": rng.normal(50, 8, rows)})
    frame["alarm"], frame["shift"] = np.arange(rows) == 7, rng.choice(["day", "night"], rows)
    frame["pump"], frame["fan"] = np.where(frame["temp"] > 70, HOT, COLD), np.where(frame["level"] > 50, "on", "off")
    frame["feed"], frame["steam"] = 100 - frame["level"], 10 * (70 - frame["temp"])
    return frame.assign(episode=np.arange(rows) // 20, reward=-abs(frame["temp"] - 70), alarm=frame["alarm"] * 1.0)


def logs(actions=("pump",), obs=OBS, frame=None):
    frame = table() if frame is None else frame
    kept = frame[[*obs, *actions, "episode", "reward"]]
    return Dataset.from_pandas(kept, columns={"obs": list(obs), "actions": list(actions)})


def train(out, demos, name="bc", steps=2, **arguments):
    options = SMALL | arguments.pop("options", {})
    return offline_rl.train(name, demos=demos, steps=steps, out=out, options=options, **arguments)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Moved, and without its demonstrations."""
    folder = tmp_path_factory.mktemp("named")
    train(folder / "made", logs(), steps=300, options={"lr": 0.02})
    return offline_rl.Run(shutil.move(folder / "made", folder / "run"))


@pytest.mark.filterwarnings("error")
def test_a_policy_takes_names_and_labels_and_answers_with_a_label(run):
    policy = run.load_policy()
    assert policy.names.obs == ("temp", "alarm", "shift=day", "shift=night", "level")
    vector = [76, 0, 0, 1, 51]
    for obs in (ROW, pd.Series(ROW), vector, pd.Series(vector), dict(zip(policy.names.obs, vector))):
        assert policy(obs) == HOT
    assert policy(ROW | {"temp": 64, "alarm": 1}) == COLD


def test_predict_gives_what_it_is_given(run):
    policy, frame = run.load_policy(), table(30).set_index(pd.date_range("2026", periods=30))
    answers = policy.predict(frame)
    assert list(answers) == ["pump"] and answers.index.equals(frame.index)
    assert list(answers["pump"]) == [policy(row) for _, row in frame.iterrows()]
    assert list(policy.predict(logs(frame=table(40))["obs"][:3])) == list(policy.predict(table(40))["pump"][:3])
    assert policy.predict(frame[:0]).shape == (0, 1)
    frame.loc[frame.index[2], "level"] = None
    with pytest.raises(OfflineRLError, match="'level' is nan in row 2026-01-03"):
        policy.predict(frame)


@pytest.mark.parametrize(
    ("name", "actions", "options"),
    [
        ("bc", ["pump", "fan"], {"model.use_lstm": True, "model.lstm_use_prev_action": True}),
        ("flow", ["feed", "steam"], {}),
    ],
)
def test_rows_are_first_steps_and_leave_the_episode_alone(name, actions, options):
    run, frame = train("run", logs(actions), name, options=options), table(3)
    policy, other = run.load_policy(), run.load_policy()
    policy(ROW), other(ROW)
    answers = policy.predict(frame)
    assert list(policy(ROW, 0, answers.iloc[0].to_dict())) == list(other(ROW, 0, list(answers.iloc[0])))
    for index, row in frame.iterrows():
        other.reset()
        expected = list(other(row))
        assert list(answers.loc[index, actions]) == (expected if name == "bc" else pytest.approx(expected, abs=1e-3))


@pytest.mark.parametrize(
    ("obs", "said"),
    [
        ({"Temp": 70, "alarm": 0, "shift": "day", "level": 1}, "'temp' is missing. Is it 'Temp'"),
        (ROW | {"level": float("nan")}, "'level' is nan"),
        (ROW | {"level": None}, "'level' is nan"),
        (ROW | {"level": 1e300}, "'level' is 1e\\+300"),
        (ROW | {"level": "Bad"}, "'level' must be one number"),
        (ROW | {"level": [1, 2]}, "'level' must be one number"),
        (ROW | {"shift": "Night"}, "'shift' is 'Night'.* day, night. Did you mean 'night'"),
        ([70, 0, 1, 50], "shape \\(5,\\): temp, alarm"),
        ([70, 0, "day", 50], "Give a mapping with temp"),
    ],
)
def test_a_bad_input_is_refused_by_name(run, obs, said):
    with pytest.raises(OfflineRLError, match=said):
        run.load_policy()(obs)


def test_shapes_that_keep_the_values_in_place_are_accepted_and_no_others():
    inputs = Inputs(Dict(a=Box(0, 99, (2, 3)), b=Tuple([Box(0, 9, (1,)), Discrete(3)])), Names())
    for grid in (np.arange(6), np.arange(6).reshape(1, 2, 3), [[0, 1, 2], [3, 4, 5]]):
        found = inputs.one({"a": grid, "b": (4, [2]), "c": None})
        assert_same(found, {"a": np.float32([[[0, 1, 2], [3, 4, 5]]]), "b": (np.float32([[4]]), np.array([2]))})
    for obs, said in [
        ({"a": np.zeros((3, 2)), "b": (4, 2)}, "obs.a has shape"),
        ({"a": np.zeros(6)}, "obs.b is missing"),
        ({"a": np.zeros(6), "b": (4, np.nan)}, "obs.b.1 is nan"),
    ]:
        with pytest.raises(OfflineRLError, match=said):
            inputs.one(obs)


@pytest.mark.parametrize("change", [{"temp": 50, "level": 70}, {"temp": 158}])
def test_an_input_far_outside_the_data_is_warned_of_once(run, change):
    policy = run.load_policy()
    with pytest.warns(OfflineRLWarning, match="'temp' is") as said:
        policy(ROW | change), policy(ROW | change), policy.predict(pd.DataFrame([ROW | change]))
    assert len(said) == 1


def test_inputs_without_names_are_watched_too():
    policy = train("run", ROOT / "datasets/pendulum-noisy.parquet").load_policy()
    with pytest.warns(OfflineRLWarning, match=r"obs\[0\] is 7"):
        assert policy.predict(pd.DataFrame([[7, 0, 0]])).columns.tolist() == ["actions[0]"]


class Plant(gymnasium.Env):
    observation_space, action_space = Box(-np.inf, np.inf, (5,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.float32([76, 0, 0, 1, 51]), {}

    def step(self, action):
        return self.reset()[0], float(action + 5), True, False, {}


def test_codes_stay_codes_in_an_environment(run):
    assert offline_rl.evaluate(run, Plant, episodes=1).return_mean == 5
    assert offline_rl.record(Plant, run.load_policy(), episodes=1, out="a.jsonl")["return_mean"] == 5


class Reading(Model):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        Reading.seen = self.make_reader(logs(obs=OBS[::-1])).next()["obs"]


def test_other_orders_are_aligned_to_a_run_and_other_names_refused(run):
    def weights(out, demos, **arguments):
        return list(train(out, demos, **arguments).weights("last")["model"].values())

    backwards, renamed = logs(obs=OBS[::-1]), logs(obs=["temp", "alarm", "shift", "feed"])
    assert all(map(torch.equal, weights("a", logs(), init=run), weights("b", backwards, init=run)))
    assert all(
        map(torch.equal, weights("a", logs(), steps=4, resume=True), weights("b", backwards, steps=4, resume=True))
    )
    assert offline_rl.Run("b").names == run.names
    train("hook", logs(), options={"model.custom_model": Reading})
    assert Reading.seen[:, 0].mean() == pytest.approx(70, abs=1)
    with warnings.catch_warnings(action="ignore"):
        assert offline_rl.ope(run, backwards, fqe_updates=5) == offline_rl.ope(run, logs(), fqe_updates=5)
    for use in (lambda: train("c", renamed, init=run), lambda: offline_rl.ope(run, renamed)):
        with pytest.raises(OfflineRLError, match=r"does not fit the run.*feed"):
            use()


def test_sets_are_aligned_before_they_are_clipped_to_a_space():
    first = train("first", logs(["feed", "steam"]))
    both = offline_rl.data.demos.gathering.gather([logs(["feed", "steam"]), logs(["steam", "feed"])], first.spaces)
    assert np.array_equal(*np.split(both["actions"], 2))


@pytest.mark.filterwarnings("ignore::offline_rl.OfflineRLWarning")
def test_a_controller_is_judged_by_names_or_by_positions():
    controllers = [lambda obs: HOT if obs["shift"] == "day" else COLD, lambda obs: int(obs[3])]
    by_name, by_position = offline_rl.ope(controllers, logs(), fqe_updates=20)["runs"]
    assert by_name["estimates"] == by_position["estimates"]


def test_actions_keep_their_names_beside_nested_observations():
    frame = table().rename(columns={"temp": "obs.temp", "level": "obs.level"})
    demos = Dataset.from_pandas(frame[["obs.temp", "obs.level", "pump", "episode"]], columns={"actions": "pump"})
    run = train("run", demos)
    assert run.load_policy()({"temp": 70, "level": 50}) in (HOT, COLD)
    assert offline_rl.report(run.path, "report.html")["runs"] == 1


def test_an_unnamed_run_replaces_a_named_one_whole():
    train("run", logs())
    assert not train("run", ROOT / "datasets/pendulum-noisy.parquet", overwrite=True).names


def test_an_export_holds_the_names(run):
    assert offline_rl.export(run, "policy.pt2")["names"]["labels"]["pump"] == [HOT, COLD]
    torch.export.load("policy.pt2", extra_files=(held := {"names.json": ""}))
    assert Names.from_json(json.loads(held["names.json"])) == run.names


def test_the_report_shows_differences_and_responses(run):
    offline_rl.report(
        [
            run.path,
            train("valves", logs(["feed"], ["level", "shift"])).path,
            logs(),
            logs(["feed"], ["level", "shift"]),
        ],
        "report.html",
    )
    page = Path("report.html").read_text()
    assert re.findall("<figcaption>pump by (.*)<", page)[0] == "temp" and "feed by shift" in page
    assert "Where it differs most" in page and "<b>" not in page and "cool $\\x$ &lt;b&gt;" in page
    charts = [ElementTree.fromstring(base64.b64decode(x)) for x in re.findall(r'svg\+xml;base64,(.*?)"', page)]
    assert {HOT, COLD, "night"} <= {text.strip() for chart in charts for text in chart.itertext()}
