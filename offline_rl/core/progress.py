"""Showing how far long work has come, on stderr."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any


def is_watched() -> bool:
    """Whether stderr is a terminal or a notebook's cell."""
    from rich.console import Console

    return sys.stderr is not None and (sys.stderr.isatty() or Console().is_jupyter)


@contextlib.contextmanager
def progress_bar(unit: str, total: int | None = None) -> Iterator[Callable[[int], None] | None]:
    """A function to call with each advance, or None where there is no terminal to draw on."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    count = "{task.completed:,.0f}" + (f" of {total:,}" if total else "") + f" {unit}"
    clock = progress.TimeRemainingColumn() if total else progress.TimeElapsedColumn()
    columns, console = (progress.BarColumn(), progress.TextColumn(count), clock), Console(stderr=True)
    # What is printed meanwhile has to go above the bar, unless it is on its way to a file.
    with progress.Progress(
        *columns, console=console, transient=True, refresh_per_second=4, redirect_stdout=sys.stdout.isatty()
    ) as bar:
        yield functools.partial(bar.advance, bar.add_task("", total=total))


def show_row(row: Mapping[str, Any], lead: str = "") -> None:
    """The gist of a row of metrics."""
    shown = {"episode_reward_mean": "training return", "evaluation/return_mean": "evaluated return"}
    shown |= {"evaluation/success_rate": "success rate", "validation_loss": "validation loss", "fqe": "fqe"}
    if "episode_reward_mean" not in row:
        shown = {"policy_loss": "loss", "actor_loss": "actor loss", "critic_loss": "critic loss"} | shown
    figures = "".join(f"   {label} {rounded(row[key])}" for key, label in shown.items() if key in row)
    print(f"{lead}step {row['steps']:>9,}{figures}", file=sys.stderr, flush=True)


def rounded(value: float) -> str:
    return f"{value:,.1f}" if 100 <= abs(value) < 1e9 else f"{value:.4g}"
