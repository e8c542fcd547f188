"""URIs, against an S3-compatible server on loopback."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest
from pyarrow import fs

import offline_rl
from offline_rl import DataError
from offline_rl.core.addresses import escaped
from tests.helpers import assert_same_dataset, cli_json, refused, small_dataset, wait_until

pytest.importorskip("moto.server")


@pytest.fixture
def uri(monkeypatch):
    """Makes addresses with explicit dummy credentials, region and endpoint, so that the client looks nothing up."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def is_listening():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    def make(path):
        settings = f"region=us-east-1&scheme=http&endpoint_override=127.0.0.1:{port}&allow_bucket_creation=true"
        return f"s3://dummy:hush/hush+1@bucket/{path}?{settings}"

    command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(is_listening)
            fs.FileSystem.from_uri(escaped(make("")))[0].create_dir("bucket")
            yield make
        finally:
            server.kill()


def test_files_folders_and_globs_are_read_and_written_and_credentials_never_shown(uri):
    dataset = small_dataset()
    dataset.save("local.jsonl")
    for name in ("set/a.parquet", "set/b.jsonl.gz", "shards/"):
        assert "hush" not in str(cli_json("convert", "local.jsonl", uri(name)))
        assert_same_dataset(offline_rl.load(uri(name)), dataset)
    assert cli_json("inspect", uri("set"))["episodes"] == 4
    assert cli_json("inspect", uri("set/*.parquet"))["episodes"] == 2
    for message in (refused("inspect", uri("none.parquet")), refused("convert", "local.jsonl", uri("set/a.parquet"))):
        assert "s3://bucket/" in message and "hush" not in message
    run = offline_rl.train("bc", demos=uri("set/a.parquet"), steps=2, out="run")
    assert run.settings["demos"] == [uri("set/a.parquet").replace("dummy:hush/hush+1@", "")]
    offline_rl.report([run.path, uri("set/a.parquet")], "report.html")
    assert "hush" not in Path("report.html").read_text() + Path("run/config.toml").read_text()
    for source in ("set", "set/*.parquet"):
        assert "overlaps" in refused("merge", uri(source), "--out", uri("set/all.parquet"))


@pytest.mark.parametrize("file_format", ["jsonl", "minari"])
def test_a_folder_never_reads_as_whole_before_it_is(uri, monkeypatch, file_format):
    small_dataset([2, 2, 2]).save("local.jsonl")
    options = {"file_format": file_format} | ({} if file_format == "minari" else {"shard_bytes": 1})
    copy_files, sent = fs.copy_files, []

    def failing_at_the_second(source, *arguments, **keywords):
        if sent:  # this is also what a kill would leave
            for address in (uri("set"), uri("set/*"), uri("")):
                assert "is incomplete" in refused("inspect", address)
            assert "unfinished upload" in refused("convert", "local.jsonl", uri("set/"), "--overwrite")
            raise OSError("the network is down")
        sent.append(source)
        copy_files(source, *arguments, **keywords)

    with monkeypatch.context() as patch, pytest.raises(DataError, match="the network is down"):
        patch.setattr(fs, "copy_files", failing_at_the_second)
        offline_rl.convert("local.jsonl", uri("set/"), **options)
    assert "holds no file" in refused("inspect", uri("set"))
    offline_rl.convert("local.jsonl", uri("set/"), **options)
    assert offline_rl.load(uri("set")).episodes == 3
