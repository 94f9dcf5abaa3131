"""A progress bar that leaves standard output to the report."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click


@contextmanager
def progress(label: str, steps: int) -> Iterator[Callable[[], None]]:
    """Yields the function that marks one step done."""
    with click.progressbar(length=steps, label=label, file=sys.stderr, show_pos=True) as bar:
        yield lambda: bar.update(1)
