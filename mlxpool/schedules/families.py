"""Plans by class of shape, since a model may bring new sizes at every call.

A family is the problems that differ only in their sizes. Once a few of them have been planned, the
planner's own run becomes a shortcut, which gives the same plan from its arithmetic alone.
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

# A shortcut costs as much as ten plans. The first waits for a few calls, and each other for more
# than the last, so that a family whose sizes share few branches loses little.
_FIRST_WAIT, _FURTHER_WAIT = 3, 15
_MOST_TRIES = 12


@dataclass
class _Family:
    shortcuts: tuple[Shortcut, ...] = ()
    tries: int = 0
    wait: int = _FIRST_WAIT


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
                family.wait -= _FIRST_WAIT  # they pay for the next one
                return planned
        family.wait -= 1
        if family.wait <= 0 and family.tries < _MOST_TRIES:
            family.tries += 1
            family.wait = _FURTHER_WAIT * family.tries
            with suppress(TypeError, AttributeError):  # the planner did what symbols cannot follow
                family.shortcuts += (shortcut(partial(_planned, problem, self._table), sizes),)
        return None


def _planned(problem: Problem[Any], table: Table, *sizes: int) -> tuple[Choice, Plan] | None:
    given = iter(sizes)
    problem = problem.replace(windows=problem.windows.resized(lambda _: next(given)))
    job = problem.op.job(problem)
    planned = ((choice, choice.plan(job)) for choice in preferences(job, table)) if job else ()
    return next(((choice, plan) for choice, plan in planned if plan), None)
