"""Encodings, quotes, headers, labels, codes, picture files and workbooks: read rightly, or refused for their cause."""

import re
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from PIL import Image

import offline_rl
from offline_rl import DataError

pytestmark = pytest.mark.filterwarnings("ignore::offline_rl.OfflineRLWarning")


def table(rows=12, **columns):
    random = np.random.default_rng(0)
    usual = {"episode": np.arange(rows) // 4, "obs": random.normal(size=rows), "action": random.normal(size=rows)}
    return pd.DataFrame(usual | columns)


def load(frame, saved_as="utf-8", **options):
    frame.to_csv("a.csv", index=False, encoding=saved_as)
    return offline_rl.load("a.csv", **options)


@pytest.mark.parametrize(
    ("encoding", "labels"),
    [
        ("cp1251", ["да", "нет"]),
        ("cp1253", ["ανοιχτό", "κλειστό"]),
        ("cp1250", ["wyłącz", "włącz"]),
        ("gbk", ["关", "开"]),
        ("shift_jis", ["停止", "運転"]),
        ("cp850", ["drücken", "lösen"]),
    ],
)
def test_other_encodings_need_the_flag(encoding, labels):
    with pytest.raises(DataError, match="--encoding"):
        load(table(action=labels * 6), encoding)
    assert load(table(action=labels * 6), encoding, encoding=encoding).names.labels["action"] == tuple(labels)


def test_western_text_needs_no_flag():
    labels = [
        "Größe",
        "arrêt à 5 °C",
        "créée",
        "d\u2019été",
        "m³/h ±1 µs",
        "pää",
        "ação",
        "É \u2013 €",
        "sí, añade",
        "Öl",
    ]
    assert set(load(table(10, action=labels), "cp1252").names.labels["action"]) == set(labels)
    with pytest.raises(DataError, match="not utf-8"):
        load(table(10, action=labels), "cp1252", encoding="utf-8")


def test_cells_of_several_lines_may_straddle_blocks():
    frame = table(3000, note=[f'{i} "in"\n' + "word\n" * 150 for i in range(3000)])
    assert load(frame)["obs"].ravel().tolist() == pytest.approx(frame["obs"].tolist())


@pytest.mark.parametrize("row", ["0,0.5,left", "2026-01-05 08:00,20,AUTO", "1.5 2.5 3.5"])
@pytest.mark.parametrize("options", [{}, {"columns": {"obs": "Temp", "actions": "Valve"}}])
def test_a_table_without_a_header_is_refused_for_that(row, options):
    Path("a.csv").write_text(f"{row}\n" * 3)
    with pytest.raises(DataError, match="no header"):
        offline_rl.load("a.csv", **options)


def test_row_names_without_a_title():
    Path("r.csv").write_text('"episode" "obs" "action"\n"7" 0 0.5 1\n"9" 0 1.5 0\n')
    Path("other.csv").write_text("episode,obs,action\nfirst,0,0.5,1\nsecond,0,1.5,0\n")
    with pytest.raises(DataError, match="row names"):
        offline_rl.load("other.csv")
    for data in (offline_rl.load("r.csv"), offline_rl.load("other.csv", assume="as-is")):
        assert data["obs"].ravel().tolist() == [0.5, 1.5]


def test_letter_case_makes_no_new_label_in_any_file():
    Path("logs").mkdir()
    table(action=["On", "off", "ON", "w", "W", "Off"] * 2).to_csv("logs/1.csv", index=False)
    table(action=["on", "OFF"] * 6).to_csv("logs/2.csv", index=False)
    data = offline_rl.load("logs", reward="action == 'on'")
    assert data.names.labels["action"] == ("ON", "Off", "W", "w")
    assert data["rewards"].tolist() == (data["actions"] == 0).tolist() and data["rewards"].sum() == 10


def test_labels_are_not_an_environments_numbers():
    frame = table(4, obs=[0, 0, 4, 5], action=["left", "down", "right", "up"])
    with pytest.raises(DataError, match="down, left, right, up"):
        load(frame, env="FrozenLake-v1")
    assert load(frame, env="FrozenLake-v1", assume="as-is")["actions"].tolist() == [1, 0, 2, 3]


@pytest.mark.parametrize(
    ("spell", "what"),
    [
        (lambda i: f"USD {i % 4}", "prices"),
        (lambda i: f"T={i % 20 / 4}", "numbers with a unit"),
        (lambda i: f"{i % 20} kg" if i else "off", "numbers with a unit"),
        (lambda i: f"Mon 09:{i % 30:02d}", "dates or times"),
        (lambda i: f"batch B{i // 4:04d}", "ids"),
        (lambda i: "said " + "abcdefghijk"[i % 11] + "lmnopqrstuvw"[i // 11], "free text"),
    ],
)
def test_text_that_is_no_set_of_labels(spell, what):
    frame = table(120, obs=[spell(i) for i in range(120)])
    with pytest.raises(DataError, match=what):
        load(frame)
    assert load(frame, assume="as-is")["obs"].shape[1] == frame["obs"].nunique()


@pytest.mark.parametrize("seed", range(6))
def test_random_sets_of_labels_pass(seed):
    random = np.random.default_rng(seed)
    names = [["Room {}", "P{:03d}", "recipe-{}b"][seed % 3].format(i) for i in range(random.integers(2, 300))]
    frame = table(800, obs=random.choice(names, 800, p=random.dirichlet(np.ones(len(names)))))
    assert load(frame)["obs"].shape[1] == frame["obs"].nunique()


def test_many_labels_stream_within_the_memory_limit():
    table(20_000, obs=[f"kind {i % 300}" for i in range(20_000)]).to_csv("a.csv", index=False)
    tracemalloc.start()
    steps = sum(chunk.steps for chunk in offline_rl.stream("a.csv", limits={"memory_bytes": 2**22}))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert steps == 20_000 and peak < 30e6  # the one-hots of obs and new_obs alone take 48 MB


@pytest.mark.parametrize("code", [-9999, -999.25, 999.9, 65535, 3.4028235e38])
def test_a_code_for_a_missing_value(code):
    frame = table()
    frame.loc[5, "obs"] = code
    with pytest.raises(DataError, match=r"line 7: obs holds .* --missing cut"):
        load(frame)
    assert load(frame, missing="cut").lengths.tolist() == [4, 1, 2, 4]
    assert load(frame, missing="hold")["obs"][5] == load(frame, assume="as-is")["obs"][4]


@pytest.mark.parametrize("seed", range(4))
def test_sound_extremes_are_no_codes(seed):
    random = np.random.default_rng(seed)
    columns = {
        "obs_0": random.standard_cauchy(400).round(1) * 100,
        "obs_1": np.where(random.random(400) < 0.9, 0, 500 + random.random(400)),
        "obs_2": random.choice([0, 65535], 400),
        "obs_3": np.clip(random.normal(0, 700, 400).round(), -999, 999),
        "reward": np.where(random.random(400) < 0.1, -999, random.random(400)),
    }
    assert load(table(400, action=-40.5, **columns).drop(columns="obs")).steps == 400


def test_names_of_picture_files_become_pictures():
    Path("drive/img").mkdir(parents=True)
    for level in range(8):
        Image.fromarray(np.full((32, 32, 3), level, np.uint8)).save(f"drive/img/{level}.png")
    table(8, obs=[f"img\\{level}.png" for level in range(8)], at=range(8)).to_csv("drive/log.csv", index=False)
    for options in ({}, {"time": "at"}, {"limits": {"memory_bytes": 40_000}}):
        assert offline_rl.load("drive/log.csv", **options)["obs"][:, 0, 0, 0].tolist() == list(range(8))
    Path("drive/img/0.png").rename("private.png")
    Path("drive/link.png").symlink_to(Path("private.png").resolve())
    for name, problem in (("../private.png", "outside"), ("link.png", "outside"), ("img/0.png", "missing")):
        table(obs=name).to_csv("drive/log.csv", index=False)
        with pytest.raises(DataError, match=f"line 2: .*{problem}"):
            offline_rl.load("drive/log.csv")


def workbook(*rows, merged=(), more=()):
    book = openpyxl.Workbook()
    for row in (["episode", "obs", "action", "reward", "check"], *rows):
        book.active.append(row)
    for cells in merged:
        book.active.merge_cells(cells)
    for row in more:
        book.create_sheet("More").append(row)
    book.save("a.xlsx")
    return "a.xlsx"


def test_formulas_without_values_matter_only_where_they_are_used():
    assert offline_rl.load(workbook([0, 0.5, 1, 2, "=B2"], [0, 1.5, 0, 3, "=B3"]))["rewards"].tolist() == [2, 3]
    with zipfile.ZipFile(workbook([0, 0.5, 1, "=B2"], [0, 1.5, 0, "=B3"])) as book:
        members = {name: book.read(name) for name in book.namelist()}
    for stored in (b"", b"0", b"7"):
        with zipfile.ZipFile("b.xlsx", "w") as book:
            for name, xml in members.items():
                book.writestr(name, re.sub(rb"<v ?/>|<v></v>", b"<v>%s</v>" % stored, xml))
        if stored == b"7":
            assert offline_rl.load("b.xlsx")["rewards"].tolist() == [7, 7]
        else:
            with pytest.raises(DataError, match="'reward' holds formulas"):
                offline_rl.load("b.xlsx")


def test_merged_cells_hold_for_their_rows_but_not_as_rewards():
    rows = [[i // 2, i + 0.5, 1, 1] for i in range(4)]
    assert offline_rl.load(workbook(*rows, merged=["A2:A3", "A4:A5"])).lengths.tolist() == [2, 2]
    with pytest.raises(DataError, match="row 2: 'reward' has merged cells"):
        offline_rl.load(workbook(*rows, merged=["D2:D3"]))


def test_only_typed_numbers_show_a_workbooks_decimal_mark():
    with pytest.raises(DataError, match="1,250"):
        offline_rl.load(workbook([0, 0.5, "1,250", 1], [0, 1.5, 0.75, 1]))
    data = offline_rl.load(workbook([0, 0.5, "1,250", 1], [0, 1.5, "0,5", 1]))
    assert (data["obs"].ravel().tolist(), data["actions"].ravel().tolist()) == ([0.5, 1.5], [1.25, 0.5])


def test_a_sheet_that_continues_another_is_not_skipped():
    with pytest.raises(DataError, match="'More' seems to continue"):
        offline_rl.load(workbook([0, 0.5, 1, 1, 1], more=[[0, 1.5, 0, 1, 1]]))


def test_an_opendocument_sheet():
    def write(last_cell):
        cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'.format
        rows = ("".join(map(cell, row)) for row in (["episode", "obs", "action"], [0, 0.5, 1], [0, 1.5, 0]))
        xml = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
        xml += '<table:table-row table:number-rows-repeated="1048000">'
        xml += f'<table:table-cell table:number-columns-repeated="1000"/>{last_cell and cell(1)}</table:table-row>'
        with zipfile.ZipFile("a.ods", "w") as book:
            book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
            book.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
            book.writestr("content.xml", f'<table:table table:name="Log">{xml}</table:table>')
        return "a.ods"

    assert offline_rl.load(write(""))["actions"].tolist() == [1, 0]
    with pytest.raises(DataError, match="unpacked_bytes"):
        offline_rl.load(write("filled"))
