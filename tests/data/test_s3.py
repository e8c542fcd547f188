"""URIs, against an S3-compatible server on loopback."""

import socket
import subprocess
import sys

import pytest
from pyarrow import fs

import offline_rl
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
        return f"s3://dummy:hush@bucket/{path}?{settings}"

    command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(is_listening)
            fs.FileSystem.from_uri(make(""))[0].create_dir("bucket")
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
    assert run.settings["demos"] == ["s3://bucket/set/a.parquet"]
