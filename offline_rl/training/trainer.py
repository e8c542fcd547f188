"""Running a loop to its end: rows of metrics, evaluations and checkpoints."""

import contextlib
import logging
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium

from offline_rl.core import files, imports, private, seeding
from offline_rl.core.environments import EnvLike
from offline_rl.core.errors import OfflineRLError, suggests_keywords
from offline_rl.core.options import dotted
from offline_rl.core.schedules import crosses
from offline_rl.data.loading import Sources
from offline_rl.learning.replicas import Replicas
from offline_rl.runs.run import Row, Run, is_run
from offline_rl.runs.sample import sample_of
from offline_rl.runs.trust import model_names
from offline_rl.runs.writer import (
    STATE,
    RunWriter,
    config_text,
    is_moving_in,
    is_ours,
    move_in,
    saved_state,
    summary_writer,
)
from offline_rl.training.evaluating import Evaluator, evaluation_envs, warn_of_decline
from offline_rl.training.hardware import current_device, tuned_cpu
from offline_rl.training.loops import make_loop
from offline_rl.training.loops.base import Loop
from offline_rl.training.plan import Request
from offline_rl.training.resuming import plan_from_the_start, plan_the_rest, request_names
from offline_rl.training.signals import HeldSignals

log = logging.getLogger(__name__)


class Trainer:
    """A run as a generator of metric rows: `for row in Trainer(...)`. Leaving the loop stops the run there,
    and a further loop goes on with it.

    `algorithm` is a built-in one's name, or a policy class. `steps` counts steps in the environment, or updates
    for the algorithms that need none. `options` has dotted or nested keys; see `docs/options.md`. `seed` is 0 unless
    given. `ray` is the address of a cluster for the `workers`. `resume` continues the run in `out` up to `steps` in
    total, and takes from it whatever is left out. `trust` lets someone else's run, in `init` or `out`, import the
    Python that it names. `progress` is called with the number of steps just made.
    """

    @suggests_keywords
    def __init__(
        self,
        algorithm: str | type,
        *,
        steps: int,
        out: str | Path,
        env: EnvLike | None = None,
        env_args: Mapping[str, Any] | None = None,
        demos: Sources | None = None,
        seed: int | None = None,
        device: str = "auto",
        init: str | Path | Run | None = None,
        workers: int | None = None,
        ray: str | None = None,
        options: Mapping[str, Any] | None = None,
        compile: bool = False,
        tensorboard: bool = False,
        resume: bool = False,
        overwrite: bool = False,
        trust: bool = False,
        progress: Callable[[int], None] | None = None,
    ) -> None:
        imports.refuse_while_importing("train")
        files.refuse_uri(out)
        self._out, self._progress, self._replicas = (
            Path(out).expanduser().resolve(),
            progress,
            Replicas.from_environment(),
        )
        self._resume, self._overwrite, self._tensorboard, self._trust = resume, overwrite, tensorboard, trust
        self._check_out()
        if tensorboard:
            summary_writer()
        source = None if init is None else Run(init, trust)
        if source and source.path.resolve() == self._out:
            raise OfflineRLError(
                "--init and --out name the same run, which would be lost. Use --resume, or another --out."
            )
        named = with_names(algorithm, env, options)
        self._request = Request(
            steps=steps,
            env_args=env_args,
            demos=demos,
            seed=seed,
            device=str(device),
            init=source,
            workers=workers,
            ray=ray,
            compile=compile,
            **named,
        )
        if source:
            source.check_trust(model_names(source.options), request_names(self._request))
        self._settle()

    def _settle(self) -> None:
        """Make the plan, for a resuming run from what the folder holds now."""
        request = self._request
        if self._resume and is_moving_in(self._out) and self._replicas.leads:
            with files.sole_writer(self._out):
                move_in(self._out)
        self._state: dict[str, Any] | None = None
        self._planned_from = self._stamp()
        if self._resume and is_run(self._out):
            self._state = saved_state(self.run)
            steps_done = self._state["loop"]["steps"] if self._state else None
            self._plan, settings = plan_the_rest(self.run, steps_done, request, self._replicas)
            settings["steps"] = max(request.steps, min(steps_done or 0, self.run.settings["steps"]))
        else:
            _refuse_secrets(request.options)
            self._plan, settings = plan_from_the_start(request, self._replicas)
        self._config_text = config_text(settings, self._plan.config.as_dict())

    def _stamp(self) -> tuple[int, int] | None:
        """Differs after every save."""
        status = (self._out / STATE).stat() if (self._out / STATE).exists() else None
        return status and (status.st_ino, status.st_mtime_ns)

    @property
    def run(self) -> Run:
        """The run folder, once the first row is out."""
        return Run(self._out, self._trust)

    def __iter__(self) -> Iterator[Row]:
        replicas = self._replicas
        with contextlib.ExitStack() as stack:
            if replicas.leads:
                stack.enter_context(files.sole_writer(self._out))
                self._check_out()
                move_in(self._out)
            self._stack = stack
            self._writer: RunWriter | None = None
            if self._resume and self._stamp() != self._planned_from:  # an earlier loop, or process, has gone further
                self._settle()
            plan = self._plan
            replicas.assemble(plan.device)
            if self._state and replicas.leads:
                self._open_writer()
            if (plan.resumed_at or 0) >= plan.task.steps:
                log.info("The run has made %s steps already. Raise --steps to go on.", f"{plan.resumed_at:,}")
                return
            stack.enter_context(tuned_cpu(plan.config, plan.task, replicas))
            stack.enter_context(current_device(plan.device))
            loop = self._start_loop()
            evaluates = plan.config.evaluation_interval and replicas.leads
            evaluator = None
            if plan.env and evaluates:
                evaluator = Evaluator(loop, evaluation_envs(plan, stack), self.run.metrics() if self._writer else [])
            while loop.remaining > 0:
                yield self._next_row(loop, evaluator)
            if evaluator:
                warn_of_decline(self.run, plan.config.evaluation_duration)

    def _start_loop(self) -> Loop:
        plan, state = self._plan, self._state
        seeding.seed_globals(plan.seed)
        loop = self._stack.enter_context(contextlib.closing(make_loop(plan)))
        if not plan.replicas.leads:  # the networks have to agree, and the noise in their losses should not
            seeding.seed_globals(plan.acting_seed)
        if state:
            try:
                loop.load_state_dict(state["loop"])
            except (KeyError, RuntimeError) as error:
                raise OfflineRLError(f"The state saved in {self._out} does not fit its config.toml: {error}") from None
            if plan.replicas.rank < len(state["random"]):
                seeding.set_global_state(state["random"][plan.replicas.rank], plan.device)
            log.info("Resuming from step %s.", f"{loop.steps:,}")
            if self._progress:
                self._progress(loop.steps)
            self._state, self._planned_from = None, None  # the state may hold a whole replay buffer
        elif self._resume:
            log.info("Nothing has been saved in %s yet, so the run starts at the beginning.", self._out)
        return loop

    def _next_row(self, loop: Loop, evaluator: Evaluator | None) -> Row:
        """Train until a row is due, and save. A signal ends the run here, after saving."""
        config, replicas = self._plan.config, self._replicas
        with HeldSignals() as signals:
            row_due = evaluation_due = loop.starts_trained
            loop.starts_trained = False
            while not row_due and not replicas.any(signals.received is not None):
                before = loop.steps
                self._iterate(loop)
                evaluation_due = loop.remaining <= 0 or crosses(config.evaluation_interval, before, loop.steps)
                row_due = evaluation_due or crosses(config.report_interval, before, loop.steps)
            row = self._row(loop, evaluator if evaluation_due else None) if row_due else None
            signals.cancel_deadline()
            self._save(loop, row)
            if replicas.any(signals.received is not None):
                signals.received = signals.received or signal.SIGTERM
                log.info("Stopped and saved at step %s. Go on with --resume.", f"{loop.steps:,}")
        assert row
        return row

    def _iterate(self, loop: Loop) -> None:
        before, started = loop.steps, time.perf_counter() - loop.compile_seconds
        try:
            loop.iterate()
        except OfflineRLError:
            loop.averages.settle()  # an environment that fails on NaN actions is only the symptom
            raise
        loop.seconds += time.perf_counter() - loop.compile_seconds - started
        if self._progress:
            self._progress(loop.steps - before)

    def _row(self, loop: Loop, evaluator: Evaluator | None) -> Row:
        clock = {"steps": loop.steps, "seconds": loop.seconds}
        row = clock | loop.report() | clock  # first in the row, and safe from a user's metric of the same name
        if evaluator:
            row |= evaluator.row()
        elif loop.remaining <= 0:
            loop.settle(None)
        return self._replicas.gather(row)[0]

    def _save(self, loop: Loop, row: Row | None) -> None:
        random = self._replicas.gather(seeding.global_state(self._plan.device))
        if self._replicas.leads:
            state = {"loop": loop.state_dict(), "random": random}
            (self._writer or self._open_writer()).save(loop.steps, loop.weights(), state, row, loop.frozen())
        self._resume, self._overwrite = True, False  # for a further loop

    def _open_writer(self) -> RunWriter:
        plan, sample = self._plan, None
        if self._state is None and plan.demos and not plan.kind.source.is_online:  # others go where no logs do
            earlier = plan.init.sample().get("ranges", {}) if plan.init else {}
            sample = sample_of(plan.demos.data, earlier)
        self._writer = RunWriter(
            self._out, self._config_text, plan.spaces, plan.names, sample, self._state, self._tensorboard
        )
        self._stack.callback(self._writer.close)
        return self._writer

    def _check_out(self) -> None:
        if self._resume and self._overwrite:
            raise OfflineRLError("--resume keeps the run and --overwrite replaces it. Give only one.")
        if not (self._resume or self._overwrite):
            files.refuse_existing(self._out, "Use --resume to continue it or --overwrite to replace it")
        elif not is_ours(self._out):
            files.refuse_existing(self._out, "It is not a run, so --resume and --overwrite leave it alone. Remove it")


def _refuse_secrets(options: Mapping[str, Any]) -> None:
    """A model or a policy is built from its options wherever the run is opened, so none can be withheld."""
    for key, value in options.items():
        name = key.rpartition(".")[2]
        if "_config." in key and name != "key" and private.is_withheld(private.without_secrets(value, name)):
            raise OfflineRLError(
                f"The option '{key}' is a secret by its name or its form, and would be written into config.toml. "
                "Read it from an environment variable in your own code. If it is no secret, give it another name."
            )


def with_names(algorithm: str | type, env: EnvLike | None, options: Mapping[str, Any] | None) -> dict[str, Any]:
    """These arguments with `module:name` in place of classes and functions, as config.toml and workers need them."""
    if isinstance(env, gymnasium.Env):
        raise OfflineRLError("Give an environment's id, or a function that makes one, not an instance.")
    given = dotted(options or {})
    for key in given.keys() & {"model.custom_model", "model.pretrained_encoder"}:
        given[key] = imports.name_of(given[key])
    return {
        "algorithm": imports.name_of(algorithm),
        "env": None if env is None else imports.name_of(env),
        "options": given,
    }
