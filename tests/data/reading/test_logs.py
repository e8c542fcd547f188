"""Logs with `--time`: formats and zones of times, clock changes, several units, and folders of exports."""

import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import offline_rl
from offline_rl import DataError

pytestmark = pytest.mark.filterwarnings("ignore::offline_rl.OfflineRLWarning")


def log(times, first=0, **more):
    """Each row's observation tells its number."""
    return pd.DataFrame({"Time": times, "obs": first + np.arange(len(times)) + 0.5, "action": 0.25} | more)


def hours(count, start="2026-01-14", freq="h", **more):
    return pd.date_range(start, periods=count, freq=freq, **more)


def save(*frames, names=None):
    for frame, name in zip(frames, names or range(len(frames))):
        Path(f"logs/{name}").parent.mkdir(parents=True, exist_ok=True)
        frame.to_csv(f"logs/{name}.csv", index=False)


def load(*frames, names=None, **options):
    save(*frames, names=names)
    return offline_rl.load("logs", time="Time", **options)


def sound_lengths(data):
    assert ((data["new_obs"] - data["obs"]).ravel()[data["has_new_obs"]] == 1).all()
    return data.lengths.tolist()


@pytest.mark.parametrize(
    "spelling",
    [
        *("%a %d/%m/%Y %H:%M", "%A, %B %dth %Y at %I:%M %p", "Mo, %d.%m.%Y %H:%M", "%d%b%Y %H:%M", "%Y%m%d%H%M%S"),
        *("%Y%m%d%H%M", "%Y%m%d%H", "%Y%m%dT%H%M%SZ", "%Y-%m-%d_%H-%M-%S", "%Y-%m-%d %H", "%Y%m%d %H:%M"),
    ],
)
def test_more_spellings_of_time(spelling):
    times = hours(48, "2026-03-12")
    assert load(log(times.strftime(spelling)))["Time"].tolist() == [time.timestamp() for time in times]


def test_digits_are_dates_only_if_all_are():
    frame = log(hours(30).strftime("%Y%m%d%H%M%S").astype(int))
    assert offline_rl.Dataset.from_pandas(frame, time="Time")["Time"][0] == hours(1)[0].timestamp()
    assert load(log(20_260_101 + np.arange(150)))["Time"][0] == 20_260_101


def test_times_of_day_go_on_past_midnight():
    assert sound_lengths(load(log(hours(40, "2026-01-14 20:00").strftime("%H:%M")))) == [40]


@pytest.mark.parametrize("other", ["2026-04-03 00:00", "03/14/2026 00:00"])
def test_dates_in_two_formats(other):
    with pytest.raises(DataError, match="two ways"):
        load(log(["13/03/2026 00:00", "15/03/2026 00:00", other]), missing="cut")


@pytest.mark.parametrize(
    ("zone", "start"),
    [
        *(("America/Chicago", "2026-03-08"), ("America/Chicago", "2026-11-01"), ("Europe/Dublin", "2026-03-28 20:00")),
        *(("Europe/Berlin", "2026-10-24 20:00"), ("Australia/Sydney", "2026-10-03 10:00")),
    ],
)
@pytest.mark.parametrize(("freq", "jitter", "suffix"), [("15min", 0, " %Z"), ("15min", 5, ""), ("h", 0, "")])
def test_a_clock_change_is_no_outage(zone, start, suffix, freq, jitter):
    late = pd.to_timedelta(np.random.default_rng(0).uniform(0, jitter, 48), "s")
    frame = log((hours(48, start, freq, tz="UTC") + late).tz_convert(zone).strftime(f"%Y-%m-%d %H:%M:%S.%f{suffix}"))
    assert sound_lengths(load(frame)) == sound_lengths(load(frame[::-1])) == [48]


def test_an_hours_outage_on_another_sunday_is_one():
    assert sound_lengths(load(log(hours(24, "2026-03-15", "15min")).drop(range(8, 12)))) == [8, 12]


def test_an_hour_that_came_twice_and_was_sorted():
    times = hours(48, "2026-10-24 22:00", "10min", tz="UTC") + pd.to_timedelta(np.arange(48), "s")
    frame = log(times.tz_convert("Europe/Berlin").tz_localize(None)).sort_values("Time")
    with pytest.raises(DataError, match="put back"):
        load(frame)
    assert sound_lengths(load(frame, missing="cut")) == [12, 24]


def test_an_unknown_zone_matters_only_if_zones_change():
    stamps = hours(4).strftime("%Y-%m-%d %H:%M ")
    assert sound_lengths(load(log(stamps + "XYT"))) == [4]
    with pytest.raises(DataError, match="XYST is not known"):
        load(log(stamps + pd.Index(["XYT", "XYT", "XYST", "XYST"])))


@pytest.mark.parametrize("period", [1.02, 1.1, 1.3, 1.45])
@pytest.mark.parametrize("unit", ["s", "min"])
def test_rounded_times_make_no_outage(period, unit):
    ticks = np.floor(np.arange(600) * period) + 50 * (np.arange(600) >= 400)
    times = pd.Timestamp("2026-02-03") + pd.to_timedelta(ticks, unit)
    assert load(log(times if unit == "s" else times.strftime("%Y-%m-%d %H:%M"))).lengths.tolist() == [400, 200]


@pytest.mark.parametrize("seed", range(8))
def test_random_sound_logs_pass_and_lost_rows_are_cuts(seed):
    random, freq = np.random.default_rng(seed), ["s", "min", "15min", "h"][seed % 4]
    frame = log(hours(600, "2026-10-24 23:00", freq), Mode=random.choice(["AUTO", "MAN"], 600), Room="A")
    frame = frame[random.random(600) > 0.03]
    whole = sound_lengths(load(frame))
    days = [frame[start : start + 100] for start in random.permutation(range(0, 600, 100))]
    assert sound_lengths(load(*days)) == sound_lengths(load(*days, limits={"memory_bytes": 1})) == whole


def test_an_irregular_clock_loads():
    times = pd.Timestamp("2026-10-25") + pd.to_timedelta(np.random.default_rng(0).gamma(9, 7, 900).cumsum(), "s")
    assert sum(sound_lengths(load(log(times)))) == 900


@pytest.mark.parametrize("title", ["Tank", "Source"])
def test_units_that_take_turns(title):
    frame = log(hours(60, freq="min"), **{title: ["A", "B"] * 30}).assign(obs=np.arange(60) // 2 + [0.5, 900.5] * 30)
    with pytest.raises(DataError, match=f"eps_id={title}"):
        load(frame)
    assert sound_lengths(load(frame, columns={"eps_id": title})) == [30, 30]


def test_a_unit_that_follows_another_is_not_its_continuation():
    assert load(log(hours(40)[:20], Tank="A"), log(hours(40)[20:], 20, Tank="B")).lengths.tolist() == [20, 20]
    assert sound_lengths(load(log(hours(48)[:24]), log(hours(48)[24:], first=500))) == [24, 24]


@pytest.mark.parametrize("limit", [1, 2**26])
def test_episodes_run_on_and_repeated_rows_count_once(limit):
    frame = log(hours(72, "2026-01-11").strftime("%d/%m/%Y %H:%M"), episode=np.arange(72) // 36, reward=1.0)
    exports = frame[40:].assign(Note="new"), frame[:24][::-1], frame[20:50]
    assert load(*exports, limits={"memory_bytes": limit}).returns.tolist() == [36, 36]
    assert load(*exports, episode_per_file=True, dates="day-first").steps == 86


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_the_reward_formula_survives_converting(suffix):
    save(log(hours(4)), log(hours(4, "2026-02-14")))
    offline_rl.convert("logs", f"steps.{suffix}", time="Time", reward="obs - action")
    assert offline_rl.load(f"steps.{suffix}").metadata["reward_formula"] == "obs - action"
    assert offline_rl.load(f"steps.{suffix}", reward="2").metadata["reward_formula"] == "2"
    assert "reward_formula" not in offline_rl.load(f"steps.{suffix}", columns={"rewards": "t"}).metadata
    assert "reward_formula" not in offline_rl.load("logs", time="Time").metadata


def test_exports_that_contradict_each_other():
    frame = log(hours(72))
    with pytest.raises(DataError, match=r"1\.csv, line 8: it has the same time as logs/0\.csv, line 32"):
        load(frame[:48], frame[24:].replace(30.5, 0.5))
    with pytest.raises(DataError, match=r"overlap.*--episode-per-file"):
        load(frame[:48], frame[24:].assign(action=0.75))


@pytest.mark.parametrize("names", [["t1_14", "t1_15", "t2_14", "t2_15"], ["a/mon", "a/tue", "b/mon", "b/tue"]])
@pytest.mark.parametrize("late", ["0s", "30min"])
def test_units_in_sibling_files_keep_to_their_own_log(names, late):
    first, second = log(hours(48)), log(hours(48) + pd.Timedelta(late), first=3)
    assert sound_lengths(load(first[:24], first[24:], second[:24], second[24:], names=names)) == [48, 48]


def test_a_corrected_export_of_a_whole_period_does_not_count_twice():
    level, valve, other, outside = np.random.default_rng(0).normal(size=(4, 48)).cumsum(axis=1)
    first = log(hours(48), action=valve).assign(obs=level)
    for second in (first.assign(obs=other), first.assign(obs=1.8 * level + 32, action=valve / 100)):
        with pytest.raises(DataError, match="exports of one log"):
            load(first, second)
    assert (
        load(first, second, assume="as-is").episodes == load(first.assign(Tank=1), second.assign(Tank=2)).episodes == 2
    )
    rooms = first.assign(Outside=outside), first.assign(obs=other, action=level, Outside=outside)
    assert load(*rooms, columns={"obs": "obs,Outside"}).episodes == 2


def test_a_file_named_like_a_copy_is_not_taken_for_another_unit():
    with pytest.raises(DataError, match="exports of one log"):
        load(log(hours(48)), log(hours(48), first=3), names=["march", "march (1)"])


def test_labels_that_we_wrote_are_checked_against_the_environment():
    frame = pd.DataFrame({"obs": np.arange(6), "action": ["left", "down", "right", "up", "up", "up"], "episode": 0})
    offline_rl.Dataset.from_pandas(frame).save("ours.parquet")
    with pytest.raises(DataError, match="holds labels"):
        offline_rl.load("ours.parquet", env="FrozenLake-v1")
    offline_rl.convert("ours.parquet", "numbered.parquet", env="FrozenLake-v1", assume="as-is")
    assert offline_rl.load("numbered.parquet", env="FrozenLake-v1")["actions"].tolist() == [1, 0, 2, 3, 3, 3]


def test_a_frame_whose_index_runs_backwards():
    frame = log(hours(30), episode=0).set_index("Time").rename_axis(None)[::-1]
    with pytest.raises(DataError, match="--time index"):
        offline_rl.Dataset.from_pandas(frame)
    assert sound_lengths(offline_rl.Dataset.from_pandas(frame, time="index")) == [30]


def test_the_order_of_one_step_episodes_does_not_matter():
    assert offline_rl.Dataset.from_pandas(log(hours(30), episode=np.arange(30))[::-1]).episodes == 30


def test_units_in_a_column_of_one_entry():
    np.savez("a.npz", obs=np.arange(60) / 2, actions=np.zeros(60), env_id=np.arange(60)[:, None] % 3, done=[False] * 60)
    with pytest.raises(DataError, match="eps_id=env_id"):
        offline_rl.load("a.npz")


def test_recordings_that_each_count_from_zero_and_files_at_other_rates():
    assert sound_lengths(load(log(np.arange(9) / 10), log(np.arange(9) / 10), log(np.arange(5) / 10))) == [9, 9, 5]
    assert sound_lengths(load(log(hours(50)), log(hours(20, "2026-02-01", "5h")), log(hours(1, "2027")))) == [50, 20, 1]


def test_a_long_folder_is_not_held_whole():
    def peak(days):
        frame = log(hours(days * 1440, freq="min"), episode=np.arange(days * 1440) // 1000)
        save(*(frame[start : start + 1440] for start in range(0, len(frame), 1440)))
        tracemalloc.start()
        chunks = offline_rl.stream("logs", time="Time", limits={"memory_bytes": 2**19})
        assert sum(chunk.episodes for chunk in chunks) == frame["episode"].nunique()
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert 2 * peak(8) > peak(32)


@pytest.mark.parametrize(("every", "steps"), [("1h30min", 16), ("1D", 1), ("2 hrs", 12)])
def test_intervals_as_people_type_them(every, steps):
    assert load(log(hours(48, freq="30min")), every=every).steps == steps
    with pytest.raises(DataError, match="not a duration"):
        load(every="1,5h")
