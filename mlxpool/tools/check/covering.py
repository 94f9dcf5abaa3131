"""Picks few cases that still bring every two traits together, since each kernel must compile."""

from collections.abc import Hashable
from functools import cache

from mlxpool.schedules.tables import Table
from mlxpool.tools.check.cases import OPS, Case, all_cases


def _pairs(case: Case) -> set[Hashable]:
    op, window = OPS[case.op], case.window
    pairs: set[Hashable] = {
        window,
        (case.op, case.dtype_name),
        (case.op, case.layout),
        (case.op, window.kind),
        (case.function_name,),
    }
    if not case.kernels:  # nothing to compile, so more cases cost little
        pairs |= {(case.op, window, case.layout), (window, case.dtype_name)}
    for task, variant in case.variants.items():
        kernel = (variant, task == "spread")
        # Which policy the kernel is compiled with.
        policy = (op.stem, task, task == "spread" and op.options.get("ties"))
        dtype = case.dtype_name if "float" in case.dtype_name else "integer"
        edges = [name for name in ("padding", "dilation", "ceil_mode") if name in window.options]
        traits = (policy, dtype, case.layout, len(window.spatial), window.kind, *edges)
        pairs |= {(kernel, trait) for trait in traits}
        pairs.add((task, variant, case.layout))
    return pairs


@cache
def covering_cases(table: Table | None) -> list[Case]:
    """Greedy: again and again, the case with the most new pairs for each kernel it compiles."""
    uncovered = {case: _pairs(case) for case in all_cases(table)}
    order = {case: place for place, case in enumerate(uncovered)}
    chosen = []
    while uncovered:
        best = max(uncovered, key=lambda case: len(uncovered[case]) / (1 + len(case.kernels)))
        chosen.append(best)
        covered = uncovered[best]
        uncovered = {case: left for case, pairs in uncovered.items() if (left := pairs - covered)}
    return sorted(chosen, key=order.__getitem__)
