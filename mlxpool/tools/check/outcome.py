"""What `mlxpool check` found, as text and as JSON."""

import textwrap
from collections import defaultdict
from typing import Any, NamedTuple

from tabulate import tabulate

from mlxpool.tools.check.trials import Trial, variant_name

_LINES_OF_A_CAUSE = 12  # a compiler's log can run to hundreds


class Outcome(NamedTuple):
    causes: dict[Trial, str | None]  # None for a pass
    seconds: float

    @property
    def failures(self) -> dict[Trial, str]:
        return {trial: cause for trial, cause in self.causes.items() if cause}

    def text(self) -> str:
        parts = self._tallies()
        for trial, cause in self.failures.items():
            lines = cause.strip().splitlines()[:_LINES_OF_A_CAUSE]
            parts.append(f"FAILED {trial}\n" + textwrap.indent("\n".join(lines), "    "))
        total = len(self.causes)
        parts.append(
            f"{total - len(self.failures)} of {total} cases passed in {self.seconds:.0f} s."
        )
        return "\n\n".join(parts)

    def document(self) -> dict[str, Any]:
        return {
            "seconds": self.seconds,
            "failed": [{"case": str(trial), "cause": why} for trial, why in self.failures.items()],
            "passed": [str(trial) for trial, cause in self.causes.items() if not cause],
        }

    def _tallies(self) -> list[str]:
        """Passes by each trait, which shows at a glance what the failures have in common."""
        passes: dict[str, dict[str, list[bool]]] = defaultdict(lambda: defaultdict(list))
        for trial, cause in self.causes.items():
            traits = {("variant", variant_name(choice)) for _, choice in trial.kernels}
            named = [
                ("op", trial.record.name),
                ("type", trial.dtype_name),
                ("layout", trial.case.layout),
            ]
            for heading, trait in [*named, *traits]:
                passes[heading][trait].append(not cause)
        return [
            f"Passed, by {heading}:\n" + _tally(by_trait) for heading, by_trait in passes.items()
        ]


def _tally(by_trait: dict[str, list[bool]]) -> str:
    rows = [
        (trait, sum(each), f"of {len(each)}", "" if all(each) else "<- failures")
        for trait, each in sorted(by_trait.items())
    ]
    return textwrap.indent(tabulate(rows, tablefmt="plain"), "  ")
