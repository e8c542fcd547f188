"""A user's format gets recognition, folders, compression, checks and safe writing from the rest."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import offline_rl
from offline_rl import DataError
from offline_rl.data.formats import Facts, Format, Names, folders, register, registry
from tests.helpers import ROOT, refused, wait_until

LOG = "STEPLOG rate=10 episodes=2\n0.5 1.5 | 0.25 | 1 | 0\n2.5 3.5 | 0.75 | 2 | 1\n\n4.5 5.5 | -0.5 | 3 | 1\n"


@pytest.fixture(autouse=True)
def step_log(monkeypatch):
    monkeypatch.setattr(registry, "_added", {})
    runpy.run_path(str(ROOT / "examples/step_log.py"))
    Path("log").write_text(LOG)


def assert_is_the_log(dataset):
    assert dataset["obs"].tolist() == [[0.5, 1.5], [2.5, 3.5], [4.5, 5.5]]
    assert dataset["actions"].tolist() == [[0.25], [0.75], [-0.5]]
    assert (dataset.returns.tolist(), dataset["terminateds"].tolist(), dataset.header.rate) == ([3, 3], [0, 1, 1], 10)


@pytest.mark.parametrize(
    ("out", "options"),
    [
        ("a.steps", {}),
        ("a.steps.gz", {}),
        ("a.steps.zst", {}),
        ("a.parquet.gz", {}),
        ("shards/", {"file_format": "steplog", "shard_bytes": 1}),
        ("shards/", {"file_format": "steplog.gz"}),
    ],
)
def test_the_example_is_read_and_written(out, options):
    for overwrite in (False, True):
        offline_rl.convert("log", out, overwrite=overwrite, **options)
        assert_is_the_log(offline_rl.load(out))
    assert {path.name for path in Path().iterdir()} == {"log", out.rstrip("/")}
    assert_is_the_log(offline_rl.load(shutil.make_archive("all", "gztar", ".", out)))
    if out.endswith(".gz"):
        assert Path(out).read_bytes().startswith(b"\x1f\x8b")


def test_the_example_runs(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["step_log.py", "log", "a.steps"])
    runpy.run_path(str(ROOT / "examples/step_log.py"), run_name="__main__")
    assert_is_the_log(offline_rl.load("a.steps"))


def test_damage_is_told_and_a_lossy_format_never_replaces_its_source():
    Path("short").write_text(LOG.partition("\n\n")[0])
    assert "lists 2 episodes, but 1 are there" in refused("inspect", "short")
    Path("torn").write_text(LOG[:-9])
    assert "torn: it is damaged" in refused("inspect", "torn")
    shutil.copy("log", "a.steps")
    assert "overlaps" in refused("convert", "a.steps", "a.steps", "--overwrite")
    assert ".steps" in refused("convert", "log", "a.unknown")
    assert "steplog" in refused("convert", "log", "a", "--format", "unknown")


def test_a_writer_that_misses_its_path_replaces_nothing():
    register(Format("idle", iter, (".idle",), write=lambda datasets, path: None))
    Path("a.idle").write_text("old")
    assert "wrote nothing" in refused("convert", "log", "a.idle", "--overwrite")
    assert Path("a.idle").read_text() == "old"


def test_mistakes_in_a_declaration_are_refused():
    for wrong, cause in ((Format("csv", iter), "built-in"), (Format("log", iter, ".log"), "as a tuple")):
        with pytest.raises(DataError, match=cause):
            register(wrong)


def test_a_format_of_several_files_with_names_and_tasks():
    def find_folders(found, reading):
        return folders({source.path.parent: source for source in found if source.path.name == "index.yaml"}, found)

    def read(source, reading):
        yield Facts(names=Names(vectors={"state": ("hip", "knee")}), tasks={7: "walk"}, has_end_flags=False, steps=3)
        for name in source.read(reading.limits).decode().split():
            episode = json.loads(source.files[name].read(reading.limits))
            yield episode | {"task_index": 7}

    def write(datasets, path):
        (path / "takes").mkdir()
        for number, episode in enumerate(episode for dataset in datasets for episode in dataset):
            columns = {"state": episode["obs"].tolist(), "action": episode["actions"].tolist()}
            (path / f"takes/{number}.json").write_text(json.dumps(columns))
        (path / "index.yaml").write_text("takes/0.json takes/1.json")

    layout = {"written_files": ("index.yaml", "takes/*.json"), "is_ours": lambda source: b"takes" in source.head()}
    register(Format("takes", read, find_folders=find_folders, write=write, **layout))
    for _ in range(2):
        offline_rl.convert("log", "sets/one", file_format="takes", overwrite=True)
    for path in ("sets", shutil.make_archive("all", "zip", "sets")):
        dataset = offline_rl.load(path)
        assert (dataset.lengths.tolist(), dataset["task"].tolist()) == ([2, 1], ["walk"] * 3)
        assert dataset.names.obs == ("hip", "knee") or ("hip", "knee") in dataset.names.vectors.values()
        assert np.array_equal(dataset["obs"][:, 0], [0.5, 2.5, 4.5])
    assert "overlaps" in refused("convert", "sets/*/takes/*.json", "sets/two", "--format", "takes")
    Path("sets/one/takes/notes.txt").touch()
    assert "notes.txt" in refused("convert", "log", "sets/one", "--format", "takes", "--overwrite")


def test_the_command_line_finds_an_installed_format_and_outlives_a_broken_one():
    Path("site/mine-1.dist-info").mkdir(parents=True)
    Path("site/mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    entries = "[offline_rl.formats]\nbroken = absent:FORMAT\nsteplog = step_log:STEP_LOG\n"
    Path("site/mine-1.dist-info/entry_points.txt").write_text(entries)
    shutil.copy(ROOT / "examples/step_log.py", "site")
    done = subprocess.run(
        [sys.executable, "-m", "offline_rl", "convert", "log", "a.steps"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(["site", str(ROOT)])},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "absent:FORMAT is left out" in done.stderr
    assert_is_the_log(offline_rl.load("a.steps"))


def test_what_waits_for_an_upload_goes_with_a_killed_process():
    script = (
        "import sys, pathlib; from offline_rl.core import scratch\n"
        "with scratch.folder() as name: pathlib.Path(name, 'data').touch(); print(name, flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": str(ROOT)}, **pipes) as child:
        staged = Path(child.stdout.readline().strip())
        assert (staged / "data").exists()
        child.kill()
    wait_until(lambda: not staged.exists())
