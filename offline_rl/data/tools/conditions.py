"""The formulas of `filter --where`, which give one answer for each episode.

Every value is an array `[steps, entries]`. A function over the steps repeats its answer on each step of the episode, so
that steps and whole episodes mix freely. The formula's result must not vary within an episode.
"""

import ast
import functools
import keyword
import numbers
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from offline_rl.core.batch import named_leaves, object_column
from offline_rl.core.errors import DataError, suggestion, warn
from offline_rl.data.episode_set import EpisodeSet
from offline_rl.data.schema.column_names import simplified
from offline_rl.data.schema.formula import Formula, label_key
from offline_rl.data.statistics.entries import entries_of, is_vector

_FACTS = {
    "length": "sum(1)",
    "return": "sum(rewards)",
    "terminated": "last(terminateds)",
    "truncated": "last(truncateds and not terminateds)",
}
_TEXT = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_WORD = re.compile(rf"(?P<text>{_TEXT})|`[^`]+`(?:\[[^\]]*\])?|(?<![\w.])[^\W\d][\w.]*(?:\[[^\]]*\]|(?P<call>\s*\())?")


class _Formula(Formula):
    def __init__(self, text: str, offsets: np.ndarray) -> None:
        super().__init__(text, "--where", _over_steps(offsets))
        for node in list(ast.walk(self._tree)):  # NumPy takes NaN, which stands for a missing value, to be true
            if isinstance(node, ast.BoolOp):
                node.values = list(map(self._is_nonzero, node.values))
            elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
                node.operand = self._is_nonzero(node.operand)

    @staticmethod
    def _is_nonzero(node: ast.expr) -> ast.expr:
        return ast.Compare(ast.Call(ast.Name("abs"), [node], []), [ast.Gt()], [ast.Constant(0)])


class Condition:
    """A formula that tells which episodes to keep.

    Args:
        text: The formula, such as `length > 50 and any(infos.is_success)`.
    """

    def __init__(self, text: str) -> None:
        self.text, self._facts, self._texts = text, set[str](), dict[str, str]()
        self._seen: dict[str, str] = {}
        self._missing: dict[str, DataError | None] = {}
        self._plain = _WORD.sub(self._spelt_out, text)
        self._formula(np.zeros(1, int))  # a mistake in the syntax shows before anything is read

    def _spelt_out(self, match: re.Match[str]) -> str:
        """A word in the form that `Formula` reads."""
        word = match[0]
        if match["text"]:
            try:
                value = ast.literal_eval(word)
            except (SyntaxError, ValueError):
                return word
            self._texts[label_key(value.strip())] = value
            return repr(value.strip()).replace("`", r"\x60")
        if word in _FACTS:
            self._facts.add(word)
            return _FACTS[word]
        if word.lower() in ("true", "false"):
            return word.title()
        return word if match["call"] or keyword.iskeyword(word) else f"`{word.replace('`', '')}`"

    def _formula(self, offsets: np.ndarray) -> Formula:
        try:
            return _Formula(self._plain, offsets)
        except DataError as error:
            raise self._as_typed(error) from None

    def _as_typed(self, error: DataError) -> DataError:
        return DataError(str(error).replace(self._plain[:200], self.text[:200], 1))

    def __call__(self, dataset: EpisodeSet, places: np.ndarray) -> np.ndarray:
        """Which episodes of a chunk meet the condition.

        Args:
            dataset: The chunk.
            places: The places of its episodes in the data, for a refusal to name.

        Returns:
            A mask over its episodes.
        """
        if both := self._facts & {*dataset.columns, *dataset.names.obs, *dataset.names.actions}:
            raise DataError(
                f"--where: {(name := min(both))} is both a column and a fact about the episode. Write `{name}` in "
                f"backticks for the column, or {_FACTS[name]} for the fact."
            )
        formula = self._formula(dataset.offsets)
        columns = {name: self._values(dataset, name) for name in formula.names}
        try:
            answers = _is_true(_by_step(formula.evaluate(columns, np), dataset.steps))
        except DataError as error:
            raise self._as_typed(error) from None
        some = np.logical_or.reduceat(answers.any(axis=1), dataset.first_rows)
        if (varies := some & ~np.logical_and.reduceat(answers.all(axis=1), dataset.first_rows)).any():
            raise DataError(
                f"--where {self.text[:200]}: it is true of only a part of episode {places[varies.argmax()]}, and "
                "episodes are kept whole. Say which steps count, with any(...), all(...), first(...), last(...), "
                f"min(...), max(...), mean(...) or sum(...), as in --where 'any({self.text[:200]})'."
            )
        return some

    def finish(self) -> None:
        """Tells of names and texts that no episode had, once all have been seen."""
        for error in self._missing.values():
            if error:
                raise error
        for text in (text for key, text in self._texts.items() if key not in self._seen):
            known = sorted(self._seen.values())
            listed = ", ".join(map(repr, known[:20])) + ", ..." * (len(known) > 20)
            warn(f"--where: no step has the text {text!r}.{suggestion(text, known)} The data has {listed or 'none'}.")

    def _values(self, dataset: EpisodeSet, name: str) -> np.ndarray:
        """A key of `infos` may be missing from a whole chunk, and yet be in another."""
        try:
            column = _column(dataset, name)
            self._missing[name] = None
        except DataError as error:
            if not name.startswith("infos."):
                raise
            self._missing.setdefault(name, error)
            column = np.full(dataset.steps, None)
        if column.dtype == object:
            is_text = re.search(rf"`{re.escape(name)}`\)?\s*[=!]=\s*['\"]", self._plain)
            column = _from_objects(column, name, bool(is_text))
        if column.dtype == object:
            self._seen |= {label_key(text): text for text in set(column.tolist()) if text and len(self._seen) < 10**5}
            return column[:, None]
        return _as_written(column.reshape(dataset.steps, -1))


def _column(dataset: EpisodeSet, name: str) -> np.ndarray:
    """By its path, as in `obs.state`, or one entry, as in `obs.state[2]`, `actions[gripper]` or `gripper`."""
    arrays = {path: x for path, x in named_leaves(dataset.batch) if x.dtype == object or is_vector(x)}
    name = re.sub(r"\[(.*)\]$", lambda match: "[" + re.sub(r"\s*,\s*", ", ", match[1].strip(" '\"")) + "]", name)
    if name in arrays:
        return arrays[name]
    known: dict[str, list[tuple[str, Callable[[], np.ndarray]]]] = {}

    def offer(get: Callable[[], np.ndarray], *spellings: str) -> None:
        for spelling in dict.fromkeys(spellings):
            known.setdefault(spelling, []).append((spellings[0], get))

    for path, array in arrays.items():
        offer(functools.partial(np.asarray, array), path)
        for entry in entries_of(path, array, dataset.names) if array.dtype != object else ():
            get = functools.partial(array.__getitem__, (slice(None), *entry.position))
            spellings = [f"{path}[{entry.name}]", entry.name][: 1 if path[:7] == "new_obs" else 2] if entry.name else []
            numbered = [f"{path}{list(entry.position)}"] if entry.position else []
            from_end = [f"{path}[{entry.position[0] - array.shape[1]}]"] if array.ndim == 2 else []
            offer(get, *spellings, *numbered, *from_end)
    for label_column, labels in dataset.names.labels.items():
        offer(functools.partial(_labels, dataset, label_column, labels), label_column)
        known[label_column] = known[label_column][-1:]
    if "infos" in dataset and name.startswith("infos"):
        infos = [dict(named_leaves(info, "infos")) for info in dataset["infos"]]
        for key in dict.fromkeys(key for info in infos for key in info):
            offer(functools.partial(lambda key: object_column([info.get(key) for info in infos]), key), key)
    found = known.get(name) or [
        x for spelling, each in known.items() if simplified(spelling) == simplified(name) for x in each
    ]
    if len(found) > 1:
        raise DataError(f"--where: {name} has several meanings. Write one of {', '.join(full for full, _ in found)}.")
    if not found:
        names = [*_FACTS, *arrays, *(spelling for spelling in known if spelling not in arrays and "[" not in spelling)]
        hint = suggestion(name, [*names, *known])
        if name.partition("[")[0] in arrays and "[" in name:
            hint = f" A row of {name.partition('[')[0]} has the shape {arrays[name.partition('[')[0]].shape[1:]}."
        raise DataError(
            f"--where: there is no column '{name}'.{hint} Write text in quotes, and a name with spaces or signs in "
            f"`backticks`. The data has {', '.join(names[:60])}."
        )
    return found[0][1]()


def _labels(dataset: EpisodeSet, name: str, labels: tuple[str, ...]) -> np.ndarray:
    """The texts of a column that reading turned into numbers."""
    if name in dataset.names.actions:
        codes = dataset["actions"].reshape(dataset.steps, -1)[:, dataset.names.actions.index(name)].astype(int)
    else:
        codes = np.column_stack([_column(dataset, f"obs[{name}={label}]") for label in labels]).argmax(axis=1)
    return object_column(labels)[codes]


def _from_objects(column: np.ndarray, name: str, is_compared_with_text: bool) -> np.ndarray:
    """A step without a value gets an empty text, or NaN."""
    cells = column.tolist()
    kinds = {type(cell) for cell in cells if cell is not None}
    if all(issubclass(kind, str) for kind in kinds) and (kinds or is_compared_with_text):
        return object_column([(cell or "").strip() for cell in cells])
    if not all(issubclass(kind, numbers.Real | np.bool_) for kind in kinds):
        remedy = f"Name one of its keys, as in {name}.is_success" if dict in kinds else "Choose another column"
        raise DataError(f"--where: {name} holds neither single numbers nor text. {remedy}.")
    return np.array(cells, np.float32 if kinds == {np.float32} else np.float64)


def _as_written(values: np.ndarray) -> np.ndarray:
    """In float64, where a float32 that was written as 0.9 would otherwise be less than 0.9."""
    exact = values.astype(np.float64)
    if values.dtype != np.float32:
        return exact
    with np.errstate(all="ignore"):
        scale = 10 ** (5 - np.floor(np.log10(np.abs(exact))))
        short = np.round(exact * scale) / scale
        return np.where((short.astype(np.float32) == values) & (scale >= 1), short, exact)


def _by_step(value: Any, steps: int) -> np.ndarray:
    value = np.asarray(value)
    return np.broadcast_to(value, (steps, value.shape[1] if value.ndim else 1))


def _is_true(values: np.ndarray) -> np.ndarray:
    return np.nan_to_num(values.astype(np.float64)) != 0


def _over_steps(offsets: np.ndarray) -> dict[str, Callable[..., np.ndarray]]:
    """The functions. They cover all entries of a vector, and pass over steps that have no value."""
    starts, lengths, steps = offsets[:-1], np.diff(offsets), int(offsets[-1])

    def reduced(ufunc: np.ufunc, values: Any) -> np.ndarray:
        by_episode = ufunc.reduceat(ufunc.reduce(_by_step(values, steps).astype(np.float64), axis=1), starts)
        return np.repeat(by_episode, lengths)[:, None].astype(np.float64)

    def extreme(ufunc: np.ufunc, values: Any, *others: Any) -> np.ndarray:
        return functools.reduce(ufunc, others, values) if others else reduced(ufunc, values)

    def total(values: Any) -> np.ndarray:
        return reduced(np.add, np.where(np.isnan(values), 0, values))

    return {
        "min": functools.partial(extreme, np.fmin),
        "max": functools.partial(extreme, np.fmax),
        "any": lambda values: reduced(np.maximum, _is_true(values)),
        "all": lambda values: reduced(np.minimum, _is_true(values)),
        "sum": total,
        "mean": lambda values: total(values) / total(1.0 * ~np.isnan(values)),
        "first": lambda values: np.repeat(_by_step(values, steps)[starts], lengths, axis=0),
        "last": lambda values: np.repeat(_by_step(values, steps)[offsets[1:] - 1], lengths, axis=0),
    }
