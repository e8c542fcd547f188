"""Finding our columns under the names that other tools and people give them."""

import contextlib
import copy
import fnmatch
import functools
import re
import unicodedata
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

from offline_rl.core.errors import DataError, suggestion

# In order of preference: where a file has both `obs` and `state`, the second is an extra column.
ALIASES = {
    "obs": ("obs", "observation", "observations", "state", "states"),
    "new_obs": (
        *("new_obs", "next_obs", "next_observation", "next_observations", "next_state", "next_states"),
        *("obs_next", "new_state", "new_observation"),
    ),
    "actions": ("actions", "action", "acts", "act"),
    "rewards": ("rewards", "next.reward", "reward", "rews", "rew"),
    "terminateds": (
        *("terminateds", "next.terminated", "terminated", "terminal", "terminals", "terminations", "termination"),
        "is_terminal",
    ),
    "truncateds": ("truncateds", "next.truncated", "truncated", "timeout", "timeouts", "truncations", "truncation"),
    "dones": ("dones", "next.done", "done", "is_last"),
    "episode_starts": ("episode_starts", "episode_start", "is_first"),
    "eps_id": (
        *("eps_id", "episode_id", "episode_index", "episode", "episode_number", "traj_id", "trajectory_id"),
        *("traj_ids", "collector.traj_ids"),
    ),
    "t": ("t", "frame_index", "step", "timestep", "time_step", "step_index"),
    "infos": ("infos", "info"),
    "action_logp": ("action_logp",),
}
VECTORS = ("obs", "new_obs", "actions")
ENDS = ("terminateds", "truncateds", "dones")
FLAGS = (*ENDS, "episode_starts")
MASKS: dict[str, bool | None] = {
    **dict.fromkeys(("is_step", "collector.mask", "attention_mask"), True),
    **dict.fromkeys(("is_pad", "is_padding"), False),
    **dict.fromkeys(("mask", "masks", "valid", "valids", "is_valid", "valid_mask", "step_mask", "loss_mask"), None),
    **dict.fromkeys(("filled", "padded", "padding", "pad_mask", "padding_mask"), None),
}
"""Columns that may mark padding, with the value that they have on real steps where the name tells."""

ColumnMap = Mapping[str, str | Sequence[str]]
Recipe = Any
"""How to make a column: a name in the file, a list of names to set side by side, or a dict of recipes."""


@functools.lru_cache(maxsize=2**16)
def simplified(name: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", unicodedata.normalize("NFC", name.strip()))
    return re.sub(r"[\s\-]+", "_", spaced.lower()).replace("/", ".")


def titled(name: str) -> str | None:
    """The name of the entry in a title such as `obs:TI-101`, which is how our CSV keeps names."""
    part, _, entry = name.partition(":")
    return entry if entry and part.lower() in VECTORS else None


def find(name: str, names: Sequence[str], flag: str) -> str:
    """The file's spelling of a column that the user names."""
    if found := _exact(name, names) or _exact(simplified(name), names):
        return found
    hint = suggestion(name, names)
    if flag == "--reward" and (longer := [other for other in names if other.startswith(name)]):
        hint = f" Write a name such as `{longer[0]}` in backticks, and the formula in single quotes."
    raise DataError(f"{flag}: there is no column '{name}'.{hint} It has {', '.join(names)}")


def find_all(listed: str, names: Sequence[str], flag: str) -> list[str]:
    return [find(part, names, flag) for part in _parts(listed, names)]


def require_steps(found: Container[str], names: Iterable[str]) -> None:
    for part in ("obs", "actions"):
        if part not in found:
            raise DataError(
                f"no column holds {part}. Name it with --map {part}=COLUMN. The columns: {', '.join(names)}"
            )


def natural_order(text: str) -> list[Any]:
    """A sort key under which `_10` follows `_9`."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]{1,30})", text))]


def recipes(names: Iterable[str], mapping: ColumnMap) -> dict[str, Recipe]:
    """By our name, the recipe of every column. A column that is not recognised keeps its own name."""
    return _recipes(tuple(names), tuple((k, x if isinstance(x, str) else tuple(x)) for k, x in mapping.items()))


@functools.lru_cache(maxsize=64)
def _recipes(names: tuple[str, ...], mapping: tuple[tuple[str, str | tuple[str, ...]], ...]) -> dict[str, Recipe]:
    if entries := {_mapped(ours, theirs, names): ours for ours, theirs in mapping if _is_entry(ours, theirs, names)}:
        return _with_entries(names, tuple(item for item in mapping if item[0] not in entries.values()), entries)
    found = {ours: _mapped(ours, theirs, names) for ours, theirs in mapping if ours != "obs"}
    if (observed := dict(mapping).get("obs")) is not None:
        found = {"obs": _mapped("obs", observed, names, _outcomes(names, found))} | found
        if "new_obs" not in found and (sequel := _sequel(found["obs"], names)):
            found["new_obs"] = sequel
    free = _without(names, found)
    for ours, aliases in ALIASES.items():
        if ours in found or (ours == "new_obs" and observed and _replaces_obs(found["obs"], names)):
            continue
        recipe = _recognized(ours, aliases, free)
        if recipe := recipe or (ours == "new_obs" and "obs" in found and _sequel(found["obs"], free)):
            found[ours], free = recipe, _without(free, recipe)
    if "task" not in found and (task := _exact("task", free)) not in (None, "task"):  # as a spreadsheet spells it
        found["task"], free = task, _without(free, task)
    return found | {f"source_{name}" if name in found or name == "new_obs" else name: name for name in free}


def _recognized(ours: str, aliases: Sequence[str], names: Sequence[str]) -> Recipe:
    finders = [_exact, _spread] if ours in VECTORS else [_exact]
    return next(filter(None, (finder(alias, names) for alias in aliases for finder in finders)), None)


def _outcomes(names: Sequence[str], mapped: dict[str, Recipe]) -> set[str]:
    """The columns that a pattern for the observations passes over: they are unknown until the policy has acted."""
    found = {ours: recipe for ours, recipe in mapped.items() if ours in ALIASES}
    for ours in ALIASES.keys() - {"obs", *mapped}:
        with contextlib.suppress(DataError):
            found[ours] = _recognized(ours, ALIASES[ours], names) or []
    spellings = {simplified(name): name for name in names}
    later = {spellings[sequel] for name in spellings for sequel in sequels(name) if sequel in spellings}
    return later | set(sources(found))


def sequels(name: str) -> list[str]:
    """The names under which a file may hold this observed column as it is after the step."""
    head = re.match(r"(obs(ervations?)?|states?)(?=$|[./_:\[0-9])", name)
    renamed = [alias + name[head.end() :] for alias in ALIASES["new_obs"]] if head else []
    return [*renamed, f"next.{name}", f"next_{name}", f"{name}_next"]


def sequel_of(name: str, spellings: Mapping[str, str]) -> str | None:
    """`spellings` has the file's names by their simplified form."""
    return next((spellings[sequel] for sequel in sequels(simplified(name)) if sequel in spellings), None)


def _sequel(recipe: Recipe, names: Sequence[str]) -> Recipe:
    """The recipe of the next observation, if the file has it for every column of this one."""
    spellings = {simplified(name): name for name in names}
    found = {name: sequel_of(name, spellings) for name in sources(recipe)}
    is_whole = all(found.values()) and found.keys().isdisjoint(found.values())
    return build(recipe, found.get, list) if is_whole else None


def _replaces_obs(recipe: Recipe, names: Sequence[str]) -> bool:
    """Whether the file has an observation of its own, and another one, to which its next observation belongs."""
    with contextlib.suppress(DataError):
        return _recognized("obs", ALIASES["obs"], names) not in (None, recipe)
    return False


def _is_entry(ours: str, theirs: str | tuple[str, ...], names: tuple[str, ...]) -> bool:
    return simplified(ours).startswith("obs.") and isinstance(_mapped(ours, theirs, names), str)


def _with_entries(names: tuple[str, ...], mapping: tuple, entries: dict[str, str]) -> dict[str, Recipe]:
    """For `--map obs.images.top=COLUMN`, which puts that column into a Dict observation under this path."""
    found = _recipes(tuple(name for name in names if name not in entries), mapping)
    obs = copy.deepcopy(found.get("obs", {}))
    obs = obs if isinstance(obs, dict) else {"state": obs}
    for name, path in entries.items():
        *groups, key = re.split("[./]", path)[1:]
        group = functools.reduce(lambda outer, inner: outer.setdefault(inner, {}), groups, obs)
        if not isinstance(group, dict) or group.setdefault(key, name) != name:
            raise DataError(f"--map {path}={name}: the observation has that entry already. Choose another name")
    return {"source_new_obs" if ours == "new_obs" else ours: x for ours, x in found.items()} | {"obs": obs}


def _without(names: Sequence[str], recipe: Recipe) -> list[str]:
    used = set(sources(recipe))
    return [name for name in names if name not in used]


def reached(record: Mapping[str, Any], mapping: ColumnMap) -> Mapping[str, Any]:
    """With a column for each path into nested data that `--map` names, such as `robot/pose` or `robot.pose`."""
    listed = (
        part for theirs in mapping.values() for part in (theirs.split(",") if isinstance(theirs, str) else theirs)
    )
    found = {}
    paths = [path.strip() for path in listed if re.search("[./]", path)]
    for path in paths + [sequel for given in paths for sequel in sequels(given)]:
        if not _exact(simplified(path), list(record)):
            with contextlib.suppress(LookupError, TypeError):
                found[path] = functools.reduce(_member, re.split("[./]", path), record)
    return {**record, **found} if found else record


def _member(value: Any, key: str) -> Any:
    """Of a record, or of each in a list or a column of them."""
    if isinstance(value, Mapping):
        return value[key]
    return [row[key] for row in value]


def roles(names: Iterable[str], mapping: ColumnMap) -> dict[str, str]:
    """By its name in the file, the column of ours that each goes into."""
    return {name: ours for ours, recipe in recipes(names, mapping).items() for name in sources(recipe)}


def known(names: Iterable[str], mapping: ColumnMap) -> set[str]:
    """Which of our columns these names give."""
    try:
        return recipes(names, mapping).keys() & ALIASES
    except DataError:
        return set()


def is_mask(name: str) -> bool:
    return simplified(name) in MASKS


def names_steps(names: Iterable[str]) -> bool:
    """Whether any of these names is one for observations or actions."""
    return bool(recipes(names, {}).keys() & {"obs", "actions"})


def sources(recipe: Recipe) -> list[str]:
    if isinstance(recipe, dict):
        return [name for member in recipe.values() for name in sources(member)]
    return recipe if isinstance(recipe, list) else [recipe]


def build(recipe: Recipe, column: Callable[[str], Any], side_by_side: Callable[[list[Any]], Any]) -> Any:
    if isinstance(recipe, dict):
        return {key: build(member, column, side_by_side) for key, member in recipe.items()}
    return side_by_side([column(name) for name in recipe]) if isinstance(recipe, list) else column(recipe)


def _exact(alias: str, names: Sequence[str]) -> str | None:
    return alias if alias in names else next((name for name in names if simplified(name) == alias), None)


def _spread(stem: str, names: Sequence[str]) -> Recipe:
    """A value spread over columns: `obs_0`, `obs_1`, ... make a vector, and `obs.a`, `obs.b` a Dict."""
    if entries := [name for name in names if titled(name) and name.lower().startswith(f"{stem}:")]:
        return entries if len(entries) > 1 else entries[0]
    numbered = re.compile(re.escape(stem) + r"[_.\[]?([0-9]{1,9})\]?")
    if matches := [(int(m[1]), name) for name in names if (m := numbered.fullmatch(simplified(name)))]:
        numbers = sorted(number for number, _ in matches)
        if numbers[0] > 1 or numbers != list(range(numbers[0], numbers[0] + len(numbers))):
            raise DataError(
                f"the columns of {stem} are numbered {', '.join(map(str, numbers[:20]))}, with a gap or a repeat. "
                "Restore the missing ones, or list the columns with --map"
            )
        if not any(
            simplified(name).startswith(f"{stem}.") and not numbered.fullmatch(simplified(name)) for name in names
        ):
            return [name for _, name in sorted(matches)]
    members = [name for name in names if simplified(name).startswith(f"{stem}.")]
    nested = _nest({re.split(r"[./]", name.strip(), maxsplit=stem.count(".") + 1)[-1]: name for name in members})
    return nested["state"] if list(nested) == ["state"] else nested  # LeRobot's lone `observation.state`


def _nest(members: dict[str, str]) -> dict[str, Recipe]:
    groups: dict[str, dict[str, str]] = {}
    for path, name in members.items():
        key, dot, rest = path.partition(".")
        if not dot and (indexed := re.fullmatch(r"(.+)\[([0-9]{1,9})\]", key)):
            key, rest = indexed[1], f"[{indexed[2]}]"
        groups.setdefault(key, {})[rest] = name
    nested: dict[str, Recipe] = {}
    for key, group in groups.items():
        if "" in group:
            nested[key] = group[""]
        elif all(rest.startswith("[") for rest in group):
            nested[key] = [group[rest] for rest in sorted(group, key=natural_order)]
        else:
            nested[key] = _nest(group)
    return nested


def _mapped(ours: str, theirs: str | tuple[str, ...], names: tuple[str, ...], taken: Container[str] = ()) -> Recipe:
    """A pattern passes over the names that are `taken`, unless it matches no others."""
    parts = _parts(theirs, names) if isinstance(theirs, str) else theirs
    flag = f"--map {ours}={theirs if isinstance(theirs, str) else ','.join(theirs)}"
    if near := next((name for name, aliases in ALIASES.items() if ours != name and ours in aliases), None):
        raise DataError(f"{flag}: our name for that column is '{near}'. Write {flag.replace(ours, near, 1)}")
    found: list[Recipe] = []
    spellings = {simplified(name): name for name in reversed(names)} | {name: name for name in names}
    for part in parts:
        found.append(
            spellings.get(part)
            or spellings.get(simplified(part))
            or sorted((x for x in fnmatch.filter(names, part) if x not in taken), key=natural_order)
            or sorted(fnmatch.filter(names, part), key=natural_order)
            or _spread(simplified(part), names)
            or find(part, names, flag)
        )
    return found[0] if len(found) == 1 else [name for recipe in found for name in sources(recipe)]


def _parts(listed: str, names: Sequence[str]) -> list[str]:
    """Split at the commas that are not part of a column's name."""
    known, pieces, parts = set(map(simplified, names)), listed.split(","), []
    longest = 1 + max((name.count(",") for name in names), default=0)
    while pieces:
        size = next((n for n in range(longest, 1, -1) if simplified(",".join(pieces[:n])) in known), 1)
        parts.append(",".join(pieces[:size]).strip())
        del pieces[:size]
    return parts
