"""Tables as systems export them: times, gaps, words among numbers, formulas and workbooks."""

import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete

import offline_rl
from offline_rl import DataError, Dataset, OfflineRLWarning
from tests.helpers import cli_json, refused

pytestmark = pytest.mark.filterwarnings("ignore::offline_rl.OfflineRLWarning")

COLUMNS = {"obs": "Temp [°C]", "actions": "Valve"}
OPTIONS = {"columns": COLUMNS, "time": "Time"}
FLAGS = ["--map", "obs=Temp [°C]", "--map", "actions=Valve", "--time", "Time"]


def log(minutes=range(6), start="2026-03-12 23:57", **more):
    """Each row's temperature tells its minute."""
    minutes = np.array(minutes)
    times = pd.Timestamp(start) + pd.to_timedelta(minutes, "min")
    return pd.DataFrame({"Time": times, "Temp [°C]": minutes + 0.5, "Valve": minutes + 10.25} | more)


def load(frame, **options):
    frame.to_csv("log.csv", index=False)
    return offline_rl.load("log.csv", **OPTIONS | options)


def minutes_of(dataset):
    return [(episode["obs"][:, 0] - 0.5).tolist() for episode in dataset]


def untidy():
    frame = log([0, 1, 2, 2, 3, 4, 5, 9, 10]).astype({"Temp [°C]": object})
    frame.loc[5, "Temp [°C]"] = "Bad"
    return frame[::-1]


def as_csv(frame):
    rows = frame.assign(Time=frame["Time"].dt.strftime("%d.%m.%Y %H:%M"))
    rows = rows.map(lambda cell: str(cell).replace(".", ",") if isinstance(cell, float) else cell)
    header, *lines = rows.to_csv(sep=";", index=False).splitlines()
    Path("log.dat").write_text("\r\n".join(["Unit 3;;", "", header, ";°C;m3/h", *lines]), encoding="cp1252")


def as_workbook(frame):
    with pd.ExcelWriter("log.xlsx") as book:
        pd.DataFrame({"About": ["An export"]}).to_excel(book, sheet_name="Notes")
        frame.to_excel(book, sheet_name="Data", startrow=2, startcol=1, index=False)
    Path("log.xlsx").rename("log.dat")


def as_parquet(frame):
    frame.astype({"Temp [°C]": str}).assign(Time=frame["Time"].dt.tz_localize("UTC")).to_parquet("log.dat")


def as_json(frame):
    frame.to_json("log.dat", orient="records", lines=True, date_format="iso")


@pytest.mark.parametrize("write", [as_csv, as_workbook, as_parquet, as_json, None])
def test_an_untidy_export_in_any_format(write):
    options = OPTIONS | {"missing": "cut", "reward": "-abs(`Temp [°C]` - 2.5) + Valve"}
    with pytest.warns(OfflineRLWarning) as caught:
        data = (
            offline_rl.load(write(untidy()) or "log.dat", **options)
            if write
            else Dataset.from_pandas(untidy(), **options)
        )
    assert minutes_of(data) == [[0, 1, 2, 3], [5], [9, 10]]
    assert data["rewards"].tolist() == [8.25, 10.25, 12.25, 12.25, 12.25, 12.25, 12.25]
    assert data["truncateds"].tolist() == [0, 0, 0, 1, 1, 0, 1] and not data["terminateds"].any()
    assert (data["has_new_obs"] == ~data["truncateds"]).all()
    assert data["Time"][0] == pd.Timestamp("2026-03-12 23:57").timestamp()
    (line,) = [str(warning.message) for warning in caught if "kept" in str(warning.message)]
    for part in ("7 rows in 3 segments", "repeats dropped: 1", "usual 60 s: 1", "(1 in Temp [°C])"):
        assert part in line


@pytest.mark.parametrize("write", [as_csv, as_workbook, as_parquet])
def test_a_word_is_refused_with_the_flag_that_helps(write):
    write(untidy())
    assert "'Bad'" in (message := refused("inspect", "log.dat", *FLAGS)) and "--missing cut" in message


def test_hold_repeats_the_last_value_but_not_across_an_outage():
    frame = log([0, 1, 2, 7, 8, 9], Mode=["A", "#N/A", "B", "A", "A", "A"]).astype({"Valve": object})
    frame.loc[[2, 3], "Valve"] = ["-", ""]
    data = load(frame, missing="hold", columns=COLUMNS | {"obs": "Temp [°C],Mode"}, reward="Valve")
    assert minutes_of(data) == [[0, 1, 2], [8, 9]] and data["obs"][:3, 1].tolist() == [1, 1, 0]
    assert data["actions"].ravel().tolist() == data["rewards"].tolist() == [10.25, 11.25, 11.25, 18.25, 19.25]


@pytest.mark.parametrize("marker", [{"episode": [0, 0, 0, 0, 1, 1]}, {}])
def test_cutting_needs_no_times(marker):
    frame = log(terminated=[0, 0, 0, 1, 0, 1], **marker).assign(Valve=[1, None, 0, 1, 0, 1])
    data = load(frame, time=None, missing="cut")
    assert minutes_of(data) == [[0], [2, 3], [4, 5]] and data.action_space == Discrete(2)
    assert (data["truncateds"].tolist(), data["terminateds"].tolist()) == ([1, 0, 0, 0, 0], [0, 0, 1, 0, 1])
    held = load(frame.assign(Valve=[1, None, 0, 1, None, 1]), time=None, missing="hold")
    assert minutes_of(held) == [[0, 1, 2, 3], [5]]


@pytest.mark.parametrize(
    "spelling",
    [
        *("%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S.%fZ", "%Y/%m/%d %H:%M", "%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M:%S %p"),
        *("%d-%b-%y %H:%M:%S", "%b %d, %Y %H:%M UTC", "%d.%m.%y %H:%M", "%a, %d %b %Y %H:%M:%S +0000"),
    ],
)
def test_spellings_of_time(spelling):
    data = load(log().assign(Time=log()["Time"].dt.strftime(spelling)))
    assert data.episodes == 1 and data["Time"].tolist() == [time.timestamp() for time in log()["Time"]]


def test_times_as_numbers_or_in_two_columns_or_as_an_index():
    assert minutes_of(load(log([0, 1, 2, 5]).assign(Time=[0, 0.021, 0.04, 0.1]))) == [[0, 1, 2], [5]]
    apart = log().assign(Date=log()["Time"].dt.date, Time=log()["Time"].dt.time)
    assert load(apart, time="Date,Time").lengths.tolist() == [6]
    assert Dataset.from_pandas(log().set_index("Time").rename_axis(None), **OPTIONS).lengths.tolist() == [6]


@pytest.mark.parametrize(("spelling", "dates"), [("%d/%m/%Y %H:%M", "day-first"), ("%y-%m-%d %H:%M", "year-first")])
def test_ambiguous_dates_are_never_guessed(spelling, dates):
    frame = log(start="2026-03-02 23:57")
    frame["Time"] = frame["Time"].dt.strftime(spelling)
    with pytest.raises(DataError, match=r"ambiguous.*--dates"):
        load(frame)
    assert load(frame, dates=dates).lengths.tolist() == [6]


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("spelling", ["%Y-%m-%d %H:%M%z", "%d.%m.%Y %H:%M %Z", "%d.%m.%Y %H:%M"])
@pytest.mark.parametrize("minutes", [15, 60])
def test_the_hour_that_comes_twice_keeps_its_order(spelling, step, minutes):
    frame = log(np.arange(20) * minutes, start="2026-10-24 23:00Z")
    frame["Time"] = frame["Time"].dt.tz_convert("Europe/Berlin").dt.strftime(spelling)
    assert minutes_of(load(frame[::step])) == [list(np.arange(20) * minutes)]


def test_rows_that_share_a_time_are_units_or_a_mistake():
    rooms = pd.concat([log(range(3), Room="A"), log(range(3), Room="B", Valve=1.5)]).sort_values("Time")
    with pytest.raises(DataError, match=r"same time as line.*--map eps_id"):
        load(rooms)
    assert minutes_of(load(rooms, columns=COLUMNS | {"eps_id": "Room"})) == [[0, 1, 2]] * 2
    clash = pd.concat([log(range(7)), log([3], Valve=0.5)])
    assert minutes_of(load(clash, missing="cut")) == [[0, 1, 2], [4, 5, 6]]


def test_resampling_takes_first_rows_sums_rewards_and_spans_no_outage():
    minutes = [*range(12), *range(18, 30)]
    data = load(log(minutes, start="2026-03-01", reward=1.0), every="5min")
    assert minutes_of(data) == [[0, 5, 10], [18, 20, 25]] and data["rewards"].tolist() == [5, 5, 2, 2, 5, 5]
    jittery = log(range(40))
    jittery["Time"] += pd.to_timedelta(np.random.default_rng(0).integers(-3, 4, 40), "s")
    assert load(jittery, every="1min").lengths.tolist() == load(jittery).lengths.tolist() == [40]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": None}, "--time COLUMN"),
        ({"time": "Tim"}, "Did you mean 'Time'"),
        ({"time": "Mode"}, "'on', which is not a time"),
        ({"time": None, "every": "5min"}, "Name it with --time"),
        ({"every": "soon"}, "not a duration"),
        ({"every": "5"}, "needs a unit"),
        ({"every": "1s"}, "shorter than the usual"),
        ({"missing": "skip"}, "'refuse' or 'cut' or 'hold'"),
        ({"reward": "Temp - 1"}, "backticks"),
        ({"reward": "Mode + 1"}, "Text can only"),
        ({"reward": "Mode == 1"}, "Text can only"),
        ({"reward": "1 / (Valve - 10.25)"}, "line 2: rewards is not finite"),
        ({"reward": "9 ** 9 ** 9"}, "not finite"),
        ({"reward": "1", "columns": COLUMNS | {"rewards": "Valve"}}, "Choose one"),
        ({"actions": "discrete"}, "needs whole numbers"),
        ({"actions": "discrete", "env": "Pendulum-v1"}, "contradicts"),
        ({"actions": "continuous", "columns": COLUMNS | {"actions": "Mode"}}, "are text"),
    ],
)
def test_mistakes_name_their_remedy(options, message):
    with pytest.raises(DataError, match=message):
        load(log(Mode="on"), **options)


@pytest.mark.parametrize(
    "formula",
    ["__import__('os')", "open('made', 'w')", "Valve.sum()", "Valve[0]", "(lambda: 1)()", "abs(Valve, out=Valve)", ""],
)
def test_a_formula_can_call_nothing(formula):
    with pytest.raises(DataError, match="It may hold numbers"):
        load(log(), reward=formula)
    assert not Path("made").exists()


def test_formulas_compare_row_by_row_and_find_names_in_our_own_files():
    frame, columns = log(range(3), Mode=["A", "B", "A"]), COLUMNS | {"obs": ["Temp [°C]", "Mode"]}
    formula = "-(1 < `Temp [°C]` < 2) + 10 * (Mode == 'A' and not Valve > 11) + max(0, min(Valve, 11, 12))"
    data = load(frame, columns=columns, reward=formula)
    assert data["rewards"].tolist() == [20.25, 10, 11]
    load(frame, columns=columns).save("ours.parquet")
    assert offline_rl.load("ours.parquet", reward=formula)["rewards"].tolist() == [20.25, 10, 11]


def test_the_kind_of_actions_can_be_stated():
    frame = log(range(3), Valve=[200, 215, 230], Pump=[0.0, 1.0, 2.0])
    assert load(frame, actions="continuous").action_space == Box(200, 230, (1,), np.float64)
    both = load(frame, actions="discrete", columns=COLUMNS | {"actions": "Pump,Valve"})
    assert both.action_space == MultiDiscrete([3, 231])
    load(frame, actions="discrete").save("ours.parquet")
    assert offline_rl.load("ours.parquet", actions="continuous")["actions"].tolist() == [[200], [215], [230]]


def test_a_run_keeps_the_flags_for_resuming():
    as_csv(untidy())
    flags = [*FLAGS, "--missing", "cut", "--reward", "Valve", "--actions", "continuous", "--every", "1min"]
    cli_json("train", "bc", "--demos", "log.dat", *flags, "--steps", 1, "--out", "run")
    assert cli_json("train", "bc", "--resume", "--out", "run", "--steps", 2)


def test_a_quote_that_is_never_closed_swallows_no_rows():
    Path("a.csv").write_text('episode,obs,action,note\n0,0.5,1,"two\nlines"\n0,1.5,0,"5 inch\n0,2.5,1,ok\n')
    assert "a quote on line 4 is never closed" in refused("inspect", "a.csv")


def test_a_first_row_of_data_is_no_header():
    Path("a.csv").write_text("0,1,0,4,False\n4,1,0,8,True\n")
    assert "column names" in refused("inspect", "a.csv")


def test_workbooks_in_a_folder_are_read_or_named():
    Path("logs").mkdir()
    log().to_excel("logs/monday.xlsx", index=False)
    pd.DataFrame({"Cost": [1]}).to_excel("logs/budget.xlsx")
    with pytest.warns(OfflineRLWarning, match=r"budget\.xlsx.*skipped"):
        assert offline_rl.load("logs", **OPTIONS).steps == 6


def test_one_far_cell_does_not_make_a_workbook_fill_the_memory():
    with zipfile.ZipFile("a.xlsx", "w") as book:
        book.writestr("[Content_Types].xml", "<Types/>")
        book.writestr("xl/workbook.xml", "<workbook/>")
        book.writestr("xl/worksheets/sheet1.xml", '<row r="1048576"><c r="XFD1048576"><v>1</v></c></row>')
    assert "--limit unpacked_bytes" in refused("inspect", "a.xlsx")


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_row_without_an_action_holds_the_final_observation_or_the_first(suffix):
    def saved(**columns):
        frame = pd.DataFrame({"episode": [0, 0, 0, 1, 1], "obs": [0.5, 1.5, 2.5, 3.5, 4.5]} | columns)
        getattr(frame, f"to_{suffix}")("a", index=False)
        return "a"

    last = saved(action=[1, 0, None, 1, None], reward=[1, 2, None, 3, None], terminated=[0, 1, None, 0, 1])
    data = offline_rl.load(last)
    first = saved(action=[None, 1, 0, None, 1], reward=[None, 1, 2, None, 3], terminated=[None, 0, 1, None, 1])
    assert "--assume previous-action" in refused("inspect", first)
    for found in (data, offline_rl.load(first, assume=["previous-action"])):
        assert (found["actions"].tolist(), found["new_obs"].ravel().tolist()) == ([1, 0, 1], [1.5, 2.5, 4.5])
        assert found["terminateds"].tolist() == [0, 1, 1]
    assert "not finite" in refused("inspect", saved(action=[1, None, 0, 1, 1]))


@pytest.mark.parametrize("mark", "./")
def test_map_reaches_into_nested_data(mark):
    rows = pd.DataFrame([{"episode": 0, "robot": {"pose": [i + 0.5, 1.5], "command": [i + 0.25]}} for i in range(2)])
    rows.to_json("a.jsonl", orient="records", lines=True)
    rows.to_parquet("a.parquet")
    np.savez(
        "a.npz", episode=[0, 0], **{f"robot/{key}": [row[key] for row in rows["robot"]] for key in ("pose", "command")}
    )
    for path in ("a.jsonl", "a.parquet", "a.npz"):
        data = offline_rl.load(path, columns={"obs": f"robot{mark}pose", "actions": f"robot{mark}command"})
        assert (data["obs"].tolist(), data["actions"].tolist()) == ([[0.5, 1.5], [1.5, 1.5]], [[0.25], [1.25]])


def test_large_whole_actions_need_their_kind():
    with pytest.raises(DataError, match="--actions continuous"):
        load(log(range(3), Valve=[200.0, 215.0, 230.0]))


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_nanoseconds_come_through(suffix):
    stamps = pd.to_datetime(1_700_000_000_123_456_789 + np.arange(6), utc=True)
    log(episode=0).assign(Time=stamps).to_parquet("a.parquet")
    offline_rl.convert("a.parquet", f"b.{suffix}", columns=COLUMNS)
    assert [stamp.value for stamp in offline_rl.load(f"b.{suffix}")["Time"]] == [stamp.value for stamp in stamps]


def test_a_number_that_could_be_read_two_ways_is_not_taken_for_a_missing_one():
    with pytest.raises(DataError, match=r"line 3: Valve holds '1,234'.*decimals or thousands"):
        load(log(range(3), Valve=["Bad", "1,234", "12"]).assign(**{"Temp [°C]": 1}), missing="cut")
    assert load(log(range(2), Valve=["0.5-", "(1.5)"]), missing="cut")["actions"].tolist() == [[-0.5], [-1.5]]


def test_a_spreadsheets_day_numbers_are_not_taken_for_seconds():
    frame = log().assign(Time=46_000 + np.arange(6) / 1440)
    with pytest.raises(DataError, match="may not be seconds"):
        load(frame, every="2min")
    assert load(frame, every=2 / 1440).steps == 3
