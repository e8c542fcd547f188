"""No address here reaches a network: its scheme does not exist, or it is only turned into text."""

from pathlib import Path

import pytest

import offline_rl
from offline_rl import OfflineRLError
from offline_rl.core.addresses import without_credentials
from tests.helpers import refused, small_dataset


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("s3://key:a/b+c@bucket/x", "s3://bucket/x"),
        ("s3://key:123/a?b=c#d@bucket/x", "s3://bucket/x"),
        ("s3://key:a@b@bucket/x", "s3://bucket/x"),
        ("s3://key:a@b/c@bucket/x", "s3://...@bucket/x"),
        ("s3://token@bucket/x", "s3://bucket/x"),
        ("s3://bucket/x?secret_key=a/b&region=eu&sig=c&scheme=http", "s3://bucket/x?region=eu&scheme=http"),
        ("s3://k:s@bucket/x?endpoint_override=me:pw@host:9000", "s3://bucket/x?endpoint_override=host:9000"),
        ("abfs://container:key@account/x", "abfs://container@account/x"),
        ("s3://bucket/me@home/x", None),
        ("hdfs://host:8020/me@home/x", None),
        ("gs://anonymous@bucket/x", None),
        ("file:///data/10:30@lab/x", None),
        ("me:you@home/x?.csv", None),
    ],
)
def test_an_address_loses_its_secrets_and_keeps_its_place(given, shown):
    assert without_credentials(given) == (shown or given)


@pytest.mark.parametrize("secret", ["hush/shhh", "hush@shhh/psst", "hush?shhh psst", "hush%2Fshhh"])
def test_no_command_shows_a_secret_or_names_a_folder_after_it(secret):
    small_dataset().save("a.jsonl")
    folder = f"nosuchstore://key:{secret}@bucket"
    address = f"{folder}/a.parquet?token=psst"
    messages = [
        refused("inspect", address),
        refused("validate", address),
        refused("convert", "a.jsonl", address),
        refused("merge", folder, "--out", address),
        refused("split", "a.jsonl", "--out", "b.jsonl", "--held-out", address),
        refused("record", "CartPole-v1", "--out", address),
        refused("report", address, "--out", "a.html"),
        refused("report", "a.jsonl", "--out", f"{folder}/a.html"),
        refused("export", "run", "--out", f"{folder}/a.onnx"),
        refused("export", folder, "--out", "a.onnx"),
        refused("record", "CartPole-v1", "--policy", folder, "--out", "b.jsonl"),
    ]
    for function in (offline_rl.load, small_dataset().save):
        with pytest.raises(OfflineRLError) as caught:
            function(Path(address))
        messages.append(str(caught.value))
    for message in messages:
        assert "bucket" in message and not any(word in message for word in ("hush", "shhh", "psst")), message
    assert list(Path().iterdir()) == [Path("a.jsonl")]
