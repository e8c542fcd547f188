"""Files as other tools and people save them, made here from one small known dataset."""

import base64
import bz2
import gzip
import json
import pickle
import re
import tarfile
import zipfile
from pathlib import Path

import h5py
import lz4.frame
import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple

import offline_rl
from offline_rl import DataError, OfflineRLWarning
from offline_rl.data.decoding.cells.packed import _checked
from offline_rl.data.read_options import ReadOptions
from tests.envs import Counter, Spaces
from tests.helpers import cli_json, columns, refused, small_dataset

CSV = """episode,obs_0,obs_1,action,reward,terminated,truncated,note
0,0.5,1.5,1,1.25,False,False,café
0,2.5,3.5,0,-2,True,False,007
1,4.5,5.5,1,3,False,True,
"""
FRAME = pd.DataFrame(
    {
        "episode": [0, 0, 1],
        "obs": [[0.5, 1.5], [2.5, 3.5], [4.5, 5.5]],
        "action": [1, 0, 1],
        "reward": [1.25, -2, 3],
        "terminated": [False, True, False],
        "truncated": [False, False, True],
        "note": ["café", "007", ""],
    }
)
STEPS = FRAME.to_dict("records")
EPISODES = [part.to_dict("list") for _, part in FRAME.drop(columns="episode").groupby(FRAME["episode"])]
SEMICOLONS = CSV.replace(",", ";").replace(".", ",")


def printed(render):
    return FRAME.assign(obs=[render(obs) for obs in FRAME["obs"]]).to_csv()


SAME_STEPS = {
    "csv": CSV,
    "windows-1252 and CRLF": CSV.replace("\n", "\r\n").encode("cp1252"),
    "old Mac line ends": CSV.replace("\n", "\r"),
    "utf-16 tabs": CSV.replace(",", "\t").encode("utf-16"),
    "utf-16 without a mark": CSV.encode("utf-16-be"),
    "windows-1252 after a megabyte": CSV.replace("\n0,0", "\n" + (" " * 999 + "\n") * 1100 + "0,0").encode("cp1252"),
    "decimal commas": "\ufeffsep=;\n" + SEMICOLONS,
    "title, blank and empty rows": "My run, second try\n\n" + CSV.replace("\n0,2", "\n\n,,,,,,,\n0,2") + "\n\n",
    "upper case and spaces": CSV.replace("obs_", " OBS ").replace("reward", "Reward").replace("False", "FALSE"),
    "whole numbers with points": re.sub(r"(?<=,)([01]),", r"\1.0,", CSV),
    "negatives in brackets": CSV.replace("-2", "(2)"),
    "pasted with a fence": f"```csv\n{CSV}```",
    "trailing delimiters": CSV.replace("\n", ",\n"),
    "repeated header": CSV.replace("\n1,", "\n" + CSV.splitlines()[0] + "\n1,"),
    "numpy cells": printed(np.array),
    "numpy reprs": printed(lambda obs: repr(np.array(obs, np.float32))),
    "numpy scalars": printed(lambda obs: repr(list(np.array(obs)))),
    "tuples": printed(tuple),
    **{
        f"pandas {orient}": FRAME.to_json(orient=orient) for orient in ("records", "columns", "index", "split", "table")
    },
    "lines": FRAME.to_json(orient="records", lines=True),
    "pretty steps": json.dumps(STEPS, indent=2),
    "pretty values in a row": "\n".join(json.dumps(step, indent=1) for step in STEPS),
    "one object of columns": json.dumps(FRAME.drop(columns="episode").to_dict("list")),
    "episode lines": "\n".join(map(json.dumps, EPISODES)),
    "wrapped episodes": json.dumps({"version": 2, "episodes": EPISODES}, indent=1),
    "lists of steps": json.dumps([STEPS[:2], STEPS[2:]]),
    "gzip": gzip.compress(CSV.encode()),
    "bzip2": bz2.compress(json.dumps(STEPS).encode()),
    "parquet": FRAME.to_parquet(),
    "parquet episodes": pd.DataFrame(EPISODES).to_parquet(),
}


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def write_lines(name, *records):
    return write(name, "".join(json.dumps(record, default=np.ndarray.tolist) + "\n" for record in records))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", SAME_STEPS)
def test_every_form_gives_the_same_steps_whatever_the_suffix(form):
    dataset = offline_rl.load(write("data.dat", SAME_STEPS[form]))
    for ours, theirs in zip(("obs", "actions", "rewards", "terminateds", "truncateds", "note"), list(FRAME)[1:]):
        assert dataset[ours].tolist() == FRAME[theirs].tolist(), ours
    assert dataset.lengths.tolist() == [2, 1]
    assert dataset["has_new_obs"].tolist() == [True, False, False]
    assert dataset["new_obs"][0].tolist() == [2.5, 3.5]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CSV.replace("-2", "n/a"), "line 3: reward holds 'n/a'"),
        (CSV.replace("-2", ""), "line 3: rewards is not finite"),
        (CSV.replace("True", "maybe", 1), "line 3: terminateds holds 'maybe'"),
        (CSV.replace("2.5,", ""), "line 3: the row is ragged"),
        (CSV.encode("utf-16")[:-25], "line 4: the row is ragged"),
        (CSV.replace("obs_1", "obs_2"), "numbered 0, 2, with a gap"),
        (CSV.replace("note", "reward"), "names the column 'reward' twice"),
        (CSV.replace("\n1,", "\n1.23457E+17,"), "line 4: eps_id"),
        (SEMICOLONS.replace("-2", "2.5"), "line 3: reward holds '2.5'"),
        ("episode;obs;action\n0;1,234;1\n", "either decimals or thousands"),
        (printed(lambda obs: np.arange(2000.0)), "line 2: obs was shortened"),
        (printed(lambda obs: "[__import__('os').getpid()]"), "line 2: obs holds"),
        (json.dumps(STEPS, indent=1).replace("-2.0", "null"), "line 14: rewards is not finite"),
        (json.dumps(STEPS, indent=1).replace("-2.0", "-2.0.0"), "line 21: it is not valid JSON"),
        (json.dumps(STEPS, indent=1)[:-2], "cut off"),
        (FRAME.to_json(orient="records", lines=True).replace("2.5,", ""), r"line 2: obs has the shape \(1,\)"),
        ('{"type": "SampleBatch", "obs": 1, "actions": 0}', "line 1: actions is a single value"),
        (pickle.dumps(STEPS), "it is a pickle"),
        (gzip.compress(CSV.encode())[:-20], "damaged|cut off"),
        (bytes(range(256)), "not recognised"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_named_with_its_place(content, message):
    with pytest.raises(DataError, match=f"data.dat.*({message})"):
        offline_rl.load(write("data.dat", content))


def test_only_the_options_that_were_set_are_stored():
    options = ReadOptions(
        columns={"eps_id": ["a", "b"]}, env=None, missing="refuse", limits={"depth": 3}, assume="as-is"
    )
    assert options.given == {"columns": {"eps_id": "a,b"}, "limits": {"depth": 3}, "assume": ("as-is",)}
    assert ReadOptions(**options.given) == options == pickle.loads(pickle.dumps(options))


def test_a_single_action_is_discrete_only_if_it_is_whole_throughout():
    write_lines("a.json", columns([2]) | {"actions": [0, 1]}, columns([2]) | {"actions": [0.5, 1]})
    assert offline_rl.load("a.json")["actions"].tolist() == [[0], [1], [0.5], [1]]
    small_dataset().save("both/ours.parquet")
    write_lines("both/theirs.json", columns())
    assert offline_rl.load("both").action_space == Discrete(2)


def test_long_lines_take_the_fast_parser_without_misreading():
    line = {"type": "SampleBatch", **columns([12]), "eps_id": [10**18 + 1] * 12, "rewards": [0] * 11 + [0.5]}
    line["obs"] = line["new_obs"] = [[1.5, 2]] * 12
    dataset = offline_rl.load(write_lines("a.json", line))
    assert (dataset["eps_id"][0], dataset["rewards"][-1], dataset["obs"].shape) == (10**18 + 1, 0.5, (12, 2))
    with pytest.raises(DataError, match=r"line 1: obs has the shape \(1,\)"):  # though the total is right
        offline_rl.load(write_lines("b.json", line | {"obs": [[1.5, 2]] * 10 + [[1.5], [1.5, 2, 3]]}))


def test_a_flat_csv_of_the_users_own_layout():
    write("laps.csv", "lap,x,y,motor_1,motor_10,motor_2,score\n" + "A,1,2,3,5,4,1\n" * 2 + "B,6,7,8,10,9,2\n")
    command = ["convert", "laps.csv", "out.parquet"]
    assert "--map obs=COLUMN" in refused(*command)
    command += ["--map", "obs=x,y", "--map", "actions=motor_*", "--map", "rewards=score"]
    assert "--map eps_id=COLUMN" in refused(*command)
    assert "Did you mean 'lap'?" in refused(*command, "--map", "eps_id=laps")
    assert cli_json(*command, "--map", "eps_id=lap")["episodes"] == 2
    assert offline_rl.load("out.parquet")["actions"].tolist() == [[3, 4, 5], [3, 4, 5], [8, 9, 10]]
    assert cli_json(*command, "--horizon", 1, "--overwrite")["episodes"] == 3
    assert cli_json(*command, "--episode-per-file", "--overwrite")["episodes"] == 1
    cli_json("train", "bc", "--demos", "laps.csv", *command[3:], "--map", "eps_id=lap", "--steps", 1, "--out", "run")


def test_episodes_laid_end_to_end_never_lend_each_other_observations_and_no_row_is_dropped():
    steps = columns([3, 2, 2])
    flat = {"observations": steps["obs"], "actions": steps["actions"], "terminals": steps["terminateds"]}
    np.savez("derived.npz", **flat, timeouts=steps["truncateds"])
    derived = offline_rl.load("derived.npz")
    assert derived["has_new_obs"].tolist() == [1, 1, 0, 1, 0, 1, 0]
    assert derived["new_obs"].ravel().tolist() == [1, 2, 2, 104, 104, 206, 206]
    with h5py.File("stored.h5", "w") as file:  # no timeouts: the break in the observations shows the end
        file.update(flat | {"next_observations": steps["new_obs"]})
    stored = offline_rl.load("stored.h5")
    assert stored.lengths.tolist() == [3, 2, 2] and (stored["new_obs"] == steps["new_obs"]).all()
    np.savez("unmarked.npz", **flat)
    assert offline_rl.load("unmarked.npz").lengths.tolist() == [3, 4]
    assert offline_rl.load("unmarked.npz", horizon=3).lengths.tolist() == [3, 3, 1]


@pytest.mark.parametrize("dropped", [(), ("t",), ("t", "terminateds", "truncateds"), ("t", "new_obs", "truncateds")])
def test_recordings_that_each_count_from_zero_stay_apart(dropped):
    steps = {name: column for name, column in columns().items() if name not in dropped}
    names = [write_lines(f"folder/{day}.jsonl", steps) for day in ("monday", "tuesday")]
    cli_json("merge", *names, "--out", "merged.parquet")
    for path in ("folder", "folder/*.jsonl", "merged.parquet"):
        dataset = offline_rl.load(path)
        assert dataset.lengths.tolist() == [3, 2, 3, 2] and len(set(dataset["eps_id"])) == 4


def test_recordings_joined_into_one_file_stay_apart():
    small_dataset().save("a.jsonl")
    assert offline_rl.load(write("twice.jsonl", Path("a.jsonl").read_bytes() * 2)).episodes == 4
    assert offline_rl.load(write("twice.csv", CSV + CSV)).lengths.tolist() == [2, 1, 2, 1]


def test_folders_and_archives_are_read_in_natural_order_without_notes_and_in_place():
    for number in (10, 9):
        write_lines(f"set/deep/part_{number}.json", columns([2]) | {"rewards": np.full(2, number)})
    for name, content in {"README.md": "obs,action\n", ".hidden.json": "{", "info.json": '{"name": "mine"}'}.items():
        write(f"set/{name}", content)
    with zipfile.ZipFile("set.zip", "w") as zipped, tarfile.open("set.tgz", "w:gz") as tarred:
        tarred.add("set")
        for path in Path("set").rglob("*"):
            zipped.write(path)
    before = set(Path().rglob("*"))
    for path in ("set", "set.zip", "set.tgz", Path("set").resolve().as_uri()):
        assert offline_rl.load(path).returns.tolist() == [18, 20]
    assert set(Path().rglob("*")) == before


def test_home_expands_and_no_match_is_an_error(monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    small_dataset().save("a.jsonl")
    assert offline_rl.load("~/*.jsonl").steps == 5
    with pytest.raises(DataError, match="matches no file"):
        offline_rl.load("~/*.csv")


def test_a_lone_done_is_a_termination_unless_a_horizon_or_the_infos_say_otherwise():
    steps = columns([3, 4])
    steps["dones"] = steps.pop("terminateds") | steps.pop("truncateds")
    write_lines("a.json", {"type": "SampleBatch"} | steps)
    assert offline_rl.inspect("a.json")["terminated"] == 2
    write_lines("b.json", {"type": "SampleBatch", "infos": [{}] * 6 + [{"TimeLimit.truncated": True}]} | steps)
    for summary in (offline_rl.inspect("a.json", horizon=4), offline_rl.inspect("b.json")):
        assert (summary["terminated"], summary["truncated"]) == (1, 1)


def packed(value, protocol=5):
    return base64.b64encode(lz4.frame.compress(pickle.dumps(value, protocol))).decode()


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
def test_packed_arrays_of_any_protocol_and_memory_order(protocol, order):
    obs = np.arange(30, dtype=np.float32).reshape(5, 2, 3).transpose(order).copy().transpose(order)
    line = {"type": "SampleBatch", **columns(), "obs": packed({"x": obs}, protocol), "new_obs": packed({"x": obs})}
    assert (offline_rl.load(write_lines("a.json", line))["obs"]["x"] == obs).all()


class Planted:
    def __reduce__(self):
        return Path("ran").touch, ()


def test_nothing_in_a_file_is_run():
    write_lines("a.json", {"type": "SampleBatch", **columns(), "obs": packed(Planted())})
    assert "not allowed" in refused("inspect", "a.json")
    np.savez("b.npz", **columns(), infos=np.array([Planted()] * 5))
    with pytest.warns(OfflineRLWarning, match="infos holds pickled objects"):
        assert offline_rl.load("b.npz").steps == 5
    assert not Path("ran").exists()


def test_a_pickle_cannot_hide_an_allocation_behind_a_wrong_frame():
    assert pickle.FRAME not in _checked(pickle.dumps([1, 2], 4))
    with pytest.raises(ValueError, match="invalid LONG_BINPUT"):
        _checked(b"K\x01" + pickle.LONG_BINPUT + b"\xff\xff\xff\x7f.")


def test_hdf5_does_not_reach_into_other_files():
    with h5py.File("a.h5", "w") as file:
        file.update(columns())
        file.create_dataset("more", (5,), "u1", external=[(write("other.txt", "hello"), 0, 5)])
    assert "points into another file" in refused("inspect", "a.h5")


def test_multi_agent_files_need_a_choice_of_policy_and_agents_stay_apart():
    together = columns([2, 2]) | {"eps_id": np.zeros(4, int), "agent_index": np.array([0, 0, 1, 1])}
    write_lines(
        "a.json", {"type": "MultiAgentBatch", "count": 2, "policy_batches": {"cat": columns([1]), "mice": together}}
    )
    assert "cat, mice. Choose one with --policy" in refused("inspect", "a.json")
    assert "It has cat, mice" in refused("inspect", "a.json", "--policy", "dog")
    assert offline_rl.load("a.json", policy="mice").lengths.tolist() == [2, 2]


def test_rllibs_flattened_observations_and_normalised_actions_are_restored():
    def env():
        return Spaces(Dict(b=Box(0, 9, (1,)), a=Discrete(2, start=3)), Tuple([Discrete(3), Box(10, 20, (1,))]))

    flat = {"obs": [[0, 1, 7]], "new_obs": [[1, 0, 8]], "actions": [[2.0, 0.5]], "unroll_id": [0]}
    write_lines("a.json", {"type": "SampleBatch", **columns([1]), **flat})
    dataset = offline_rl.load("a.json", env=env, action_units="normalized")
    assert (dataset["obs"]["a"], dataset["obs"]["b"], dataset["new_obs"]["a"]) == (4, 7, 3)
    assert dataset["actions"] == (2, 17.5)
    with pytest.raises(DataError, match="--action-units"):
        offline_rl.load("a.json", env=env)
    assert offline_rl.load("a.json", env=env, action_units="env")["actions"][1] == 0.5
    dataset.save("restored.parquet")
    assert offline_rl.load("restored.parquet", env=env)["actions"][1] == 17.5


def test_lerobot_without_its_videos_is_read_only_when_asked():
    features = {"observation.images.top": {"dtype": "video"}, "observation.state": {"dtype": "float32", "shape": [1]}}
    write("set/meta/info.json", json.dumps({"codebase_version": "v2.1", "features": features}))
    steps = {"observation.state": [[0.0], [1.0]], "observation.grip": [0.5, 0.25], "action": [[0.0], [1.0]]}
    write(
        "set/data/chunk-000/episode_0.parquet",
        pd.DataFrame(steps | {"episode_index": 0, "next.done": True}).to_parquet(),
    )
    assert "observation.images.top" in refused("inspect", "set")
    dataset = offline_rl.load("set", assume="as-is")
    assert dataset.episodes == 1 and set(dataset["obs"]) == {"state", "grip"}


def test_d3rlpy_tuple_observations():
    with h5py.File("a.h5", "w") as file:
        file.update(
            columns=[b"observations"],
            num_episodes=1,
            terminated_0=False,
            actions_0=[[1], [0]],
            rewards_0=[[1.0], [2.0]],
        )
        file.update(observations_0_0=np.zeros((2, 3)), observations_0_1=np.ones((2, 1)))
    dataset = offline_rl.load("a.h5")
    assert [part.shape for part in dataset["obs"]] == [(2, 3), (2, 1)] and dataset["truncateds"].tolist() == [0, 1]


def test_shuffled_rows_stream_correctly_or_are_refused_but_never_split():
    offline_rl.record(lambda: Counter(40), episodes=30, out="a.parquet")
    frame = pd.read_parquet("a.parquet").drop(columns="infos")
    frame.sample(frac=1, random_state=0).to_parquet("shuffled.parquet")
    assert offline_rl.inspect("shuffled.parquet", limits={"memory_bytes": 20_000})["episodes"] == 30
    pd.concat([frame[20:], frame[:20]]).to_parquet("apart.parquet")
    assert offline_rl.load("apart.parquet").episodes == 30
    with pytest.raises(DataError, match="--limit memory_bytes"):
        offline_rl.inspect("apart.parquet", limits={"memory_bytes": 5000})


@pytest.mark.parametrize(
    ("content", "limit"),
    [
        (json.dumps(STEPS[0] | {"note": "x" * 5000}), "line_bytes=1K"),
        (json.dumps(STEPS * 20, indent=1), "line_bytes=1K"),
        (gzip.compress(json.dumps(STEPS[0]).encode() + b"\n" * 10**7), "unpacked_bytes=1M"),
        (
            json.dumps({"type": "SampleBatch", "obs": packed(np.zeros((2, 9000))), "actions": [0, 1], "t": [0, 1]}),
            "unpacked_bytes=9K",
        ),
        (json.dumps(STEPS[0] | {"note": [[[[[[1]]]]]]}), "depth=4"),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_limits_refuse_and_can_be_raised(content, limit):
    assert f"--limit {limit.partition('=')[0]}=" in refused("inspect", write("a", content), "--limit", limit)
    assert cli_json("inspect", "a")["steps"] > 0


@pytest.mark.parametrize(
    "content", ["[" * 200_000, '{"obs":' * 100_000, '{"obs":' + "[" * 900 + "]" * 900 + "}"], ids=len
)
def test_absurd_nesting_is_refused(content):
    assert "depth of nesting" in refused("inspect", write("a.json", content))


def test_a_horizon_ends_episodes_that_have_only_an_id():
    Path("log.csv").write_text("episode,obs,action\na,0.5,1\na,1.5,0\nb,2.5,1\n")
    assert offline_rl.load("log.csv", horizon=2)["truncateds"].tolist() == [False, True, False]
    assert not offline_rl.load("log.csv")["truncateds"].any()
