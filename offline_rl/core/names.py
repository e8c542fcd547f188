"""What the entries of observations and actions are called."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Names:
    """The names of the entries of observations and actions.

    Args:
        obs: One name for each entry of the observation vector, or none. A text column has one entry `Column=label`
            for each of its labels, which is 0 or 1.
        actions: One name for each entry of the action, or none. The entry of a text column is its label's index.
        labels: The labels of each text column, in the order of their indices.
        vectors: The names within vectors that are part of the observation or the action. The key is a path such as
            `obs.state`, or the column `x` that the entries `x[0]`, `x[1]`, ... come from. A format's `read` gives these
            under the file's own column names.

    Example:
        ```python
        from offline_rl.data.formats import Names

        names = Names(vectors={"state": ("hip", "knee"), "action": ("hip_torque", "knee_torque")})
        ```
    """

    obs: tuple[str, ...] = ()
    actions: tuple[str, ...] = ()
    labels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    vectors: dict[str, tuple[str, ...]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.obs or self.actions or self.vectors)

    @property
    def obs_sources(self) -> list[tuple[str, str | None]]:
        """For each entry of `obs`, its column, and its label if that column holds text."""
        known = {f"{column}={label}": (column, label) for column, labels in self.labels.items() for label in labels}
        return [known.get(name, (name, None)) for name in self.obs]

    @property
    def obs_columns(self) -> list[str]:
        """The columns that `obs` is made of."""
        return list(dict.fromkeys(column for column, _ in self.obs_sources))

    @staticmethod
    def of_columns(obs: list[str], actions: list[str], labels: Mapping[str, tuple[str, ...]]) -> "Names":
        entries = ([f"{name}={label}" for label in labels[name]] if name in labels else [name] for name in obs)
        used = {name: labels[name] for name in (*obs, *actions) if name in labels}
        return Names(tuple(entry for group in entries for entry in group), tuple(actions), used)

    def to_json(self) -> dict[str, Any]:
        optional = {"labels": self.labels, "vectors": self.vectors}
        listed = {part: {key: list(names) for key, names in each.items()} for part, each in optional.items() if each}
        return {"obs": list(self.obs), "actions": list(self.actions)} | listed

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> "Names":
        obs, actions = (tuple(map(str, data.get(part, ()))) for part in ("obs", "actions"))
        labels, vectors = (
            {key: tuple(map(str, names)) for key, names in data.get(part, {}).items()} for part in ("labels", "vectors")
        )
        return Names(obs, actions, labels, vectors)
