"""Fuzz one of the project's parsers with Atheris: `python tools/fuzz.py TARGET [SECONDS]`.

It prints a FINDING for each place that raises anything but a message for the user, saves the input, and goes on.
A hang, a crash or a run over the memory cap stops it.
"""

import base64
import io
import json
import pickle
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import atheris
import lz4.frame
import msgpack
import numpy as np
import pandas as pd

with atheris.instrument_imports(include=["offline_rl"]):
    from offline_rl import Dataset, OfflineRLError
    from offline_rl.data.decoding.cells import packed
    from offline_rl.data.decoding.rows import rllib_episodes
    from offline_rl.data.decoding.source import Source
    from offline_rl.data.formats import journal, jsonl
    from offline_rl.data.read_options import Limits, ReadOptions
    from offline_rl.data.read_state import Place, Reading
    from offline_rl.data.reading import recognition
    from offline_rl.data.reading.chunks import assemble, sound_datasets
    from offline_rl.data.reading.logs import segments

LIMITS = Limits(line_bytes=2**20, unpacked_bytes=2**22, memory_bytes=2**10)
STEPS = {
    "obs": np.float32([[0.5, 1], [2, 3], [4, 5]]),
    "actions": np.array([0, 1, 0]),
    "rewards": np.array([1.0, 2, 3]),
    "terminateds": np.array([False, True, False]),
    "eps_id": np.array([0, 0, 1]),
    "t": np.array([0, 1, 0]),
}


def read_file(data, **options):
    """Strictly, and then salvaging. What is read must also be writable."""
    source = Source("input", lambda: io.BytesIO(data), len(data))
    for salvage in (False, True):
        reading = Reading(ReadOptions(limits=LIMITS, salvage=salvage, **options))
        try:
            fragments = segments.prepared(recognition.read_sources([source], reading), reading, "input")
            chunks = assemble(fragments, reading, LIMITS.memory_bytes)
            for dataset in sound_datasets(chunks, reading, "input"):
                list(jsonl.encode(dataset))
            return
        except OfflineRLError:
            continue


def json_seeds():
    frame = pd.DataFrame({name: column.tolist() for name, column in STEPS.items()})
    plain = frame.to_dict("list")
    ours = Dataset.from_arrays(STEPS | {"infos": [{"a": np.ones(2), "b": (1, b"x")}] * 3, "note": ["a", "b", "c"]})
    batch = plain | {
        "obs": [plain["obs"], plain["t"]],
        "seq_lens": [2, 1],
        "state_in_0": [[1], [2]],
        "dones": [0, 1, 0],
    }
    texts = [frame.to_json(orient=orient, indent=1) for orient in ("records", "columns", "split")]
    texts += [frame.to_json(orient="records", lines=True), json.dumps([plain, plain])]
    texts += [json.dumps({"type": "MultiAgentBatch", "policy_batches": {"p": batch}})]
    return [*(text.encode() for text in texts), b"".join(jsonl.encode(ours))]


def csv_seeds():
    cells = pd.DataFrame({name: list(column) for name, column in STEPS.items()}).assign(info=[{"a": (1, None)}] * 3)
    wide = "Title\n\nobs_0;obs.a[1];action;reward;done;note\n0,5;1.000,5;1;2;TRUE;'=x\n1,5;2;0;3;0;array([1., 2.])\n"
    return [cells.to_csv().encode(), wide.encode(), wide.replace("obs.a[1]", "obs_1").encode("utf-16")]


def export_seeds():
    rows = ["Title", "Time;a;m;v;done", ";°C;;%;"]
    rows += [f"{{}};{a};{m};{v};0" for a, m, v in zip(["1,5", "Bad", "2", "2", "3"], "xyyy#", [1, 2, 3, 3, ""])]
    spellings = ["25.10.2026 02:{}0", "10/13/2026 1:{}0:00 PM", "2026-03-02T10:{}0:00.5+01:00", "2 Mar 26 10:{}0", "{}"]
    texts = ["\n".join(rows).format(*(spelling.format(i) for i in (0, 1, 2, 2, 5))) for spelling in spellings]
    return [bytes([choice]) + text.encode() for text in texts for choice in range(6)]


def read_export(data):
    """The first byte chooses the options."""
    choice = data[0] if data else 0
    options = {"missing": ("refuse", "cut", "hold")[choice % 3], "every": (None, "20min")[choice % 2]}
    read_file(data[1:], columns={"obs": "a,m", "actions": "v"}, time="Time", reward="-abs(a) + (m == 'x')", **options)


def packed_seeds():
    value = {"a": STEPS["obs"].T, "b": (STEPS["t"], np.float32(1), np.array([None, {}], object))}
    return [pickle.dumps(value, protocol) for protocol in (2, 4, 5)]


def read_packed(data):
    packed.unpack(base64.b64encode(lz4.frame.compress(data)).decode(), "obs", LIMITS)


def episode_seeds():
    def buffer(array):
        fields = {b"nd": True, b"type": array.dtype.str, b"kind": b"", b"shape": array.shape, b"data": array.tobytes()}
        return {"data": fields, "lookback": 0}

    chunk = {"id_": "a", "t_started": 0, "t": 2, "is_terminated": True, "is_truncated": False}
    chunk |= {"observations": buffer(STEPS["obs"]), "actions": buffer(STEPS["actions"][:2])}
    chunk |= {"rewards": buffer(STEPS["rewards"][:2]), "infos": {"data": [{}, {"a": 1}, {}], "lookback": 0}}
    return [msgpack.packb(chunk | {"_action_space": {"space": "tuple", "spaces": [{"space": "discrete", "n": 2}]}})]


def read_episode(data):
    reading = Reading(ReadOptions(limits=LIMITS))
    list(assemble([rllib_episodes.chunk_fragment(data, Place("input"), LIMITS)], reading, 2**10))


def binary_seeds():
    archive = io.BytesIO()
    np.savez(archive, **STEPS)
    return [archive.getvalue(), journal.opening(Path("none")) + journal.record(Dataset.from_arrays(STEPS))]


TARGETS = {
    "json": (read_file, json_seeds),
    "csv": (read_file, csv_seeds),
    "export": (read_export, export_seeds),
    "packed": (read_packed, packed_seeds),
    "episodes": (read_episode, episode_seeds),
    "binary": (read_file, binary_seeds),
}


def main(target, seconds="600"):
    read, seeds = TARGETS[target]
    corpus = Path(tempfile.gettempdir(), f"offline-rl-fuzz-{target}")
    corpus.mkdir(exist_ok=True)
    for number, seed in enumerate(seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)

    findings = set()

    def attempt(data):
        try:
            read(data)
        except OfflineRLError:
            pass
        except Exception as error:
            frame = [frame for frame in traceback.extract_tb(error.__traceback__) if "offline_rl" in frame.filename][-1]
            saved = Path(f"{corpus}-{Path(frame.filename).stem}-{frame.lineno}")
            if saved not in findings:
                findings.add(saved)
                saved.write_bytes(data)
                print(f"FINDING {saved}: {error!r:.200}", flush=True)

    warnings.simplefilter("ignore")
    flags = [f"-max_total_time={seconds}", "-timeout=20", "-rss_limit_mb=1500", f"-artifact_prefix={corpus}-"]
    atheris.Setup([sys.argv[0], str(corpus), *flags], attempt)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
