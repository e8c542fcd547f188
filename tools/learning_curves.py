"""The learning benchmark's figure: one panel per row."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

STYLES = {
    "with": ("With demonstrations", "#0072b2", 2.5),
    "without": ("Without", "#d55e00", 1.5),
    "weight 10": ("Constant weight of 10", "#cc79a7", 1.5),
    "SB3": ("Stable-Baselines3, without", "#009e73", 1.5),
}


def draw(curves, path):
    """`curves` maps each row to the results of each of its variants, one per seed."""
    curves = {row: variants for row, variants in curves.items() if variants["with"]}
    if not curves:
        return
    columns = min(len(curves), 3)
    rows = -(-len(curves) // columns)
    figure = Figure((max(4.2 * columns, 7), 3 * rows + 0.8), layout="constrained")
    for index, (row, variants) in enumerate(curves.items(), 1):
        draw_panel(figure.add_subplot(rows, columns, index), row, variants)
    handles = {label: line for axes in figure.axes for line, label in zip(*axes.get_legend_handles_labels())}
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)


def draw_panel(axes, row, variants):
    for name, results in variants.items():
        if results:
            label, color, width = STYLES[name]
            steps = np.array(results[0]["curve"])[:, 0]
            seeds = np.array([np.interp(steps, *np.array(result["curve"]).T) for result in results])
            axes.plot(steps, seeds.mean(0), color=color, linewidth=width, label=label)
            axes.fill_between(steps, seeds.min(0), seeds.max(0), color=color, alpha=0.15, linewidth=0)
    for key, style in (("teacher", "--"), ("clone", ":")):
        if levels := [result[key] for result in variants["with"] if result.get(key) is not None]:
            axes.axhline(np.mean(levels), color="#444", linestyle=style, linewidth=1, label=key.capitalize())
    is_rate = 0 <= row.target <= 1
    axes.set(title=f"{row.algorithm.upper()}, {row.env.rpartition(':')[2]}", xlabel="Steps")
    axes.set_ylabel("Success" if is_rate else "Return")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if is_rate:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
