"""The results of benchmarks.peers: their JSON form, and the Markdown table made from it."""

import json
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from tabulate import tabulate

OURS = "mlxpool"
FORWARD_PEERS = ("mlx.nn", "torch", "torch.compile", "cudnn")
TRAINING_PEERS = ("torch-train", "mlx.nn-train")
OURS_TRAINING = "mlxpool-train"


@dataclass
class Result:
    workload: str
    layout: str
    dtype: str
    shape: Sequence[int]
    bytes: int  # of input and output
    kernel: str = ""
    ms: dict[str, float] = field(default_factory=dict)
    blanks: dict[str, str] = field(default_factory=dict)  # why a column has no time

    @property
    def channels(self) -> str:
        return self.layout.removeprefix("channels_")

    def speedup(self, ours: str, peers: Iterable[str]) -> float | None:
        """The fastest peer's time over ours."""
        times = [self.ms[peer] for peer in peers if peer in self.ms]
        return min(times) / self.ms[ours] if times and ours in self.ms else None


@dataclass
class Results:
    device: str
    versions: dict[str, str]
    statistic: str  # "median" or "best"
    copy_gb_per_s: dict[str, float]  # by library
    columns: list[str]
    rows: list[Result] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> "Results":
        document = json.loads(path.read_bytes())
        return cls(**{**document, "rows": [Result(**row) for row in document["rows"]]})

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n", encoding="utf-8")

    @property
    def bandwidth(self) -> float:
        return max(self.copy_gb_per_s.values())

    @property
    def forward_columns(self) -> list[str]:
        return [name for name in self.columns if name in (OURS, *FORWARD_PEERS)]

    def by_dtype(self) -> dict[str, list[Result]]:
        dtypes = dict.fromkeys(row.dtype for row in self.rows)
        return {dtype: [row for row in self.rows if row.dtype == dtype] for dtype in dtypes}

    def share(self, row: Result, column: str) -> float | None:
        """Of copy bandwidth."""
        return row.bytes / row.ms[column] / 1e6 / self.bandwidth if column in row.ms else None


Figure = Callable[[Result], float | None]


def markdown(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    copies = ", ".join(f"{name} {rate:,.0f}" for name, rate in results.copy_gb_per_s.items())
    lines = [
        f"{results.device}; {versions}.",
        f"Times are milliseconds, the {results.statistic} of several batches of calls.",
        "Share is the forward pass's input and output bytes per second, over the copy bandwidth of "
        f"{results.bandwidth:,.0f} GB/s (the best of: {copies}).",
        "A speed-up is the peer's time over mlxpool's. \"train\" is forward plus backward.",
    ]
    for dtype, rows in results.by_dtype().items():
        lines += ["", f"In {dtype}:", "", _table(results, rows), "", *_mean_shares(results, rows)]
        lines += _blanks(rows)
    return "\n".join(lines) + "\n"


def _columns(results: Results) -> Iterator[tuple[str, Figure, str]]:
    """Each column's heading, figure and format."""

    def time(name: str) -> tuple[str, Figure, str]:
        return name.replace("-", " "), lambda row: row.ms.get(name), "{:.3f}"

    def speedup(heading: str, ours: str, *peers: str) -> tuple[str, Figure, str]:
        return f"Speed-up on {heading}", lambda row: row.speedup(ours, peers), "{:.2f}x"

    yield from map(time, results.forward_columns)
    yield "Share", lambda row: results.share(row, OURS), "{:.0%}"
    if len(results.forward_columns) > 1:
        yield speedup("best peer", OURS, *FORWARD_PEERS)
    if OURS_TRAINING in results.columns:
        yield time(OURS_TRAINING)
    for peer in (name for name in TRAINING_PEERS if name in results.columns):
        yield time(peer)
        yield speedup(peer.replace("-", " "), OURS_TRAINING, peer)


def _table(results: Results, rows: Sequence[Result]) -> str:
    table = {
        "Workload": [*(row.workload for row in rows), "**Geometric mean**", "**Minimum**"],
        "Channels": [row.channels for row in rows],
        "Batch": [str(row.shape[0]) for row in rows],
    }
    for heading, figure, style in _columns(results):
        figures = [figure(row) for row in rows]
        known = [value for value in figures if value is not None]
        if known and not style.endswith("f}"):  # a ratio
            figures += [statistics.geometric_mean(known), min(known)]
        table[heading] = ["" if value is None else style.format(value) for value in figures]
    alignment = ["left", "left", *["right"] * (len(table) - 2)]
    return tabulate(table, "keys", "pipe", disable_numparse=True, colalign=alignment)


def _mean_shares(results: Results, rows: Sequence[Result]) -> list[str]:
    means = []
    for name in results.forward_columns:
        if shares := [share for row in rows if (share := results.share(row, name))]:
            means.append(f"{name} {statistics.geometric_mean(shares):.1%} ({len(shares)} rows)")
    return [f"Share of copy bandwidth, geometric mean: {', '.join(means)}."]


def _blanks(rows: Sequence[Result]) -> list[str]:
    places: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        for blank in row.blanks.items():
            places.setdefault(blank, []).append(f"{row.workload} {row.channels}")
    lines = [f"- {name}: {why} ({', '.join(where)})" for (name, why), where in places.items()]
    return ["", "Blanks:", "", *lines] if lines else []
