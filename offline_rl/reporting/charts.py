"""Charts as data URIs."""

import base64
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator
from PIL import Image

# Okabe and Ito's palette, which the colour-blind can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c6d31")
_STYLE: Any = {"svg.hashsalt": "", "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}


class Curve(NamedTuple):
    colour: str
    seeds: Sequence[np.ndarray]
    """For each run, rows of steps and values."""
    level: float | None = None


def curves(lines: Sequence[Curve]) -> str:
    """The mean over the runs of each line, in a band from the lowest to the highest."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure((4.2, 2.6), layout="constrained")
        axes = figure.add_subplot(xlabel="Steps")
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
        axes.locator_params("y", nbins=5)
        axes.grid(alpha=0.25)
        return _svg(figure)


def band(seeds: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
    """Steps, and the lowest, mean and highest value at each. A run counts only over the steps that it covers."""
    steps = np.unique(np.concatenate([seed[:, 0] for seed in seeds]))
    values = np.array([np.interp(steps, seed[:, 0], seed[:, 1], left=np.nan, right=np.nan) for seed in seeds])
    return steps, np.nanmin(values, 0), np.nanmean(values, 0), np.nanmax(values, 0)


def histogram(values: np.ndarray, unit: str, size: tuple[float, float] = (4.2, 2.4)) -> str:
    values = values.astype(np.float64)
    low, high = values.min(), values.max()
    few_whole_numbers = high - low <= 40 and bool((values % 1 == 0).all())
    with matplotlib.rc_context(_STYLE):
        figure = Figure(size, layout="constrained")
        axes = figure.add_subplot(ylabel=unit)
        if few_whole_numbers or high - low <= 1e-9 * abs(high):
            axes.bar(
                *np.unique(values if few_whole_numbers else values * 0 + low, return_counts=True), color=COLOURS[0]
            )
            axes.set_xlim(low - 1, high + 1)
        else:
            axes.hist(values, 30, histtype="stepfilled", color=COLOURS[0])
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=few_whole_numbers))
        axes.yaxis.set_major_locator(MaxNLocator(3, integer=True))
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
        return _svg(figure)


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


def _svg(figure: Figure) -> str:
    no_metadata: Any = dict.fromkeys(("Date", "Creator", "Format", "Type"))
    figure.savefig(buffer := io.BytesIO(), format="svg", metadata=no_metadata)
    return _uri("image/svg+xml", buffer)


def _uri(kind: str, buffer: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
