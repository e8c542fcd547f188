from pathlib import Path

import numpy as np
import pytest

import offline_rl
from offline_rl import DataError, Dataset, OfflineRLWarning
from tests.data.tools.arms import episode, filmed, recording
from tests.helpers import ROOT, cli, cli_json, refused, small_dataset

STEPWISE = ("--limit", "memory_bytes=1")


@pytest.fixture
def four():
    """The ids are not the places."""
    small_dataset(
        [2, 3, 2, 1],
        eps_id=np.repeat([7, 0, 1, 2], [2, 3, 2, 1]),
        rewards=np.float32([0, 0, 0.9, 3, 3, -2, -2, 5]),
        actions=np.float32([[0, 1], [0, 1], [2, 0], [0, 0], [0, -3], [1, 1], [1, 1], [0, 0.5]]),
        task=["open `it`", "open `it`", "close", "close", "close", "close", "wipe", "return home"],
        infos=[{}, {"is_success": True}, {}, {}, {"is_success": False}, {}, {}, {"bumped": True, "why": "late"}],
        **{"grip force": np.float32([1, 1, 1, 1, 1, 9, 1, 1])},
    ).save("a.jsonl")


def kept(*flags):
    result = cli_json("filter", "a.jsonl", "--out", "b.parquet", "--overwrite", *flags)
    places = [[7, 0, 1, 2].index(each["eps_id"][0]) for each in offline_rl.load("b.parquet")]
    assert sorted(places + result["left_out"]) == [0, 1, 2, 3]
    return places


@pytest.mark.parametrize("chunks", [(), STEPWISE])
def test_drop_goes_by_place(four, chunks):
    assert kept("--drop", "0", *chunks) == [1, 2, 3]
    assert kept("--drop", "3, 0 - 1,", *chunks) == [2]
    assert kept("--drop", "1", "--drop", "3", *chunks) == [0, 2]
    assert kept("--drop", "1", "--where", "length < 3", "--best-fraction", 0.5, *chunks) == [0, 3]


def test_drop_in_python(four):
    for drop, left_out in [(0, [0]), (np.array([1, 3]), [1, 3]), (range(2), [0, 1]), ("1-2", [1, 2]), ([], [])]:
        assert offline_rl.filter_episodes("a.jsonl", "b.jsonl", drop=drop, overwrite=True)["left_out"] == left_out


@pytest.mark.parametrize(
    ("drop", "words"),
    [("4", "0 to 3"), ("1-99999999999", "0 to 3"), ("0-3", "No episode"), *((x, "3,17") for x in ("-1", "2-1", "1.5"))],
)
def test_a_wrong_drop_is_refused_and_loses_nothing(four, drop, words):
    before = Path("a.jsonl").read_bytes()
    assert words in refused("filter", "a.jsonl", "--out", "a.jsonl", "--overwrite", "--drop", drop)
    assert Path("a.jsonl").read_bytes() == before and len(list(Path().iterdir())) == 1


@pytest.mark.parametrize("chunks", [(), STEPWISE])
@pytest.mark.parametrize(
    ("formula", "places"),
    [
        ("length == 2", [0, 2]),
        ("return > 0 and not terminated", [1, 3]),
        ("truncated", [1, 2, 3]),
        ("eps_id == 7", [0]),
        ('task == "return home"', [3]),
        ("task == 'Open `it`'", [0]),
        ("any(task == 'close')", [1, 2]),
        ("last(task) != 'wipe'", [0, 1, 3]),
        ("first(rewards) == 0.9", [1]),
        ("mean(rewards) < 0 or sum(actions[1]) == 0.5", [2, 3]),
        ("max(abs(actions)) < 3", [0, 2, 3]),
        ("min(max(actions[0], actions[-1])) == 1", [0, 2]),
        ("all(`grip force` < 5)", [0, 1, 3]),
        ("last(infos.is_success) == true", [0]),
        ("any(infos.is_success)", [0]),
        ("all(not infos.bumped)", [0, 1, 2]),
        ("any(infos.why == 'late')", [3]),
        ("obs[0] >= 200", [2, 3]),
    ],
)
def test_where(four, formula, places, chunks):
    assert kept("--where", formula, *chunks) == places


@pytest.mark.parametrize(
    ("formula", "words"),
    [
        ("rewards > 1", "only a part of episode 1"),
        ("task == 'close'", "'any(task == 'close')'"),
        ("lenght > 1", "Did you mean 'length'"),
        ("any(actions[2] > 0)", "shape (2,)"),
        ("any(infos.is_succes)", "no column"),
        ("task == close", "in quotes"),
        ("return = 3", "--where return = 3: it is not a formula"),
        ("max(task) > 1", "cannot be worked out"),
        ("any(infos)", "one of its keys"),
        ("open('made', 'w')", "not allowed"),
        ("length > 9", "Lengths span 1 to 3"),
    ],
)
def test_a_wrong_formula_is_refused(four, formula, words):
    assert words in refused("filter", "a.jsonl", "--out", "b.parquet", "--where", formula)
    assert [path.name for path in Path().iterdir()] == ["a.jsonl"]


def test_a_text_that_no_step_has_is_told(four):
    with pytest.warns(OfflineRLWarning, match="Did you mean 'wipe'"):
        offline_rl.filter_episodes("a.jsonl", "b.jsonl", where="all(task != 'wype')")


def test_where_knows_entries_and_labels_by_name():
    data = recording([episode(np.random.default_rng(seed)) for seed in range(6)])
    lower = np.flatnonzero(data["actions"][data.last_rows, 1] < 0).tolist()
    assert offline_rl.filter_episodes(data, "a.jsonl", where="last(actions[lift]) > 0")["left_out"] == lower
    with pytest.raises(DataError, match=r"actions\[lift\], obs\[lift\]"):
        offline_rl.filter_episodes(data, "b.jsonl", where="last(lift) > 0")
    rows = [f"{i // 2},{i / 3},{'auto' if i < 3 else 'manual'},{i / 7},{i}" for i in range(6)]
    Path("log.csv").write_text("\n".join(["episode,TI-1,Mode,action,length", *rows]))
    columns = {"obs": "TI-1,Mode"}
    where = "any(Mode == 'AUTO') and max(`TI-1`) > 0.5 and max(`length`) == 3"
    assert offline_rl.filter_episodes("log.csv", "c.jsonl", where=where, columns=columns)["left_out"] == [0, 2]
    with pytest.raises(DataError, match="both a column"):
        offline_rl.filter_episodes("log.csv", "d.jsonl", where="length > 1", columns=columns)


def cuts(data, **options):
    result = offline_rl.filter_episodes(data, "trimmed.parquet", trim_idle=True, overwrite=True, **options)
    found = np.zeros((data.episodes, 2), int)
    for cut in result["trimmed"]:
        found[cut["episode"]] = cut["start"], cut["end"]
    return found


@pytest.mark.parametrize("control", ["position", "velocity"])
@pytest.mark.parametrize(
    "sensor",
    [{}, {"noise": 0.003}, {"noise": 0.001, "units": np.array([1000, 57, 0.001, 100])}, {"noise": 5e-4, "tick": 0.002}],
)
@pytest.mark.parametrize("episodes", [1, 8])
def test_trimming_finds_the_pauses_whatever_the_control_the_noise_and_the_units(control, sensor, episodes):
    rng = np.random.default_rng(episodes)
    pauses = rng.choice([0, 12, 40, 150], (episodes, 2))
    found = cuts(recording([episode(rng, *own, control=control, **sensor) for own in pauses]))
    assert (found <= pauses + 3).all() and (found >= pauses - 4).all()


def test_a_gripper_that_acts_while_the_arm_stands_is_no_pause():
    states, actions = episode(np.random.default_rng(0), 30, 30, noise=0.001)
    actions[:10, 3], actions[-8:, 3] = 1, 0
    assert cuts(recording([(states[:, :3], actions)])).tolist() == [[10, 7]]


def test_an_unused_joint_that_only_jitters_or_flickers_does_not_keep_a_pause():
    rng, episodes = np.random.default_rng(0), []
    for _ in range(5):
        states, actions = episode(rng, 40, 40)
        episodes.append((np.c_[states, rng.normal(5, 0.1, 141), 3 + 0.09 * (rng.random(141) < 0.05)], actions))
    assert (np.abs(cuts(recording(episodes)) - 40) < 4).all()


@pytest.mark.parametrize("seed", range(5))
def test_steady_random_or_discrete_motion_is_not_cut(seed):
    rng = np.random.default_rng(seed)
    commands = rng.normal(size=(6, 50, 1))
    walks = [(np.r_[[[0]], x.cumsum(0)], x) for x in commands]
    cruises = [(np.arange(51)[:, None] * x[0], x * 0 + x[0]) for x in commands]
    for episodes in (walks, cruises, [(rng.normal(size=(51, 3)), x) for x in commands]):
        assert not cuts(recording(episodes)).any()
    states = np.r_[400, 401, 402, 401, 402, 403, 0, 1, 2, 1, 0]
    assert not cuts(Dataset.from_arrays({"obs": states, "actions": states * 0, "eps_id": states * 0})).any()


def test_a_trimmed_episode_keeps_its_outcome_its_pictures_and_its_clock():
    rng = np.random.default_rng(0)
    episodes = [episode(rng, 20, 15, steps=30), episode(rng, 0, 0, steps=30), episode(rng, 10, 25, steps=30)]
    frames = [
        np.broadcast_to(np.arange(len(x), dtype=np.uint8)[:, None, None, None], (len(x), 8, 8, 3)) for x, _ in episodes
    ]
    plain = recording(episodes, frames)
    t, is_last = plain["t"], plain["terminateds"]
    infos = [{"is_success": bool(last), "at": int(step)} for last, step in zip(is_last, t)]
    data = plain.with_columns(
        rewards=is_last - 1.0, timestamp=np.float32(t / 30), time=np.arange(plain.steps) / 30,
        success=is_last, infos=infos,
        terminateds=is_last & (plain["eps_id"] == 0), truncateds=is_last & (plain["eps_id"] > 0),
    )  # fmt: skip
    assert cuts(data).tolist() == [[20, 15], [0, 0], [10, 25]]
    for before, after, start in zip(data, offline_rl.load("trimmed.parquet"), (20, 0, 10)):
        rows, steps = slice(start, start + 30), np.arange(30)
        for name in ("obs", "new_obs"):
            assert all(np.array_equal(after[name][key], before[name][key][rows]) for key in ("state", "top"))
        for name in ("terminateds", "truncateds", "rewards", "success"):
            assert after[name].tolist() == before[name][-30:].tolist()
        assert after["t"].tolist() == steps.tolist() and np.allclose(after["timestamp"], steps / 30, atol=1e-6)
        assert np.array_equal(after["time"], before["time"][rows])
        assert after["infos"][-1] == {"is_success": True, "at": start + 29}
    assert offline_rl.validate("trimmed.parquet")["counts"].keys() <= {"frozen"}


def test_a_reward_that_comes_during_a_pause_is_kept():
    data = recording([episode(np.random.default_rng(0), 0, 40)], rewards=1.0 * (np.arange(100) == 70))
    assert cuts(data).tolist() == [[0, 28]] and offline_rl.load("trimmed.parquet").returns.tolist() == [1]


def test_cameras_show_the_motion_where_there_is_no_state():
    states, actions = episode(np.random.default_rng(0), 20, 20)
    data = Dataset.from_arrays(
        {"obs": filmed(states)[:-1], "actions": actions[:, :1] * 0 + 0.5, "eps_id": np.zeros(100, int)}
    )
    assert (np.abs(cuts(data) - 22) < 5).all()


def test_trimming_combines_with_the_other_filters_in_any_chunks_and_says_what_it_cut():
    rng = np.random.default_rng(0)
    episodes = [episode(rng, 20, 20, steps, noise=0.001) for steps in (60, 30, 60, 60, 60)]
    episodes[3] = episodes[3][0][:20], episodes[3][1][:19]
    recording(episodes).save("a.jsonl")
    flags = "--out", "b.jsonl", "--overwrite", "--trim-idle", "--drop", 0, "--min-length", 50
    result = cli_json("filter", "a.jsonl", *flags)
    assert (result["left_out"], result["motionless"]) == ([0, 1, 3], [3])
    assert [cut["episode"] for cut in result["trimmed"]] == [2, 4]
    assert result == cli_json("filter", "a.jsonl", *flags, *STEPWISE)
    said = cli("filter", "a.jsonl", *flags).stdout
    assert "Left out 3 episodes: 0,1,3" in said and "never move: 3" in said and "of 2 episodes" in said


@pytest.mark.filterwarnings("ignore:LeRobot holds no final")
def test_a_lerobot_set_is_cleaned_into_another():
    pytest.importorskip("av")
    rng = np.random.default_rng(0)
    episodes = [episode(rng, 12, 12, steps=20) for _ in range(3)]
    data = recording(episodes, [filmed(states, 64) for states, _ in episodes])
    offline_rl.convert(data, "arm", file_format="lerobot", task="reach")
    cli_json("filter", "arm", "--out", "clean", "--format", "lerobot", "--drop", 1, "--trim-idle")
    clean, rows = offline_rl.load("clean"), np.r_[12:32, 100:120]
    assert np.array_equal(clean["obs"]["state"], data["obs"]["state"][rows])
    assert np.abs(clean["obs"]["top"].astype(int) - data["obs"]["top"][rows]).mean() < 2
    assert np.allclose(clean["timestamp"].ravel(), np.tile(np.arange(20) / 30, 2)) and set(clean["task"]) == {"reach"}
    assert offline_rl.validate("clean")["valid"]


def test_a_recording_without_pauses_is_written_as_it_is():
    source = ROOT / "datasets/pendulum-noisy.parquet"
    assert "none were cut" in cli("filter", source, "--out", "a.parquet", "--trim-idle").stdout
    assert offline_rl.load("a.parquet").steps == offline_rl.load(source).steps
