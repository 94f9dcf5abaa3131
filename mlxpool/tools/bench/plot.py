"""The chart of `mlxpool bench --plot`. Needs matplotlib."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from mlxpool.tools.bench.report import Report, in_display_order, marks
from mlxpool.tools.bench.sweep import Entry, Sweep

FORMATS = tuple(FigureCanvasBase.get_supported_filetypes())
_WINNER, _OURS, _PEER = "#0072b2", "#8fbfe8", "#d55e00"
_OVER_LINES = {"facecolor": "white", "linewidth": 0, "pad": 1}


def draw(report: Report, path: Path) -> None:
    """A panel for each sweep, with a bar for each entry."""
    heights = [0.9 + 0.26 * len(sweep.entries) for sweep in report.sweeps]
    figure = Figure((10, 0.8 + sum(heights)), dpi=120, layout="constrained")
    panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, sweep in zip(panels, report.sweeps, strict=True):
        _panel(axes, report, sweep)
    panels[-1].set_xlabel("GB/s (dashed: copy bandwidth)")
    figure.suptitle(f"{report.device}, {report.backend} back end")
    figure.savefig(path)


def _name(entry: Entry) -> str:
    return f"{entry.label}; threadgroup {entry.choice.threadgroup}" if entry.choice else entry.label


def _panel(axes: Axes, report: Report, sweep: Sweep) -> None:
    entries = in_display_order(sweep)
    for place, entry in enumerate(entries):
        figures = report.figures(sweep, entry)
        color = _PEER if entry.backend is None else _WINNER if entry is sweep.winner else _OURS
        bar = axes.barh(place, figures.get("gb_per_s", 0), color=color)
        outcome = f"{figures['ms']:.3f} ms" if figures else entry.status
        label = ", ".join([outcome, *marks(sweep, entry)])
        axes.bar_label(bar, [label], padding=4, fontsize=8, bbox=_OVER_LINES)
    axes.set_yticks(range(len(entries)), list(map(_name, entries)), fontsize=9)
    axes.invert_yaxis()
    axes.margins(x=0.3)
    axes.axvline(report.bandwidth / 1e9, color="black", linewidth=0.8, linestyle="--")
    axes.set_title(f"{sweep.row}, batch {sweep.row.batch}: {sweep.title}", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
