"""Plans by class of shape, since a model may bring new sizes at every call.

A family is the problems that differ only in their sizes. Once a few of them have been planned, the
planner's own run becomes a shortcut, which gives the same plan in a twentieth of the time.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from mlxpool.core.launch import Plan
from mlxpool.core.problem import Problem
from mlxpool.schedules.choice import Choice
from mlxpool.schedules.planner import preferences
from mlxpool.schedules.symbols import Shortcut, shortcut
from mlxpool.schedules.tables import Table

# A shortcut costs as much as ten plans, so each waits for this many more misses than the last.
_MISSES = 3
_MOST_TRIES = 12


@dataclass
class _Family:
    shortcuts: tuple[Shortcut, ...] = ()
    tries: int = 0
    misses: int = 0


class Families:
    def __init__(self, table: Table) -> None:
        self._table = table
        self._family = lru_cache(maxsize=256)(lambda *key: _Family())

    def plan(self, problem: Problem) -> tuple[Choice, Plan] | None:
        """The planner's first preference that applies, or None to leave it to the planner."""
        if not (resized := getattr(problem.windows, "resized", None)):
            return None
        sizes = list[int]()
        family = self._family(problem.op, resized(sizes.append), problem.dtype)
        for each in family.shortcuts:
            if planned := each(*sizes):
                return planned
        family.misses += 1
        if family.tries < _MOST_TRIES and family.misses >= _MISSES * (family.tries + 1):
            family.tries, family.misses = family.tries + 1, 0
            with suppress(TypeError, AttributeError):  # the planner did what symbols cannot follow
                family.shortcuts += (shortcut(partial(_planned, problem, self._table), sizes),)
        return None


def _planned(problem: Problem[Any], table: Table, *sizes: int) -> tuple[Choice, Plan] | None:
    given = iter(sizes)
    problem = problem.replace(windows=problem.windows.resized(lambda _: next(given)))
    job = problem.op.job(problem)
    planned = ((choice, choice.plan(job)) for choice in preferences(job, table)) if job else ()
    return next(((choice, plan) for choice, plan in planned if plan), None)
