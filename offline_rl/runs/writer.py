"""Writing a run folder, in an order that leaves it ready to resume after a kill at any moment."""

import contextlib
import json
import math
import os
import re
import shutil
from pathlib import Path
from typing import Any

import tomli_w
from gymnasium.spaces import Space
from torch import Tensor

from offline_rl.core import files, imports, private, spaces
from offline_rl.core.addresses import without_credentials
from offline_rl.core.errors import OfflineRLError
from offline_rl.core.names import Names
from offline_rl.runs import tensor_files, trust
from offline_rl.runs.run import FROZEN, IMPROVEMENT, NAMES, SAMPLE, Row, Run, checkpoint_path, is_run

STATE = "state.safetensors"
_INCOMING = ".incoming"
"""Holds a new run, whole, while it takes the place of the old."""
_UNFINISHED = ".tmp??????"  # what safetensors leaves when it is killed
_EVENTS = "tensorboard/events.out.tfevents.*"
_DESCRIBING = ("spaces.json", "config.toml")


def config_text(settings: dict[str, Any], options: dict[str, Any]) -> str:
    """Without secrets and this machine's paths."""

    def public(table: dict[str, Any]) -> dict[str, Any]:
        return table | {
            key: private.without_secrets(table[key]) for key in table.keys() & {"env_args", "demos_env_args"}
        }

    settings = public(settings)
    if "demos_reading" in settings:
        settings["demos_reading"] = list(map(public, settings["demos_reading"]))
    if examples := options.get("imitation", {}).get("examples"):
        shown = private.without_paths(without_credentials(examples))
        options = options | {"imitation": options["imitation"] | {"examples": shown}}
    try:
        return tomli_w.dumps(options | {"run": private.without_paths(settings)})
    except TypeError as error:
        raise OfflineRLError(
            f"Options and env_args must be numbers, text, lists or tables, to fit config.toml: {error}"
        ) from None


class RunWriter:
    """The state file is the point of commitment. It holds the latest row, so that row can be written again."""

    def __init__(
        self,
        path: Path,
        config: str,
        both: tuple[Space, Space],
        names: Names,
        sample: dict[str, Any] | None,
        state: dict[str, Any] | None,
        tensorboard: bool,
    ) -> None:
        """Carries on from the `state` that the folder holds. Without one, the first save replaces what is there."""
        self.path, self._is_new = path, state is None
        self._names, self._sample = names, sample
        self._board: Any = None
        self._has_board = tensorboard or (state is not None and (path / "tensorboard").exists())
        rows = [] if state is None else [*Run(path).metrics()[: state["rows"]], *filter(None, [state["row"]])]
        self._row_steps = [row["steps"] for row in rows]
        described = dict(zip(("observation_space", "action_space"), map(spaces.to_json, both)))
        self._texts = {"config.toml": config, "spaces.json": json.dumps(described)}
        trust.remember(config)
        if state is not None:
            self._describe(path, rows)
            for old in (*path.glob(_EVENTS), *path.glob(_UNFINISHED), *path.glob(f"checkpoints/{_UNFINISHED}")):
                old.unlink()
            for row in rows:
                self._draw(row)

    def _describe(self, folder: Path, rows: list[Row]) -> None:
        for name, text in (self._texts | {"metrics.jsonl": "".join(map(_line, rows))}).items():
            files.write_whole(folder / name, text.encode())
        (folder / "checkpoints").mkdir(exist_ok=True)

    def save(self, steps: int, weights: Any, state: dict[str, Any], row: Row | None, frozen: list[Tensor]) -> None:
        """Without a `row`, the checkpoint lasts until the next one. The first save stores `frozen` for all."""
        if self._is_new:
            self.path.mkdir(parents=True, exist_ok=True)
            with files.replacing(self.path / _INCOMING) as staged:
                self._describe(staged, [])
                if self._names:
                    files.write_whole(staged / NAMES, json.dumps(self._names.to_json()).encode())
                if self._sample:
                    tensor_files.save(staged / SAMPLE, self._sample)
                if frozen:
                    tensor_files.save(staged / FROZEN, {tensor_files.fingerprint(x): x for x in frozen})
                self._commit(staged, steps, weights, state, row)
            move_in(self.path)
            self._is_new = False
        else:
            self._commit(self.path, steps, weights, state, row)
        if row:
            self._row_steps.append(steps)
            self._draw(row)
        kept = {checkpoint_path(self.path, each) for each in (*self._row_steps, steps)}
        for stray in set(_checkpoint_files(self.path)) - kept:
            stray.unlink()

    def _commit(self, folder: Path, steps: int, weights: Any, state: dict[str, Any], row: Row | None) -> None:
        tensor_files.save(checkpoint_path(folder, steps), weights, folder / FROZEN)
        tensor_files.save(folder / STATE, state | {"rows": len(self._row_steps), "row": row}, folder / FROZEN)
        if row:
            with (folder / "metrics.jsonl").open("a", encoding="utf-8") as file:
                file.write(_line(row))
                file.flush()
                os.fsync(file.fileno())

    def _draw(self, row: Row) -> None:
        if self._has_board:
            self._board = self._board or summary_writer()(self.path / "tensorboard")
            for name, value in row.items():
                if name != "steps" and value is not None:
                    self._board.add_scalar(name, value, row["steps"])
            self._board.flush()

    def close(self) -> None:
        if self._board:
            self._board.close()


def saved_state(run: Run) -> dict[str, Any] | None:
    """None for a run that was stopped before it had saved anything."""
    if (run.path / STATE).exists():
        return tensor_files.load(run.path / STATE, run.path / FROZEN)
    if run.checkpoints() or ((run.path / "metrics.jsonl").exists() and run.metrics()):
        raise OfflineRLError(f"{run.path / STATE} is missing. Start a new run from this one with --init instead.")
    return None


def is_ours(path: Path) -> bool:
    """Whether a folder holds a run, or nothing but the start of one. A copy of a run's config.toml proves nothing."""
    if (is_run(path) and (path / "spaces.json").exists()) or is_moving_in(path):
        return True
    starts = {files.beside(path / name, "partial") for name in (_INCOMING, "config.toml", "spaces.json")}
    return path.is_dir() and set(path.iterdir()) <= starts | ({path / "config.toml"} if is_run(path) else set())


def replace_run(path: Path, source: Path, further: dict[str, bytes]) -> None:
    """Make the run in `path` a copy of another, with further files."""
    with files.replacing(path / _INCOMING) as staged:
        shutil.copytree(source, staged)
        for name, content in further.items():
            files.write_whole(staged / name, content)
    move_in(path)


def files_of(path: Path) -> list[Path]:
    """Those in a folder that belong to its run, in an order in which a later version of each can be written."""
    named = (path / name for name in (STATE, FROZEN, IMPROVEMENT, NAMES, SAMPLE, "metrics.jsonl", *_DESCRIBING))
    return [*_checkpoint_files(path), *filter(Path.exists, named), *path.glob(_EVENTS)]


def update_run(path: Path, written: dict[str, bytes | None], is_new: bool) -> None:
    """Write, by their names within `path`, the files of a run that is trained elsewhere. None removes one."""
    path.mkdir(parents=True, exist_ok=True)
    if config := written.get("config.toml"):
        trust.remember(config.decode())
    with files.replacing(path / _INCOMING) if is_new else contextlib.nullcontext(path) as folder:
        for name, content in written.items():
            if content is None:
                files.remove(folder / name)
            else:
                files.write_whole(folder / name, content)
    move_in(path)


def remove_run(path: Path) -> None:
    """Remove the files of a run and no others, and its folder if that leaves it empty."""
    for file in files_of(path):
        file.unlink()
    for folder in (path / "checkpoints", path / "tensorboard", path):
        with contextlib.suppress(OSError):
            folder.rmdir()


def move_in(path: Path) -> None:
    """Replace the files of the old run, and no others, by those of an incoming one. After a kill, call it again."""
    incoming = path / _INCOMING
    if (incoming / "config.toml").exists():  # it moves first, so until then all that is here is old
        for old in files_of(path):
            if old.name not in _DESCRIBING:
                old.unlink()
        with contextlib.suppress(OSError):
            (path / "tensorboard").rmdir()
        (incoming / "config.toml").replace(path / "config.toml")
    for new in list(filter(Path.is_file, incoming.rglob("*"))):
        (destination := path / new.relative_to(incoming)).parent.mkdir(exist_ok=True)
        shutil.move(new, destination)
    files.remove(incoming)


def is_moving_in(path: Path) -> bool:
    return (path / _INCOMING).is_dir() and (is_run(path) or is_run(path / _INCOMING))


def _checkpoint_files(path: Path) -> list[Path]:
    pattern = r"step-\d{9,}\.safetensors|\.step-\d{9,}\.safetensors\.partial"
    return [file for file in path.glob("checkpoints/*") if re.fullmatch(pattern, file.name)]


def summary_writer() -> Any:
    imports.optional("tensorboard", "tensorboard")
    return imports.optional("torch.utils.tensorboard", "tensorboard").SummaryWriter


def _line(row: Row) -> str:
    finite = {name: None if isinstance(x, float) and not math.isfinite(x) else x for name, x in row.items()}
    return json.dumps(finite) + "\n"
