"""Observations and actions that are made of a table's columns: their names, and text among them as numbers."""

import contextlib
import re
from collections.abc import Iterator, Mapping

import numpy as np

from offline_rl.core.batch import Batch, Tree, object_column
from offline_rl.core.errors import DataError
from offline_rl.core.names import Names
from offline_rl.data.checks.tables import MISSING_CODE, NOT_LABELS
from offline_rl.data.decoding.cells import missing_codes, values
from offline_rl.data.decoding.fragments import BadRows, Fragment
from offline_rl.data.read_state import Place, Reading
from offline_rl.data.schema import alignment, column_names
from offline_rl.data.schema.column_names import Recipe
from offline_rl.data.schema.formula import label_key

MAX_LABELS = 1000
_FEWEST_IDS = 20
_CURRENCY = r"EUR|USD|GBP|CHF|JPY|CNY|RMB|INR|CAD|AUD|SEK|NOK|DKK|PLN|CZK|BRL|MXN|ZAR|RUB|kr|Rs|Fr|[A-Z]{0,2}[$€£¥₹]"
_LOOKALIKES = {
    "prices": (3, rf"({_CURRENCY})\.? ?[-+]?[0-9][0-9.,' ]*|[-+]?[0-9][0-9.,' ]*({_CURRENCY})"),
    "numbers with a unit": (6, r"(?![vV][0-9])\D{0,12}[0-9]+[.,][0-9]+\D{0,12}[23]?"),
    "whole numbers with a unit": (13, r"[-+<>~]? ?[0-9]+ ?\D{1,12}|\D{1,12}[=:] ?-?[0-9]+\D*"),
    "dates or times": (25, r".*([0-9]:[0-5][0-9]|[0-9][-./][0-9]+[-./][0-9]|[0-9]{1,2}\W.*\b(19|20)[0-9]{2}\b).*"),
}
"""What texts may be instead of labels: how many different ones it takes to tell, and the pattern of each."""


def encoded(fragment: Fragment, recipes: Mapping[str, Recipe], reading: Reading) -> tuple[Batch, Names]:
    """The three vector columns, where they hold text; and the names, which the file's own stand in for."""
    raw, stored, mapped = fragment.batch, fragment.header.names, reading.options.columns
    vectors = {
        part: column_names.sources(recipes[part])
        for part in column_names.VECTORS
        if isinstance(recipes.get(part), str | list)
    }
    text = {}
    for name in dict.fromkeys(name for sources in vectors.values() for name in sources):
        if found := values.categories(raw[name]):
            text[name] = _counted(name, found, Place(fragment.place.file), reading)
        elif _is_plain_table(fragment, reading) and (coded := missing_codes.find(raw[name])):
            reading.refuse(MISSING_CODE, fragment.place_of(int(coded[0].argmax())), column=name, **coded[1])
    if "new_obs" in vectors and any(name in text for name in (*vectors["new_obs"], *vectors.get("obs", ()))):
        _share_labels(vectors.get("obs", []), vectors["new_obs"], text)
    batch, columns = Batch(), {"obs": stored.obs_columns, "actions": list(stored.actions)}
    for part, sources in vectors.items():
        if has_text := any(name in text for name in sources):
            if part == "actions" and (numeric := [name for name in sources if name not in text]):
                raise DataError(
                    f"the actions mix text with the numbers of '{numeric[0]}'. Choose one kind with --map actions=..."
                )
            if pictures := [name for name in sources if np.ndim(raw[name]) > 2]:
                raise DataError(f"labels cannot stand beside the pictures of '{pictures[0]}'. Number them in the table")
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


def _is_plain_table(fragment: Fragment, reading: Reading) -> bool:
    """Rows that another program wrote, and that have not passed through `logs`."""
    return fragment.numbers is not None and not fragment.is_ours and not reading.options.takes_whole_files


def _counted(name: str, found: values.Categories, place: Place, reading: Reading) -> values.Categories:
    """With each label in the spelling that came first.

    A label with digits may be the id of a batch, so it is counted once for each run of rows. Others are by the row.
    """
    written, codes = found
    seen = reading.labels[name]
    key = str if "as-is" in reading.options.assume else label_key
    spellings = {key(label): label for label in (*written[::-1], *seen)}
    labels, positions = np.unique(object_column([spellings[key(label)] for label in written]), return_inverse=True)
    codes = np.append(positions, -1)[codes]
    runs = np.bincount(codes[np.append(True, np.diff(codes) != 0)] + 1, minlength=len(labels) + 1)[1:]
    rows = np.bincount(codes + 1, minlength=len(labels) + 1)[1:]
    seen.update({x: int(runs[i] if re.search("[0-9]", x) else rows[i]) for i, x in enumerate(labels)})
    for what, (fewest, pattern) in _LOOKALIKES.items():
        alike = [label for label in seen if len(label) < 99 and re.fullmatch(pattern, label)]
        if len(alike) >= fewest and 2 * len(alike) > len(seen):
            advice = "Export plain numbers, or leave it out with --map"
            reading.refuse(NOT_LABELS, place, column=name, what=what, example=alike[0], advice=advice)
    if len(seen) > MAX_LABELS:
        raise DataError(f"'{name}' holds over {MAX_LABELS:,} different texts, too many for categories. Leave it out")
    return tuple(labels), codes


def check_recurrence(place: Place, reading: Reading) -> None:
    """Once all rows are read. Labels come back, while an id or a remark has one row, or one run of rows."""
    for name, runs in reading.labels.items():
        once = [label for label, count in runs.items() if count == 1]
        if len(once) >= _FEWEST_IDS and 2 * len(once) > runs.total():
            advice = "Leave it out with --map, or name it as eps_id"
            reading.refuse(NOT_LABELS, place, column=name, what="ids or free text", example=once[0], advice=advice)


def in_parts(fragment: Fragment, reading: Reading) -> Iterator[Fragment]:
    """Small enough for the memory limit once each label is an entry of its own."""
    texts = {name: x for name, x in fragment.batch.items() if isinstance(x, np.ndarray) and x.dtype == object}
    with contextlib.suppress(DataError, TypeError):  # a column that is missing, or lists, are dealt with later
        roles = column_names.roles(fragment.batch, reading.options.columns) if texts else {}
        if own := sum(len(set(x)) for name, x in texts.items() if roles.get(name) == "obs"):
            width = max(min(own, MAX_LABELS), len(reading.names.obs))
            return fragment.parts(reading.part_bytes // (16 * width))
    return iter([fragment])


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
    return (codes[:, None] == np.arange(len(labels))).astype(np.float32) if one_hot else codes[:, None]
