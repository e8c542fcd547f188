"""A run that is planned here and trained on a machine which need not see this one's disk."""

import copy
import dataclasses
import io
from pathlib import Path
from typing import Any, Self

import cloudpickle

from offline_rl.core import files
from offline_rl.core.errors import OfflineRLError
from offline_rl.core.scratch import ScratchFile
from offline_rl.runs.run import Run, checkpoint_path
from offline_rl.runs.writer import STATE, config_text, files_of
from offline_rl.training.trainer import Trainer
from offline_rl.workers.on_ray import stored_address

Changes = tuple[dict[str, bytes | None], bool]
"""The arguments of `update_run`: files by name, and whether they begin a new run."""


class RemoteTrainer(Trainer):
    """`packed` here, it is unpickled there and `unpacked` into a scratch folder, whose `changes` come back."""

    _own: dict[str, bytes]
    _of_init: dict[str, bytes]

    def packed(self, cluster: str) -> bytes:
        """With its plan, which holds the demonstrations, and with the files that it goes on from."""
        sent, init = copy.copy(self), self._plan.init
        sent.demos, sent.resume, sent.overwrite, sent.trust = None, self._state is not None, False, True
        del sent._request
        sent._config_text = config_text(self.settings | {"ray": stored_address(cluster)}, self._plan.config.as_dict())
        sent._own = _contents(self._out) if sent.resume else {}
        sent._of_init = _contents(init.path, checkpoint_path(init.path, init.steps_of("best"))) if init else {}
        _Pickler(packed := io.BytesIO()).dump(sent)
        return packed.getvalue()

    def unpacked(self, scratch: Path) -> Self:
        self._out, self._planned_from = scratch / "run", None
        for folder, contents in ((self._out, self._own), (scratch / "init", self._of_init)):
            for name, content in contents.items():
                files.write_whole(folder / name, content)
        if self._of_init:
            self._plan = dataclasses.replace(self._plan, init=Run(scratch / "init", trust=True))
        self._own, self._of_init, self._sent = {}, {}, self._stamps()
        return self

    def changes(self) -> Changes | None:
        """What has been written or removed since the last call."""
        before, self._sent = self._sent, self._stamps()
        changed = {name: (self._out / name).read_bytes() for name, x in self._sent.items() if before.get(name) != x}
        return (changed | dict.fromkeys(before.keys() - self._sent.keys()), not before) if changed else None

    def _stamps(self) -> dict[str, tuple[int, ...]]:
        found = {str(file.relative_to(self._out)): file.stat() for file in files_of(self._out)}
        return {name: (status.st_ino, status.st_mtime_ns, status.st_size) for name, status in found.items()}


def _contents(run: Path, only_checkpoint: Path | None = None) -> dict[str, bytes]:
    """Without the state, which the plan has loaded if it needs it."""
    wanted = [file for file in files_of(run) if file.name != STATE]
    if only_checkpoint:
        wanted = [file for file in wanted if file.parent == run or file == only_checkpoint]
    return {str(file.relative_to(run)): file.read_bytes() for file in wanted}


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, ScratchFile):
            raise OfflineRLError("Each run on Ray holds the demonstrations whole. Raise --limit memory_bytes.")
        return super().reducer_override(thing)
