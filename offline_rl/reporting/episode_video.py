"""One episode as a video: its cameras, beside plots of its states and actions under a moving cursor."""

import itertools
import math
import textwrap
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont

from offline_rl.acting.video import writing_video
from offline_rl.core.batch import named_leaves
from offline_rl.core.tasks import text_of
from offline_rl.data.episode_set import EpisodeSet
from offline_rl.data.statistics.entries import entries_of, is_camera, is_vector
from offline_rl.reporting.charts import COLOURS

DEFAULT_FPS = 20
"""For data that states no rate, or has less than a step a second."""
_HEADING, _PLOTS_WIDTH, _CAMERA_WIDTH, _LEAST_HEIGHT = 56, 640, 480, 360
_PLOT_HEIGHT, _MOST_PLOTS, _LINES_PER_PLOT = 120, 8, 8
_STYLE: Any = {"font.size": 8, "text.parse_math": False, "text.usetex": False}  # names are users' text


class _Plot(NamedTuple):
    title: str
    names: list[str]
    values: np.ndarray


def write_episode_video(episode: EpisodeSet, place: int, path: Path) -> None:
    """Writes a frame for each step, at the data's rate. The plots are drawn once, and pictures are read as they come.

    Args:
        episode: One episode.
        place: Its place in the data, for the heading.
        path: It ends in .gif, .mp4 or .webm.
    """
    rate, steps = episode.header.rate, episode["t"]
    observed = episode.batch.without("new_obs", "actions")
    cameras = {name: _Camera(column) for name, column in named_leaves(observed) if is_camera(column)}
    plots, left_out = _plots(episode)
    across = math.ceil(len(cameras) / 3)
    down = math.ceil(len(cameras) / across) if cameras else 0
    height = max(_LEAST_HEIGHT, _PLOT_HEIGHT * len(plots) + 40, min(down, 2) * _CAMERA_WIDTH * 3 // 4)
    left = across * _CAMERA_WIDTH
    drawn, cursors, (top, bottom) = _drawn(plots, steps, left_out, height)
    background = Image.new("RGB", (left + _PLOTS_WIDTH, _HEADING + height), "white")
    background.paste(drawn, (left, _HEADING))
    font = ImageFont.truetype(font_manager.findfont("DejaVu Sans"), 14)
    boxes = [
        (column * _CAMERA_WIDTH, _HEADING + row * height // down) for row in range(down) for column in range(across)
    ]
    for name, corner in zip(cameras, boxes):
        ImageDraw.Draw(background).text((corner[0] + 8, corner[1]), _printable(name), "black", font)
    tasks = episode["task"].tolist() if getattr(episode.batch.get("task"), "ndim", 0) == 1 else [None] * len(steps)
    fps = rate if rate and rate >= 1 else DEFAULT_FPS
    pace = f"{rate:.4g} steps a second" if rate else "no stated rate"
    pace += "" if fps == rate else f", shown at {fps} steps a second"
    pictures = [iter(camera.column) for camera in cameras.values()]
    with writing_video(path, fps) as add:
        for task, rows in itertools.groupby(range(episode.steps), lambda row: text_of(tasks[row])):
            titled = background.copy()
            title = textwrap.shorten(_printable(f"Episode {place}" + (f": {task}" if task else "")), titled.width // 8)
            ImageDraw.Draw(titled).text((8, 6), title, "black", font)
            ImageDraw.Draw(titled).text((titled.width - 8, 28), pace, "#59616b", font, anchor="ra")
            for row in rows:
                frame, x = titled.copy(), left + cursors[row]
                for camera, own, corner in zip(cameras.values(), pictures, boxes):
                    shown = camera.shown(next(own), _CAMERA_WIDTH - 16, height // down - 26)
                    frame.paste(shown, (corner[0] + 8, corner[1] + 20))
                draw = ImageDraw.Draw(frame)
                draw.line([(x, _HEADING + top), (x, _HEADING + bottom)], "#c00000", 2)
                draw.text(
                    (8, 28), f"Step {steps[row]}" + (f", {steps[row] / rate:.2f} s" if rate else ""), "black", font
                )
                add(np.asarray(frame))


class _Camera:
    """Pictures that are not bytes, such as depths, are shown on one scale throughout the episode."""

    def __init__(self, column: Any) -> None:
        self.column = column
        self.span = None if column.dtype == np.uint8 else (float(column.min()), float(column.max()))

    def shown(self, pixels: np.ndarray, width: int, height: int) -> Image.Image:
        while pixels.ndim > 3:
            pixels = pixels[-1]  # the newest of a stack
        if pixels.ndim == 3 and pixels.shape[2] > pixels.shape[0]:
            pixels = np.moveaxis(pixels, 0, 2)
        if pixels.ndim == 3 and pixels.shape[2] != 3:
            pixels = np.hstack(list(np.moveaxis(pixels, 2, 0)[:4]))
        if self.span:
            low, high = self.span
            pixels = np.nan_to_num((pixels.astype(np.float32) - low) * (255 / (high - low or 1))).astype(np.uint8)
        scale = min(width / pixels.shape[1], height / pixels.shape[0])
        size = max(round(scale * pixels.shape[1]), 1), max(round(scale * pixels.shape[0]), 1)
        return Image.fromarray(pixels).resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BOX)


def _plots(episode: EpisodeSet) -> tuple[list[_Plot], int]:
    """The plots, and the number of entries that find no room. Actions and rewards come before a long observation."""
    by_column: dict[str, list[_Plot]] = {"obs": [], "actions": [], "rewards": []}
    for column, plots in by_column.items():
        for path, array in named_leaves(episode.batch.select(column)):
            if is_vector(array):
                entries, values = entries_of(path, array, episode.names), array.reshape(episode.steps, -1)
                names = [entry.name or ", ".join(map(str, entry.position)) for entry in entries]
                parts = np.array_split(np.arange(len(names)), math.ceil(len(names) / _LINES_PER_PLOT))
                plots += [_Plot(path, [names[i] for i in part], values[:, part]) for part in parts]
    states, actions, rewards = by_column.values()
    later = actions[: max(_MOST_PLOTS // 2, _MOST_PLOTS - len(states)) - len(rewards)] + rewards
    shown = states[: _MOST_PLOTS - len(later)] + later
    return shown, sum(len(plot.names) for plot in states + actions + rewards) - sum(len(plot.names) for plot in shown)


def _drawn(
    plots: list[_Plot], steps: np.ndarray, left_out: int, height: int
) -> tuple[Image.Image, np.ndarray, tuple[float, float]]:
    """The plots as a picture, the cursor's place at each step, and its two ends."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        canvas = FigureCanvasAgg(figure := Figure((_PLOTS_WIDTH / 100, height / 100), dpi=100))
        margins = {"left": 0.09, "right": 0.73, "top": 1 - 18 / height, "bottom": 38 / height, "hspace": 0.3}
        column = figure.subplots(max(len(plots), 1), sharex=True, squeeze=False, gridspec_kw=margins)[:, 0]
        for axes, (title, names, values) in zip(column, plots):
            axes.set_prop_cycle(color=COLOURS)
            lines = axes.plot(steps, values.astype(np.float64), linewidth=1, marker="." if len(steps) < 3 else None)
            axes.set_title(_printable(title), loc="left", fontsize=9, pad=3)
            axes.spines[["top", "right"]].set_visible(False)
            axes.locator_params(axis="y", nbins=3)
            axes.ticklabel_format(axis="y", useOffset=False, style="plain")
            if any(names):  # a legend leaves out a label that starts with an underscore
                labels = [f" {_printable(name)[:24]}" for name in names]
                look: Any = {"frameon": False, "labelspacing": 0.1, "handlelength": 1, "handletextpad": 0.2}
                axes.legend(lines, labels, loc="center left", bbox_to_anchor=(1, 0.5), fontsize=7.5, **look)
        column[-1].set_xlabel("Step" + (f" ({left_out:,} more entries are not shown)" if left_out else ""))
        column[-1].locator_params(axis="x", integer=True)
        canvas.draw()
    cursors = column[0].transData.transform(np.column_stack([steps, np.zeros(len(steps))]))[:, 0]
    ends = height - column[0].bbox.y1, height - column[-1].bbox.y0
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB"), cursors, ends


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)
