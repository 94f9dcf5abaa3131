"""The output of `mlxpool bench`, as text and as JSON."""

import textwrap
from dataclasses import dataclass, field
from typing import Any

from mlxpool.runtime.tuning import entry_of
from mlxpool.tools.bench.sweep import Entry, Sweep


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
        }

    def figures(self, sweep: Sweep, entry: Entry) -> dict[str, float]:
        if entry.timing is None:
            return {}
        rate = sweep.bytes_per_second(entry.timing)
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
            "workload": row.workload.name,
            "op": row.workload.op,
            "options": row.workload.options,
            "shape": row.shape,
            "layout": row.layout,
            "dtype": row.dtype_name,
            "task": sweep.task,
            "notes": sweep.notes,
            "entries": entries,
        }

    def _table(self, sweep: Sweep) -> list[str]:
        width = max(len(entry.label) for entry in sweep.entries)
        has_groups = any(entry.choice for entry in sweep.entries)

        def line(label: str, threadgroup: object, rest: str) -> str:
            middle = f"{threadgroup:>13}" if has_groups else ""
            return f"  {label:<{width}}{middle}{rest}".rstrip()

        lines = [line("variant", "threadgroup", f"{'ms':>11}{'GB/s':>10}{'of copy':>9}")]
        for entry in in_display_order(sweep):
            figures = self.figures(sweep, entry)
            if figures:
                rest = "{ms:11.3f}{gb_per_s:10,.1f}{share:9.1%}".format(**figures)
            else:
                rest = f"{entry.status.replace('failed', 'FAILED'):>11}"
            rest += "  " + ", ".join(marks(sweep, entry))
            lines.append(line(entry.label, entry.choice.threadgroup if entry.choice else "", rest))
            if entry.cause:
                lines.append(textwrap.indent(entry.cause.strip(), " " * 6))
        return lines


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
