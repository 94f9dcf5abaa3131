"""How every command reports bad input."""

from collections.abc import Iterator
from contextlib import contextmanager

import click


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Show a bad file or input as a message, with no traceback."""
    try:
        yield
    except (OSError, ValueError, TypeError) as error:
        raise click.ClickException(str(error)) from None
