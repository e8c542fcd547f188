"""Running a loop to its end: rows of metrics, evaluations and checkpoints."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium

from offline_rl import files
from offline_rl.acting.evaluation import score
from offline_rl.data.loading import Sources, source_names
from offline_rl.environments import EnvLike, make_env
from offline_rl.errors import OfflineRLError
from offline_rl.schedules import crosses
from offline_rl.seeding import derive_seed, seed_globals
from offline_rl.training.hardware import tuned_cpu
from offline_rl.training.loops import make_loop
from offline_rl.training.loops.base import Loop
from offline_rl.training.plan import make_plan
from offline_rl.training.run import Row, Run, is_run


class Trainer:
    """A run as a generator of metric rows: `for row in Trainer(...)`. Leaving the loop ends the run there.

    `algorithm` is a built-in one's name, or a policy class. `steps` counts steps in the environment, or updates
    for the algorithms that need none. `options` has dotted or nested keys; see `docs/options.md`. `progress` is
    called with the number of steps just made.
    """

    def __init__(
        self,
        algorithm: str | type,
        *,
        steps: int,
        out: str | Path,
        env: EnvLike | None = None,
        demos: Sources | None = None,
        seed: int = 0,
        device: str = "auto",
        init: str | Path | Run | None = None,
        workers: int | None = None,
        options: Mapping[str, Any] | None = None,
        compile: bool = False,
        overwrite: bool = False,
        progress: Callable[[int], None] | None = None,
    ) -> None:
        self._out, self._overwrite, self._progress = Path(out).expanduser().resolve(), overwrite, progress
        self._check_out()
        source = None if init is None else Run(Path(init))
        if source and source.path.resolve() == self._out:
            raise OfflineRLError("--init and --out name the same run, which would be lost. Choose another --out.")
        self._plan = plan = make_plan(
            algorithm, env, demos, steps, seed, device, source, workers, options or {}, compile
        )
        settings: dict[str, Any] = {"algorithm": plan.algorithm, "env": plan.env, "steps": steps, "seed": seed}
        settings |= {"workers": plan.task.workers, "device": str(plan.device), "init": source and str(source.path)}
        if demos is not None and (dataset := plan.task.demos) is not None:
            settings |= {"demos": source_names(demos), "demos_env_id": dataset.env_id}
            settings["demos_return_mean"] = dataset.return_mean
        self._settings = {name: value for name, value in settings.items() if value is not None}

    @property
    def run(self) -> Run:
        """The run folder, once the first row is out."""
        return Run(self._out)

    def __iter__(self) -> Iterator[Row]:
        plan, config = self._plan, self._plan.config
        with contextlib.ExitStack() as stack:
            stack.enter_context(files.sole_writer(self._out))
            self._check_out()
            stack.enter_context(tuned_cpu(config, plan.task))
            seed_globals(plan.seed)
            loop = stack.enter_context(contextlib.closing(make_loop(plan)))
            env = stack.enter_context(make_env(plan.env)) if plan.env and config.evaluation_interval else None
            run = None
            for evaluation_due in self._advance(loop):
                row = self._row(loop, env if evaluation_due else None)
                # Only now is an older run replaced: whatever fails at the start has cost nothing.
                run = run or Run.create(self._out, self._settings, config.as_dict(), plan.spaces)
                run.add(row, loop.weights())
                yield row

    def _advance(self, loop: Loop) -> Iterator[bool]:
        """Train, and pause wherever a row is due, saying whether an evaluation is too."""
        config = self._plan.config
        if loop.starts_trained:
            yield True
        while loop.remaining > 0:
            before, started = loop.steps, time.perf_counter() - loop.compile_seconds
            try:
                loop.iterate()
            except OfflineRLError:
                loop.averages.settle()  # an environment that fails on NaN actions is only the symptom
                raise
            loop.seconds += time.perf_counter() - loop.compile_seconds - started
            if self._progress:
                self._progress(loop.steps - before)
            evaluation_due = loop.remaining <= 0 or crosses(config.evaluation_interval, before, loop.steps)
            if evaluation_due or crosses(config.report_interval, before, loop.steps):
                yield evaluation_due

    def _row(self, loop: Loop, env: gymnasium.Env | None) -> Row:
        clock = {"steps": loop.steps, "seconds": loop.seconds}
        row = clock | loop.report() | clock  # first in the row, and safe from a user's metric of the same name
        if env is not None:
            episodes = range(self._plan.config.evaluation_duration)
            result = score(
                env, loop.agent(), [derive_seed(self._plan.seed, "evaluation", i) for i in episodes]
            ).as_dict()
            for name in ("return_mean", "return_std", "length_mean", "success_rate"):
                if result[name] is not None:
                    row[f"evaluation/{name}"] = result[name]
        return row

    def _check_out(self) -> None:
        if not self._overwrite:
            files.refuse_existing(self._out)
        elif not is_run(self._out):
            files.refuse_existing(self._out, "It is not a run, so --overwrite leaves it alone. Remove it")


def train(algorithm: str | type, **arguments: Any) -> Run:
    """Train to the end, and give the run. Takes the arguments of `Trainer`."""
    trainer = Trainer(algorithm, **arguments)
    for _ in trainer:
        pass
    return trainer.run
