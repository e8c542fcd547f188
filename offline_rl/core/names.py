"""What the entries of observations and actions are called."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Names:
    obs: tuple[str, ...] = ()
    """One for each entry of the vector, or none. A text column has an entry `Column=label` per label, 0 or 1."""
    actions: tuple[str, ...] = ()
    """One for each entry, or none. The entry of a text column is the position of its label."""
    labels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """Of each text column, in the order of their codes."""

    def __bool__(self) -> bool:
        return bool(self.obs or self.actions)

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
        labels = {column: list(labels) for column, labels in self.labels.items()}
        return {"obs": list(self.obs), "actions": list(self.actions)} | ({"labels": labels} if labels else {})

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> "Names":
        obs, actions = (tuple(map(str, data.get(part, ()))) for part in ("obs", "actions"))
        return Names(obs, actions, {column: tuple(map(str, x)) for column, x in data.get("labels", {}).items()})
