"""`meta/offline_rl.json`, which holds what LeRobot has no place for, and shows that a folder is of our writing.

It has the digest of `meta/info.json`, and counts for nothing once LeRobot's tools have changed the dataset.
"""

import dataclasses
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gymnasium.spaces import Box, Discrete

from offline_rl.core import spaces
from offline_rl.core.names import Names
from offline_rl.data.decoding.source import Source
from offline_rl.data.formats.base import Facts
from offline_rl.data.formats.lerobot_features import Feature
from offline_rl.data.read_options import Limits
from offline_rl.data.schema import objects
from offline_rl.data.schema.header import Header
from offline_rl.data.schema.layout import Leaf

PATH = "meta/offline_rl.json"


@dataclasses.dataclass(frozen=True)
class Notes:
    facts: Facts = dataclasses.field(default_factory=Facts)
    vectors_of_one: tuple[str, ...] = ()
    """LeRobot stores these features as single numbers."""
    whole_observation: str | None = None
    """The camera whose picture is the observation, rather than an entry of it."""


def write(root: Path, header: Header, features: Iterable[tuple[Feature, Leaf]]) -> None:
    notes: dict[str, Any] = {"env_id": header.env_id, "metadata": objects.encode(header.public_metadata)}
    if isinstance(header.action_space, Box | Discrete):
        notes["action_space"] = spaces.to_json(header.action_space)
    if header.names.labels:
        notes["names"] = header.names.to_json()
    for feature, leaf in features:
        if leaf.shape == (1,):
            notes.setdefault("vectors_of_one", []).append(feature.name)
        elif feature.path == "obs" and feature.kind in ("video", "depth"):
            notes["whole_observation"] = feature.name
    notes["info_sha256"] = _digest((root / "meta/info.json").read_bytes())
    (root / PATH).write_text(json.dumps(notes), encoding="utf-8")


def read(files: dict[str, Source], limits: Limits) -> Notes:
    notes = json.loads(files[PATH].read(limits)) if PATH in files else {}
    if not notes or notes["info_sha256"] != _digest(files["meta/info.json"].read(limits)):
        return Notes()
    facts = Facts(
        action_space=spaces.from_json(notes["action_space"]) if "action_space" in notes else None,
        env_id=notes["env_id"],
        metadata=dict(objects.decode(notes["metadata"])),
        names=Names.from_json(notes.get("names", {})),
    )
    return Notes(facts, tuple(notes.get("vectors_of_one", ())), notes.get("whole_observation"))


def is_ours(notes: Source) -> bool:
    info = Path(notes.name).with_name("info.json").read_bytes()
    return dict(json.loads(notes.read(Limits()))).get("info_sha256") == _digest(info)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
