"""What LeRobot calls our columns, and what a dataset remembers of the LeRobot folder that it came from."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from offline_rl.core.batch import Batch, Tree, named_leaves
from offline_rl.core.errors import DataError
from offline_rl.core.names import Names
from offline_rl.data.formats import limited
from offline_rl.data.schema import column_names, layout
from offline_rl.data.schema.header import Header

ROBOT_TYPE = "robot_type"
RENAMED = "lerobot_features"
"""The key of the metadata that has, by our path, the features that `usual_name` does not name."""
ENTRIES = "lerobot_entries"
"""The key of the metadata that has the names of the entries of extra columns."""
IN_MILLIMETRES = "depth_in_millimetres"
"""The key of the metadata that marks `float32` pictures of one channel as depths in millimetres."""
INDICES = {"timestamp": "float32"} | dict.fromkeys(("frame_index", "episode_index", "index", "task_index"), "int64")
"""Every LeRobot dataset has these features, and counts them anew."""
FLAGS = ("dones", "truncateds", "intervened")
"""The columns that are false in the episodes that lack them."""
_OUTCOMES = {"rewards": "next.reward", "dones": "next.done", "truncateds": "next.truncated"}
_USUAL = _OUTCOMES | {"obs": "observation.state", "actions": "action", "intervened": "intervention"}
_PREFIXES = {"obs": "observation", "actions": "action", "infos": "info"}
_LEFT_BEHIND = {*INDICES, "task_index_in_source", "source_frame_index", "source_episode_index"}


@dataclasses.dataclass(frozen=True)
class Feature:
    """One leaf of a column, as LeRobot stores it."""

    name: str
    path: str
    """Ours, such as `obs.images.top`."""
    kind: str
    """`video`, `depth`, `string` or `numbers`."""
    entries: tuple[str, ...] = ()

    @property
    def is_optional(self) -> bool:
        return self.path.partition(".")[0] not in ("obs", "actions") and self.kind != "video"


def usual_name(path: str, is_camera: bool) -> str:
    if path == "obs" and is_camera:
        return "observation.image"
    column, dot, inner = path.partition(".")
    return _USUAL.get(path) or (_PREFIXES.get(column, column) + dot + inner).replace("/", ".").strip(".")


def renamed(spellings: Mapping[str, str], cameras: list[str], mapping: column_names.ColumnMap) -> dict[str, str]:
    """What to keep under `RENAMED`. `spellings` has each feature by the name under which its reader yields it."""

    def sources(recipe: column_names.Recipe, path: str) -> Iterator[tuple[str, str]]:
        if isinstance(recipe, dict):
            yield from (pair for key, member in recipe.items() for pair in sources(member, f"{path}.{key}"))
        elif isinstance(recipe, str):
            yield path, spellings[recipe]

    recipes = column_names.recipes(spellings, mapping)
    own = {role: recipes[role] for role in recipes.keys() & {"obs", "actions", "intervened", *_OUTCOMES}}
    chosen = {key.partition(".")[0] for key in mapping}  # what the user has renamed gets the usual name
    pairs = (pair for role in sorted(own.keys() - chosen) for pair in sources(own[role], role))
    return {path: name for path, name in pairs if name != usual_name(path, name in cameras)}


def of_steps(batch: Batch, header: Header, omit: limited.Omissions) -> dict[Feature, np.ndarray]:
    """Every column that becomes a feature, besides the `INDICES`."""
    columns = batch.without("new_obs", "has_new_obs", "terminateds", "truncateds", "eps_id", "t", "task")
    if {"index", "timestamp"} <= columns.keys():  # they come from LeRobot
        columns = columns.without(*_LEFT_BEHIND)
    terminated, truncated = batch["terminateds"], batch["truncateds"]
    columns.update(dones=terminated | truncated, truncateds=truncated & ~terminated)
    if "infos" in columns:
        columns["infos"] = limited.numeric_infos(columns["infos"], omit)
    found: dict[Feature, np.ndarray] = {}
    taken = set(INDICES)
    for path, leaf in (pair for name, column in columns.items() for pair in named_leaves(column, name)):
        if not (kind := _kind(leaf, header)):
            omit(path, "which is neither numbers of one shape nor text")
            continue
        name = header.metadata.get(RENAMED, {}).get(path) or usual_name(path, kind in ("video", "depth"))
        if not isinstance(name, str) or "/" in name or not name.strip("."):  # it becomes the name of a folder
            raise DataError(f"LeRobot cannot call a feature {name!r}. Give {path} another name with --map.")
        while name in taken:
            name = f"source_{name}"
        taken.add(name)
        entries = _entries(path, header.names) or tuple(header.metadata.get(ENTRIES, {}).get(path, ()))
        found[Feature(name, path, kind, entries if len(entries) == math.prod(leaf.shape[1:]) else ())] = leaf
    return found


def _kind(column: Tree, header: Header) -> str | None:
    leaf = layout.leaf_of(column)
    channels = leaf.shape[2] if leaf.is_picture and len(leaf.shape) == 3 else None
    if leaf.dtype == "uint8" and channels in (1, 3):
        return "video"
    if leaf.dtype == "float32" and channels == 1 and header.metadata.get(IN_MILLIMETRES):
        return "depth"
    if leaf.dtype == layout.OBJECT or 0 in leaf.shape or len(leaf.shape) > 5:
        return None
    return "string" if leaf.dtype == layout.TEXT else "numbers"


def _entries(path: str, names: Names) -> tuple[str, ...]:
    """Vectors that stand side by side give their own names, unless those would clash."""
    if path not in ("obs", "actions"):
        return names.vectors.get(path, ())
    entries: tuple[str, ...] = getattr(names, path)
    inner = {f"{key}[{i}]": (key, name) for key, own in names.vectors.items() for i, name in enumerate(own)}
    short = tuple(inner[entry][1] if entry in inner else entry for entry in entries)
    return short if len(set(short)) == len(short) else tuple(".".join(inner.get(x, (x,))) for x in entries)


def described(feature: Feature, leaf: layout.Leaf) -> dict[str, Any]:
    """Its entry in `meta/info.json`, without what only a video's encoder knows."""
    axes = ["height", "width", "channels"]
    if feature.kind == "video":
        return {"dtype": "video", "shape": [*leaf.shape[:2], 3], "names": axes}
    if feature.kind == "depth":
        info = {"is_depth_map": True, "depth_unit": "mm"}
        return {"dtype": "image", "shape": list(leaf.shape), "names": axes, "info": info}
    dtype = "string" if feature.kind == "string" else leaf.dtype
    return {"dtype": dtype, "shape": list(leaf.shape or [1]), "names": list(feature.entries) or None}
