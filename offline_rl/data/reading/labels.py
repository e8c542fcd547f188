"""Observations and actions that are made of a table's columns: their names, and text among them as numbers."""

from collections.abc import Mapping

import numpy as np

from offline_rl.core.batch import Batch, Tree
from offline_rl.core.errors import DataError
from offline_rl.core.names import Names
from offline_rl.data import alignment, column_names
from offline_rl.data.column_names import Recipe
from offline_rl.data.formats import values
from offline_rl.data.formats.fragments import BadRows, Fragment
from offline_rl.data.read_options import Place, Reading

MAX_LABELS = 1000


def encoded(fragment: Fragment, recipes: Mapping[str, Recipe], reading: Reading) -> tuple[Batch, Names]:
    """The three vector columns, where they hold text; and the names, which the file's own stand in for."""
    raw, stored, mapped = fragment.batch, fragment.header.names, reading.options.columns
    parts = {
        part: column_names.sources(recipes[part])
        for part in column_names.VECTORS
        if isinstance(recipes.get(part), str | list)
    }
    text = {name: found for part in parts.values() for name in part if (found := values.categories(raw[name]))}
    for name, (labels, _) in text.items():
        _check(name, labels, fragment, reading)
    if "new_obs" in parts and any(name in text for name in (*parts["new_obs"], *parts.get("obs", ()))):
        _share_labels(parts.get("obs", []), parts["new_obs"], text)
    batch, columns = Batch(), {"obs": stored.obs_columns, "actions": list(stored.actions)}
    for part, sources in parts.items():
        if has_text := any(name in text for name in sources):
            if part == "actions" and (numeric := [name for name in sources if name not in text]):
                raise DataError(
                    f"the actions mix text with the numbers of '{numeric[0]}'. Choose one kind with --map actions=..."
                )
            made = [_numbers(raw[name], name, text.get(name), one_hot=part != "actions") for name in sources]
            batch[part] = np.concatenate(made, axis=1)
        is_chosen = part in mapped and mapped[part] != part
        if has_text or is_chosen or all(map(column_names.titled, sources)):
            columns[part] = _entries(raw, sources)
    every = stored.labels | {column_names.titled(name) or name: found[0] for name, found in text.items()}
    return batch, Names.of_columns(columns["obs"], columns["actions"], every)


def _entries(raw: Batch, sources: list[str]) -> list[str]:
    """A lone vector has no names, and one beside other columns has its entries numbered."""
    widths = [alignment.width(raw[name]) for name in sources]
    for i, name in enumerate(sources):
        if widths[i] == 1 and raw[name].dtype == object:  # its cells may be lists
            widths[i] = int(np.size(raw[name][0]))
    if None in widths or (len(sources) == 1 and widths != [1]):
        return []
    names = [column_names.titled(name) or name for name in sources]
    return [name if size == 1 else f"{name}[{i}]" for name, size in zip(names, widths) for i in range(size or 0)]


def _check(name: str, labels: tuple[str, ...], fragment: Fragment, reading: Reading) -> None:
    place = Place(fragment.place.file)
    if len(labels) > MAX_LABELS:
        raise DataError(f"'{name}' holds over {MAX_LABELS:,} different texts, too many for categories. Leave it out")
    if len({label.casefold() for label in labels}) < len(labels):
        message = f"'{name}' has labels that differ only in letter case, and they are kept apart: {', '.join(labels)}"
        reading.note(place, f"case of {name}", message)
    if reading.options.env is not None:
        message = f"the labels of '{name}' are numbered in alphabetical order, which has to be the environment's"
        reading.note(place, f"codes of {name}", message)


def _share_labels(obs: list[str], new_obs: list[str], text: dict[str, values.Categories]) -> None:
    if [name in text for name in obs] != [name in text for name in new_obs]:
        raise DataError("obs and new_obs must have their text columns in the same places")
    for pair in (pair for pair in zip(obs, new_obs) if pair[0] in text):
        shared = tuple(sorted({label for name in pair for label in text[name][0]}))
        for name in pair:
            labels, codes = text[name]
            text[name] = shared, np.append([shared.index(label) for label in labels], -1)[codes]


def _numbers(column: Tree, name: str, text: values.Categories | None, one_hot: bool) -> np.ndarray:
    if text is None:
        return np.reshape(values.numbers(column, name), (len(column), -1))
    labels, codes = text
    if (missing := np.flatnonzero(codes < 0)).size:
        raise BadRows(dict.fromkeys(missing.tolist(), f"{name} holds nothing, which is not a number or a label"))
    return np.eye(len(labels), dtype=np.float32)[codes] if one_hot else codes[:, None]
