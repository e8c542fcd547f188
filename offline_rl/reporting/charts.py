"""Charts as data URIs."""

import base64
import contextlib
import io
import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter
from PIL import Image

# Okabe and Ito's palette, which the colour-blind can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c6d31")
_STYLE: Any = {"svg.hashsalt": "", "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
# Labels are users' text: no formulas, and drawn by the browser, which has every script's letters.
_WITH_LABELS: Any = _STYLE | {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}


class Curve(NamedTuple):
    colour: str
    seeds: Sequence[np.ndarray]
    """For each run, rows of steps and values."""
    level: float | None = None


def curves(lines: Sequence[Curve]) -> str:
    """The mean over the runs of each line, in a band from the lowest to the highest."""
    with _axes(style=_STYLE, xlabel="Steps") as axes:
        for colour, seeds, level in lines:
            steps, low, mean, high = band(seeds)
            axes.plot(steps, mean, color=colour, marker="o" if len(steps) < 3 else None)
            if len(seeds) > 1:
                axes.fill_between(steps, low, high, color=colour, alpha=0.18, linewidth=0)
            if level is not None:
                axes.axhline(level, color=colour, linestyle="--", linewidth=1)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.set_xlim(0, max(axes.get_xlim()[1], 1))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.grid(alpha=0.25)
        return _svg(axes)


def band(seeds: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
    """Steps, and the lowest, mean and highest value at each. A run counts only over the steps that it covers."""
    steps = np.unique(np.concatenate([seed[:, 0] for seed in seeds]))
    values = np.array([np.interp(steps, seed[:, 0], seed[:, 1], left=np.nan, right=np.nan) for seed in seeds])
    return steps, np.nanmin(values, 0), np.nanmean(values, 0), np.nanmax(values, 0)


def bands(lines: Sequence[tuple[str, Any]]) -> str:
    """Each is a colour, and the lower edge, the line and the upper edge at each step."""
    with _axes(xlabel="Steps") as axes:
        for colour, (low, middle, high) in lines:
            axes.fill_between(range(len(middle)), low, high, color=colour, alpha=0.18, linewidth=0)
            axes.plot(middle, color=colour, linewidth=1.2)
        axes.grid(alpha=0.25)
        return _svg(axes)


def histogram(values: np.ndarray, unit: str, size: tuple[float, float] = (4.2, 2.4)) -> str:
    values = values.astype(np.float64)
    low, high = values.min(), values.max()
    few_whole_numbers = high - low <= 40 and bool((values % 1 == 0).all())
    with _axes(size, _STYLE, ylabel=unit) as axes:
        if few_whole_numbers or high - low <= 1e-9 * abs(high):
            places, counts = np.unique(values, return_counts=True) if few_whole_numbers else (low, len(values))
            axes.bar(places, counts, color=COLOURS[0])
            axes.set_xlim(low - 1, high + 1)
        else:
            axes.hist(values, 30, histtype="stepfilled", color=COLOURS[0])
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=few_whole_numbers))
        axes.yaxis.set_major_locator(MaxNLocator(3, integer=True))
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
        return _svg(axes)


def against(logged: np.ndarray, own: np.ndarray) -> str:
    with _axes(xlabel="Logged", ylabel="Policy") as axes:
        span = [min(logged.min(), own.min()), max(logged.max(), own.max())]
        axes.plot(span, span, color="#59616b", linewidth=1)
        axes.scatter(logged, own, s=6, color=COLOURS[0], alpha=0.4, linewidths=0, rasterized=True)
        return _svg(axes)


def plans(logged: np.ndarray, planned: Mapping[int, np.ndarray], turn: float = 0.0) -> str:
    """One entry of the logged actions, and of the plans that start at some steps. A `turn` unwraps an angle."""
    logged = np.unwrap(logged, period=turn) if turn else logged
    with _axes(xlabel="Step") as axes:
        axes.plot(logged, color="#000000", linewidth=1)
        for colour, (start, plan) in zip(itertools.cycle(COLOURS[:3]), planned.items()):
            plan = np.unwrap(np.append(logged[start], plan), period=turn)[1:] if turn else plan
            steps = start + np.arange(len(plan))
            axes.plot(steps, plan, color=colour, linewidth=1.2, marker="o", markersize=2.5, markevery=[0])
        axes.grid(alpha=0.25)
        return _svg(axes)


def response(at: np.ndarray | list[str], actions: np.ndarray, span: tuple[float, float]) -> str:
    """The mean of `actions[setting, state]` at each setting of an input, and their 10th to 90th percentile."""
    (low, high), mean = np.percentile(actions, [10, 90], axis=1), actions.mean(1)
    with _axes() as axes:
        places = _places(axes, at)
        if isinstance(at, list) or len(at) < 3:
            axes.vlines(places, low, high, color=COLOURS[0], alpha=0.18, linewidth=14)
            axes.plot(places, mean, "o", color=COLOURS[0])
        else:
            axes.fill_between(places, low, high, color=COLOURS[0], alpha=0.18, linewidth=0)
            axes.plot(places, mean, color=COLOURS[0])
        axes.update_datalim([(places[0], bound) for bound in span])  # one scale, so that a weak response looks weak
        axes.autoscale_view()
        axes.grid(alpha=0.25)
        return _svg(axes)


def shares(at: np.ndarray | list[str], choices: Sequence[tuple[str, np.ndarray]]) -> str:
    """Each choice's share at each setting, stacked."""
    with _axes(ylim=(0, 1)) as axes:
        places, below = _places(axes, at), np.zeros(len(at))
        width = 0.9 * (np.diff(places).min() if len(places) > 1 else 1)
        for colour, (label, share) in zip(COLOURS, choices):
            # A legend leaves out a label that starts with an underscore.
            axes.bar(places, share, width, below, color=colour, label=f" {_short(label)}")
            below = below + share
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.figure.legend(loc="outside right upper", frameon=False, handlelength=1, handletextpad=0.2)
        return _svg(axes)


@contextlib.contextmanager
def _axes(size: tuple[float, float] = (4.2, 2.6), style: Any = _WITH_LABELS, **settings: Any) -> Iterator[Axes]:
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        axes = Figure(size, dpi=150, layout="constrained").add_subplot(**settings)
        axes.locator_params(nbins=5)
        yield axes


def _places(axes: Axes, at: np.ndarray | list[str]) -> np.ndarray:
    if not isinstance(at, list):
        return at
    slanted: Any = {"rotation": 30, "ha": "right"} if sum(map(len, at)) > 24 else {}
    axes.set_xticks(range(len(at)), list(map(_short, at)), **slanted)
    axes.set_xlim(-0.6, len(at) - 0.4)
    return np.arange(len(at))


def _short(label: str) -> str:
    label = "".join(letter if letter.isprintable() else " " for letter in label)
    return label if len(label) <= 16 else f"{label[:15]}\N{HORIZONTAL ELLIPSIS}"


def image(pixels: np.ndarray) -> str:
    """A picture with its channels first, last or absent. Other than three channels are laid side by side."""
    if pixels.ndim == 3 and pixels.shape[2] > pixels.shape[0]:
        pixels = np.moveaxis(pixels, 0, 2)
    if pixels.ndim == 3 and pixels.shape[2] != 3:
        pixels = np.hstack(list(np.moveaxis(pixels, 2, 0)[:4]))
    if pixels.dtype != np.uint8:
        pixels = pixels.astype(np.float64)
        pixels = ((pixels - pixels.min()) / (np.ptp(pixels) or 1) * 255).astype(np.uint8)
    picture = Image.fromarray(pixels)
    picture.thumbnail((320, 320))
    picture.save(buffer := io.BytesIO(), "PNG")
    return _uri("image/png", buffer)


def _svg(axes: Axes) -> str:
    figure: Any = axes.figure
    no_metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
    figure.savefig(buffer := io.BytesIO(), format="svg", metadata=no_metadata)
    return _uri("image/svg+xml", buffer)


def _uri(kind: str, buffer: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
