"""The output of `mlxpool bench`, as text and as JSON."""

import textwrap
from dataclasses import dataclass, field
from typing import Any

from tabulate import tabulate

from mlxpool.runtime.tuning import document_of, entry_of
from mlxpool.tools.bench.sweep import Entry, Sweep

_COLUMNS = {"ms": "{ms:.3f}", "GB/s": "{gb_per_s:,.1f}", "of copy": "{share:.1%}"}


@dataclass
class Report:
    device: str
    backend: str
    bandwidth: float  # bytes per second
    notes: list[str]
    sweeps: list[Sweep] = field(default_factory=list)

    def text(self) -> str:
        lines = [
            f"{self.device}, {self.backend} back end. "
            f"Copy bandwidth: {self.bandwidth / 1e9:,.1f} GB/s.",
            *self.notes,
        ]
        for sweep in self.sweeps:
            shape = "x".join(map(str, sweep.row.shape))
            lines += ["", f"{sweep.row}, {shape}: {sweep.title}", *self._table(sweep)]
            lines += [f"  {note}" for note in sweep.notes]
        return "\n".join(lines)

    def document(self) -> dict[str, Any]:
        return {
            "device": self.device,
            "backend": self.backend,
            "copy_gb_per_s": self.bandwidth / 1e9,
            "notes": self.notes,
            "sweeps": [self._sweep_document(sweep) for sweep in self.sweeps],
            "tuning": document_of({self.device: self._best_choices()}),
        }

    @property
    def failures(self) -> int:
        return sum(entry.status == "failed" for sweep in self.sweeps for entry in sweep.entries)

    def _best_choices(self) -> dict[str, Any]:
        return {
            sweep.job.tuning_class: entry_of(sweep.best.choice)
            for sweep in self.sweeps
            if sweep.job and sweep.job.tuning_class and sweep.best and sweep.best.choice
        }

    def figures(self, sweep: Sweep, entry: Entry) -> dict[str, float]:
        if entry.timing is None:
            return {}
        rate = sweep.least_bytes / entry.timing.median
        milliseconds = entry.timing.median * 1e3
        return {"ms": milliseconds, "gb_per_s": rate / 1e9, "share": rate / self.bandwidth}

    def _sweep_document(self, sweep: Sweep) -> dict[str, Any]:
        row = sweep.row
        entries = [
            {
                "label": entry.label,
                "choice": {"variant": entry.choice.variant, **entry_of(entry.choice)}
                if entry.choice
                else None,
                "marks": marks(sweep, entry),
                "status": entry.status,
                "cause": entry.cause,
                **self.figures(sweep, entry),
            }
            for entry in sweep.entries
        ]
        return {
            "workload": row.name,
            **row.facts(),
            "shape": row.shape,
            "dtype": row.dtype_name,
            "direction": sweep.direction,
            "task": sweep.task,
            "notes": sweep.notes,
            "entries": entries,
        }

    def _table(self, sweep: Sweep) -> list[str]:
        entries = in_display_order(sweep)
        rows = [self._cells(sweep, entry) for entry in entries]
        alignment = ["left", *["right"] * (len(rows[0]) - 2), "left"]
        table = tabulate(rows, "keys", "plain", disable_numparse=True, colalign=alignment)
        heading, *body = table.splitlines()
        lines = [f"  {heading}".rstrip()]
        for entry, line in zip(entries, body, strict=True):
            lines.append(f"  {line}".rstrip())
            if entry.cause:
                lines.append(textwrap.indent(entry.cause.strip(), " " * 6))
        return lines

    def _cells(self, sweep: Sweep, entry: Entry) -> dict[str, object]:
        cells: dict[str, object] = {"variant": entry.label}
        if sweep.job:
            cells["threadgroup"] = entry.choice.threadgroup if entry.choice else ""
        figures = self.figures(sweep, entry)
        for heading, form in _COLUMNS.items():
            cells[heading] = form.format(**figures) if figures else ""
        cells["ms"] = cells["ms"] or entry.status.replace("failed", "FAILED")
        return {**cells, "": ", ".join(marks(sweep, entry))}


def in_display_order(sweep: Sweep) -> list[Entry]:
    """Each variant's threadgroups together, smallest first."""
    labels = [entry.label for entry in sweep.entries]
    return sorted(
        sweep.entries,
        key=lambda each: (labels.index(each.label), each.choice.threadgroup if each.choice else 0),
    )


def marks(sweep: Sweep, entry: Entry) -> list[str]:
    applies = {
        "winner": entry is sweep.winner,
        "default": entry is sweep.default,
        "saved": entry.saved,
    }
    return [mark for mark, holds in applies.items() if holds]
