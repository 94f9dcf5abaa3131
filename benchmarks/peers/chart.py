"""The chart of benchmarks.peers. Needs matplotlib."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks.peers.results import OURS, Result, Results

_MARKS = {
    "mlx.nn": ("o", "#d55e00"),
    "torch": ("s", "#555555"),
    "torch.compile": ("D", "#e69f00"),
    "cudnn": ("^", "#009e73"),
}


def draw(results: Results, path: Path) -> None:
    """A panel for each type and layout, with mlxpool as bars and its peers as marks."""
    groups = results.by_dtype()
    layouts = list(dict.fromkeys(row.layout for row in results.rows))
    names = list(dict.fromkeys(row.workload for row in results.rows))
    height = 1.0 + len(groups) * (0.7 + 0.28 * len(names))
    figure = Figure((11, height), dpi=130, layout="constrained")
    panels = figure.subplots(len(groups), len(layouts), sharex=True, sharey=True, squeeze=False)
    for line, (dtype, rows) in zip(panels, groups.items(), strict=True):
        for axes, layout in zip(line, layouts, strict=True):
            _panel(axes, results, names, [row for row in rows if row.layout == layout])
            axes.set_title(f"{layout.replace('_', ' ')}, {dtype}", fontsize=11)
    first = panels[0][0]
    first.set_yticks(range(len(names)), names)
    first.set_ylim(len(names) - 0.4, -0.6)
    first.set_xlim(left=0)
    figure.legend(
        *first.get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False
    )
    figure.suptitle(
        f"Forward pooling as a share of copy bandwidth ({results.bandwidth:,.0f} GB/s), "
        f"{results.device}"
    )
    figure.savefig(path)


def _panel(axes: Axes, results: Results, names: list[str], rows: Sequence[Result]) -> None:
    for column in results.forward_columns:
        timed = [row for row in rows if column in row.ms]
        places = [names.index(row.workload) for row in timed]
        shares = [results.share(row, column) or 0 for row in timed]
        if column == OURS:
            axes.barh(places, shares, 0.7, color="#8fbfe8", label=column)
        else:
            marker, color = _MARKS[column]
            axes.scatter(shares, places, 28, color, marker=marker, label=column, zorder=3)
    axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
