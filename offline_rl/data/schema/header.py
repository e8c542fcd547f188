"""What a dataset knows about itself, and the description in which our files store that."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from gymnasium.spaces import Space

from offline_rl.core import private, spaces
from offline_rl.core.errors import DataError
from offline_rl.core.names import Names
from offline_rl.data.checks.agreement import RATE_TOLERANCE
from offline_rl.data.schema import layout, objects

FORMAT_VERSION = 1
PICTURES_VERSION = 2
"""Of the Parquet files and journals that hold pictures. Other files keep version 1, which older readers open."""
KEY = "offline_rl"


@dataclass(frozen=True)
class Header:
    """Spaces are None where only the data tells them."""

    observation_space: Space | None = None
    action_space: Space | None = None
    env_id: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    names: Names = field(default_factory=Names)
    rate: float | None = None
    """Steps a second, where the format states it."""
    has_end_flags: bool = True
    """Otherwise the format lists its episodes instead, and one without a flag is not unfinished."""
    joins_as_is: bool = field(default=False, compare=False)
    """Whether it was read with `--assume as-is`, which also holds when it is joined later. Files do not keep this."""

    @property
    def public_metadata(self) -> dict[str, Any]:
        """As files get it: an older recording's `env_args` may hold passwords and paths."""
        if not isinstance(args := self.metadata.get("env_args"), Mapping):
            return self.metadata
        return self.metadata | {"env_args": private.without_paths(private.without_secrets(args))}

    @property
    def env_settings(self) -> Any:
        """The keywords and wrappers with which its environment was made, in a form that can be compared."""
        return objects.encode([self.public_metadata.get(key) or None for key in ("env_args", "env_wrappers")])

    def facts(self) -> dict[str, Any]:
        """What its format stated besides names, as JSON."""
        return ({"rate": self.rate} if self.rate else {}) | ({} if self.has_end_flags else {"has_end_flags": False})

    def with_facts(self, facts: Mapping[str, Any]) -> Self:
        rate = float(facts["rate"]) if facts.get("rate") else None
        return replace(self, rate=rate, has_end_flags=bool(facts.get("has_end_flags", True)))

    def merged(self, other: "Header") -> "Header":
        """The header of two sets of episodes together. What they disagree on is dropped, unless it is a space."""
        if other is self:
            return self
        both = []
        for name in ("observation_space", "action_space"):
            ours, theirs = getattr(self, name), getattr(other, name)
            if ours is not None and theirs is not None and ours != theirs:
                raise DataError(f"the {name} changes from {ours} to {theirs}. Name the one to use with --env")
            both.append(theirs if ours is None else ours)
        names = max(self.names, other.names, key=lambda own: len(own.obs + own.actions) + len(own.vectors))
        ids = {self.env_id, other.env_id} - {None}
        agreed = {
            key: value
            for key, value in (other.metadata | self.metadata).items()
            if objects.encode(other.metadata.get(key, value)) == objects.encode(value)
        }
        is_alike = agreed.keys() == self.metadata.keys() == other.metadata.keys()  # as on most lines of a file
        if len(ids) > 1 or (self.env_id and other.env_id and not is_alike and self.env_settings != other.env_settings):
            agreed["env_varies"] = True
        rate = self.rate or other.rate
        return Header(
            both[0],
            both[1],
            ids.pop() if len(ids) == 1 else None,
            agreed,
            names,
            rate if rate and math.isclose(rate, other.rate or rate, rel_tol=RATE_TOLERANCE) else None,
            self.has_end_flags and other.has_end_flags,
            self.joins_as_is and other.joins_as_is,
        )


def describe(header: Header, inferred: tuple[Space, Space], columns: layout.Layout) -> dict[str, Any]:
    """The description that `docs/format.md` specifies."""
    return {
        "format_version": FORMAT_VERSION,
        "env_id": header.env_id,
        "observation_space": spaces.to_json(
            inferred[0] if header.observation_space is None else header.observation_space
        ),
        "action_space": spaces.to_json(inferred[1] if header.action_space is None else header.action_space),
        "spaces_inferred": header.observation_space is None or header.action_space is None,
        "columns": layout.to_json(columns)["dict"],
        "metadata": objects.encode(header.public_metadata),
        **({"names": header.names.to_json()} if header.names else {}),
        **header.facts(),
    }


def parse(description: Any) -> tuple[Header, layout.Layout]:
    try:
        if (version := int(description["format_version"])) not in (FORMAT_VERSION, PICTURES_VERSION):
            raise DataError(f"it has format version {version}. Upgrade offline-rl to read it")
        columns = layout.from_json({"dict": description["columns"]})
        both: list[Space | None] = [None, None]
        if not description["spaces_inferred"]:
            both = [spaces.from_json(description[name]) for name in ("observation_space", "action_space")]
        env_id, metadata = description["env_id"], dict(objects.decode(description["metadata"]))
        names = Names.from_json(description.get("names", {}))
        header = Header(both[0], both[1], None if env_id is None else str(env_id), metadata, names)
        return header.with_facts(description), columns
    except DataError:
        raise
    except Exception as error:
        raise DataError(f"its description '{KEY}' is damaged ({type(error).__name__}: {error})") from None
