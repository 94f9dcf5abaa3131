"""The output of `mlxpool bench`, as text and as JSON."""

import textwrap
from dataclasses import dataclass, field
from typing import Any

from tabulate import tabulate

from mlxpool.runtime.tuning_format import document_of, entry_of
from mlxpool.tools.bench.contest import Contest, Entry

_COLUMNS = {"ms": "{ms:.3f}", "GB/s": "{gb_per_s:,.1f}", "of copy": "{share:.1%}"}


@dataclass
class Report:
    device: str
    backend: str
    bandwidth: float  # bytes per second
    notes: list[str]
    contests: list[Contest] = field(default_factory=list)

    def text(self) -> str:
        lines = [
            f"{self.device}, {self.backend} back end. "
            f"Copy bandwidth: {self.bandwidth / 1e9:,.1f} GB/s.",
            *self.notes,
        ]
        for contest in self.contests:
            shape = "x".join(map(str, contest.row.shape))
            lines += ["", f"{contest.row}, {shape}: {contest.title}", *self._table(contest)]
            lines += [f"  {note}" for note in contest.notes]
        return "\n".join(lines)

    def document(self) -> dict[str, Any]:
        return {
            "device": self.device,
            "backend": self.backend,
            "copy_gb_per_s": self.bandwidth / 1e9,
            "notes": self.notes,
            "sweeps": [self._contest_document(contest) for contest in self.contests],
            "tuning": document_of({self.device: self._best_choices()}),
        }

    @property
    def failures(self) -> int:
        return sum(
            entry.status == "failed" for contest in self.contests for entry in contest.entries
        )

    def _best_choices(self) -> dict[str, Any]:
        return {
            contest.job.tuning_class: entry_of(contest.best.choice)
            for contest in self.contests
            if contest.job and contest.best and contest.best.choice
        }

    def figures(self, contest: Contest, entry: Entry) -> dict[str, float]:
        if entry.timing is None:
            return {}
        rate = contest.least_bytes / entry.timing.median
        milliseconds = entry.timing.median * 1e3
        return {"ms": milliseconds, "gb_per_s": rate / 1e9, "share": rate / self.bandwidth}

    def _contest_document(self, contest: Contest) -> dict[str, Any]:
        row = contest.row
        entries = [
            {
                "label": entry.label,
                "choice": {"variant": entry.choice.variant, **entry_of(entry.choice)}
                if entry.choice
                else None,
                "marks": marks(contest, entry),
                "status": entry.status,
                "cause": entry.cause,
                **self.figures(contest, entry),
            }
            for entry in contest.entries
        ]
        return {
            "workload": row.name,
            **row.facts(),
            "shape": row.shape,
            "dtype": row.dtype_name,
            "direction": contest.direction,
            "task": contest.task,
            "notes": contest.notes,
            "entries": entries,
        }

    def _table(self, contest: Contest) -> list[str]:
        entries = in_display_order(contest)
        rows = [self._cells(contest, entry) for entry in entries]
        alignment = ["left", *["right"] * (len(rows[0]) - 2), "left"]
        table = tabulate(rows, "keys", "plain", disable_numparse=True, colalign=alignment)
        heading, *body = table.splitlines()
        lines = [f"  {heading}".rstrip()]
        for entry, line in zip(entries, body, strict=True):
            lines.append(f"  {line}".rstrip())
            if entry.cause:
                lines.append(textwrap.indent(entry.cause.strip(), " " * 6))
        return lines

    def _cells(self, contest: Contest, entry: Entry) -> dict[str, object]:
        cells: dict[str, object] = {"variant": entry.label}
        if contest.job:
            cells["threadgroup"] = entry.choice.threadgroup if entry.choice else ""
        figures = self.figures(contest, entry)
        for heading, form in _COLUMNS.items():
            cells[heading] = form.format(**figures) if figures else ""
        cells["ms"] = cells["ms"] or entry.status.replace("failed", "FAILED")
        return {**cells, "": ", ".join(marks(contest, entry))}


def in_display_order(contest: Contest) -> list[Entry]:
    """Each variant's threadgroups together, smallest first."""
    labels = [entry.label for entry in contest.entries]
    return sorted(
        contest.entries,
        key=lambda each: (labels.index(each.label), each.choice.threadgroup if each.choice else 0),
    )


def marks(contest: Contest, entry: Entry) -> list[str]:
    applies = {
        "winner": entry is contest.winner,
        "default": entry is contest.default,
        "saved": entry.saved,
    }
    return [mark for mark, holds in applies.items() if holds]
