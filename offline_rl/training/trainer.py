"""Running a loop to its end: rows of metrics, evaluations and checkpoints."""

import contextlib
import logging
import signal
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offline_rl.core import files, imports, private, seeding
from offline_rl.core.errors import OfflineRLError, suggests_keywords
from offline_rl.core.schedules import crosses
from offline_rl.data.demos.gathering import Demos
from offline_rl.learning.replicas import Replicas
from offline_rl.runs.fingerprints import trained_on
from offline_rl.runs.run import Row, Run, is_run
from offline_rl.runs.sample import sample_of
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
from offline_rl.training.held_out import holding_out
from offline_rl.training.loops import make_loop
from offline_rl.training.loops.base import Loop
from offline_rl.training.plan import Plan
from offline_rl.training.request import Arguments, Request, asks_to_stop
from offline_rl.training.resuming import plan_from_the_start, plan_the_rest
from offline_rl.training.signals import HeldSignals

log = logging.getLogger(__name__)


@dataclass(eq=False, repr=False)
class Trainer(Arguments):
    """A training run that you drive with a `for` loop. Each iteration trains, saves, and yields a row of metrics.

    Leaving the loop stops the run, and a later loop over the same trainer continues it. `train` takes the same
    arguments, and runs the loop to its end.

    Args:
        algorithm: The name of a built-in algorithm, such as "ppo" or "bc". Or an `Algorithm` subclass or a `Policy`
            class, or the `module:name` of either.
        steps: The length of the run: environment steps for online algorithms, and updates for offline ones.
        out: The run folder to write.
        env: A Gymnasium id, `module:Id`, or a function that makes an environment or a vector environment, or its
            `module:name`. Online algorithms learn in it, and offline algorithms are only evaluated in it.
        env_args: Keyword arguments for making the environment.
        task: The task to perform in `env`, for a policy that learns from data with several tasks.
        demos: Demonstrations or logs: a path, a `Dataset` or a stream, or a list of them. To give options for reading,
            pass `offline_rl.stream(path, ...)`.
        hold_out: The fraction of the episodes that an offline algorithm does not train on. The same episodes are held
            out for every seed.
        seed: The seed for all random numbers. The default is 0.
        device: "cpu", "cuda" or "cuda:N". "auto" takes a GPU, if there is one, for images and for layers of 512 units
            or more.
        init: A run whose policy this run starts from. It may be of another algorithm.
        workers: The number of worker processes that collect experience. The default is 2 for "a3c" and with `ray`, and
            otherwise 0, which collects in this process.
        ray: The address `HOST:PORT` of a Ray cluster for the workers. With `resume`, "none" stops using the cluster
            that the run was started on.
        recipe: The name of the recipe, a set of defaults, to use instead of the one chosen for the task. "none" gives
            the plain algorithm.
        options: Hyperparameters by dotted or nested keys, such as `{"model.fcnet_hiddens": [128, 128]}`. They override
            the recipe.
        compile: Whether to compile the update step.
        tensorboard: Whether to also write the metrics for TensorBoard, in `out/tensorboard`.
        resume: Continue the run in `out` until it has made `steps` in total. Arguments that you leave out keep the
            run's values.
        overwrite: Replace the run in `out`, once the new run has saved a checkpoint.
        trust: Allow a run that someone else made, in `init` or `out`, to import the Python modules and join the cluster
            that it names.
        progress: A function that is called with the number of steps made since its last call.
        on_row: A function that is called with each row of metrics after it is saved. Returning False ends the run.

    Example:
        ```python
        for row in offline_rl.Trainer("ppo", env="CartPole-v1", steps=20_000, out="run"):
            if row.get("evaluation/return_mean", 0) >= 475:
                break
        ```
    """

    def __post_init__(self) -> None:
        imports.refuse_while_importing("train")
        files.refuse_uri(self.out)
        self._out, self._replicas = Path(self.out).expanduser().resolve(), Replicas.from_environment()
        self._check_out()
        if self.tensorboard:
            summary_writer()
        self._request = Request.of(self)
        if self._request.init and self._request.init.path.resolve() == self._out:
            raise OfflineRLError(
                "--init and --out name the same run, which would be lost. Use --resume, or another --out."
            )
        self._make_plan()

    def _make_plan(self) -> None:
        """For a resuming run, from what the folder holds now."""
        if self.resume and is_moving_in(self._out) and self._replicas.leads:
            with files.sole_writer(self._out):
                move_in(self._out)
        self._planned_from = self._stamp()
        self._request.out, self._request.resume = self._out, self.resume
        plan, self.settings, self._state = planned(self._request, self._replicas)
        self._plan, self.held_out = holding_out(plan, self.settings.get("hold_out"))
        self._config_text = config_text(self.settings, plan.config.as_dict())

    def _stamp(self) -> tuple[int, int] | None:
        """Differs after every save."""
        status = (self._out / STATE).stat() if (self._out / STATE).exists() else None
        return status and (status.st_ino, status.st_mtime_ns)

    @property
    def plan(self) -> Plan:
        return self._plan

    @property
    def run(self) -> Run:
        """The run folder. It exists once the first row of metrics has been yielded."""
        return Run(self._out, self.trust)

    def __iter__(self) -> Iterator[Row]:
        replicas = self._replicas
        with contextlib.ExitStack() as stack:
            if replicas.leads:
                stack.enter_context(files.sole_writer(self._out))
                self._check_out()
                move_in(self._out)
            self._stack = stack
            self._writer: RunWriter | None = None
            if self.resume and self._stamp() != self._planned_from:  # an earlier loop, or process, has gone further
                self._make_plan()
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
                row = self._next_row(loop, evaluator)
                stops = replicas.any(replicas.leads and asks_to_stop(self.on_row, row))
                yield row
                if stops:
                    return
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
            if self.progress:
                self.progress(loop.steps)
            self._state, self._planned_from = None, None  # the state may hold a whole replay buffer
        elif self.resume:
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
            loop.averages.flush()  # an environment that fails on NaN actions is only the symptom
            raise
        loop.seconds += time.perf_counter() - loop.compile_seconds - started
        if self.progress:
            self.progress(loop.steps - before)

    def _row(self, loop: Loop, evaluator: Evaluator | None) -> Row:
        clock = {"steps": loop.steps, "seconds": loop.seconds}
        row = clock | loop.report() | clock  # first in the row, and safe from a user's metric of the same name
        if evaluator:
            row |= evaluator.row()
        elif loop.remaining <= 0:
            loop.finish(None)
        return self._replicas.gather(row)[0]

    def _save(self, loop: Loop, row: Row | None) -> None:
        random = self._replicas.gather(seeding.global_state(self._plan.device))
        if self._replicas.leads:
            state = {"loop": loop.state_dict(), "random": random}
            (self._writer or self._open_writer(loop.trained_on)).save(
                loop.steps, loop.weights(), state, row, loop.frozen()
            )
        self.resume, self.overwrite = True, False  # for a further loop

    def _open_writer(self, episodes: Demos | None = None) -> RunWriter:
        plan = self._plan
        sample: dict[str, Any] = trained_on(episodes, plan.init) if self._state is None else {}
        if self._state is None and plan.demos and not plan.kind.source.is_online:  # others go where no logs do
            earlier = plan.init.sample().get("ranges", {}) if plan.init else {}
            sample |= sample_of(plan.demos.data, earlier)
        self._writer = RunWriter(
            self._out, self._config_text, plan.spaces, plan.names, sample, self._state, self.tensorboard
        )
        self._stack.callback(self._writer.close)
        return self._writer

    def _check_out(self) -> None:
        if self.resume and self.overwrite:
            raise OfflineRLError("--resume keeps the run and --overwrite replaces it. Give only one.")
        if not (self.resume or self.overwrite):
            files.refuse_existing(self._out, "Use --resume to continue it or --overwrite to replace it")
        elif not is_ours(self._out):
            files.refuse_existing(self._out, "It is not a run, so --resume and --overwrite leave it alone. Remove it")


Trainer.__init__ = suggests_keywords(Trainer.__init__)  # type: ignore[method-assign]


def planned(request: Request, replicas: Replicas) -> tuple[Plan, dict[str, Any], dict[str, Any] | None]:
    """A plan, the settings to store, and the saved state from which a resuming run goes on."""
    if not (request.resume and is_run(out := Path(request.out).expanduser())):
        _refuse_secrets(request.options)
        plan, settings = plan_from_the_start(request, replicas)
        return plan, settings | ({"hold_out": request.hold_out} if request.hold_out else {}), None
    state = saved_state(run := Run(out, request.trust))
    steps_done = state["loop"]["steps"] if state else None
    plan, settings = plan_the_rest(run, steps_done, request, replicas)
    return plan, settings | {"steps": max(request.steps, min(steps_done or 0, run.settings["steps"]))}, state


def _refuse_secrets(options: Mapping[str, Any]) -> None:
    """A model or a policy is built from its options wherever the run is opened, so none can be withheld."""
    for key, value in options.items():
        name = key.rpartition(".")[2]
        if "_config." in key and name != "key" and private.is_withheld(private.without_secrets(value, name)):
            raise OfflineRLError(
                f"The option '{key}' is a secret by its name or its form, and would be written into config.toml. "
                "Read it from an environment variable in your own code. If it is no secret, give it another name."
            )
