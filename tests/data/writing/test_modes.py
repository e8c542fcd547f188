"""What replaces a file or a folder is as private as it was."""

import os
import sys
from pathlib import Path

import pytest

import offline_rl
from offline_rl.core import files
from tests.helpers import small_dataset

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no modes")


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def modes(*paths):
    return {Path(path).stat().st_mode & 0o777 for path in paths}


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o400])
def test_a_file_also_while_it_is_written(mode):
    files.write_whole(path := Path("a"), b"old")
    assert modes(path) == {0o644}
    path.chmod(mode)
    with files.replacing(path) as partial:
        partial.write_bytes(b"new")
        assert modes(partial) == {0o600}
    assert modes(path) == {mode}


@pytest.mark.parametrize(("out", "file_format"), [("shards/", None), ("set-v0", "minari")])
def test_a_folder_that_a_file_manager_has_visited(out, file_format):
    offline_rl.convert(small_dataset(), out, file_format=file_format)
    for entry in (Path(out), *Path(out).rglob("*")):
        entry.chmod(0o750 if entry.is_dir() else 0o640)
    Path(out, ".DS_Store").write_bytes(b"\0\0\0\1Bud1")
    offline_rl.convert(small_dataset(), out, file_format=file_format, overwrite=True)
    assert modes(out, *Path(out).rglob("*")) == {0o750, 0o640}


@pytest.mark.parametrize("out", ["a.parquet", "a.jsonl", "a.jsonl.gz", "shards/"])
@pytest.mark.parametrize("how", ["append", "overwrite"])
def test_a_recording_and_its_journal(out, how):
    def stored():
        return [path for path in Path().rglob("[!.]*") if path.is_file()]

    def policy(obs):
        seen.update(modes(*stored()))
        return 0

    seen = set()
    offline_rl.record("CartPole-v1", episodes=1, out=out)
    stored()[0].chmod(0o600)
    offline_rl.record("CartPole-v1", policy=policy, episodes=3, out=out, **{how: True})
    assert seen | modes(*stored()) == {0o600}
