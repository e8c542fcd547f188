"""Writing a run folder, in an order that leaves it ready to resume after a kill at any moment."""

import json
import math
import os
from pathlib import Path
from typing import Any

import tomli_w
from gymnasium.spaces import Space

from offline_rl import files, imports, spaces
from offline_rl.errors import OfflineRLError
from offline_rl.training import tensor_files
from offline_rl.training.run import FORMAT_VERSION, Row, Run, checkpoint_path

STATE = "state.safetensors"


def config_text(settings: dict[str, Any], options: dict[str, Any]) -> str:
    try:
        return tomli_w.dumps(options | {"run": {"format_version": FORMAT_VERSION, **settings}})
    except TypeError as error:
        raise OfflineRLError(f"Options must be numbers, text, lists or tables, to fit config.toml: {error}") from None


class RunWriter:
    """The state file is the point of commitment. It holds the latest row, so that row can be written again."""

    def __init__(
        self, path: Path, config: str, both: tuple[Space, Space], state: dict[str, Any] | None, tensorboard: bool
    ) -> None:
        """Carries on from the `state` that the folder holds, or without one starts the folder anew."""
        self.path, self._board = path, None
        tensorboard = tensorboard or (state is not None and (path / "tensorboard").exists())
        rows = [] if state is None else [*Run(path).metrics()[: state["rows"]], *filter(None, [state["row"]])]
        path.mkdir(parents=True, exist_ok=True)
        for name in ("tensorboard",) if state else ("metrics.jsonl", STATE, "checkpoints", "tensorboard"):
            files.remove(path / name)
        described = dict(zip(("observation_space", "action_space"), map(spaces.to_json, both)))
        texts = {
            "config.toml": config,
            "spaces.json": json.dumps(described),
            "metrics.jsonl": "".join(map(_line, rows)),
        }
        for name, text in texts.items():
            files.write_whole(path / name, text.encode())
        (path / "checkpoints").mkdir(exist_ok=True)
        self._row_steps = [row["steps"] for row in rows]
        if tensorboard:
            self._board = summary_writer()(path / "tensorboard")
            for row in rows:
                self._draw(row)

    def save(self, steps: int, weights: Any, state: dict[str, Any], row: Row | None) -> None:
        """Without a `row`, the checkpoint lasts until the next one."""
        tensor_files.save(checkpoint_path(self.path, steps), weights)
        tensor_files.save(self.path / STATE, state | {"rows": len(self._row_steps), "row": row})
        if row:
            with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
                file.write(_line(row))
                file.flush()
                os.fsync(file.fileno())
            self._row_steps.append(steps)
            self._draw(row)
        kept = {checkpoint_path(self.path, each) for each in (*self._row_steps, steps)}
        for stray in set(self.path.glob("checkpoints/*step-*.safetensors*")) - kept:
            stray.unlink()

    def _draw(self, row: Row) -> None:
        if self._board:
            for name, value in row.items():
                if name != "steps" and value is not None:
                    self._board.add_scalar(name, value, row["steps"])
            self._board.flush()

    def close(self) -> None:
        if self._board:
            self._board.close()


def summary_writer() -> Any:
    imports.optional("tensorboard", "tensorboard")
    return imports.optional("torch.utils.tensorboard", "tensorboard").SummaryWriter


def _line(row: Row) -> str:
    finite = {name: None if isinstance(x, float) and not math.isfinite(x) else x for name, x in row.items()}
    return json.dumps(finite) + "\n"
