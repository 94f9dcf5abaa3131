"""The chart of `mlxpool bench --plot`. Needs matplotlib."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from mlxpool.tools.bench.contest import Contest, Entry
from mlxpool.tools.bench.report import Report, in_display_order, marks

FORMATS = tuple(FigureCanvasBase.get_supported_filetypes())
_WINNER, _OURS, _PEER = "#0072b2", "#8fbfe8", "#d55e00"
_OVER_LINES = {"facecolor": "white", "linewidth": 0, "pad": 1}


def draw(report: Report, path: Path) -> None:
    """A panel for each contest, with a bar for each entry."""
    heights = [0.9 + 0.26 * len(contest.entries) for contest in report.contests]
    figure = Figure((10, 0.8 + sum(heights)), dpi=120, layout="constrained")
    panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, contest in zip(panels, report.contests, strict=True):
        _panel(axes, report, contest)
    panels[-1].set_xlabel("GB/s (dashed: copy bandwidth)")
    figure.suptitle(f"{report.device}, {report.backend} back end")
    figure.savefig(path)


def _name(entry: Entry) -> str:
    return f"{entry.label}; threadgroup {entry.choice.threadgroup}" if entry.choice else entry.label


def _panel(axes: Axes, report: Report, contest: Contest) -> None:
    entries = in_display_order(contest)
    for place, entry in enumerate(entries):
        figures = report.figures(contest, entry)
        color = _PEER if entry.backend is None else _WINNER if entry is contest.winner else _OURS
        bar = axes.barh(place, figures.get("gb_per_s", 0), color=color)
        outcome = f"{figures['ms']:.3f} ms" if figures else entry.status
        label = ", ".join([outcome, *marks(contest, entry)])
        axes.bar_label(bar, [label], padding=4, fontsize=8, bbox=_OVER_LINES)
    axes.set_yticks(range(len(entries)), list(map(_name, entries)), fontsize=9)
    axes.invert_yaxis()
    axes.margins(x=0.3)
    axes.axvline(report.bandwidth / 1e9, color="black", linewidth=0.8, linestyle="--")
    axes.set_title(f"{contest.row}, batch {contest.row.batch}: {contest.title}", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
