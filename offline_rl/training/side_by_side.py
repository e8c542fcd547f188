"""Training many runs, those of `--seeds` and of `--sweep`: as many at once as the cores, or a cluster, allow.

Wherever a run is, it answers after each row. So progress, `on_row` and the files of a run on a cluster are all handled
here, in the user's process.
"""

import contextlib
import functools
import logging
import pickle
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from offline_rl.algorithms import ALGORITHMS, trainable_named
from offline_rl.core import scratch
from offline_rl.core.errors import OfflineRLError, OfflineRLWarning, located, warn
from offline_rl.core.progress import is_watched, progress_bar, show_row
from offline_rl.runs.run import Row, is_run
from offline_rl.runs.writer import update_run
from offline_rl.training.hardware import usable_cores
from offline_rl.training.remote import Changes, RemoteTrainer
from offline_rl.training.request import NO_CLUSTER, asks_to_stop
from offline_rl.training.trainer import Trainer
from offline_rl.workers import on_ray
from offline_rl.workers.pool import KeepsFailing, WorkerPool

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Job:
    """One run to make, and in the end its `result` or its `failure`."""

    name: str
    arguments: dict[str, Any]
    """Those of `Trainer`, by name."""
    swept: dict[str, Any] = field(default_factory=dict)
    steps: int = 0
    result: Any = None
    failure: str | None = None

    @property
    def folder(self) -> Path:
        return self.arguments["out"]


@dataclass(frozen=True)
class Placement:
    """Where the work goes. A cluster takes the runs' workers if they have any, and otherwise the runs themselves."""

    cluster: str | None
    workers: int

    @classmethod
    def of(cls, arguments: dict[str, Any], cluster: str | None) -> "Placement":
        if cluster is not None:
            on_ray.check_address(cluster)
        usual, workers = trainable_named(arguments["algorithm"]).source.usual_workers, arguments["workers"]
        placement = cls(cluster, usual if workers is None else workers)
        if placement.sends_runs and arguments["device"] not in ("auto", "cpu"):
            raise OfflineRLError("Runs on Ray train on the CPU. Leave out --device, or give --ray none.")
        return placement

    @property
    def sends_runs(self) -> bool:
        return self.cluster is not None and not self.workers

    def for_run(self, job: Job) -> dict[str, Any]:
        """The arguments of its `Trainer`."""
        where = {"ray": NO_CLUSTER, "device": "cpu"} if self.sends_runs else {"ray": self.cluster or NO_CLUSTER}
        return job.arguments | where | {"progress": None, "on_row": None}

    def check(self, job: Job) -> Trainer:
        """Plan a run, so that a mistake is found before anything is written. It repeats any warning when it trains."""
        with warnings.catch_warnings(action="ignore"):
            return Trainer(**self.for_run(job))


@dataclass
class _News:
    """A row, or else the end of a run."""

    row: Row | None = None
    result: Any = None
    failure: str | None = None
    changes: Changes | None = None
    warnings: list[str] = field(default_factory=list)


def train_all(jobs: Sequence[Job], where: Placement, judge: Callable[[Trainer], Any] | None = None) -> Iterator[Job]:
    """Yield each job as it ends. One's failure does not stop the others. `judge` makes a trained run's `result`."""
    if not jobs:
        return
    given, waiting, busy, said = jobs[0].arguments, list(reversed(jobs)), dict[int, Job](), set[str]()
    is_watching = given["progress"] is None and is_watched()
    with contextlib.ExitStack() as stack:
        stack.enter_context(_saying_how_to_resume())
        pool = _pool(jobs, where, judge, stack)
        bar = progress_bar("steps", given["steps"] * len(jobs)) if is_watching else None
        progress = stack.enter_context(bar) if bar else given["progress"]
        idle = list(range(len(pool)))
        while waiting or busy:
            if waiting and idle:
                job = waiting.pop()
                try:
                    pool.submit(idle[-1], "begin", _order(job, where))
                    busy[idle.pop()] = job
                except OfflineRLError as error:
                    job.failure = str(error)
                    yield job
                continue
            worker, news = _next_news(pool)
            job = busy[worker]
            if news is None:  # its worker was replaced, so it goes on from the last row
                job.arguments = job.arguments | {"resume": True, "overwrite": False}
                waiting.append(busy.pop(worker))
                idle.append(worker)
                continue
            if news.changes:
                update_run(job.folder, *news.changes)
            for message in (message for message in news.warnings if message not in said):
                said.add(message)
                warn(f"{job.name}: {message}")
            steps = news.row["steps"] if news.row else max(given["steps"], job.steps)
            if progress:
                progress(steps - job.steps)
            job.steps = steps
            if news.row:
                if is_watching or log.isEnabledFor(logging.INFO):
                    show_row(news.row, f"{job.name}   ")
                about = {"run": str(job.folder), "seed": job.arguments["seed"] or 0, "options": dict(job.swept)}
                pool.submit(worker, "go_on", asks_to_stop(given["on_row"], news.row | about))
            else:
                job.result, job.failure = news.result, news.failure
                idle.append(worker)
                yield busy.pop(worker)


@contextlib.contextmanager
def _saying_how_to_resume() -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        log.info("Stopped. Each run is saved up to its last row of metrics. Go on with --resume.")
        raise


def _pool(jobs: Sequence[Job], where: Placement, judge: Any, stack: contextlib.ExitStack) -> Any:
    name = jobs[0].arguments["algorithm"]
    factory = functools.partial(_Runner, {name: ALGORITHMS[name]} if name in ALGORITHMS else {}, judge)
    values = (x for job in jobs for x in (name, job.arguments["env"], *job.arguments["options"].values()))
    names = {value for value in values if isinstance(value, str)}
    if where.cluster and where.sends_runs:
        free = int(on_ray.connect(where.cluster, stack).available_resources().get("CPU", 0))
        return stack.enter_context(WorkerPool(factory, min(len(jobs), max(free, 1)), names, where.cluster))
    if (count := min(len(jobs), usable_cores() // (1 if where.cluster else max(where.workers, 1)))) > 1:
        return stack.enter_context(WorkerPool(factory, count, names))
    return _ThisProcess(stack.enter_context(contextlib.closing(factory(0))))


def _order(job: Job, where: Placement) -> dict[str, Any] | bytes:
    """What a runner begins with. A run for a cluster is planned here, where its files are."""
    if where.cluster and where.sends_runs:
        return RemoteTrainer(**where.for_run(job)).packed(where.cluster)
    return where.for_run(job)


def _next_news(pool: Any) -> tuple[int, _News | None]:
    try:
        return pool.next_result()
    except KeepsFailing as error:
        pool.restart(error.worker)
        return error.worker, _News(failure=str(error))


class _Runner:
    """Makes one run after another, a row at a time."""

    def __init__(self, registered: dict[str, Any], judge: Callable[[Trainer], Any] | None, number: int) -> None:
        ALGORITHMS.update(registered)
        self._judge = judge
        self._work: Generator[_News, Any, None] | None = None

    def begin(self, order: dict[str, Any] | bytes) -> _News | None:
        self._work = self._train(order)
        return self.go_on(None)

    def go_on(self, stops: bool | None) -> _News | None:
        """None from a runner that has replaced the one which began."""
        if self._work is None:
            return None
        with warnings.catch_warnings(record=True, category=OfflineRLWarning, action="always") as said:
            news = self._work.send(stops)
        news.warnings = [str(each.message) for each in said or () if each.category is OfflineRLWarning]
        return news

    def _train(self, order: dict[str, Any] | bytes) -> Generator[_News, Any, None]:
        remote: Any = None
        with contextlib.ExitStack() as stack:
            try:
                if isinstance(order, bytes):
                    trainer = remote = pickle.loads(order).unpacked(Path(stack.enter_context(scratch.folder())))
                else:  # a worker that died may have begun the folder
                    has_begun = is_run(order["out"]) and not order["overwrite"]
                    order = order | {"resume": order["resume"] or has_begun}
                    trainer = Trainer(**order)
                with contextlib.closing(iter(trainer)) as rows:
                    for row in rows:
                        if (yield _News(row, changes=remote and remote.changes())):
                            break
                end = _News(result=self._judge and self._judge(trainer))
            except Exception as error:
                end = _News(failure=str(error) if isinstance(error, OfflineRLError) else located(error))
            end.changes = remote and remote.changes()
            trainer = remote = None  # their demonstrations need not wait for the next run's
        yield end

    def close(self) -> None:
        if self._work:
            self._work.close()


class _ThisProcess:
    """Stands in for a pool where only one run goes at a time."""

    def __init__(self, runner: _Runner) -> None:
        self._runner = runner

    def __len__(self) -> int:
        return 1

    def submit(self, worker: int, method: str, argument: Any) -> None:
        self._call = functools.partial(getattr(self._runner, method), argument)

    def next_result(self) -> tuple[int, _News | None]:
        return 0, self._call()
