import csv
import json
from pathlib import Path

import h5py
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

import offline_rl
from offline_rl import DataError, OfflineRLWarning
from offline_rl.data.schema import layout
from tests.data.reading.test_reading import CSV, write, write_lines
from tests.envs import Spaces
from tests.helpers import assert_same, assert_same_dataset, cli, cli_json, columns, refused, small_dataset


def nested_env():
    observations = Dict(x=Box(-1, 1, (2,)), grid=Box(0, 255, (2, 3), np.uint8), mode=Discrete(3))
    return Spaces(observations, Tuple([MultiDiscrete([2, 3]), Box(-5, 5, (1,))]))


@pytest.mark.parametrize("out", ["a.jsonl.gz", "a.jsonl.zst", "shards/"])
def test_lossless_targets(out):
    offline_rl.record(nested_env, episodes=6, out="source.parquet")
    cli_json("convert", "source.parquet", out, *(["--shard-bytes", "1K"] if out.endswith("/") else []))
    assert_same_dataset(offline_rl.load(out), offline_rl.load("source.parquet"))
    assert len(list(Path(out).iterdir())) > 2 if out.endswith("/") else Path(out).read_bytes()[:1] != b"{"


@pytest.mark.filterwarnings("ignore::offline_rl.OfflineRLWarning")
@pytest.mark.parametrize("out", ["a.csv", "a.npz", "a.hdf5", "a.minari"])
def test_other_targets_give_the_same_steps_back(out):
    offline_rl.record(nested_env, episodes=6, out="source.jsonl")
    offline_rl.convert("source.jsonl", out, limits={"memory_bytes": 1000})
    source, copy = offline_rl.load("source.jsonl"), offline_rl.load(out, env=None if "minari" in out else nested_env)
    assert_same(dict(copy.batch.select(*layout.CORE)), dict(source.batch.select(*layout.CORE)))
    assert copy["infos"].tolist() == source["infos"].tolist()


@pytest.mark.parametrize("out", ["a.npz", "a.hdf5", "a.minari"])
def test_a_target_says_which_columns_it_cannot_hold(out):
    small_dataset(remark=["text"] * 5, infos=[{"rare": 1}] + [{}] * 4).save("source.jsonl")
    told = cli("convert", "source.jsonl", out).stderr
    assert "cannot hold the column 'remark'" in told and "'infos.rare'" in told


@pytest.mark.filterwarnings("ignore::offline_rl.OfflineRLWarning")
def test_hdf5_has_d4rls_names():
    small_dataset().save("a.hdf5")
    with h5py.File("a.hdf5") as file:
        assert {"observations", "actions", "rewards", "next_observations", "terminals", "timeouts"} <= set(file)
        assert file["timeouts"][:].tolist() == [0, 0, 0, 0, 1]


@pytest.mark.filterwarnings("ignore::offline_rl.OfflineRLWarning")
def test_text_in_csv_never_becomes_a_formula_and_comes_back_as_it_was():
    texts = ["=1+1", "+x", "-2", "@SUM(A1)", "\t=x", " =x", "'quoted", "12", "[1]", "two\nlines", "plain"]
    small_dataset([len(texts)], **{"=title": texts}).save("a.csv")
    with Path("a.csv").open(newline="") as file:
        assert not any(row[-1].lstrip().startswith(tuple("=+-@")) for row in csv.reader(file))
    assert offline_rl.load("a.csv")["=title"].tolist() == texts


def test_inspect_is_the_same_in_any_number_of_chunks():
    offline_rl.record("Pendulum-v1", episodes=5, out="a.jsonl")
    dataset, summary = offline_rl.load("a.jsonl"), cli_json("inspect", "a.jsonl", "--limit", "memory_bytes=1K")
    obs = dataset["obs"].astype(float)
    expected = {
        "dtype": "float32",
        "shape": [3],
        "min": obs.min(),
        "mean": obs.mean(),
        "std": obs.std(),
        "max": obs.max(),
    }
    assert summary["column_statistics"]["obs"] == {name: pytest.approx(value) for name, value in expected.items()}
    assert summary["return_histogram"]["counts"] == np.histogram(dataset.returns, 5)[0].tolist()
    assert "█" in cli("inspect", "a.jsonl").stdout


def episode(number, **changes):
    obs = np.array([[0.0], [1.0], [2.0]]) + 10 * number
    return (
        columns([3]) | {"obs": obs, "new_obs": obs + 1, "actions": np.zeros((3, 1)), "eps_id": [number] * 3} | changes
    )


@pytest.mark.parametrize(
    ("faulty", "kind"),
    [
        (episode(1, rewards=[0, float("inf"), 0]), "not finite"),
        (episode(1, rewards=[0, 1]), "damaged"),
        (episode(1, actions=[[0], [2.5], [0]]), "outside the space"),
        (episode(1, new_obs=[[11], [50], [13]]), "discontinuous"),
        (episode(1, t=[0, 1, 5]), "missing steps"),
        (episode(1, terminateds=[False] * 3), "missing end"),
        (episode(1, terminateds=[True, False, True]), "doubtful end"),
        (episode(0, eps_id=[1] * 3), "duplicate"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_validate_finds_each_fault_with_its_file_and_line(faulty, kind):
    write_lines("sound.json", episode(0), episode(1), episode(2))
    assert cli("validate", "sound.json", "--env", "tests.envs:Counter").exit_code == 0
    write_lines("faulty.json", episode(0), faulty, episode(2))
    result = cli("validate", "faulty.json", "--env", "tests.envs:Counter", "--json")
    (fault,) = json.loads(result.stdout)["faults"]
    assert result.exit_code == 1 and (fault["kind"], fault["file"], fault["position"]) == (
        kind,
        "faulty.json",
        "line 2",
    )


def test_salvage_keeps_the_sound_episodes_and_reports_the_rest():
    write_lines(
        "a.json", episode(0), "lost", episode(2), episode(3, rewards=[0, float("nan"), 0]), episode(4), episode(5)
    )
    write("a.json", Path("a.json").read_bytes()[:-30])
    assert "--salvage" in refused("convert", "a.json", "b.parquet") and not Path("b.parquet").exists()
    told = cli("convert", "a.json", "b.parquet", "--salvage").stderr
    assert all(f"line {number}" in told for number in (2, 4, 6))
    assert sorted(set(offline_rl.load("b.parquet")["eps_id"])) == [0, 2, 4]


@pytest.mark.parametrize("with_ids", [True, False])
@pytest.mark.parametrize("bad_row", range(3, 6))
def test_salvage_drops_the_whole_episode_around_a_bad_row(with_ids, bad_row):
    rows = [
        f"{row // 3},{row % 3},{row}.5,0,{'oops' if row == bad_row else 1},{row % 3 == 2},False" for row in range(12)
    ]
    write(
        "a.csv", "\n".join([f"{'episode,step' if with_ids else 'a,b'},obs,action,reward,terminated,truncated", *rows])
    )
    with pytest.warns(OfflineRLWarning, match=f"line {bad_row + 2}"):
        kept = offline_rl.load("a.csv", salvage=True)
    assert set(kept.lengths) == {3}
    assert {0, 3} <= set((kept["obs"].ravel() // 3).tolist()) <= {0, 2, 3}
    assert kept.episodes == 3 or not with_ids


def test_split_is_seeded_and_by_whole_episodes():
    small_dataset([2, 3, 4, 5, 6]).save("a.jsonl")
    held = []
    for seed in (0, 0, 1):
        cli_json(
            "split",
            "a.jsonl",
            "--out",
            "b.jsonl",
            "--held-out",
            "c.parquet",
            "--fraction",
            0.4,
            "--seed",
            seed,
            "--overwrite",
        )
        held.append(offline_rl.load("c.parquet").lengths.tolist())
        assert len(held[-1]) == 2 and sorted([*held[-1], *offline_rl.load("b.jsonl").lengths]) == [2, 3, 4, 5, 6]
    assert held[0] == held[1] != held[2]
    assert "--overwrite" in refused("split", "a.jsonl", "--out", "d.jsonl", "--held-out", "c.parquet")
    assert not Path("d.jsonl").exists()


@pytest.mark.parametrize(
    ("flags", "returns"),
    [
        (["--min-return", 0], [0, 9, 5]),
        (["--max-return", 0], [0, -4]),
        (["--min-length", 2, "--max-length", 2], [0, -4]),
        (["--best-fraction", 0.5], [9, 5]),
        (["--best-fraction", 0.1, "--max-length", 2], [5]),
    ],
)
def test_filter(flags, returns):
    small_dataset([2, 3, 2, 1], rewards=np.array([0.0, 0, 3, 3, 3, -2, -2, 5])).save("a.jsonl")
    cli_json("filter", "a.jsonl", "--out", "b.parquet", *flags, "--limit", "memory_bytes=1")
    assert offline_rl.load("b.parquet").returns.tolist() == returns
    assert "returns -4 to 9" in refused("filter", "a.jsonl", "--out", "c.jsonl", "--min-return", 10)


def test_datasets_that_do_not_fit_together_are_not_merged():
    small_dataset().save("a.jsonl")
    assert "shape of obs" in refused("merge", "a.jsonl", write("b.csv", CSV), "--out", "c.parquet")
    assert sorted(path.name for path in Path().iterdir()) == ["a.jsonl", "b.csv"]


def test_overwrite_never_replaces_a_folder_of_other_things():
    write("papers/thesis.txt", "precious")
    with pytest.raises(DataError, match=r"thesis\.txt"):
        small_dataset().save("papers/", overwrite=True)
