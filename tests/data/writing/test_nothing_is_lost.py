"""Only what is provably ours is touched, and the old goes only once the new exists."""

import bz2
import gzip
import json
import shutil
import zipfile
from pathlib import Path

import pandas as pd
import pytest

import offline_rl
from offline_rl import DataError, OfflineRLError, OfflineRLWarning, Recorder
from tests.data.writing.test_crashes import env, room_for
from tests.helpers import process, refused, small_dataset


def record(out, episodes=2, **options):
    offline_rl.record(env, episodes=episodes, out=out, **options)
    return Path(out)


def everything():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def zipped(content):
    with zipfile.ZipFile("packed.zip", "w") as archive:
        archive.writestr("a.jsonl", content)
        archive.writestr("README.md", "notes")
    return Path("packed.zip").read_bytes()


CHANGES = {
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "zip": zipped,
    "utf-16": lambda ours: ours.decode().encode("utf-16"),
    "utf-16 without a mark": lambda ours: ours.decode().encode("utf-16-le"),
    "pretty": lambda ours: json.dumps(json.loads(ours.splitlines()[0]), indent=2).encode(),
    "array": lambda ours: b"[" + b",".join(ours.splitlines()) + b"]",
    "carriage returns": lambda ours: ours.replace(b"\n", b"\r"),
    "joined lines": lambda ours: ours.replace(b"\n", b""),
    "csv": lambda _: b"obs,action\n0.5,1",
    "other steps": lambda _: b'{"obs": [0.5], "action": 0}',
    "other parquet": lambda _: pd.DataFrame({"obs": [0.5], "action": [0]}).to_parquet(),
}


@pytest.mark.parametrize("out", ["a.jsonl", "a.parquet", "a.jsonl.zst"])
@pytest.mark.parametrize("change", CHANGES)
def test_appending_leaves_alone_what_we_did_not_write_so(out, change):
    Path(out).write_bytes(CHANGES[change](record("ours.jsonl").read_bytes()))
    before = everything()
    with pytest.raises(DataError, match="Cannot append"):
        Recorder(out, env(), append=True)
    assert everything() == before


@pytest.mark.parametrize(
    "change",
    [
        bytes.rstrip,
        lambda ours: b"\xef\xbb\xbf" + ours.replace(b"\n", b"\r\n"),
        lambda ours: "\n".join(json.dumps(json.loads(line)) for line in ours.splitlines()).encode(),
    ],
)
def test_appending_adds_to_our_lines_as_an_editor_saves_them(change):
    Path("a.jsonl").write_bytes(change(record("a.jsonl").read_bytes()))
    assert offline_rl.load(record("a.jsonl", append=True))["eps_id"][::4].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("out", ["a.jsonl.gz", "a.jsonl.zst"])
def test_appending_adds_to_our_compressed_files(out):
    assert offline_rl.load(record(record(out), append=True)).episodes == 4


@pytest.mark.parametrize("out", ["a.jsonl", "a.parquet", "shards/"])
def test_the_old_recording_stays_when_the_first_new_episode_does_not_fit(out):
    record(out)
    stopped = process(
        "record", f"{__name__}:env", "--episodes", 1, "--out", out, "--overwrite", preexec_fn=room_for(99)
    )
    assert stopped.returncode == 1 and offline_rl.load(out).episodes == 2
    assert offline_rl.load(record(out, 3, overwrite=True)).episodes == 3


@pytest.mark.parametrize(
    "name",
    [
        "output-2020-01-01_10-00-00_worker-0_0.json",
        "output-2020-01-01_10-00-00_worker-0_10000.json",
        "output-notes_worker-list.txt",
        ".output-settings",
    ],
)
def test_overwriting_shards_spares_files_with_names_like_ours(name):
    record("shards/")
    Path("shards", name).write_text('{"type": "SampleBatch", "obs": [[0.5]], "actions": [1]}\n')
    with pytest.raises(DataError, match="holds other things"):
        small_dataset().save("shards/", overwrite=True)
    if not name.startswith("."):
        with pytest.warns(OfflineRLWarning, match=name):
            record("shards/", overwrite=True)
    assert Path("shards", name).exists() and len(list(Path("shards").iterdir())) == 2


@pytest.mark.filterwarnings("ignore:Minari cannot hold")
def test_only_a_minari_folder_of_our_own_is_replaced():
    command = ["convert", record("a.jsonl"), "set-v0", "--format", "minari", "--overwrite"]
    for _ in range(2):
        offline_rl.convert("a.jsonl", "set-v0", file_format="minari", overwrite=True)
    Path("set-v0/data/notes.txt").touch()
    assert "notes.txt" in refused(*command)
    Path("set-v0/data/notes.txt").unlink()
    metadata = Path("set-v0/data/metadata.json")
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"dataset_size": 0.1}))
    assert "other things" in refused(*command)


def test_a_file_that_is_only_named_like_a_journal_stays():
    Path("a.parquet.journal").write_text("Dear diary")
    assert "is not ours" in refused("record", "CartPole-v1", "--out", "a.parquet", "--overwrite")
    assert "is not ours" in refused("convert", record("a.jsonl"), "a.parquet", "--overwrite")


@pytest.mark.parametrize(
    ("source", "out"),
    [
        ("data", "data/all.parquet"),
        ("data", "data/new/shards/"),
        ("data", "data/"),
        ("data", "link/all.parquet"),
        ("link", "data/all.parquet"),
        ("data", "outside.jsonl"),
        ("data/*.jsonl", "link/all.jsonl"),
        ("d*", "data/all.parquet"),
        ("*/*.jsonl", "new/all.jsonl"),
        ("**/*.parquet", "new/deep/shards/"),
        ("shards/*", "shards/"),
        ("FILE_URI", "data/all.parquet"),
    ],
)
def test_no_tool_writes_into_its_own_source(source, out):
    record("data/a.jsonl"), record("shards/")
    Path("link").symlink_to("data")
    Path("data/b.jsonl").symlink_to(record("outside.jsonl").resolve())
    source, before = source.replace("FILE_URI", Path("data").resolve().as_uri()), everything()
    for command in (
        ["convert", source, out],
        ["merge", source, "--out", out],
        ["filter", source, "--out", out, "--min-length", 1],
        ["split", source, "--out", "rest.csv", "--held-out", out],
    ):
        assert "overlaps the source" in refused(*command, "--overwrite")
    assert everything() == before


def test_a_file_is_replaced_by_its_own_conversion_but_not_by_a_sum_that_doubles_it():
    record("data/a.jsonl"), record("data/b.jsonl", seed=1)
    assert offline_rl.convert("data/a.jsonl", "data/a.jsonl", overwrite=True)["episodes"] == 2
    for _ in range(2):
        assert offline_rl.merge("data/*.jsonl", "data/all.parquet", overwrite=True)["episodes"] == 4
    assert "overlaps" in refused("merge", *Path("data").iterdir(), "--out", "data/all.parquet", "--overwrite")
    for parts in (("x.jsonl", "./x.jsonl"), ("x/", "x/y.jsonl"), ("x/y/", "x/")):
        assert "different paths" in refused("split", "data/a.jsonl", "--out", parts[0], "--held-out", parts[1])
    shutil.copy("data/a.jsonl", "a.html")
    assert "would replace the data" in refused("report", "a.html", "--out", "a.html", "--overwrite")


@pytest.mark.parametrize("name", ["all.parquet", "all.jsonl"])
def test_a_file_that_is_named_as_a_source_grows_and_is_filtered_in_place(name):
    record(name), record("new.parquet", seed=1)
    returns = offline_rl.load([name, "new.parquet"]).returns.tolist()
    merge = ["merge", name, "new.parquet", "--out", name]
    assert "already exists" in refused(*merge)
    offline_rl.merge([name, "new.parquet"], name, overwrite=True)
    before = everything()
    assert "would be doubled" in refused(*merge, "--overwrite")
    assert "overlaps" in refused("merge", name, name, "--out", name, "--overwrite")
    assert "overlaps" in refused("convert", name, name, "--salvage", "--overwrite")
    assert "No episode passes" in refused("filter", name, "--out", name, "--min-length", 10**6, "--overwrite")
    assert everything() == before and offline_rl.load(name).returns.tolist() == returns
    offline_rl.filter_episodes(name, name, best_fraction=0.25, overwrite=True)
    assert offline_rl.load(name).returns.tolist() == [max(returns)]


def test_episodes_that_are_equal_by_chance_do_not_stop_a_merge_in_place():
    for name, states in (("all.parquet", [0, 1]), ("new.parquet", [1, 2])):
        offline_rl.Dataset.from_arrays({"obs": states, "actions": [0, 0], "eps_id": [0, 1]}).save(name)
    assert offline_rl.merge(["all.parquet", "new.parquet"], "all.parquet", overwrite=True)["episodes"] == 4
    assert "would be doubled" in refused("merge", "all.parquet", "new.parquet", "--out", "all.parquet", "--overwrite")


@pytest.mark.filterwarnings("ignore::offline_rl.OfflineRLWarning")
@pytest.mark.parametrize("file_format", ["jsonl", "parquet"])
def test_nothing_replaces_the_shards_of_a_live_recorder(file_format):
    record("a.jsonl")
    obs, _ = env().reset(seed=0)
    with Recorder("shards/", env(), file_format=file_format) as live:
        Path("link").symlink_to("shards")
        for reward in (1.0, 2.0):  # before its first episode, and after
            for out in ("shards/", "link/"):
                assert "Another process" in refused("record", "CartPole-v1", "--out", out, "--overwrite")
                assert "Another process" in refused("convert", "a.jsonl", out, "--overwrite")
            live.add(obs, 0, reward, obs, True)
        (shard,) = (str(path).removesuffix(".journal") for path in Path("shards").glob("output-*"))
        assert "Another process" in refused("convert", "a.jsonl", shard, "--overwrite")
    assert offline_rl.load("shards")["rewards"].tolist() == [1, 2]
    Path("shards/.output-of-a-killed-recorder.lock").touch()
    assert offline_rl.convert("a.jsonl", "shards/", overwrite=True)["episodes"] == 2


def test_no_recorder_joins_a_folder_that_is_being_replaced():
    record("shards/")

    def join(_):
        with pytest.raises(OfflineRLError, match="Another process"):
            Recorder("shards/", env())

    assert offline_rl.convert(record("a.jsonl"), "shards/", overwrite=True, progress=join)["episodes"] == 2
